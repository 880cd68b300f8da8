"""What sets one version apart from another: its rows, and its settings."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import pydantic

from tracemill.dataset.versions.manifest import Manifest
from tracemill.dataset.versions.reader import Version
from tracemill.recipe import Recipe

_LABELS = ("source", "source_id", "metadata", "reference", "score")
_PARTS = ("weights", "config", "tokenizer", "template", "flags")


class _Marks(NamedTuple):
    tokens: bytes
    text: bytes
    split: str | None
    labels: bytes


@dataclass(frozen=True)
class Difference:
    """Of the published rows, by their ids."""

    added: list[str]
    removed: list[str]
    changed: dict[str, tuple[str, ...]]  # in which of tokens, text, split and labels
    unchanged: int

    @property
    def replaced(self) -> list[str]:
        """Those that a trainer would read differently."""
        return [id_ for id_, kinds in self.changed.items() if kinds != ("labels",)]


def rows_between(old: Version, new: Version) -> Difference:
    """A shard that both have is not read."""
    common = set.intersection(*({(file.sha256, file.split) for file in each.files("data/")} for each in (old, new)))
    before, after = (dict(_marks(version, common)) for version in (old, new))
    changed = {
        id_: tuple(name for name, a, b in zip(_Marks._fields, before[id_], marks, strict=True) if a != b)
        for id_, marks in after.items()
        if before.get(id_, marks) != marks
    }
    added, removed = [id_ for id_ in after if id_ not in before], [id_ for id_ in before if id_ not in after]
    return Difference(added, removed, changed, new.manifest.counts.published - len(added) - len(changed))


def _marks(version: Version, skipped: set[tuple[str, str | None]]) -> Iterator[tuple[str, _Marks]]:
    for file in (file for file in version.files("data/") if (file.sha256, file.split) not in skipped):
        for batch in version.table(file).to_batches(500):
            rows = batch.drop_columns(["input_ids", "loss_mask", "messages"]).to_pylist()
            for row, ids, mask in zip(rows, batch["input_ids"], batch["loss_mask"], strict=True):
                tokens = _short(ids.values.to_numpy().tobytes() + mask.values.to_numpy().tobytes())
                text, labels = (
                    _short(msgspec.json.encode(list(map(row.get, names))))
                    for names in (("reasoning", "content"), _LABELS)
                )
                yield row["id"], _Marks(tokens, text, file.split, labels)


def _short(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:8]


def settings_between(old: Manifest, new: Manifest) -> dict[str, tuple[Any, Any]]:
    """By their place in the recipe. A source that only one has is one entry."""
    both = [_settings(old), _settings(new)]
    for label in both[0]["sources"].keys() ^ both[1]["sources"].keys():
        for settings in (settings for settings in both if label in settings["sources"]):
            settings["sources"][label] = "listed"
    before, after = (dict(_flattened("", settings)) for settings in both)
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}


def _settings(manifest: Manifest) -> dict[str, Any]:
    recipe = manifest.recipe
    with suppress(pydantic.ValidationError):  # this fills in the keys that its release didn't have
        recipe = Recipe.model_validate(recipe).stored()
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
