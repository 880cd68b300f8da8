"""Ending a run early: its budget is spent, or someone has said `tracemill finish`."""

import math
from datetime import UTC, datetime, time, timedelta

import msgspec

from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.progress import ChunkProgress
from tracemill.recipe.schema import Budget
from tracemill.storage import documents

_CLOSED = "closed.json"


class _Closed(msgspec.Struct):
    reason: str


def close_run(run: RunFolder, reason: str) -> None:
    """Admit no more work, and let the run publish what it has."""
    run.write_once(_CLOSED, _Closed(reason))


def closed(run: RunFolder) -> str | None:
    """Why the run was closed, if it was."""
    marker = run.read(_CLOSED, _Closed)
    return marker.reason if marker else None


class BudgetWatch:
    """Tells a step when its run admits no more work."""

    def __init__(self, run: RunFolder, limits: Budget, started: datetime, chunk: int | None = None) -> None:
        """`chunk`: the caller's own, whose tokens it tells `spent` itself."""
        self._run = run
        self._limits = limits
        self._started = started
        self._chunk = chunk
        self._until = _next(limits.until, started) if limits.until else None
        self._closed: str | None = None
        self._tags: dict[str, str] = {}  # of the progress files, as they were last read
        self._tokens: dict[str, int] = {}  # of the other chunks, by their progress file
        self._others_tokens = 0

    def poll(self) -> None:
        self._closed = closed(self._run)
        if not self._limits.tokens:
            return
        storage = self._run.storage
        for key, entry in storage.list(self._run.key("progress")).items():
            if self._tags.get(key) == entry.tag:
                continue
            if progress := documents.read(storage, key, ChunkProgress):
                self._tokens[key] = 0 if progress.index == self._chunk else progress.tokens
                self._tags[key] = entry.tag
        self._others_tokens = sum(list(self._tokens.values()))  # a copy, since another thread may poll too

    def spent(self, own_tokens: int = 0) -> str | None:
        """Why no more work may begin, as of the last poll. Touches no storage."""
        limits = self._limits
        if self._closed:
            return self._closed
        if limits.tokens and self._others_tokens + own_tokens >= limits.tokens:
            return "the token budget is spent"
        if limits.time and (datetime.now(UTC) - self._started).total_seconds() >= limits.time:
            return "the time budget is spent"
        if self._until and datetime.now(UTC) >= self._until:
            return f"it is {limits.until} UTC, the budget's end"
        return None


def seconds_until_spent(limits: Budget, started: datetime, tokens: int, tokens_per_second: float) -> float:
    """When the budget will end a run that has made so many tokens. Infinite if it won't."""
    now = datetime.now(UTC)
    seconds = [math.inf]
    if limits.tokens and tokens_per_second:
        seconds.append((limits.tokens - tokens) / tokens_per_second)
    if limits.time:
        seconds.append(limits.time - (now - started).total_seconds())
    if limits.until:
        seconds.append((_next(limits.until, started) - now).total_seconds())
    return max(0, min(seconds))


def _next(time_of_day: str, after: datetime) -> datetime:
    moment = datetime.combine(after.astimezone(UTC).date(), time.fromisoformat(time_of_day), UTC)
    return moment if moment > after else moment + timedelta(days=1)
