"""Where the tokens that were paid for have gone."""

from array import array
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from tracemill.dataset.conversation import Rules
from tracemill.dataset.records import Generation
from tracemill.dataset.runs.progress import all_progress
from tracemill.dataset.runs.results import Spending
from tracemill.steps.run import Run
from tracemill.storage.tables import among


class _Use(NamedTuple):
    """What became of a record's tokens."""

    kind: Literal["published", "quarantined", "low_score", "unused", "unfinished"]
    reason: str = ""  # the first one for its quarantine


_PUBLISHED = _Use("published")
_LOW_SCORE = _Use("low_score")
_UNUSED = _Use("unused")
_UNFINISHED = _Use("unfinished")


class Ledger:
    """Conversations that begin alike share a record, so each record is noted with its id, and in the end counts once.

    The notes are arrays, since there may be a million.
    """

    def __init__(self, run: Run) -> None:
        self._is_trial = bool(run.settings.trial)
        self._cut_off = sum(chunk.cut_off_tokens for chunk in all_progress(run.folder))
        self._ids = array("Q")
        self._tokens = array("i")
        self._lost = array("i")
        self._uses = array("H")
        self._use_numbers = {_PUBLISHED: 0}  # the lowest, so that a record which any conversation publishes counts so

    def note_unfinished(self, stored: Sequence[Generation]) -> None:
        """`stored` has all the records of a prompt with work left."""
        self._note(stored, uses={}, otherwise=_UNFINISHED)

    def note_finished(
        self, stored: Sequence[Generation], chosen: Sequence[Generation], low_score: Collection[str], rules: Rules
    ) -> None:
        """Of a prompt's `stored` records, the `chosen` make its rows. `low_score` has the ids of those left out."""
        uses = {}
        for record in chosen:
            if reasons := rules.reasons(record.faults):
                uses[record.id] = _Use("quarantined", reasons[0])
            else:
                uses[record.id] = _LOW_SCORE if record.id in low_score else _PUBLISHED
        self._note(stored, uses, otherwise=_UNUSED)

    def close(self, made: pa.Table, *, discarded: int, unfinished: int, preflight: int, replay: int) -> Spending:
        """`made` has the id and paid_tokens of all that the same sessions made, whether it was noted here or not.

        The other arguments count the tokens that are in no such record.
        """
        uses = np.asarray(self._uses)
        by_use = np.argsort(uses, kind="stable")
        noted_ids, firsts = np.unique(np.asarray(self._ids)[by_use], return_index=True)
        once = by_use[firsts]
        sums = np.bincount(uses[once], weights=np.asarray(self._tokens)[once], minlength=len(self._use_numbers))
        tokens = Counter({use: int(sums[number]) for use, number in self._use_numbers.items()})

        made_ids, made_rows = np.unique(made["id"].to_numpy(), return_index=True)
        not_noted = made_rows[~among(made_ids, noted_ids)]
        if self._is_trial:  # it may reuse a full run's replies, whose other prompts are still selected
            not_noted = not_noted[:0]
        return Spending(
            published=tokens[_PUBLISHED],
            quarantined={use.reason: count for use, count in tokens.most_common() if use.reason and count},
            unused=tokens[_UNUSED] + int(made["paid_tokens"].to_numpy()[not_noted].sum()),
            discarded=discarded,
            unfinished=tokens[_UNFINISHED] + unfinished,
            lost=int(np.asarray(self._lost)[once].sum()) + self._cut_off,
            preflight=preflight,
            replay=replay,
            low_score=tokens[_LOW_SCORE],
        )

    def _note(self, stored: Sequence[Generation], uses: dict[str, _Use], otherwise: _Use) -> None:
        continued = {record.continues for record in stored if record.output_tokens}
        for record in stored:
            use = uses.get(record.id, otherwise)
            self._ids.append(int(record.id[:16], 16))
            paid = record.output_tokens - record.imported_tokens
            self._tokens.append(0 if record.id in continued else paid)  # its continuation has them
            self._lost.append(record.lost_tokens)
            self._uses.append(self._use_numbers.setdefault(use, len(self._use_numbers)))
