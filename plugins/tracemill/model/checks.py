"""What can be wrong with a reply. Checks only find; the recipe's policies decide."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np

from tracemill.dataset.records import Ids, Message, ParsedCalls, Tools, Trace, digest, openai_message
from tracemill.dataset.runs.results import Run
from tracemill.model.chat import Chat
from tracemill.model.custom_checks import Candidate, load_check
from tracemill.model.markers import Pair, thought_in
from tracemill.model.split import Parts

# Raise this when a check's result changes, so that stored findings are worked out again.
_REVISION = 2

_LOOP_TOKENS, _LOOP_REPEATS = 512, 5
_TAIL_LOOP_TOKENS = 96
_NO_THINK = re.compile(r"/no_?think\b")  # Qwen3 and GLM answer this with an empty thought


@dataclass(frozen=True)
class Reading:
    """A reply, taken apart."""

    chat: Chat
    output_ids: Ids
    stopped: bool
    parts: Parts
    tools: Tools = ()
    parsed: ParsedCalls | None = None
    asked: tuple[Message, ...] = ()  # the conversation before it

    @property
    def thinks(self) -> bool:
        spec = self.chat.spec
        return spec.markers is not None and (spec.must_think or self.parts.opened)

    @property
    def unsplit(self) -> Pair | None:
        """The markers of a thought that stands in the answer, since we expected none or other markers."""
        if self.parts.opened:
            return None
        asked = (message.content for message in self.asked if message.role != "assistant")
        found = thought_in(self.parts.content, asked, self.chat.spec.silenced)
        return None if found == self.chat.spec.markers else found

    @property
    def valid_calls(self) -> bool:
        if not self.parsed or not self.parsed.calls:
            return False
        item, offered = self.chat.family.call_item, {tool["function"]["name"] for tool in self.tools}
        # The server's parser silently drops a call that it can't read or doesn't know.
        begun = self.parts.content.count(item) if item else self.parts.calls
        calls = self.parsed.calls
        return len(calls) >= begun and all(c.name in offered and _is_object(c.arguments) for c in calls)

    @property
    def closed(self) -> bool:
        by_call = self.parts.closed_by_call and self.chat.family.call_closes_thought and self.valid_calls
        return self.parts.closed or by_call

    @property
    def attempts_calls(self) -> bool:
        return bool(self.parts.calls or (self.parsed and self.parsed.calls))

    def message(self) -> Message:
        """The reply as an assistant turn."""
        content, calls = self.parts.content, self.parsed.calls if self.parsed and self.valid_calls else ()
        if self.parsed and calls and not self.chat.channels:
            content, closer = self.parsed.text, (self.chat.spec.markers or ("", ""))[1]
            if closer not in self.parts.content:  # the parser may have been given the reply before it could be split
                content = self.chat.split_again(Message("assistant", content)).content
        return Message("assistant", content, self.parts.reasoning if self.thinks else None, calls)


def read_reply(chat: Chat, trace: Trace) -> Reading:
    stopped = trace.generation.finish_reason == "stop"
    parts = chat.split(trace.prompt_ids, trace.output_ids, stopped, bool(trace.tools))
    asked = trace.messages
    if trace.generation.parent:  # then its assistant turns are the model's own
        asked = tuple(chat.split_again(message) if message.role == "assistant" else message for message in asked)
    return Reading(chat, trace.output_ids, stopped, parts, trace.tools, trace.parsed, asked)


def explain_unsplit(reply: Reading) -> str:
    opener, closer = reply.unsplit or ("", "")
    if reply.chat.spec.silenced == (opener, closer):
        return f"the model writes a thought in {opener} {closer}, though thinking is to be off. Remove that setting"
    return (
        f"the model writes a thought in {opener} {closer}, which its files don't show. Set model.reasoning: "
        f"{{open: {json.dumps(opener, ensure_ascii=False)}, close: {json.dumps(closer, ensure_ascii=False)}}}"
    )


def _unclosed(reply: Reading) -> bool:
    return reply.parts.opened and not reply.closed


def _reasoning_empty(reply: Reading) -> bool:
    if not (reply.thinks and reply.chat.spec.must_think) or _unclosed(reply) or reply.parts.reasoning.strip():
        return False
    asked = (message.content for message in reply.asked if message.role in ("system", "user"))
    return not reply.parts.closed_by_prompt and not (reply.parts.closed and any(map(_NO_THINK.search, asked)))


def _answer_empty(reply: Reading) -> bool:
    return not _unclosed(reply) and not reply.attempts_calls and not reply.parts.content.strip()


def _loops(reply: Reading) -> bool:
    """An exact cycle that takes up a third of the reply, or that a truncated reply was stuck in."""
    ids = reply.output_ids
    if not reply.stopped and _longest_cycle(ids[::-1], [0], 32) >= _TAIL_LOOP_TOKENS:
        return True
    # Any cycle of the least length covers one of these anchors and the 128 ids after it.
    return _longest_cycle(ids, list(range(0, len(ids), 256)), 128) >= max(_LOOP_TOKENS, len(ids) // 3)


def _longest_cycle(ids: Ids, anchors: list[int], width: int) -> int:
    data, longest, covered = ids.tobytes(), 0, 0
    for anchor in anchors:
        if anchor < covered or anchor + width > len(ids):
            continue
        window, found = data[anchor * 4 : (anchor + width) * 4], anchor * 4
        while (found := data.find(window, found + 1)) % 4 and found >= 0:
            pass  # the match must begin on an id
        if found < 0:
            continue
        period = found // 4 - anchor
        breaks = np.flatnonzero(ids[:-period] != ids[period:])
        after = int(np.searchsorted(breaks, anchor))
        start = int(breaks[after - 1]) + 1 if after else 0
        end = int(breaks[after]) + period if after < len(breaks) else len(ids)
        if end - start >= _LOOP_REPEATS * period:
            longest, covered = max(longest, end - start), end - period
    return longest


def _is_object(arguments: str) -> bool:
    try:
        return isinstance(json.loads(arguments), dict)
    except (ValueError, RecursionError):
        return False


_CHECKS: dict[str, Callable[[Reading], bool]] = {
    "reasoning_unsplit": lambda reply: reply.unsplit is not None,
    "reasoning_unclosed": _unclosed,
    "reasoning_empty": _reasoning_empty,
    "answer_empty": _answer_empty,
    "stray_marker": lambda reply: reply.parts.stray,
    "tool_call_invalid": lambda reply: reply.attempts_calls and not reply.valid_calls,
    "repetition": _loops,
}


def find_faults(reply: Reading) -> tuple[str, ...]:
    if not reply.stopped:  # of course a cut reply is unclosed; saying so would hide the real failures
        return ("truncated", *(name for name in ("reasoning_unsplit", "repetition") if _CHECKS[name](reply)))
    return tuple(name for name, fails in _CHECKS.items() if fails(reply))


class Checker:
    def __init__(self, run: Run) -> None:
        self._run, model = run, run.settings.model
        self._custom = [load_check(name, target) for name, target in run.recipe.validation.custom.items()]
        custom = [(check.name, check.code) for check in self._custom]
        # Replies that were made with other template arguments are held against today's prompts.
        arguments = run.settings.earlier_kwargs and model.template_kwargs
        form = (model.markers, model.must_think, model.silenced, model.wrapper, arguments)
        self.fingerprint = digest(_REVISION, model.family, form, custom)[:16]

    def checked(self, trace: Trace) -> Trace:
        """The trace with its findings filled in. Raises if a custom check does."""
        found: tuple[str, ...] = ("request_failed",)
        reasoning_tokens = 0
        if trace.generation.finish_reason in ("stop", "length"):
            reply = read_reply(self._run.chat, trace)
            found, reasoning_tokens = find_faults(reply), reply.parts.reasoning_tokens
            if self._custom and reply.stopped:
                found += self._custom_faults(trace, reply.asked, reply.message())
        generation = msgspec.structs.replace(
            trace.generation, faults=found, reasoning_tokens=reasoning_tokens, checked_with=self.fingerprint
        )
        return msgspec.structs.replace(trace, generation=generation)

    def _custom_faults(self, trace: Trace, asked: tuple[Message, ...], reply: Message) -> tuple[str, ...]:
        candidate = Candidate(
            messages=[openai_message(message) for message in asked],
            reasoning=reply.reasoning_content or "",
            content=reply.content,
            tool_calls=openai_message(reply).get("tool_calls", []),
            prompt_ids=trace.prompt_ids.tolist(),
            output_ids=trace.output_ids.tolist(),
        )
        return tuple(check.name for check in self._custom if check.fails(candidate))
