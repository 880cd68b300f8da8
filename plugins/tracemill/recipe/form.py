"""What one run may change of its recipe. Nothing here can execute: no interpreter, flag, path or code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field, ValidationError

from tracemill.errors import UsageError, suggestion
from tracemill.recipe.fields import Count, Section
from tracemill.recipe.load import problems_in
from tracemill.recipe.schema import Recipe

SAMPLING = ("temperature", "top_p", "max_new_tokens", "seed", "samples")
# Airflow's form sends every field, and null for an empty one. It sends this too, which a call of the API doesn't.
FROM_THE_FORM = "empty_fields_follow_the_recipe"


class Form(Section):
    sources: list[str] | None = Field(default=None, min_length=1)
    generate_only: list[str] | None = Field(default=None, min_length=1)
    trial_rows: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    max_new_tokens: int | None = None
    seed: int | None = None
    samples: int | None = None
    refresh: Literal["new", "all"] | None = None
    budget_hours: float | None = None
    budget_tokens: int | None = None
    empty_fields_follow_the_recipe: bool = False


@dataclass(frozen=True)
class Choices:
    """What sets one run apart from its recipe."""

    trial: int | None = None  # rows of each source
    generate_only: Sequence[str] = ()  # the other sources keep the replies that they have
    overrides: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # the recipe's value and the run's, by field


def recipe_values(recipe: Recipe) -> dict[str, Any]:
    """By the form's field that overrides each."""
    return {
        "sources": [source.label for source in recipe.sources],
        "refresh": recipe.refresh,
        **{name: getattr(recipe.sampling, name) for name in SAMPLING},
        "budget_hours": recipe.budget.time and recipe.budget.time / 3600,
        "budget_tokens": recipe.budget.tokens,
    }


def apply_form(recipe: Recipe, values: Mapping[str, Any]) -> tuple[Recipe, Choices]:
    """The recipe for this run, and how it differs."""
    if values.get(FROM_THE_FORM) is True:
        values = {name: value for name, value in values.items() if value not in (None, [], "")}
    try:
        form = Form.model_validate(values)
        changed = Recipe.model_validate(_overridden(recipe, form))
    except ValidationError as error:
        root = Form if error.title == "Form" else Recipe
        raise UsageError(f"The trigger form is not valid:\n{problems_in(error, root)}") from None
    before, after = recipe_values(recipe), recipe_values(changed)
    _require_among(form.generate_only, after["sources"])
    if form.generate_only and form.trial_rows:
        raise UsageError("A trial samples every source of its run. To try only some, use `sources` instead.")
    overrides = {name: (before[name], value) for name, value in after.items() if value != before[name]}
    return changed, Choices(form.trial_rows, form.generate_only or (), overrides)


def _overridden(recipe: Recipe, form: Form) -> dict[str, Any]:
    labels, content, sent = [source.label for source in recipe.sources], recipe.stored(), form.model_fields_set
    _require_among(form.sources, labels)
    content["sources"] = [s for s, n in zip(content["sources"], labels, strict=True) if n in (form.sources or labels)]
    content["sampling"] |= form.model_dump(include=set(SAMPLING), exclude_none=True)
    # For these, null means the model's own value or no budget. A field that was not sent means the recipe's.
    content["sampling"] |= {name: getattr(form, name) for name in ("temperature", "top_p") if name in sent}
    content["refresh"] = form.refresh or recipe.refresh
    if "budget_hours" in sent:
        content["budget"]["time"] = form.budget_hours * 3600 if form.budget_hours else None
    if "budget_tokens" in sent:
        content["budget"]["tokens"] = form.budget_tokens or None
    return content


def _require_among(names: list[str] | None, labels: list[str]) -> None:
    for name in set(names or ()) - set(labels):
        raise UsageError(f"The trigger form names the unknown source {name!r}. {suggestion(name, labels)}")
