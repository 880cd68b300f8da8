"""From a conversation's next request to the record of its reply."""

import asyncio
import logging
import math
import time
import uuid
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np

from tracemill.dataset import journal
from tracemill.dataset.conversation import Request, next_messages
from tracemill.dataset.journal.checker import read_reply
from tracemill.dataset.records import FinishReason, Generation, Prompt, Trace
from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.sessions import Session
from tracemill.errors import FatalError
from tracemill.model.chat import Chat
from tracemill.model.messages import Ids, Message, ParsedCalls, ToolCall, call_id
from tracemill.model.template import Unrenderable
from tracemill.recipe import Recipe
from tracemill.servers.backends.base import Reply
from tracemill.servers.backends.faults import Disconnected, Fault, Refused, patiently
from tracemill.servers.backends.rendering import render_on_server, tool_parser
from tracemill.servers.dispatch.delivery import Courier, Undeliverable
from tracemill.servers.dispatch.endpoint import Endpoint
from tracemill.servers.dispatch.pool import Pool

log = logging.getLogger(__name__)

_NO_IDS = np.empty(0, np.int32)


def _is_long(messages: Iterable[Message]) -> bool:
    """Tokenizing such a prompt would hold up the others, so it gets a thread to itself."""
    return sum(len(message.content) for message in messages) > 10_000


@dataclass
class _Turn:
    prompt: Prompt
    request: Request
    messages: tuple[Message, ...]
    parent: Trace | None
    so_far: Ids  # the truncated reply that this one continues
    ids: list[int] | None = None
    sampled: bool = False  # for the replay proof
    paid: tuple[Reply, Session] | None = None  # so that a fault in parsing its calls doesn't generate it again


class Turns:
    def __init__(self, run: RunFolder, recipe: Recipe, chat: Chat, pool: Pool) -> None:
        self._run, self._sampling, self._chat, self._model = run, recipe.sampling, chat, chat.spec
        self._courier = Courier(pool, chat, recipe.server.outage_timeout)
        self._replay = recipe.validation.replay
        self.sampled = Counter[bool]()  # for the replay proof: new replies, and continued ones
        self._told_unrenderable = False
        self._traces: dict[str, Trace] = {}  # a later turn, of any conversation, may build on one
        self._openings: dict[str, list[int]] = {}
        self._loading = asyncio.Lock()

    async def render_ahead(self, prompts: Iterable[Prompt]) -> None:
        """Render their first turns together, off the event loop. What fails here fails again in `take`."""

        def render() -> None:
            for prompt in prompts:
                if prompt.id not in self._openings and not _is_long(prompt.script.opening):
                    with suppress(Unrenderable):
                        self._openings[prompt.id] = self._chat.render(prompt.script.opening, prompt.script.tools)

        if self._model.template is not None:
            await asyncio.to_thread(render)

    async def take(self, prompt: Prompt, request: Request) -> Trace:
        messages = prompt.script.opening
        parent = await self._trace(request.parent) if request.parent else None
        if parent:
            reply = read_reply(self._chat, parent)
            messages = (*reply.asked, *next_messages(reply.message(), prompt.script.follow_ups[request.turn - 1]))
        turn = _Turn(
            prompt, request, messages, parent, _NO_IDS, None if parent else self._openings.pop(prompt.id, None)
        )
        if request.continues:
            earlier = await self._trace(request.continues)
            turn.ids, turn.so_far = earlier.prompt_ids.tolist(), earlier.output_ids
        try:
            last_session = request.parent.session if request.parent else None
            trace = await self._courier.deliver(partial(self._send, turn), request.again, last_session)
        except Undeliverable as failure:
            trace = self._record(turn, failure.session, "failed", error=str(failure))
        self._traces[trace.generation.id] = trace
        return trace

    async def _trace(self, record: Generation) -> Trace:
        async with self._loading:
            if record.id not in self._traces:
                self._traces |= await asyncio.to_thread(journal.read_traces, self._run.storage, record.file)
        return self._traces[record.id]

    async def _send(self, turn: _Turn, endpoint: Endpoint, probe: bool, rid: str) -> Trace:
        session = endpoint.session
        if turn.paid:
            return await self._complete(turn, endpoint, *turn.paid)
        if turn.ids is None:
            try:
                turn.ids = await self._render(turn, endpoint)
            except Unrenderable as problem:
                return self._unrenderable(turn, session, str(problem))
        cap = self._sampling.cap(len(turn.ids))
        if not cap:
            error = f"the prompt's {len(turn.ids)} tokens leave too little of sampling.max_total_tokens"
            return self._record(turn, session.id, "no_room", error=error)
        # The plan's order is seeded, and so is this sample of a chunk's first few prompts.
        continued = bool(len(turn.so_far))
        eligible = session.can_replay and (continued or len(turn.ids) <= self._replay.max_tokens // 2)
        if eligible and not turn.sampled and self.sampled[continued] < self._replay.rows:
            turn.sampled = True
            self.sampled[continued] += 1
        sent = time.monotonic()
        reply = await self._generate(turn, endpoint, 1 if probe else cap - len(turn.so_far), rid)
        if reply is None:
            return self._record(turn, session.id, "length", turn.so_far)
        if None not in (before := session.server.weight_version, now := reply.weight_version) and before != now:
            raise FatalError(
                f"{endpoint.backend.url} changed its weights during the run (version {before}, now {now}). "
                "Give the run a server of its own."
            )
        endpoint.window.replied(len(reply.output_ids), time.monotonic() - sent, endpoint.held)
        turn.paid = None if probe else (reply, session)
        return await self._complete(turn, endpoint, reply, session)

    def _unrenderable(self, turn: _Turn, session: Session, reason: str) -> Trace:
        """Staging can't foresee the model's replies, such as text beside a call. The turns before it stay."""
        if turn.parent is None:
            raise Refused(reason)
        if not self._told_unrenderable:
            log.warning("Conversation %s ends early, and so will any like it: %s.", turn.prompt.source_id, reason)
        self._told_unrenderable = True
        return self._record(turn, session.id, "unrenderable", error=reason)

    async def _complete(self, turn: _Turn, endpoint: Endpoint, reply: Reply, session: Session) -> Trace:
        output = np.concatenate([turn.so_far, reply.output_ids])
        parsed = await self._parse_calls(turn, endpoint, output) if reply.finish_reason == "stop" else None
        trace = self._record(turn, session.id, reply.finish_reason, output, parsed)
        given, most = len(trace.prompt_ids) + len(turn.so_far), self._replay.max_tokens
        longest = given + most if len(turn.so_far) else most  # the server holds logits for the scored ids alone
        logprobs = reply.logprobs[: max(0, min(longest, (session.server.max_prompt or longest) - 1) - given)]
        return msgspec.structs.replace(trace, logprobs=[*[math.nan] * len(turn.so_far), *logprobs] if logprobs else ())

    async def _render(self, turn: _Turn, endpoint: Endpoint) -> list[int]:
        chat, tools = self._chat, turn.prompt.script.tools
        if chat.template is None:
            return await render_on_server(endpoint.backend, chat, turn.messages, tools)
        if _is_long(turn.messages):
            return await asyncio.to_thread(chat.render, turn.messages, tools)
        return chat.render(turn.messages, tools)

    async def _generate(self, turn: _Turn, endpoint: Endpoint, wanted: int, rid: str) -> Reply | None:
        """None if a reply that we would continue fills the server's context already."""
        ids = [*(turn.ids or ()), *turn.so_far.tolist()]
        while True:
            # Asking for more than the context holds is an error, not a shorter reply.
            context, longest = endpoint.context, endpoint.session.server.max_prompt
            room = min(wanted, context - len(ids) - 1) if context else wanted
            if room < 1 or (longest and len(ids) >= longest):
                if len(turn.so_far):
                    return None
                raise Refused(f"the prompt's {len(ids)} tokens don't fit the server's context of {context}")
            sampling = {**self._model.sampling, "max_new_tokens": room, "stop_token_ids": self._model.stop_ids} | (
                {"sampling_seed": turn.request.seed} if endpoint.session.takes_seeds else {}
            )
            try:
                logprobs = turn.sampled and endpoint.session.can_replay
                return await endpoint.backend.generate(ids, sampling, rid, self._model.vocab_size, logprobs)
            except Refused as refusal:
                limit = refusal.context_limit()  # behind a router, only a refusal tells the context
                if limit is None or (context and limit >= context) or endpoint.session.server.context:
                    raise
                endpoint.context = min(limit, endpoint.context or limit)

    async def _parse_calls(self, turn: _Turn, endpoint: Endpoint, output: Ids) -> ParsedCalls | None:
        chat, tools = self._chat, turn.prompt.script.tools
        if not tools or (parser := tool_parser(endpoint.backend, chat.family, endpoint.session.server)) is None:
            return None
        if chat.channels:
            text = "<|start|>assistant" + chat.decode(output)
        else:
            text = chat.split(np.array(turn.ids, np.int32), output, stopped=True, tools=True).content
        try:
            rest, calls = await patiently(lambda: endpoint.backend.parse_calls(text, tools, parser))
        except Disconnected:
            raise
        except (Fault, Refused):
            return None
        first = sum(len(message.tool_calls) for message in turn.messages)
        return ParsedCalls(rest, tuple(ToolCall(call_id(first + n), *call) for n, call in enumerate(calls)))

    def _record(
        self,
        turn: _Turn,
        session: str,
        finish_reason: FinishReason,
        output: Ids = _NO_IDS,
        parsed: ParsedCalls | None = None,
        error: str | None = None,
    ) -> Trace:
        request, parent, ids = turn.request, turn.parent, np.array(turn.ids or (), np.int32)
        before = np.concatenate([parent.prompt_ids, parent.output_ids]) if parent else None
        generation = Generation(
            id=uuid.uuid4().hex,
            key=request.key,
            created=time.time_ns() // 1000,
            run=self._run.id,
            session=session,
            source=turn.prompt.source,
            conversation=turn.prompt.id,
            parent=request.parent.id if request.parent else None,
            continues=request.continues.id if request.continues else None,
            finish_reason=finish_reason,
            error=error,
            cap=self._sampling.cap(len(ids)),
            prompt_tokens=len(ids),
            output_tokens=len(output),
            extends_parent=before is not None and np.array_equal(ids[: len(before)], before),
            calls=tuple(call.name for call in parsed.calls) if parsed else (),
        )
        return Trace(generation, ids, output, turn.messages, turn.prompt.script.tools, parsed)
