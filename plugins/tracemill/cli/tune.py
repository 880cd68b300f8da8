"""`tracemill tune`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from tracemill.airflow.connections import AirflowConnections
from tracemill.cli.runs import RecipeFile
from tracemill.cli.scripting import AsJson, output_kept_clear, print_json
from tracemill.cli.terminal import say, table
from tracemill.errors import FatalError, UsageError

if TYPE_CHECKING:
    from tracemill.dataset.runs.tuning import Tuning


def tune(
    recipe: RecipeFile,
    time: Annotated[str, typer.Option(help="How long to go on, with the servers' starts: 20m, 1h.")] = "1h",
    as_json: AsJson = False,
) -> None:
    """Compare launch settings on the recipe's own work. The replies count towards the next run."""
    from pydantic import TypeAdapter, ValidationError

    from tracemill.recipe import load_recipe
    from tracemill.recipe.fields import Seconds

    try:
        seconds = TypeAdapter(Seconds).validate_python(time)
    except ValidationError:
        raise UsageError(f"--time {time} is not a duration. Write one such as 20m or 1h.") from None
    loaded = load_recipe(recipe)

    import msgspec

    from tracemill.steps.tune import tune_recipe

    with output_kept_clear():
        tuning = tune_recipe(loaded, seconds, AirflowConnections())
    if as_json:
        best = tuning.ranked[0].number if tuning.ranked else None
        print_json({"best": best, **msgspec.to_builtins(tuning)})
    else:
        print_tuning(tuning)
    if not tuning.ranked:
        raise FatalError(f"No setting was measured: {tuning.ended}.")


def print_tuning(tuning: Tuning) -> None:
    say()
    if tuning.rows:
        table(tuning.header, tuning.rows)
    for note in tuning.notes:
        say(note)
    if tuning.lines:
        say("\nFor the best setting, put these keys in the recipe, in place of those of the same names:\n", "bold")
        say(tuning.lines.rstrip())
