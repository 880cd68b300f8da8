"""Finds the journal's records by their keys. It reads no token ids."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import PurePosixPath

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tracemill.dataset.journal.files import compact, read_generations
from tracemill.dataset.records import Generation
from tracemill.storage import Storage, documents
from tracemill.storage.tables import hashes, values

_RETIRED = "work/retired"
_REPLIES = pa.schema(
    {
        "source": pa.string(),
        "conversation": pa.uint64(),
        "output_tokens": pa.int32(),
        "paid_tokens": pa.int32(),  # those that were not imported
        "id": pa.uint64(),
        "session": pa.dictionary(pa.int32(), pa.string()),
    }
)
_ENCODER = msgspec.msgpack.Encoder()
_DECODER = msgspec.msgpack.Decoder(Generation)


class _Retirement(msgspec.Struct):
    at: datetime


def retire(storage: Storage, session: str) -> int:
    """From now on, readers pass over this session's records, which stay stored. Returns how many there are."""
    documents.write_once(storage, f"{_RETIRED}/{session}.json", _Retirement(datetime.now(UTC)))
    record_ids: set[str] = set()
    for file in compact(storage):
        table = read_generations(storage, file)
        record_ids.update(values(table.filter(_made_in(table, {session}))["id"]))
    return len(record_ids)


def retired_sessions(storage: Storage) -> set[str]:
    return {PurePosixPath(key).stem for key in storage.list(_RETIRED)}


class Index:
    """The records of some journal files, as they were stored, except those of retired sessions."""

    def __init__(self, storage: Storage, files: Iterable[str]) -> None:
        self.retired = retired_sessions(storage)
        self.discarded_tokens = Counter[str]()  # paid for in the retired sessions' records, by key
        self.cut_by_context: dict[str, int] = {}  # the longest row that each session's server ended before its cap
        self.with_invalid_calls: set[str] = set()  # sessions
        self.files_with_invalid_calls: list[str] = []
        self._added: dict[str, list[Generation]] = {}
        self._files: list[_PackedFile] = []
        key_hashes = [np.empty(0, np.uint64)]
        replies = [_REPLIES.empty_table()]
        for file in files:
            table = self._without_retired(read_generations(storage, file))
            self._note_cut_replies(table)
            self._note_invalid_calls(table, file)
            self._files.append(_PackedFile(file, table))
            key_hashes.append(hashes(table["key"]))
            replies.append(_replies_in(table))
        self.replies = pa.concat_tables(replies)  # one row for each stored record

        # For each record, in the order of the keys' hashes: that hash, the number of its file, and its row there.
        # They are memory views, from which Python takes one number much faster than from a NumPy array.
        sizes = np.array([file.size for file in self._files], np.int64)
        file_starts = np.cumsum(sizes) - sizes
        every_hash = np.concatenate(key_hashes)
        order = np.argsort(every_hash, kind="stable")
        file_numbers = np.repeat(np.arange(len(sizes)), sizes)[order]
        self._hashes = every_hash[order].data
        self._file_numbers = file_numbers.astype(np.int32).data
        self._rows = (order - file_starts[file_numbers]).astype(np.int32).data

    def add(self, record: Generation) -> None:
        """Let look-ups find a new record, which is in no file yet."""
        self._added.setdefault(record.key, []).append(record)

    def lookup(self, key: str) -> list[Generation]:
        records: dict[str, Generation] = {}  # by id, since a record may be stored twice
        key_hash = int(key[:16], 16)
        at = bisect_left(self._hashes, key_hash)
        while at < len(self._hashes) and self._hashes[at] == key_hash:
            record = self._files[self._file_numbers[at]].record(self._rows[at])
            if record.key == key:
                records.setdefault(record.id, record)
            at += 1
        return [*records.values(), *self._added.get(key, ())]

    def _without_retired(self, table: pa.Table) -> pa.Table:
        if not self.retired:
            return table
        is_retired = _made_in(table, self.retired)
        for row in table.select(["key", "output_tokens", "imported_tokens"]).filter(is_retired).to_pylist():
            self.discarded_tokens[row["key"]] += row["output_tokens"] - row["imported_tokens"]
        return table.filter(~is_retired)

    def _note_cut_replies(self, table: pa.Table) -> None:
        is_cut = pc.and_(pc.equal(table["finish_reason"], "length"), pc.less(table["output_tokens"], table["cap"]))
        for row in table.select(["session", "prompt_tokens", "output_tokens"]).filter(is_cut).to_pylist():
            length = row["prompt_tokens"] + row["output_tokens"]
            self.cut_by_context[row["session"]] = max(length, self.cut_by_context.get(row["session"], 0))

    def _note_invalid_calls(self, table: pa.Table, file: str) -> None:
        faults = table["faults"].combine_chunks()
        rows = pc.list_parent_indices(faults).filter(pc.equal(faults.flatten(), "tool_call_invalid"))
        if len(rows):
            self.with_invalid_calls.update(values(table["session"].take(rows)))
            self.files_with_invalid_calls.append(file)


class _PackedFile:
    """A file's records as one string of bytes. As objects, a million records would take a gigabyte."""

    def __init__(self, name: str, table: pa.Table) -> None:
        columns = [values(column) for column in table.columns]
        packed = [_ENCODER.encode(row) for row in zip(*columns, strict=True)]
        self.size = len(packed)
        self._name = name
        self._bytes = b"".join(packed)
        self._starts = np.cumsum([0, *map(len, packed)]).data

    def record(self, row: int) -> Generation:
        record = _DECODER.decode(self._bytes[self._starts[row] : self._starts[row + 1]])
        return msgspec.structs.replace(record, file=self._name)


def _replies_in(table: pa.Table) -> pa.Table:
    columns = {
        "source": table["source"],
        "conversation": hashes(table["conversation"]),
        "output_tokens": table["output_tokens"],
        "paid_tokens": pc.subtract(table["output_tokens"], table["imported_tokens"]),
        "id": hashes(table["id"]),
        "session": table["session"].dictionary_encode(),
    }
    return pa.table(columns, _REPLIES)


def _made_in(table: pa.Table, sessions: set[str]) -> NDArray[np.bool_]:
    """Which records have token ids from one of these sessions."""
    wanted = pa.array(sessions)
    made = np.array(pc.is_in(table["session"], wanted), bool)
    earlier = table["earlier_sessions"].combine_chunks()
    begun_there = pc.list_parent_indices(earlier).filter(pc.is_in(earlier.flatten(), wanted))
    made[begun_there.to_numpy()] = True
    return made
