"""Which shards of the latest version can stay as they are, and which rows need new ones."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tracemill.dataset.records import seeded_order
from tracemill.dataset.versions.manifest import LOW_SCORE, QUARANTINED, TRAIN, VALIDATION, File
from tracemill.dataset.versions.reader import Version
from tracemill.model.spec import mode_name
from tracemill.storage.scatter import groups
from tracemill.storage.tables import hashes, values

_REVISION = 2  # raise it when the same records would give other rows or columns, so that no shard is kept
_BYTES_PER_TOKEN = 13  # in memory: an id, its mask, and its text in two columns
_OVERHEAD_TOKENS = 20  # a row's other columns take as much as these would
_SMALL = 0.25  # of the limit on a shard's size
_MOST_SMALL = 8  # once there are so many small shards, they are merged
# The verdicts' columns that decide what a shard shows. Stored digests depend on their order.
_SHOWN = (
    "id",
    "source",
    "source_id",
    "record",
    "spans",
    "reasoning_tokens",
    "reasons",
    "metadata",
    "reference",
    "score",
)


class Cut(NamedTuple):
    """The rows of the verdicts that go into one new shard, in their order."""

    stem: str
    rows: NDArray[np.intp]


@dataclass(frozen=True)
class Layout:
    kept: list[File]
    fresh: list[Cut]
    sizes: NDArray[np.int64]  # of each row
    marks: NDArray[np.uint64]  # for each row, a hash of all that shows of it in a shard


def content_of(marks: NDArray[np.uint64]) -> str:
    """A digest of all that shows in a shard whose rows have these marks."""
    return hashlib.sha256(marks.tobytes()).hexdigest()[:32]


def lay_out(
    verdicts: pa.Table, *, limit: int, seed: int, forms: dict[str, str], base: Version | None, trusts_base: bool
) -> Layout:
    """`limit`: a shard's most bytes. `forms`: for each mode, a digest of what decides how its ids become text.

    With `trusts_base`, the base version's shards are not read for their checksums.
    """
    layout = Layout(kept=[], fresh=[], sizes=_sizes(verdicts), marks=_marks(verdicts, forms, limit))
    ids = hashes(verdicts["id"])  # ascending, as the verdicts are
    shuffled = np.argsort(seeded_order(ids, seed))
    for stem, unplaced in _members(verdicts).items():
        reusable = _reusable(base, stem, unplaced, ids, layout.marks) if base else {}
        if base and not trusts_base:
            reusable = {file: rows for file, rows in reusable.items() if base.is_intact(file)}
        small = [file for file, rows in reusable.items() if layout.sizes[rows].sum() < _SMALL * limit]
        merged = small if len(small) >= _MOST_SMALL else []
        for file, rows in reusable.items():
            if file not in merged:
                layout.kept.append(file)
                unplaced[rows] = False
        rows = shuffled[unplaced[shuffled]]
        if len(rows):
            layout.fresh.extend(Cut(stem, rows[among]) for _, among in groups(np.cumsum(layout.sizes[rows]) // limit))
        elif stem == QUARANTINED and not reusable:
            layout.fresh.append(Cut(stem, rows))  # an empty file, so that a reader's glob finds one
    return layout


def _members(verdicts: pa.Table) -> dict[str, NDArray[np.bool_]]:
    """For each stem, which rows belong in its shards."""
    faulty = pc.list_value_length(verdicts["reasons"]).to_numpy() > 0
    low = verdicts["low_score"].to_numpy().copy()
    held_out = verdicts["held_out"].to_numpy()
    sound = ~faulty & ~low
    return {TRAIN: sound & ~held_out, VALIDATION: sound & held_out, QUARANTINED: faulty, LOW_SCORE: low}


def _reusable(
    base: Version, stem: str, members: NDArray[np.bool_], ids: NDArray[np.uint64], marks: NDArray[np.uint64]
) -> dict[File, NDArray[np.intp]]:
    """The base version's shards of this stem that show their rows as they are now, with those rows."""
    found = {}
    for file in base.files(f"{stem}-"):
        if not file.content:
            continue
        own = base.hashes(file, "id")
        rows = np.searchsorted(ids, own).clip(max=len(ids) - 1)
        has_same_rows = len(rows) > 0 and (ids[rows] == own).all() and members[rows].all()
        if has_same_rows and content_of(marks[rows]) == file.content:
            found[file] = rows
    return found


def _sizes(verdicts: pa.Table) -> NDArray[np.int64]:
    """Roughly how many bytes each row takes in memory."""
    tokens = verdicts["prompt_tokens"].to_numpy().astype(np.int64) + verdicts["output_tokens"].to_numpy()
    sizes: NDArray[np.int64] = (tokens + _OVERHEAD_TOKENS) * _BYTES_PER_TOKEN
    for name in ("metadata", "reference"):
        sizes += pc.binary_length(verdicts[name]).fill_null(0).to_numpy()
    return sizes


def _marks(verdicts: pa.Table, forms: dict[str, str], limit: int) -> NDArray[np.uint64]:
    marks = bytearray()
    for start in range(0, len(verdicts), 50_000):
        part = verdicts.slice(start, 50_000)
        rows = zip(*(values(part[name]) for name in _SHOWN), strict=True)
        modes = map(mode_name, values(part["source"]), values(part["arguments"]))
        for row, mode in zip(rows, modes, strict=True):
            marks += hashlib.sha256(msgspec.json.encode((_REVISION, limit, forms[mode], row))).digest()[:8]
    return np.frombuffer(marks, np.uint64)
