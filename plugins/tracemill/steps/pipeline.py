"""The DAG's steps in one process, for `tracemill run` and `tracemill finish`."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

from tracemill.dataset.hold import in_this_process
from tracemill.dataset.runs.closing import close_run
from tracemill.dataset.runs.progress import SHARE_SECONDS, all_progress
from tracemill.dataset.runs.results import Outcome
from tracemill.errors import Stopped
from tracemill.recipe import Recipe
from tracemill.recipe.connections import Connections
from tracemill.recipe.schema import MOST_PARALLEL_CHUNKS
from tracemill.steps.finish import finish
from tracemill.steps.generate import generate
from tracemill.steps.plan import plan
from tracemill.steps.prepare import new_run_id, prepare
from tracemill.steps.publish import publish
from tracemill.steps.run import Run, perform
from tracemill.steps.serve import start_server, stop_server
from tracemill.steps.stage import stage
from tracemill.steps.validate import validate

log = logging.getLogger(__name__)


def run_recipe(
    recipe: Recipe, connections: Connections | None = None, scheduled: bool = False, trial: int | None = None
) -> Outcome:
    """A new run, which generates only what storage lacks. KeyboardInterrupt stops it cleanly."""
    with in_this_process(run_id := new_run_id()):
        run = prepare(recipe, run_id, connections, scheduled=scheduled, trial=trial)
        with run.hold.kept(run.stop, then_release=True):
            for source in recipe.sources:
                perform(stage, run, source.label)
            chunks = perform(plan, run).chunks
            try:
                _generate_all(run, len(chunks))
            finally:
                stop_server(recipe.uri)
            return conclude(run)


def finish_early(run: Run) -> Outcome:
    """End a run that another process has, or had, in hand. That process may publish too, to the same effect."""
    close_run(run.folder, "`tracemill finish` was called")
    log.info("Run %s admits no more work. Waiting for the requests in flight to end.", run.id)
    time.sleep(SHARE_SECONDS + 1)  # a chunk that has just begun has yet to show itself
    while any(progress.live for progress in all_progress(run.folder)):
        time.sleep(1)
    stop_server(run.recipe.uri)
    return conclude(run)


def conclude(run: Run) -> Outcome:
    return finish(run, after=(validate, publish))


def _generate_all(run: Run, chunks: int) -> None:
    """Chunks are loaded one ahead, so that one is always ready, even if storage goes away."""
    stop = run.stop

    def work(index: int, next_may_load: threading.Event) -> None:
        try:
            perform(generate, run, index, next_may_load)
        except BaseException:
            stop.set()  # before this thread takes the next chunk
            raise
        finally:
            next_may_load.set()

    with ThreadPoolExecutor(run.recipe.generate.parallel_chunks or MOST_PARALLEL_CHUNKS) as pool:
        try:
            pool.submit(perform, start_server, run).result()
            futures = []
            for index in range(chunks):
                futures.append(pool.submit(work, index, next_may_load := threading.Event()))
                next_may_load.wait()
            for future in as_completed(futures):
                if not isinstance(future.exception(), Stopped):  # else another chunk has the cause
                    future.result()
        except BaseException:
            stop.set()
            raise
