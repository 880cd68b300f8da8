"""Watch a server for a hang from the client's side, where the tokens that arrive count as progress too."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from tracemill.client.backends.base import Backend
from tracemill.client.backends.faults import Fault
from tracemill.launch.agent.health import HangClock

T = TypeVar("T")


class HangWatch:
    def __init__(self, backend: Backend, hang_timeout: float) -> None:
        self._backend = backend
        self._tokens_seen = backend.tokens_received
        self._tokens_seen_between_readings = backend.tokens_received
        self.clock = HangClock(hang_timeout)
        self.diagnosis = (
            f"it makes no progress for {hang_timeout:.0f} s; if it is merely slow to read a prompt, raise "
            "server.hang_timeout"
        )

    def silence(self) -> float:
        """The seconds without progress, or 0 while a working server could have as many between two readings.

        It looks at the tokens itself, since a reading of a frozen server doesn't return.
        """
        if self._tokens_seen_between_readings != self._backend.tokens_received:
            self._tokens_seen_between_readings = self._backend.tokens_received
            self.clock.note_progress()
        return self.clock.silence if self.clock.silence > 2 * self.clock.interval else 0

    async def hangs(self, *, has_our_requests: bool, owes_tokens: bool) -> bool:
        """Take one reading.

        A health check can pass on a server that does nothing for us: one that has lost our requests, or a router,
        which answers for itself alone. `owes_tokens` says that a working server would be sending us some.
        """
        if self._tokens_seen != self._backend.tokens_received:
            self._tokens_seen = self._backend.tokens_received
            self.clock.note_progress()
            return False
        with suppress(Fault, TimeoutError):
            async with asyncio.timeout(self.clock.timeout):
                load = await self._backend.load()
                is_busy = self.clock.note_load(load)
                should_be_busy = has_our_requests if load else owes_tokens
                if not is_busy and not should_be_busy and await self._backend.healthy():
                    self.clock.note_progress()
        return self.clock.has_run_out

    async def unless_hung(self, work: Coroutine[Any, Any, T], *, owes_tokens: bool) -> T:
        """Do some work with the server, however slow. Raises a Fault if the server hangs meanwhile."""
        task = asyncio.create_task(work)
        try:
            while True:
                await asyncio.wait([task], timeout=self.clock.interval)
                if task.done():
                    return task.result()
                if await self.hangs(has_our_requests=False, owes_tokens=owes_tokens):
                    raise Fault(self.diagnosis)
        finally:
            task.cancel()
