"""The generate tasks of a run that has sources with `tokens`, whose number of chunks is not known when it begins.

Each task is a *lane*. It takes one chunk after another, and plans further when there is none to take. A lane says in a
small file what it is working on, renews that file meanwhile, and waits only for a lane that is at work. So any number
of lanes can run at once.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import PurePosixPath

import msgspec

from tracemill.dataset.runs.closing import closed
from tracemill.dataset.runs.progress import ChunkProgress, chunk_progress
from tracemill.dataset.runs.results import Plan
from tracemill.errors import Stopped, TracemillError
from tracemill.steps.generate import generate, outlasting_outages
from tracemill.steps.generate.breaker import Tripped
from tracemill.steps.generate.line import is_finished
from tracemill.steps.plan.again import plan_further
from tracemill.steps.run import Run
from tracemill.steps.stage import read_on
from tracemill.storage import documents

_LOOK_SECONDS = 1.0
_RENEW_SECONDS = 10.0
_ABANDONED_SECONDS = 120  # for which a job has to show no sign of life, before another lane takes it over
_JOBS = "lanes"
_PLANNING = "plan"  # the name of that job. A chunk's is its index.


class _Taken(msgspec.Struct, frozen=True):
    lane: int
    renewals: int = 0  # the sign of life


def generate_task(run: Run, task: int, next_may_load: threading.Event | None = None) -> None:
    """Step: one of the plan's `tasks`, which is a chunk or a lane. See `generate`."""
    if outlasting_outages(run, run.folder.plan).lanes:
        _Lane(run, task, next_may_load or threading.Event()).work()
    else:
        generate(run, task, next_may_load)


class _Lane:
    def __init__(self, run: Run, number: int, next_may_load: threading.Event) -> None:
        self._run = run
        self._number = number
        self._next_may_load = next_may_load
        self._finished: set[int] = set()  # chunks
        self._unchanged_since: dict[tuple[str, _Taken], float] = {}  # by job and what its file says

    def work(self) -> None:
        while job := outlasting_outages(self._run, self._wait_for_a_job):
            try:
                with self._renewing(job):
                    if job == _PLANNING:
                        outlasting_outages(self._run, self._plan)
                    else:
                        generate(self._run, int(job), self._next_may_load)
            except Tripped:
                raise  # the chunk stays this lane's, since only a person who clears its task may reset the breaker
            except BaseException:
                with suppress(TracemillError):
                    self._let_go(job)
                raise
            outlasting_outages(self._run, partial(self._let_go, job))

    def _wait_for_a_job(self) -> str | None:
        """None once the run has no more work for any lane."""
        run = self._run
        self._unchanged_since.clear()  # no time counts in which storage was away
        while not (closed(run.folder) or run.is_paused):
            plan = run.folder.plan()
            jobs = self._unfinished_chunks(plan)
            if self._has_news(plan):
                jobs[_PLANNING] = None
            if not jobs:
                break
            keys = run.storage.list(run.folder.key(_JOBS))
            found = zip(keys, documents.read_each(run.storage, keys, _Taken), strict=True)
            takers = {key.rpartition("/")[2]: taker for key, taker in found}
            ours = {job for job, taker in takers.items() if self._is_ours(taker)}
            for job in sorted(jobs, key=lambda job: (job not in ours, job == _PLANNING, bool(jobs[job]))):
                if self._is_free(job, takers.get(job), jobs[job]) and self._take(job, takers.get(job)):
                    return job
            if any(map(_has_tripped, jobs.values())):
                break
            self._next_may_load.set()
            if run.stop.wait(_LOOK_SECONDS):
                raise Stopped
        return None

    def _unfinished_chunks(self, plan: Plan) -> dict[str, ChunkProgress | None]:
        """By the job's name, with the progress of those that have been begun."""
        folder = self._run.folder
        begun = {int(PurePosixPath(key).stem) for key in folder.storage.list(folder.key("progress"))}
        progress = {index: chunk_progress(folder, index) for index in begun - self._finished}
        self._finished |= {index for index, each in progress.items() if each and is_finished(each)}
        return {str(each.index): progress.get(each.index) for each in plan.chunks if each.index not in self._finished}

    def _has_news(self, plan: Plan) -> bool:
        """Whether planning again may give another result. A target that is met may lose a row to a later replay."""
        targets = plan.targets.values()
        if plan.finished_chunks is None or any(target.to_read for target in targets):
            return True
        may_change = any(target.open for target in targets) or len(self._finished) >= len(plan.chunks)
        return may_change and len(self._finished) > plan.finished_chunks

    def _plan(self) -> None:
        plan = self._run.folder.plan()
        self._unfinished_chunks(plan)
        if not self._has_news(plan):  # another lane has just planned
            return
        for label, target in plan.targets.items():
            if target.to_read:
                read_on(self._run, label, target.to_read)
        plan_further(self._run, plan, self._finished)

    def _is_ours(self, taker: _Taken | None) -> bool:
        return taker is not None and taker.lane == self._number

    def _is_free(self, job: str, taker: _Taken | None, progress: ChunkProgress | None) -> bool:
        if taker is None or self._is_ours(taker):
            return True
        now = time.monotonic()
        since = self._unchanged_since.setdefault((job, taker), now)
        return now - since >= _ABANDONED_SECONDS and not _has_tripped(progress)

    def _take(self, job: str, taker: _Taken | None) -> bool:
        """False if another lane has been quicker. `taker` is who had the job."""

        def taken(now: _Taken | None) -> _Taken:
            return _Taken(self._number) if now is None or now == taker else now

        return self._is_ours(documents.update(self._run.storage, self._key(job), _Taken, taken))

    @contextmanager
    def _renewing(self, job: str) -> Iterator[None]:
        ended = threading.Event()

        def renewed(now: _Taken | None) -> _Taken:
            now = now or _Taken(self._number)
            return _Taken(self._number, now.renewals + 1) if self._is_ours(now) else now

        def keep_renewing() -> None:
            while not ended.wait(_RENEW_SECONDS):
                with suppress(TracemillError):
                    documents.update(self._run.storage, self._key(job), _Taken, renewed)

        thread = threading.Thread(target=keep_renewing, daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()  # or a late renewal would bring the file back

    def _let_go(self, job: str) -> None:
        if self._is_ours(documents.read(self._run.storage, self._key(job), _Taken)):
            self._run.storage.delete([self._key(job)])

    def _key(self, job: str) -> str:
        return self._run.folder.key(f"{_JOBS}/{job}")


def _has_tripped(progress: ChunkProgress | None) -> bool:
    return progress is not None and progress.state == "failed" and progress.stopped_by is not None
