"""What the hosts tell of a try's servers: how long they were waited for and ran, and whether one crashed."""

import threading
import time

from tracemill.launch.agent.folder import State


class Starts:
    """Any thread that locates a server may call `note`."""

    def __init__(self, *, is_first_try: bool) -> None:
        """Only the first try has a runtime to install and weights to download, so it waits until a server runs."""
        self._lock = threading.Lock()
        self._waiting_since = time.monotonic() if is_first_try else None
        self._waited = 0.0
        self._first_ran: float | None = None
        self._waited_before = 0.0  # the first server ran
        self._ready: dict[str, str] = {}  # the start that each server was last ready in
        self.has_crashed = False

    def note(self, server: str, state: State | None) -> None:
        """`state` is None while the server's job is in Slurm's queue."""
        with self._lock:
            if state is None:
                self._waiting_since = self._waiting_since or time.monotonic()
                self._ready.clear()
                return
            if server in self._ready:  # a dropped link changes no start, and a new Slurm job has had no restart
                is_restarted = state.restarts > 0 and state.start_id != self._ready[server]
                self.has_crashed |= is_restarted or state.phase == "failed"
            if state.phase == "failed":
                return
            if state.phase == "ready":
                self._ready[server] = state.start_id
            self._waited, self._waiting_since = self.waited, None
            if self._first_ran is None:
                self._first_ran, self._waited_before = time.monotonic(), self._waited

    @property
    def waited(self) -> float:
        """Seconds, for the queue and for downloads."""
        since = self._waiting_since
        return self._waited + (time.monotonic() - since if since else 0)

    @property
    def ran(self) -> float:
        """Seconds since the first server's process began, without later waits."""
        if self._first_ran is None:
            return 0
        return time.monotonic() - self._first_ran - (self.waited - self._waited_before)
