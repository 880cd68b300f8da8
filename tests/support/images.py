"""Images made from a folder of this machine's own files, and the real Podman, Docker and Apptainer to run them."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support.hosts import run
from tests.support.project import wait_for
from tests.support.s3 import conda_program

NAME = "localhost/sglang:test"
_FOR_WHEELS = ("stdc++", "gcc_s", "m", "dl", "rt", "pthread", "util", "numa")


def python_root(root, programs=(), packages=None):
    """Fills a folder with the tests' base Python, at its own path, and the libraries that it and `packages` load."""
    python, library = Path(sys._base_executable).resolve(), Path(sysconfig.get_path("stdlib"))
    unwanted = shutil.ignore_patterns("site-packages", "test", "idlelib", "config-*", "*.opt-?.pyc")
    shutil.copytree(library, root / library.relative_to("/"), ignore=unwanted)
    binaries = [python, Path("/bin/sh"), *(Path(shutil.which(name)) for name in ("sleep", *programs))]
    modules = [*library.glob("lib-dynload/*.so"), *(packages.rglob("*.so*") if packages else ())]
    linked = subprocess.run(["ldd", *binaries, *modules], capture_output=True, text=True).stdout
    libraries = {Path(path) for path in re.findall(r"(/\S+) \(0x", linked) if "site-packages" not in path}
    libc = next(path for path in libraries if path.name == "libc.so.6")
    for name in _FOR_WHEELS:
        libraries.update(libc.parent.glob(f"lib{name}.so.?"))
    for path in (*binaries, *libraries):
        copy = root / path.relative_to("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    for name in ("tmp", "etc", "var/tmp", "proc", "sys", "dev"):
        (root / name).mkdir(parents=True, exist_ok=True)
    (root / "tmp").chmod(0o1777)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    return python


def add_environment(root, python):
    """A virtual environment at /opt/sglang. Returns where its packages are to be mounted, which saves copying them."""
    site = root / f"opt/sglang/lib/python3.{sys.version_info[1]}/site-packages"
    site.parent.mkdir(parents=True)
    (root / "opt/sglang/bin").mkdir()
    (root / "opt/sglang/bin/python3").symlink_to(python)
    (root / "opt/sglang/pyvenv.cfg").write_text(f"home = {python.parent}\n")
    return Path("/", site.relative_to(root))


def _program(path, *words):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
    path.chmod(0o755)
    return path


def _import(engine, root, env):
    changes = [f"--change=ENV {name}={value}" for name, value in env.items()]
    with subprocess.Popen(["tar", "-C", root, "-c", "."], stdout=subprocess.PIPE) as tar:
        subprocess.run([engine, "import", *changes, "-", NAME], stdin=tar.stdout, check=True)


@contextmanager
def docker_with(root, folder, env):
    """Yields a `docker` that has a daemon of its own, with the folder `root` in it as NAME."""
    client, daemon = (shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in ("docker", "dockerd"))
    if os.geteuid() or not (client and daemon):
        pytest.skip("needs root, docker and dockerd")
    socket = f"--host=unix://{folder}/socket"
    docker = _program(folder / "bin/docker", client, socket)
    (folder / "daemon.json").write_text(json.dumps({"deprecated-key-path": str(folder / "key.json")}))
    options = [f"--{name}={folder / name}" for name in ("data-root", "exec-root", "pidfile")]
    options += [f"--config-file={folder}/daemon.json", "--bridge=none", "--iptables=false", "--ip-forward=false"]
    own_run = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs run /run && exec "$@"', "sh"]
    with subprocess.Popen([*own_run, daemon, socket, *options]) as process:
        try:
            wait_for(lambda: process.poll() or subprocess.run([docker, "info"], capture_output=True).returncode == 0)
            _import(docker, root, env)
            yield docker
        finally:
            process.terminate()


@contextmanager
def podman_with(root, folder, env):
    """Yields a `podman` that has a store of its own, with the folder `root` in it as NAME."""
    real, runc = shutil.which("podman"), shutil.which("runc", path=f"{os.environ['PATH']}:/usr/sbin")
    if os.geteuid() or not (real and runc):
        pytest.skip("needs root, podman and runc")
    store = [f"--{name}={folder / name}" for name in ("root", "runroot", "tmpdir")]
    # The hosts of hosts.py have no cgroups mounted. crun refuses a machine with both kinds of cgroups.
    own_mounts = [shutil.which("nsenter"), f"--mount=/proc/{os.getpid()}/ns/mnt"]
    settings = [f"--runtime={runc}", "--cgroup-manager=cgroupfs", "--events-backend=none"]
    podman = _program(folder / "bin/podman", *own_mounts, "env", f"TMPDIR={folder}", real, *store, *settings)
    try:
        _import(podman, root, env)
        yield podman
    finally:
        run(podman, "rm", "--all", "--force", "--time=0")
        subprocess.run(["umount", "--lazy", folder / "root/overlay"], capture_output=True)


def apptainer_with(root, folder, env):
    """Returns an `apptainer`, and the folder `root` as its file."""
    if not (real := conda_program("apptainer", "apptainer")):
        pytest.skip("needs apptainer, or micromamba to install it")
    apptainer = _program(folder / "bin/apptainer", "env", f"PATH={Path(real).parent}:/usr/bin:/bin", real)
    variables = root / ".singularity.d/env/10-docker2singularity.sh"
    variables.parent.mkdir(parents=True, exist_ok=True)
    variables.write_text("".join(f"export {name}={value}\n" for name, value in env.items()))
    run(apptainer, "build", "--mksquashfs-args=-noD -noF", folder / "sglang.sif", root)
    return apptainer, folder / "sglang.sif"


def contained(home):
    """The first process of each container that has been started from this TRACEMILL_HOME."""
    found = []
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if words[1:3] == ["-I", "-S"] and words[3].endswith("contained.py"):
            try:
                if any(str(home) in child.environ().get("HOME", "") for child in process.children()):
                    found.append(process)
            except psutil.Error:
                continue
    return found
