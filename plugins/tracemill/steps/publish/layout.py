"""Which shards of the latest version can stay as they are, and which rows need new ones."""

import hashlib
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tracemill.dataset.versions.manifest import LOW_SCORE, QUARANTINED, TRAIN, VALIDATION, File
from tracemill.dataset.versions.reader import Version
from tracemill.model.spec import mode_name
from tracemill.storage.tables import hashes, values

_REVISION = 1  # raise it when the same records would give other rows, so that no shard is kept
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


@dataclass(frozen=True)
class Layout:
    kept: list[File]
    fresh: dict[str, NDArray[np.intp]]  # rows of the verdicts, by the stem of their shards
    sizes: NDArray[np.int64]  # of each row
    _ids: NDArray[np.uint64]  # ascending, as the verdicts are
    _marks: NDArray[np.uint64]

    def content(self, ids: NDArray[np.uint64]) -> str:
        """A digest of all that shows in a shard with these rows."""
        return hashlib.sha256(self._marks[np.searchsorted(self._ids, ids)].tobytes()).hexdigest()[:32]

    def first_number(self, stem: str) -> int:
        return max((file.number + 1 for file in self.kept if file.stem == stem), default=0)

    def rows_in(self, base: Version, shard: File) -> NDArray[np.intp] | None:
        """The verdicts' rows that a shard of the base version holds, if it is intact and shows them as they are now."""
        if not shard.content:
            return None
        ids = base.hashes(shard, "id")
        rows = np.searchsorted(self._ids, ids).clip(max=len(self._ids) - 1)
        has_same_rows = len(rows) > 0 and (self._ids[rows] == ids).all()
        return rows if has_same_rows and self.content(ids) == shard.content and base.is_intact(shard) else None


def lay_out(verdicts: pa.Table, limit: int, forms: dict[str, str], base: Version | None) -> Layout:
    """`limit`: a shard's most bytes. `forms`: for each mode, a digest of what decides how its ids become text."""
    layout = Layout(
        kept=[], fresh={}, sizes=_sizes(verdicts), _ids=hashes(verdicts["id"]), _marks=_marks(verdicts, forms, limit)
    )
    for stem, unplaced in _members(verdicts).items():
        reusable = _reusable(layout, base, stem, unplaced) if base else {}
        small = [file for file, rows in reusable.items() if layout.sizes[rows].sum() < _SMALL * limit]
        merged = small if len(small) >= _MOST_SMALL else []
        for file, rows in reusable.items():
            if file not in merged:
                layout.kept.append(file)
                unplaced[rows] = False
        layout.fresh[stem] = np.flatnonzero(unplaced)
    return layout


def _members(verdicts: pa.Table) -> dict[str, NDArray[np.bool_]]:
    """For each stem, which rows belong in its shards."""
    faulty = pc.list_value_length(verdicts["reasons"]).to_numpy() > 0
    low = verdicts["low_score"].to_numpy().copy()
    held_out = verdicts["held_out"].to_numpy()
    sound = ~faulty & ~low
    return {TRAIN: sound & ~held_out, VALIDATION: sound & held_out, QUARANTINED: faulty, LOW_SCORE: low}


def _reusable(layout: Layout, base: Version, stem: str, members: NDArray[np.bool_]) -> dict[File, NDArray[np.intp]]:
    """The base version's shards of this stem that could stay, with their rows."""
    found = {}
    for file in base.files(f"{stem}-"):
        rows = layout.rows_in(base, file)
        if rows is not None and members[rows].all():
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
    """For each row, a hash of all that shows of it in a shard."""
    marks = bytearray()
    for start in range(0, len(verdicts), 50_000):
        part = verdicts.slice(start, 50_000)
        rows = zip(*(values(part[name]) for name in _SHOWN), strict=True)
        modes = map(mode_name, values(part["source"]), values(part["arguments"]))
        for row, mode in zip(rows, modes, strict=True):
            marks += hashlib.sha256(msgspec.json.encode((_REVISION, limit, forms[mode], row))).digest()[:8]
    return np.frombuffer(marks, np.uint64)
