"""The one reader of published versions. Whatever it gives whole is held against the manifest's checksum."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tracemill.dataset.versions.manifest import (
    LATEST,
    SHARED,
    File,
    Latest,
    Manifest,
    Withdrawn,
    measure,
    shared_key,
    withdrawn_key,
)
from tracemill.errors import FatalError, UsageError
from tracemill.recipe.connections import Connections
from tracemill.storage import Missing, Storage, StorageError, documents, open_storage
from tracemill.storage.tables import from_parquet, hashes
from tracemill.trainers import vocabulary


@dataclass(frozen=True)
class StoredFile:
    """A file, and where its bytes are."""

    key: str
    file: File

    def is_intact(self, storage: Storage) -> bool:
        """Judged by the file's checksum where reading is cheap, and else by its size."""
        with suppress(Missing), storage.open(self.key) as stream:
            if storage.remote:
                return stream.seek(0, os.SEEK_END) == self.file.bytes
            return measure(stream) == (self.file.bytes, self.file.sha256)
        return False

    def table(self, storage: Storage) -> pa.Table:
        where = f"{storage.uri}/{self.key}"
        data = storage.get(self.key)
        if hashlib.sha256(data).hexdigest() != self.file.sha256:
            raise FatalError(f"{where} does not match its checksum. Delete it, and run again.")
        return from_parquet(data, where)


@dataclass(frozen=True)
class Version:
    storage: Storage
    prefix: str  # of its files' keys
    manifest: Manifest

    @property
    def name(self) -> str:
        return self.manifest.version

    @property
    def uri(self) -> str:
        return f"{self.storage.uri}/{self.prefix}".rstrip("/")

    def files(self, prefix: str) -> list[File]:
        return [file for file in self.manifest.files if file.path.startswith(prefix)]

    def key(self, file: File) -> str:
        return shared_key(file) if file.shared else self.prefix + file.path

    def stored(self, file: File) -> StoredFile:
        return StoredFile(self.key(file), file)

    def stored_sizes(self) -> dict[str, int]:
        """The sizes of the files that are in the version's folder now, and of its shared files, by path."""
        sizes = {key.removeprefix(self.prefix): entry.size for key, entry in self.storage.list(self.prefix).items()}
        if shared := [file for file in self.manifest.files if file.shared]:
            pool = self.storage.list(SHARED)
            sizes |= {file.path: pool[shared_key(file)].size for file in shared if shared_key(file) in pool}
        return sizes

    def is_intact(self, file: File) -> bool:
        return self.stored(file).is_intact(self.storage)

    def lost_files(self) -> list[str]:
        """The files that are gone or have another size. One listing tells that; `verify` reads them too."""
        sizes = self.stored_sizes()
        return [file.path for file in self.manifest.files if sizes.get(file.path) != file.bytes]

    def require_whole(self) -> None:
        """Raise if a file is lost. `latest.json` may name only a version that has passed this."""
        if lost := self.lost_files():
            raise StorageError(f"{self.uri} lacks {', '.join(lost[:5])}, or has only a part of it. Try again.")

    def open(self, file: File) -> BinaryIO:
        """Unchecked, for reading a part of a file."""
        return self.storage.open(self.key(file))

    def read(self, file: File) -> bytes:
        data = self.storage.get(self.key(file))
        if hashlib.sha256(data).hexdigest() != file.sha256:
            raise self._damaged(file)
        return data

    def download(self, file: File, path: Path) -> None:
        """Append the file to what is at `path`."""
        with self.open(file) as source, path.open("a+b") as copy:
            start = copy.tell()
            shutil.copyfileobj(source, copy, 16 << 20)
            copy.seek(start)
            if measure(copy) != (file.bytes, file.sha256):
                raise self._damaged(file)

    def table(self, file: File) -> pa.Table:
        return from_parquet(self.read(file), f"{self.uri}/{file.path}")

    @contextmanager
    def parquet(self, file: File) -> Iterator[pq.ParquetFile]:
        """For reading a part of a shard, which only its pages' checksums then guard."""
        try:
            with self.open(file) as stream:
                yield pq.ParquetFile(stream, page_checksum_verification=True, pre_buffer=False)
        except (pa.ArrowException, OSError):
            raise FatalError(f"{self.uri}/{file.path} can't be read. Run `tracemill verify` on it.") from None

    def hashes(self, file: File, column: str) -> NDArray[np.uint64]:
        """The hashes of a shard's column of ids; none if the shard is damaged or gone."""
        with suppress(Missing, FatalError, KeyError, ValueError), self.parquet(file) as shard:
            return hashes(shard.read([column], use_threads=False)[column])
        return np.empty(0, np.uint64)

    def draft_vocabulary(self) -> vocabulary.DraftVocabulary:
        (file,) = self.files(vocabulary.FILE)
        return documents.decode(self.read(file), vocabulary.DraftVocabulary, f"{self.uri}/{file.path}")

    def _damaged(self, file: File) -> FatalError:
        return FatalError(f"{self.uri}/{file.path} does not match its checksum. Run `tracemill verify` on the version.")


def read_version(storage: Storage, name: str) -> Version | None:
    """None if the data set has no such version, or its writing never ended."""
    return version_at(storage, f"versions/{name}/")


def latest_version(storage: Storage) -> Version | None:
    latest = documents.read(storage, LATEST, Latest)
    version = read_version(storage, latest.version) if latest else None
    if latest and not version:
        raise FatalError(
            f"{storage.uri}/{LATEST} names version {latest.version}, which has no manifest. Restore that version, "
            f"or delete {LATEST} and run again."
        )
    return version


def all_versions(storage: Storage) -> list[Version]:
    """Oldest first."""
    with ThreadPoolExecutor(8) as pool:
        return list(filter(None, pool.map(partial(read_version, storage), sorted(storage.folders("versions")))))


def successor(storage: Storage, name: str) -> str | None:
    """The version's name, or if it was withdrawn, that of its replacement. None if it has no replacement."""
    gone = documents.read(storage, withdrawn_key(name), Withdrawn)
    if gone is None:
        return name
    return successor(storage, gone.replaced_by) if gone.replaced_by else None


def open_version(uri: str, connection: str | None = None, connections: Connections | None = None) -> Version:
    """The version at a URI, or the latest one of the data set there."""
    uri = re.sub(r"/(manifest|latest)\.json$", "", uri.rstrip("/"))
    if uri == ".":  # as a card has it
        uri = str(Path.cwd())
    storage = open_storage(uri, connection, connections)
    version = version_at(storage, "")
    if version and not any(file.shared for file in version.manifest.files):
        return version
    if not version and (latest := latest_version(storage)):
        return latest
    # A version's shared files are with its data set, and so is the word that it was withdrawn.
    root, _, name = uri.rpartition("/versions/")
    if version or (root and "/" not in name):
        data_set = open_storage(root or uri, connection, connections)
        if version := read_version(data_set, name):
            return version
        if gone := documents.read(data_set, withdrawn_key(name), Withdrawn):
            instead = "it had no other rows to train on"
            if gone.replaced_by:
                instead = f"{gone.replaced_by} has its other rows"
            raise UsageError(f"Version {name} was withdrawn by `tracemill forget`; {instead}.")
    raise UsageError(
        f"Nothing is published at {uri}. Give <output.uri>/<name>, or a folder below its versions/; "
        "`tracemill status RECIPE` shows a run that has not published yet."
    )


def version_at(storage: Storage, prefix: str) -> Version | None:
    manifest = documents.read(storage, f"{prefix}manifest.json", Manifest)
    return Version(storage, prefix, manifest) if manifest else None
