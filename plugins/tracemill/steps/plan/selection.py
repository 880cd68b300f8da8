"""Which staged prompts a run uses: de-duplication across sources, and each source's limit or target."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tracemill.dataset.keys import mode_tag
from tracemill.dataset.records import DUPLICATES, seeded_order
from tracemill.dataset.runs.results import InputCounts, Staged
from tracemill.dataset.runs.settings import Settings
from tracemill.recipe import Recipe, Source
from tracemill.steps.plan.targets import Targets
from tracemill.storage import Storage
from tracemill.storage.tables import among, read_table, to_parquet
from tracemill.wording import counted

log = logging.getLogger(__name__)

_NAMES = ("source", "source_id", "id", "file", "position")


@dataclass
class Selection:
    counts: dict[str, InputCounts]
    files: dict[str, list[str]]  # of the prompts, by source
    duplicates: list[str]  # Parquet files that list them
    ranks: NDArray[np.intp]  # each prompt's place in the order of its source, if that has a target; else -1

    @property
    def prompts(self) -> list[str]:
        return [file for files in self.files.values() for file in files]


def select(
    storage: Storage,
    recipe: Recipe,
    settings: Settings,
    sources: list[Staged],
    *,
    replies: pa.Table,
    folder: str,
    targets: Targets | None = None,
    quiet: bool = False,
) -> Selection:
    """Write the selected prompts below `folder`. `replies` has the source and conversation of all that is paid for.

    Without `targets`, a source with `tokens` gives all the prompts that it could come to take.
    """
    selection = Selection(counts={}, files={}, duplicates=[], ranks=np.empty(0, np.intp))
    selected = _Selected(storage)
    for source, staged in zip(recipe.sources, sources, strict=True):
        parts = [read_table(storage, part, ["exact", "loose"]) for part in staged.parts]
        exact = _column(parts, "exact")
        identity = _column(parts, "exact" if recipe.dedupe == "exact" else "loose")
        # The same prompt in another mode gives other replies, so it is no duplicate.
        identity ^= np.uint64(int(mode_tag(source)[:16] or "0", 16))

        own_replies = replies.filter(pc.equal(replies["source"], source.label))
        is_paid = among(exact, own_replies["conversation"].to_numpy())
        if targets and source.tokens:
            is_paid |= targets.interrupted(source.label, exact, is_paid)
        order = _by_preference(source, staged, exact, is_paid)
        limit = settings.limits[source.label]
        if targets and source.tokens:
            order = targets.in_order(source.label, order, exact, is_paid)
            candidates = _first_distinct(order, identity, selected.identities)[:limit]
            chosen = candidates[: targets.take(source, staged, candidates, is_paid[candidates])]
            targets.note_order(source.label, exact[order], is_used=is_paid[order] | np.isin(order, chosen))
        else:
            chosen = _first_distinct(order, identity, selected.identities)[:limit]
        if source.limit and len(chosen) < source.limit and not (source.tokens or quiet):
            _warn_of_unmet_limit(source, staged, len(chosen))
        selected.add(staged, chosen, identity[chosen])

        is_like_a_selected_one = among(identity, selected.identities)
        beyond = "tokens" if source.tokens and len(chosen) != limit else "limit"
        filtered = {**staged.filtered, beyond: int(np.count_nonzero(~is_like_a_selected_one))}
        is_duplicate = is_like_a_selected_one.copy()
        is_duplicate[chosen] = False
        duplicates = np.flatnonzero(is_duplicate)
        if len(duplicates):
            key = f"{folder}/duplicates/{source.label}.parquet"
            example = selected.list_duplicates(staged, duplicates, identity[duplicates], key)
            selection.duplicates.append(key)
            if not quiet:
                log.info("%s: %s, such as %s", source.label, counted(len(duplicates), "duplicate"), example)

        if settings.trial:  # a sample of the full run's prompts, so that none of it is wasted
            filtered["trial"] = max(0, len(chosen) - settings.trial)
            if source.tokens:  # only its first are sure to be taken, and an imported reply tells nothing of the pace
                imported = own_replies.filter(pc.less(own_replies["paid_tokens"], own_replies["output_tokens"]))
                chosen = chosen[np.argsort(among(exact[chosen], imported["conversation"].to_numpy()), kind="stable")]
            else:
                chosen = chosen[np.argsort(seeded_order(exact[chosen], "trial"))]
            chosen = chosen[: settings.trial]
        selection.counts[source.label] = InputCounts(
            read=staged.read,
            selected=len(chosen),
            duplicate=len(duplicates),
            filtered=sum(filtered.values()),
            rejected=staged.rejected,
            filtered_by={reason: count for reason, count in filtered.items() if count},
        )
        sizes = [len(part) for part in parts]
        files = _files_with(storage, staged, rows=np.sort(chosen), sizes=sizes, folder=folder)
        selection.files[source.label] = files
        ranks = np.argsort(chosen) if source.tokens else np.full(len(chosen), -1)
        selection.ranks = np.concatenate([selection.ranks, ranks])
        if targets and source.tokens:
            selection.counts[source.label].shortfall = targets.by_source[source.label].shortfall
            selection.counts[source.label].still_taking = targets.by_source[source.label].open
        elif targets:
            targets.pass_over(files)
    return selection


def _column(parts: list[pa.Table], name: str) -> NDArray[np.uint64]:
    return np.concatenate([np.empty(0, np.uint64), *(part[name].to_numpy() for part in parts)])


def _by_preference(
    source: Source, staged: Staged, exact: NDArray[np.uint64], is_paid: NDArray[np.bool_]
) -> NDArray[np.intp]:
    """The source's rows. What has been paid for goes first, so that new rows in a source never push it out."""
    is_unpaid = ~is_paid
    if source.shuffle and not staged.sampled:
        return np.lexsort([seeded_order(exact, source.seed), is_unpaid])
    return np.argsort(is_unpaid, kind="stable")


def _first_distinct(
    order: NDArray[np.intp], identity: NDArray[np.uint64], taken: NDArray[np.uint64]
) -> NDArray[np.intp]:
    """Of the rows in `order`, the first with each identity that is not taken."""
    free = order[~among(identity[order], taken)]
    _, firsts = np.unique(identity[free], return_index=True)
    return free[np.sort(firsts)]


def _warn_of_unmet_limit(source: Source, staged: Staged, count: int) -> None:
    if staged.reading.whole:
        why = "it has no more"
    else:
        why = "the others that were read are duplicates. Put it before the earlier sources, or raise its limit"
    given = counted(count, "prompt")
    log.warning("%s: the limit of %s is not met. It gives %s: %s.", source.label, f"{source.limit:,}", given, why)


def _files_with(
    storage: Storage, staged: Staged, *, rows: NDArray[np.intp], sizes: list[int], folder: str
) -> list[str]:
    """A staged part serves as it is if all its rows are wanted. Of any other part, the wanted rows are copied."""
    files = []
    start = 0
    for number, (part, size) in enumerate(zip(staged.parts, sizes, strict=True)):
        first, end = np.searchsorted(rows, [start, start + size])
        wanted = rows[first:end] - start
        start += size
        if len(wanted) == size:
            files.append(part)
        elif len(wanted):
            key = f"{folder}/selection/{staged.source}-{number:05d}.parquet"
            storage.put(key, to_parquet(read_table(storage, part).take(wanted)))
            files.append(key)
    return files


class _Selected:
    """The prompts that the sources so far have given."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.identities = np.empty(0, np.uint64)
        self._rows: list[tuple[Staged, NDArray[np.intp]]] = []

    def add(self, staged: Staged, rows: NDArray[np.intp], identities: NDArray[np.uint64]) -> None:
        self._rows.append((staged, rows))
        self.identities = np.concatenate([self.identities, identities])

    def list_duplicates(self, staged: Staged, rows: NDArray[np.intp], identities: NDArray[np.uint64], key: str) -> str:
        """Store at `key` the list of these duplicate rows of a source, and return its first entry in words.

        `identities` tells which row each repeats.
        """
        order = np.argsort(self.identities)
        repeated = order[np.searchsorted(self.identities, identities, sorter=order)]
        places, place_of_row = np.unique(repeated, return_inverse=True)
        ours = self._names(staged, rows)
        theirs = pa.concat_tables(self._names_at(places)).take(place_of_row)
        reasons = pc.binary_join_element_wise("it repeats row", theirs["source_id"], "of", theirs["source"], " ")
        columns = {
            "source": ours["source"],
            "file": ours["file"],
            "position": ours["position"],
            "reason": reasons,
            "source_id": ours["source_id"],
            "repeats_source": theirs["source"],
            "repeats_source_id": theirs["source_id"],
            "repeats_conversation_id": theirs["id"],
        }
        self._storage.put(key, to_parquet(pa.table(columns, DUPLICATES).combine_chunks()))
        return f"row {ours['source_id'][0]}: {reasons[0]}"

    def _names_at(self, places: NDArray[np.intp]) -> Iterator[pa.Table]:
        """`places`: among all the selected prompts, ascending."""
        start = 0
        for staged, rows in self._rows:
            here = places[(start <= places) & (places < start + len(rows))] - start
            if len(here):
                yield self._names(staged, rows[here])
            start += len(rows)

    def _names(self, staged: Staged, rows: NDArray[np.intp]) -> pa.Table:
        """The columns that name these rows of a source."""
        parts = [read_table(self._storage, part, _NAMES) for part in staged.parts]
        return pa.concat_tables(parts).take(rows)
