"""Bring a version to a local folder: its public copy, or a trainer's export, downloaded or built from the shards."""

import logging
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tracemill import scratch
from tracemill.dataset.runs.figures import roughly
from tracemill.dataset.versions.card import render_public_card
from tracemill.dataset.versions.difference import rows_between
from tracemill.dataset.versions.listing import listing
from tracemill.dataset.versions.manifest import WITHDRAWN, File, Withdrawn, withdrawn_key
from tracemill.dataset.versions.privacy import on_this_host
from tracemill.dataset.versions.public import public_manifest
from tracemill.dataset.versions.reader import Version, open_version, read_version
from tracemill.errors import FatalError, UsageError, suggestion
from tracemill.recipe.connections import Connections
from tracemill.storage import documents, open_storage
from tracemill.trainers.commands import DRAFTERS, why_not_served
from tracemill.trainers.exports import EXPORTS

log = logging.getLogger(__name__)


REMOVED = "removed.txt"


@dataclass(frozen=True)
class Pulled:
    rows: int
    script: str  # the commands that train on it
    removed: Sequence[str] = ()  # the ids of the earlier version's rows that are gone, or that these replace
    server: Sequence[str] = ()  # the command of a server that has to be up while the script runs
    server_gpus: int = 0  # how many that server takes
    checkpoint: str = ""  # where the drafter ends up, below the folder in which the script runs
    export: str = ""  # the command that puts it there afterwards, if the script doesn't
    why_not_served: str = ""  # empty if SGLang can serve that drafter
    version: str = ""  # the name of the version that the rows are from


def pull(
    uri: str,
    target: Path,
    export: str | None,
    since: str | None,
    connection: str | None,
    connections: Connections,
    drafter: str,
) -> Pulled:
    if export is None:
        if since or drafter != "eagle3":
            raise UsageError(f"--{'since' if since else 'drafter'} is for a trainer's files. Name those with --export.")
        return _pull_public_copy(open_version(uri, connection, connections), target)
    if export not in EXPORTS:
        raise UsageError(f"There is no export {export!r}. {suggestion(export, EXPORTS)}")
    if drafter not in DRAFTERS:
        raise UsageError(f"There is no drafter {drafter!r}. {suggestion(drafter, DRAFTERS)}")
    if drafter != "eagle3" and export != "speculators":
        raise UsageError(f"The drafter's type has no effect on the export {export}. Use the export speculators.")
    if since and "/" not in since:
        root = re.sub(r"(/versions/[^/]+)?(/(manifest|latest)\.json)?$", "", uri.rstrip("/"))
        since = f"{root}/versions/{since}"
    earlier = _earlier(since, connection, connections) if since else None
    try:
        version = open_version(uri, connection, connections)
    except UsageError:
        is_same_data_set = since is not None and since.startswith(f"{uri.rstrip('/')}/versions/")
        if not (is_same_data_set and earlier and earlier.forgotten):
            raise
        # Every version was withdrawn, which the data set's consumers still have to learn.
        return Pulled(0, "", _pull(None, target, export, earlier).removed)
    splits, removed = _pull(version, target, export, earlier)
    warn_of_cautions(version)
    rows = sum(splits.values())
    if not splits.get("train"):
        return Pulled(rows, "", removed, version=version.name)
    training = version.manifest.training(str(target.absolute()), splits, drafter)
    training = replace(training, model=on_this_host(training.model))
    server = EXPORTS[export].server(training)
    gpus = training.tp_size * training.pp_size if server else 0
    pulled = Pulled(rows, EXPORTS[export].script(training), removed, server, server_gpus=gpus, version=version.name)
    if outcome := EXPORTS[export].outcome:
        return replace(
            pulled, checkpoint=outcome.checkpoint, export=outcome.export, why_not_served=why_not_served(training)
        )
    return pulled


@dataclass(frozen=True)
class _Earlier:
    """The version that `since` names."""

    version: Version | None  # its replacement, if it was withdrawn; None if nothing is left to compare with
    forgotten: list[str]  # the ids of the rows that it has lost


class _Contents(NamedTuple):
    splits: Mapping[str, int]  # the rows of each
    removed: list[str]  # the ids of the earlier version's rows that are gone or replaced


def _earlier(uri: str, connection: str | None, connections: Connections) -> _Earlier:
    root, _, name = uri.rstrip("/").rpartition("/versions/")
    storage = open_storage(root or uri, connection, connections)
    if not (root and storage.exists(withdrawn_key(name))):
        if root and "/" not in name and not read_version(storage, name) and storage.folders("versions"):
            raise UsageError(
                f"{root} has no version {name}. If it was pruned, pull all rows and use them in place of your copy, "
                "which may hold rows that have since been taken down. `tracemill versions` lists the versions."
            )
        return _Earlier(open_version(uri, connection, connections), [])
    forgotten: list[str] = []
    while gone := documents.read(storage, withdrawn_key(name), Withdrawn):
        forgotten += gone.rows
        if gone.replaced_by is None:
            return _Earlier(None, forgotten)
        name = gone.replaced_by
    if replacement := read_version(storage, name):
        return _Earlier(replacement, forgotten)
    log.warning(
        "Version %s, which took the place of %s, has been pruned, so there is nothing to compare with. This pulls "
        "all rows, to be used in place of all that you have. %s lists them, and every row that was ever forgotten.",
        name,
        uri,
        REMOVED,
    )
    every = documents.read_all(storage, storage.list(WITHDRAWN), Withdrawn)
    return _Earlier(None, [id_ for gone in every for id_ in gone.rows])


def warn_of_cautions(version: Version) -> None:
    for caution in version.manifest.cautions:
        log.warning("Version %s: %s", version.name, caution)


def _pull_public_copy(version: Version, target: Path) -> Pulled:
    manifest = public_manifest(version.manifest)
    paths = {file.path for file in manifest.files}
    with _filling(target) as folder:
        for file in version.manifest.files:
            if file.path in paths:
                _download(version, file, folder / file.path, within=folder)
        (folder / "README.md").write_bytes(render_public_card(manifest).encode())
        (folder / "manifest.json").write_bytes(documents.encode(manifest))
    warn_of_cautions(version)
    return Pulled(manifest.counts.published, "", version=version.name)


def _pull(version: Version | None, target: Path, name: str, since: _Earlier | None) -> _Contents:
    with _filling(target) as folder:
        splits, removed = _fill(folder, version, name, since) if version else _Contents({}, [])
        if since:
            removed = sorted({*since.forgotten, *removed})
            (folder / REMOVED).write_text("".join(f"{id_}\n" for id_ in removed))
        if not splits and not removed:
            shutil.rmtree(folder)
    return _Contents(splits, removed)


@contextmanager
def _filling(target: Path) -> Iterator[Path]:
    """A folder whose files appear in `target` only once all of them are written, unless it is removed instead."""
    target = target.absolute()
    scratch.sweep_folders(target)
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UsageError(f"{target} is not empty, and what is there would be read as data too. Name a new folder.")
    target.parent.mkdir(parents=True, exist_ok=True)
    # A folder that exists can't be replaced: it may be a mount point, a link, or the shell's own.
    in_place = target.exists()
    with scratch.folder(target if in_place else target.parent) as temporary:
        yield temporary
        if not temporary.exists():
            return
        if in_place:
            for path in list(temporary.iterdir()):
                path.replace(target / path.name)
        else:
            temporary.replace(target)


def _fill(folder: Path, version: Version, name: str, since: _Earlier | None) -> _Contents:
    if since and since.version:
        difference = rows_between(since.version, version)
        splits = _build(version, name, folder, only=[*difference.added, *difference.replaced])
        return _Contents(splits, [*difference.removed, *difference.replaced])
    prefix = f"exports/{name}/"
    if files := version.files(prefix):
        for file in files:
            whole = re.sub(r"-\d+(?=\.jsonl$)", "", file.path.removeprefix(prefix))  # the parts are joined
            _download(version, file, folder / whole, within=folder)
    else:
        _build(version, name, folder)
    replaced = []
    if since:  # with nothing to compare, any row may replace one that the consumer has
        for file in version.files("data/"):
            for part in listing(version, file, ["id"]):
                replaced += part["id"].to_pylist()
    return _Contents(version.manifest.splits, replaced)


def _download(version: Version, file: File, path: Path, within: Path) -> None:
    if not path.resolve().is_relative_to(within.resolve()):
        raise FatalError(f"The manifest in {version.uri} names a file outside its version: {file.path}.")
    log.info("Downloading %s (%s MB)", file.path, roughly(file.bytes / 1e6))
    path.parent.mkdir(parents=True, exist_ok=True)
    version.download(file, path)


def _build(version: Version, name: str, folder: Path, only: list[str] | None = None) -> dict[str, int]:
    """Make an export from the shards: of all rows, or `only` of those with these ids. Returns each split's rows."""
    export = EXPORTS[name]
    splits = Counter[str]()
    wanted = pa.array(only or (), pa.string())
    for file in version.files("data/"):
        if only is not None:
            with version.parquet(file) as shard:
                if not pc.any(pc.is_in(shard.read(["id"], use_threads=False)["id"], wanted)).as_py():
                    continue
        log.info("Reading %s of version %s", file.path, version.name)
        table = version.table(file)
        if only is not None:
            table = table.filter(pc.is_in(table["id"], wanted))
        export.append(folder / export.path(str(file.split)), table)
        splits[str(file.split)] += len(table)
    export.close(folder, version.draft_vocabulary())
    return dict(splits)
