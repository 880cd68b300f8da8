"""A conversation's turns, as text and as ids."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]

Tools = tuple[dict[str, Any], ...]


class ToolCall(msgspec.Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON text


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    role: str
    content: str
    reasoning_content: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None


def call_id(number: int) -> str:
    """The id of a conversation's nth tool call. Some templates insist on nine letters and digits."""
    return f"call{number:05d}"


class ParsedCalls(msgspec.Struct, frozen=True):
    """What the server's tool parser made of a reply."""

    text: str
    calls: tuple[ToolCall, ...]


def openai_message(message: Message) -> dict[str, Any]:
    """A message in the shape that chat templates, servers and the `messages` column use."""
    shaped: dict[str, Any] = msgspec.to_builtins(message)
    if message.tool_calls:
        shaped["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    return shaped
