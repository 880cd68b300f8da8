"""Bring a trainer's export to a local folder: download it, or build it from the shards."""

import hashlib
import logging
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from tracemill.dataset.storage import Storage, documents
from tracemill.dataset.storage.tables import from_parquet
from tracemill.dataset.versions import vocabulary
from tracemill.dataset.versions.exports import EXPORTS
from tracemill.dataset.versions.manifest import File, Manifest, measure
from tracemill.errors import FatalError, UsageError

log = logging.getLogger(__name__)

Version = tuple[Storage, Manifest]


@dataclass(frozen=True)
class Pulled:
    rows: int
    script: str  # the commands that train on it


def pull(version: Version, target: Path, name: str, since: Version | None = None) -> Pulled:
    """The files appear only once every checksum has matched."""
    folder, manifest = version
    target, prefix = target.absolute(), f"exports/{name}/"
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UsageError(f"{target} is not empty, and a trainer would read what is there too. Name a new folder.")
    target.parent.mkdir(parents=True, exist_ok=True)
    # A folder that exists can't be replaced: it may be a mount point, a link, or the shell's own.
    in_place = target.exists()
    with tempfile.TemporaryDirectory(dir=target if in_place else target.parent, prefix=".tracemill-") as temporary:
        scratch = Path(temporary, "export")
        scratch.mkdir()
        files = [file for file in manifest.files if file.path.startswith(prefix)]
        if files and since is None:
            for file in files:
                _download(folder, file, scratch / file.path.removeprefix(prefix), scratch)
            rows = manifest.counts.published
        else:
            rows = _build(version, name, since, scratch)
        if rows and in_place:
            for path in list(scratch.iterdir()):
                path.replace(target / path.name)
        elif rows:
            scratch.replace(target)
    return Pulled(rows, EXPORTS[name].script(manifest, str(target)))


def _damaged(folder: Storage, file: File) -> FatalError:
    return FatalError(f"{folder.uri}/{file.path} does not match its checksum. Run `tracemill verify` on the version.")


def _download(folder: Storage, file: File, path: Path, within: Path) -> None:
    if not path.resolve().is_relative_to(within.resolve()):
        raise FatalError(f"The manifest in {folder.uri} names a file outside its version: {file.path}.")
    log.info("Downloading %s (%.1f MB)", file.path, file.bytes / 1e6)
    path.parent.mkdir(parents=True, exist_ok=True)
    with folder.open(file.path) as source, path.open("w+b") as copy:
        shutil.copyfileobj(source, copy, 16 << 20)
        copy.seek(0)
        if measure(copy) != (file.bytes, file.sha256):
            raise _damaged(folder, file)


def _checked(folder: Storage, file: File) -> bytes:
    data = folder.get(file.path)
    if hashlib.sha256(data).hexdigest() != file.sha256:
        raise _damaged(folder, file)
    return data


def _shards(version: Version) -> Iterator[tuple[str, pa.Table]]:
    folder, manifest = version
    for file in manifest.files:
        if file.path.startswith("data/"):
            log.info("Reading %s of version %s", file.path, manifest.version)
            split = "validation" if file.path.startswith("data/validation-") else "train"
            yield split, from_parquet(_checked(folder, file), f"{folder.uri}/{file.path}")


def _marks(table: pa.Table) -> list[bytes]:
    """A row is new if its id is, or if its tokens are: a fresh sample keeps the id."""
    pairs = zip(table["id"].to_pylist(), table["input_ids"], strict=True)
    return [hashlib.sha256(id_.encode() + ids.values.to_numpy().tobytes()).digest()[:16] for id_, ids in pairs]


def _build(version: Version, name: str, since: Version | None, scratch: Path) -> int:
    folder, manifest = version
    known = {mark for _, table in _shards(since) for mark in _marks(table)} if since else set()
    export, rows = EXPORTS[name], 0
    for split, table in _shards(version):
        new = table.filter([mark not in known for mark in _marks(table)]) if known else table
        if len(new):
            export.append(scratch, split, new)
            rows += len(new)
    data = _checked(folder, next(file for file in manifest.files if file.path == vocabulary.FILE))
    export.close(scratch, documents.decode(data, vocabulary.DraftVocabulary, vocabulary.FILE))
    return rows
