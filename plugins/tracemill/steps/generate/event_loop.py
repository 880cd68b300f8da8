"""An event loop for hundreds of streams. Waking for each piece would cost more than reading it."""

import asyncio
import selectors
from time import sleep

_MANY_CONNECTIONS = 64
_GATHER_SECONDS = 0.025  # nothing beside the seconds of work in a server's queue


class GatheringSelector(selectors.DefaultSelector):
    """Once it has nothing to do, it lets the pieces of many streams gather before it looks again."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if len(self.get_map()) < _MANY_CONNECTIONS or (timeout is not None and timeout <= 0):
            return super().select(timeout)
        if ready := super().select(0):
            return ready
        sleep(min(_GATHER_SECONDS, timeout or _GATHER_SECONDS))
        return super().select(0)


def new_loop() -> asyncio.AbstractEventLoop:
    return asyncio.SelectorEventLoop(GatheringSelector())
