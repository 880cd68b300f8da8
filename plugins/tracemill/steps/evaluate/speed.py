"""Tokens a second, on work like a run's.

What a drafter gains depends on the length of the contexts. So requests take up the evaluation's replies at places that
are drawn evenly from all their tokens, which is where a long run's requests stand at any moment.
"""

import asyncio
import logging
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import pairwise

from msgspec.structs import replace

from tracemill.client.backends.faults import Busy, Fault, Refused
from tracemill.client.pool import Pool
from tracemill.client.pool.endpoint import Endpoint, Outage
from tracemill.client.reply.growing import Arrival
from tracemill.client.tasks import task_group
from tracemill.dataset.evaluations import Estimate, Speed
from tracemill.errors import TracemillError
from tracemill.steps.evaluate.intervals import ratio
from tracemill.steps.evaluate.replies import Reply, narrows_context

log = logging.getLogger(__name__)

_LONE_TOKENS = 64  # in each request of the low load, so that it meets many replies
_LARGEST_PIECE = 64  # a full server answers each request far more slowly than the pace that sized a run's pieces
_LATE_SECONDS = 120  # for which a piece is waited for
_MOST_UNHEARD = 0.1  # of the streams. One that SGLang has retracted makes no tokens, and sends none.
_SLICES = 6  # of the full load's time, each of which is a sample
_LOOK_SECONDS = 0.02
_IDLE_SECONDS = 60


class Unmeasured(TracemillError):
    """The speed can't be told. The acceptance stands all the same."""


@dataclass
class _Stream:
    heard: list[Arrival] = field(default_factory=list)
    has_ended: bool = False

    @property
    def is_flowing(self) -> bool:
        return bool(self.heard) and not self.has_ended

    def has_gone_on_since(self, moment: float) -> bool:
        return len(self.heard) > 1 and self.heard[-1].until > moment

    def tokens_between(self, start: float, end: float) -> float:
        return sum(piece.between(start, end)[0] for piece in self.heard)

    def hear(self, tokens: int, now: float) -> None:
        since = self.heard[-1].until if self.heard else now
        self.heard.append(Arrival(since, now, tokens, context=0))


async def measure_speed(pool: Pool, replies: Sequence[Reply], seconds: float) -> Speed:
    """Each of the two loads is timed for so many seconds."""
    replies = [reply for reply in replies if reply.stretches]
    await _require_all_to_ourselves(pool)
    log.info("Timing one request at a time")
    low_load = await _low_load(pool.up[0], replies, seconds)
    await _require_all_to_ourselves(pool)
    log.info("Timing a full server")
    full_load, requests = await _full_load(pool, replies, seconds)
    await asyncio.gather(*(endpoint.abort_all() for endpoint in pool.up))
    await _require_all_to_ourselves(pool)
    if not (low_load and full_load and full_load.value):
        raise Unmeasured("no tokens came in the time that was measured")
    return Speed(low_load, full_load, requests)


async def _require_all_to_ourselves(pool: Pool) -> None:
    """Requests that have just ended stay in a server's load until its next step."""
    if not all(server.up for server in pool.roster.states()):
        raise Unmeasured("a server is down")
    if not all(endpoint.window.tells_load for endpoint in pool.up):
        raise Unmeasured("a router doesn't tell whether others use its servers. Attach to one of them")
    deadline = time.monotonic() + _IDLE_SECONDS
    while time.monotonic() < deadline:
        await asyncio.gather(*(endpoint.read_load() for endpoint in pool.up))
        if not pool.is_in_use:
            return
        await asyncio.sleep(0.2)
    raise Unmeasured("others were using the server")


def _places(replies: Sequence[Reply]) -> Iterator[tuple[Reply, int]]:
    """The same for each server that is timed."""
    chance = random.Random(0)
    lengths = [len(reply.ids) for reply in replies]
    while True:
        (reply,) = chance.choices(replies, lengths)
        yield reply, chance.randrange(len(reply.ids))


async def _low_load(endpoint: Endpoint, replies: Sequence[Reply], seconds: float) -> Estimate | None:
    """From each request's first token on, as its reader would see it."""
    samples, places = [], _places(replies)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        stream, (reply, after) = _Stream(), next(places)
        await _listen(stream, endpoint, reply, after, most=_LONE_TOKENS)
        if len(stream.heard) > 1:
            samples.append(
                (sum(piece.tokens for piece in stream.heard[1:]), stream.heard[-1].until - stream.heard[0].until)
            )
    return ratio(samples)


async def _full_load(pool: Pool, replies: Sequence[Reply], seconds: float) -> tuple[Estimate | None, int]:
    """With as many requests as a run would send. Returns too how many of them were being answered at once."""
    streams: list[_Stream] = []
    async with task_group() as group:
        filling = group.create_task(_keep_full(pool, replies, streams))
        requests = await _until_no_more_begin(streams, patience=seconds / _SLICES)
        start = time.monotonic()
        end = start + seconds
        await asyncio.sleep(seconds)
        await _until_heard_from(streams, after=end, patience=seconds)
        filling.cancel()
    edges = [start + seconds * number / _SLICES for number in range(_SLICES + 1)]
    slices = [(sum(each.tokens_between(a, b) for each in streams), b - a) for a, b in pairwise(edges)]
    return ratio(slices), requests


async def _keep_full(pool: Pool, replies: Sequence[Reply], streams: list[_Stream]) -> None:
    """A request that adds to the load begins within a reply. One that takes another's place begins at a prompt."""
    places, chance = _places(replies), random.Random(0)
    most = 0
    async with task_group() as group:
        while True:
            endpoint = await pool.least_busy(None)
            in_flight = sum(each.in_flight for each in pool.up) + 1
            reply, after = next(places) if in_flight > most else (chance.choice(replies), 0)
            most = max(most, in_flight)
            streams.append(_Stream())
            group.create_task(_listen(streams[-1], endpoint, reply, after)).add_done_callback(lambda _: pool.changed())
            await asyncio.sleep(0)  # so that the request is counted


async def _until_no_more_begin(streams: Sequence[_Stream], patience: float) -> int:
    """SGLang reads all the contexts that it has room for before it goes on with any. Returns their number."""
    most, since = 0, time.monotonic()
    while time.monotonic() - since < patience or not any(each.has_gone_on_since(since) for each in streams):
        await asyncio.sleep(_LOOK_SECONDS)
        if (flowing := sum(each.is_flowing for each in streams)) > most:
            most, since = flowing, time.monotonic()
    return max(most, 1)


async def _until_heard_from(streams: Sequence[_Stream], *, after: float, patience: float) -> None:
    """Tokens that were made before that time are still on their way. The last few streams get only `patience`."""
    flowing = [each for each in streams if each.is_flowing]
    while unheard := sum(each.is_flowing and each.heard[-1].until < after for each in flowing):
        waited = time.monotonic() - after
        if unheard <= _MOST_UNHEARD * len(flowing) and waited > patience:
            return
        if waited > patience + _LATE_SECONDS:
            raise Unmeasured(f"{unheard} of {len(flowing)} requests sent nothing for {waited:.0f} s")
        await asyncio.sleep(_LOOK_SECONDS)


async def _listen(stream: _Stream, endpoint: Endpoint, reply: Reply, after: int, most: int | None = None) -> None:
    try:
        async with endpoint.request() as rid:
            if ask := reply.ask(endpoint, rid, after=after, most=most):
                # In a run, each request fills the KV pool with a context of its own.
                ask = replace(ask, largest_piece=_LARGEST_PIECE, is_uncached=most is None)
                async with aclosing(endpoint.generate(ask)) as pieces:
                    async for piece in pieces:
                        stream.hear(len(piece.output_ids), time.monotonic())
    except Busy:
        await asyncio.sleep(_LOOK_SECONDS)  # the window has shrunk
    except Refused as refusal:
        if not (ask and narrows_context(refusal, endpoint, ask)):
            raise Unmeasured(f"the server refused a request ({refusal})") from None
    except (Fault, Outage) as error:
        raise Unmeasured(f"the server failed under the load ({str(error) or 'it went down'})") from None
    finally:
        stream.has_ended = True
