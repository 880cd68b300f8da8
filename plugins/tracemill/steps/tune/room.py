"""Whether a run's conversations fit a server whose smaller KV pool has shortened its longest request."""

import msgspec

from tracemill.dataset.prompts import prompts_of
from tracemill.dataset.records import Script
from tracemill.model.chat import Chat
from tracemill.recipe.sampling import Sampling
from tracemill.steps.run import Run

_TEMPLATE_TOKENS = 4096  # more than a template's own system prompt and its instructions for tools
_TOKENS_AROUND_A_MESSAGE = 64
_RENDERED_AGAIN = 1.1  # an earlier turn's reply is shown as text, which may take more tokens than it was made in
_SPARE = 8  # SGLang takes no request that comes within a few tokens of its room


def need_beyond(run: Run, room: int) -> int | None:
    """The tokens that some conversation with work left may come to, if that is more than `room`."""
    samplings = run.recipe.samplings
    plan = run.folder.plan()
    may_take_more = {label for label, target in plan.targets.items() if target.open}
    to_come = [part for staged in run.staged() if staged.source in may_take_more for part in staged.parts]
    for prompt in prompts_of(run.storage, [*(chunk.prompts for chunk in plan.chunks), *to_come]):
        script, sampling, chat = prompt.script, samplings[prompt.source], run.chat.of(prompt.mode)
        # No token is shorter than a byte. The bytes count twice, for the markup of messages and tools.
        need = _need(script, sampling, said=_TEMPLATE_TOKENS + 2 * len(msgspec.json.encode(script)))
        if need > room and chat.spec.template is not None:  # rendering is slow, so it is done only where in doubt
            need = _need(script, sampling, said=_tokens_said(script, chat))
        if need > room:
            return need
    return None


def _tokens_said(script: Script, chat: Chat) -> int:
    later = [message for follow_up in script.follow_ups for message in follow_up.messages]
    opening = len(chat.render(script.opening, script.tools))
    return opening + sum(len(chat.encode(message.content)) + _TOKENS_AROUND_A_MESSAGE for message in later)


def _need(script: Script, sampling: Sampling, said: int) -> int:
    """With every reply at its cap."""
    earlier_replies = round(len(script.follow_ups) * sampling.max_new_tokens * _RENDERED_AGAIN)
    tokens = said + earlier_replies + sampling.max_new_tokens
    return min(tokens, sampling.max_total_tokens or tokens) + _SPARE
