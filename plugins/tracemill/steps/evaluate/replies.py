"""Have a speculating server answer the held-out prompts, and keep its counts of accepted drafts.

SGLang gives those counts only for a whole request. So a reply is asked for in stretches, each going on from the ids so
far, and a stretch ends where the thought does, or where the context passes a power of two.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tracemill.client.backends.base import Ask, Piece
from tracemill.client.backends.faults import Fault, Refused, patiently
from tracemill.client.pool import Pool
from tracemill.client.pool.endpoint import Endpoint, Outage
from tracemill.client.rendering import render_on_server
from tracemill.client.tasks import task_group
from tracemill.errors import TracemillError
from tracemill.model.chat import Chat
from tracemill.model.template import Unrenderable
from tracemill.quality.repetition import loops
from tracemill.recipe.sampling import Sampling
from tracemill.steps.evaluate.held_out import HeldOut
from tracemill.steps.run import Run

log = logging.getLogger(__name__)

LEAST_CONTEXT = 256  # the end of the first range of context lengths
_LONGEST_STRETCH = 1024
_STRETCH_WITHOUT_A_CLOSER = 128  # where no single id ends the thought, the stretch with its end counts for neither part
_MOST_OUTAGES = 3
_REPORT_SECONDS = 30


@dataclass(frozen=True)
class Stretch:
    start: int  # within the reply's ids
    end: int
    steps: Sequence[int]  # how many steps had no draft accepted, how many had one, and so on


@dataclass
class Reply:
    held_out: HeldOut
    chat: Chat  # in the mode of its prompt
    sampling: Sampling
    prompt_ids: list[int] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    stretches: list[Stretch] = field(default_factory=list)  # none if it is left out
    thought_tokens: int = 0

    @property
    def source(self) -> str:
        return self.held_out.prompt.source

    def ask(self, endpoint: Endpoint, rid: str, *, after: int, most: int | None = None) -> Ask | None:
        """A request that goes on after so many of its ids. None if they fill the cap or the server's context."""
        spec, ids = self.chat.spec, self.prompt_ids + self.ids[:after]
        limits = (self.sampling.cap(len(self.prompt_ids)) - after, endpoint.room_after(len(ids)), most)
        tokens = min(limit for limit in limits if limit is not None)
        sampling = {**spec.sampling, "max_new_tokens": tokens, "stop_token_ids": spec.stop_ids}
        if endpoint.session.takes_seeds:  # or a deterministic server would give all requests the same seed
            sampling["sampling_seed"] = int(rid[:7], 16)
        return Ask(ids, sampling, rid, spec.vocab_size) if tokens > 0 else None


def narrows_context(refusal: Refused, endpoint: Endpoint, ask: Ask) -> bool:
    """Whether the refusal has told of a smaller context than was known. A server keeps some back for its drafts."""
    context = refusal.context_limit(len(ask.prompt))
    if context is None or context > len(ask.prompt) + ask.sampling["max_new_tokens"]:
        return False
    endpoint.context = min(context, endpoint.context or context)
    return True


async def answer_all(run: Run, pool: Pool, prompts: Sequence[HeldOut]) -> list[Reply]:
    replies = [Reply(each, run.chat.of(each.prompt.mode), run.recipe.samplings[each.prompt.source]) for each in prompts]
    keeps_loops = run.recipe.validation.policy("repetition") == "keep"
    done, told_at = 0, time.monotonic()

    async def answer(reply: Reply) -> None:
        nonlocal done, told_at
        await _answer(reply, pool, keeps_loops)
        done += 1
        pool.changed()
        if time.monotonic() - told_at > _REPORT_SECONDS:
            told_at = time.monotonic()
            log.info("%s of %s prompts are answered", f"{done:,}", f"{len(replies):,}")

    async with task_group() as group:
        for begun, reply in enumerate(replies):
            await pool.until(lambda: begun - done < pool.limit)  # noqa: B023  It is done with before the next.
            group.create_task(answer(reply))
    return replies


async def _answer(reply: Reply, pool: Pool, keeps_loops: bool) -> None:
    """A reply that loops is left out, as a run would leave it: any drafter guesses a loop."""
    chat, session, outages = reply.chat, None, 0
    while not (reply.ids and reply.ids[-1] in chat.spec.stop_ids):
        endpoint = await pool.least_busy(session)
        session = endpoint.session.id
        try:
            piece = await patiently(lambda: _next_stretch(reply, endpoint))  # noqa: B023
        except Unrenderable:
            return
        except (Outage, Fault, Refused) as error:
            outages += 1
            if outages > _MOST_OUTAGES or isinstance(error, Refused):
                why = str(error) or "the server went down"
                raise TracemillError(
                    f"Row {reply.held_out.prompt.source_id} of {reply.source} got no reply: {why}."
                ) from None
            await asyncio.sleep(0.1)
            continue
        if piece is None:
            break
        start = len(reply.ids)
        reply.ids += piece.output_ids.tolist()
        reply.stretches.append(Stretch(start, len(reply.ids), piece.steps))
        if not keeps_loops and loops(np.array(reply.ids, np.int32), chat.decode):
            reply.stretches.clear()
            return
    if reply.ids:
        ids, prompt_ids = np.array(reply.ids, np.int32), np.array(reply.prompt_ids, np.int32)
        has_tools = bool(reply.held_out.prompt.script.tools)
        reply.thought_tokens = chat.split(prompt_ids, ids, stopped=False, tools=has_tools).reasoning_tokens


async def _next_stretch(reply: Reply, endpoint: Endpoint) -> Piece | None:
    """None if the reply has no more room."""
    async with endpoint.request() as rid:
        reply.prompt_ids = reply.prompt_ids or await _prompt_ids(reply, endpoint)
        while ask := _ask_for_a_stretch(reply, endpoint, rid):
            try:
                piece = await endpoint.backend.generate(ask)
            except Refused as refusal:
                if not narrows_context(refusal, endpoint, ask):
                    raise
            else:
                endpoint.note_progress()
                return piece
    return None


def _ask_for_a_stretch(reply: Reply, endpoint: Endpoint, rid: str) -> Ask | None:
    made, spec = len(reply.ids), reply.chat.spec
    if not endpoint.receiver.can_continue(spec.sampling):  # penalties would begin again with each stretch
        return None if made else reply.ask(endpoint, rid, after=0)
    context = len(reply.prompt_ids) + made
    to_the_next_range = max(LEAST_CONTEXT, 1 << context.bit_length()) - context
    closer = reply.chat.thought_closer
    longest = _STRETCH_WITHOUT_A_CLOSER if spec.markers and closer is None else _LONGEST_STRETCH
    ask = reply.ask(endpoint, rid, after=made, most=min(to_the_next_range, longest))
    if ask and closer is not None:
        ask.sampling["stop_token_ids"] = [*spec.stop_ids, closer]
    return ask


async def _prompt_ids(reply: Reply, endpoint: Endpoint) -> list[int]:
    chat, script = reply.chat, reply.held_out.prompt.script
    if reply.held_out.context:
        return reply.held_out.context
    if chat.template is None:
        return await render_on_server(endpoint.backend, chat, script.opening, script.tools)
    return chat.render(script.opening, script.tools)
