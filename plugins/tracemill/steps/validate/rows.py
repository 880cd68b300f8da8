"""From a prompt's finished samples to its rows."""

from collections.abc import Sequence
from typing import NamedTuple, get_args

from msgspec.structs import replace

from tracemill.dataset.conversation import Finished, Rules
from tracemill.dataset.keys import row_id
from tracemill.dataset.records import Generation, Origin, Prompt, Verdict
from tracemill.recipe.judging import KeepReplies

_DATA, _LOW_SCORE, _QUARANTINE = range(3)  # the folders of a version


def left_out(samples: Sequence[Finished], keep: KeepReplies | None) -> set[int]:
    """The samples that `keep_replies` doesn't want. Of equal scores the first stays, so that length plays no part."""
    if keep is None:
        return set()
    good = [number for number, sample in enumerate(samples) if not keep.is_low(sample.score)]
    best_first = sorted(good, key=lambda number: -(samples[number].score or 0))
    return set(range(len(samples))) - set(best_first[: keep.best])


class ConversationRows(NamedTuple):
    rows: list[Verdict]
    shared_turns: int  # that have their row in another conversation


class Rows:
    """Conversations that begin alike share their first replies. Only the first of them gets rows for those replies."""

    def __init__(self) -> None:
        # A record may have a row once in each folder. An entry is a hash of its id plus the folder's number, which
        # takes far less memory than a pair.
        self._given: set[int] = set()

    def of(
        self, prompt: Prompt, sample: int, finished: Finished, rules: Rules, *, low_score: bool, question: int
    ) -> ConversationRows:
        """A sound turn whose prompt extends the previous turn's ids joins that turn's row."""
        rows: list[Verdict] = []
        shared_turns = 0
        for turn, record in enumerate(finished.records):
            reasons = rules.reasons(record.faults)
            if reasons:
                folder = _QUARANTINE
            elif low_score:
                folder = _LOW_SCORE
            else:
                folder = _DATA
            entry = int(record.id[:15], 16) + folder
            if not rows and entry in self._given:
                shared_turns += 1
                continue
            self._given.add(entry)
            row = Verdict(
                id=row_id(prompt.id, sample, turn, rules.mode),
                conversation_id=prompt.id,
                source=prompt.source,
                source_id=prompt.source_id,
                turn=turn,
                sample=sample,
                record=record.id,
                file=record.file,
                spans=(record.prompt_tokens, record.prompt_tokens + record.output_tokens),
                finish_reason=_published_finish_reason(record),
                prompt_tokens=record.prompt_tokens,
                output_tokens=record.output_tokens,
                reasoning_tokens=record.reasoning_tokens,
                faults=record.faults,
                reasons=reasons,
                metadata=prompt.metadata,
                reference=prompt.reference,
                score=record.score,
                low_score=folder == _LOW_SCORE,
                question=question,
                arguments=prompt.script.arguments,
                origin=record.origin,
                imported_tokens=min(record.imported_tokens, record.output_tokens),
            )
            if rows and record.extends_parent and not reasons:
                row = _joined(rows.pop(), row)
            rows.append(row)
        return ConversationRows(rows, shared_turns)


def _published_finish_reason(record: Generation) -> str:
    if not record.output_tokens:
        return "failed"
    return "length" if record.finish_reason == "loop" else record.finish_reason


def _joined(earlier: Verdict, row: Verdict) -> Verdict:
    """The earlier turns' replies are in the row's prompt, and count as its output."""
    return replace(
        row,
        spans=(*earlier.spans, *row.spans),
        prompt_tokens=row.prompt_tokens - earlier.output_tokens,
        output_tokens=row.output_tokens + earlier.output_tokens,
        reasoning_tokens=row.reasoning_tokens + earlier.reasoning_tokens,
        faults=tuple(dict.fromkeys((*earlier.faults, *row.faults))),
        origin=max(earlier.origin, row.origin, key=get_args(Origin).index),
        imported_tokens=row.imported_tokens + earlier.imported_tokens,
    )
