"""Commands for the servers that tracemill launches, on this host and on others."""

from __future__ import annotations

import shlex
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from tracemill.airflow.connections import AirflowConnections
from tracemill.cli.runs import RecipeFile
from tracemill.cli.terminal import say
from tracemill.errors import FatalError, TracemillError, UsageError
from tracemill.wording import counted

if TYPE_CHECKING:
    from tracemill.launch.agent.slurm import Job
    from tracemill.launch.host_refs import HostRef
    from tracemill.launch.inventory import Inventory, LaunchedProcess
    from tracemill.launch.reach.hosts import Host

R = TypeVar("R")

app = typer.Typer(help="Start, inspect and stop the SGLang servers that tracemill launches.", no_args_is_help=True)

Which = Annotated[
    Path | None, typer.Argument(metavar="[RECIPE]", help="Only the servers of this recipe's model, on its hosts.")
]

_BY_HAND = "`tracemill server start`"
_HOW_TO_FORGET = "If a host is gone for good, `tracemill server stop --force` forgets it, and stops all other servers."
_FORGOTTEN = "Hosts that could not be reached are now forgotten. `tracemill server stop RECIPE` still reaches them."


@app.command()
def start(recipe: RecipeFile) -> None:
    """Launch the recipe's servers, preflight them, and leave them up until `server stop`. Runs adopt them."""
    from tracemill.launch.host_refs import host_refs_of
    from tracemill.recipe import load_recipe
    from tracemill.steps.prepare import prepare
    from tracemill.steps.serve import check_servers, starting, stop_server

    loaded = load_recipe(recipe)
    if loaded.server.launch is None:
        raise UsageError(f"{recipe} attaches to a server, so there is none to start. Give it server.launch.")
    run = prepare(loaded, connections=AirflowConnections(), dry=True)
    try:
        sessions = check_servers(run, threading.Event(), keep_for=_BY_HAND)
    finally:
        stop_server(starting(_BY_HAND), host_refs_of(loaded.server.launch), run.connections)
    for session in sessions:
        say(f"{loaded.model.path} is served at {session.url}")
    command = shlex.join(["tracemill", "server", "key", str(recipe)])
    say(f"Requests need the header `Authorization: Bearer KEY`, where KEY is what `{command}` prints.")


@app.command()
def key(recipe: Which = None) -> None:
    """Print the API key of the running servers. If they have several, each follows its server's name."""
    found, errors = _at_each(recipe, lambda inventory: inventory.processes)
    with_key = [process for processes in found for process in processes if process.report.api_key]
    keys = {process.report.api_key for process in with_key}
    if len(keys) == 1:
        say(f"{with_key[0].report.api_key}")
    else:
        for process in with_key:
            say(f"{process.title_with_url}: {process.report.api_key}")
    _complain(errors)
    if not keys:
        raise FatalError("No server is running. Start one with `tracemill server start RECIPE`.")


@app.command()
def status(recipe: Which = None) -> None:
    """Each server's state, address and users, and each Slurm job's."""
    found, errors = _at_each(recipe, lambda inventory: inventory)
    for inventory in found:
        for job in inventory.jobs:
            _show_job(job)
        for process in inventory.processes:
            _show_process(process)
    if not errors and not any(inventory.active for inventory in found):
        say("No server is running.")
    _complain(errors)


def _show_job(job: Job) -> None:
    from tracemill.dataset.runs.figures import duration

    line = f"{job.model}: Slurm job {job.id} is {job.state.lower()}"
    if job.state == "PENDING":
        line += f" for {duration(job.waited)} ({job.reason})"
    say(line, "bold")


def _show_process(process: LaunchedProcess) -> None:
    from tracemill.launch.agent.claims import titles

    report = process.report
    state = process.state
    if report.running:
        pid = state.server.pid if state.server else "none yet"
        say(f"{process.title}: {state.phase} at {state.command.url}", "bold")
        say(f"  pid {pid}, {counted(state.restarts, 'restart')}, used by {titles(report.claims) or 'nothing'}")
        if state.image:
            say(f"  from {state.image}, in {state.engine}")
    elif state.error:
        say(f"{process.title}: failed. {state.error.splitlines()[0]}", "red")
    else:
        return
    say(f"  log: {report.log}")


@app.command()
def logs(recipe: Which = None, lines: Annotated[int, typer.Option("--lines", "-n", min=1)] = 100) -> None:
    """The end of each running server's log, or else of the one that was written last."""
    found, errors = _at_each(recipe, lambda inventory: inventory.logs(lines))
    every = [log for each in found for log in each]
    shown = [log for log in every if log.running] or sorted(every, key=lambda log: log.written)[-1:]
    for log in shown:
        if len(shown) > 1:
            say(log.title, "bold")
        say(log.tail)
    _complain(errors)
    if not shown:
        raise FatalError("No such server has been started from this host.")


@app.command()
def stop(
    recipe: Which = None,
    force: Annotated[
        bool, typer.Option("--force", help="Stop them even while chunks use them, and forget hosts that are gone.")
    ] = False,
) -> None:
    """Stop the servers, and make sure that their processes are gone and their ports free."""
    stopped, errors = _at_each(recipe, lambda inventory: inventory.stop(force), forget_unreached=force)
    if not errors and not any(stopped):
        say("No server is running.")
    _complain(errors)


def _at_each(
    recipe: Path | None, work: Callable[[Inventory], R], forget_unreached: bool = False
) -> tuple[list[R], list[TracemillError]]:
    """Do the work on this host and the recipe's. Without a recipe, on all where we may have left a server.

    Returns the results from the hosts where it succeeded, and what went wrong.
    """
    from tracemill.launch.host_refs import THIS_HOST, at_each, forget, host_refs_of, remembered
    from tracemill.launch.inventory import inventory
    from tracemill.recipe import load_recipe

    loaded = load_recipe(recipe) if recipe else None
    model = loaded.model.path if loaded else None
    remote = host_refs_of(loaded.server.launch) if loaded else remembered()
    reached: list[HostRef] = []
    errors: list[TracemillError] = []

    def at(ref: HostRef, host: Host) -> R:
        with inventory(ref, host, model) as found:
            reached.append(ref)
            errors.extend(map(FatalError, found.refusals))
            return work(found)

    results = []
    for result in at_each([THIS_HOST, *remote], AirflowConnections(), at):
        if isinstance(result, TracemillError):
            errors.append(result)
        else:
            results.append(result)
    unreached = [ref for ref in remote if ref not in reached]
    if unreached and not loaded:
        if forget_unreached:
            for ref in unreached:
                forget(ref)
        errors.append(TracemillError(_FORGOTTEN if forget_unreached else _HOW_TO_FORGET))
    return results, errors


def _complain(errors: list[TracemillError]) -> None:
    if errors:
        raise FatalError("\n".join(map(str, errors)))
