"""The DAG's steps in one process, for `tracemill run` and `tracemill finish`."""

import gc
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import pyarrow as pa

from tracemill.dataset.runs.closing import close_run
from tracemill.dataset.runs.progress import SHARE_SECONDS, all_progress
from tracemill.dataset.runs.results import Outcome, Run
from tracemill.errors import Stopped
from tracemill.recipe import Recipe
from tracemill.recipe.connections import Connections
from tracemill.recipe.schema import MOST_PARALLEL_CHUNKS
from tracemill.steps.finish import finish
from tracemill.steps.generate import generate
from tracemill.steps.plan import plan
from tracemill.steps.prepare import prepare
from tracemill.steps.publish import publish
from tracemill.steps.serve import start_server, stop_server
from tracemill.steps.stage import stage
from tracemill.steps.validate import validate

log = logging.getLogger(__name__)


def run_recipe(
    recipe: Recipe, connections: Connections | None = None, scheduled: bool = False, trial: int | None = None
) -> Outcome:
    """A new run, which generates only what storage lacks. KeyboardInterrupt stops it cleanly."""
    run = prepare(recipe, connections=connections, scheduled=scheduled, trial=trial)
    for source in recipe.sources:
        stage(run, source.label)
    chunks = plan(run).chunks
    try:
        _generate_all(run, len(chunks))
    finally:
        stop_server(recipe.uri)
    return conclude(run)


def finish_early(run: Run) -> Outcome:
    """End a run that another process has, or had, in hand. That process may publish too, to the same effect."""
    close_run(run, "`tracemill finish` was called")
    log.info("Run %s admits no more work. Waiting for the requests in flight to end.", run.id)
    time.sleep(SHARE_SECONDS + 1)  # a chunk that has just begun has yet to show itself
    while any(progress.live for progress in all_progress(run)):
        time.sleep(1)
    stop_server(run.recipe.uri)
    return conclude(run)


def conclude(run: Run) -> Outcome:
    for step in (validate, publish):
        gc.collect()  # give back what the step before has left, since here they share a process
        pa.default_memory_pool().release_unused()
        step(run)
    return finish(run)


def _generate_all(run: Run, chunks: int) -> None:
    """A chunk is loaded when the one before it is due, so that one is always ready, even if storage goes away."""
    stop = threading.Event()

    def work(index: int, due: threading.Event) -> None:
        try:
            if not stop.is_set():
                generate(run, index, stop, due)
        except BaseException:
            stop.set()  # before this thread takes the next chunk
            raise
        finally:
            due.set()

    with ThreadPoolExecutor(run.recipe.generate.parallel_chunks or MOST_PARALLEL_CHUNKS) as pool:
        try:
            pool.submit(start_server, run, stop).result()
            futures = []
            for index in range(chunks):
                futures.append(pool.submit(work, index, due := threading.Event()))
                due.wait()
            for future in as_completed(futures):
                if not isinstance(future.exception(), Stopped):  # else another chunk has the cause
                    future.result()
        finally:
            stop.set()
