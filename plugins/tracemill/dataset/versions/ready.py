"""Shards and exports that are written, and wait in `work/` for their version.

Each is found by a digest of all that shows in it. So any process may write any of them, another attempt goes on from
those that there are, and none can pass for a file of other replies or settings.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from tracemill import scratch
from tracemill.dataset.versions.listing import store_listing
from tracemill.dataset.versions.manifest import File, counts_key, measure
from tracemill.dataset.versions.reader import StoredFile, Version
from tracemill.digest import digest
from tracemill.storage import Missing, Storage, documents
from tracemill.storage.tables import DamagedTable, read_table, to_parquet
from tracemill.trainers import vocabulary
from tracemill.trainers.exports import EXPORTS, REVISION


class ReadyShard(msgspec.Struct, frozen=True):
    shard: StoredFile
    exports: dict[str, StoredFile]  # its part of each, by the export's name

    def at(self, path: str) -> "ReadyShard":
        """This shard under another path in its version."""
        return ReadyShard(StoredFile(self.shard.key, msgspec.structs.replace(self.shard.file, path=path)), self.exports)


class _Receipt(msgspec.Struct, frozen=True):
    """It is written after its files."""

    files: list[File]


def export_content(shard: File, export: str) -> str:
    return digest(shard.identity, export, REVISION)


class ReadyFiles:
    def __init__(
        self, storage: Storage, folder: str, *, base: Version | None, exports: list[str], vocab_size: int
    ) -> None:
        """`base`: the version whose files may be taken over."""
        self._storage = storage
        self._folder = f"{folder}/ready"
        self._base = base
        self._exports = list(dict.fromkeys(exports))
        self._vocab_size = vocab_size
        self._reusable = {file.content: file for file in base.files("exports/") if file.content} if base else {}

    def store(self, path: str, data: Path, rows: int | None, content: str | None) -> StoredFile:
        with data.open("rb") as stream:
            stored = self._stored(File(path, *measure(stream), rows, content))
        if not self._storage.create(stored.key, data) and not stored.is_intact(self._storage):
            self._storage.delete([stored.key])
            self._storage.create(stored.key, data)
        return stored

    def note(self, content: str, files: list[StoredFile]) -> list[StoredFile]:
        """Let `find` give these files, unless a rival's are there. Returns those that stand.

        Another release of pyarrow writes the same rows in other bytes, and all must put the same bytes into a version.
        """
        key, receipt = f"{self._folder}/{content}.json", _Receipt([each.file for each in files])
        if documents.write_once(self._storage, key, receipt) != receipt:
            if standing := self.find(content):
                return standing
            documents.write(self._storage, key, receipt)
        return files

    def find(self, content: str) -> list[StoredFile]:
        """The files that were noted under this digest; none unless all are intact."""
        receipt = documents.read(self._storage, f"{self._folder}/{content}.json", _Receipt)
        files = [self._stored(file) for file in receipt.files] if receipt else []
        return files if all(each.is_intact(self._storage) for each in files) else []

    def kept(self, file: File) -> ReadyShard:
        """A shard of the base version."""
        assert self._base
        return self.completed(self._base.stored(file))

    def completed(self, shard: StoredFile, rows: pa.Table | None = None) -> ReadyShard:
        """Make a shard's listing, its token counts and its part of each export, as far as they are missing.

        Without its `rows`, the shard is read if one of those needs it.
        """

        @cache
        def table() -> pa.Table:
            return shard.table(self._storage) if rows is None else rows

        store_listing(self._storage, shard.file, table)
        if shard.file.split == "train" and not self._storage.exists(counts_key(shard.file)):
            self._count(shard.file, table())
        exports = self._exports if shard.file.split else []
        return ReadyShard(shard, {name: self._export_part(name, shard.file, table) for name in exports})

    def token_counts(self, shards: list[StoredFile]) -> vocabulary.TokenCounts:
        """How often these shards have each generated id."""
        counts = np.zeros(self._vocab_size, np.int64)
        for shard in shards:
            try:
                stored = read_table(self._storage, counts_key(shard.file))
                counts[stored["id"].to_numpy()] += stored["count"].to_numpy()
            except (Missing, DamagedTable):
                counts += self._count(shard.file, shard.table(self._storage))
        return counts

    def _count(self, shard: File, rows: pa.Table) -> vocabulary.TokenCounts:
        """The counts are stored, so that no version needs to read the shard for them."""
        counts = vocabulary.count_generated(rows, self._vocab_size)
        table = pa.table({"id": np.flatnonzero(counts), "count": counts[counts > 0]})
        self._storage.put(counts_key(shard), to_parquet(table))
        return counts

    def _export_part(self, name: str, shard: File, table: Callable[[], pa.Table]) -> StoredFile:
        content = export_content(shard, name)
        earlier = self._reusable.get(content)
        if earlier and self._base and self._base.is_intact(earlier):
            return self._base.stored(earlier)
        if found := self.find(content):
            return found[0]
        rows = table()
        with scratch.file_to_fill() as path:
            EXPORTS[name].append(path, rows)
            part = self.store("part.jsonl", path, rows=None, content=content)
        return self.note(content, [part])[0]

    def _stored(self, file: File) -> StoredFile:
        return StoredFile(f"{self._folder}/{file.sha256}", file)
