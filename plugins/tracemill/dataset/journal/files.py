"""The journal's two file formats, and compaction from one to the other."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from tracemill.dataset.migrations.columns import journal_columns
from tracemill.dataset.records import GENERATION_COLUMNS, JOURNAL, JSON_COLUMNS, Generation, Trace
from tracemill.errors import FatalError, TracemillError
from tracemill.model.messages import Message, ParsedCalls, Tools
from tracemill.storage import Missing, Storage
from tracemill.storage.documents import FORMAT_VERSION, require_known_format
from tracemill.storage.tables import (
    DamagedTable,
    from_parquet,
    id_lists,
    ids_in,
    read_table,
    store_table,
    values,
    without,
)

log = logging.getLogger(__name__)

ROOT = "work/journal"
_MAGIC = b"TMSEG"
_HEADER_BYTES = len(_MAGIC) + 32  # with the SHA-256


class Damaged(TracemillError):
    """A journal file failed its checksum and has been set aside."""


class Owner(NamedTuple):
    """The prompt that a record belongs to."""

    source: str
    conversation: str


def run_folder(run_id: str) -> str:
    return f"{ROOT}/{run_id}"


def folder(run_id: str, chunk: int) -> str:
    return f"{run_folder(run_id)}/{chunk:05d}"


def of_other_runs(storage: Storage, run_id: str) -> list[str]:
    """The journal files of all other runs. The segments that a killed run has left are compacted first."""
    return [key for name in storage.folders(ROOT) if name != run_id for key in compact(storage, f"{ROOT}/{name}")]


def encode_segment(traces: Sequence[Trace]) -> bytes:
    return as_segment(table_of(traces))


def table_of(traces: Sequence[Trace]) -> pa.Table:
    columns = {name: [getattr(trace.generation, name) for trace in traces] for name in GENERATION_COLUMNS}
    for name in ("prompt_ids", "output_ids"):
        columns[name] = id_lists([getattr(trace, name) for trace in traces], np.int32)
    for name in JSON_COLUMNS:
        columns[name] = [msgspec.json.encode(getattr(trace, name)).decode() for trace in traces]
    columns["logprobs"] = [trace.logprobs for trace in traces]
    return pa.table(columns, JOURNAL)


def as_segment(table: pa.Table) -> bytes:
    """The magic, a SHA-256 of the rest, the format version, and an Arrow stream."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as stream:
        stream.write_table(table)
    body = bytes([FORMAT_VERSION]) + bytes(sink.getvalue())
    return _MAGIC + hashlib.sha256(body).digest() + body


def decode_segment(data: bytes, where: str) -> pa.Table | None:
    """None if the segment fails its checksum."""
    body = data[_HEADER_BYTES:]
    if not body or data[:_HEADER_BYTES] != _MAGIC + hashlib.sha256(body).digest():
        return None
    require_known_format(body[0], where)
    return pa.ipc.open_stream(body[1:]).read_all()


def compact(storage: Storage, below: str = ROOT) -> list[str]:
    """Turn the segments below a folder into Parquet, and return all Parquet files there.

    Safe beside a writer or another compaction: the Parquet file comes first, then only the segments that
    went into it are deleted. A record may so be stored twice, and readers count it once.
    """
    keys = storage.list(below)
    by_chunk: dict[str, list[str]] = defaultdict(list)
    for key in keys:
        if key.endswith(".seg"):
            by_chunk[str(PurePosixPath(key).parents[1])].append(key)
    for chunk, segments in by_chunk.items():
        _compact_chunk(storage, chunk, segments)
    if by_chunk:
        keys = storage.list(below)
    return [key for key in keys if key.endswith(".parquet")]


def _compact_chunk(storage: Storage, chunk: str, segments: Sequence[str]) -> None:
    """Segments with different columns go into different files, so that no column is lost or made up."""
    by_columns: dict[tuple[str, ...], dict[str, pa.Table]] = defaultdict(dict)
    for key in segments:
        with suppress(Missing):  # another compaction was quicker
            table = decode_segment(storage.get(key), f"{storage.uri}/{key}")
            if table is None:
                _set_aside(storage, key)
            else:
                by_columns[tuple(table.column_names)][key] = table
    for tables in by_columns.values():
        store_table(storage, chunk, pa.concat_tables(tables.values()))
        storage.delete(tables)


def segment_without(data: bytes, where: str, conversations: set[str]) -> bytes:
    """A segment without the rows of these conversations. A damaged one stays as it is, for its reader to set aside."""
    if not conversations:
        return data
    table = decode_segment(data, where)
    if table is None:
        return data
    return as_segment(without(table, "conversation", conversations))


def store_changed(storage: Storage, key: str, owners: Mapping[str, Owner | None]) -> str | None:
    """Write a file again beside itself. Returns its new key, if any record is left.

    `owners`: by a record's id, the owner that the record is to have, or None to leave it out.
    """
    table = _read_checked(storage, key)
    rows = zip(values(table["id"]), values(table["source"]), values(table["conversation"]), strict=True)
    new_owners = [owners.get(id_, Owner(source, conversation)) for id_, source, conversation in rows]
    kept = [owner for owner in new_owners if owner]
    if not kept:
        return None
    table = table.filter([owner is not None for owner in new_owners])
    for name in ("source", "conversation"):
        column = pa.array([getattr(owner, name) for owner in kept])
        table = table.set_column(table.column_names.index(name), name, column)
    return store_table(storage, str(PurePosixPath(key).parent), table)


def read_generations(storage: Storage, key: str) -> pa.Table:
    """A file's records without their ids; none if it is damaged or gone."""
    try:
        return journal_columns(read_table(storage, key, GENERATION_COLUMNS, may_lack_some=True), GENERATION_COLUMNS)
    except Missing:
        pass
    except FatalError:  # damaged, or of a newer format: the whole file's checksum tells which
        with suppress(Damaged, Missing):
            return journal_columns(_read_checked(storage, key), GENERATION_COLUMNS)
    return JOURNAL.empty_table().select(GENERATION_COLUMNS)


def _read_checked(storage: Storage, key: str) -> pa.Table:
    data = storage.get(key)
    if hashlib.sha256(data).hexdigest() != PurePosixPath(key).stem:
        _set_aside(storage, key)
        raise Damaged(f"{storage.uri}/{key} was damaged. Start a new run, which generates its records again.")
    return from_parquet(data, f"{storage.uri}/{key}")


def peek(storage: Storage, key: str, columns: Sequence[str]) -> pa.Table:
    """A segment or a Parquet file, for an onlooker, who changes nothing. Empty if it is damaged or compacted away."""
    with suppress(Missing, DamagedTable):
        if key.endswith(".seg"):
            table = decode_segment(storage.get(key), key)
        else:
            table = read_table(storage, key, columns, may_lack_some=True)
        if table is not None:
            return journal_columns(table, columns)
    return JOURNAL.empty_table().select(columns)


def read_records(storage: Storage, key: str) -> pa.Table:
    return journal_columns(_read_checked(storage, key), JOURNAL.names)


def read_traces(storage: Storage, key: str) -> dict[str, Trace]:
    return traces_in(read_records(storage, key), key)


def traces_in(table: pa.Table, key: str) -> dict[str, Trace]:
    """The records of the journal file at `key`, by their ids."""
    generations = map(Generation, *(values(table[name]) for name in GENERATION_COLUMNS), [key] * len(table))
    traces = map(
        Trace,
        generations,
        ids_in(table["prompt_ids"]),
        ids_in(table["output_ids"]),
        _decoded(table["messages"], tuple[Message, ...]),
        _decoded(table["tools"], Tools),
        _decoded(table["parsed"], ParsedCalls | None),
        values(table["logprobs"]),
    )
    return {trace.generation.id: trace for trace in traces}


def _decoded(column: pa.ChunkedArray, kind: Any) -> Iterator[Any]:
    return map(msgspec.json.Decoder(kind).decode, values(column))


def _set_aside(storage: Storage, key: str) -> None:
    aside = key.replace(ROOT, "work/damaged", 1)
    log.warning("%s/%s fails its checksum. Moved to %s; its records will be generated again.", storage.uri, key, aside)
    storage.put(aside, storage.get(key))
    storage.delete([key])
