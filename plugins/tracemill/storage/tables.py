"""Parquet files in storage."""

import hashlib
import zlib
from collections.abc import Collection, Sequence
from contextlib import nullcontext, suppress
from itertools import pairwise
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tracemill.errors import FatalError
from tracemill.storage.base import Storage
from tracemill.storage.documents import require_known_format

_CHECKSUMS = b"tracemill.checksums"


class DamagedTable(FatalError):
    """A file does not hold what was written to it."""


def write_parquet(table: pa.Table, sink: Any, row_group_size: int | None = None) -> None:
    pq.write_table(table, sink, row_group_size, compression="zstd", use_dictionary=False, write_page_checksum=True)


def write_shard(table: pa.Table, sink: Any) -> None:
    """Write a published shard, in row groups small enough to fetch for one row."""
    write_parquet(table, sink, 500)


def to_parquet(table: pa.Table) -> bytes:
    """A file for `read_table`, with a checksum of each column's values.

    Parquet's own checksums leave out the footer and the page headers, where one bit can rename or empty a column.
    """
    metadata = {**(table.schema.metadata or {}), _CHECKSUMS: msgspec.json.encode(_checksums(table))}
    sink = pa.BufferOutputStream()
    write_parquet(table.replace_schema_metadata(metadata), sink)
    return bytes(sink.getvalue())


def store_table(storage: Storage, folder: str, table: pa.Table) -> str:
    """Write a file that is named by its SHA-256, and return its key."""
    data = to_parquet(table.combine_chunks())
    key = f"{folder}/{hashlib.sha256(data).hexdigest()}.parquet"
    storage.put(key, data)
    return key


def read_table(
    storage: Storage, key: str, columns: Sequence[str] | None = None, *, may_lack_some: bool = False
) -> pa.Table:
    """A whole file, or some columns of it without fetching the others: exactly as written, or it raises.

    With `may_lack_some`, a column that was never written to the file is left out.
    """
    where = f"{storage.uri}/{key}"
    with (
        nullcontext(storage.get(key)) if columns is None else storage.open(key) as source,
        suppress(pa.ArrowException, OSError, LookupError, TypeError, ValueError),
    ):
        table = from_parquet(source, where, columns)
        written = msgspec.json.decode((table.schema.metadata or {})[_CHECKSUMS], type=dict[str, int])
        expected = {name: written[name] for name in columns or written if name in written or not may_lack_some}
        if _checksums(table) == expected:
            return table
    raise DamagedTable(f"{where} is damaged. Delete it and start a new run, which keeps what has been generated.")


def from_parquet(source: Any, where: str, columns: Sequence[str] | None = None) -> pa.Table:
    """Read bytes or a stream whose SHA-256 the caller has checked."""
    source = pa.BufferReader(source) if isinstance(source, bytes) else source
    file = pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=False)
    require_known_format(int((file.schema_arrow.metadata or {}).get(b"tracemill.format_version", 0)), where)
    # One thread: Arrow's pool would call back into a Python stream, which can hang the exit.
    return file.read(columns, use_threads=False)


def _checksums(table: pa.Table) -> dict[str, int]:
    return {name: _checksum(table[name], zlib.crc32(name.encode())) for name in table.column_names}


def _checksum(column: pa.ChunkedArray, crc: int) -> int:
    """A CRC of the type and values, however Arrow holds them. Stored files carry it, so it must never change."""
    if pa.types.is_list(column.type):
        return _checksum(pc.list_flatten(column), _lengths_checksum(pc.list_value_length(column), crc))
    crc = zlib.crc32(str(column.type).encode(), crc)
    if not pa.types.is_string(column.type):
        return zlib.crc32(column.to_numpy(), crc)
    crc = _lengths_checksum(pc.binary_length(column), crc)
    present = column.drop_null() if column.null_count else column
    for texts in filter(len, present.chunks):
        _, offsets, data = texts.buffers()
        start, end = np.frombuffer(offsets, np.int32)[[texts.offset, texts.offset + len(texts)]]
        crc = zlib.crc32(memoryview(data)[start:end], crc)
    return crc


def _lengths_checksum(lengths: pa.ChunkedArray, crc: int) -> int:
    return _checksum(lengths.fill_null(-1) if lengths.null_count else lengths, crc)


def to_table(structs: Sequence[msgspec.Struct], schema: pa.Schema) -> pa.Table:
    return pa.table([list(map(attrgetter(name), structs)) for name in schema.names], schema=schema)


def without(table: pa.Table, column: str, unwanted: Collection[str]) -> pa.Table:
    return table.filter(pc.invert(pc.is_in(table[column], pa.array(unwanted, pa.string()))))


def values(column: pa.ChunkedArray) -> list[Any]:
    """Like `to_pylist`, but several times faster, and with tuples for lists. No list may be null."""
    if column.null_count:  # which NumPy would turn into NaN among numbers
        return list(column.to_pylist())
    if not pa.types.is_list(column.type):
        return list(column.to_numpy().tolist())
    lists = column.combine_chunks()
    items = tuple(lists.values.to_numpy(zero_copy_only=False).tolist())
    ends = lists.offsets.to_numpy().tolist()
    return [items[start:end] for start, end in pairwise(ends)] if items else [()] * len(lists)


def hashes(digests: pa.ChunkedArray) -> NDArray[np.uint64]:
    """The first 64 bits of each digest."""
    return np.frombuffer(bytes.fromhex("".join(values(digests))), ">u8")[::2].astype(np.uint64)


def among(wanted: NDArray[np.uint64], known: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Like `np.isin`, but several times faster for a million hashes."""
    if not len(known):
        return np.zeros(len(wanted), bool)
    known = np.sort(known)
    return np.asarray(known.take(np.searchsorted(known, wanted), mode="clip") == wanted)


def id_lists(arrays: Sequence[NDArray[Any]], dtype: Any) -> pa.ListArray:
    """An Arrow list column from NumPy arrays, without a Python object for each id."""
    offsets = np.cumsum([0, *map(len, arrays)], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, np.concatenate([np.empty(0, dtype), *arrays], dtype=dtype))


def ids_in(column: pa.ChunkedArray) -> list[NDArray[np.int32]]:
    lists = column.combine_chunks()
    ids = lists.values.to_numpy()
    return [ids[start:end] for start, end in pairwise(lists.offsets.to_pylist())]
