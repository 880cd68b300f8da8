"""A version as a `datasets.Dataset`. Each shard is checked, unpacked on this host once, and mapped from there."""

from __future__ import annotations

import logging
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from tracemill import home, scratch
from tracemill.dataset.migrations.columns import with_shard_columns
from tracemill.dataset.records import DATA
from tracemill.dataset.versions.manifest import File
from tracemill.dataset.versions.pull import warn_of_cautions
from tracemill.dataset.versions.reader import Version, all_versions, open_version
from tracemill.digest import digest
from tracemill.errors import TracemillError, UsageError
from tracemill.recipe.connections import Connections
from tracemill.storage import Storage, open_storage

if TYPE_CHECKING:
    from datasets import Dataset

log = logging.getLogger(__name__)

_BATCH_ROWS = 100
_BELOW_ITS_DATA_SET = re.compile(r"/(versions|work/runs/[^/]+)/[^/]+$")  # a version, or a trial


def load(uri: str, split: str, connection: str | None, connections: Connections) -> Dataset:
    from datasets import Dataset, NamedSplit, concatenate_datasets

    version = open_version(uri, connection, connections)
    shards = [file for file in version.files("data/") if file.split == split]
    if not shards:
        advice = " Set output.validation_share to get one." if split == "validation" else ""
        splits = " and ".join(version.manifest.splits)
        raise UsageError(f"Version {version.name} has no split {split!r}, only {splits}.{advice}")
    warn_of_cautions(version)
    data_set = open_storage(_BELOW_ITS_DATA_SET.sub("", version.uri), connection, connections)
    folder = home.folder("loaded", _folder_name(data_set))
    with FileLock(folder / "lock"):  # a trainer's processes all load at once
        _drop_stale(folder, data_set, version)
        for file in shards:
            if not (folder / _name(file)).exists():
                _unpack(version, file, folder)
        parts = [Dataset.from_file(str(folder / _name(file))) for file in shards]
    return concatenate_datasets(parts, split=NamedSplit(split))


def unload(data_set: Storage) -> None:
    """Remove all that `load` has left on this host of a data set."""
    folder = home.home() / "loaded" / _folder_name(data_set)
    if folder.exists():
        shutil.rmtree(folder)


def _folder_name(data_set: Storage) -> str:
    return digest(data_set.uri if data_set.remote else os.path.realpath(data_set.uri))


def _name(shard: File) -> str:
    """By the shard's content, so that versions share it and none gets another's rows."""
    return f"rows-{digest(shard.sha256, DATA.names)}.arrow"


def _drop_stale(folder: Path, data_set: Storage, version: Version) -> None:
    """Remove the shards that no version has any more, since they may hold forgotten rows."""
    stale = {path.name for path in folder.glob("rows-*")} - set(map(_name, version.manifest.files))
    if stale:
        with suppress(TracemillError):  # what a version that can't be read has is fetched again
            stale -= {_name(file) for other in all_versions(data_set) for file in other.manifest.files}
    if stale:
        # `Dataset.map` and its like leave their results beside the first shard, and those may have any shard's rows.
        for path in [*folder.glob("cache-*"), *folder.glob("tmp*"), *(folder / name for name in stale)]:
            path.unlink(missing_ok=True)


def _unpack(version: Version, file: File, folder: Path) -> None:
    log.info("Loading %s of version %s (%.1f MB)", file.path, version.name, file.bytes / 1e6)
    try:
        with scratch.folder(folder) as temporary:
            version.download(file, temporary / "packed")
            with pq.ParquetFile(temporary / "packed") as shard, (temporary / "unpacked").open("wb") as sink:
                with pa.ipc.new_stream(sink, DATA) as writer:
                    for rows in shard.iter_batches(_BATCH_ROWS, use_threads=False):
                        writer.write_batch(with_shard_columns(rows).select(DATA.names).cast(DATA))
                sink.flush()
                os.fsync(sink.fileno())
            (temporary / "unpacked").replace(folder / _name(file))
    except OSError as error:
        raise TracemillError(
            f"Cannot unpack {file.path} in {folder}: {error.strerror or error}. Free some space, or make "
            f"{folder.parent} a link to a larger disk."
        ) from None
