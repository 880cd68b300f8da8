"""Waiting for a server, and saying now and then what for."""

import logging
import re
import threading
import time
from collections.abc import Callable

from tracemill.dataset.runs.figures import duration
from tracemill.dataset.runs.progress import Seldom, progress_log
from tracemill.errors import Stopped
from tracemill.launch.agent.folder import State

log = logging.getLogger(__name__)

_REPORT_SECONDS = 5


class Waiting:
    def __init__(
        self, stop: threading.Event, tell: Callable[[str], None], note: Callable[[State | None], None] = lambda _: None
    ) -> None:
        """`tell` is given the news every few seconds, and an empty text once the wait is over.

        `note` is given the state of a server that runs or has failed, and None while its job is in Slurm's queue.
        """
        self.stop = stop
        self.note = note
        self._tell = tell
        self._began = time.monotonic()
        self._stages: set[str] = set()  # that have been logged
        self._seldom = Seldom()
        self._told = 0.0

    def pause(self, news: str, seconds: float) -> None:
        """News of a new stage is logged at once. News that differs only in its figures is of the same stage."""
        if news:
            self._report(news)
        if self.stop.wait(seconds) or self.stop.is_set():
            raise Stopped

    def _report(self, news: str) -> None:
        now = time.monotonic()
        stage = re.sub(r"[\W\d]", "", news)
        is_new = stage not in self._stages
        if is_new:
            self._stages.add(stage)
            log.info("%s", news)
        elif self._seldom.is_due():
            progress_log.info("%s (%s so far)", news, duration(now - self._began))
        if is_new or now - self._told >= _REPORT_SECONDS:
            self._told = now
            self._tell(news)

    def end(self) -> None:
        if self._stages:
            self._tell("")
