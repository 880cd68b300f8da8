"""This host's GPUs, and who holds them now."""

from __future__ import annotations

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tracemill.launch.agent.processes import describe

_IDLE_SHARE = 0.1  # a desktop or a monitor's context takes less than this


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    used_mib: int
    total_mib: int


@dataclass(frozen=True)
class NoGpu:
    """Why nvidia-smi shows no GPU."""

    why: str
    suspicious: bool  # the host seems to have a GPU all the same


def _ask(what: str) -> str:
    command = ["nvidia-smi", what, "--format=csv,noheader,nounits"]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout


def _query(what: str) -> list[list[str]]:
    try:
        answer = _ask(what)
    except (subprocess.SubprocessError, OSError):
        return []
    return [[cell.strip() for cell in line.split(",")] for line in answer.splitlines() if "," in line]


def why_none() -> NoGpu:
    """Why `installed` finds no GPU."""
    if any(map(shutil.which, ("amd-smi", "rocm-smi"))) or Path("/dev/kfd").exists():
        return NoGpu("this host has AMD's driver or tools", suspicious=True)
    if not shutil.which("nvidia-smi"):
        return NoGpu("this host has no nvidia-smi on its PATH", suspicious=Path("/dev/nvidiactl").exists())
    try:
        _ask("--query-gpu=index")
    except subprocess.CalledProcessError as error:
        said = (error.stdout + error.stderr).strip().partition("\n")[0] or f"status {error.returncode}"
        return NoGpu(f"nvidia-smi failed ({said})", suspicious=True)
    except (subprocess.TimeoutExpired, OSError) as error:
        return NoGpu(f"nvidia-smi failed ({error})", suspicious=True)
    return NoGpu("nvidia-smi lists no GPU", suspicious=True)


def installed() -> list[Gpu]:
    return [
        Gpu(index, uuid, used_mib=_mib(used), total_mib=_mib(total))
        for index, uuid, used, total in _query("--query-gpu=index,uuid,memory.used,memory.total")
    ]


def _mib(cell: str) -> int:
    """0 where nvidia-smi says N/A."""
    return int(cell) if cell.isdigit() else 0


def occupied(uuids: list[str]) -> str | None:
    """Who holds memory on these GPUs, if anyone does."""
    if not uuids:
        return None
    busy = [gpu for gpu in installed() if gpu.uuid in uuids and gpu.used_mib > _IDLE_SHARE * gpu.total_mib]
    apps = _query("--query-compute-apps=gpu_uuid,pid") if busy else []
    lines = []
    for gpu in busy:
        holders = ", ".join(describe(int(pid)) for uuid, pid in apps if uuid == gpu.uuid and pid.isdigit())
        lines.append(f"GPU {gpu.index} has {gpu.used_mib} MiB held by {holders or 'a process we cannot see'}")
    return "; ".join(lines) or None
