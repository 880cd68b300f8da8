"""The one reader of published versions. Whatever it gives whole is held against the manifest's checksum."""

import hashlib
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from tracemill.dataset.storage import Storage, documents, open_storage
from tracemill.dataset.storage.tables import from_parquet
from tracemill.dataset.versions import vocabulary
from tracemill.dataset.versions.manifest import LATEST, File, Latest, Manifest, measure
from tracemill.errors import FatalError, UsageError
from tracemill.recipe.connections import Connections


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

    def stored_sizes(self) -> dict[str, int]:
        """Of what is in its folder now, by path."""
        return {key.removeprefix(self.prefix): entry.size for key, entry in self.storage.list(self.prefix).items()}

    def lost_files(self) -> list[str]:
        """Those that are gone or have another size. One listing tells that; `verify` reads them too."""
        sizes = self.stored_sizes()
        return [file.path for file in self.manifest.files if sizes.get(file.path) != file.bytes]

    def open(self, file: File) -> BinaryIO:
        """Unchecked, for reading a part of a file."""
        return self.storage.open(self.prefix + file.path)

    def read(self, file: File) -> bytes:
        data = self.storage.get(self.prefix + file.path)
        if hashlib.sha256(data).hexdigest() != file.sha256:
            raise self._damaged(file)
        return data

    def download(self, file: File, path: Path) -> None:
        with self.open(file) as source, path.open("w+b") as copy:
            shutil.copyfileobj(source, copy, 16 << 20)
            copy.seek(0)
            if measure(copy) != (file.bytes, file.sha256):
                raise self._damaged(file)

    def table(self, file: File) -> pa.Table:
        return from_parquet(self.read(file), f"{self.uri}/{file.path}")

    def first_rows(self, prefix: str, count: int) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        for file in self.files(prefix):
            if file.rows and len(rows) < count:
                try:
                    with self.open(file) as stream:
                        shard = pq.ParquetFile(stream, pre_buffer=False)
                        rows += next(shard.iter_batches(count - len(rows), use_threads=False)).to_pylist()
                except (pa.ArrowException, OSError):
                    raise FatalError(f"{self.uri}/{file.path} can't be read. Run `tracemill verify` on it.") from None
        return rows

    def draft_vocabulary(self) -> vocabulary.DraftVocabulary:
        (file,) = self.files(vocabulary.FILE)
        return documents.decode(self.read(file), vocabulary.DraftVocabulary, f"{self.uri}/{file.path}")

    def _damaged(self, file: File) -> FatalError:
        return FatalError(f"{self.uri}/{file.path} does not match its checksum. Run `tracemill verify` on the version.")


def read_version(storage: Storage, name: str) -> Version | None:
    """None if the data set has no such version, or its writing never ended."""
    return _at(storage, f"versions/{name}/")


def latest_version(storage: Storage) -> Version | None:
    latest = documents.read(storage, LATEST, Latest)
    version = read_version(storage, latest.version) if latest else None
    if latest and not version:
        raise FatalError(
            f"{storage.uri}/{LATEST} names version {latest.version}, which has no manifest. Restore that version, "
            f"or delete {LATEST} and run again."
        )
    return version


def open_version(uri: str, connection: str | None = None, connections: Connections | None = None) -> Version:
    """Given its own URI, or that of its data set."""
    uri = re.sub(r"/(manifest|latest)\.json$", "", uri.rstrip("/"))
    storage = open_storage(uri, connection, connections)
    if version := _at(storage, "") or latest_version(storage):
        return version
    raise UsageError(
        f"Nothing is published at {uri}. Give <output.uri>/<name>, or a folder below its versions/; "
        "`tracemill status RECIPE` shows a run that has not published yet."
    )


def _at(storage: Storage, prefix: str) -> Version | None:
    manifest = documents.read(storage, f"{prefix}manifest.json", Manifest)
    return Version(storage, prefix, manifest) if manifest else None
