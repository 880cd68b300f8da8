"""One run at a time works on a data set, so that none pays for another's prompts or takes its place.

The run that *holds* the data set says so in a small file, and renews it every few seconds while one of its steps is
working. Another run waits until the hold is released, or has lapsed. A run that was only idle between two Airflow
tasks may so lose its hold. Its next step then waits in turn, and afterwards finds the other's replies in the journal.

A step that is paused, or cut off from storage, may lose its hold too. What it has in memory may then be out of date, or
forgotten, so it writes through `Hold.storage`, which refuses once anyone else has had the hold.

Trials have a hold of their own, so that they need not wait for a run of days.
"""

import logging
import math
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from tracemill import home, scratch
from tracemill.errors import Stopped, TracemillError
from tracemill.storage import Storage, StorageError, documents
from tracemill.storage.base import Entry

log = logging.getLogger(__name__)

LAPSE_SECONDS = 30.0
_RENEW_SECONDS = 5.0
_POLL_SECONDS = 1.0
_REPORT_SECONDS = 600.0


def has_lapsed(written: float) -> bool:
    """The one rule for whether a process is gone: what it keeps writing to storage was last written too long ago."""
    return time.time() - written >= LAPSE_SECONDS


class HoldLost(TracemillError):
    """Someone else has had the data set while a step was silent."""


class Holder(msgspec.Struct, frozen=True):
    name: str | None = None  # a run's id; None once it is released
    host: str = ""
    renewed: float = 0
    turn: int = 0  # counts up whenever the hold goes to another name
    last_name: str | None = None  # the same as `name`, but it stays after the release

    @property
    def live(self) -> bool:
        if self.name is None or has_lapsed(self.renewed):
            return False
        return not scratch.abandoned(_sign_of_life(self.name))


def last_holder(storage: Storage, trial: bool = False) -> Holder:
    return documents.read(storage, _key(trial), Holder) or Holder()


def live_holder(storage: Storage, trial: bool = False) -> Holder | None:
    holder = last_holder(storage, trial)
    return holder if holder.live else None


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
        self._storage = storage
        self._name = name
        self._key = _key(trial)
        self.storage: Storage = _FencedStorage(storage, self.require)
        self._writing = threading.Lock()
        self._renewing: threading.Event | None = None  # set to end it
        self._ours: Holder | None = None  # as it was last seen
        self._lost_to: str | None = None

    def take(self) -> Holder | None:
        """Returns the rival that has the hold instead, if one does."""

        def taken(holder: Holder | None) -> Holder:
            holder = holder or Holder()
            if holder.live and holder.name != self._name:
                return holder
            return self._renewed(holder)

        holder = documents.update(self._storage, self._key, Holder, taken)
        if holder.name != self._name:
            return holder
        self._ours = holder
        self._lost_to = None
        return None

    def require(self) -> None:
        """Raise if the hold was lost. Storage is asked only when the last renewal is overdue."""
        ours = self._ours
        if ours and self._renewing and time.time() - ours.renewed > LAPSE_SECONDS / 2:
            self._renew()
        if self._lost_to:
            raise HoldLost(
                f"{self._name} was silent for too long, and {self._lost_to} has worked on {self._storage.uri} "
                "meanwhile. So it writes nothing more. Run again, which keeps what is stored."
            )

    @contextmanager
    def kept(self, stop: threading.Event, then_release: bool = False) -> Iterator[None]:
        """Wait for the hold, and keep it renewed. Inside another `kept`, that one's hold has to stand."""
        if self._renewing:
            self.require()
        if not (self._renewing and self._ours):
            self._wait(stop)
        if self._renewing:  # an outer `kept` goes on renewing it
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

        def released(holder: Holder | None) -> Holder:
            if holder and holder.name != self._name:
                return holder
            return Holder(turn=holder.turn if holder else 0, last_name=self._name)

        with self._writing, suppress(TracemillError):
            self._ours = None
            documents.update(self._storage, self._key, Holder, released)

    def _renewed(self, holder: Holder) -> Holder:
        if holder.name == self._name and holder.live and time.time() - holder.renewed < _RENEW_SECONDS / 2:
            return holder  # another task of this run has just done it
        turn = holder.turn if holder.last_name == self._name else holder.turn + 1
        return Holder(name=self._name, host=os.uname().nodename, renewed=time.time(), turn=turn, last_name=self._name)

    def _renew(self) -> None:
        with self._writing:
            ours = self._ours
            if ours is None:
                return

            def renewed(holder: Holder | None) -> Holder:
                holder = holder or ours
                return self._renewed(holder) if is_still_ours(holder) else holder

            def is_still_ours(holder: Holder) -> bool:
                return holder.turn == ours.turn and holder.last_name == self._name

            holder = documents.update(self._storage, self._key, Holder, renewed)
            if is_still_ours(holder):
                self._ours = holder
            else:
                self._ours = None
                self._lost_to = holder.last_name or "another run"

    def _wait(self, stop: threading.Event) -> None:
        rival = self.take()
        reported = outage = -math.inf  # when each last happened
        while rival:
            if time.monotonic() - reported >= _REPORT_SECONDS:
                reported = time.monotonic()
                log.warning(
                    "%s is in use by %s on %s. This run waits for it, and then generates only what is still missing. "
                    "`tracemill finish` ends a run early, and a dead one is passed over within %.0f s.",
                    self._storage.uri,
                    rival.name,
                    rival.host,
                    LAPSE_SECONDS,
                )
            if stop.wait(_POLL_SECONDS):
                raise Stopped
            try:
                if time.monotonic() - outage > LAPSE_SECONDS:
                    rival = self.take()
                else:  # the holder could not renew during the outage either, so it gets the time to do that first
                    self._storage.exists(self._key)
            except StorageError:
                outage = time.monotonic()

    def _keep_renewing(self, ended: threading.Event) -> None:
        while not ended.wait(_RENEW_SECONDS):
            with suppress(TracemillError):
                self._renew()


@dataclass(frozen=True)
class KeptOut:
    storage: Storage  # to write through
    rival: Holder | None  # a run that is under way already


@contextmanager
def runs_kept_out(storage: Storage, purpose: str) -> Iterator[KeptOut]:
    """Take both holds, for a command that deletes files: a run that began meanwhile could plan on them."""
    name = f"{purpose}-{uuid.uuid4().hex[:8]}"
    with in_this_process(name), ExitStack() as stack:
        fenced = storage
        rival = None
        for hold in (Hold(storage, name), Hold(storage, name, trial=True)):
            if other := hold.take():
                rival = rival or other
            else:
                stack.enter_context(hold.kept(threading.Event(), then_release=True))
                fenced = _FencedStorage(fenced, hold.require)
        yield KeptOut(fenced, rival)


class _FencedStorage:
    """A view of storage that asks before each write whether it may still write."""

    def __init__(self, real: Storage, require: Callable[[], None]) -> None:
        """`require` raises to refuse a write."""
        self.uri = real.uri
        self.remote = real.remote
        self._real = real
        self._require = require

    def get(self, key: str) -> bytes:
        return self._real.get(key)

    def get_tagged(self, key: str) -> tuple[bytes, str]:
        return self._real.get_tagged(key)

    def open(self, key: str) -> BinaryIO:
        return self._real.open(key)

    def exists(self, key: str) -> bool:
        return self._real.exists(key)

    def list(self, folder: str) -> dict[str, Entry]:
        return self._real.list(folder)

    def folders(self, folder: str) -> set[str]:
        return self._real.folders(folder)

    def put(self, key: str, data: bytes) -> None:
        self._for_writing().put(key, data)

    def create(self, key: str, data: bytes | Path) -> bool:
        return self._for_writing().create(key, data)

    def copy(self, source: str, key: str) -> None:
        self._for_writing().copy(source, key)

    def replace(self, key: str, data: bytes, tag: str) -> bool:
        return self._for_writing().replace(key, data, tag)

    def delete(self, keys: Iterable[str]) -> None:
        self._for_writing().delete(keys)

    def old_copies(self, remove: bool) -> int:
        return self._for_writing().old_copies(remove)

    def sweep(self) -> None:
        self._for_writing().sweep()

    def _for_writing(self) -> Storage:
        self._require()
        return self._real


def _key(trial: bool) -> str:
    return f"work/holds/{'trial' if trial else 'run'}.json"


def _sign_of_life(name: str) -> Path:
    return home.home() / "holds" / name
