"""From a prompt's finished samples to its rows."""

from collections.abc import Sequence

from tracemill.dataset.conversation import Finished, Rules
from tracemill.dataset.keys import row_id
from tracemill.dataset.records import Generation, Prompt, Verdict
from tracemill.recipe.judging import KeepReplies


def left_out(samples: Sequence[Finished], keep: KeepReplies | None) -> set[int]:
    """The samples that `keep_replies` doesn't want. Of equal scores the first stays, so that length plays no part."""
    if keep is None:
        return set()
    good = [number for number, sample in enumerate(samples) if not keep.is_low(sample.score)]
    return set(range(len(samples))) - set(sorted(good, key=lambda number: -(samples[number].score or 0))[: keep.best])


class Rows:
    """Conversations that begin alike share their first replies. Only the first of them gets rows for those."""

    def __init__(self) -> None:
        self._given: set[int] = set()

    def of(
        self, prompt: Prompt, sample: int, finished: Finished, rules: Rules, low: bool, question: int
    ) -> tuple[list[Verdict], int]:
        """Its rows, and how many turns it has left to others.

        A sound turn whose prompt extends the previous turn's ids joins that turn's row.
        """
        rows: list[Verdict] = []
        shared = 0
        for turn, record in enumerate(finished.records):
            reasons = rules.reasons(record.faults)
            # Once in each of data/, quarantine/ and low-score/.
            mark = int(record.id[:15], 16) + (2 if reasons else low)
            if not rows and mark in self._given:
                shared += 1
                continue
            self._given.add(mark)
            earlier = rows.pop() if rows and record.extends_parent and not reasons else None
            rows.append(_row(prompt, turn, sample, record, earlier, rules.mode, reasons, low and not reasons, question))
        return rows, shared


def _row(
    prompt: Prompt,
    turn: int,
    sample: int,
    record: Generation,
    earlier: Verdict | None,
    mode: str,
    reasons: tuple[str, ...],
    low: bool,
    question: int,
) -> Verdict:
    length = record.prompt_tokens + record.output_tokens
    generated = record.output_tokens + (earlier.output_tokens if earlier else 0)
    return Verdict(
        id=row_id(prompt.id, sample, turn, mode),
        conversation_id=prompt.id,
        source=prompt.source,
        source_id=prompt.source_id,
        turn=turn,
        sample=sample,
        record=record.id,
        file=record.file,
        spans=(*(earlier.spans if earlier else ()), record.prompt_tokens, length),
        finish_reason=record.finish_reason.replace("loop", "length") if record.output_tokens else "failed",
        prompt_tokens=length - generated,
        output_tokens=generated,
        reasoning_tokens=record.reasoning_tokens + (earlier.reasoning_tokens if earlier else 0),
        faults=tuple(dict.fromkeys((*earlier.faults, *record.faults))) if earlier else record.faults,
        reasons=reasons,
        metadata=prompt.metadata,
        reference=prompt.reference,
        score=record.score,
        low_score=low,
        question=question,
    )
