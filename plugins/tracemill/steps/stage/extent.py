"""How much of a source a run needs, so that a limit spares reading the rest."""

import math
from dataclasses import dataclass

import pyarrow.compute as pc

from tracemill.dataset import journal
from tracemill.dataset.state import Notes
from tracemill.recipe import Recipe, Source
from tracemill.storage import Storage
from tracemill.storage.tables import hashes

LEAST_ROWS = 20_000  # a source this small is always read whole, so that its counts are complete
LEAST_SAMPLED_ROWS = 100_000
_OVERLAP_WITH_UNLIMITED = 100_000
_LEAST_STEP = 4096  # prompts
_SHORT_REPLY = 256  # tokens


@dataclass(frozen=True)
class Extent:
    prompts: int  # distinct ones
    sampled: bool  # they are a sample of the whole, rather than its first


def limits_to_read(recipe: Recipe, limits: dict[str, int | None], notes: Notes) -> dict[str, int | None]:
    """A source with `tokens` is read as far as short replies would take it, and further once that proves too little."""
    limits = dict(limits)
    for source in recipe.sources:
        if source.tokens:
            likely = max(math.ceil(source.tokens / _SHORT_REPLY), notes.to_read.get(source.label, 0))
            limits[source.label] = min(likely, limits[source.label] or likely)
    return limits


def extent_of(source: Source, limits: dict[str, int | None], notes: Notes) -> Extent | None:
    """How much of a source to read. None means all of it."""
    if (limit := limits[source.label]) is None:
        return None
    # Shuffling a source that was read whole gives another sample than `Sampler` does. A data set keeps its sample.
    if source.shuffle and source.label in notes.selected and source.label not in notes.sampled:
        return None
    # At worst, each prompt of an earlier source is a duplicate of one of these.
    earlier = list(limits)[: list(limits).index(source.label)]
    needed = limit + sum(min(limits[label] or _OVERLAP_WITH_UNLIMITED, _OVERLAP_WITH_UNLIMITED) for label in earlier)
    step = max(_LEAST_STEP, (1 << needed.bit_length()) // 8)  # so that a nightly top-up seldom stages again
    return Extent(prompts=math.ceil(needed / step) * step, sampled=source.shuffle)


def paid_for(storage: Storage, label: str) -> set[int]:
    """The source's prompts that have a reply. They keep their place, so reading goes on until they are found."""
    paid: set[int] = set()
    for file in journal.compact(storage):
        table = journal.read_generations(storage, file)
        paid.update(hashes(table.filter(pc.equal(table["source"], label))["conversation"]).tolist())
    return paid
