"""What holds a server back, by the loads that it has reported in the last seconds."""

from collections import deque
from dataclasses import dataclass

from tracemill.dataset.runs.usage import Limit
from tracemill.launch.agent.health import Load

_MEMORY_SECONDS = 10  # SGLang renews its load only after a prefill, or every 15 steps
_FULL = 0.9
_MOSTLY = 0.5


@dataclass(frozen=True)
class Reading:
    """One server, as one chunk sees it just now."""

    server: str
    limit: Limit
    share: float  # of the requests there that are this chunk's
    gpus: int = 0
    slots: int = 0
    cache_use: float = 0
    started: float | None = None


class LimitWatch:
    def __init__(self, *, prefills_apart: bool = False) -> None:
        """`prefills_apart`: other GPUs do the prefill, so it holds nothing back until they are always busy."""
        self._most_prefill = _FULL if prefills_apart else _MOSTLY
        self._loads: deque[tuple[float, Load]] = deque()
        self._retracted = float("-inf")

    @property
    def load(self) -> Load | None:
        return self._loads[-1][1] if self._loads else None

    def note_load(self, load: Load, now: float) -> None:
        self._loads.append((now, load))
        while now - self._loads[0][0] > _MEMORY_SECONDS:
            self._loads.popleft()

    def note_retraction(self, now: float) -> None:
        self._retracted = now

    def limit(self) -> Limit | None:
        """None if the server could take more requests than it has."""
        if not any(load.requests for _, load in self._loads):
            return Limit.UNTOLD
        now, last = self._loads[-1]
        if last.cache_use >= _FULL or now - self._retracted < _MEMORY_SECONDS:
            return Limit.POOL
        if self._prefill_share() >= self._most_prefill:
            return Limit.PREFILL
        running = self._running()
        if last.slots and running >= _FULL * last.slots:
            return Limit.SLOTS
        if last.waiting <= running * (1 - _FULL):
            return None
        # SGLang keeps room in the pool for what the running requests may yet make. So with slots free and time to
        # prefill, a queue waits for the pool, however empty that looks.
        return Limit.POOL if last.slots and last.prefill_seconds is not None else Limit.UNTOLD

    def _prefill_share(self) -> float:
        (began, first), (now, last) = self._loads[0], self._loads[-1]
        if first.prefill_seconds is None or last.prefill_seconds is None:
            return 0
        return (last.prefill_seconds - first.prefill_seconds) / (now - began or 1)

    def _running(self) -> float:
        """A load that follows a prefill lacks the requests of that prefill, so the steps' mean batch counts too."""
        first, last = self._loads[0][1], self._loads[-1][1]
        steps = last.decode_steps - first.decode_steps
        batch = (last.decode_requests - first.decode_requests) / steps if steps > 0 else 0
        return max(batch, last.requests - last.waiting)
