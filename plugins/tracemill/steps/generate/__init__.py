"""Step: generate one chunk's missing replies into the journal."""

import asyncio
import logging
import threading
import time
from contextlib import suppress

from tracemill.dataset.runs.closing import close_run
from tracemill.dataset.runs.results import Run
from tracemill.dataset.storage import StorageError
from tracemill.errors import TracemillError
from tracemill.servers.launch.launcher import release_servers
from tracemill.steps.generate.chunk import Attempt

log = logging.getLogger(__name__)

_MOST_OUTAGES = 5


def generate(run: Run, index: int, stop: threading.Event | None = None, due: threading.Event | None = None) -> None:
    """Safe to repeat, and to run beside another attempt at the same chunk. Setting `stop` ends it in seconds.

    It sets `due` once the chunks before it are nearly sent.
    """
    stop, due = stop or threading.Event(), due or threading.Event()
    for _ in range(_MOST_OUTAGES if run.storage.remote else 0):
        try:
            return _attempt(run, index, stop, due)
        except StorageError:
            if not _storage_returns(run, stop):
                raise
    return _attempt(run, index, stop, due)


def _storage_returns(run: Run, stop: threading.Event) -> bool:
    """Wait for storage. Failing instead would use up the task's retries within minutes."""
    deadline, away = time.monotonic() + run.recipe.server.outage_timeout, False
    while time.monotonic() < deadline:
        try:
            run.plan()
            return True
        except StorageError as error:
            if not away:
                log.warning("%s Waiting for it.", error)
            away = True
        if stop.wait(2):
            break
    return False


def _attempt(run: Run, index: int, stop: threading.Event, due: threading.Event) -> None:
    attempt = Attempt(run, run.plan().chunks[index], stop, due)
    try:
        # Read again after each pass: a rival attempt's earlier reply wins, and may need another next turn.
        while attempt.load():
            asyncio.run(attempt.work())
    except Exception as error:
        with suppress(TracemillError):
            attempt.report(error)
        raise
    if attempt.unfinished and (reason := attempt.closed):
        log.info("Chunk %s ends early: %s.", index + 1, reason)
        close_run(run, reason)
        release_servers(run.recipe.uri)  # the teardown would wait for every queued chunk to pass through
    attempt.report()
