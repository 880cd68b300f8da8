"""A container that behaves as a process of this host.

The **wrapper** is that process. It starts the engine, and the engine starts `scripts/contained.py`. One line on the
container's standard input has the command, its variables and its input, so no secret is on a command line or in the
engine's records. The wrapper then holds that pipe open. However the wrapper ends, the pipe closes and the container
ends itself.
"""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tracemill import home
from tracemill.errors import TracemillError
from tracemill.launch.agent import images, mounts, processes
from tracemill.launch.agent.engines import Container
from tracemill.launch.agent.environment import INSIDE
from tracemill.launch.agent.images import Image, Pulled
from tracemill.launch.agent.mounts import Mount
from tracemill.launch.agent.processes import Process

_SCRIPTS = Path(__file__).with_name("scripts")
_WIND_DOWN_SECONDS = 10.0
_REMOVAL_SECONDS = 60.0
# The host's variables that mean the same in any image. PATH, CUDA_HOME and their like have to stay the image's.
_PASSED_ON = re.compile(
    r"(HF|SGLANG|SGL|NCCL|GLOO)_\w+|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|TRITON_CACHE_DIR|TRACEMILL_KEY"
    rf"|(?i:(https?|all|no)_proxy)|{'|'.join(mounts.CERTIFICATES)}"
)
# Pyxis hands on all of srun's variables, and srun takes the sizes of the step that it is called from.
_NOT_FOR_SRUN = re.compile(r"SLURM_(?!CONF$)|SRUN_|PYTHON|LD_PRELOAD|TRACEMILL_|.*(KEY|SECRET|PASSWORD|TOKEN)$")


def members(wrapper: Process) -> list[int]:
    """The processes in a wrapper's container. Most engines start them outside the wrapper's session."""
    return processes.families_of(_name(wrapper))


def stop(wrapper: Process, engine: str, grace: float) -> list[str]:
    """End a wrapper with its container, and see that the engine has removed that. Returns what survives."""
    for number, patience in ((signal.SIGTERM, grace), (signal.SIGKILL, _WIND_DOWN_SECONDS)):
        if wrapper.alive():
            processes.send(wrapper.pid, number)
        _wait(lambda: wrapper.session() or members(wrapper), patience)  # an engine that is left alone tidies up
    survivors = _remove(wrapper, engine)
    return survivors + [processes.describe(pid) for pid in wrapper.stop_session(grace=0)]


def _remove(wrapper: Process, engine: str) -> list[str]:
    """Remove by force this wrapper's container, and those that any other has left. Returns what survives."""

    def remains() -> list[str]:
        pids = members(wrapper)
        found = [processes.describe(pid) for pid in pids]
        for pid in pids:
            processes.send(pid, signal.SIGKILL)
        for name in _listed(engine):
            owner = Process.of(int(name.split("-")[2]))
            if name == _name(wrapper) or not (owner.alive() and name == _name(owner)):
                images.ask(engine, "rm", "--force", name)
                found.append(f"the {engine} container {name}")
        return found

    return _wait(remains, _REMOVAL_SECONDS)


def _listed(engine: str) -> list[str]:
    """The names of this account's containers. Those of Apptainer and Pyxis are nothing but their processes."""
    if engine in images.SUFFIXES:
        return []
    answer = images.ask(engine, "ps", "--all", f"--filter=name={_prefix()}", "--format={{.Names}}")
    return [name for name in answer.stdout.split() if re.fullmatch(rf"{_prefix()}\d+-\d+", name)]


def _wait(remains: Callable[[], list[Any]], seconds: float) -> list[Any]:
    deadline = time.monotonic() + seconds
    while (left := remains()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left


def _prefix() -> str:
    """The same for all wrappers that can see each other's processes. Others may share the engine."""
    scope = f"{os.getuid()} {Process.of(os.getpid()).boot} {Path('/proc/self/ns/pid').readlink()}"
    return f"tracemill-{images.short_hash(scope)}-"


def _name(wrapper: Process) -> str:
    return f"{_prefix()}{wrapper.pid}-{round(wrapper.started * 100)}"


def _variables(pulled: Pulled) -> dict[str, str]:
    """Those of the command. They go over the image's own."""
    env = {name: value for name, value in os.environ.items() if _PASSED_ON.fullmatch(name)}
    # Compiled kernels go below HOME, and suit one image only. The image has no name for this account.
    env |= {"HOME": str(home.folder("images", "homes", pulled.digest[-12:])), "USER": "sglang"}
    env |= json.loads(os.environ[INSIDE])
    caches = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"))
    env["HF_HOME"] = str(Path(env.get("HF_HOME", caches / "huggingface")).expanduser().absolute())
    env["HF_HUB_CACHE"] = str(Path(env.get("HF_HUB_CACHE", f"{env['HF_HOME']}/hub")).expanduser().absolute())
    return env


def _run(image: Image, pulled: Pulled, argv: list[str], folder: str | None, parent: int) -> int:
    wrapper = Process.of(os.getpid())
    python, *arguments = (os.path.expanduser(word) if word.startswith("~/") else word for word in argv)  # noqa: PTH111
    env = _variables(pulled)
    given = [*mounts.of_recipe(image.mounts), Mount(_SCRIPTS.resolve(), _SCRIPTS, writable=False)]
    if folder:
        given.append(Mount(Path(folder).resolve(), Path(folder), writable=True))
    container = Container(
        name=_name(wrapper),
        image=image,
        pulled=pulled,
        mounts=mounts.needed(given, arguments, env),
        argv=[python, "-I", "-S", str(_SCRIPTS / "contained.py"), _name(wrapper)],
    )
    umask = os.umask(0o077)
    os.umask(umask)
    order = {"arguments": arguments, "env": env, "input": sys.stdin.read(), "umask": umask}
    for_engine = {
        name: value
        for name, value in os.environ.items()
        if name != INSIDE and not (pulled.engine == "pyxis" and _NOT_FOR_SRUN.match(name))
    }
    engine = subprocess.Popen(container.command(), stdin=subprocess.PIPE, env=for_engine, cwd="/")
    signal.signal(signal.SIGTERM, lambda *_: engine.terminate())
    assert engine.stdin
    with suppress(BrokenPipeError), engine.stdin as pipe:
        pipe.write(json.dumps(order).encode() + b"\n")
        pipe.flush()
        while engine.poll() is None and os.getppid() == parent:
            time.sleep(0.1)
    with suppress(subprocess.TimeoutExpired):
        engine.wait(_WIND_DOWN_SECONDS)
    _remove(wrapper, pulled.engine)
    return engine.wait()


def main() -> None:
    given = json.loads(sys.argv[1])
    try:
        status = _run(
            Image(**given["image"]), Pulled(**given["pulled"]), sys.argv[2:], given["folder"], given["parent"]
        )
    except TracemillError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL):  # as the kernel ends a process for lack of memory
        os.kill(os.getpid(), signal.SIGKILL)
    sys.exit(status if status >= 0 else 128 - status)
