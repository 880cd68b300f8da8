"""Steps: have a proven server up before the chunks, and let go of it after them."""

import asyncio
import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress

from tracemill.client.pool.roster import Roster
from tracemill.dataset.runs.closing import BudgetWatch, close_run
from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.progress import reset_breaker, tell_of_wait
from tracemill.dataset.sessions import Session
from tracemill.errors import Stopped
from tracemill.launch.host_refs import HostRef, release_servers
from tracemill.launch.servers import ServerId
from tracemill.recipe.connections import Connections
from tracemill.steps.run import Run
from tracemill.storage import StorageError

log = logging.getLogger(__name__)

_TELL_SECONDS = 10


def start_server(run: Run) -> None:
    if not run.folder.plan().chunks:
        log.info("Nothing to generate, so no server is needed.")
        return
    budget, unwanted = run.budget(), threading.Event()
    check = None
    # Weights take up to an hour to load, and the run may be told to finish meanwhile.
    with ThreadPoolExecutor(1) as thread:
        try:
            while not (check and check.done()) and _is_wanted(run, budget):
                check = check or thread.submit(check_servers, run, unwanted)
                wait([check], timeout=1)
        finally:
            unwanted.set()
    if run.stop.is_set():
        raise Stopped
    if reason := budget.spent():
        log.info("No server is needed: %s.", reason)
        close_run(run.folder, reason)
        run.release_servers()
    elif check:
        check.result()
        reset_breaker(run.folder)


def _is_wanted(run: Run, budget: BudgetWatch) -> bool:
    with suppress(StorageError):
        budget.poll()
    return not run.stop.is_set() and not budget.spent()


def check_servers(
    run: Run, stop: threading.Event, keep_for: str | None = None, all_of_them: bool = False
) -> list[Session]:
    """Launch or reach the run's servers and preflight them. One that passes is enough, and the chunks see to the rest.

    With `keep_for`, it waits for all of them, and leaves them up under that name until they are stopped by hand.
    """
    with closing(run.servers(keep_for and starting(keep_for))) as servers:
        roster = Roster(servers, run.sessions(), run.stop, preflight_again=True, first_contact=True)
        sessions = asyncio.run(_once_settled(roster, run.folder, stop, all_of_them=all_of_them or bool(keep_for)))
        # The claim is the data set's, so the teardown of another of its runs may have taken it meanwhile.
        for server in sessions:
            servers.claim(server, keep_for or servers.owner, None if keep_for else run.recipe.server.idle_timeout)
        return list(sessions.values())


def starting(keep_for: str) -> str:
    """The owner of the claim that `check_servers` has until then."""
    return f"{keep_for}, starting"


async def _once_settled(
    roster: Roster, folder: RunFolder, stop: threading.Event, all_of_them: bool
) -> dict[ServerId, Session]:
    watching = asyncio.create_task(roster.watch())
    told_at = None
    try:
        while not roster.is_settled(all_of_them=all_of_them):
            await asyncio.wait([watching], timeout=0.02)
            if watching.done():
                watching.result()  # it ends only with an error
            if stop.is_set():
                raise Stopped
            if roster.troubles and not roster.up and (told_at is None or time.monotonic() - told_at > _TELL_SECONDS):
                told_at = time.monotonic()
                await asyncio.to_thread(tell_of_wait, folder, "all", f"Waiting for {roster.troubles}")
        return {server: endpoint.session for server, endpoint in roster.up.items()}
    finally:
        watching.cancel()
        await asyncio.gather(watching, return_exceptions=True)
        if told_at is not None:
            tell_of_wait(folder, "all", "")


def stop_server(uri: str, places: Sequence[HostRef] = (), connections: Connections | None = None) -> None:
    """Takes the data set's URI and hosts rather than the run, so that it frees the GPUs even while storage is away."""
    release_servers(uri, places, connections or Connections())
