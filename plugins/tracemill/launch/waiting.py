"""Waiting for a server, and saying now and then what for."""

import logging
import threading
import time
from collections.abc import Callable

from tracemill.errors import Stopped
from tracemill.launch.agent.folder import State

log = logging.getLogger(__name__)

_REPORT_SECONDS = 15


class Waiting:
    def __init__(
        self, stop: threading.Event, tell: Callable[[str], None], note: Callable[[State | None], None] = lambda _: None
    ) -> None:
        """`tell` is given the news as it is logged, and an empty text once the wait is over.

        `note` is given the state of a server that runs or has failed, and None while its job is in Slurm's queue.
        """
        self.stop = stop
        self.note = note
        self._tell = tell
        self._topic = ""
        self._topic_began = time.monotonic()
        self._reported = time.monotonic()

    def pause(self, news: str, seconds: float) -> None:
        """The part of the news before a colon is its topic. A new topic is reported at once."""
        if news:
            self._report(news)
        if self.stop.wait(seconds) or self.stop.is_set():
            raise Stopped

    def _report(self, news: str) -> None:
        now = time.monotonic()
        topic = news.partition(":")[0]
        if topic != self._topic:
            self._topic = topic
            self._topic_began = now
        elif now - self._reported < _REPORT_SECONDS:
            return
        self._reported = now
        log.info("%s (%.0f s)", news, now - self._topic_began)
        self._tell(news)

    def end(self) -> None:
        if self._topic:
            self._tell("")
