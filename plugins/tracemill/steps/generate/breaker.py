"""The circuit breaker: stop the whole run as soon as its replies fail far beyond what the gates allow."""

import uuid
from collections import Counter

import numpy as np

from tracemill.dataset.records import Trace
from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.progress import BREAKER, BreakerState, reset_breaker
from tracemill.errors import FatalError
from tracemill.model.chat import Chat
from tracemill.quality.checker import read_reply
from tracemill.quality.checks import CHECKS, explain_unsplit
from tracemill.recipe.schema import Validate
from tracemill.storage import documents

WINDOW = 100
_NEARLY_ALL = 0.95
_FEW = 3  # thoughts in the answer, which are no matter of chance
_SOUND, _FAULTY, _TRUNCATED, _UNSPLIT = b".ftu"


class Tripped(FatalError):
    def __init__(self, state: BreakerState) -> None:
        super().__init__(state.message)
        self.trip = state.trip


class Breaker:
    """Judges runs of consecutive *requests*, with those still in flight counted as sound.

    The order of arrival would mislead: empty replies all come first, and truncated ones all at once.
    """

    def __init__(self, run: RunFolder, gates: Validate, chat: Chat, stopped_by: str | None) -> None:
        self._run = run
        self._gates = gates
        self._chat = chat
        self._marks = bytearray()
        self._inherited = 0
        self._faults: Counter[str] = Counter()
        self._tripped: BreakerState | None = None
        # A trip is never retried automatically. So if it has stopped this chunk before, a person has cleared
        # the chunk since, and a new preflight may reset it.
        self._cleared = stopped_by
        state = self.poll()
        self.awaits_preflight = state.trip is not None
        share = self._gates.max_quarantined
        self._limits = {
            _UNSPLIT: _FEW,
            _FAULTY: WINDOW * max(0.5, (1 + share) / 2) if share < 1 else WINDOW + 1,
            _TRUNCATED: WINDOW * _NEARLY_ALL if self._gates.max_truncated < _NEARLY_ALL else WINDOW + 1,
        }

    def poll(self) -> BreakerState:
        """Raises if another chunk has tripped the breaker."""
        state = self._run.read(BREAKER, BreakerState) or BreakerState()
        if state.trip not in (None, self._cleared):
            raise Tripped(state)
        return state

    def begin(self) -> None:
        """Call after preflight and before the first request."""
        state = self.poll()
        if state.trip:
            reset_breaker(self._run)
        else:
            self._marks[:] = state.recent.encode()  # so that small chunks add up to a window
            self._inherited = len(self._marks)

    def ticket(self) -> int:
        self._marks.append(_SOUND)
        return len(self._marks) - 1

    def observe(self, ticket: int | None, trace: Trace, mode: str) -> None:
        """A reply may be shown again once it has its judgement. It counts once, and only with a ticket."""
        if ticket is None or self._marks[ticket] != _SOUND:
            return
        record = trace.generation
        if "reasoning_unsplit" in record.faults and "reasoning_unsplit" not in self._gates.checks:
            faults, mark = ["reasoning_unsplit"], _UNSPLIT
        elif record.finish_reason in ("length", "loop"):
            faults, mark = ["truncated" if record.finish_reason == "length" else "repetition"], _TRUNCATED
        else:
            faults, mark = [fault for fault in record.faults if self._gates.policy(fault) != "keep"], _FAULTY
        if not faults or record.finish_reason in ("no_room", "unrenderable"):
            return
        self._marks[ticket] = mark
        self._faults.update(faults)
        nearby = np.frombuffer(bytes(self._marks[max(0, ticket - WINDOW + 1) : ticket + WINDOW]), np.uint8)
        worst = int(np.convolve(nearby == mark, np.ones(WINDOW, int)).max())
        if worst >= self._limits[mark] and self._tripped is None:
            self._tripped = BreakerState(trip=uuid.uuid4().hex, message=self._message(worst, faults, trace, mode))
            raise Tripped(self._tripped)

    def save(self) -> None:
        ours = self._marks[self._inherited :].decode()

        def merged(stored: BreakerState | None) -> BreakerState:
            stored = stored or BreakerState()
            if self._tripped:
                return self._tripped
            return stored if stored.trip else BreakerState((stored.recent + ours)[-WINDOW:])

        if ours:
            documents.update(self._run.storage, self._run.key(BREAKER), BreakerState, merged)

    def _message(self, count: int, faults: list[str], trace: Trace, mode: str) -> str:
        fault = max(faults, key=self._faults.__getitem__)
        text = trace.generation.error or self._chat.decode(trace.output_ids)
        sample = text if len(text) < 400 else f"{text[:200]} [...] {text[-200:]}"
        if fault == "reasoning_unsplit":
            reply = read_reply(self._chat.of(mode), trace)
            return (
                f"The circuit breaker stopped the run: {explain_unsplit(reply)}. If such "
                f"replies are rare slips, set validate.checks.reasoning_unsplit: quarantine.\nSample: {sample!r}"
            )
        return (
            f"The circuit breaker stopped the run: {count} replies within {WINDOW} failed, most as {fault}.\n"
            f"Sample: {sample!r}\n"
            f"Likely cause: {CHECKS[fault].cause if fault in CHECKS else 'see that check'}.\n"
            f"If the server was at fault, fix it, retire its replies with `tracemill discard "
            f"{trace.generation.session}`, and run again."
        )
