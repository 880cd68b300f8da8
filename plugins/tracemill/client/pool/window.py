"""How many requests a server should hold, and how many of those may be one chunk's.

A server should hold all that it can run, and a short queue behind them. Its own load tells how many requests others
have there, so chunks share its slots from any number of hosts. A router tells no load. There a chunk takes what the
run's earlier chunks leave.
"""

import time
from dataclasses import dataclass

from tracemill.client.backends.base import Size
from tracemill.launch.agent.health import Load

MOST_SLOTS = 8192

_GUESSED_SLOTS = 128
_MOST_SLOTS_AT_FIRST = 512  # a server may report thousands of slots that its KV cache could never fill
_FULL_CACHE = 0.95
_NEARLY_ALL = 0.9
_TRIAL_GROWTH = 1.5
_WORTHWHILE_GAIN = 1.1
_REST_FOR_TRIALS = 10


def _queue(running: int) -> int:
    """Enough that a slot finds work while the client handles a burst of replies, or hands over to the next chunk."""
    return max(2, running // 4)


@dataclass
class _Trial:
    """A measurement of the server's rate at one size of the window."""

    began: float
    earlier_size: int = 0
    earlier_rate: float = 0
    replies: int = 0
    tokens: int = 0
    seconds: float = 0


class Window:
    def __init__(self, size: Size, *, tells_load: bool, fixed: int | None = None, ceiling: int | None = None) -> None:
        """`fixed` is the recipe's concurrency, and `ceiling` is what the way to the server can carry."""
        self.tells_load = tells_load
        self._is_fixed = fixed is not None
        self._ceiling = ceiling
        self._slots = min(size.slots, MOST_SLOTS)
        most = self._slots or MOST_SLOTS
        self._largest = most + _queue(most)
        first = min(self._slots, _MOST_SLOTS_AT_FIRST) or min(_GUESSED_SLOTS * size.servers, MOST_SLOTS)
        self._size = fixed or first + _queue(first)
        self._refusals = 0
        self._others = 0  # requests at the server that aren't ours, as of its last load
        self._ahead = 0  # requests that the run's earlier chunks could send there
        self._trial = _Trial(time.monotonic())
        # After a crash, an earlier chunk empties the server on purpose, to find the prompt that is at fault.
        self.waits_its_turn = False

    @property
    def size(self) -> int:
        """How many requests the server should hold in all."""
        return max(1, self._size - self._refusals)

    @property
    def others(self) -> int:
        return self._others if self.tells_load else min(self._ahead, self.size)

    @property
    def is_shared(self) -> bool:
        """Whether others may have requests at the server. An earlier chunk's can be newer than the last load."""
        return self._others > 0 or self._ahead > 0

    @property
    def limit(self) -> int:
        """How many requests this chunk may have at the server."""
        return min(self._share, self._ceiling) if self._ceiling else self._share

    @property
    def _share(self) -> int:
        free = self.size - self.others
        left_to_us = self.size - self._ahead
        if left_to_us <= 0:  # the earlier chunks fill the window first, so we take only room that they visibly leave
            return 0 if self.waits_its_turn else max(0, free - self.size // 10)
        least = min(left_to_us, max(1, self.size // 5))  # another client that fills the server must not shut us out
        return max(free, least)

    @property
    def slots(self) -> int:
        """About how many requests the server runs at once, rather than queues."""
        running = self.size if self._is_fixed else max(1, self.size * 4 // 5)
        return min(running, self._slots or _GUESSED_SLOTS)

    def holds_back(self, held: int) -> bool:
        """Whether the recipe's concurrency keeps a server that holds so many requests from getting more."""
        return self._is_fixed and held >= _NEARLY_ALL * self.size

    def is_short_of(self, held: int) -> bool:
        """Whether so many requests leave slots idle."""
        return held < _NEARLY_ALL * self.slots

    def give_way(self, ahead: int, their_size: int) -> None:
        """To the run's earlier chunks. Without a load, we also begin at the size that they have found by trial."""
        self._ahead = ahead
        if ahead >= self.size and self._grows_by_trial:
            self._size = max(self._size, min(their_size, self._largest))

    def note_refusal(self) -> None:
        """A 429 or 503. A server that refuses whatever it can't hold so brings the size down to what it can."""
        if not self._is_fixed:
            self._refusals = min(self._refusals + 1, self._size - 1)

    def recover(self) -> None:
        """Call this every second, to undo the effect of refusals."""
        self._refusals = max(0, self._refusals - _queue(self.size))

    def note_load(self, load: Load, ours: int) -> None:
        self._others = max(0, load.requests - ours)
        if self._is_fixed:
            return
        running = load.requests - load.waiting
        if load.cache_use >= _FULL_CACHE:
            wanted = max(2, running)
        elif load.waiting:
            wanted = running + _queue(running)
        else:  # there may merely have been nothing to send
            wanted = max(self._size, running + _queue(running))
        self._size = min(wanted, self._largest)

    def note_streams(self, streams: int) -> None:
        """A server has at least as many slots as it streams to at once. If none of ours waits, it may have more."""
        if not self._grows_by_trial or not streams:
            return
        left_to_us = self._size - self._ahead
        none_waits = left_to_us > 0 and streams >= _NEARLY_ALL * left_to_us
        wanted = min(self._largest, self._size + streams if none_waits else streams + _queue(streams))
        if wanted > self._size:
            self._size = wanted
            self._trial = _Trial(time.monotonic())

    def note_reply(self, tokens: int, seconds: float, ours: int) -> None:
        """Without a load or streams to go by, grow for as long as that raises the rate, and try again after a rest."""
        trial, now = self._trial, time.monotonic()
        is_full = ours + self.others >= 0.75 * self._size
        if not self._grows_by_trial or not is_full or now - seconds < trial.began:
            return
        trial.replies += 1
        trial.tokens += tokens
        trial.seconds += seconds
        if trial.replies < self._size:
            return
        rate = self._size * trial.tokens / trial.seconds
        if rate < _WORTHWHILE_GAIN * trial.earlier_rate:
            self._size = trial.earlier_size
            self._trial = _Trial(began=now + _REST_FOR_TRIALS * (now - trial.began))
        else:
            self._trial = _Trial(began=now, earlier_size=self._size, earlier_rate=rate)
            self._size = min(self._largest, int(self._size * _TRIAL_GROWTH))

    @property
    def _grows_by_trial(self) -> bool:
        return not self._is_fixed and not self.tells_load
