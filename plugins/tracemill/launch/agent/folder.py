"""The files in which the processes on one host share what they know of a server."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from tracemill import home
from tracemill.launch.agent.claims import Claims
from tracemill.launch.agent.network import authority, reachable
from tracemill.launch.agent.processes import Process

Role = Literal["server", "rank", "prefill", "decode", "router"]

# Of a host's files and of the calls to its agent. Raise it when either changes: a server or a Slurm job that another
# format has started is refused, not adopted. Every format must keep `supervisor` in state.json as it is.
FORMAT = 2
_UNREADABLE = (FileNotFoundError, ValueError, TypeError, KeyError, AttributeError)


@dataclass(frozen=True)
class Command:
    """What the supervisor runs and how it looks after it."""

    model: str
    argv: list[str]
    host: str
    port: int
    gpus: list[str]
    ready_timeout: float
    hang_timeout: float
    max_restarts: int
    role: Role = "server"
    more_ports: list[int] = field(default_factory=list)  # on which it listens too
    # A server of several processes has a head, which records the ports of all, and is the one to restart.
    all_ports: dict[str, int] = field(default_factory=dict)
    follows: float | None = None  # of any other process: the `began` of the head's start that it belongs to

    @property
    def url(self) -> str:
        return f"http://{authority(reachable(self.host), self.port)}"

    @property
    def title(self) -> str:
        return self.model if self.role == "server" else f"{self.model} ({self.role})"

    @property
    def program(self) -> str:
        if self.role == "router":
            return "SGLang's router"
        return "SGLang" if self.role == "server" else f"SGLang ({self.role})"

    @property
    def ports(self) -> list[int]:
        return [self.port, *self.more_ports]


@dataclass(frozen=True)
class State:
    command: Command
    supervisor: Process
    phase: Literal["starting", "ready", "stopping", "stopped", "failed"] = "starting"
    server: Process | None = None
    start_id: str = ""  # new at each start and restart
    began: float = 0  # the time of that start
    restarts: int = 0
    error: str | None = None
    engine: str | None = None  # if `server` is the wrapper of a container
    image: str | None = None  # of that container, as NAME@DIGEST

    @property
    def running(self) -> bool:
        return self.supervisor.alive()


def servers_folder() -> Path:
    """Remote hosts may share their home, so the agent gives each host a folder of its own there."""
    return home.folder(os.environ.get("TRACEMILL_HOST_FOLDER", ""), "servers")


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Without `wait`, raises BlockingIOError if another process has the lock."""
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def host_lock(wait: bool = True) -> AbstractContextManager[None]:
    """One lock for all of this host's servers."""
    return locked(servers_folder() / ".lock", wait)


def write_json(path: Path, content: Any) -> None:
    home.replace_file(path, json.dumps(content).encode())


def tail(path: Path, lines: int) -> str:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - max(1 << 16, lines * 1024)))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
    return ""


class ServerFolder:
    """The files of one of a server's processes."""

    def __init__(self, identity: str) -> None:
        self.identity = identity
        self.path = servers_folder() / identity
        self.log = self.path / "server.log"
        self.progress = self.path / "progress"  # touched when the server has done useful work
        self.restart = self.path / "restart.json"  # why one start of the server has to end
        self.key_file = self.path / "secrets.yaml"  # as SGLang's --config takes it; there while the server runs
        self.claims = Claims(self.path / "claims")

    @classmethod
    def launched(cls) -> list[ServerFolder]:
        """The folders in which this release has started a process, whether or not it still runs."""
        folders = [cls(path.parent.name) for path in _state_files()]
        return [folder for folder in folders if folder.state()]

    def state(self) -> State | None:
        with suppress(*_UNREADABLE):
            saved = json.loads((self.path / "state.json").read_bytes())
            if saved.pop("format_version") != FORMAT:
                return None
            saved["command"] = Command(**saved["command"])
            saved["supervisor"] = Process(**saved["supervisor"])
            if saved["server"]:
                saved["server"] = Process(**saved["server"])
            return State(**saved)
        return None

    def save(self, state: State) -> None:
        write_json(self.path / "state.json", {"format_version": FORMAT, **asdict(state)})

    def key(self) -> str | None:
        """The API key that the server was started with."""
        with suppress(*_UNREADABLE):
            return str(json.loads(self.key_file.read_text().partition(": ")[2]))
        return None

    def save_key(self, key: str) -> None:
        home.replace_file(self.key_file, f"api-key: {json.dumps(key)}\n".encode())


def supervisors_of_other_releases() -> list[Process]:
    """The supervisors that still run, and keep their state in another format."""
    supervisors = []
    for path in _state_files():
        with suppress(*_UNREADABLE):
            saved = json.loads(path.read_bytes())
            if saved.get("format_version") != FORMAT:
                supervisors.append(Process(**saved["supervisor"]))
    return [supervisor for supervisor in supervisors if supervisor.alive()]


def _state_files() -> list[Path]:
    return sorted(servers_folder().glob("*/state.json"))
