"""Which prompts a source with `tokens` takes: the fewest, from the first on, whose published tokens reach that.

A prompt keeps its place whether it is finished or not, so a reply's length has no say in whether it is published.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tracemill import scratch
from tracemill.dataset.conversation import Finished, Rules, advance_samples
from tracemill.dataset.journal.unfinished import kept_conversations
from tracemill.dataset.prompts import prompts_in
from tracemill.dataset.records import PROMPTS, Asked, Generation, Prompt
from tracemill.dataset.runs.results import InputCounts, Staged
from tracemill.dataset.runs.targets import Target
from tracemill.quality.judged_records import JudgedRecords
from tracemill.quality.proofs import Proofs
from tracemill.recipe import Source
from tracemill.steps.plan.estimate import estimate
from tracemill.steps.run import Run
from tracemill.steps.validate.rows import Rows, left_out
from tracemill.storage import Missing
from tracemill.storage.scatter import Scatter
from tracemill.storage.tables import among, hashes, read_table, to_parquet
from tracemill.wording import counted

log = logging.getLogger(__name__)

_ORDERS = "work/orders"
_LOOK_AHEAD = 256  # prompts beyond the last one that has a reply
_AT_ONCE = 10_000  # prompts in memory
_HOPELESS_AFTER = 500  # prompts, none of which has published a row


@dataclass
class _Tally:
    """What a source's first prompts have come to."""

    tokens: list[float] = field(default_factory=list)  # that each publishes; NaN while it is unfinished
    total: int = 0
    imported: int = 0  # of the total
    unfinished: int = 0
    turns: int = 0
    begun: int = 0  # those with any stored reply


class Targets:
    """Tell it of each source in the recipe's order, since a reply that two sources share counts for the earlier."""

    def __init__(self, run: Run, records: JudgedRecords, rules: dict[str, Rules], *, last: bool = False) -> None:
        """`last`: the run generates nothing more."""
        self._run = run
        self._records = records
        self._rules = rules
        self._last = last
        self._rows = Rows()
        self._untallied: list[str] = []  # files of the earlier sources without a target
        self._orders: dict[str, NDArray[np.uint64]] = {}  # by source
        self.by_source: dict[str, Target] = {}

    def pass_over(self, files: list[str]) -> None:
        self._untallied += files

    def interrupted(self, label: str, exact: NDArray[np.uint64], is_paid: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """The rows whose reply an earlier run has left unfinished. They keep their places among the finished ones."""
        is_interrupted = among(exact, self._interrupted)
        is_in_order = among(exact, self._earlier_order(label))
        if is_in_order[is_paid].all():  # its replies were asked for in that order, so any other is another source's
            return is_interrupted & is_in_order
        return is_interrupted

    def in_order(
        self, label: str, order: NDArray[np.intp], exact: NDArray[np.uint64], is_paid: NDArray[np.bool_]
    ) -> NDArray[np.intp]:
        """The rows as the source's earlier plans had them, up to the last with a reply. The others follow in `order`.

        If all that has a reply simply went first, an interruption would put short replies before long ones.
        """
        earlier = self._earlier_order(label)
        known, places = np.unique(earlier[: _through_last(among(earlier, exact[is_paid]))], return_index=True)
        is_known = among(exact, known)
        ranks = np.full(len(exact), len(earlier))
        ranks[is_known] = places[np.searchsorted(known, exact[is_known])]
        return order[np.argsort(ranks[order], kind="stable")]

    def note_order(self, label: str, exact: NDArray[np.uint64], is_used: NDArray[np.bool_]) -> None:
        """The arguments have the source's rows in their order."""
        self._orders[label] = exact[: _through_last(is_used)]

    def keep_orders(self) -> None:
        """Store the noted orders for later plans, once no guard can refuse this one."""
        if not self._run.settings.trial:
            for label, exact in self._orders.items():
                self._run.storage.put(f"{_ORDERS}/{label}.parquet", to_parquet(pa.table({"exact": exact})))

    def take(self, source: Source, staged: Staged, rows: NDArray[np.intp], is_paid: NDArray[np.bool_]) -> int:
        """How many of `rows` the source takes for now. They are all that it could, in their order."""
        assert source.tokens
        settings, label = self._run.settings, source.label
        tally = self._tally(staged, rows, source.tokens, first=_through_last(is_paid) + _LOOK_AHEAD)
        tokens = np.array(tally.tokens)
        is_limited = len(rows) == settings.limits[label]
        available = len(rows) if is_limited or staged.reading.whole else None
        is_reached = tally.total >= source.tokens
        at_most = len(tokens) if is_reached else len(rows)
        goes_on = settings.generates(label) and not self._last
        shortfall = None
        if is_reached and not tally.unfinished:
            take = len(tokens)
        elif not tally.total and np.count_nonzero(tokens[:_HOPELESS_AFTER] == 0) == _HOPELESS_AFTER:
            take = _HOPELESS_AFTER
            shortfall = f"none of its first {take:,} prompts has given a row that can be published"
        elif not tally.unfinished and available is not None:
            take = len(rows)
            shortfall = _why_no_more(source, is_limited)
        elif not tally.unfinished and not goes_on:
            take = len(rows)
            shortfall = "the run has ended before it read further, as the next one will"
        else:
            sampling = self._rules[label].sampling
            most = sampling.max_new_tokens * sampling.samples * math.ceil(tally.turns / max(1, len(tokens)))
            take, needed = estimate(tokens, source.tokens, max(1, most))
            if not goes_on:
                take = max(take, _through_last(~np.isnan(tokens)))
            wanted = max(take, needed or 0)
            reads_on = goes_on and available is None and wanted > at_most and not is_reached
            self.by_source[label] = Target(
                tokens=source.tokens,
                published=tally.total,
                imported=tally.imported,
                open=True,
                needed=needed,
                available=available,
                begun=tally.begun,
                at_most=at_most,
                to_read=2 * max(wanted, staged.prompts) if reads_on else 0,
            )
            return min(max(take, settings.trial or 0), at_most)
        self.by_source[label] = Target(
            source.tokens, tally.total, imported=tally.imported, needed=take, available=take, shortfall=shortfall
        )
        return take

    @cached_property
    def _interrupted(self) -> NDArray[np.uint64]:
        return hashes(pa.chunked_array([list(kept_conversations(self._run.storage))], pa.string()))

    def _earlier_order(self, label: str) -> NDArray[np.uint64]:
        try:
            exact: NDArray[np.uint64] = read_table(self._run.storage, f"{_ORDERS}/{label}.parquet")["exact"].to_numpy()
        except Missing:
            return np.empty(0, np.uint64)
        return exact

    def _tally(self, staged: Staged, rows: NDArray[np.intp], target: int, first: int) -> _Tally:
        """Of the `first` rows, and of more while all are finished. It ends where the target is reached."""
        proofs = Proofs(self._run.storage, self._run.recipe.validation.replay.tolerance)
        earlier, self._untallied = self._untallied, []
        for key in earlier:
            prompts = list(prompts_in(read_table(self._run.storage, key)))
            self._judge(prompts)
            for prompt in prompts:
                self._add(_Tally(), prompt, proofs)
        tally = _Tally()
        while len(tally.tokens) < len(rows) and not tally.unfinished:
            done = len(tally.tokens)
            for prompts in self._prompts(staged, rows[done : max(first, 2 * done)]):
                self._judge(prompts)
                for prompt in prompts:
                    self._add(tally, prompt, proofs)
                    if tally.total >= target:
                        return tally
        return tally

    def _judge(self, prompts: Sequence[Prompt]) -> None:
        self._records.judge_all(lambda: prompts, self._rules, self._run.stop)

    def _add(self, tally: _Tally, prompt: Prompt, proofs: Proofs) -> None:
        """Count a prompt's tokens as validation will."""
        rules = self._rules[prompt.source]
        stored: list[Generation] = []

        def lookup(key: str, asked: Asked) -> list[Generation]:
            found = self._records.lookup(key, asked)
            stored.extend(found)
            return found

        steps = advance_samples(prompt, lookup, rules)
        tally.turns += len(prompt.script.follow_ups) + 1
        if stored:
            tally.begun += 1
        samples = [step for step in steps if isinstance(step, Finished)]
        if len(samples) < len(steps):
            tally.tokens.append(math.nan)
            tally.unfinished += 1
            return
        low = left_out(samples, rules.keep)
        tokens = 0
        for sample, finished in enumerate(samples):
            made = self._rows.of(prompt, sample, finished, rules, low_score=sample in low, question=0)
            rows = proofs.applied_to(made.rows, finished.records)
            published = [row for row in rows if not row.reasons and not row.low_score]
            tokens += sum(row.output_tokens for row in published)
            tally.imported += sum(row.imported_tokens for row in published)
        tally.tokens.append(tokens)
        tally.total += tokens

    def _prompts(self, staged: Staged, rows: NDArray[np.intp]) -> Iterator[list[Prompt]]:
        """These rows of a source, in this order."""
        with scratch.folder() as folder:
            scatter = Scatter(folder, PROMPTS)
            start = 0
            for part in staged.parts:
                if start > rows.max():
                    break
                table = read_table(self._run.storage, part)
                places = np.flatnonzero((start <= rows) & (rows < start + len(table)))
                scatter.add(table.take(rows[places] - start), places // _AT_ONCE, places)
                start += len(table)
            for bucket in range(math.ceil(len(rows) / _AT_ONCE)):
                yield list(prompts_in(scatter.take(bucket)))


def _through_last(marks: NDArray[np.bool_]) -> int:
    """How many there are up to the last that is marked."""
    return int(np.flatnonzero(marks).max(initial=-1)) + 1


def _why_no_more(source: Source, is_limited: bool) -> str:
    if not is_limited:
        return "it has run out of prompts"
    return "its top-ups allow no more prompts yet" if source.top_up else "its limit allows no more prompts"


def report(targets: dict[str, Target], counts: dict[str, InputCounts]) -> None:
    for label, target in targets.items():
        taken = counted(counts[label].selected, "prompt")
        news = f"{label}: {target.published:,} of {target.tokens:,} tokens"
        if target.shortfall:
            log.warning("%s, from %s. The target is not met: %s.", news, taken, target.shortfall)
        elif not target.open:
            log.info("%s, from %s. The target is met.", news, taken)
        elif target.needed is None:
            log.info("%s so far. It takes %s for now, and more as their replies show how long they are.", news, taken)
        else:
            lacks = target.available is not None and target.available < target.needed
            only = f", of which it has only {target.available:,}" if lacks else ""
            log.info("%s so far. It takes %s for now, and needs about %s%s.", news, taken, f"{target.needed:,}", only)
