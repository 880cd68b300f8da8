"""Step: generate one chunk's missing replies into the journal."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from tracemill.dataset.runs.closing import close_run
from tracemill.dataset.runs.folder import RunFolder
from tracemill.errors import TracemillError
from tracemill.steps.generate.chunk import Attempt
from tracemill.steps.generate.conversations import Conversations
from tracemill.steps.run import Run
from tracemill.storage import StorageError

log = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_OUTAGES = 5


def generate(run: Run, index: int, next_may_load: threading.Event | None = None) -> None:
    """Safe to repeat, and to run beside another attempt at the same chunk.

    It sets `next_may_load` once it has begun, and the chunks before it are nearly finished.
    """
    outlasting_outages(run, partial(_attempt, run, index, next_may_load or threading.Event()))


def outlasting_outages(run: Run, work: Callable[[], T]) -> T:
    """If storage goes away, `work` begins again once it is back."""
    outages = 0
    while True:
        try:
            return work()
        except StorageError:
            outages += 1
            may_wait = run.storage.remote and outages <= _MOST_OUTAGES
            if not (may_wait and _storage_returns(run.folder, run.recipe.server.outage_timeout, run.stop)):
                raise


def _storage_returns(folder: RunFolder, patience: float, stop: threading.Event) -> bool:
    """Wait for storage. Failing instead would use up the task's retries within minutes."""
    deadline, away = time.monotonic() + patience, False
    while time.monotonic() < deadline:
        try:
            folder.plan()
            return True
        except StorageError as error:
            if not away:
                log.warning("%s Waiting for it.", error)
            away = True
        if stop.wait(2):
            break
    return False


def _attempt(run: Run, index: int, next_may_load: threading.Event) -> None:
    attempt = Attempt(run, index)
    try:
        # Read again after each pass: only what storage holds counts as done.
        while backlog := attempt.backlog():
            asyncio.run(Conversations(run, attempt, backlog, next_may_load).run())
    except Exception as error:
        with suppress(TracemillError):
            attempt.report(error)
        raise
    if attempt.reporter.left and (reason := attempt.closed):
        log.info("Chunk %s ends early: %s.", index + 1, reason)
        close_run(run.folder, reason)
        run.release_servers()  # the teardown would wait for every queued chunk to pass through
    attempt.report()
