"""What tracemill stores, and the Arrow schemas it is stored in. docs/data-format.md describes each."""

from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tracemill.digest import digest
from tracemill.model.messages import Ids, Message, ParsedCalls, Tools
from tracemill.model.spec import mode_name
from tracemill.storage.documents import FORMAT_VERSION

# A reference is stored as text, without the space around it. A list of references is stored as JSON and then this
# mark, which tells it from a text that looks like a list. Published rows and users' functions get it without the mark.
LIST_END = "\n"
REPLAY_MISMATCH = "replay_mismatch"  # a reason for quarantine that no check gives

# loop: we cut it. failed: the server would not answer. The last two were never sent: the prompt fills
# max_total_tokens, or the chat template can't show the conversation so far.
FinishReason = Literal["stop", "length", "loop", "failed", "no_room", "unrenderable"]
# Where a reply's ids come from, best proven first. Ids of several origins count as the last of those.
Origin = Literal["generated", "imported", "retokenized"]


def seeded_order(hashes: NDArray[np.uint64], seed: object) -> NDArray[np.uint64]:
    """A sort key for each hash that depends on nothing but it and the seed (the SplitMix64 finaliser)."""
    mixed = hashes ^ np.uint64(int(digest(seed)[:16], 16))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


class FollowUp(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the source has after one assistant turn."""

    messages: tuple[Message, ...]
    # The tools that the source's assistant called. Their results are the first messages, in this order.
    calls: tuple[str, ...] = ()


class Script(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A conversation with gaps for the model: it answers `opening`, then each follow-up."""

    opening: tuple[Message, ...]
    follow_ups: tuple[FollowUp, ...] = ()
    tools: Tools = ()
    arguments: str = ""  # JSON: the template arguments in which its row differs from its source

    @property
    def said(self) -> list[Message]:
        said = [*self.opening]
        for follow_up in self.follow_ups:
            said += follow_up.messages
        return said


class Prompt(msgspec.Struct, frozen=True, gc=False):
    id: str  # the script's digest, published as conversation_id
    source: str
    source_id: str
    script: Script
    metadata: str | None = None  # JSON
    reference: str | None = None

    @property
    def mode(self) -> str:
        return mode_name(self.source, self.script.arguments)


class Asked(msgspec.Struct, frozen=True, gc=False):
    """The place in a conversation that a reply is for."""

    prompt: Prompt
    sample: int
    turn: int

    @property
    def is_last_turn(self) -> bool:
        return self.turn == len(self.prompt.script.follow_ups)


class Generation(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """One reply without its ids: enough to decide what comes next."""

    id: str
    key: str
    created: int  # microseconds since 1970
    run: str
    session: str
    source: str
    conversation: str
    parent: str | None  # the previous turn's record
    continues: str | None  # the truncated record whose ids this one repeats and extends
    finish_reason: FinishReason
    error: str | None
    cap: int  # the most output tokens that the recipe allowed
    prompt_tokens: int
    output_tokens: int
    extends_parent: bool  # the prompt's ids begin with the parent's prompt and output
    calls: tuple[str, ...]
    # What the checks found, and a digest of those checks. Readers check again when the digest differs.
    reasoning_tokens: int = 0
    faults: tuple[str, ...] = ()
    checked_with: str = ""
    earlier_sessions: tuple[str, ...] = ()  # that made some of its ids, before an interruption
    lost_tokens: int = 0  # generated on the way to this reply, and in no record
    # What the grader gave. Like the custom checks' faults, it holds while the fingerprint is the same.
    score: float | None = None
    judged_with: str = ""
    origin: Origin = "generated"
    imported_tokens: int = 0  # so many of its first output ids came with an import, and no run has paid for them
    sample: int | None = None  # for showing it; its key decides which sample it counts for
    file: str = ""  # where it was read from; not stored


class Trace(msgspec.Struct, frozen=True):
    """One reply with exactly what the model saw and produced."""

    generation: Generation
    prompt_ids: Ids
    output_ids: Ids
    messages: tuple[Message, ...]
    tools: Tools = ()
    parsed: ParsedCalls | None = None
    # Of the first output ids, for the replay proof's sample only. NaN for those of the record that it continues.
    logprobs: Sequence[float] = ()


class Verdict(msgspec.Struct, frozen=True, gc=False):
    """One output row as validation chose it. It is published if it has no reasons, and no low score."""

    id: str
    conversation_id: str
    source: str
    source_id: str
    turn: int
    sample: int
    record: str
    file: str
    spans: tuple[int, ...]  # start, end, start, end ... of the generated ids
    finish_reason: str
    prompt_tokens: int
    output_tokens: int
    reasoning_tokens: int
    faults: tuple[str, ...]
    reasons: tuple[str, ...]
    metadata: str | None = None
    reference: str | None = None
    score: float | None = None
    low_score: bool = False
    question: int = 0  # a hash of its conversation's opening question, if there is a validation split
    arguments: str = ""  # its script's
    origin: Origin = "generated"
    imported_tokens: int = 0


def _schema(**columns: pa.DataType) -> pa.Schema:
    return pa.schema(columns, metadata={"tracemill.format_version": str(FORMAT_VERSION)})


_TEXT = pa.string()
_INT = pa.int32()
_TEXTS = pa.list_(_TEXT)
_INTS = pa.list_(_INT)

# `exact` and `loose` are 64-bit hashes of the script and of what `dedupe` compares, for de-duplication.
# `answered` counts the characters of the source's own answers, a hint at how long the model's will be.
PROMPTS = _schema(
    id=_TEXT,
    source=_TEXT,
    source_id=_TEXT,
    exact=pa.uint64(),
    loose=pa.uint64(),
    answered=_INT,
    script=_TEXT,
    metadata=_TEXT,
    reference=_TEXT,
    row=pa.uint64(),
    gist=pa.uint64(),
    texts=pa.list_(pa.uint64()),
    file=_TEXT,
    position=pa.int64(),
)

# `origins` explains the marks. `link` is a hash of the source, the row and the conversation.
ORIGINS = _schema(
    source=_TEXT,
    source_id=_TEXT,
    conversation=_TEXT,
    row=pa.uint64(),
    gist=pa.uint64(),
    texts=pa.list_(pa.uint64()),
    turns=pa.list_(pa.uint64()),
    link=pa.uint64(),
)

_INPUT_ROW = {"source": _TEXT, "file": _TEXT, "position": pa.int64(), "reason": _TEXT}
REJECTED = _schema(**_INPUT_ROW, source_id=_TEXT)
# Its last three columns are not published.
STAGED_REJECTED = _schema(**_INPUT_ROW, source_id=_TEXT, row=pa.uint64(), texts=pa.list_(pa.uint64()), text=_TEXT)
DUPLICATES = _schema(
    **_INPUT_ROW, source_id=_TEXT, repeats_source=_TEXT, repeats_source_id=_TEXT, repeats_conversation_id=_TEXT
)

TOKEN_TEXTS = _schema(text=_TEXT, control=pa.bool_())  # a row for each id

_GENERATION = {
    "id": _TEXT,
    "key": _TEXT,
    "created": pa.int64(),
    "run": _TEXT,
    "session": _TEXT,
    "source": _TEXT,
    "conversation": _TEXT,
    "parent": _TEXT,
    "continues": _TEXT,
    "finish_reason": _TEXT,
    "error": _TEXT,
    "cap": _INT,
    "prompt_tokens": _INT,
    "output_tokens": _INT,
    "extends_parent": pa.bool_(),
    "calls": _TEXTS,
    "reasoning_tokens": _INT,
    "faults": _TEXTS,
    "checked_with": _TEXT,
    "earlier_sessions": _TEXTS,
    "lost_tokens": _INT,
    "score": pa.float64(),
    "judged_with": _TEXT,
    "origin": _TEXT,
    "imported_tokens": _INT,
    "sample": _INT,
}
GENERATION_COLUMNS = list(_GENERATION)
JSON_COLUMNS = ("messages", "tools", "parsed")  # of the journal
JOURNAL = _schema(
    **_GENERATION,
    prompt_ids=_INTS,
    output_ids=_INTS,
    messages=_TEXT,
    tools=_TEXT,
    parsed=_TEXT,
    logprobs=pa.list_(pa.float32()),
)

# A stretch of an unfinished reply follows the one whose `link` is its `after`. One without ids voids its `link`.
STRETCHES = _schema(conversation=_TEXT, key=_TEXT, continues=_TEXT, after=_TEXT, link=_TEXT, session=_TEXT, ids=_INTS)

_ROW = {"id": _TEXT, "conversation_id": _TEXT, "source": _TEXT, "source_id": _TEXT, "turn": _INT, "sample": _INT}
_COUNTS = {"finish_reason": _TEXT, "prompt_tokens": _INT, "output_tokens": _INT, "reasoning_tokens": _INT}
_CARRIED = {"metadata": _TEXT, "reference": _TEXT, "score": pa.float64()}
VERDICTS = _schema(
    **_ROW,
    record=_TEXT,
    file=_TEXT,
    spans=_INTS,
    **_COUNTS,
    faults=_TEXTS,
    reasons=_TEXTS,
    **_CARRIED,
    low_score=pa.bool_(),
    question=pa.uint64(),
    arguments=_TEXT,
    origin=_TEXT,
    imported_tokens=_INT,
)

_CALL = pa.struct({"id": _TEXT, "type": _TEXT, "function": pa.struct({"name": _TEXT, "arguments": _TEXT})})
_MESSAGE = pa.struct(
    {"role": _TEXT, "content": _TEXT, "reasoning_content": _TEXT, "tool_calls": pa.list_(_CALL), "tool_call_id": _TEXT}
)
_PUBLISHED = {
    **_ROW,
    "input_ids": _INTS,
    "loss_mask": pa.list_(pa.int8()),
    "reasoning": _TEXT,
    "content": _TEXT,
    "messages": pa.list_(_MESSAGE),
    **_COUNTS,
    "tools": _TEXT,
}
DATA = _schema(**_PUBLISHED, **_CARRIED, origin=_TEXT)
QUARANTINE = _schema(**_PUBLISHED, reasons=_TEXTS, error=_TEXT, **_CARRIED, origin=_TEXT)
# What is needed to find a shard's rows, or to tell whether they have changed. The last three are checksums.
LISTING = _schema(
    **_ROW,
    output_tokens=_INT,
    score=pa.float64(),
    reasons=_TEXTS,
    title=_TEXT,
    prompt=_TEXT,
    tokens=pa.uint32(),
    text=pa.uint32(),
    labels=pa.uint32(),
)
