"""Measure one try: what its chunks receive, in slices of equal time."""

import statistics
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from tracemill.client.pool.limits import Reading
from tracemill.client.reply.growing import Arrival
from tracemill.dataset.runs.tuning import Slice
from tracemill.dataset.runs.usage import Limit, main_limit
from tracemill.steps.tune.comparison import SLICES, mean_of

_MOST_SLICES = 20
_RISING = 1.25  # from one slice to the next
_GROWING = 1.15  # from one half of the last slices to the other


@dataclass
class _Bin:
    tokens: float = 0
    contexts: float = 0
    limits: dict[Limit, float] = field(default_factory=lambda: defaultdict(float))
    servers: set[str] = field(default_factory=set)


class Gauge:
    """Any chunk's thread may call `note`."""

    def __init__(self, slice_seconds: float) -> None:
        self._seconds = slice_seconds
        self._lock = threading.RLock()
        self._began: float | None = None
        self._until = 0.0  # the end of the measurement
        self._bins: dict[int, _Bin] = defaultdict(_Bin)
        self._waits: deque[float] = deque([0], maxlen=200)  # between a reply's pieces
        self._up: dict[int, set[str]] = {}  # by chunk
        self._away: set[str] = set()
        self._was_whole_or_down = 0.0  # the last time that all servers were up, or none
        self._has_ended = False
        self.servers: dict[str, Reading] = {}
        self.seconds_without_a_server = 0.0  # for which the others have gone on
        self.retractions = 0

    def note(self, chunk: int, readings: Sequence[Reading], arrivals: Sequence[Arrival], now: float) -> None:
        with self._lock:
            up = {reading.server for reading in readings}
            if not self._has_ended:
                self._note_absences(up, lost=self._up.get(chunk, up) - up, now=now)
            self._up[chunk] = up
            if self._away:
                return
            self.servers |= {reading.server: reading for reading in readings}
            began = self._began = self._began or now
            current = self._bins[int((now - began) // self._seconds)]
            current.servers |= up
            for reading in readings:
                current.limits[reading.limit] += reading.share
            for arrival in arrivals:
                self._spread(arrival, began)
            if not self._has_ended:  # most tokens of the last seconds are still on their way
                self._until = max(self._until, now - statistics.median(self._waits))

    def _note_absences(self, up: set[str], lost: set[str], now: float) -> None:
        """After an outage the servers read their replies again, so the measurement begins anew."""
        self._away = (self._away | lost) - up
        if lost:
            self._began, self._until = None, 0.0
            self._bins.clear()
        if not (self._away and up):
            self._was_whole_or_down = now
        self.seconds_without_a_server = now - self._was_whole_or_down

    def _spread(self, arrival: Arrival, began: float) -> None:
        self.retractions += arrival.retractions
        if arrival.tokens > 1:
            self._waits.append(arrival.until - arrival.since)
        first, last = (int((moment - began) // self._seconds) for moment in (arrival.since, arrival.until))
        for number in range(first, last + 1):
            tokens, context = arrival.between(began + number * self._seconds, began + (number + 1) * self._seconds)
            self._bins[number].tokens += tokens
            self._bins[number].contexts += tokens * context

    def end(self) -> None:
        """What arrives later still counts for the slices so far."""
        self._has_ended = True

    @property
    def gpus(self) -> int:
        """A server that tells of none counts as one."""
        return sum(reading.gpus or 1 for reading in self.servers.values())

    @property
    def limit(self) -> Limit:
        seconds: dict[Limit, float] = defaultdict(float)
        for each in self._steady()[-SLICES:]:
            for limit, count in each.limits.items():
                seconds[limit] += count
        return main_limit(seconds)

    @property
    def lacks_prompts(self) -> bool:
        return any(map(_lacks_prompts, self._whole_bins()[1:]))

    def has_enough(self) -> bool:
        """It waits a while for the contexts to level off, since the rest of the run will have those."""
        slices = self.slices()
        supplied = [each for each in self._whole_bins() if not _lacks_prompts(each)]
        return len(supplied) >= _MOST_SLICES or (len(slices) >= SLICES and is_level(slices))

    def slices(self) -> list[Slice]:
        slices: list[Slice] = []
        for each in self._steady():
            context = each.contexts / each.tokens if each.tokens else slices[-1].context
            slices.append(Slice(3600 * each.tokens / self._seconds / self.gpus, context))
        return slices

    def _whole_bins(self) -> list[_Bin]:
        with self._lock:
            count = int((self._until - self._began) // self._seconds) if self._began else 0
            bins = [self._bins[number] for number in range(count)]
            return [_Bin(each.tokens, each.contexts, dict(each.limits), set(each.servers)) for each in bins]

    def _steady(self) -> list[_Bin]:
        """Without the start, when the server reads the replies that it takes over, and without any drain."""
        bins = [each for each in self._whole_bins()[1:] if not _lacks_prompts(each)]
        while bins and (
            not bins[0].tokens
            or len(bins[0].servers) < len(self.servers)
            or (len(bins) > 1 and bins[1].tokens > _RISING * bins[0].tokens)
        ):
            del bins[0]
        return bins


def _lacks_prompts(measured: _Bin) -> bool:
    return measured.limits.get(Limit.PROMPTS, 0) > sum(measured.limits.values()) / 10


def is_level(slices: Sequence[Slice]) -> bool:
    last = slices[-SLICES:]
    half = len(last) // 2
    return mean_of(last[half:]).context < _GROWING * mean_of(last[:half]).context
