"""Commands that make and watch runs."""

from __future__ import annotations

import json
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracemill.airflow.connections import AirflowConnections
from tracemill.cli import versions
from tracemill.cli.terminal import passage, plain, say, table
from tracemill.cli.tune import print_tuning
from tracemill.errors import FatalError, UsageError

if TYPE_CHECKING:
    from tracemill.dataset.runs.results import Projection, Staged
    from tracemill.model.spec import ModelSpec
    from tracemill.steps.run import Run
    from tracemill.storage import Storage
    from tracemill.web.run_status import Progress, RunStatus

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

    from tracemill.dataset.runs.folder import RunFolder
    from tracemill.dataset.runs.settings import read_settings
    from tracemill.steps.pipeline import run_recipe
    from tracemill.steps.prepare import new_run_id
    from tracemill.storage import open_storage
    from tracemill.web.run_status import read_run_status

    run_id = new_run_id()
    outcome = run_recipe(loaded, AirflowConnections(), scheduled, trial, run_id=run_id)
    versions.show(f"{loaded.uri}/{outcome.folder}", rows=0, connection=loaded.output.connection)
    if outcome.note:
        say(f"\n{outcome.note}", "yellow")
    folder = RunFolder(open_storage(loaded.uri, loaded.output.connection, AirflowConnections()), run_id)
    if settings := read_settings(folder):
        _print_cost(read_run_status(folder, settings))


def _print_cost(status: RunStatus) -> None:
    if status.cost:
        say(f"\n{status.cost}\n{status.cost.limit}")
    if status.projection:
        _print_projection(status.projection)


def _print_projection(projection: Projection) -> None:
    say(f"\nThe full run: {projection}\n", "bold")
    lines = []
    for name, source in projection.sources.items():
        share = source.tokens / max(1, projection.tokens)
        lines.append([name, source.prompts, source.tokens_in_words, f"{share:.1%}", f"{source.truncated:.1%}"])
    table(["source", "prompts", "tokens", "share", "truncated"], lines)


def finish(recipe: RecipeFile) -> None:
    """End the current run early: store the replies in flight, free the GPUs, and publish what is finished."""
    from tracemill.dataset.runs.closing import close_run
    from tracemill.dataset.runs.results import Outcome, Plan
    from tracemill.steps.pipeline import finish_early
    from tracemill.web.run_status import read_run_status

    run = _current_run(recipe)
    if run is None:
        raise FatalError(f"{recipe} has not been run, so there is nothing to finish.")
    if outcome := run.folder.read("outcome.json", Outcome):
        say(f"Run {run.id} has finished already: {outcome.kind}, version {outcome.version}.")
    elif run.folder.read("plan.json", Plan) is None:
        close_run(run.folder, "`tracemill finish` was called")
        say(f"Run {run.id} is not planned yet. It will generate nothing, and publish what earlier runs have finished.")
    else:
        folder = finish_early(run).folder
        versions.show(f"{run.recipe.uri}/{folder}", rows=0, connection=run.recipe.output.connection)
        _print_cost(read_run_status(run.folder, run.settings))


def _current_run(recipe: Path) -> Run | None:
    from tracemill.recipe import load_recipe
    from tracemill.steps.run import current_run
    from tracemill.storage import open_storage

    loaded = load_recipe(recipe)
    connections = AirflowConnections()
    return current_run(open_storage(loaded.uri, loaded.output.connection, connections), connections)


def check(recipe: RecipeFile) -> None:
    """Dry run: sources, a rendered prompt, the launch command and the work left. Needs no GPU, writes nothing."""
    from tracemill.cli.launch import show_launch
    from tracemill.client.sessions import clamped
    from tracemill.recipe import load_recipe
    from tracemill.steps.plan import plan
    from tracemill.steps.prepare import prepare
    from tracemill.steps.stage import stage

    run = prepare(load_recipe(recipe), connections=AirflowConnections(), dry=True)
    staged = [stage(run, source.label) for source in run.recipe.sources]
    planned = plan(run)
    lines = []
    for source in staged:
        counts = planned.sources[source.source]
        figures = [counts.read, counts.duplicate, counts.filtered, counts.rejected, counts.selected]
        lines.append([source.source, ", ".join(source.shapes), *figures])
    say()
    table(["source", "shape", "read", "duplicate", "filtered", "rejected", "selected"], lines)
    for source in staged:
        _print_reading(run, source)
    _print_model(run.settings.model)

    context = run.settings.model.context
    refusals: list[str] = []
    with closing(run.servers()) as servers:
        if servers.launch:
            outlook = show_launch(servers)
            context, refusals = outlook.context or context, outlook.refusals
        else:
            say(f"Attach:   {', '.join(servers.urls)}")
    prompt_tokens = max(example.tokens or 1 for source in staged for example in source.reading.examples.values())
    if warning := clamped(run.recipe, context, prompt_tokens):
        say(warning, "yellow")
    left = sum(chunk.size for chunk in planned.chunks)
    selected = sum(counts.selected for counts in planned.sources.values())
    say(f"Work left: {left:,} of {selected:,} prompts, in {len(planned.chunks)} chunks. Output: {run.recipe.uri}")
    if refusals:
        raise FatalError("\n".join(refusals))


def _print_reading(run: Run, staged: Staged) -> None:
    """How the source's columns were read, and a prompt of each shape."""
    say(f"\nColumns of {staged.source}", "bold")
    say(f"  {staged.reading.account}")
    seen = "as the model sees it" if run.chat.template else "before the server renders it"
    for shape, example in staged.reading.examples.items():
        text = plain(example.text)
        text.highlight_words([word for word in run.chat.controls.ids if word in example.text], "cyan")
        text.highlight_words(run.chat.spec.markers or (), "reverse bold")
        facts = [shape]
        if example.tokens:
            facts.append(f"{example.tokens:,} tokens")
        if example.turns > 1:
            facts.append(f"the first of {example.turns} turns")
        passage(f"Prompt {example.source_id} of {staged.source}, {seen} ({', '.join(facts)})", text, most=2600)


def _print_model(model: ModelSpec) -> None:
    """The model's mode and sampling, and how single sources differ from them."""
    say(f"\nFamily:   {model.family}")
    arguments = f"; the template is given {json.dumps(model.template_kwargs)}" if model.template_kwargs else ""
    say(f"Replies:  {model.reasoning}{arguments}")
    say(f"Sampling: {', '.join(f'{name} {value}' for name, value in model.sampling.items())}")
    for source in model.modes:
        own = model.of(source)
        facts = [own.reasoning]
        if own.template_kwargs != model.template_kwargs:
            facts.append(f"the template is given {json.dumps(own.template_kwargs)}")
        facts += [f"{name} {value}" for name, value in own.sampling.items() if value != model.sampling[name]]
        say(f"In {source}: {'; '.join(facts)}")


def status(recipe: RecipeFile) -> None:
    """Progress of the current run, from storage."""
    from tracemill.web.run_status import read_run_status

    run = _current_run(recipe)
    if run is None:
        say(f"{recipe} has not been run yet.")
        return
    now = read_run_status(run.folder, run.settings)
    say(f"{run.recipe.name}, run {run.id}, started {run.settings.started:%Y-%m-%d %H:%M} UTC", "bold")
    if now.plan is None:
        say(f"{len(run.storage.list(run.folder.key('staged')))} of {len(run.recipe.sources)} sources are staged.")
        return

    overall = f"{_how_far(now.overall)}; {now.chunks_done} of {len(now.chunks)} chunks; {now.tokens:,} tokens"
    if now.tokens_per_second:
        overall += f", {now.tokens_per_second:,.0f} tokens/s"
    say(overall)
    for source in now.sources:
        say(f"  {source.label}: {_how_far(source)}")
    for chunk in now.chunks:
        if chunk.state not in ("done", "waiting"):
            say(f"  {chunk.label}: {_how_far(chunk)} ({chunk.state})")

    for server in now.servers:
        if server.trouble:
            say(f"{server.name} is down: {server.trouble}", "red")
    for wait in now.waits:
        say(wait, "yellow")
    for session in now.sessions:
        faults = [f"{each.name} {each.status}" for each in session.preflight if each.status in ("failed", "warning")]
        say(f"Server session {session.id} at {session.url}: preflight {', '.join(faults) or 'passed'}")
    if now.outcome:
        say(f"Outcome: {now.outcome.kind}, in {run.recipe.uri}/{now.outcome.folder}", "green")
    else:
        for error in now.errors:
            say(error, "red")
    _print_cost(now)
    if now.tuning:
        print_tuning(now.tuning)


def _how_far(progress: Progress) -> str:
    from tracemill.dataset.runs.figures import duration

    text = f"{progress.done:,} of {progress.total:,} done"
    if progress.seconds_left:
        text += f", about {duration(progress.seconds_left)} left"
    return text


def discard(session: SessionId, recipe: SessionsRecipe = None) -> None:
    """Retire what a bad server session produced, so that the next run generates it again."""
    from tracemill.dataset import journal

    count = journal.retire(_data_set_of(session, recipe), session)
    say(f"Retired session {session} and its {count:,} generations. The next run generates them again.")
    say("Versions that are published already do not change.")


def accept(session: SessionId, recipe: SessionsRecipe = None) -> None:
    """Let a server that was refused as another model add to the data set all the same."""
    from tracemill.dataset import makers

    difference = makers.accept(_data_set_of(session, recipe), session)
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
