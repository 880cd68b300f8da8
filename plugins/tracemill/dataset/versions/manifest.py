"""Published versions: their manifest, and the pointer to the latest."""

import hashlib
import re
from datetime import datetime
from typing import Any, BinaryIO

import msgspec

from tracemill.dataset.runs.results import InputCounts, OutputCounts, ReplaySummary, SourceReading
from tracemill.dataset.storage import Storage, documents, open_storage
from tracemill.errors import FatalError, UsageError
from tracemill.recipe.connections import Connections
from tracemill.servers.sessions import Session

LATEST = "latest.json"


class Latest(msgspec.Struct, frozen=True):
    version: str


class File(msgspec.Struct, frozen=True, omit_defaults=True):
    path: str
    bytes: int
    sha256: str
    rows: int | None = None


class Counts(msgspec.Struct, frozen=True):
    read: int
    selected: int
    duplicate: int
    filtered: int
    rejected: int
    published: int
    quarantined: int
    pending: int


class SourceSummary(msgspec.Struct, frozen=True):
    name: str
    origin: str
    revision: str
    shapes: dict[str, int]
    input: InputCounts
    output: OutputCounts
    reading: SourceReading = msgspec.field(default_factory=SourceReading)


class Coverage(msgspec.Struct, frozen=True):
    """How much of the training split's generated tokens the draft vocabulary holds."""

    size: int
    counted_on: str
    coverage: float
    best_coverage: float  # of a vocabulary counted afresh


class Uses(msgspec.Struct, frozen=True):
    """The journal files behind a version, which housekeeping must keep."""

    journals: list[str]


class Manifest(msgspec.Struct, frozen=True):
    name: str
    version: str
    partial: bool
    run: str
    started: datetime
    epoch: int
    tracemill: str
    counts: Counts
    splits: dict[str, int]
    statistics: OutputCounts
    replay: ReplaySummary
    draft_vocab: Coverage
    sources: list[SourceSummary]
    model: dict[str, Any]
    recipe: dict[str, Any]
    servers: list[Session]
    files: list[File] = []


def measure(stream: BinaryIO) -> tuple[int, str]:
    """The size and the SHA-256 of a stream's content."""
    size, sha256 = 0, hashlib.sha256()
    while block := stream.read(16 << 20):
        size += len(block)
        sha256.update(block)
    return size, sha256.hexdigest()


def version_name(started: datetime, content: str) -> str:
    return f"{started:%Y%m%dT%H%M%S}{started.microsecond // 1000:03d}Z-{content}"


def uses_key(version: str) -> str:
    return f"work/uses/{version}.json"


def read_manifest(storage: Storage, version: str) -> Manifest | None:
    return documents.read(storage, f"versions/{version}/manifest.json", Manifest)


def lost_files(storage: Storage, manifest: Manifest) -> list[str]:
    """A version's files that are gone or have another size. One listing tells that; `verify` reads them too."""
    folder = f"versions/{manifest.version}"
    sizes = {key: entry.size for key, entry in storage.list(folder).items()}
    return [file.path for file in manifest.files if sizes.get(f"{folder}/{file.path}") != file.bytes]


def latest_manifest(storage: Storage) -> Manifest | None:
    latest = documents.read(storage, LATEST, Latest)
    manifest = read_manifest(storage, latest.version) if latest else None
    if latest and not manifest:
        raise FatalError(
            f"{storage.uri}/{LATEST} names version {latest.version}, which has no manifest. Restore that version, "
            f"or delete {LATEST} and run again."
        )
    return manifest


def open_version(
    uri: str, connection: str | None = None, connections: Connections | None = None
) -> tuple[Storage, Manifest]:
    """A version's folder and manifest, given its own URI or that of its data set."""
    uri = re.sub(r"/(manifest|latest)\.json$", "", uri.rstrip("/"))
    storage = open_storage(uri, connection, connections)
    if manifest := documents.read(storage, "manifest.json", Manifest):
        return storage, manifest
    if manifest := latest_manifest(storage):
        return open_storage(f"{uri}/versions/{manifest.version}", connection, connections), manifest
    raise UsageError(
        f"Nothing is published at {uri}. Give <output.uri>/<name>, or a folder below its versions/; "
        "`tracemill status RECIPE` shows a run that has not published yet."
    )
