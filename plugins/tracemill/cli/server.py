"""Commands for the servers that tracemill launches on this host."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracemill.airflow.connections import AirflowConnections
from tracemill.cli.runs import RecipeFile
from tracemill.cli.terminal import say
from tracemill.errors import FatalError, UsageError

if TYPE_CHECKING:
    from tracemill.servers.host.folder import ServerFolder, State

app = typer.Typer(help="Start, inspect and stop this host's SGLang servers.", no_args_is_help=True)

Which = Annotated[Path | None, typer.Argument(metavar="[RECIPE]", help="Only the server of this recipe's model.")]

_BY_HAND = "`tracemill server start`"


@app.command()
def start(recipe: RecipeFile) -> None:
    """Launch the recipe's server, preflight it, and leave it up until `server stop`. Runs adopt it."""
    from tracemill.recipe import load_recipe
    from tracemill.steps.prepare import prepare
    from tracemill.steps.serve import check_servers, stop_server

    loaded = load_recipe(recipe)
    if loaded.server.launch is None:
        raise UsageError(f"{recipe} attaches to a server, so there is none to start. Give it server.launch.")
    run = prepare(loaded, connections=AirflowConnections(), dry=True)
    try:
        (session,) = check_servers(run, threading.Event(), owner=f"{_BY_HAND}, starting")
        run.servers().folder.claim(_BY_HAND, None)
    finally:
        stop_server(f"{_BY_HAND}, starting")
    say(f"{loaded.model.path} is served at {session.url}")


@app.command()
def status(recipe: Which = None) -> None:
    """Each server's state, address and users."""
    servers = [(folder, state) for folder, state in _servers(recipe) if state.running or state.error]
    for folder, state in servers:
        if state.running:
            pid = state.server.pid if state.server else "none yet"
            say(f"{state.command.model}: {state.phase} at {state.command.url}", "bold")
            say(f"  pid {pid}, {state.restarts} restarts, used by {', '.join(folder.users()) or 'nothing'}")
        else:
            say(f"{state.command.model}: failed. {(state.error or '').splitlines()[0]}", "red")
        say(f"  log: {folder.log}")
    if not any(state.running for _, state in servers):
        say("No server is running.")


@app.command()
def logs(recipe: Which = None, lines: Annotated[int, typer.Option("--lines", "-n", min=1)] = 100) -> None:
    """The end of the log of the server that wrote last."""
    folders = [folder for folder, _ in _servers(recipe) if folder.log.exists()]
    if not folders:
        raise FatalError("No such server has been started on this host.")
    say(max(folders, key=lambda folder: folder.log.stat().st_mtime).log_tail(lines))


@app.command()
def stop(
    recipe: Which = None,
    force: Annotated[bool, typer.Option("--force", help="Stop it even while chunks are using it.")] = False,
) -> None:
    """Stop the servers, and make sure that their processes are gone and their ports free."""
    from tracemill.servers.host.folder import host_lock
    from tracemill.servers.launch.launcher import end_server

    with host_lock():
        servers = _servers(recipe)
        for folder, state in servers:
            if state.running and folder.leases() and not force:
                raise FatalError(
                    f"{state.command.model} is in use by {', '.join(folder.users())}. Add --force to stop it."
                )
        if not any(state.running for _, state in servers):
            say("No server is running.")
        for folder, _ in servers:
            end_server(folder)


def _servers(recipe: Path | None) -> list[tuple[ServerFolder, State]]:
    from tracemill.recipe import load_recipe
    from tracemill.servers.host.folder import ServerFolder

    model = load_recipe(recipe).model.path if recipe else None
    found = ((folder, folder.state()) for folder in ServerFolder.launched())
    return [(folder, state) for folder, state in found if state and model in (None, state.command.model)]
