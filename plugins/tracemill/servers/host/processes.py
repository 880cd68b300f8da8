"""Processes, identified by pid and start time so that a reused pid is never mistaken for ours."""

import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

import msgspec
import psutil

from tracemill.errors import Stopped
from tracemill.recipe.schema import SECRET_NAME


@cache
def _boot() -> str:
    path = Path("/proc/sys/kernel/random/boot_id")
    return path.read_text().strip() if path.exists() else ""


def _started(process: psutil.Process) -> float:
    """Seconds after boot, which a change of the clock doesn't move."""
    return round(process.create_time() - psutil.boot_time(), 2)


class Process(msgspec.Struct, frozen=True):
    pid: int
    started: float
    boot: str

    @classmethod
    def of(cls, pid: int) -> Self:
        return cls(pid, _started(psutil.Process(pid)), _boot())

    def alive(self) -> bool:
        try:
            return Process.of(self.pid) == self and psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    def session(self) -> list[psutil.Process]:
        """What still runs in the session that this process led, even if the leader has gone."""
        with suppress(psutil.NoSuchProcess):
            if Process.of(self.pid) != self:
                return []  # Linux reuses a pid only once its session is empty
        members = []
        for process in psutil.process_iter() if self.boot == _boot() else ():
            with suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    members.append(process)
        return members

    def stop_session(self, grace: float) -> list[int]:
        """SIGTERM, then SIGKILL, since SGLang drains without a deadline. Returns the pids that survive."""
        for number, patience in ((signal.SIGTERM, grace), (signal.SIGKILL, 60.0)):
            for process in self.session():
                with suppress(psutil.Error):
                    process.send_signal(number)
            deadline = time.monotonic() + patience
            while self.session() and time.monotonic() < deadline:
                time.sleep(0.1)
        return [process.pid for process in self.session()]


def run(
    command: Sequence[str],
    stop: threading.Event | None,
    *,
    env: dict[str, str] | None = None,
    given: str = "",
    meanwhile: Callable[[], object] = lambda: None,
) -> subprocess.CompletedProcess[str]:
    """Run a command for its output. On `stop`, or any exception, it is killed with all that it has started."""
    stop, pipe = stop or threading.Event(), subprocess.PIPE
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
                _kill_family(child.pid)


def _kill_family(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        parent.suspend()  # so that it starts no more
        for process in (*parent.children(recursive=True), parent):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def describe(pid: int) -> str:
    """A process as `pid 7 (command)`, less the values of flags that may be secret."""
    try:
        words = " ".join(psutil.Process(pid).cmdline()).split()
    except psutil.Error:
        return f"pid {pid}"
    shown, hide = [], False
    for word in words:
        name, equals, _ = word.partition("=")
        plain = name.strip("-").replace("-", "_")
        secret = bool(SECRET_NAME.search(plain)) or plain == "token"
        shown.append("***" if hide else f"{name}=***" if secret and equals else word)
        hide = secret and not equals
    return f"pid {pid} ({' '.join(shown)[:200]})"


def port_is_free(host: str, port: int) -> bool:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except OSError:
            return False
    return True


def listeners(port: int) -> list[int]:
    """The pids that listen on a port, as far as this user may see."""
    with suppress(psutil.AccessDenied):
        sockets = psutil.net_connections("tcp")
        return sorted({s.pid for s in sockets if s.pid and s.status == "LISTEN" and s.laddr and s.laddr[1] == port})
    return []


def port_taken(host: str, port: int) -> str:
    holders = " and ".join(map(describe, listeners(port)))
    return (
        f"Port {port} on {host} is taken by {holders or 'a process that this user cannot see'}. Stop that "
        "process, choose another server.launch.port, or attach to it with server.urls."
    )
