"""Finds the rows that match a filter: all in turn for the terminal, or a page of them for the browser.

A page takes bounded time however many rows there are. Which rows of a file match is remembered, as one bit for each,
and so is the order of the last few sorted lists. So a search that outlasts one request goes on in the next, and turning
a page reads only the files on it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from string import digits
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tracemill.web.rows.files import COLUMNS, RowFile
from tracemill.web.rows.filters import Filter, Order

_SECONDS = 4.0  # that one request may search for
_THREADS = 4
_LISTED = [name for name in COLUMNS.names if name not in ("prompt", "reply")]

# A row's place is the number of its file, and its own number in that file.
_Places = NDArray[np.int32]


@dataclass(frozen=True)
class FoundRow:
    file: RowFile
    number: int  # within the file
    columns: dict[str, Any]  # those of _LISTED


@dataclass(frozen=True)
class Results:
    """The rows that have matched so far, in order."""

    files: Sequence[RowFile]
    places: _Places
    order: Order
    searched: float  # the share of the search that is done

    @property
    def complete(self) -> bool:
        return self.searched == 1

    @property
    def count(self) -> int:
        return len(self.places)

    def rows(self, start: int, stop: int) -> list[FoundRow]:
        places = self.places[start:stop].tolist()
        numbers = defaultdict(list)  # by file
        for file, number in sorted(places):
            numbers[file].append(number)
        with ThreadPoolExecutor(_THREADS) as pool:
            reads = {file: pool.submit(rows_at, self.files[file], own) for file, own in numbers.items()}
        read = {(file, row.number): row for file, rows in reads.items() for row in rows.result()}
        return [read[file, number] for file, number in places if (file, number) in read]  # a journal's file may go

    def position(self, row: FoundRow) -> int | None:
        names = [file.name for file in self.files]
        if row.file.name not in names:
            return None
        (found,) = np.nonzero((self.places == (names.index(row.file.name), row.number)).all(axis=1))
        return int(found[0]) if len(found) else None


def find_rows(files: Sequence[RowFile], wanted: Filter) -> Iterator[FoundRow]:
    """In their stored order. Reads no further than the caller takes rows."""
    for each, file in product(wanted.passes, files):
        if not file.may_match(each):
            continue
        start = 0
        for table in file.tables(sorted({*_LISTED, *each.columns})):
            for index in np.flatnonzero(each.matches(table)).tolist():
                yield FoundRow(file, start + index, _listed(table, index))
            start += len(table)


def search(files: Sequence[RowFile], wanted: Filter, name: str = "") -> Results:
    """`name` tells these files from others, so that their sorted list is remembered apart."""
    files = [file for file in files if file.may_match(wanted)]
    order = wanted.order or "stored"
    memory = _Sorted() if order == "stored" else _remembered_order(name, wanted)
    identities = [file.identity for file in files]
    sorted_identities, places = memory.last
    if sorted_identities == identities:
        return Results(files, places, order, searched=1)

    known = memory.keys
    jobs = list(product(enumerate(wanted.passes), enumerate(files)))

    def keys_of(job: tuple[tuple[int, Filter], tuple[int, RowFile]]) -> pa.Table:
        (rank, each), (index, file) = job
        key = (rank, identities[index])
        if key not in known:
            known[key] = _sort_keys(file, _matching_numbers(each, file), order)
        count = len(known[key])
        table = known[key].append_column("rank", [np.full(count, rank, np.int8)])
        return table.append_column("file", [np.full(count, index, np.int32)])

    tables = []
    with ThreadPoolExecutor(_THREADS) as pool, suppress(TimeoutError):
        for table in pool.map(keys_of, jobs, timeout=_SECONDS):
            tables.append(table)
    places = _in_order([table for table in tables if len(table)], order)
    if len(tables) < len(jobs):
        return Results(files, places, order, searched=len(tables) / len(jobs))
    memory.last = (identities, places)
    memory.keys = {}
    return Results(files, places, order, searched=1)


def find_row(files: Sequence[RowFile], row_id: str, likely_in: str) -> Results:
    """`likely_in` names the file that held the row when its link was made. A chunk's files are merged as it ends."""
    likely_path = set(likely_in.split("/"))
    nearest_first = sorted(files, key=lambda file: len(likely_path.intersection(file.name.split("/"))), reverse=True)
    results = search(nearest_first[:1], Filter(row=row_id))
    return results if results.count else search(nearest_first, Filter(row=row_id))


def rows_at(file: RowFile, numbers: Sequence[int]) -> list[FoundRow]:
    """`numbers` ascend."""
    rows = []
    start = 0
    for table in file.tables(_LISTED):
        end = start + len(table)
        rows += [FoundRow(file, number, _listed(table, number - start)) for number in numbers if start <= number < end]
        if end > numbers[-1]:
            break
        start = end
    return rows


def _listed(table: pa.Table, index: int) -> dict[str, Any]:
    return {name: table[name][index].as_py() for name in _LISTED}


@dataclass
class _Matches:
    bits: NDArray[np.uint8] | None = None  # None until the file is searched


@lru_cache(maxsize=1 << 14)
def _remembered(file_identity: str, wanted: Filter) -> _Matches:
    """The file itself is no argument, since the cache would keep the file and its version alive."""
    return _Matches()


def _matching_numbers(wanted: Filter, file: RowFile) -> NDArray[np.int32]:
    matches = _remembered(file.identity, wanted)
    if matches.bits is None:
        flags = [wanted.matches(table) for table in file.tables(wanted.columns)]
        matches.bits = np.packbits(np.concatenate([np.empty(0, bool), *flags]))
    return np.flatnonzero(np.unpackbits(matches.bits)).astype(np.int32)


@dataclass
class _Sorted:
    keys: dict[tuple[int, str], pa.Table] = field(default_factory=dict)  # by the pass and the file's identity
    last: tuple[list[str] | None, _Places] = (None, np.empty((0, 2), np.int32))  # with its files' identities


@lru_cache(maxsize=8)
def _remembered_order(name: str, wanted: Filter) -> _Sorted:
    return _Sorted()


def _sort_keys(file: RowFile, numbers: NDArray[np.int32], order: Order) -> pa.Table:
    """These rows' numbers, after the columns by which they are sorted."""
    if order == "stored" or not len(numbers):
        return pa.table({"number": numbers})
    value = "score" if order.endswith("score") else "output_tokens"
    columns = ["source", "source_id", "sample", "turn", "conversation_id"] if order == "source" else [value]
    rows = pa.concat_tables(table.select(columns) for table in file.tables(columns))
    numbers = numbers[numbers < len(rows)]  # a journal's file may have gone since
    rows = rows.take(numbers)
    if order != "source":
        return pa.table({"value": rows[value], "number": numbers})
    keys = {
        "never_a_prompt": pc.is_null(rows["conversation_id"]),
        "source": rows["source"],
        "stem": pc.utf8_rtrim(rows["source_id"], digits),  # with the length, this puts q-9 before q-10
        "length": pc.binary_length(rows["source_id"]),
        "source_id": rows["source_id"],
        "conversation": pc.utf8_slice_codeunits(rows["conversation_id"], 0, 4),  # a source's ids may repeat
        "sample": rows["sample"],
        "turn": rows["turn"],
    }
    return pa.table(keys | {"number": numbers})


def _in_order(tables: list[pa.Table], order: Order) -> _Places:
    """Rows that lack a value go last, and equal ones stay as they are stored."""
    if not tables:
        return np.empty((0, 2), np.int32)
    rows = pa.concat_tables(tables)
    places = np.column_stack([rows["file"].to_numpy(), rows["number"].to_numpy()])
    if order == "stored":
        return places
    direction = "descending" if order.startswith("most") else "ascending"
    keys = [(name, direction) for name in rows.column_names if name not in ("rank", "file", "number")]
    return np.asarray(places[pc.sort_indices(rows.combine_chunks(), [("rank", "ascending"), *keys]).to_numpy()])
