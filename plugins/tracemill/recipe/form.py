"""What one run may change of its recipe. Nothing here can execute: no interpreter, flag, path or code."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field, ValidationError, field_validator

from tracemill.errors import UsageError, suggestion
from tracemill.recipe.fields import Count, Section, WholeNumber
from tracemill.recipe.load import problems_in
from tracemill.recipe.schema import Recipe

SAMPLING = ("temperature", "top_p", "max_new_tokens", "seed", "samples")
_EMPTY: tuple[object, ...] = (None, [], "")  # what Airflow's form sends for a field that was left empty


class Form(Section):
    """The trigger form, or the `conf` of a call to Airflow's API. An empty field means the recipe's value."""

    sources: list[str] | None = None
    generate_only: list[str] | None = None
    trial_rows: Count | None = None
    tune_hours: float | None = Field(default=None, gt=0)
    temperature: float | None = None
    top_p: float | None = None
    max_new_tokens: WholeNumber | None = None
    seed: WholeNumber | None = None
    samples: WholeNumber | None = None
    refresh: Literal["new", "all"] | None = None
    budget_hours: float | None = Field(default=None, ge=0)
    budget_tokens: WholeNumber | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _empty_is_none(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = value.strip()
        return None if value in _EMPTY else value

    @field_validator("tune_hours", "temperature", "top_p", "budget_hours", mode="before")
    @classmethod
    def _plain_decimal(cls, value: Any) -> Any:
        """A comma is refused, since 1,500 is one and a half to some people."""
        if isinstance(value, str) and not re.fullmatch(r"\s*(-?\d*\.?\d+)?\s*", value):
            raise ValueError(f"{value!r} is not a plain number; write it as 2 or 0.5")
        return value


@dataclass(frozen=True)
class Choices:
    """What sets one run apart from its recipe."""

    trial: int | None = None  # rows of each source
    generate_only: Sequence[str] = ()  # the other sources keep the replies that they have
    overrides: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # the recipe's value and the run's, by field
    tune_seconds: float | None = None


def recipe_values(recipe: Recipe) -> dict[str, Any]:
    """The recipe's own values, by the name of the form's field that overrides each."""
    return {
        "sources": [source.label for source in recipe.sources],
        "refresh": recipe.refresh,
        **{name: getattr(recipe.sampling, name) for name in SAMPLING},
        "budget_hours": recipe.budget.time and recipe.budget.time / 3600,
        "budget_tokens": recipe.budget.tokens,
    }


def apply_form(recipe: Recipe, values: Mapping[str, Any]) -> tuple[Recipe, Choices]:
    """The recipe for this run, and how it differs from the recipe in the file."""
    try:
        form = Form.model_validate(values)
        changed = Recipe.model_validate(_overridden(recipe, form))
    except ValidationError as error:
        root = Form if error.title == "Form" else Recipe
        raise UsageError(f"The trigger form is not valid:\n{problems_in(error, root)}") from None
    before = recipe_values(recipe)
    after = recipe_values(changed)
    _require_among(form.generate_only, after["sources"])
    if form.generate_only and form.trial_rows:
        raise UsageError("A trial samples every source of its run. To try only some, use `sources` instead.")
    if form.tune_hours and form.trial_rows:
        raise UsageError("A trial has too few prompts to tune on. To keep a tuned run short, give it a budget instead.")
    overrides = {name: (before[name], value) for name, value in after.items() if value != before[name]}
    return changed, Choices(
        trial=form.trial_rows,
        generate_only=form.generate_only or (),
        overrides=overrides,
        tune_seconds=form.tune_hours and form.tune_hours * 3600,
    )


def _overridden(recipe: Recipe, form: Form) -> dict[str, Any]:
    content = recipe.stored()
    if form.sources:
        labels = [source.label for source in recipe.sources]
        _require_among(form.sources, labels)
        by_label = dict(zip(labels, content["sources"], strict=True))
        content["sources"] = [source for label, source in by_label.items() if label in form.sources]
    content["sampling"] |= form.model_dump(include=set(SAMPLING), exclude_none=True)
    content["refresh"] = form.refresh or recipe.refresh
    # A budget of 0 lifts the recipe's limit.
    if form.budget_hours is not None:
        content["budget"]["time"] = form.budget_hours * 3600 or None
    if form.budget_tokens is not None:
        content["budget"]["tokens"] = form.budget_tokens or None
    return content


def _require_among(names: list[str] | None, labels: list[str]) -> None:
    for name in names or ():
        if name not in labels:
            raise UsageError(f"The trigger form names the unknown source {name!r}. {suggestion(name, labels)}")
