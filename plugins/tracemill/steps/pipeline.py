"""The DAG's steps in one process, for `tracemill run` and `tracemill finish`."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from functools import partial

from tracemill.client.admission import OtherModel
from tracemill.client.pool.roster import NoServer
from tracemill.dataset.runs.closing import close_run
from tracemill.dataset.runs.progress import SHARE_SECONDS, all_progress
from tracemill.dataset.runs.results import Outcome
from tracemill.errors import FatalError, Stopped, TracemillError
from tracemill.recipe import Recipe
from tracemill.recipe.connections import Connections
from tracemill.recipe.form import Choices
from tracemill.recipe.schema import MOST_PARALLEL_CHUNKS
from tracemill.steps.finish import finish
from tracemill.steps.generate.breaker import Tripped
from tracemill.steps.generate.replay import Mismatch
from tracemill.steps.lanes import generate_task
from tracemill.steps.plan import plan
from tracemill.steps.plan.again import settle
from tracemill.steps.prepare import new_run_id, prepare
from tracemill.steps.publish import publish
from tracemill.steps.publish.processes import writers_on_this_host
from tracemill.steps.run import Run, perform
from tracemill.steps.serve import start_server
from tracemill.steps.stage import stage
from tracemill.steps.validate import validate
from tracemill.storage import StorageError
from tracemill.storage.hold import HoldLost, in_this_process

log = logging.getLogger(__name__)

_FAILS_EVERY_CHUNK = (NoServer, StorageError, Tripped, HoldLost, OtherModel, Mismatch)


def run_recipe(
    recipe: Recipe,
    connections: Connections | None = None,
    scheduled: bool = False,
    trial: int | None = None,
    run_id: str | None = None,
) -> Outcome:
    """A new run, which generates only what storage lacks. KeyboardInterrupt stops it cleanly."""
    with planned_run(recipe, connections, Choices(trial), scheduled=scheduled, run_id=run_id) as run:
        try:
            generate_all(run, len(run.folder.plan().tasks))
        finally:
            run.release_servers()
        return conclude(run)


@contextmanager
def planned_run(
    recipe: Recipe,
    connections: Connections | None,
    choices: Choices,
    *,
    scheduled: bool = False,
    run_id: str | None = None,
) -> Iterator[Run]:
    """A new run that is staged and planned. This process holds the data set for it meanwhile."""
    with in_this_process(run_id := run_id or new_run_id()):
        run = prepare(recipe, run_id, connections, scheduled=scheduled, choices=choices)
        with run.hold.kept(run.stop, then_release=True):
            for source in recipe.sources:
                perform(stage, run, source.label)
            with closing(run.judge):  # which knows the modes that staging has found
                perform(plan, run)
                yield run


def finish_early(run: Run) -> Outcome:
    """End a run that another process has, or had, in hand. That process may publish too, to the same effect."""
    close_run(run.folder, "`tracemill finish` was called")
    log.info("Run %s is told to end. Waiting for its chunks to store the replies in flight.", run.id)
    time.sleep(SHARE_SECONDS + 1)  # a chunk that has just begun has yet to show itself
    while any(progress.live for progress in all_progress(run.folder)):
        time.sleep(0.25)
    run.release_servers()
    return conclude(run)


def conclude(run: Run, processes: int | None = None) -> Outcome:
    """`processes` write the shards; by default as many as this host has room for."""
    processes = processes or writers_on_this_host(run.recipe.output)
    return finish(run, after=(settle, validate, partial(publish, processes=processes)))


def generate_all(run: Run, chunks: int, serve: Callable[[Run], None] = start_server) -> None:
    """Chunks are loaded one ahead, so that one is always ready, even if storage goes away.

    A failed chunk doesn't stop the others, unless its cause would fail them too.
    """
    failures: dict[int, TracemillError] = {}
    are_lanes = bool(run.folder.plan().lanes)  # each of which tries a chunk that has failed, and then fails as well

    def work(index: int, next_may_load: threading.Event) -> None:
        try:
            perform(generate_task, run, index, next_may_load)
        except Stopped:
            pass  # another chunk has the cause
        except TracemillError as error:
            failures[index] = error
            if isinstance(error, _FAILS_EVERY_CHUNK):
                run.stop.set()  # before this thread takes the next chunk
            elif index + 1 < chunks and not are_lanes:
                log.warning("Chunk %s has failed, and the others go on. %s", index + 1, str(error).partition("\n")[0])
        except BaseException:
            run.stop.set()
            raise
        finally:
            next_may_load.set()

    with ThreadPoolExecutor(run.recipe.generate.parallel_chunks or MOST_PARALLEL_CHUNKS) as pool:
        try:
            pool.submit(perform, serve, run).result()
            futures = []
            for index in range(chunks):
                if run.is_paused:
                    break
                next_may_load = threading.Event()
                futures.append(pool.submit(work, index, next_may_load))
                next_may_load.wait()
            for future in as_completed(futures):
                future.result()
        except BaseException:
            run.stop.set()
            raise
    if failures:
        raise _all_of(failures, 1 if are_lanes else chunks)


def _all_of(failures: dict[int, TracemillError], chunks: int) -> TracemillError:
    errors = [error for _, error in sorted(failures.items())]
    if chunks == 1 or all(isinstance(error, _FAILS_EVERY_CHUNK) for error in errors):
        return errors[0]
    numbers = defaultdict(list)
    for index, error in sorted(failures.items()):
        numbers[str(error)].append(str(index + 1))
    lines = [f"{'Chunks' if len(each) > 1 else 'Chunk'} {', '.join(each)}: {cause}" for cause, each in numbers.items()]
    kind = FatalError if any(isinstance(error, FatalError) for error in errors) else TracemillError
    return kind("\n".join([f"{len(errors)} of {chunks} chunks failed. Run again to generate what they left.", *lines]))
