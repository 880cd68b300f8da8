"""Commands that make and watch runs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracemill.airflow.connections import AirflowConnections
from tracemill.cli.scripting import AsJson, output_kept_clear, print_json
from tracemill.cli.terminal import say
from tracemill.errors import FatalError, UsageError
from tracemill.wording import counted

if TYPE_CHECKING:
    from tracemill.storage import Storage

RecipeFile = Annotated[Path, typer.Argument(metavar="RECIPE", help="A recipe's YAML file.")]
SessionId = Annotated[str, typer.Argument(help="A server session, as `status` and the manifest name it.")]
SessionsRecipe = Annotated[Path | None, typer.Option(help="Needed on a host that did not open the session.")]


def run(
    recipe: RecipeFile,
    scheduled: Annotated[
        bool, typer.Option("--scheduled", help="For cron: top sources up, and guard against redoing work.")
    ] = False,
    trial: Annotated[
        int | None, typer.Option(min=1, help="Only this many rows of each source; project the rest.")
    ] = None,
) -> None:
    """The DAG's steps in one process, without Airflow. Run again to resume."""
    from tracemill.recipe import load_recipe

    loaded = load_recipe(recipe)  # before the slow imports, so that a wrong recipe is refused at once

    from tracemill.cli.live import run_shown
    from tracemill.cli.results.ran import run

    run(loaded, AirflowConnections(), scheduled=scheduled, trial=trial, shown=run_shown).print()


def finish(recipe: RecipeFile) -> None:
    """End the current run early: store the replies in flight, free the GPUs, and publish what is finished."""
    from tracemill.cli.results.ran import result_of
    from tracemill.dataset.runs.closing import close_run
    from tracemill.dataset.runs.results import Outcome, Plan
    from tracemill.recipe import load_recipe
    from tracemill.steps.pipeline import finish_early
    from tracemill.steps.run import current_run
    from tracemill.storage import open_storage

    loaded = load_recipe(recipe)
    connections = AirflowConnections()
    run = current_run(open_storage(loaded.uri, loaded.output.connection, connections), connections)
    if run is None:
        raise FatalError(f"{recipe} has not been run, so there is nothing to finish.")
    if outcome := run.folder.read("outcome.json", Outcome):
        say(f"Run {run.id} has finished already: {outcome.kind}, version {outcome.version}.")
    elif run.folder.read("plan.json", Plan) is None:
        close_run(run.folder, "`tracemill finish` was called")
        say(f"Run {run.id} is not planned yet. It will generate nothing, and publish what earlier runs have finished.")
    else:
        result_of(run.recipe, connections, run.folder, finish_early(run)).print()


def check(recipe: RecipeFile, as_json: AsJson = False) -> None:
    """Dry run: sources, a rendered prompt, the launch command and the work left. Needs no GPU, writes nothing."""
    from tracemill.recipe import load_recipe

    loaded = load_recipe(recipe)

    from tracemill.cli.results.checked import check

    with output_kept_clear():
        checked = check(loaded, AirflowConnections())
    if as_json:
        print_json(checked.as_dict())
    else:
        checked.print()
    if checked.refusals:
        raise typer.Exit(1)


def status(recipe: RecipeFile, as_json: AsJson = False) -> None:
    """The current run's phase and progress, from storage."""
    from tracemill.cli.results.status import status
    from tracemill.recipe import load_recipe

    with output_kept_clear():
        now = status(load_recipe(recipe), AirflowConnections())
    if as_json:
        print_json(now.as_dict())
    else:
        now.print()


def discard(session: SessionId, recipe: SessionsRecipe = None) -> None:
    """Retire what a bad server session produced, so that the next run generates it again."""
    from tracemill.dataset import journal

    count = journal.retire(_data_set_of(session, recipe), session)
    say(f"Retired session {session} and its {counted(count, 'generation')}. The next run generates them again.")
    say("Versions that are published already do not change.")


def accept(session: SessionId, recipe: SessionsRecipe = None) -> None:
    """Let a server that was refused as another model add to the data set all the same."""
    from tracemill.dataset import imports, makers

    difference = makers.accept(_data_set_of(session, recipe), session)
    if imports.is_import(session):
        say(f"The replies of {session} may now be published, though {difference}. The card will say so.")
        return
    say(f"Servers like that of session {session} may now add replies, though {difference}.")
    say("The manifest and the card will say so. Replies that were begun on the other servers start again on these.")


def _data_set_of(session: str, recipe: Path | None) -> Storage:
    from tracemill.dataset.sessions import session_ids, where_session_was
    from tracemill.recipe import load_recipe
    from tracemill.storage import open_storage

    if recipe:
        loaded = load_recipe(recipe)
        uri = loaded.uri
        connection = loaded.output.connection
    elif ref := where_session_was(session):
        uri = ref["uri"]
        connection = ref["connection"]
    else:
        raise UsageError(f"This host knows no session {session}. Name its recipe with --recipe.")
    storage = open_storage(uri, connection, AirflowConnections())
    known = session_ids(storage)
    if session not in known:
        raise UsageError(f"{uri} has no session {session}. It has: {', '.join(known) or 'none'}.")
    return storage
