"""Whether a stored reply answers the prompt that its conversation gives today. Earlier releases lost parts of some."""

from typing import Literal

from tracemill.dataset.records import Trace
from tracemill.model.chat import Chat
from tracemill.model.checks import read_reply
from tracemill.model.template import Unrenderable


def prompt_fault(chat: Chat, trace: Trace, other_arguments: bool) -> Literal["mended", "incomplete"] | None:
    """`mended`: today's prompt is another. `incomplete`: the template loses a part, and no prompt would be right."""
    # `other_arguments`: the record may have been made with other template arguments than today's.
    unrenderable = trace.generation.finish_reason == "unrenderable"
    if chat.template is None or not (unrenderable or len(trace.output_ids)):
        return None
    plain = [message.role for message in trace.messages] in (["user"], ["system", "user"]) and not trace.tools
    if plain and not other_arguments and not chat.template.takes_parts and not chat.controls.first_said(trace.messages):
        return None  # nearly always, and rendering is slow
    try:
        ids = chat.render(read_reply(chat, trace).asked, trace.tools)
    except Unrenderable:
        return None if unrenderable else "incomplete"
    # As text, since another transformers release may cut the same text into other ordinary ids.
    return "mended" if chat.pieces(ids) != chat.pieces(trace.prompt_ids.tolist()) else None
