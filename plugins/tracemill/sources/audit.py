"""Find lost reasoning in a data set that another tool has captured."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tracemill.errors import UsageError
from tracemill.sources.formats.reader import Reader
from tracemill.sources.replies import ReplyText, exchanges_in, finish_reason_in, reply_fields, text_in
from tracemill.sources.rows import BadRow, Row, Unreadable
from tracemill.sources.shapes.detect import ROW_IDS
from tracemill.sources.shapes.sglang_log import lacks_a_reply

# Each finding: what it is, and its likely cause.
FINDINGS = {
    "unsplit": (
        "reasoning is empty while the closing marker sits in the content",
        "the server ran without --reasoning-parser, or with another family's",
    ),
    "opener_missing": (
        "the thought closes, and never opens",
        "the template puts the opener in the prompt, so the reply's text lacks it",
    ),
    "reasoning_lost": (
        "there is no reasoning anywhere",
        "thinking was off, or the script read `reasoning_content` where the server sends `reasoning`, or the reverse",
    ),
    "truncated": ("the reply was cut off", "max_tokens was too low, or a timeout ended the request"),
    "no_reply": ("the row has no reply", "its request failed or timed out, and the row was written all the same"),
    "duplicate_id": ("the id has occurred before", "a resume wrote rows again"),
    "unreadable": ("the row can't be read", "a write was interrupted, or two writers shared the file"),
}


@dataclass
class Audit:
    rows: int = 0
    sound: int = 0
    with_ids: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, int] = field(default_factory=dict)  # the position of each finding's first row

    @property
    def advice(self) -> str:
        """How to make use of the replies."""
        if self.with_ids:
            return (
                f"The rows with token ids ({self.with_ids:,}) have all that the model wrote, which can't be read "
                "without its tokenizer. `tracemill import RECIPE FILE` checks them, and takes them into a data set."
            )
        return (
            "`tracemill import RECIPE FILE --retokenize` takes the replies that still have their reasoning into a "
            "data set, and mends their markers."
        )


def audit(path: Path, opener: str = "<think>", closer: str = "</think>") -> Audit:
    if not path.is_file():
        raise UsageError(f"{path} is not a file.")
    result = Audit()
    seen: set[str] = set()
    try:
        for row in Reader().rows(path, path.name):
            if lacks_a_reply(row.values):
                continue
            found, has_ids = _findings(row, opener, closer)
            result.with_ids += has_ids
            id_ = next((str(row.values[name]) for name in ROW_IDS if row.values.get(name) is not None), None)
            if id_ in seen:
                found.add("duplicate_id")
            elif id_ is not None:
                seen.add(id_)
            result.rows += 1
            if not found:
                result.sound += 1
            for finding in found:
                result.counts[finding] += 1
                result.first.setdefault(finding, row.position)
    except Unreadable as error:
        raise UsageError(f"{path}: {error}.") from None
    if result.counts["no_reply"] + result.counts["unreadable"] == result.rows:
        raise UsageError(
            f"{path} holds no replies. Expected rows with `content` and `reasoning` or `reasoning_content`, "
            "a chat completion, a conversation in `messages` or `conversations`, `prompt_ids` with `output_ids`, "
            "`input_ids` with `loss_mask`, or SGLang's request log at `--log-requests-level 3`."
        )
    return result


def _findings(row: Row, opener: str, closer: str) -> tuple[set[str], bool]:
    """With whether the reply is stored as ids. Those lose nothing, and only the model's tokenizer could read them."""
    if row.problem:
        return {"unreadable"}, False
    cut = finish_reason_in(reply_fields(row.values)) in ("length", "abort")
    text = text_in(row.values)
    try:
        has_ids = bool(exchanges_in(row.values))
    except BadRow:
        if text.is_empty:
            return {"unreadable"}, False
        has_ids = False
    if has_ids and text.is_empty:
        return {"truncated"} if cut else set(), True
    return _faults(text, cut, opener, closer), has_ids


def _faults(reply: ReplyText, cut: bool, opener: str, closer: str) -> set[str]:
    content = reply.content
    if not content.strip() and not reply.has_calls:
        return {"truncated" if reply.reasoning or cut else "no_reply"}
    found = {"truncated"} if cut else set()
    if reply.reasoning:
        return found
    thought, closed, answer = content.partition(closer)
    opened = opener in thought
    if not closed:
        return {"truncated"} if cut or content.lstrip().startswith(opener) else {"reasoning_lost"}
    # Whole markers in the content are a proper way to store a thought, unless there is a field for it.
    faults = {
        "unsplit": not opened or reply.has_reasoning_field,
        "opener_missing": not opened,
        "reasoning_lost": not thought.replace(opener, "").strip(),
        "truncated": not answer.strip() and not reply.has_calls,
    }
    return found | {name for name, holds in faults.items() if holds}
