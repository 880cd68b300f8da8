"""One run at a time works on a data set, so that none pays for another's prompts or takes its place.

The run that *holds* the data set says so in a small file, and renews it every few seconds while one of its steps is
working. Another run waits until the hold is released, or has lapsed. A run that was only idle between two Airflow
tasks may so lose its hold. Its next step then waits in turn, and afterwards finds the other's replies in the journal.

Trials have a hold of their own, so that they need not wait for a run of days.
"""

import logging
import math
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from tracemill import home, scratch
from tracemill.dataset.storage import Storage, StorageError, documents
from tracemill.errors import Stopped, TracemillError

log = logging.getLogger(__name__)

LAPSE_SECONDS = 30.0
_RENEW_SECONDS, _POLL_SECONDS, _REPORT_SECONDS = 5.0, 1.0, 600.0


class Holder(msgspec.Struct, frozen=True):
    name: str | None = None  # a run's id; None once it is released
    host: str = ""
    renewed: float = 0

    @property
    def live(self) -> bool:
        fresh = time.time() - self.renewed < LAPSE_SECONDS
        return self.name is not None and fresh and not scratch.abandoned(_sign_of_life(self.name))


def live_holder(storage: Storage, trial: bool = False) -> Holder | None:
    holder = documents.read(storage, _key(trial), Holder)
    return holder if holder and holder.live else None


@contextmanager
def in_this_process(name: str) -> Iterator[None]:
    """Tell this host that the holder ends with this process, so that no successor here waits for its hold to lapse."""
    with (home.folder("holds") / name).open("a+b", buffering=0) as file:
        scratch.lock(file)
        file.write(b"\n")
        yield
    for path in filter(scratch.abandoned, home.folder("holds").iterdir()):
        path.unlink(missing_ok=True)


class Hold:
    def __init__(self, storage: Storage, name: str, trial: bool = False) -> None:
        self._storage, self._name, self._key = storage, name, _key(trial)
        self._writing = threading.Lock()
        self._renewing: threading.Event | None = None  # set to end it
        self._ours = False

    def take(self) -> Holder | None:
        """Take or renew the hold. Returns the rival that has it instead, if one does."""

        def taken(holder: Holder | None) -> Holder:
            ours = holder is not None and holder.name == self._name
            if holder and holder.live and (not ours or time.time() - holder.renewed < _RENEW_SECONDS / 2):
                return holder
            return Holder(self._name, os.uname().nodename, time.time())

        holder = documents.update(self._storage, self._key, Holder, taken)
        self._ours = holder.name == self._name
        return None if self._ours else holder

    @contextmanager
    def kept(self, stop: threading.Event, then_release: bool = False) -> Iterator[None]:
        """Wait for the hold, and keep it renewed. Inside another `kept`, only a lost hold needs storage."""
        if not (self._renewing and self._ours):
            self._wait(stop)
        if self._renewing:
            yield
            return
        ended = self._renewing = threading.Event()
        threading.Thread(target=self._keep_renewing, args=[ended], daemon=True).start()
        try:
            yield
        finally:
            ended.set()
            self._renewing = None
            if then_release:
                self.release()

    def release(self) -> None:
        """If storage is away, the hold lapses instead."""
        if self._renewing:
            self._renewing.set()

        def released(holder: Holder | None) -> Holder:
            return holder if holder and holder.name != self._name else Holder()

        with self._writing, suppress(TracemillError):
            self._ours = False
            documents.update(self._storage, self._key, Holder, released)

    def _wait(self, stop: threading.Event) -> None:
        rival, reported, outage = self.take(), -math.inf, -math.inf
        while rival:
            if time.monotonic() - reported >= _REPORT_SECONDS:
                reported = time.monotonic()
                log.warning(
                    "%s is in use by %s on %s. This run waits for it, and then generates only what is still missing. "
                    "`tracemill finish` ends a run early, and a dead one is passed over within %.0f s.",
                    *(self._storage.uri, rival.name, rival.host, LAPSE_SECONDS),
                )
            if stop.wait(_POLL_SECONDS):
                raise Stopped
            try:
                if time.monotonic() - outage > LAPSE_SECONDS:
                    rival = self.take()
                else:  # the holder could not renew either, so it gets the time to
                    self._storage.exists(self._key)
            except StorageError:
                outage = time.monotonic()

    def _keep_renewing(self, ended: threading.Event) -> None:
        while not ended.wait(_RENEW_SECONDS):
            with self._writing, suppress(TracemillError):
                if not ended.is_set() and self._ours and (rival := self.take()):
                    log.warning("This run was silent, and %s has taken over. Its next step waits.", rival.name)


@contextmanager
def runs_kept_out(storage: Storage, purpose: str) -> Iterator[Holder | None]:
    """A run that began meanwhile could plan on what is about to go. Yields a run that is under way already."""
    name = f"{purpose}-{uuid.uuid4().hex[:8]}"
    with in_this_process(name), ExitStack() as stack:
        rivals = []
        for hold in (Hold(storage, name), Hold(storage, name, trial=True)):
            if rival := hold.take():
                rivals.append(rival)
            else:
                stack.enter_context(hold.kept(threading.Event(), then_release=True))
        yield next(iter(rivals), None)


def _key(trial: bool) -> str:
    return f"work/holds/{'trial' if trial else 'run'}.json"


def _sign_of_life(name: str) -> Path:
    return home.home() / "holds" / name
