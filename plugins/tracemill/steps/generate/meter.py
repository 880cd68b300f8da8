"""Count a chunk's usage of its servers: their time by what limited them, and the tokens that they made in it."""

from collections.abc import Iterable, Sequence

from tracemill.client.pool.limits import Reading
from tracemill.client.reply.growing import Arrival
from tracemill.dataset.runs.usage import Limit, Span, Usage


class Meter:
    def __init__(self, usage: Usage, launched_since: float | None) -> None:
        """A server that the run has launched costs from its start, but not from before `launched_since`."""
        self._usage = usage
        self._launched_since = launched_since
        self._last_read: float | None = None
        self._spans: dict[str, Span] = {}  # of the servers that are up
        self._busy: list[tuple[float, float]] = []

    def note(self, readings: Sequence[Reading], arrivals: Iterable[Arrival], now: float) -> None:
        """The readings stand for the time since the last call."""
        self._note_servers(readings, now)
        self._note_arrivals(arrivals)

    def _note_servers(self, readings: Sequence[Reading], now: float) -> None:
        usage = self._usage
        since, self._last_read = self._last_read or now, now
        self._spans = {each.server: self._spans.get(each.server) or self._new_span(each, now) for each in readings}
        gpus = sum(reading.gpus or 1 for reading in readings)
        for reading in readings:
            self._spans[reading.server].until = now
            gpu_seconds = (now - since) * reading.share * (reading.gpus or 1)
            usage.seconds[reading.limit] = usage.seconds.get(reading.limit, 0) + gpu_seconds / gpus
            if reading.limit is not Limit.PROMPTS:
                usage.busy_gpu_seconds += gpu_seconds
                usage.busy_pool_seconds += gpu_seconds / gpus * reading.cache_use
        if any(reading.limit is not Limit.PROMPTS for reading in readings):
            if self._busy and self._busy[-1][1] == since:
                since, _ = self._busy.pop()
            self._busy.append((since, now))

    def _note_arrivals(self, arrivals: Iterable[Arrival]) -> None:
        """Tokens count for the time in which they were made, which may be long before they arrive."""
        usage = self._usage
        for arrival in arrivals:
            usage.tokens += arrival.tokens
            usage.contexts += arrival.tokens * arrival.context
            usage.retractions += arrival.retractions
            for since, until in reversed(self._busy):
                if until <= arrival.since:
                    break
                tokens, context = arrival.between(since, until)
                usage.busy_tokens += tokens
                usage.busy_contexts += tokens * context

    def _new_span(self, reading: Reading, now: float) -> Span:
        since = now
        if self._launched_since and reading.started:
            since = min(now, max(reading.started, self._launched_since))
        self._usage.spans.append(Span(reading.server, reading.gpus, since=since, until=now))
        return self._usage.spans[-1]
