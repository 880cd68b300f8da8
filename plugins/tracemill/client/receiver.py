"""Receive a reply in pieces, in the way that costs this server least.

A stream is best, since the request keeps its slot. But routers drop `stream_interval`, so that SGLang sends all ids
again with every token, and they end any request at a timeout that they don't tell. There, a reply is a series of
bounded requests, each of which continues from the ids so far:

- A plain request is cheap, but if it outlasts the timeout it is lost, and the router sends it five times. So it asks
  only for what takes half as long as some request has lasted here.
- Until that is enough to be worth a request, a short stream does the work. Cutting one loses nothing.
"""

import logging
import time
import uuid
from array import array
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import count
from typing import Any

import msgspec
import numpy as np

from tracemill.client.backends.base import Ask, Backend, IntervalIgnored, Piece
from tracemill.client.backends.faults import Busy, Corrupt, Fault, Refused, TooLong, patiently
from tracemill.errors import FatalError
from tracemill.model.spec import NEUTRAL_SAMPLING

log = logging.getLogger(__name__)

_LARGEST = 1000  # ids in a piece, with room below 1,024 for a speculative step that overshoots
_SMALLEST = 8
_FIRST = 64  # while the pace is unknown
_SHORT_STREAM = 128
_WORTH_A_REQUEST = 256
_SECONDS = 5.0  # between two pieces of a stream
_MEMORY = 0.98  # of the pace, from one piece to the next


class Receiver:
    def __init__(
        self, backend: Backend, hang_timeout: float, pace: float | None = None, in_parts: bool = False
    ) -> None:
        """Preflight finds `pace`, in tokens a second for one request, and whether replies have to come `in_parts`."""
        self._backend = backend
        self._hang_timeout = hang_timeout
        self._seconds = 0.01  # so the first pieces soon outweigh the given pace
        self._tokens = (pace or 0) * self._seconds
        self._lasted = 0.0  # the longest that a request is known to be let run
        self._scouting = False  # a longer stream is finding out
        self._breaks: deque[tuple[float, float]] = deque(maxlen=64)  # when requests broke, and at what age
        self._timeout: float | None = None
        self.in_parts = in_parts
        self.piece_seconds = _SECONDS
        self.streams = 0  # that have had their first piece, and not yet their last

    @property
    def pace(self) -> float | None:
        return self._tokens / self._seconds or None

    @property
    def interval(self) -> int:
        """The ids in a piece. They come well within `hang_timeout`, so that silence means something."""
        wanted = self.pace * min(_SECONDS, self.piece_seconds, self._hang_timeout / 4) if self.pace else _FIRST
        return int(min(_LARGEST, max(_SMALLEST, wanted)))

    def tokens_made_in(self, seconds: float) -> int:
        """About how many the server has made of its next piece, so long after the last."""
        return int(min(seconds * (self.pace or 0), self.interval))

    def can_continue(self, sampling: dict[str, Any]) -> bool:
        """Whether a reply that goes on from its ids is drawn as it would have been in one request."""
        penalties = self._backend.abilities.forgetful_penalties
        return all(sampling.get(name) in (None, NEUTRAL_SAMPLING[name]) for name in penalties)

    async def generate(self, ask: Ask) -> AsyncGenerator[Piece, None]:
        """Ends with a piece that has a finish reason, or raises. Pieces before a Fault are sound, unless Corrupt."""
        most, divisible = ask.sampling["max_new_tokens"], self.can_continue(ask.sampling)
        made = array("i")
        for number in count():
            size, streamed = self._next_request(most - len(made), divisible)
            part_ends_at, finish = len(made) + size, None
            # An abort matches by prefix, so the first request's id stands for all.
            part = _part_of(ask, made.tolist(), size, rid=f"{ask.rid}-{number}" if number else ask.rid)
            scouts = self.in_parts and streamed and size > _SHORT_STREAM
            if scouts:
                self._scouting = True
            try:
                async with aclosing(self._request(part, streamed, divisible)) as pieces:
                    async for piece in pieces:
                        made.frombytes(piece.output_ids.tobytes())
                        finish = piece.finish_reason
                        if finish == "length" and made and made[-1] in ask.sampling.get("stop_token_ids", ()):
                            finish = "stop"  # SGLang looks at the length before the stop token
                        elif finish == "length" and part_ends_at <= len(made) < most:
                            finish = None
                        yield msgspec.structs.replace(piece, finish_reason=finish)
            except IntervalIgnored:
                self.in_parts = True
                if not divisible:
                    raise Busy("it streams token by token, so the reply is asked for again in one answer") from None
            finally:
                if scouts:
                    self._scouting = False
            if finish:
                return

    async def whole(self, ask: Ask) -> Piece:
        """A small request's whole reply, through passing faults."""
        made: list[int] = []

        async def attempt() -> Piece:
            if not self.can_continue(ask.sampling):
                made.clear()
            left = ask.sampling["max_new_tokens"] - len(made)
            rest = _part_of(ask, made, left, rid=f"{ask.rid}-{uuid.uuid4().hex[:8]}")
            try:
                async for piece in self.generate(rest):
                    made.extend(piece.output_ids.tolist())
            except Corrupt:
                made.clear()
                raise
            return Piece(np.array(made, np.int32), piece.finish_reason, piece.weight_version)

        return await patiently(attempt)

    def _next_request(self, left: int, divisible: bool) -> tuple[int, bool]:
        """How many tokens to ask for, and whether as a stream."""
        if not self.in_parts:
            return left, True
        if not divisible:
            return left, False
        safe = int(min(self._lasted / 2, self._hang_timeout / 4) * (self.pace or 0))
        if safe >= _WORTH_A_REQUEST:
            return min(left, safe, _LARGEST), False
        more_to_learn = not (self._scouting or self._timeout) and self._lasted < self._hang_timeout / 2
        return min(left, _LARGEST if more_to_learn else _SHORT_STREAM), True

    async def _request(self, ask: Ask, streamed: bool, divisible: bool) -> AsyncGenerator[Piece, None]:
        began = heard = time.monotonic()
        ended = started = False
        try:
            if not streamed:
                reply = await self._backend.generate(ask)
                self._note(len(reply.output_ids), since=began, began=began)
                yield reply
                return
            interval = None if self.in_parts else min(self.interval, ask.largest_piece or _LARGEST)
            async with aclosing(self._backend.stream(ask, interval)) as pieces:
                async for piece in pieces:
                    if started:
                        self._note(len(piece.output_ids), since=heard, began=began)
                    else:  # the wait for the first piece is the queue's and the prompt's, and says nothing of the pace
                        started = True
                        self.streams += 1
                    heard = time.monotonic()
                    ended = piece.finish_reason is not None
                    yield piece
            if not ended:
                raise Fault("the stream ended before the reply did")
        except Refused as refusal:
            context = refusal.context_limit(len(ask.prompt))
            if context is not None and context <= len(ask.prompt) + ask.sampling["max_new_tokens"]:
                raise TooLong(refusal, context) from None
            raise
        except Fault as fault:
            if ended:
                return
            if not self._is_timeout(time.monotonic() - began):
                raise
            if not divisible:
                raise FatalError(
                    f"{self._backend.url} ends requests after about {self._timeout:.0f} s, and a reply with sampling "
                    "penalties can't be continued. Raise the router's --request-timeout-secs, attach to its servers "
                    "directly, or remove the penalties."
                ) from None
            kind = Fault if started else Busy
            raise kind(f"cut at a timeout of about {self._timeout:.0f} s ({fault})") from None
        finally:
            if started:
                self.streams -= 1

    def _note(self, tokens: int, since: float, began: float) -> None:
        now = time.monotonic()
        self._tokens = self._tokens * _MEMORY + tokens
        self._seconds = self._seconds * _MEMORY + now - since
        self._lasted = max(self._lasted, now - began)

    def _is_timeout(self, age: float) -> bool:
        """A crash breaks requests at the same time. A timeout breaks them at the same age."""
        now = time.monotonic()
        if age < max(0.5, 0.8 * self._lasted):
            return False
        alike = [when for when, other in self._breaks if abs(other - age) < 0.1 * age]
        self._breaks.append((now, age))
        if self._timeout is None and len(alike) >= 2 and now - alike[0] > age / 2:
            self._timeout = age
            log.warning(
                "%s ends every request after about %.0f s, as a router's --request-timeout-secs or a proxy does. Long "
                "replies go on from their ids; a longer timeout would spare the server that work.",
                self._backend.url,
                age,
            )
        return self._timeout is not None and abs(self._timeout - age) < 0.2 * age


def _part_of(ask: Ask, made: list[int], tokens: int, rid: str) -> Ask:
    """A request for so many tokens after those that are made."""
    sampling = ask.sampling | {"max_new_tokens": tokens}
    return msgspec.structs.replace(ask, prompt=ask.prompt + made, sampling=sampling, rid=rid)
