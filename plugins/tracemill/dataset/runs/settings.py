"""What a run freezes when it begins. Staging adds only the modes that its rows ask for."""

import json
import os
from collections.abc import Collection
from datetime import datetime
from importlib.metadata import version
from typing import Any

import msgspec
import pydantic

from tracemill.dataset.runs.folder import RunFolder
from tracemill.digest import digest
from tracemill.errors import FatalError, UsageError
from tracemill.model.spec import Mode, ModelSpec, mode_name
from tracemill.recipe import Recipe
from tracemill.recipe.names import require_known_names
from tracemill.storage import Missing, documents


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    run: str
    started: datetime
    recipe: dict[str, Any]
    model: ModelSpec
    epoch: int
    scheduled: bool
    limits: dict[str, int | None]  # by source, with top-ups counted in
    trial: int | None  # rows of each source
    # A reply that was keyed with one of these counts too, if its prompt is what today's arguments give.
    earlier_kwargs: list[dict[str, Any]] = []
    release: str | None = None  # of the tracemill that began the run
    withheld: list[str] = []  # the places in `recipe` whose values are masked
    announces: bool = False  # its version is to get an asset event
    earlier_kwargs_by_source: dict[str, list[dict[str, Any]]] = {}  # by the names in `model.modes`
    generate_only: list[str] = []  # sources; the others keep the replies that they have
    overrides: dict[str, tuple[Any, Any]] = {}  # the recipe's value and this run's, by the trigger form's field
    tune_seconds: float | None = None  # for trying launch settings, after which `recipe` has the best

    def generates(self, source: str) -> bool:
        return not self.generate_only or source in self.generate_only

    def earlier_kwargs_of(self, mode: str) -> list[dict[str, Any]]:
        return self.earlier_kwargs_by_source.get(mode, self.earlier_kwargs)

    def modes_of(self, source: str) -> list[str]:
        """The names of the modes that a source's prompts may have. A source's label has no space."""
        return [source, *(name for name in self.model.modes if name.startswith(f"{source} "))]

    def with_modes(self, source: str, by_arguments: dict[str, Mode]) -> "Settings":
        """These settings, with the modes of a source's rows that have template arguments of their own."""
        modes = dict(self.model.modes)
        earlier = dict(self.earlier_kwargs_by_source)
        for arguments, mode in by_arguments.items():
            name = mode_name(source, arguments)
            modes[name] = mode
            had = (dict(sorted((kwargs | json.loads(arguments)).items())) for kwargs in self.earlier_kwargs_of(source))
            earlier[name] = list({digest(kwargs): kwargs for kwargs in had if kwargs != mode.template_kwargs}.values())
        model = msgspec.structs.replace(self.model, modes=dict(sorted(modes.items())))
        return msgspec.structs.replace(self, model=model, earlier_kwargs_by_source=earlier)


def read_settings(folder: RunFolder) -> Settings | None:
    """Refuses settings that this release doesn't know: a worker that passed over one would make the wrong rows."""
    key = folder.key("settings.json")
    where = f"{folder.storage.uri}/{key}"
    try:
        content = documents.content_of(folder.storage.get(key), where)
    except Missing:
        return None
    try:
        settings = msgspec.convert(content, Settings)
        Recipe.model_validate(settings.recipe)
        return settings
    except pydantic.ValidationError as error:
        unknown = ", ".join(".".join(map(str, problem["loc"])) for problem in error.errors())
    except (msgspec.ValidationError, UsageError) as error:
        unknown = str(error)
    if release := content.get("release"):
        raise _needs_release(folder.id, release, unknown)
    raise documents.damaged(where, f"its settings can't be used ({unknown})")


def require_runnable(settings: Settings, checks: Collection[str]) -> None:
    """Raise unless this release can perform the run's steps. `checks`: the names of the built-in checks."""
    if not settings.model.defaults:  # the sign of a run whose staged prompts lack today's columns
        raise FatalError(
            f"An earlier release of tracemill began run {settings.run}, and this one can't go on with it. Start a new "
            "run, which keeps what has been generated."
        )
    try:
        require_known_names(Recipe.model_validate(settings.recipe), checks)
    except UsageError as error:
        raise _needs_release(settings.run, settings.release, str(error)) from None


def _needs_release(run: str, release: str | None, unknown: str) -> FatalError:
    return FatalError(
        f"Run {run} has settings that tracemill {version('tracemill')} on {os.uname().nodename} doesn't know "
        f"({unknown}). Install tracemill {release} there, which began the run."
    )
