"""Sessions, of which every record names one.

A session is one server, from one start, as a run saw it pass preflight. Or it is one call of `tracemill import`.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

import msgspec

from tracemill import home
from tracemill.dataset.runs.folder import RunFolder, RunRef
from tracemill.digest import digest
from tracemill.recipe.launch import Launch
from tracemill.storage import Storage, documents

LEAST_TOLERANCE = 0.04  # of the replay proof
REPLAY, TOOL_PARSER, SAME_MODEL = "replay", "tool parser", "same model"  # the names of preflight checks
Status = Literal["passed", "warning", "failed", "not checked"]


@dataclass(frozen=True)
class ServerInfo:
    """What a server says of itself. Routers and old versions leave parts out."""

    backend: str
    names: tuple[str, ...]
    model_type: str | None = None
    version: str | None = None
    flags: dict[str, Any] | None = None
    context: int | None = None
    max_prompt: int | None = None
    weight_version: str | None = None
    tool_parser: str | None = None  # which a router tells too
    side: str | None = None  # "prefill" or "decode", if it is only that part of a server

    @property
    def room(self) -> int | None:
        """The most tokens of a prompt with its reply. SGLang's `max_prompt` is 6 short of its context or KV pool."""
        return min(filter(None, [self.context, self.max_prompt and self.max_prompt + 6]), default=None)


class PreflightCheck(msgspec.Struct, frozen=True):
    name: str
    status: Status
    detail: str


class Import(msgspec.Struct, frozen=True):
    """Replies that another tool has made. Their journal has a chunk for each entry of the two lists of settings."""

    files: list[str]  # without their folders
    settings_keys: list[str]
    samplings: list[dict[str, Any]]
    # Once a server has scored a sample:
    scored_by: str | None = None  # its session
    agrees: bool = False
    finding: str = ""


class Session(msgspec.Struct, frozen=True):
    id: str
    run: str
    url: str
    started: datetime
    server: ServerInfo
    preflight: list[PreflightCheck]
    takes_seeds: bool = True
    tolerance: float = LEAST_TOLERANCE  # of the replay proof
    launch_args: str | None = None  # a digest of the recipe's, if tracemill launched the server
    pace: float | None = None  # tokens a second for one request, in preflight
    ignores_interval: bool = False  # it streams token by token, as behind a router
    preflight_tokens: int = 0
    preflight_of: str | None = None  # the earlier session with this very process, whose findings it has taken over
    accepted_despite: str | None = None  # how it differs from the data set's earlier servers, or an import from them
    image: str | None = None  # as NAME@DIGEST, if tracemill launched the server from one
    imported: Import | None = None

    @property
    def failure(self) -> PreflightCheck | None:
        return next((check for check in self.preflight if check.status == "failed"), None)

    @property
    def can_replay(self) -> bool:
        return any(check.name == REPLAY and check.status != "not checked" for check in self.preflight)

    @property
    def parses_calls(self) -> bool:
        return any(check.name == TOOL_PARSER and check.status == "passed" for check in self.preflight)


def read_session(storage: Storage, session_id: str) -> Session | None:
    return documents.read(storage, f"work/sessions/{session_id}.json", Session)


def write_session(storage: Storage, session: Session) -> None:
    documents.write(storage, f"work/sessions/{session.id}.json", session)


def session_ids(storage: Storage) -> list[str]:
    return [key.rpartition("/")[2].removesuffix(".json") for key in storage.list("work/sessions")]


def all_sessions(storage: Storage) -> list[Session]:
    """The data set's sessions, oldest first."""
    sessions = documents.read_all(storage, storage.list("work/sessions"), Session)
    return sorted(sessions, key=lambda session: session.started)


def run_sessions(run: RunFolder) -> list[Session]:
    """This run's last session with each start of each server, oldest first."""
    return sorted(run.read_all("sessions", Session), key=lambda session: session.started)


def where_session_was(session_id: str) -> RunRef | None:
    """The run that a session belongs to, if it was opened on this host."""
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((home.folder("sessions") / session_id).read_bytes(), type=RunRef)
    return None


def store_session(run: RunFolder, name: str, session: Session, ref: RunRef) -> None:
    """Store a session for the data set, for its run under `name`, and for `tracemill discard` on this host."""
    write_session(run.storage, session)
    run.write(name, session)
    remember_session(session.id, ref)


def remember_session(session_id: str, ref: RunRef) -> None:
    with suppress(OSError):
        home.replace_file(home.folder("sessions") / session_id, msgspec.json.encode(ref))


def launch_digest(launch: Launch | None) -> str | None:
    if launch is None:
        return None
    sides = (sorted(side.args.items()) for side in (launch.prefill, launch.decode) if side)
    return digest(sorted(launch.args.items()), *sides)
