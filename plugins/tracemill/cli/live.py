"""A run's progress while it lasts: one line that a terminal keeps up to date, or now and then a line in a log."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tracemill.cli.terminal import live_line, logs_to_a_terminal
from tracemill.dataset.runs.figures import duration, how_far
from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.progress import Seldom, progress_log
from tracemill.dataset.runs.settings import read_settings
from tracemill.errors import TracemillError
from tracemill.web.run_status import Phase, RunStatus, read_run_status

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1.0
_REST = 30  # times as long as a look has taken, since a run of a thousand chunks has as many files to read


@contextmanager
def run_shown(run: RunFolder) -> Iterator[None]:
    """It speaks for the whole run, so the steps' own lines of progress are left out meanwhile."""
    progress_log.disabled = True
    try:
        if logs_to_a_terminal():
            with live_line(Phase.CHECKING.capitalize()) as show, _watched(run, show, is_due=lambda: True):
                yield
        else:
            with _watched(run, _remind, is_due=Seldom().is_due):
                yield
    finally:
        progress_log.disabled = False


def _remind(line: str) -> None:
    """The steps log their own news, so a line without figures is only a sign of life."""
    activity = line.partition(" ")[0]
    log.info("%s", f"Still {line[0].lower()}{line[1:]}" if activity.endswith("ing") else line)  # not "Generating:"


@contextmanager
def _watched(run: RunFolder, show: Callable[[str], None], is_due: Callable[[], bool]) -> Iterator[None]:
    ended = threading.Event()

    def watch() -> None:
        took = 0.0
        while not ended.wait(max(_LOOK_SECONDS, _REST * took)):
            began = time.thread_time()
            with suppress(TracemillError):  # the run itself tells when storage is away
                if is_due() and (line := _look(run)) and not ended.is_set():
                    show(line)
            took = time.thread_time() - began

    threading.Thread(target=watch, daemon=True).start()  # nothing waits for it, since storage may hang
    try:
        yield
    finally:
        ended.set()


def _look(run: RunFolder) -> str | None:
    settings = read_settings(run)
    return progress_line(read_run_status(run, settings, over=False)) if settings else None


def progress_line(status: RunStatus) -> str:
    if status.phase is Phase.WAITING and status.waits:
        return status.waits[0]
    if status.settings.trial and status.phase is Phase.PUBLISHING:
        return "Projecting the full run"
    phase = status.phase.capitalize()
    if status.phase is not Phase.GENERATING:
        return phase
    overall = status.overall
    line = f"{phase}: {how_far(overall.done, overall.total, status.tokens, status.tokens_per_second)}"
    if overall.seconds_left:
        line += f", about {duration(overall.seconds_left)} left"
    return line
