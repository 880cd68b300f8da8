"""Rows of large Parquet files in a seeded order, of which any beginning is a fair sample that is cheap to read.

The row groups are dealt into pools, each of which is spread evenly over the whole source. A pool's rows come in random
order, and the next pool is opened only when this one is used up. Only so many rows fit in memory, so a pool may be read
in several passes. Its remote row groups are kept on disk meanwhile.
"""

import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from tempfile import TemporaryFile
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow.parquet as pq

from tracemill import home
from tracemill.dataset.records import seeded_order
from tracemill.digest import digest
from tracemill.errors import TracemillError
from tracemill.sources.formats.columnar import batch_rows, group_batches, open_parquet, row_bytes
from tracemill.sources.formats.reader import blamed_on
from tracemill.sources.places.locate import SourceFile
from tracemill.sources.rows import Row, SourceRow
from tracemill.storage.ranges import Ranges

log = logging.getLogger(__name__)

_POOL_ROWS = 250_000
_LEAST_GROUPS = 32
_MOST_GROUPS = 256
_HELD_BYTES = 128 << 20
_REQUEST_BYTES = 16 << 20  # the Hub limits requests, whatever their size


@dataclass(frozen=True)
class _Group:
    file: SourceFile
    footer: pq.FileMetaData
    index: int
    rows: int
    in_file: int  # how many rows come before the group in its file
    in_source: int  # and in the whole source

    @property
    def span(self) -> range:
        """Where the group's bytes are in its file."""
        chunks = list(map(self.footer.row_group(self.index).column, range(self.footer.num_columns)))
        starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
        ends = [start + chunk.total_compressed_size for start, chunk in zip(starts, chunks, strict=True)]
        return range(min(starts, default=0), max(ends, default=0))


class _Footer(NamedTuple):
    content: pq.FileMetaData
    remote: Ranges | None  # the file, if it is read in ranges


class _Copies:
    """The stretches of remote files that a pool has fetched, one after the other in a file on disk."""

    def __init__(self, remotes: dict[SourceFile, Ranges], disk: BinaryIO) -> None:
        self._remotes = remotes
        self._disk = disk
        self._places: dict[SourceFile, dict[range, int]] = {file: {} for file in remotes}  # on disk, by stretch
        self._reported = time.monotonic()

    def ranges(self, file: SourceFile, groups: list[_Group]) -> Ranges | None:
        """The file, with these groups of it on disk. None if it is not read in ranges."""
        if (remote := self._remotes.get(file)) is None:
            return None
        places = self._places[file]
        for span in (group.span for group in groups):
            if span not in places:
                places[span] = self._copy(remote, span)

        def fetch(start: int, end: int) -> bytes:
            for span, place in places.items():
                if span.start <= start and end <= span.stop:
                    self._disk.seek(place + start - span.start)
                    return self._disk.read(end - start)
            return remote.fetch(start, end)

        return Ranges(remote.size, fetch)

    def _copy(self, remote: Ranges, span: range) -> int:
        place = self._disk.seek(0, os.SEEK_END)
        end = min(span.stop, remote.size)
        for start in range(span.start, end, _REQUEST_BYTES):
            data = remote.fetch(start, min(end, start + _REQUEST_BYTES))
            try:
                self._disk.write(data)
                self._disk.flush()
            except OSError as error:
                raise TracemillError(
                    f"Cannot keep a source's rows in {home.folder('downloads')}: {error.strerror}. Make room there, "
                    "or set TRACEMILL_HOME to a folder on a larger disk."
                ) from None
            if time.monotonic() - self._reported > 10:
                self._reported = time.monotonic()
                log.info("Downloading the row groups of a sample: %.0f MB", self._disk.tell() / 1e6)
        return place


class Sampler:
    def __init__(self, files: list[SourceFile]) -> None:
        with ThreadPoolExecutor(8) as pool:
            footers = list(pool.map(_footer, files))
        self.file = ""  # of the last row that was given out
        self._groups: list[_Group] = []
        self.total = self._bytes = 0
        self._remotes: dict[SourceFile, Ranges] = {}
        for file, (footer, remote) in zip(files, footers, strict=True):
            if remote:
                self._remotes[file] = remote
            first = self.total
            for index in range(footer.num_row_groups):
                group = footer.row_group(index)
                self._groups.append(
                    _Group(file, footer, index, rows=group.num_rows, in_file=self.total - first, in_source=self.total)
                )
                self.total += group.num_rows
                self._bytes += group.total_byte_size

    def rows(self, seed: int, expected: int) -> Iterator[SourceRow]:
        """The rows in the seed's order. `expected` says how many to read at first, and doesn't change the order."""
        count = len(self._groups)
        groups_per_pool = min(_MOST_GROUPS, max(_LEAST_GROUPS, _POOL_ROWS * count // self.total))
        pools = max(1, count // groups_per_pool)
        first_pool = int(digest(seed), 16)
        most = max(1, _HELD_BYTES // 2 * self.total // max(1, self._bytes))  # rows in memory at once
        for turn in range(pools):
            pool = self._groups[(first_pool + turn) % pools :: pools]
            numbers = np.concatenate([np.arange(g.in_source, g.in_source + g.rows, dtype=np.uint64) for g in pool])
            order = numbers[np.argsort(seeded_order(numbers, seed))].astype(np.int64)
            with TemporaryFile(dir=home.folder("downloads")) as disk:
                copies = _Copies(self._remotes, disk)
                while len(order):
                    wanted = order[: min(expected, most)]
                    found = _read(pool, np.sort(wanted), copies)
                    if found is None:  # values unpack to more than the footers tell
                        most = max(1, len(wanted) // 4)
                        continue
                    order = order[len(wanted) :]
                    for number in wanted.tolist():
                        self.file, row = found.pop(number)
                        yield SourceRow(self.file, number + 1, row)
                    expected *= 2


def _footer(file: SourceFile) -> _Footer:
    remote = file.ranged()
    with blamed_on(file.name), file.open(remote) as stream:
        return _Footer(open_parquet(stream).metadata, remote)


def _read(pool: list[_Group], wanted: np.ndarray, copies: _Copies) -> dict[int, tuple[str, Row]] | None:
    """The wanted rows and their files, by their numbers in the source. None if they would take too much memory."""
    found = {}
    held_bytes = 0
    needed = [group for group in pool if len(_within(wanted, group.in_source, group.rows))]
    for file, of_file in groupby(needed, lambda group: group.file):
        groups = list(of_file)
        with blamed_on(file.name), file.open(copies.ranges(file, groups)) as stream:
            for group in groups:
                start = group.in_source
                rows_of_earlier_files = group.in_source - group.in_file
                for batch in group_batches(stream, group.footer, group.index):
                    numbers = _within(wanted, start, len(batch))
                    taken = batch.take(numbers - start)
                    start += len(batch)
                    if not len(numbers):
                        continue
                    held_bytes += int(row_bytes(taken).sum())
                    if held_bytes > _HELD_BYTES and len(wanted) > 1:
                        return None
                    positions = (numbers - rows_of_earlier_files + 1).tolist()
                    for number, row in zip(numbers.tolist(), batch_rows(taken, positions), strict=True):
                        found[number] = file.name, row
    return found


def _within(sorted_numbers: np.ndarray, start: int, count: int) -> np.ndarray:
    low, high = np.searchsorted(sorted_numbers, [start, start + count])
    return sorted_numbers[low:high]
