"""Start simulated servers, run clients beside them, and measure both."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import requests

ROOT = Path(__file__).parents[1]
TRACEMILL = str(Path(sys.executable).with_name("tracemill"))
SPEED = 2500  # tokens a second in each slot


@dataclass(frozen=True)
class Figure:
    measure: str
    result: str
    target: str = ""
    met: bool | None = None


@dataclass(frozen=True)
class Usage:
    seconds: float
    cpu_seconds: float
    gigabytes: float  # the peak of resident memory


class Timeline:
    """When each request held a slot."""

    def __init__(self, bookings: Sequence[Sequence[float]], slots: int) -> None:
        self.starts, self.ends = np.array(bookings).reshape(-1, 2).T
        self._slots = slots

    def busy(self, since: float | None = None, until: float | None = None) -> float:
        """The share of slot time in use; by default from the first request to the last reply."""
        since, until = since or self.starts.min(), until or self.ends.max()
        used = (self.ends.clip(since, until) - self.starts.clip(since, until)).sum()
        return float(used / (self._slots * (until - since)))

    @property
    def slot_seconds(self) -> float:
        return float((self.ends - self.starts).sum())

    def ramped_up(self) -> float:
        """When as many requests had begun as there are slots."""
        return float(np.sort(self.starts)[self._slots - 1])

    def filled(self) -> float:
        """When 98% of the slots were first in use at once."""
        starts = np.sort(self.starts)
        running = np.arange(1, len(starts) + 1) - np.searchsorted(np.sort(self.ends), starts, "right")
        return float(np.append(starts[running >= 0.98 * self._slots], np.inf)[0])


@dataclass(frozen=True)
class Server:
    url: str
    slots: int
    speed: float

    def timeline(self) -> Timeline:
        return Timeline(requests.get(f"{self.url}/timeline", timeout=60).json(), self.slots)

    def finished_tokens(self) -> int:
        return int(requests.get(f"{self.url}/finished", timeout=60).json())

    def crash(self) -> None:
        requests.get(f"{self.url}/crash", timeout=60)


@contextmanager
def simulated(model: Path, slots: int, speed: float = SPEED, lacks: Sequence[str] = ()) -> Iterator[Server]:
    command = [sys.executable, "-m", "benchmarks.simulator", str(model), str(slots), str(speed), *lacks]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield Server(f"http://127.0.0.1:{int(process.stdout.readline())}", slots, speed)
        finally:
            process.kill()


@dataclass(frozen=True)
class Command:
    """A client. Starting it again resumes it."""

    words: Sequence[object]
    folder: Path
    env: Mapping[str, str] | None = None

    def start(self, core: int) -> subprocess.Popen[bytes]:
        cores = sorted(os.sched_getaffinity(0))
        pinned = ["taskset", "-c", str(cores[core % len(cores)]), *map(str, self.words)]
        with (self.folder / "client.log").open("w") as log:
            return subprocess.Popen(
                pinned, cwd=self.folder, env={**os.environ, **(self.env or {})}, stdout=log, stderr=log
            )


def run_client(
    command: Sequence[object], folder: Path, env: Mapping[str, str] | None = None, core: int = 0, status: int = 0
) -> Usage:
    """Run a command to its end, on one core."""
    Path("/proc/self/clear_refs").write_text("5")  # forget our own peak memory, which a child would inherit
    began, process = time.monotonic(), Command(command, folder, env).start(core)
    _, ended, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(ended)
    if process.returncode != status:
        raise RuntimeError(f"{command} ended with {process.returncode}:\n{(folder / 'client.log').read_text()[-3000:]}")
    return Usage(time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)
