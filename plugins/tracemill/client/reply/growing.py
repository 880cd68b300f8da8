"""One reply as it grows, through any number of tries on any number of servers."""

import asyncio
import math
import time
from contextlib import aclosing, suppress
from typing import NamedTuple

import numpy as np

from tracemill.client.backends.base import Ask, Piece
from tracemill.client.backends.faults import Corrupt, Fault, Refused, TooLong
from tracemill.client.pool import Pool
from tracemill.client.pool.endpoint import Endpoint
from tracemill.client.reply.request import ReplyRequest, no_ids
from tracemill.dataset.journal.unfinished import Stretch, UnfinishedReply
from tracemill.dataset.records import FinishReason
from tracemill.model.messages import Ids
from tracemill.quality.repetition import has_begun_to_loop

_MOST_MOVES = 2
_STAYS_SECONDS = 0.5  # on a server, before it may move
_LOOK_EVERY = 64  # tokens, for a loop


class Moved(Exception):
    """The reply has left its server, for a faster one that has promised it a slot."""

    def __init__(self, to: Endpoint) -> None:
        self.to = to


class Paused(Exception):
    """The reply has left its server just after a piece, so every token of it is in its store."""


class Arrival(NamedTuple):
    """A piece's tokens, which the server has made at an even pace between two times."""

    since: float
    until: float
    tokens: int
    context: float  # at the middle token
    retractions: int = 0

    def between(self, since: float, until: float) -> tuple[float, float]:
        """The tokens that were made between these times, and the context at the middle one."""
        seconds = self.until - self.since
        if seconds <= 0:
            return (self.tokens if since < self.until <= until else 0), self.context
        first = max(0, (since - self.since) / seconds)
        last = min(1, (until - self.since) / seconds)
        return self.tokens * max(0, last - first), self.context + self.tokens * (first + last - 1) / 2


class PieceStore:
    """The place for a chunk's pieces. The journal's writer stores what is in `growing` every few seconds."""

    def __init__(self, growing: set[UnfinishedReply], stored: dict[str, list[Stretch]]) -> None:
        """`stored` has what earlier attempts have left, by key."""
        self._growing = growing
        self._stored = stored
        self.tokens_received = 0
        self.tokens_cut_off = 0  # lost on the way to replies that were then left unfinished
        self.arrivals: list[Arrival] = []  # until the step takes them
        self.is_pausing = False  # set it to have each reply leave at its next piece
        self.streams = 0  # replies of which a server may hold tokens that we don't have

    @property
    def longest(self) -> int:
        """The tokens of the longest reply that is not finished."""
        return max((reply.tokens for reply in self._growing.copy()), default=0)  # the writer's thread changes the set

    def open(self, request: ReplyRequest, prompt_ids: Ids) -> UnfinishedReply:
        continues = request.continues.record if request.continues else ""
        reply = UnfinishedReply(
            request.conversation, request.key, continues, prompt_ids, self._stored.pop(request.key, ())
        )
        self._growing.add(reply)
        return reply

    def close(self, reply: UnfinishedReply) -> None:
        """Its reply is finished, and about to be stored as a record."""
        self._growing.discard(reply)


class GrowingReply:
    def __init__(self, request: ReplyRequest, prompt_ids: Ids, store: PieceStore, cuts_loops: bool) -> None:
        self._request = request
        self._model = request.chat.spec
        self._store = store
        self._cuts_loops = cuts_loops
        self._moves = 0
        self._recorded_ids = request.continues.output_ids if request.continues else no_ids()
        self.prompt_ids = prompt_ids
        self.unfinished = store.open(request, prompt_ids)
        self.finish_reason: FinishReason | None = None
        self.kept_tokens = 0  # that have arrived in this attempt, and that the next try will go on from
        # What a server had made of its next piece when it was interrupted never reached us, so that is an estimate.
        self.lost_tokens = self.unfinished.last_stored_tokens // 2
        self.logprobs: list[float] = []  # of the first ids; NaN where they were not asked for
        self.logprobs_wanted = 0  # how many more ids should have one, for the replay proof
        self.is_in_replay_sample = False

    @property
    def tokens(self) -> int:
        return len(self._recorded_ids) + self.unfinished.tokens

    @property
    def ids(self) -> Ids:
        return np.concatenate([self._recorded_ids, self.unfinished.ids])

    def prepare_for(self, endpoint: Endpoint, pool: Pool) -> None:
        """See how the ids so far stand: they may be a whole reply, or of no use on this server."""
        if self.finish_reason or not self.tokens:
            return
        sessions = [*self.unfinished.sessions, endpoint.session.id]
        if self._request.continues and len(self._recorded_ids):
            sessions.append(self._request.continues.session)
        if self.ids[-1] in self._model.stop_ids:  # it was interrupted just as it ended
            self.finish_reason = "stop"
        elif not endpoint.receiver.can_continue(self._model.sampling) or not pool.are_one_model(sessions):
            self.lost_tokens += len(self._recorded_ids)
            self._recorded_ids = no_ids()
            self._drop_new_ids()

    async def probe(self, endpoint: Endpoint, rid: str) -> None:
        """Have the server read it all, and make one token."""
        if ask := self._ask(endpoint, 1, rid):
            with suppress(Refused):  # `grow` gets the same refusal, and can tell a full context by it
                await endpoint.backend.generate(ask)
                self.lost_tokens += 1

    async def grow(self, endpoint: Endpoint, pool: Pool, cap: int, rid: str) -> None:
        """Until it has a finish reason. If this raises, what has arrived stays, and the next try goes on from there."""
        while not self.finish_reason:
            ask = self._ask(endpoint, cap - self.tokens, rid)
            try:
                self.finish_reason = await self._receive(endpoint, pool, ask) if ask else "length"
            except Corrupt:
                self._drop_new_ids()
                raise
            except TooLong as refusal:
                endpoint.context = min(refusal.context, endpoint.context or refusal.context)

    def _ask(self, endpoint: Endpoint, wanted: int, rid: str) -> Ask | None:
        """None if the reply so far fills its cap or the server's context."""
        ids = self.prompt_ids.tolist() + self.ids.tolist()
        room = endpoint.room_after(len(ids))
        tokens = wanted if room is None else min(wanted, room)
        if tokens < 1:
            if self.tokens:
                return None
            raise Refused(f"the prompt's {len(ids)} tokens don't fit the server's context of {endpoint.context}")
        sampling = {**self._model.sampling, "max_new_tokens": tokens, "stop_token_ids": self._model.stop_ids}
        if endpoint.session.takes_seeds:
            sampling["sampling_seed"] = self._request.seed
        logprobs = self.logprobs_wanted > 0 and endpoint.session.can_replay
        return Ask(ids, sampling, rid, self._model.vocab_size, logprobs=logprobs)

    async def _receive(self, endpoint: Endpoint, pool: Pool, ask: Ask) -> FinishReason:
        can_continue = endpoint.receiver.can_continue(ask.sampling)
        may_move = can_continue and self._moves < _MOST_MOVES
        sent, looked_at = time.monotonic(), self.tokens
        last_heard: float | None = None
        finish_reason: FinishReason | None = None
        try:
            async with aclosing(endpoint.generate(ask)) as pieces:
                async for piece in pieces:
                    self._take(piece, endpoint.session.id, can_continue)
                    is_first = last_heard is None
                    if is_first:
                        self._store.streams += 1
                    since, last_heard, finish_reason = last_heard or sent, time.monotonic(), piece.finish_reason
                    self._note_arrival(piece, seconds=last_heard - since)
                    if finish_reason:
                        continue  # to the stream's end, which keeps its connection usable
                    if self._cuts_loops and self.tokens - looked_at >= _LOOK_EVERY:
                        if has_begun_to_loop(self.ids, looked_at, self._request.chat.decode):
                            return "loop"
                        looked_at = self.tokens
                    if self._store.is_pausing and (can_continue or is_first):
                        self.unfinished.note_pause()
                        raise Paused
                    if may_move and last_heard - sent > _STAYS_SECONDS and (faster := pool.promise_faster(endpoint)):
                        self._moves += 1
                        raise Moved(faster)
        except (Fault, asyncio.CancelledError):
            if last_heard and not finish_reason:
                self.lost_tokens += endpoint.receiver.tokens_made_in(time.monotonic() - last_heard)
            raise
        finally:
            if last_heard is not None:
                self._store.streams -= 1
        if not finish_reason or not self.tokens:
            raise Fault("the reply has no ids")
        return finish_reason

    def _take(self, piece: Piece, session: str, can_continue: bool) -> None:
        count = len(piece.output_ids)
        if self.logprobs_wanted > 0 and piece.logprobs and len(self.logprobs) in (0, self.tokens):
            self.logprobs += [math.nan] * (self.tokens - len(self.logprobs))
            self.logprobs += piece.logprobs[: self.logprobs_wanted]
            self.logprobs_wanted -= count
        self.unfinished.add(session, piece.output_ids)
        self._store.tokens_received += count
        if can_continue or piece.finish_reason:
            self.kept_tokens += count

    def _note_arrival(self, piece: Piece, seconds: float) -> None:
        now, count = time.time(), len(piece.output_ids)
        context = len(self.prompt_ids) + self.tokens - count / 2
        self._store.arrivals.append(Arrival(now - seconds, now, count, context, piece.retractions))

    def _drop_new_ids(self) -> None:
        self.lost_tokens += self.unfinished.tokens
        self.kept_tokens = 0
        self.logprobs = []
        self.unfinished.void = True
        self.unfinished = self._store.open(self._request, self.prompt_ids)
