"""How much a run has left to do. Nobody knows how long a reply will be, so there is often no answer."""

from collections.abc import Sequence

from tracemill.dataset.runs.progress import TIMELINE_SECONDS, ChunkProgress

_MOST_IN_FLIGHT = 0.25  # of a run's tokens, for its finished conversations to tell how long one is
_LEAST_DONE = 10  # conversations
_LAST_SHARE = 0.75  # of the longest conversation: about what the slowest one in flight has left
_OUTLIER_GROWTH = 3  # of a reply that is longer than any finished one, and still growing
_PACE_SECONDS = 600  # long enough for many pieces of each reply, even from a slow server


def tokens_left(chunks: Sequence[ChunkProgress], *, done: int, left: int) -> float | None:
    """`done` and `left` count the conversations of the run's chunks, also of those that have not begun."""
    mean = _mean_tokens(chunks, done)
    if mean is None:
        return None
    return max(0, left * mean - _tokens_in_flight(chunks) / 2)


def seconds_left(chunks: Sequence[ChunkProgress], *, done: int, left: int) -> float | None:
    """The time until the last conversation begins, and then until those in flight have ended.

    Averages tell the first part. The second is one reply's length, which may be anything up to the cap. So there is no
    estimate once the second part could be the larger.
    """
    mean = _mean_tokens(chunks, done)
    rate = _tokens_per_second(chunks)
    in_flight = sum(sum(chunk.left.values()) - chunk.unbegun for chunk in chunks if chunk.live)
    if mean is None or done < _LEAST_DONE or not rate or in_flight <= 0:
        return None
    until_the_last_begins = (left - in_flight) * mean / rate
    longest_takes = _longest_tokens(chunks) / (rate / in_flight)
    if until_the_last_begins < longest_takes:
        return None
    return until_the_last_begins + _LAST_SHARE * longest_takes


def _longest_tokens(chunks: Sequence[ChunkProgress]) -> int:
    finished = max(chunk.longest_tokens for chunk in chunks)
    growing = max(chunk.longest_in_flight for chunk in chunks if chunk.live)
    return _OUTLIER_GROWTH * growing if growing > finished else finished


def _tokens_in_flight(chunks: Sequence[ChunkProgress]) -> int:
    return max(0, sum(chunk.tokens - chunk.finished_tokens for chunk in chunks))


def _mean_tokens(chunks: Sequence[ChunkProgress], done: int) -> float | None:
    """Short conversations end first. So their mean is too low, and with all the tokens in flight it is too high."""
    finished = sum(chunk.finished_tokens for chunk in chunks)
    in_flight = _tokens_in_flight(chunks)
    if not done or in_flight > _MOST_IN_FLIGHT * (finished + in_flight):
        return None
    return (finished + in_flight / 2) / done


def _tokens_per_second(chunks: Sequence[ChunkProgress]) -> float:
    """Of late. It counts from the first token of that time, so a pause that began earlier doesn't lower it."""
    now = max((chunk.updated for chunk in chunks), default=0)
    first_tick = (now - _PACE_SECONDS) // TIMELINE_SECONDS
    recent = [(tick, tokens) for chunk in chunks for tick, tokens in chunk.timeline.items() if tick >= first_tick]
    if not recent:
        return 0
    began = min(chunk.began for chunk in chunks if chunk.timeline)
    since = max(began, min(recent)[0] * TIMELINE_SECONDS)
    return sum(tokens for _, tokens in recent) / max(1, now - since)
