"""A version's folder while it is being filled. Shards and exports are stored already, and are linked or copied."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from tracemill import scratch
from tracemill.dataset.versions.manifest import SHARED, File, measure, shared_key
from tracemill.dataset.versions.reader import StoredFile
from tracemill.dataset.versions.ready import ReadyShard
from tracemill.recipe.schema import Output
from tracemill.storage import Storage
from tracemill.storage.base import opened
from tracemill.trainers import vocabulary
from tracemill.trainers.exports import EXPORTS


class VersionWriter:
    def __init__(self, storage: Storage, folder: str, output: Output) -> None:
        self._storage = storage
        self._folder = folder
        self._exports = list(dict.fromkeys(output.exports))
        self._shares_files = output.share_files
        self.files: list[File] = []

    def add(self, path: str, data: bytes | Path, rows: int | None = None) -> None:
        key = f"{self._folder}/{path}"
        is_new = self._storage.create(key, data)
        # If an earlier attempt wrote it from the same records, that stands, and the manifest describes it.
        with opened(data) if is_new else self._storage.open(key) as stream:
            self.files.append(File(path, *measure(stream), rows))

    def add_shards(self, shards: Sequence[ReadyShard]) -> None:
        """All at once, since the name of an export's part depends on whether there are several."""
        parts = Counter(ready.shard.file.split for ready in shards)
        sources = {ready.shard.file.path: ready.shard for ready in shards}  # by their paths in the version
        for ready in sorted(shards, key=lambda ready: ready.shard.file.path):
            shard = ready.shard.file
            number = shard.number if parts[shard.split] > 1 else None
            for name, part in ready.exports.items():
                assert shard.split
                sources[f"exports/{name}/{EXPORTS[name].path(shard.split, number)}"] = part
        files = [replace(source.file, path=path, shared=self._shares_files) for path, source in sources.items()]
        if self._shares_files:
            self._remove_cut_shared_files(files)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self._copy, sources.values(), files))
        self.files += files

    def add_export_vocabularies(self, draft: vocabulary.DraftVocabulary) -> None:
        for name in self._exports:
            with scratch.folder() as folder:
                EXPORTS[name].close(folder, draft)
                for file in sorted(folder.iterdir()):
                    self.add(f"exports/{name}/{file.name}", file)

    def _remove_cut_shared_files(self, files: list[File]) -> None:
        """A write that was cut may have left a part of one."""
        sizes = {key: entry.size for key, entry in self._storage.list(SHARED).items()}
        self._storage.delete(
            shared_key(file) for file in files if sizes.get(shared_key(file), file.bytes) != file.bytes
        )

    def _copy(self, source: StoredFile, file: File) -> None:
        key = shared_key(file) if file.shared else f"{self._folder}/{file.path}"
        if key != source.key:
            self._storage.copy(source.key, key)
