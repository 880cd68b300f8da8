"""What sets one version apart from another: its rows, and its settings."""

import json
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tracemill.dataset.migrations.versions import full_recipe
from tracemill.dataset.versions.listing import listing
from tracemill.dataset.versions.manifest import File, Manifest
from tracemill.dataset.versions.privacy import Privacy
from tracemill.dataset.versions.reader import Version
from tracemill.storage.tables import hashes, values
from tracemill.wording import counted

_PARTS = ("weights", "config", "tokenizer", "template", "flags")
_BRIEF_CHARS = 60
_CHARS_BEFORE_AN_EDIT = 20

# A row's change has a bit for each of these aspects in which it differs, or else it is ALONE.
_ASPECTS = {
    "tokens": "tokens",
    "text": "text alone",
    "split": "split",
    "labels": "source, metadata, reference or score",
}
ALONE = 1 << len(_ASPECTS)  # the other version lacks the row
_MARKS = np.dtype([("id", np.uint64), *((name, np.uint32) for name in _ASPECTS)])


def aspects_of(change: int) -> tuple[str, ...]:
    return tuple(name for bit, name in enumerate(_ASPECTS) if change >> bit & 1)


def in_words(change: int) -> str:
    """The gravest way in which a changed row differs."""
    return _ASPECTS[aspects_of(change)[0]]


@dataclass(frozen=True)
class Side:
    """One version's published rows, in the shards that the other version lacks. Rows are numbered across the shards."""

    version: Version
    shards: list[File]
    changes: NDArray[np.uint8]  # for each row; 0 if it is the same in both versions

    @cached_property
    def starts(self) -> list[int]:
        """The number of each shard's first row, and then the count of rows."""
        return list(np.cumsum([0, *(shard.rows or 0 for shard in self.shards)]).tolist())

    def ids(self, chosen: NDArray[np.bool_]) -> list[str]:
        found = []
        for shard, own in zip(self.shards, np.split(chosen, self.starts[1:]), strict=False):
            if own.any():
                found += values(pa.concat_tables(listing(self.version, shard, ["id"]))["id"].filter(own))
        return found


@dataclass(frozen=True)
class Difference:
    """How the published rows of two versions differ. It takes a few bytes for each row, until ids are asked for."""

    old: Side
    new: Side
    partners: NDArray[np.int32]  # for each new row that is not ALONE, its number among the old rows

    @cached_property
    def counts(self) -> dict[str, int]:
        return {
            "added": int(np.sum(self.new.changes == ALONE)),
            "removed": int(np.sum(self.old.changes == ALONE)),
            "changed": int(np.sum(self._is_changed)),
        }

    @property
    def account(self) -> list[str]:
        added, removed, changed = self.counts.values()
        same = self.new.version.manifest.counts.published - added - changed
        lines = [f"{counted(added, 'row')} added, {removed:,} removed, {changed:,} changed, {same:,} the same."]
        ways = Counter[str]()
        for change, count in enumerate(np.bincount(self.new.changes[self._is_changed]).tolist()):
            if count:
                ways[in_words(change)] += count
        if ways:
            lines.append("Changed: " + "; ".join(f"{count:,} in their {way}" for way, count in ways.items()))
        return lines

    @cached_property
    def added(self) -> list[str]:
        return self.new.ids(self.new.changes == ALONE)

    @cached_property
    def removed(self) -> list[str]:
        return self.old.ids(self.old.changes == ALONE)

    @cached_property
    def changed(self) -> dict[str, tuple[str, ...]]:
        """By the row's id, in which of tokens, text, split and labels it differs."""
        changes = self.new.changes[self._is_changed].tolist()
        return dict(zip(self.new.ids(self._is_changed), map(aspects_of, changes), strict=True))

    @property
    def replaced(self) -> list[str]:
        """The changed rows that a trainer would read differently."""
        return [id_ for id_, aspects in self.changed.items() if aspects != ("labels",)]

    @property
    def _is_changed(self) -> NDArray[np.bool_]:
        return np.asarray((self.new.changes != 0) & (self.new.changes != ALONE))


def rows_between(old: Version, new: Version) -> Difference:
    """Compares the rows of two versions. A shard that both have is not read."""
    old_shards, new_shards = _shards_only_in(old, new), _shards_only_in(new, old)
    before, after = _marks(old, old_shards), _marks(new, new_shards)
    _, in_old, in_new = np.intersect1d(before["id"], after["id"], return_indices=True)
    changes = np.zeros(len(in_new), np.uint8)
    for bit, name in enumerate(_ASPECTS):
        changes[before[name][in_old] != after[name][in_new]] += 1 << bit
    old_changes = np.full(len(before), ALONE, np.uint8)
    old_changes[in_old] = changes
    new_changes = np.full(len(after), ALONE, np.uint8)
    new_changes[in_new] = changes
    partners = np.zeros(len(after), np.int32)
    partners[in_new] = in_old
    return Difference(Side(old, old_shards, old_changes), Side(new, new_shards, new_changes), partners)


def _shards_only_in(version: Version, other: Version) -> list[File]:
    theirs = {(file.sha256, file.split) for file in other.files("data/")}
    return [file for file in version.files("data/") if file.rows and (file.sha256, file.split) not in theirs]


def _marks(version: Version, shards: list[File]) -> NDArray[np.void]:
    checksums = ("tokens", "text", "labels")

    def of_shard(shard: File) -> NDArray[np.void]:
        listed = pa.concat_tables(listing(version, shard, ["id", *checksums]))
        marks = np.empty(len(listed), _MARKS)
        marks["id"] = hashes(listed["id"])
        marks["split"] = shard.split == "validation"
        for name in checksums:
            marks[name] = listed[name].to_numpy()
        return marks

    with ThreadPoolExecutor(4) as pool:
        return np.concatenate([np.empty(0, _MARKS), *pool.map(of_shard, shards)])


def settings_between(old: Manifest, new: Manifest) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each setting that differs, by its place in the recipe."""
    old_settings = _settings(old)
    new_settings = _settings(new)
    # A source that only one version has is one difference, and not one for each of its settings.
    in_both = old_settings["sources"].keys() & new_settings["sources"].keys()
    for sources in (old_settings["sources"], new_settings["sources"]):
        for label in sources.keys() - in_both:
            sources[label] = "listed"
    before = dict(_flattened("", old_settings))
    after = dict(_flattened("", new_settings))
    for place, code in new.functions.items():
        if place in old.functions:  # or else the function itself is new, or the old version doesn't tell its code
            before[f"{place}.code"] = old.functions[place]
            after[f"{place}.code"] = code
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}


def as_text(value: Any) -> str:
    """A setting's value."""
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def briefly(before: Any, after: Any) -> list[str]:
    """A setting's two values, each on part of a line. Long ones are shown from where they begin to differ."""
    texts = [json.dumps(as_text(value), ensure_ascii=False)[1:-1].replace('\\"', '"') for value in (before, after)]
    if max(map(len, texts)) <= _BRIEF_CHARS:
        return texts
    edits = (at for at, (old, new) in enumerate(zip(*texts, strict=False)) if old != new)
    start = max(0, next(edits, min(map(len, texts))) - _CHARS_BEFORE_AN_EDIT)
    end = start + _BRIEF_CHARS
    return [("..." if start else "") + text[start:end] + ("..." if text[end:] else "") for text in texts]


def _settings(manifest: Manifest) -> dict[str, Any]:
    recipe = full_recipe(manifest)
    recipe = Privacy(recipe).recipe(recipe)
    pairs = zip(manifest.sources, recipe["sources"], strict=True)
    sources = {summary.name: given | {"contents": summary.revision[:12]} for summary, given in pairs}
    found = {name: (manifest.model["parts"][name] or "")[:12] for name in _PARTS} | {"commit": manifest.model["commit"]}
    return recipe | {
        "sources": sources,
        "model": recipe["model"] | found,
        "epoch": manifest.epoch,
        "tracemill": manifest.tracemill,
    }


def _flattened(place: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flattened(f"{place}.{name}".lstrip("."), inner)
    else:
        yield place, value
