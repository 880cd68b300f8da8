"""Steps: have a proven server up before the chunks, and let go of it after them."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from tracemill.dataset.runs.closing import close_run
from tracemill.dataset.runs.progress import reset_breaker
from tracemill.dataset.sessions import Session
from tracemill.dataset.storage import StorageError
from tracemill.errors import Stopped, TracemillError
from tracemill.servers.addresses import Servers
from tracemill.servers.backends import connect
from tracemill.servers.backends.faults import Busy, Fault
from tracemill.servers.host.folder import Lease, Use
from tracemill.servers.launch.launcher import release_servers
from tracemill.servers.sessions import Sessions
from tracemill.steps.run import Run

log = logging.getLogger(__name__)


class _Halt(threading.Event):
    """Ends one piece of work. It reads as set from the moment that `stop` is, so nothing is launched after that."""

    def __init__(self, stop: threading.Event) -> None:
        super().__init__()
        self._stop = stop

    def is_set(self) -> bool:
        return super().is_set() or self._stop.is_set()


def start_server(run: Run) -> None:
    if not run.folder.plan().chunks:
        log.info("Nothing to generate, so no server is needed.")
        return
    stop = run.stop
    halt, budget = _Halt(stop), run.budget()

    def wanted() -> bool:
        with suppress(StorageError):
            budget.poll()
        return not stop.is_set() and not budget.spent()

    # Weights take up to an hour to load, and the run may be told to finish meanwhile.
    with ThreadPoolExecutor(1) as pool:
        try:
            check = pool.submit(check_servers, run, halt) if wanted() else None
            while check and wait([check], 1).not_done and wanted():
                pass
        finally:
            halt.set()
    if stop.is_set():
        raise Stopped
    if reason := budget.spent():
        log.info("No server is needed: %s.", reason)
        close_run(run.folder, reason)
        release_servers(run.recipe.uri)
    elif check:
        check.result()
        reset_breaker(run.folder)


def check_servers(run: Run, stop: threading.Event, owner: str | None = None) -> list[Session]:
    """Launch or reach the run's servers and preflight each. One that passes is enough."""
    servers = run.servers(owner)
    # The claim is the data set's, so the teardown of another of its runs may take it while the weights load.
    lease, use = Lease(servers.folder, servers.owner), Use(run.id, chunk=-1, demand=0)
    try:
        lease.renew(use)
        sessions = _proven_sessions(servers, run.sessions(), stop, lambda: lease.renew(use))
        if servers.launcher:
            servers.folder.claim(servers.owner, run.recipe.server.idle_timeout)
        return sessions
    finally:
        lease.end()


def _proven_sessions(
    servers: Servers, opener: Sessions, stop: threading.Event, renew: Callable[[], object]
) -> list[Session]:
    async def attempt(slot: int, halt: threading.Event) -> Session | tuple[str, Fault]:
        url, start_id = await servers.locate(slot, halt)
        try:
            async with connect(url, servers.api_key) as backend:
                return await opener.open(backend, start_id, fresh=True)
        except Fault as fault:
            return url, fault

    async def attempt_all() -> list[Session | tuple[str, Fault]]:
        halt = _Halt(stop)
        work = asyncio.gather(*(attempt(slot, halt) for slot in range(len(servers))))
        work.add_done_callback(lambda _: work.cancelled() or work.exception())  # so that asyncio doesn't print it
        try:
            while not (await asyncio.wait([work], timeout=0.2))[0]:
                renew()
                if stop.is_set():
                    raise Stopped
            return work.result()
        finally:
            halt.set()  # a signal ends this loop, but `asyncio.run` then waits for the launcher's thread

    patience = servers.recipe.server.outage_timeout
    deadline = time.monotonic() + patience
    while True:
        results = asyncio.run(attempt_all())
        sessions = [result for result in results if isinstance(result, Session)]
        faults = dict(result for result in results if isinstance(result, tuple))
        problems = "; ".join(f"{url}: {fault}" for url, fault in faults.items())
        if sessions:
            if problems:
                log.warning("%s. Work goes to the other servers until that changes.", problems)
            return sessions
        if not any(isinstance(fault, Busy) for fault in faults.values()) or time.monotonic() > deadline:
            fix = "See `tracemill server logs`" if servers.launcher else "Start the server, or correct server.urls"
            raise TracemillError(f"No server is ready. {problems}. {fix}.")
        log.info("Waiting for %s", problems)
        stop.wait(min(10.0, patience / 5))


def stop_server(uri: str) -> None:
    """Takes the data set's URI rather than the run, so that it frees the GPUs even while storage is away."""
    release_servers(uri)
