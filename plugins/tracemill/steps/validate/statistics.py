"""Counts over the chosen rows."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tracemill.dataset.conversation import Finished
from tracemill.dataset.records import Generation, Prompt
from tracemill.dataset.runs.results import Lengths, OutputCounts, Scores

if TYPE_CHECKING:
    import pandas as pd

_UNSCORED_SHOWN = 3  # of each source


class Unscored(NamedTuple):
    """A reply to which the grader gave no score."""

    source_id: str
    mode: str
    reference: str | None
    record: Generation


@dataclass
class ConversationCounts:
    """What became of one source's conversations."""

    endings: Counter[str] = field(default_factory=Counter)
    pending: int = 0
    resampled: int = 0
    shared_turns: int = 0
    shared_prompts: int = 0
    scores: dict[str, Scores] = field(default_factory=lambda: defaultdict(Scores))  # by server session
    unscored: list[Unscored] = field(default_factory=list)  # the first few

    def add(self, prompt: Prompt, finished: Finished, shared_turns: int) -> None:
        self.endings[finished.ending] += 1
        self.resampled += finished.resampled
        self.shared_turns += shared_turns
        record = finished.graded
        if record is None:
            return
        if record.score is not None:
            self.scores[record.session] += Scores(count=1, total=record.score, squares=record.score**2)
            return
        self.scores[record.session] += Scores(unscored=1)
        if len(self.unscored) < _UNSCORED_SHOWN:
            self.unscored.append(Unscored(prompt.source_id, prompt.mode, prompt.reference, record))


class RowCounts(NamedTuple):
    total: OutputCounts
    by_source: dict[str, OutputCounts]


def count_rows(verdicts: pa.Table, conversations: dict[str, ConversationCounts]) -> RowCounts:
    """`conversations` is by source."""
    columns = ["source", "finish_reason", "prompt_tokens", "output_tokens", "reasoning_tokens", "faults", "low_score"]
    kept = pc.and_not(pc.equal(pc.list_value_length(verdicts["reasons"]), 0), verdicts["low_score"])
    table = verdicts.select(columns).append_column("kept", kept)
    frame = table.append_column("origin", verdicts["origin"].dictionary_encode()).to_pandas()
    everything = ConversationCounts(
        endings=sum((counted.endings for counted in conversations.values()), Counter()),
        pending=sum(counted.pending for counted in conversations.values()),
        resampled=sum(counted.resampled for counted in conversations.values()),
        shared_turns=sum(counted.shared_turns for counted in conversations.values()),
        shared_prompts=sum(counted.shared_prompts for counted in conversations.values()),
        scores={name: sum(counted.scores.values(), Scores()) for name, counted in conversations.items()},
    )
    by_source = {name: _count(frame[frame["source"] == name], counted) for name, counted in conversations.items()}
    return RowCounts(total=_count(frame, everything), by_source=by_source)


def lengths(verdicts: pa.Table) -> Lengths:
    reasoning = verdicts["reasoning_tokens"].to_numpy()
    answer = verdicts["output_tokens"].to_numpy() - reasoning
    return Lengths(reasoning=_histogram(reasoning), answer=_histogram(answer))


def _histogram(tokens: NDArray[np.int32]) -> dict[int, int]:
    """How many of the lengths have each number of bits."""
    _, bit_lengths = np.frexp(tokens)
    return {bits: count for bits, count in enumerate(np.bincount(bit_lengths).tolist()) if count}


def _count(rows: "pd.DataFrame", counted: ConversationCounts) -> OutputCounts:
    kept = rows[rows["kept"]]
    cut = rows["finish_reason"] == "length"
    quarantined = ~rows["kept"] & ~rows["low_score"]
    return OutputCounts(
        published=len(kept),
        quarantined=int(quarantined.sum()),
        pending=counted.pending,
        truncated=int(cut.sum()),
        faulty=int((quarantined & ~cut).sum()),
        resampled=counted.resampled,
        generated_tokens=int(rows["output_tokens"].sum()),
        faults={str(name): int(count) for name, count in rows["faults"].explode().value_counts().items()},
        endings=dict(counted.endings),
        output_tokens=int(kept["output_tokens"].sum()),
        reasoning_tokens=int(kept["reasoning_tokens"].sum()),
        median_output_tokens=float(kept["output_tokens"].median()) if len(kept) else 0,
        longest_row=int((kept["prompt_tokens"] + kept["output_tokens"]).max()) if len(kept) else 0,
        low_score=int(rows["low_score"].sum()),
        scores=sum(counted.scores.values(), Scores()),
        shared_turns=counted.shared_turns,
        shared_prompts=counted.shared_prompts,
        imported=int((kept["origin"] == "imported").sum()),
        retokenized=int((kept["origin"] == "retokenized").sum()),
    )
