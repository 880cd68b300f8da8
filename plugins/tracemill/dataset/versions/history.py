"""A data set's versions, and the standing of each. What is damaged is named, and hides nothing else."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import msgspec

from tracemill.dataset.versions.manifest import LATEST, WITHDRAWN, Latest, Withdrawn, withdrawn_key
from tracemill.dataset.versions.reader import Version, read_version
from tracemill.errors import FatalError
from tracemill.storage import Storage, documents


@dataclass(frozen=True)
class Entry:
    version: Version
    notes: list[str]  # any of "latest", "partial", "amended" and "pinned"


@dataclass(frozen=True)
class History:
    entries: list[Entry]  # oldest first
    withdrawn: list[str]  # a sentence on each
    damaged: list[str]  # a sentence on each file that can't be read


def read_history(storage: Storage, pinned: Sequence[str] | None = None) -> History:
    """`pinned`: the pinned versions. If it is None, the newest version's recipe says which they are."""
    damaged: list[str] = []

    def unless_damaged(read: Any, *arguments: Any) -> Any:
        try:
            return read(storage, *arguments)
        except FatalError as error:
            damaged.append(str(error))
            return None

    with ThreadPoolExecutor(8) as pool:
        found = pool.map(partial(unless_damaged, _listable_version), sorted(storage.folders("versions")))
        versions: list[Version] = list(filter(None, found))
    latest: Latest | None = unless_damaged(documents.read, LATEST, Latest)
    if pinned is None:
        pinned = versions[-1].manifest.recipe["retention"]["pinned"] if versions else []
    pins = set(pinned)

    def entry(version: Version) -> Entry:
        manifest = version.manifest
        notes = {
            "latest": latest and latest.version == version.name,
            "partial": manifest.partial,
            "amended": manifest.amends,
            "pinned": version.name in pins or manifest.amends in pins,
        }
        return Entry(version, [note for note, holds in notes.items() if holds])

    withdrawn = [unless_damaged(withdrawal_of, PurePosixPath(key).stem) for key in storage.list(WITHDRAWN)]
    return History(list(map(entry, versions)), list(filter(None, withdrawn)), sorted(damaged))


def withdrawal_of(storage: Storage, name: str) -> str | None:
    """A sentence on it, if this version was withdrawn."""
    gone = documents.read(storage, withdrawn_key(name), Withdrawn)
    if gone is None:
        return None
    replaced = f", and replaced by {gone.replaced_by}" if gone.replaced_by else ""
    return f"Version {name} was withdrawn{replaced}."


def _listable_version(storage: Storage, name: str) -> Version | None:
    """A manifest's `model` and `recipe` have no schema, so reading it doesn't find damage to what a list shows."""
    key = f"versions/{name}/manifest.json"
    version = read_version(storage, name)
    if version is None:
        if storage.exists(key):
            raise documents.damaged(f"{storage.uri}/{key}", "it is empty")
        return None
    model, recipe = version.manifest.model, version.manifest.recipe
    try:
        shown = [model["path"], model["commit"], recipe["retention"]["pinned"], recipe["output"]["exports"]]
        msgspec.convert(shown, tuple[str, str | None, list[str], list[str]])
    except (KeyError, TypeError, msgspec.ValidationError):
        raise documents.damaged(f"{storage.uri}/{key}", "its model or its recipe is incomplete") from None
    return version
