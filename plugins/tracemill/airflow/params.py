"""The trigger form's fields. All begin empty, so that a form in an old browser tab can't undo a recipe edit."""

from collections.abc import Iterable, Mapping
from typing import Any

from airflow.sdk import Param

from tracemill.recipe import Recipe
from tracemill.recipe.form import Form, recipe_values

_AGAIN = "A change generates every reply again."
_BUDGET = "publish what is finished. 0 lifts the recipe's limit."


def form_in(conf: Mapping[str, Any] | None, dags_params: Iterable[str]) -> dict[str, Any]:
    """A DAG of the user's own may have more params than our form."""
    foreign = set(dags_params) - set(Form.model_fields)
    return {name: value for name, value in (conf or {}).items() if name not in foreign}


def form_params(recipe: Recipe) -> dict[str, Param]:
    now = recipe_values(recipe)

    def field(kind: str, title: str, description: str, **schema: Any) -> Param:
        # Airflow's box for numbers starts again at each comma, so a number is typed as text, which `Form` reads.
        # A field of several types gets a box of one line only if it has examples.
        kinds = ["string", kind] if kind in ("integer", "number") else [kind]
        return Param(None, description, type=[*kinds, "null"], title=title, **schema)

    def sources(title: str, description: str, **schema: Any) -> Param:
        # No enum: every task holds its run's form against today's fields, so renaming a source would fail them.
        return field("array", title, description, examples=now["sources"], items={"type": "string"}, **schema)

    def override(name: str, kind: str, title: str, description: str, **schema: Any) -> dict[str, Param]:
        value = now[name]
        if value is None:
            value = "not set"
        elif kind == "number":
            value = f"{value:g}"
        elif kind == "integer":
            value = f"{value:,}"
        empty = f"Empty: as in the recipe ({value} when this page was loaded)."
        return {name: field(kind, title, f"{description} {empty}", **schema)}

    sampling = {"section": "Sampling"}
    budget = {"section": "Budget", "minimum": 0}
    trial = "Empty: a full run. A trial projects the full run's cost, counts towards it, and never becomes the latest."
    if recipe.schedule:
        trial += " Unpausing this DAG for it also turns its schedule on, from the next slot."
    return {
        "trial_rows": field("integer", "Trial: rows of each source", trial, minimum=1, examples=["10", "50"]),
        "tune_hours": field(
            "number",
            "Tune first: hours",
            "Try other launch settings for so long, on this run's own prompts. The run then goes on with the best.",
            exclusiveMinimum=0,
            examples=["0.5", "1"],
        ),
        "generate_only": sources(
            "Generate only these sources", "The version keeps the rows that the others have. Empty: all sources."
        ),
        **override(
            "refresh",
            "string",
            "Refresh",
            "new: only prompts that have no reply yet. all: fresh samples of every prompt.",
            enum=[None, "new", "all"],
            values_display={"null": "As in the recipe"},
        ),
        **override("temperature", "number", "Temperature", _AGAIN, minimum=0, examples=["0", "0.6", "1"], **sampling),
        **override("top_p", "number", "Top p", _AGAIN, exclusiveMinimum=0, maximum=1, examples=["0.95"], **sampling),
        **override(
            "max_new_tokens",
            "integer",
            "Most new tokens",
            "Raising it continues only the truncated replies.",
            minimum=1,
            examples=["16,384", "32,768"],
            **sampling,
        ),
        **override("seed", "integer", "Seed", _AGAIN, examples=["1"], **sampling),
        **override("samples", "integer", "Samples", "Replies to each prompt.", minimum=1, examples=["4"], **sampling),
        **override("budget_hours", "number", "Hours", f"After this long, {_BUDGET}", examples=["0.5", "8"], **budget),
        **override(
            "budget_tokens",
            "integer",
            "Generated tokens",
            f"After this many, {_BUDGET}",
            examples=["50,000,000", "1.5B"],
            **budget,
        ),
        "sources": sources(
            "Publish only these sources",
            "The rows of all other sources are LEFT OUT of the new version. It becomes the latest, and the DAGs that "
            "train on it start. Empty: all sources.",
            section="Drop sources from the version",
        ),
    }
