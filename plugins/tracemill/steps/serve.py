"""Steps: have a proven server up before the chunks, and let go of it after them."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from functools import partial

from tracemill.client import authorship
from tracemill.client.pool.endpoint import Endpoint
from tracemill.client.pool.roster import Roster
from tracemill.dataset import imports
from tracemill.dataset.runs.closing import BudgetWatch, close_run
from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.progress import reset_breaker, tell_of_wait
from tracemill.dataset.sessions import Session, write_session
from tracemill.errors import FatalError, Stopped
from tracemill.launch.host_refs import HostRef, release_servers
from tracemill.launch.servers import ServerId
from tracemill.recipe.connections import Connections
from tracemill.steps.run import Run
from tracemill.storage import StorageError

log = logging.getLogger(__name__)

_TELL_SECONDS = 10


def start_server(run: Run) -> None:
    to_score = imports_to_score(run)
    if not run.folder.plan().chunks and not to_score:
        log.info("Nothing to generate, so no server is needed.")
        return
    budget, unwanted = run.budget(), threading.Event()
    check = None
    # Weights take up to an hour to load, and the run may be told to finish meanwhile.
    with ThreadPoolExecutor(1) as thread:
        try:
            while not (check and check.done()) and _is_wanted(run, budget):
                check = check or thread.submit(check_servers, run, unwanted, to_score=to_score)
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


def imports_to_score(run: Run) -> list[Session]:
    """Those that this run could publish, and that no server has passed yet."""
    all_rules = run.rules(run.folder.plan().mendable).values()
    ours = {key for rules in all_rules for keys in rules.settings_keys.values() for key in keys}
    return [
        session
        for session in imports.waiting(run.storage)
        if session.imported and not ours.isdisjoint(session.imported.settings_keys)
    ]


async def _score_imports(run: Run, sessions: Sequence[Session], endpoint: Endpoint) -> None:
    refusals = []
    for session in sessions:
        if not (sample := await asyncio.to_thread(authorship.draw_sample, run.storage, session)):
            continue  # its replies have been forgotten
        log.info("Scoring %s of the replies of %s", len(sample), session.id)
        scored = await authorship.scored(session, sample, endpoint, run.settings.model)
        await asyncio.to_thread(write_session, run.storage, scored)
        if scored.imported and scored.imported.agrees:
            log.info("Nothing tells %s from this model's replies: %s.", session.id, scored.imported.finding)
        else:
            refusals.append(imports.refusal(scored))
    if refusals:
        raise FatalError("\n".join(refusals))


def _is_wanted(run: Run, budget: BudgetWatch) -> bool:
    with suppress(StorageError):
        budget.poll()
    return not run.stop.is_set() and not budget.spent()


def check_servers(
    run: Run,
    stop: threading.Event,
    keep_for: str | None = None,
    all_of_them: bool = False,
    to_score: Sequence[Session] = (),
) -> list[Session]:
    """Launch or reach the run's servers and preflight them. One that passes is enough, and the chunks see to the rest.

    With `keep_for`, it waits for all of them, and leaves them up under that name until they are stopped by hand.
    One of them then scores the imports in `to_score`.
    """
    with closing(run.servers(keep_for and starting(keep_for))) as servers:
        roster = Roster(servers, run.sessions(), run.stop, preflight_again=True, first_contact=True)
        score = partial(_score_imports, run, to_score)
        sessions = asyncio.run(_once_settled(roster, run.folder, stop, all_of_them or bool(keep_for), then=score))
        # The claim is the data set's, so the teardown of another of its runs may have taken it meanwhile.
        for server in sessions:
            servers.claim(server, keep_for or servers.owner, None if keep_for else run.recipe.server.idle_timeout)
        return list(sessions.values())


def starting(keep_for: str) -> str:
    """The owner of the claim that `check_servers` has until then."""
    return f"{keep_for}, starting"


async def _once_settled(
    roster: Roster,
    folder: RunFolder,
    stop: threading.Event,
    all_of_them: bool,
    then: Callable[[Endpoint], Coroutine[None, None, None]],
) -> dict[ServerId, Session]:
    watching = asyncio.create_task(roster.watch())
    sessions = {}
    using = None
    told_at = None
    try:
        while not (using and using.done()):
            if not using and roster.is_settled(all_of_them=all_of_them):
                sessions = {server: endpoint.session for server, endpoint in roster.up.items()}
                using = asyncio.create_task(then(next(iter(roster.up.values()))))
            await asyncio.wait([watching], timeout=0.02)
            if watching.done():
                watching.result()  # it ends only with an error
            if stop.is_set():
                raise Stopped
            if roster.troubles and not roster.up and (told_at is None or time.monotonic() - told_at > _TELL_SECONDS):
                told_at = time.monotonic()
                await asyncio.to_thread(tell_of_wait, folder, "all", f"Waiting for {roster.troubles}")
        using.result()
        return sessions
    finally:
        for task in filter(None, (using, watching)):
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        if told_at is not None:
            tell_of_wait(folder, "all", "")


def stop_server(uri: str, places: Sequence[HostRef] = (), connections: Connections | None = None) -> None:
    """Takes the data set's URI and hosts rather than the run, so that it frees the GPUs even while storage is away."""
    release_servers(uri, places, connections or Connections())
