"""What a run's chunks tell each other, and anyone watching, through small files."""

import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

import msgspec

from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.results import Lengths
from tracemill.dataset.runs.usage import Usage
from tracemill.storage import StorageError
from tracemill.storage.hold import has_lapsed

SHARE_SECONDS = 2.0  # how often a chunk writes its progress and reads the others'
TIMELINE_SECONDS = 5
_LEAST_LOG_SECONDS = 15.0
_MOST_LOG_SECONDS = 300.0

progress_log = logging.getLogger("tracemill.progress")  # for lines that only say that something is still going on


class Seldom:
    """When to log a line of progress: soon at first, and ever more rarely while the work lasts."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._due = self._began + _LEAST_LOG_SECONDS

    def is_due(self) -> bool:
        now = time.monotonic()
        if now < self._due:
            return False
        self._due = now + min(now - self._began, _MOST_LOG_SECONDS)
        return True


class ServerState(msgspec.Struct, frozen=True):
    name: str
    up: bool
    trouble: str = ""  # why it isn't, if that is known
    requests: int = 0
    silence: float = 0  # the seconds for which it has shown no progress though it is up, once they are unusually many


class ChunkProgress(msgspec.Struct):
    index: int
    state: Literal["running", "done", "failed"] = "running"
    left: dict[str, int] = {}  # conversations, by source
    updated: float = 0
    error: str | None = None
    stopped_by: str | None = None  # the breaker's trip, if one has stopped it
    # In this attempt:
    slots: int = 0  # how many requests its servers should hold
    demand: int = 0  # how many requests it could have in flight
    unbegun: int = 0  # conversations
    longest_in_flight: int = 0  # a reply's tokens so far
    cut_off_tokens: int = 0  # lost on the way to replies that it has left unfinished, which have no record to say so
    servers: list[ServerState] = []
    # In all attempts:
    began: float = 0
    tokens: int = 0
    finished_tokens: int = 0  # of the conversations that are done
    longest_tokens: int = 0  # of one of those
    request_seconds: float = 0
    kept_tokens: int = 0  # of the finished replies that pass the checks
    wasted_tokens: int = 0  # of the others, and those lost on the way to any
    timeline: dict[int, int] = {}  # tokens, by the tick in which they arrived
    faults: dict[str, int] = {}
    lengths: Lengths = msgspec.field(default_factory=Lengths)
    usage: Usage = msgspec.field(default_factory=Usage)

    @property
    def live(self) -> bool:
        """The hold can't tell this: it is the whole run's, and other chunks renew it after this one was killed."""
        return self.state == "running" and not has_lapsed(self.updated)


class BreakerState(msgspec.Struct, frozen=True):
    recent: str = ""  # one letter for each of the last replies
    trip: str | None = None
    message: str = ""


class _Wait(msgspec.Struct, frozen=True):
    news: str  # empty once it is over
    updated: float


BREAKER = "breaker.json"


def chunk_progress(run: RunFolder, index: int) -> ChunkProgress | None:
    return run.read(f"progress/{index:05d}.json", ChunkProgress)


def all_progress(run: RunFolder) -> list[ChunkProgress]:
    return run.read_all("progress", ChunkProgress)


def usage_of(chunks: Iterable[ChunkProgress]) -> Usage:
    return sum((chunk.usage for chunk in chunks), Usage())


def tell_of_wait(run: RunFolder, server: str, news: str) -> None:
    """The news lapses unless it is told again, so that a step that was killed leaves none."""
    with suppress(StorageError):
        run.write(f"waits/{server}.json", _Wait(news, time.time()))


def waits(run: RunFolder) -> list[str]:
    """What the servers that are not ready are waiting for: Slurm's queue, the GPUs, their weights."""
    fresh = (wait for wait in run.read_all("waits", _Wait) if not has_lapsed(wait.updated))
    return list(dict.fromkeys(wait.news for wait in fresh if wait.news))


def reset_breaker(run: RunFolder) -> None:
    run.write(BREAKER, BreakerState())
