"""One try: start the servers with a setting, and let the run's chunks work on them until there is a measurement."""

import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from msgspec.structs import replace

from tracemill.dataset.runs.closing import closed
from tracemill.dataset.runs.progress import reset_breaker
from tracemill.dataset.runs.tuning import Try
from tracemill.dataset.sessions import Session
from tracemill.errors import FatalError, Stopped, TracemillError
from tracemill.steps.pipeline import generate_all
from tracemill.steps.run import Observer, Run
from tracemill.steps.serve import check_servers, imports_to_score
from tracemill.steps.tune.comparison import SLICES, mean_of
from tracemill.steps.tune.gauge import Gauge, is_level
from tracemill.steps.tune.lines import with_setting
from tracemill.steps.tune.room import need_beyond
from tracemill.steps.tune.starts import Starts
from tracemill.storage import StorageError
from tracemill.storage.hold import HoldLost

LEAST_SLICES = 5
TOO_FEW_PROMPTS = "too few prompts were left to fill the servers."

_PIECES_IN_A_SLICE = 6  # for a request that is alone. In a full batch they are fewer.
_POLL_SECONDS = 2


class Stint:
    def __init__(self, run: Run, blank: Try, first: Try | None, *, slice_seconds: float, deadline: float) -> None:
        """`first` is the try of the recipe's own setting, unless this one is. That one has no deadline."""
        self._run = run
        self._blank = blank
        self._first = first
        self._deadline = deadline if first else float("inf")
        self._plans_in_rounds = bool(run.folder.plan().lanes)  # so more prompts may follow a drain
        self.gauge = Gauge(slice_seconds)
        self.starts = Starts(is_first_try=first is None)
        self._observer = Observer(self.gauge.note, self.starts.note, piece_seconds=slice_seconds / _PIECES_IN_A_SLICE)
        self._variant = run.under(with_setting(run.settings.recipe, blank.setting), self._observer)
        self._sessions: list[Session] = []
        self._start_seconds = 0.0

    def result(self) -> Try:
        """Raises only what is not the setting's fault, or is the recipe's own."""
        try:
            self._work()
        except (StorageError, HoldLost):
            raise
        except Stopped:
            if self._run.stop.is_set():
                raise
            return self._failed("tuning ended before its servers were ready.")
        except TracemillError as error:
            if self._first is None or (self._sessions and not self.starts.has_crashed):
                raise
            return self._failed(str(error).partition("\n")[0])
        return self._measured()

    @property
    def _is_late(self) -> bool:
        return time.monotonic() - self.starts.waited > self._deadline

    @property
    def _has_lost_a_server(self) -> bool:
        return self.gauge.seconds_without_a_server > self._run.recipe.server.outage_timeout

    def _work(self) -> None:
        budget, polled = self._run.budget(), 0.0
        with ThreadPoolExecutor(1) as thread:
            try:
                work = thread.submit(generate_all, self._variant, len(self._run.folder.plan().tasks), self._serve)
                while not wait([work], timeout=0.1).done and not self._run.stop.is_set():
                    if self._sessions:
                        self._pause_if_done()
                    elif self._is_late or budget.spent():
                        break
                    elif time.monotonic() - polled > _POLL_SECONDS:
                        polled = time.monotonic()
                        with suppress(StorageError):
                            budget.poll()
            finally:
                self._variant.stop.set()
        work.result()
        if self._run.stop.is_set():
            raise Stopped

    def _pause_if_done(self) -> None:
        """A crash ends the try at once. A second one would be held against the prompts in flight."""
        gauge = self.gauge
        has_failed = self.starts.has_crashed or self._has_lost_a_server
        has_run_dry = gauge.lacks_prompts and not self._plans_in_rounds
        if has_failed or self._is_late or has_run_dry or gauge.has_enough():
            gauge.end()
            self._observer.pause.set()

    def _serve(self, run: Run) -> None:
        began = time.monotonic()
        try:
            sessions = check_servers(run, run.stop, all_of_them=True, to_score=imports_to_score(run))
        finally:
            self._start_seconds = max(0, time.monotonic() - began - self.starts.waited)
        self._require_room(_room(sessions))
        reset_breaker(run.folder)
        self._sessions = sessions

    def _require_room(self, room: int | None) -> None:
        """A smaller KV pool can shorten the longest request that a server takes, and so cut replies."""
        if not (self._first and self._first.room and room) or room >= self._first.room:
            return
        if need := need_beyond(self._run, room):
            raise FatalError(
                f"it would cut a prompt with its reply at {room:,} tokens, and one may come to {need:,}. If the "
                "shorter is enough, say so with sampling.max_total_tokens, and tune again."
            )

    def _failed(self, why: str) -> Try:
        idle_seconds = 0 if self._sessions else self.starts.ran
        return replace(self._blank, failure=why, start_seconds=self._start_seconds, idle_seconds=idle_seconds)

    def _measured(self) -> Try:
        gauge, first = self.gauge, self._first
        slices = gauge.slices()
        if self.starts.has_crashed:
            return self._failed("a server crashed or hung in mid-work, as one does when it runs out of memory.")
        if self._has_lost_a_server:
            return self._failed("one of its servers was out of reach for longer than server.outage_timeout.")
        if len(slices) < LEAST_SLICES or not mean_of(slices[-SLICES:]).rate:
            was_ended = closed(self._run.folder) or (self._observer.pause.is_set() and not gauge.lacks_prompts)
            return self._failed("it had no steady work for long enough." if was_ended else TOO_FEW_PROMPTS)
        if first and gauge.gpus != first.gpus:
            return self._failed(f"it has run on {gauge.gpus} GPUs or servers, and the first try on {first.gpus}.")
        return replace(
            self._blank,
            start_seconds=self._start_seconds,
            flags=self._sessions[0].server.flags or {},
            servers=len(gauge.servers),
            gpus=gauge.gpus,
            slots=min(reading.slots for reading in gauge.servers.values()),
            room=_room(self._sessions),
            limit=gauge.limit,
            retractions=gauge.retractions,
            slices=slices,
            measured=mean_of(slices[-SLICES:]),
            was_level=is_level(slices),
        )


def _room(sessions: list[Session]) -> int | None:
    return min(filter(None, (session.server.room for session in sessions)), default=None)
