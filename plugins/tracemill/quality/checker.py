"""Read a stored reply, and apply the built-in checks to it."""

from collections.abc import Callable

from msgspec.structs import replace

from tracemill.dataset.records import Trace
from tracemill.dataset.runs.settings import Settings
from tracemill.digest import digest
from tracemill.model.chat import Chat
from tracemill.model.reading import Reading
from tracemill.quality.checks import CHECKS, REVISION, find_faults


def read_reply(chat: Chat, trace: Trace) -> Reading:
    stopped = trace.generation.finish_reason == "stop"
    parts = chat.split(trace.prompt_ids, trace.output_ids, stopped, bool(trace.tools))
    asked = trace.messages
    if trace.generation.parent:  # then its assistant turns are the model's own
        asked = tuple(chat.split_again(message) if message.role == "assistant" else message for message in asked)
    return Reading(chat, trace.output_ids, stopped, parts, trace.tools, trace.parsed, asked)


class BuiltInChecks:
    """The checks as they apply in one mode, since what a reply should look like depends on that."""

    def __init__(self, settings: Settings, mode: str, chat: Callable[[], Chat]) -> None:
        """`chat` is called only once a record needs checking, since loading a tokenizer takes seconds."""
        self._chat = chat
        self._mode = mode
        self.had_other_arguments = bool(settings.earlier_kwargs_of(mode))
        model = settings.model.of(mode)
        # Replies that were made with other template arguments are held against the prompts that today's give.
        arguments = model.template_kwargs if self.had_other_arguments else []
        form = (model.markers, model.must_think, model.silenced, model.wrapper, arguments)
        # Any change to what is digested here, even to the empty list, has every stored reply judged again.
        self.fingerprint = digest(REVISION, list(CHECKS), model.family, form, [])[:16]

    def chat(self) -> Chat:
        return self._chat().of(self._mode)

    def checked(self, trace: Trace) -> Trace:
        """The trace, with what the checks find in it."""
        record = trace.generation
        if record.finish_reason in ("stop", "length", "loop"):
            reply = read_reply(self.chat(), trace)
            faults = find_faults(reply)
            reasoning_tokens = reply.parts.reasoning_tokens
        else:
            faults = ("request_failed",)
            reasoning_tokens = 0
        if record.finish_reason == "loop":  # we ended it, and no limit did
            faults = tuple(fault for fault in faults if fault != "truncated")
        record = replace(record, faults=faults, reasoning_tokens=reasoning_tokens, checked_with=self.fingerprint)
        return replace(trace, generation=record)
