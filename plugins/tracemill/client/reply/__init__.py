"""One reply, from request to finish. Each call goes down this list, and none comes back up:

Replier.reply        tries until there is a reply; `retries` picks each try's server
Replier._try         one try: the prompt's ids, the reply's ids, its tool calls
GrowingReply.grow    keeps what has arrived, cuts a loop, and moves to a faster server
Endpoint.generate    one server's requests, which an outage interrupts
Receiver.generate    a stream, or a series of bounded requests
Backend.stream       the server's own protocol
"""

import asyncio
from dataclasses import dataclass

import numpy as np

from tracemill.client.backends.faults import Fault, Refused
from tracemill.client.pool import Pool
from tracemill.client.pool.endpoint import Endpoint, Outage
from tracemill.client.rendering import render_on_server
from tracemill.client.reply.growing import GrowingReply, Moved, PieceStore
from tracemill.client.reply.replay import ReplaySample, scorable_logprobs
from tracemill.client.reply.request import Reply, ReplyRequest, no_ids
from tracemill.client.reply.retries import ChunkHistory, Retries, Undeliverable
from tracemill.client.reply.tool_calls import parse_calls
from tracemill.dataset.records import FinishReason
from tracemill.model.messages import Ids
from tracemill.model.template import Unrenderable
from tracemill.recipe import Recipe

# Begins the error of a failed record whose reply is whole, in the stored pieces that the next run goes on from.
PARSER_AWAY = "the server's tool parser kept failing"
_LONG_PROMPT_CHARACTERS = 10_000


@dataclass
class _Work:
    """What a request has so far. It lasts from one try to the next."""

    request: ReplyRequest
    store: PieceStore
    session: str = ""  # of the last try
    prompt_ids: Ids | None = None
    growing: GrowingReply | None = None

    @property
    def kept_tokens(self) -> int:
        return self.growing.kept_tokens if self.growing else 0

    def without_reply(self, finish_reason: FinishReason, error: str) -> Reply:
        return Reply(
            finish_reason=finish_reason,
            error=error,
            session=self.session,
            prompt_ids=no_ids() if self.prompt_ids is None else self.prompt_ids,
            lost_tokens=self.growing.lost_tokens if self.growing else 0,
        )


class Replier:
    def __init__(self, pool: Pool, recipe: Recipe) -> None:
        self._pool = pool
        self._outage_timeout = recipe.server.outage_timeout
        self._cuts_loops = recipe.validation.policy("repetition") != "keep"
        self._history = ChunkHistory()
        self.replay_sample = ReplaySample(recipe.validation.replay)

    async def reply(self, request: ReplyRequest, store: PieceStore) -> Reply:
        """Raises only if the servers are at fault for good. A request that is at fault gets a reply with an error."""
        work = _Work(request, store)
        try:
            return await self._keep_trying(work)
        except (Refused, Undeliverable) as failure:
            error = str(failure)
            if work.growing and work.growing.finish_reason == "stop":
                error = f"{PARSER_AWAY} ({error}). The reply is kept, and the next run only parses its calls"
            return work.without_reply("failed", error)
        except BaseException:  # it is cancelled or paused, or its chunk fails
            if work.growing:
                store.tokens_cut_off += work.growing.lost_tokens
            raise

    async def _keep_trying(self, work: _Work) -> Reply:
        retries = Retries(work.request, self._pool, self._history, self._outage_timeout)
        while True:
            tokens_before = work.kept_tokens
            try:
                async with retries.server() as endpoint:
                    work.session = endpoint.session.id
                    async with endpoint.request() as rid:
                        reply = await self._try(work, endpoint, rid, only_probe=retries.is_probe)
            except Moved as move:
                retries.after_move(move.to)
            except Outage as outage:
                retries.after_outage(outage, endpoint, new_tokens=work.kept_tokens - tokens_before)
            except Fault as fault:
                await retries.after_fault(fault, endpoint, new_tokens=work.kept_tokens - tokens_before)
            else:
                endpoint.note_progress()
                if reply:
                    retries.after_reply()
                    return reply
                retries.after_probe()

    async def _try(self, work: _Work, endpoint: Endpoint, rid: str, only_probe: bool) -> Reply | None:
        """None after a probe."""
        request = work.request
        if work.prompt_ids is None:
            try:
                work.prompt_ids = await _prompt_ids(request, endpoint)
            except Unrenderable as problem:
                return work.without_reply("unrenderable", str(problem))
        cap = request.sampling.cap(len(work.prompt_ids))
        if not cap:
            error = f"the prompt's {len(work.prompt_ids)} tokens leave too little of sampling.max_total_tokens"
            return work.without_reply("no_room", error)

        growing = work.growing = work.growing or GrowingReply(request, work.prompt_ids, work.store, self._cuts_loops)
        growing.prepare_for(endpoint, self._pool)
        if not growing.finish_reason:
            if only_probe:
                await growing.probe(endpoint, rid)
                return None
            self.replay_sample.consider(growing, request.chat.spec, endpoint.session)
            await growing.grow(endpoint, self._pool, cap, rid)

        reply = await _completed(request, growing, endpoint, cap)
        work.store.close(growing.unfinished)
        return reply


async def _prompt_ids(request: ReplyRequest, endpoint: Endpoint) -> Ids:
    chat, messages, tools = request.chat, request.messages, request.tools
    if request.continues:
        return request.continues.prompt_ids
    if chat.template is None:
        ids = await render_on_server(endpoint.backend, chat, messages, tools)
    elif sum(len(message.content) for message in messages) > _LONG_PROMPT_CHARACTERS:
        ids = await asyncio.to_thread(chat.render, messages, tools)  # or it would hold up the other replies
    else:
        ids = chat.render(messages, tools)
    return np.array(ids, np.int32)


async def _completed(request: ReplyRequest, growing: GrowingReply, endpoint: Endpoint, cap: int) -> Reply:
    """From ids that have ended to a reply, with its tool calls."""
    assert growing.finish_reason
    output_ids, finish_reason = growing.ids, growing.finish_reason
    recorded_tokens = len(request.continues.output_ids) if request.continues else 0
    if len(output_ids) > max(cap, recorded_tokens):  # the cap has been lowered since the pieces were stored
        output_ids, finish_reason = output_ids[:cap], "length"
    parsed = None
    if finish_reason == "stop" and request.tools:
        was_tried_before = request.has_failed_before and not growing.kept_tokens
        parsed = await parse_calls(endpoint, request, growing.prompt_ids, output_ids, was_tried_before=was_tried_before)
    *earlier_sessions, last_session = growing.unfinished.sessions or [endpoint.session.id]
    return Reply(
        finish_reason=finish_reason,
        session=last_session,
        earlier_sessions=tuple(sorted(set(earlier_sessions) - {last_session})),
        prompt_ids=growing.prompt_ids,
        output_ids=output_ids,
        parsed=parsed,
        logprobs=scorable_logprobs(growing, len(output_ids), endpoint.session),
        lost_tokens=growing.lost_tokens,
    )
