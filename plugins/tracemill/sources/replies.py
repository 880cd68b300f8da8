"""The replies in a row that another tool has written, as ids or as text. `audit` and `import` both read them here."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from tracemill.model.messages import Ids
from tracemill.sources.cells import is_empty, structured
from tracemill.sources.rows import BadRow
from tracemill.sources.shapes.sglang_log import LOG_ALL, is_log_line

REASONING = ("reasoning_content", "reasoning", "thinking")
_CONTENT = ("content", "value", "response", "completion", "output", "answer")
_PROMPT_IDS = ("prompt_ids", "prompt_token_ids", "input_ids")
_OUTPUT_IDS = tuple(f"{what}_{ids}" for what in ("output", "completion", "response") for ids in ("ids", "token_ids"))
_MASKS = ("loss_mask", "completion_mask", "assistant_masks", "labels")
_UNLABELLED = -100
# The objects in which a row may keep its reply and that reply's counts, each within the ones before.
_AROUND_A_REPLY = ("out", "response", "body", "choices", "message")
_NOTES = ("meta_info", "metadata", "usage")


class Exchange(NamedTuple):
    prompt: Ids | str  # text where a log has it only so
    output: Ids


class ReplyText(NamedTuple):
    content: str
    reasoning: str  # from a field of its own
    has_reasoning_field: bool
    has_calls: bool

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.reasoning or self.has_calls)


def has_output_ids(columns: Collection[str]) -> bool:
    """Whether rows with these columns hold replies as ids."""
    is_masked = "input_ids" in columns and any(name in columns for name in _MASKS)
    is_log = "obj" in columns and "out" in columns
    return is_masked or is_log or any(name in columns for name in _OUTPUT_IDS)


def reply_fields(row: dict[str, Any]) -> dict[str, Any]:
    """All that a row says of its last reply. An inner object's field overrules an outer one's."""
    fields: dict[str, Any] = {}
    for layer in _layers(row):
        for part in (*map(layer.get, _NOTES), layer):
            if isinstance(part, dict):
                fields |= {name: value for name, value in part.items() if value is not None}
    return fields


def finish_reason_in(fields: dict[str, Any]) -> Any:
    reason = fields.get("finish_reason")
    return reason.get("type") if isinstance(reason, dict) else reason


def exchanges_in(row: dict[str, Any]) -> list[Exchange] | None:
    """A row's replies as ids, each with its prompt. None if the row has no column for that."""
    fields = reply_fields(row)
    request = row["obj"] if is_log_line(row) else fields
    name = next((name for name in (*_OUTPUT_IDS, "token_ids") if name in fields), None)
    if name is None:
        if is_log_line(row):
            raise BadRow(f"the log was written without the replies. {LOG_ALL}")
        mask = next((name for name in _MASKS if name in fields), None)
        return _masked(_ids(fields, "input_ids"), fields, mask) if mask and "input_ids" in fields else None
    output = _ids(fields, name)
    if not len(output):
        return []
    if given := next((name for name in _PROMPT_IDS if request.get(name) is not None), None):
        prompt = _ids(request, given)
        is_echoed = np.array_equal(output[: len(prompt)], prompt)  # as by transformers' `generate`
        return [Exchange(prompt, output[len(prompt) :] if is_echoed else output)]
    if is_log_line(row) and isinstance(request.get("text"), str):
        return [Exchange(request["text"], output)]
    if not text_in(row).is_empty:
        return None
    raise BadRow(f"it has `{name}`, and no `prompt_ids`")


def text_in(row: dict[str, Any]) -> ReplyText:
    """The row's last reply. Templates drop earlier turns' reasoning, so only this one is sure to have had any."""
    *_, reply = _layers(row)
    return ReplyText(
        content=next((reply[name] for name in _CONTENT if isinstance(reply.get(name), str)), ""),
        reasoning=next((text for name in REASONING if isinstance(text := reply.get(name), str) and text.strip()), ""),
        has_reasoning_field=any(name in reply for name in REASONING),
        has_calls=bool(reply.get("tool_calls")),
    )


def _layers(row: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The row, and each object within it on the way to its last reply."""
    yield row
    for wrapper in _AROUND_A_REPLY:
        inner = row.get(wrapper)
        inner = inner[0] if isinstance(inner, list) and inner else inner
        if isinstance(inner, dict):
            row = inner
            yield row
    turns = row.get("messages") or row.get("conversations")
    last = turns[-1] if isinstance(turns, list) and turns else None
    if isinstance(last, dict) and last.get("role", last.get("from")) in ("assistant", "gpt"):
        beside = {name: row[name] for name in REASONING if name in row}
        yield beside | {name: value for name, value in last.items() if value or name not in beside}


def _masked(ids: Ids, fields: dict[str, Any], name: str) -> list[Exchange]:
    """Each masked stretch is a reply to all that comes before it."""
    mask = _ids(fields, name)
    if len(mask) != len(ids):
        raise BadRow(f"its `{name}` is not as long as its `input_ids`")
    is_output = mask != (_UNLABELLED if name == "labels" else 0)
    edges = np.flatnonzero(np.diff(is_output, prepend=False, append=False))
    if len(edges) and not is_output[-1]:
        raise BadRow(
            "ids follow its last reply, so it was padded or rendered from text, and is not as a model wrote it"
        )
    return [Exchange(ids[:start], ids[start:end]) for start, end in edges.reshape(-1, 2)]


def _ids(fields: dict[str, Any], name: str) -> Ids:
    value = structured(fields[name])
    if is_empty(value):
        return np.empty(0, np.int32)
    kinds = set(map(type, value)) if isinstance(value, list) else {object}
    if str in kinds and "..." in value:
        raise BadRow(f"the log has cut the middle out of its ids. {LOG_ALL}")
    if not kinds <= {int, bool} or min(value) < _UNLABELLED or max(value) >= 1 << 31:
        raise BadRow(f"`{name}` is not a list of ids")
    return np.array(value, np.int32)
