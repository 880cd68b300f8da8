"""Docker, Podman, Apptainer, srun with Pyxis, or enroot, by the name that it is called by.

It runs a container's command on this host, in a session of its own as a daemon would. Its state is in the folder above
its own: `calls` has each command line, and `images/` and `containers/` have a file for each.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

engine, words = Path(sys.argv[0]).name, sys.argv[1:]
state = Path(sys.argv[0]).parents[1]
with (state / "calls").open("a") as calls:
    calls.write(json.dumps({"argv": [engine, *words], "env": dict(os.environ)}) + "\n")


def option(name):
    return next((word.partition("=")[2] for word in words if word.startswith(f"--{name}=")), None)


def stored(name):
    return state / "images" / f"{engine}-{name.removeprefix('docker.io/').replace('/', '_')}"


def pull():
    Path(os.environ["TMPDIR"], "layer").touch()
    print("layer 1: Downloading", flush=True)
    while (state / "slow").exists():
        time.sleep(0.05)
    if "missing" in words[-1]:
        sys.exit("manifest unknown")


def run():
    record = state / "containers" / (option("name") or option("job-name") or words[-1])
    record.touch()
    env = {"PATH": os.defpath, "OF_THE_IMAGE": "1"}
    status = subprocess.call([sys.executable, *words[words.index("-I") :]], env=env, start_new_session=True)
    if not (state / "forgets").exists():
        record.unlink(missing_ok=True)
    sys.exit(status)


if words[0] == "info":
    if (state / "denied").exists():
        sys.exit("permission denied while trying to connect to the Docker daemon socket")
    print(json.dumps(["name=rootless"] if (state / "rootless").exists() else ["name=seccomp,profile=builtin"]))
elif words[0] == "--help":
    print("--container-image=[USER@][REGISTRY#]IMAGE[:TAG]|PATH")
elif words[:2] == ["image", "inspect"]:
    if not stored(words[2]).exists():
        sys.exit("No such image")
    print(json.dumps([{"Id": f"sha256:{'1' * 64}", "RepoDigests": [f"{words[2]}@sha256:{'2' * 64}"]}]))
elif words[0] in ("pull", "import"):
    pull()
    (Path(words[-2]) if engine in ("apptainer", "enroot") else stored(words[-1])).write_text("layers")
elif words[0] == "ps":
    print("\n".join(path.name for path in (state / "containers").iterdir()))
elif words[0] == "rm":
    (state / "containers" / words[-1]).unlink(missing_ok=True)
else:
    run()
