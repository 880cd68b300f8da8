"""A version as a `datasets.Dataset`. Each shard is checked, unpacked on this host once, and mapped from there."""

from __future__ import annotations

import logging
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from tracemill import home, scratch
from tracemill.dataset.migrations.columns import with_shard_columns
from tracemill.dataset.records import DATA
from tracemill.dataset.runs.figures import roughly
from tracemill.dataset.runs.folder import RUNS
from tracemill.dataset.state import DATASET
from tracemill.dataset.versions.manifest import File
from tracemill.dataset.versions.pull import warn_of_cautions
from tracemill.dataset.versions.reader import Version, all_versions, open_version, version_at
from tracemill.digest import digest
from tracemill.errors import TracemillError, UsageError
from tracemill.recipe.connections import Connections
from tracemill.storage import Storage, open_storage

if TYPE_CHECKING:
    from datasets import Dataset

log = logging.getLogger(__name__)

_BATCH_ROWS = 100
# A version or a trial, and the file that names it.
_BELOW_ITS_DATA_SET = re.compile(r"(/(versions|work/runs/[^/]+)/[^/]+)?(/(manifest|latest)\.json)?/*$")


def load(uri: str, split: str, connection: str | None, connections: Connections) -> Dataset:
    from datasets import Dataset, NamedSplit, concatenate_datasets

    try:
        version = open_version(uri, connection, connections)
    except UsageError:  # as when `forget` has withdrawn the version
        with suppress(TracemillError):
            data_set = open_storage(_BELOW_ITS_DATA_SET.sub("", uri), connection, connections)
            if data_set.exists(DATASET):  # else its disk may only be unmounted
                _drop_stale(data_set, wanted=[])
        raise
    data_set = open_storage(_BELOW_ITS_DATA_SET.sub("", version.uri), connection, connections)
    _drop_stale(data_set, wanted=version.manifest.files)
    shards = [file for file in version.files("data/") if file.split == split]
    if not shards:
        advice = " Set output.validation_share to get one." if split == "validation" else ""
        splits = " and ".join(version.manifest.splits)
        raise UsageError(f"Version {version.name} has no split {split!r}, only {splits}.{advice}")
    warn_of_cautions(version)
    folder = home.folder("loaded", _folder_name(data_set))
    with FileLock(folder / "lock"):  # a trainer's processes all load at once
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


def stored_trials(data_set: Storage) -> Iterator[Version]:
    prefixes = (key.removesuffix("manifest.json") for key in data_set.list(RUNS) if key.endswith("/manifest.json"))
    return filter(None, (version_at(data_set, prefix) for prefix in prefixes))


def _folder_name(data_set: Storage) -> str:
    return digest(data_set.uri if data_set.remote else os.path.realpath(data_set.uri))


def _name(shard: File) -> str:
    """By the shard's content, so that versions share it and none gets another's rows."""
    return f"rows-{digest(shard.sha256, DATA.names)}.arrow"


def _drop_stale(data_set: Storage, wanted: Sequence[File]) -> None:
    """Remove the shards that no version or trial has any more, since they may hold forgotten rows."""
    folder = home.folder("loaded", _folder_name(data_set))
    with FileLock(folder / "lock"):
        stale = {path.name for path in folder.glob("rows-*")} - set(map(_name, wanted))
        for stored in (all_versions, stored_trials):
            if stale:
                with suppress(TracemillError):  # what a version that can't be read has is fetched again
                    stale -= {_name(file) for other in stored(data_set) for file in other.manifest.files}
        if stale:
            # `Dataset.map` and its like leave their results beside the first shard, and those may have any rows.
            for path in [*folder.glob("cache-*"), *folder.glob("tmp*"), *(folder / name for name in stale)]:
                path.unlink(missing_ok=True)


def _unpack(version: Version, file: File, folder: Path) -> None:
    log.info("Loading %s of version %s (%s MB)", file.path, version.name, roughly(file.bytes / 1e6))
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
