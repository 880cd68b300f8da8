"""The published rows in which two versions differ. A changed row is listed as the new version has it."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tracemill.dataset.versions.difference import ALONE, Difference, in_words, rows_between
from tracemill.dataset.versions.reader import Version
from tracemill.web.rows.files import RowContent, RowFile
from tracemill.web.rows.filters import Filter
from tracemill.web.rows.published import Shard, VersionRows
from tracemill.web.rows.search import FoundRow, rows_at

_IN_WORDS = pa.array([None, *map(in_words, range(1, ALONE)), None], pa.string())  # by a row's change


class Comparison:
    def __init__(self, old: Version, new: Version) -> None:
        self.old = VersionRows(old)
        self.new = VersionRows(new)
        memory = _remembered(old.uri, new.uri)
        if not memory:
            memory.append(rows_between(old, new))
        self.difference = memory[0]

    @property
    def files(self) -> list[RowFile]:
        files: list[RowFile] = []
        for is_new, rows, side in ((True, self.new, self.difference.new), (False, self.old, self.difference.old)):
            for file, start in zip(side.shards, side.starts, strict=False):
                changes = side.changes[start:][: file.rows]
                numbers = np.flatnonzero(changes if is_new else changes == ALONE)
                if len(numbers):
                    files.append(_Differing(self, Shard(rows, file), is_new, start, numbers, changes[numbers]))
        return files

    def old_side(self, changed: FoundRow) -> FoundRow:
        """A changed row, as the old version has it."""
        assert isinstance(changed.file, _Differing)
        old = self.difference.old
        number = int(self.difference.partners[changed.file.start + changed.file.numbers[changed.number]])
        index = bisect_right(old.starts, number) - 1
        (row,) = rows_at(Shard(self.old, old.shards[index]), [number - old.starts[index]])
        return row


@lru_cache(maxsize=8)
def _remembered(old_uri: str, new_uri: str) -> list[Difference]:
    """Holds the difference, once that is worked out."""
    return []


@dataclass(frozen=True, eq=False)
class _Differing:
    """Those rows of a shard that are to be listed."""

    comparison: Comparison
    shard: Shard
    is_new: bool
    start: int  # of the shard, among the rows of its side
    numbers: NDArray[np.intp]  # in the shard
    changes: NDArray[np.uint8]

    @property
    def name(self) -> str:
        return f"{'new' if self.is_new else 'old'}/{self.shard.name}"

    @property
    def identity(self) -> str:
        return f"{self.shard.identity} {self.name} {self.comparison.old.version.uri} {self.comparison.new.version.uri}"

    def may_match(self, wanted: Filter) -> bool:
        is_on_its_side = wanted.change is None or (wanted.change != "removed") == self.is_new
        return is_on_its_side and self.shard.may_match(wanted)

    def tables(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        start = 0
        for table in self.shard.tables([name for name in columns if name not in ("change", "changed_in")]):
            within = slice(*np.searchsorted(self.numbers, [start, start + len(table)]))
            rows = table.take(self.numbers[within] - start)
            changes = self.changes[within]
            names = np.where(changes == ALONE, "added" if self.is_new else "removed", "changed")
            rows = rows.append_column("change", pa.array(names, pa.string()))
            yield rows.append_column("changed_in", _IN_WORDS.take(changes))
            start += len(table)

    def contents(self, numbers: Sequence[int], *, with_ids: bool) -> Iterator[RowContent]:
        return self.shard.contents(self.numbers[list(numbers)].tolist(), with_ids=with_ids)
