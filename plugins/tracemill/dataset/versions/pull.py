"""Bring a trainer's export to a local folder: download it, or build it from the shards."""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from tracemill import scratch
from tracemill.dataset.versions.exports import EXPORTS
from tracemill.dataset.versions.manifest import File
from tracemill.dataset.versions.reader import Version, open_version
from tracemill.errors import FatalError, UsageError, suggestion
from tracemill.recipe.connections import Connections

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pulled:
    rows: int
    script: str  # the commands that train on it


def pull(
    uri: str, target: Path, export: str, since: str | None, connection: str | None, connections: Connections
) -> Pulled:
    if export not in EXPORTS:
        raise UsageError(f"There is no export {export!r}. {suggestion(export, EXPORTS)}")
    version = open_version(uri, connection, connections)
    if since and "/" not in since:
        since = f"{version.uri.rpartition('/')[0]}/{since}"
    return _pull(version, target, export, open_version(since, connection, connections) if since else None)


def _pull(version: Version, target: Path, name: str, since: Version | None) -> Pulled:
    """The files appear only once every checksum has matched."""
    manifest = version.manifest
    target, prefix = target.absolute(), f"exports/{name}/"
    scratch.sweep_folders(target)
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UsageError(f"{target} is not empty, and a trainer would read what is there too. Name a new folder.")
    target.parent.mkdir(parents=True, exist_ok=True)
    # A folder that exists can't be replaced: it may be a mount point, a link, or the shell's own.
    in_place = target.exists()
    with scratch.folder(target if in_place else target.parent) as temporary:
        files = version.files(prefix)
        if files and since is None:
            for file in files:
                _download(version, file, temporary / file.path.removeprefix(prefix), temporary)
            rows = manifest.counts.published
        else:
            rows = _build(version, name, since, temporary)
        if rows and in_place:
            for path in list(temporary.iterdir()):
                path.replace(target / path.name)
        elif rows:
            temporary.replace(target)
    return Pulled(rows, EXPORTS[name].script(manifest, str(target)))


def _download(version: Version, file: File, path: Path, within: Path) -> None:
    if not path.resolve().is_relative_to(within.resolve()):
        raise FatalError(f"The manifest in {version.uri} names a file outside its version: {file.path}.")
    log.info("Downloading %s (%.1f MB)", file.path, file.bytes / 1e6)
    path.parent.mkdir(parents=True, exist_ok=True)
    version.download(file, path)


def _shards(version: Version) -> Iterator[tuple[str, pa.Table]]:
    for file in version.files("data/"):
        log.info("Reading %s of version %s", file.path, version.name)
        yield "validation" if file.path.startswith("data/validation-") else "train", version.table(file)


def _marks(table: pa.Table) -> list[bytes]:
    """A row is new if its id is, or if its tokens are: a fresh sample keeps the id."""
    pairs = zip(table["id"].to_pylist(), table["input_ids"], strict=True)
    return [hashlib.sha256(id_.encode() + ids.values.to_numpy().tobytes()).digest()[:16] for id_, ids in pairs]


def _build(version: Version, name: str, since: Version | None, temporary: Path) -> int:
    known = {mark for _, table in _shards(since) for mark in _marks(table)} if since else set()
    export, rows = EXPORTS[name], 0
    for split, table in _shards(version):
        new = table.filter([mark not in known for mark in _marks(table)]) if known else table
        if len(new):
            export.append(temporary, split, new)
            rows += len(new)
    export.close(temporary, version.draft_vocabulary())
    return rows
