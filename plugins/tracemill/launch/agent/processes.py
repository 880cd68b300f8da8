"""Processes, identified by pid and start time so that a reused pid is never mistaken for ours."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tracemill.errors import Stopped

_PROC = Path("/proc")
_STATE, _PARENT, _SESSION, _THREADS, _STARTED = 0, 1, 3, 17, 19  # in /proc/PID/stat, after the name
_SECRET_FLAG = re.compile(r"(^|[-_])(key|secret|password|token)$", re.I)


@cache
def _boot() -> str:
    path = _PROC / "sys/kernel/random/boot_id"
    return path.read_text().strip() if path.exists() else ""


def _stat(pid: int) -> list[bytes] | None:
    with suppress(OSError):
        return (_PROC / f"{pid}/stat").read_bytes().rpartition(b")")[2].split() or None
    return None


def _runs(stat: list[bytes]) -> bool:
    """A process shows as a zombie once its first thread has ended, while the others still hold its ports and GPUs."""
    return stat[_STATE] != b"Z" or int(stat[_THREADS]) > 1


def _living() -> Iterator[tuple[int, list[bytes]]]:
    for pid in pids():
        if (stat := _stat(pid)) and _runs(stat):
            yield pid, stat


def pids() -> list[int]:
    return [int(path.name) for path in _PROC.glob("[0-9]*")]


def send(pid: int, number: int) -> bool:
    """Returns whether the process was there to be signalled."""
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


@dataclass(frozen=True)
class Process:
    pid: int
    started: float  # seconds after boot, which a change of the clock doesn't move
    boot: str

    @classmethod
    def of(cls, pid: int) -> Process:
        stat = _stat(pid)
        started = round(int(stat[_STARTED]) / os.sysconf("SC_CLK_TCK"), 2) if stat else 0
        return cls(pid, started, _boot())

    def alive(self) -> bool:
        if not _PROC.exists():  # macOS, which launches no server of its own
            return send(self.pid, 0)
        stat = _stat(self.pid)
        return stat is not None and _runs(stat) and Process.of(self.pid) == self

    def session(self) -> list[int]:
        """What still runs in the session that this process led, even if the leader has gone."""
        # Linux reuses a pid only once its session is empty.
        if self.boot != _boot() or Process.of(self.pid).started not in (0, self.started):
            return []
        return [pid for pid, stat in _living() if int(stat[_SESSION]) == self.pid]

    def stop_session(self, grace: float) -> list[int]:
        """SIGTERM, then SIGKILL, since SGLang drains without a deadline. Returns the pids that survive."""
        for number, patience in ((signal.SIGTERM, grace), (signal.SIGKILL, 60.0)):
            for pid in self.session():
                send(pid, number)
            deadline = time.monotonic() + patience
            while self.session() and time.monotonic() < deadline:
                time.sleep(0.1)
        return self.session()


def run(
    command: Sequence[str],
    stop: threading.Event,
    *,
    env: dict[str, str] | None = None,
    given: str = "",
    meanwhile: Callable[[], object] = lambda: None,
) -> subprocess.CompletedProcess[str]:
    """Run a command for its output. On `stop`, or any exception, it is killed with all that it has started."""
    pipe = subprocess.PIPE
    if stop.is_set():
        raise Stopped
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as child:
        try:
            assert child.stdin
            with suppress(BrokenPipeError):
                child.stdin.write(given)  # `communicate` would not go on writing after a timeout
            while not stop.is_set():
                with suppress(subprocess.TimeoutExpired):
                    output, errors = child.communicate(timeout=0.1)
                    if not stop.is_set():  # else Ctrl-C may have ended it, which is no failure of its own
                        return subprocess.CompletedProcess(command, child.returncode, output, errors)
                meanwhile()
            raise Stopped
        finally:
            if child.poll() is None:
                kill_family(child.pid)


def kill_family(pid: int) -> None:
    send(pid, signal.SIGSTOP)  # so that it starts no more
    for child in [child for child, stat in _living() if int(stat[_PARENT]) == pid]:
        kill_family(child)
    send(pid, signal.SIGKILL)


def families_of(word: str) -> list[int]:
    """The processes whose last argument is this word, with all that they have started."""
    parents = {pid: int(stat[_PARENT]) for pid, stat in _living()}
    found = []
    for pid in parents:
        with suppress(OSError):
            if (_PROC / f"{pid}/cmdline").read_bytes().endswith(f"\0{word}\0".encode()):
                found.append(pid)
    for pid in found:  # which grows meanwhile
        found += [child for child, parent in parents.items() if parent == pid and child not in found]
    return found


def describe(pid: int) -> str:
    """A process as `pid 7 (command)`, less the values of flags that may be secret."""
    try:
        words = os.fsdecode((_PROC / f"{pid}/cmdline").read_bytes()).replace("\0", " ").split()
    except OSError:
        return f"pid {pid}"
    shown = []
    follows_secret_flag = False
    for word in words:
        name, equals, _ = word.partition("=")
        is_secret_flag = bool(_SECRET_FLAG.search(name))
        if follows_secret_flag:
            shown.append("***")
        elif is_secret_flag and equals:
            shown.append(f"{name}=***")
        else:
            shown.append(word)
        follows_secret_flag = is_secret_flag and not equals
    return f"pid {pid} ({' '.join(shown)[:200]})"
