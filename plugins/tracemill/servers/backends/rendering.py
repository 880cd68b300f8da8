"""What the server does with text: it renders for models without a Jinja template, and parses tool calls."""

from collections.abc import Sequence

from tracemill.dataset.records import Message, Tools, openai_message
from tracemill.model.chat import Chat
from tracemill.model.families import Family
from tracemill.model.template import Unrenderable
from tracemill.servers.backends.sglang import Client, ServerInfo


async def render_on_server(client: Client, chat: Chat, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
    if control := chat.controls.first_said(messages, tools):
        raise Unrenderable(f"it holds the control string {control}, which the server's rendering can't encode as text")
    ids = await client.render([openai_message(message) for message in messages], tools, chat.spec.template_kwargs)
    text = "".join(chat.decode(ids).split())
    parts = [(f"a turn of the {message.role}", message.content) for message in messages]
    parts += [("a tool call", call.name) for message in messages for call in message.tool_calls]
    parts += [("a tool", tool["function"]["name"]) for tool in tools]
    for place, part in parts:
        # Through the tokenizer, which may normalise it.
        if "".join(part.split()) not in text and "".join(chat.decode(chat.encode(part)).split()) not in text:
            raise Unrenderable(f"it has {place}, which the server's rendering drops")
    return ids


def tool_parser(family: Family, info: ServerInfo) -> str | None:
    if info.backend != "sglang":
        return None
    own = (info.flags or {}).get("tool_call_parser")
    return (family.tool_parser or own) if family.binding else (own or family.tool_parser)
