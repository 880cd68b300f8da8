"""What has become of a recipe's file since a run began. A run keeps its settings, so only a new run gets an edit."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tracemill.errors import UsageError
from tracemill.recipe.form import apply_form
from tracemill.recipe.load import load_recipe
from tracemill.recipe.names import require_known_names
from tracemill.recipe.schema import Recipe

_NO_PART_OF_A_RUN = ("schedule", "retention.")
_TUNED = ("server.launch", "generate.concurrency")


@dataclass(frozen=True)
class Edits:
    keys: list[str] = field(default_factory=list)  # whose values have changed
    refusal: str = ""  # why a run with the same form would now fail at once


def edits_since(began_with: Recipe | None, path: Path, form: Mapping[str, Any]) -> Edits:
    """`began_with` has the form's values in it. Without it, as for a run that was refused, no key has changed."""
    try:
        today, choices = apply_form(load_recipe(path), form)
        require_known_names(today)
    except UsageError as error:
        return Edits(refusal=str(error))
    if began_with is None:
        return Edits()
    ignored = (*_NO_PART_OF_A_RUN, *_TUNED) if choices.tune_seconds else _NO_PART_OF_A_RUN
    return Edits([key for key in _changed(began_with.stored(), today.stored()) if not key.startswith(ignored)])


def _changed(before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    for name, value in now.items():
        if isinstance(value, dict):
            yield from (f"{name}.{key}" for key in value if value[key] != before[name][key])
        elif value != before[name]:
            yield name
