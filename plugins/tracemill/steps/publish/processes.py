"""Does a version's jobs on this host's cores."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from typing import Any

from tracemill import scratch
from tracemill.dataset.runs.folder import RunRef
from tracemill.dataset.versions.ready import ReadyShard
from tracemill.errors import TracemillError
from tracemill.launch.agent.machine import this_machine
from tracemill.quality.runner import Child, Lost
from tracemill.recipe.connections import Connections
from tracemill.recipe.schema import Output
from tracemill.steps.publish.jobs import Jobs
from tracemill.steps.publish.parcels import shuffle_job
from tracemill.steps.publish.shards import write_job
from tracemill.steps.run import Run, perform

_runs: dict[str, Run] = {}  # in a child, by id, so that it loads the tokenizer once


def writers_on_this_host(output: Output) -> int:
    """One for each core, as far as half of the memory allows."""
    machine = this_machine()
    bytes_each = (1024 + 2 * output.shard_mb) * 2**20
    return output.parallel_writers or max(1, min(machine.cores, int(machine.memory / 2 / bytes_each)))


def do_in_processes(run: Run, jobs: Jobs, count: int) -> list[list[ReadyShard]]:
    """Returns each write job's shards. The processes end with this one, even if it is killed."""
    children = [Child() for _ in range(count)]
    ended = threading.Event()

    def do_all(job: Callable[[Run, Jobs, int], Any], total: int) -> list[Any]:
        numbers = iter(range(total))
        results = [None] * total

        def keep_busy(child: Child) -> None:
            for number in numbers:
                results[number] = child.ask(partial(_do, run.ref, run.connections, job, jobs, number), math.inf, ended)

        for future in as_completed([pool.submit(keep_busy, child) for child in children]):
            future.result()
        return results

    pool = ThreadPoolExecutor(count)
    try:
        do_all(shuffle_job, jobs.shuffles)
        return do_all(write_job, len(jobs.writes))
    except Lost as lost:
        raise TracemillError(
            f"A process that was writing shards {lost.ending}. Run again, which goes on from the shards that are "
            f"written. If memory ran out, set output.parallel_writers to less than {count}."
        ) from None
    finally:
        ended.set()
        pool.shutdown()
        with ThreadPoolExecutor(count) as closing:  # each may take a second
            closing.map(lambda child: child.close(), children)
        scratch.sweep_folders()


def _do(ref: RunRef, connections: Connections, job: Callable[[Run, Jobs, int], Any], jobs: Jobs, number: int) -> Any:
    if ref["run"] not in _runs:
        _runs[ref["run"]] = Run.open(ref, connections)
    return perform(job, _runs[ref["run"]], jobs, number)
