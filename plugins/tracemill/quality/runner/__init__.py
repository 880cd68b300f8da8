"""Runs users' checks and graders, and math-verify, in a child process. Nothing that they do can end or hang ours."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any

from tracemill.errors import FatalError, Stopped, TracemillError, UsageError
from tracemill.quality.runner import child

log = logging.getLogger(__name__)

_START = f"import sys; sys.path[:] = sys.argv[2:]; import {child.__name__} as child; child.main(int(sys.argv[1]))"
_START_SECONDS = 300
_LOOK_SECONDS = 0.1  # between looks at whether we are to stop
_EXIT_SECONDS = 1


@dataclass(frozen=True)
class Job:
    """A function that the child loads once, and may then call many times."""

    title: str  # names it in messages, and has to be unique
    load: Callable[[], child.Loaded]  # pickled, and called in the child
    seconds: float  # for loading, and for each call
    if_too_slow: str  # what the user can do
    processor_seconds: float = 0  # a further limit on each call, which a busy machine brings no nearer


class TooCostly(Exception):
    """A call has used up its job's processor_seconds."""


class Lost(Exception):
    """The child gave no answer, and is gone."""

    def __init__(self, status: int | None) -> None:
        """`status` is the exit status as subprocess gives it, or None if the time was up."""
        self.status = status

    def what(self, job: Job) -> str:
        return f"took over {job.seconds:g} s" if self.status is None else self.ending

    @property
    def ending(self) -> str:
        if self.status and self.status < 0:
            return f"crashed with signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"ended its process with status {self.status}"

    def advice(self, job: Job) -> str:
        return job.if_too_slow if self.status is None else "Mend it"


class Runner:
    """Any thread may ask, and one is served at a time. The child starts when it is needed, and again if it is lost."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: Child | None = None
        self._sources: dict[str, str] = {}  # by title, as first loaded

    def load(self, job: Job, stop: threading.Event) -> str:
        """Returns the source of the job's function, or a hash of it."""
        with self._turn(stop):
            self._loaded(job, stop)
            return self._sources[job.title]

    def call(self, job: Job, argument: object, where: str, stop: threading.Event) -> Any:
        """A call that gets no answer is tried once more, since the machine may have been short of time or memory."""
        question = partial(child.call, job.title, argument, job.processor_seconds)
        with self._turn(stop):
            is_first_try = True
            while True:
                try:
                    return self._loaded(job, stop).ask(question, job.seconds, stop)
                except Lost as lost:
                    if job.processor_seconds and lost.status == -signal.SIGPROF:
                        raise TooCostly from None
                    if not is_first_try:
                        raise FatalError(
                            f"{job.title} {lost.what(job)} on {where}. {lost.advice(job)}, and run again; every "
                            "generation is kept."
                        ) from None
                    log.warning("%s %s on %s. Trying once more.", job.title, lost.what(job), where)
                is_first_try = False

    def close(self) -> None:
        with self._lock:
            if self._child:
                self._child.close()

    @contextmanager
    def _turn(self, stop: threading.Event) -> Iterator[None]:
        """Hold the lock, but don't wait for it once `stop` is set."""
        while not stop.is_set():
            if self._lock.acquire(timeout=_LOOK_SECONDS):
                try:
                    yield
                finally:
                    self._lock.release()
                return
        raise Stopped

    def _loaded(self, job: Job, stop: threading.Event) -> "Child":
        """A live child that has loaded the job."""
        try:
            if self._child is None or not self._child.close.alive:
                self._child = Child()
                self._child.ask(os.getpid, _START_SECONDS, stop)  # so that its start uses none of the job's time
            if job.title in self._child.titles:
                return self._child
            source = self._child.ask(partial(child.load, job.title, job.load), job.seconds, stop)
        except Lost as lost:
            raise UsageError(f"{job.title} {lost.what(job)} while it was loading. {lost.advice(job)}.") from None
        if self._sources.setdefault(job.title, source) != source:  # its judgements would pass for the old code's
            raise TracemillError(f"{job.title} was edited during the run. Run again; every generation is kept.")
        self._child.titles.add(job.title)
        return self._child


class Child:
    """A process that answers one question at a time, and ends with this one."""

    def __init__(self) -> None:
        self.titles: set[str] = set()  # of the jobs that it has loaded
        self._connection, theirs = Pipe()
        with theirs:
            # In a session of its own, so that it lives to clean up after a kill of our whole process group.
            self._guard = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, str(theirs.fileno()), *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._talker = ThreadPoolExecutor(1)  # since sending may block too
        self.close = weakref.finalize(self, _close, self._connection, self._guard)

    def ask(self, question: Callable[[], Any], seconds: float, stop: threading.Event) -> Any:
        """What `question` returns or raises in the child. However else this ends, the child ends with it."""
        deadline = time.monotonic() + seconds
        exchange = self._talker.submit(_exchange, self._connection, question)
        try:
            while not wait([exchange], _LOOK_SECONDS).done:
                if stop.is_set():
                    raise Stopped
                if time.monotonic() > deadline:
                    raise Lost(None)
            answer = exchange.result()
        except BaseException as error:
            self.close.detach()
            status = _kill(self._guard)
            if isinstance(error, EOFError | OSError):
                raise Lost(status) from None
            raise
        if isinstance(answer, TracemillError):
            raise answer
        return answer


def _exchange(connection: Connection, question: Callable[[], Any]) -> Any:
    connection.send(question)
    return connection.recv()


def _close(connection: Connection, guard: subprocess.Popen[bytes]) -> None:
    """An idle child gets a moment to exit by itself, and so to flush its files."""
    connection.close()
    with suppress(subprocess.TimeoutExpired):
        guard.wait(_EXIT_SECONDS)
    _kill(guard)


def _kill(guard: subprocess.Popen[bytes]) -> int:
    """Returns the status with which the child's worker ended."""
    told = b""
    with suppress(subprocess.TimeoutExpired):
        told, _ = guard.communicate(timeout=_EXIT_SECONDS)  # closes its standard input
    if not told:  # the guard was killed, or has not started yet
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(guard.pid, signal.SIGKILL)
    return int(told or guard.wait())
