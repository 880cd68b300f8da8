"""What the processes on one host share about a server: its state, and who is using it.

A *claim* says that a data set wants the server. It lasts from setup to teardown, and expires after the idle
timeout if the teardown is lost. A *lease* says that a chunk or a setup is working right now, and ends with its
process. A server with neither is stopped.
"""

import math
import os
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

import msgspec
from filelock import FileLock

from tracemill import home
from tracemill.dataset.records import FORMAT_VERSION
from tracemill.servers.host.processes import Process

_LEASE_SECONDS = 120  # a frozen holder stops counting after this


class Command(msgspec.Struct, frozen=True):
    """What the supervisor runs and how it looks after it."""

    model: str
    argv: list[str]
    host: str
    port: int
    gpus: list[str]
    ready_timeout: float
    hang_timeout: float
    max_restarts: int

    @property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"


class State(msgspec.Struct, frozen=True):
    command: Command
    supervisor: Process
    phase: Literal["starting", "ready", "stopping", "stopped", "failed"] = "starting"
    server: Process | None = None
    start_id: str = msgspec.field(default="", name="life")  # new at each start and restart; the name is format 1's
    restarts: int = 0
    error: str | None = None
    format_version: int = FORMAT_VERSION

    @property
    def running(self) -> bool:
        return self.supervisor.alive()


class _Claim(msgspec.Struct):
    owner: str
    seconds: float | None  # None: until released


class WindowSize(msgspec.Struct, frozen=True):
    """A decision on a window. The chunks on a host all follow the latest."""

    requests: int
    decided: float = 0
    before: tuple[int, float] | None = None  # on trial: the size and the rate to beat
    rests_until: float = 0
    replies_per_second: float = 0


class Use(msgspec.Struct, frozen=True):
    """What a chunk tells the others on its host."""

    run: str
    chunk: int
    demand: int  # how many requests it could have in flight
    in_flight: dict[str, int] = {}  # by the server's URL, as are the windows
    windows: dict[str, WindowSize] = {}


class _Lease(msgspec.Struct):
    holder: Process
    use: Use


def host_lock() -> FileLock:
    """One lock for all of this host's servers. A thread that holds it may take it again."""
    return FileLock(home.folder("servers") / ".lock", is_singleton=True)


class ServerFolder:
    def __init__(self, identity: str) -> None:
        self.identity = identity
        self.path = home.folder("servers", identity)
        self.log = self.path / "server.log"
        self.progress = self.path / "progress"  # touched when the server has done useful work
        self._claims = home.folder("servers", identity, "claims")
        self._leases = home.folder("servers", identity, "leases")

    @classmethod
    def launched(cls) -> list[Self]:
        return [cls(path.parent.name) for path in sorted(home.folder("servers").glob("*/state.json"))]

    def state(self) -> State | None:
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode((self.path / "state.json").read_bytes(), type=State)
        return None

    def save(self, state: State) -> None:
        home.replace_file(self.path / "state.json", msgspec.json.encode(state))

    def log_tail(self, lines: int) -> str:
        with suppress(FileNotFoundError), self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - max(1 << 16, lines * 1024)))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
        return ""

    def claim(self, owner: str, seconds: float | None) -> None:
        home.replace_file(self._claim_path(owner), msgspec.json.encode(_Claim(owner, seconds)))

    def renew_claim(self, owner: str) -> None:
        """Keep a claim from expiring, without reviving one that a teardown has released."""
        with suppress(FileNotFoundError):
            os.utime(self._claim_path(owner))

    def release(self, owner: str) -> bool:
        """Returns whether there was such a claim."""
        with suppress(FileNotFoundError):
            self._claim_path(owner).unlink()
            return True
        return False

    def release_all(self) -> None:
        for path in self._claims.glob("[!.]*"):
            path.unlink(missing_ok=True)

    def users(self) -> list[str]:
        users = [f"a task in pid {lease.holder.pid}" for _, lease in self.leases()]
        for path in self._claims.glob("[!.]*"):
            with suppress(FileNotFoundError, msgspec.DecodeError):
                claim = msgspec.json.decode(path.read_bytes(), type=_Claim)
                if claim.seconds is None or time.time() - path.stat().st_mtime < claim.seconds:
                    users.append(claim.owner)
        return users

    def leases(self, trust: float = -math.inf) -> list[tuple[Path, _Lease]]:
        """The live leases, oldest first. Those renewed within `trust` seconds are taken to be, which is quicker."""
        live, now = [], time.time()
        for path in sorted(self._leases.glob("[!.]*")):
            with suppress(FileNotFoundError, msgspec.DecodeError):
                lease = msgspec.json.decode(path.read_bytes(), type=_Lease)
                age = now - path.stat().st_mtime
                if age > trust and not lease.holder.alive():
                    path.unlink()
                elif age < _LEASE_SECONDS:
                    live.append((path, lease))
        return live

    def _claim_path(self, owner: str) -> Path:
        return self._claims / uuid.uuid5(uuid.NAMESPACE_URL, owner).hex


class Lease:
    """A task's hold on a server. Chunks share the server's slots through these, the oldest first."""

    def __init__(self, folder: ServerFolder, owner: str) -> None:
        self._folder, self._owner = folder, owner
        self._path = folder.path / "leases" / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"
        self._holder = Process.of(os.getpid())
        self._use: Use | None = None
        self._renewed = 0.0

    def renew(self, use: Use) -> tuple[int, list[Use]]:
        """Returns the demand of the chunks that go before this one, and the use of all the others."""
        if use != self._use or time.monotonic() - self._renewed > 1:
            self._use, self._renewed = use, time.monotonic()
            with suppress(OSError):  # a full disk must not stop generation; the old lease stands meanwhile
                home.replace_file(self._path, msgspec.json.encode(_Lease(self._holder, use)))
            self._folder.renew_claim(self._owner)
        uses = {path: lease.use for path, lease in self._folder.leases(trust=2)} | {self._path: use}
        # A run's chunks take its places in the line in the order of the plan, however Airflow started them.
        line, ahead = sorted(uses), 0
        planned = sorted(line, key=lambda path: uses[path].chunk)
        for place in line:
            planned.remove(path := next(path for path in planned if uses[path].run == uses[place].run))
            if path == self._path:
                break
            ahead += uses[path].demand
        return ahead, [other for path, other in uses.items() if path != self._path]

    def end(self) -> None:
        self._path.unlink(missing_ok=True)
