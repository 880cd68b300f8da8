"""From a conversation's next request to the record of its reply."""

import asyncio
import logging
import secrets
import time

import numpy as np
from msgspec.structs import replace

from tracemill.client.reply import Replier
from tracemill.client.reply.growing import PieceStore
from tracemill.client.reply.request import CutReply, Reply, ReplyRequest
from tracemill.dataset import journal
from tracemill.dataset.conversation import Request, next_messages
from tracemill.dataset.imports import is_import
from tracemill.dataset.records import Generation, Prompt, Trace
from tracemill.quality.checker import read_reply
from tracemill.steps.run import Run

log = logging.getLogger(__name__)


class Turns:
    def __init__(self, run: Run, replier: Replier, store: PieceStore, *, has_follow_ups: bool) -> None:
        """With `has_follow_ups`, a later turn of any conversation may build on a reply, so each is kept in memory."""
        self._run = run
        self._samplings = run.recipe.samplings
        self._replier = replier
        self._store = store
        self._has_follow_ups = has_follow_ups
        self._has_warned = False
        self._traces: dict[str, Trace] = {}
        self._loading = asyncio.Lock()

    async def take(self, prompt: Prompt, request: Request) -> Trace:
        parent = await self._trace(request.parent) if request.parent else None
        asked = await self._reply_request(prompt, request, parent)
        reply = await self._replier.reply(asked, self._store)
        record = self._record(prompt, request, parent, reply)
        if request.continues and request.continues.imported_tokens:
            record = _with_origin_of(await self._trace(request.continues), record, reply)
        trace = Trace(
            record,
            prompt_ids=reply.prompt_ids,
            output_ids=reply.output_ids,
            messages=asked.messages,
            tools=asked.tools,
            parsed=reply.parsed,
            logprobs=reply.logprobs,
        )
        if self._has_follow_ups:
            self._traces[trace.generation.id] = trace
        return trace

    async def _trace(self, record: Generation) -> Trace:
        async with self._loading:
            if record.id not in self._traces:
                self._traces |= await asyncio.to_thread(journal.read_traces, self._run.storage, record.file)
        return self._traces[record.id]

    async def _reply_request(self, prompt: Prompt, request: Request, parent: Trace | None) -> ReplyRequest:
        chat, messages, cut = self._run.chat.of(prompt.mode), prompt.script.opening, None
        if parent:
            so_far = read_reply(chat, parent)
            messages = (*so_far.asked, *next_messages(so_far.message(), prompt.script.follow_ups[request.turn - 1]))
        if record := request.continues:
            trace = await self._trace(record)
            cut = CutReply(record.id, record.session, trace.prompt_ids, trace.output_ids)
        return ReplyRequest(
            conversation=prompt.id,
            key=request.key,
            chat=chat,
            messages=messages,
            tools=prompt.script.tools,
            sampling=self._samplings[prompt.source],
            seed=request.seed,
            continues=cut,
            preferred_session=request.parent.session if request.parent else None,
            has_failed_before=request.again,
        )

    def _record(self, prompt: Prompt, request: Request, parent: Trace | None, reply: Reply) -> Generation:
        finish_reason = reply.finish_reason
        if finish_reason == "unrenderable" and parent is None:
            finish_reason = "failed"
        elif finish_reason == "unrenderable" and not self._has_warned:
            # Staging can't foresee the model's replies, such as text beside a call. The turns before this one stay.
            log.warning("Conversation %s ends early, and so will any like it: %s.", prompt.source_id, reply.error)
            self._has_warned = True
        return Generation(
            id=secrets.token_hex(16),
            key=request.key,
            created=time.time_ns() // 1000,
            run=self._run.id,
            session=reply.session,
            earlier_sessions=reply.earlier_sessions,
            source=prompt.source,
            conversation=prompt.id,
            parent=request.parent.id if request.parent else None,
            continues=request.continues.id if request.continues else None,
            finish_reason=finish_reason,
            error=reply.error,
            cap=self._samplings[prompt.source].cap(len(reply.prompt_ids)),
            prompt_tokens=len(reply.prompt_ids),
            output_tokens=len(reply.output_ids),
            extends_parent=parent is not None and _begins_with(reply, parent),
            calls=tuple(call.name for call in reply.parsed.calls) if reply.parsed else (),
            lost_tokens=reply.lost_tokens,
            sample=request.sample,
        )


def _with_origin_of(cut: Trace, record: Generation, reply: Reply) -> Generation:
    """A reply that goes on from imported ids keeps their origin and their session, unless it had to begin again."""
    earlier = cut.generation
    count = earlier.imported_tokens
    if not np.array_equal(reply.output_ids[:count], cut.output_ids[:count]):
        return record
    sessions = (*filter(is_import, (earlier.session, *earlier.earlier_sessions)), *record.earlier_sessions)
    return replace(record, origin=earlier.origin, imported_tokens=count, earlier_sessions=sessions)


def _begins_with(reply: Reply, parent: Trace) -> bool:
    before = np.concatenate([parent.prompt_ids, parent.output_ids])
    return np.array_equal(reply.prompt_ids[: len(before)], before)
