"""What each stored key is made of. A change to any result here makes users pay for their replies again.

So nothing here follows a class's fields. A key's parts are spelt out in a fixed order, and any other part counts only
where it differs from its default. That lets a release add a setting without changing a key.
"""

from collections.abc import Sequence
from typing import Any

from tracemill.dataset.records import FollowUp, Script
from tracemill.digest import digest
from tracemill.model.messages import Message
from tracemill.model.spec import NEUTRAL_SAMPLING, ModelSpec
from tracemill.recipe import Source
from tracemill.recipe.schema import Output

_KEYED_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
_NOT_IN_KEYS = ("samples", "max_new_tokens", "max_total_tokens")
_KEYED_OUTPUT = ("shard_mb", "validation_share", "exports", "draft_vocab_size", "draft_vocab_revision")
_UNKEYED_OUTPUT = {"uri", "connection", "shared", "parallel_writers"}


def conversation_id(script: Script) -> str:
    parts: dict[str, Any] = {"opening": _messages(script.opening)}
    if script.follow_ups:
        parts["follow_ups"] = list(map(_follow_up, script.follow_ups))
    if script.tools:
        parts["tools"] = script.tools
    if script.arguments:
        parts["arguments"] = script.arguments
    return digest(parts)


def row_id(conversation: str, sample: int, turn: int, mode: str = "") -> str:
    return digest(conversation, sample, turn, mode) if mode else digest(conversation, sample, turn)


def mode_tag(source: Source) -> str:
    """Sets a source's rows apart from another's for the same prompts. Empty unless it draws its replies otherwise."""
    drawn = {name: value for name, value in source.own_sampling.items() if name not in _NOT_IN_KEYS}
    if not drawn and not source.template_kwargs:
        return ""
    return digest(sorted(source.template_kwargs.items()), sorted(drawn.items()))


def settings_key(model: ModelSpec, template_kwargs: dict[str, Any], seed: int, epoch: int) -> str:
    """The part of a generation's key that all of a run's requests share."""
    changed = {name: value for name, value in sorted(model.sampling.items()) if value != NEUTRAL_SAMPLING[name]}
    sampling = {name: model.sampling[name] for name in _KEYED_SAMPLING} | changed
    return digest(model.identity, template_kwargs, model.date, sampling, seed, epoch)


def generation_key(settings: str, script: Script, turn: int, parent: str | None, sample: int, resample: int) -> str:
    """`parent` is the id of the previous turn's record, which stands for all that came before."""
    if parent:
        return digest(settings, (parent, _follow_up(script.follow_ups[turn - 1])), sample, resample)
    return digest(settings, (_messages(script.opening), script.tools), sample, resample)


def version_content(chosen: str, output: Output, partial: bool, wrapper: Sequence[str]) -> str:
    """The end of a version's name. An answer's wrapper is in it because it changes `content`, and no verdict."""
    changed = output.model_dump(exclude_defaults=True, exclude=_UNKEYED_OUTPUT)
    settings = {name: getattr(output, name) for name in _KEYED_OUTPUT} | dict(sorted(changed.items()))
    return digest(chosen, settings, partial, *filter(None, wrapper))[:12]


def _follow_up(follow_up: FollowUp) -> dict[str, Any]:
    parts: dict[str, Any] = {"messages": _messages(follow_up.messages)}
    if follow_up.calls:
        parts["calls"] = follow_up.calls
    return parts


def _messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    return [_message(message) for message in messages]


def _message(message: Message) -> dict[str, Any]:
    parts: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.reasoning_content is not None:
        parts["reasoning_content"] = message.reasoning_content
    if message.tool_calls:
        parts["tool_calls"] = [{"id": c.id, "name": c.name, "arguments": c.arguments} for c in message.tool_calls]
    if message.tool_call_id is not None:
        parts["tool_call_id"] = message.tool_call_id
    return parts
