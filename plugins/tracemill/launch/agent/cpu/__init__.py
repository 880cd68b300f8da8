"""Unmodified SGLang on a CPU: a pinned environment, import shims, and the flags they need."""

from __future__ import annotations

import hashlib
import importlib.util
import logging
import platform
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path

from tracemill import home
from tracemill.errors import FatalError, Stopped, TracemillError
from tracemill.launch.agent import processes
from tracemill.launch.agent.folder import locked

log = logging.getLogger(__name__)

_HERE = Path(__file__).parent
_REQUIREMENTS = _HERE / "cpu.txt"
_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
_NEEDED_BYTES = 4 << 30
_FOR_PREFILL_AND_DECODE = ["sglang-router==0.3.2", "mooncake-transfer-engine-non-cuda==0.3.13.post1"]

# SGLANG_USE_CPU_ENGINE stays unset: it asks for compiled kernels that the published wheels lack.
ENVIRONMENT = {
    "PYTHONPATH": str(_HERE / "shim"),
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
}
SPECULATION = {"TRACEMILL_CPU_SPECULATION": "1"}  # turns on shim/cpu_speculation.py
FLAGS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "disable_overlap_schedule": True,
    "max_running_requests": 32,
    "grammar_backend": "none",
}


def python() -> Path:
    pins = hashlib.sha256(_REQUIREMENTS.read_bytes()).hexdigest()[:8]
    return home.home() / "runtimes" / f"cpu-py{sys.version_info[0]}.{sys.version_info[1]}-{pins}" / "bin/python"


def require_supported() -> None:
    machine = f"{platform.system()} {platform.machine()}"
    release = sys.version_info[:2]
    if release < (3, 11):
        raise FatalError(f"SGLang's CPU runtime needs Python 3.11 or later as python3, and {sys.executable} is older.")
    if machine == "Linux x86_64":
        if "avx2" in Path("/proc/cpuinfo").read_text():
            return
        machine += " without AVX2"
    raise FatalError(
        f"SGLang's CPU runtime needs Linux on x86-64 with AVX2, and this is {machine}. Start SGLang or vLLM "
        "on another host and attach to it with server.urls."
    )


def install(stop: threading.Event | None = None, disaggregated: bool = False) -> None:
    """Install on first use. An interrupted install is simply done again."""
    require_supported()
    stop = stop or threading.Event()
    folder = python().parents[1]
    said = (folder / "installed").exists()
    while not stop.is_set():
        with suppress(BlockingIOError), locked(home.folder("runtimes") / ".lock", wait=False):
            _install(folder, stop)
            if disaggregated and not (folder / "disaggregates").exists():
                _run("the router and the transfer engine", _install_command(_FOR_PREFILL_AND_DECODE), stop)
                (folder / "disaggregates").touch()
            return
        if not said:
            log.info("Waiting for another process that is installing SGLang for the CPU")
            said = True
        stop.wait(0.2)
    raise Stopped


def _uv() -> list[str]:
    """The command for uv, which comes with tracemill and is quicker than pip. It is empty on a remote host."""
    return [sys.executable, "-m", "uv", "--no-config"] if importlib.util.find_spec("uv") else []


def _install_command(pins: list[str]) -> list[str]:
    """Without dependencies, because SGLang asks for CUDA builds of torch and of its kernels."""
    if uv := _uv():
        return [*uv, "pip", "install", "-p", str(python()), "--no-deps", *pins]
    return [str(python()), "-m", "pip", "install", "--no-deps", *pins]


def _install(folder: Path, stop: threading.Event) -> None:
    if (folder / "installed").exists() and python().exists():
        return
    if shutil.disk_usage(folder.parent).free < _NEEDED_BYTES:
        raise FatalError(f"SGLang's CPU runtime needs 4 GB free in {folder.parent}. Move TRACEMILL_HOME.")
    log.info("Installing SGLang for the CPU into %s (once; about 2.3 GB)", folder)
    pins = _REQUIREMENTS.read_text().split()
    torch = next(pin for pin in pins if pin.startswith("torch=="))
    uv = _uv()
    venv = [*uv, "venv", "--seed", "-p", sys.executable] if uv else [sys.executable, "-m", "venv"]
    _run("1/3: a new environment", [*venv, "--clear", str(folder)], stop)
    # pip, not uv: only pip honours a machine's own wheel folders and mirrors.
    pip = [str(python()), "-m", "pip", "install", "--no-compile", "--no-deps", f"{torch}+cpu"]
    try:
        _run("2/3: PyTorch", pip, stop)
    except Stopped:
        raise
    except TracemillError:
        _run("2/3: PyTorch, from its CPU index", [*pip, "--index-url", _TORCH_INDEX], stop)
    rest = [pin for pin in pins if pin != torch]
    _run(f"3/3: {len(rest)} packages", _install_command(rest), stop)
    (folder / "installed").touch()


def _run(what: str, command: list[str], stop: threading.Event) -> None:
    log.info("Installing %s", what)
    result = processes.run(command, stop)
    if result.returncode:
        tail = "\n".join((result.stdout + result.stderr).splitlines()[-8:])
        raise TracemillError(
            f"Installing SGLang's CPU runtime failed at step {what}:\n{tail}\n"
            "Check the network and run again, or attach to a server with server.urls."
        )
