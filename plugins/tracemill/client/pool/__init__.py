"""A chunk's servers: how many requests they have room for, and which of them takes the next."""

import asyncio
import resource
import threading
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress

from filelock import AsyncFileLock

from tracemill import home
from tracemill.client.pool.endpoint import Endpoint
from tracemill.client.pool.limits import Reading
from tracemill.client.pool.roster import Roster
from tracemill.client.sessions import Sessions
from tracemill.launch.servers import Servers

_WORTH_MOVING = 1.5  # times the pace; the other server has to read the whole reply first


class Pool:
    def __init__(
        self,
        servers: Servers,
        sessions: Sessions,
        stop: threading.Event,
        *,
        preflight_again: bool,
        first_contact: bool = False,
    ) -> None:
        self.roster = Roster(
            servers,
            sessions,
            stop,
            preflight_again=preflight_again,
            first_contact=first_contact,
            on_change=self.changed,
        )
        self._servers = servers
        self._admission = sessions.admission
        self._change = asyncio.Event()
        self._lone_turn = asyncio.Lock()
        self._lone_requests = 0  # that wait for a server to themselves, or have one
        _allow_many_connections()

    @property
    def up(self) -> list[Endpoint]:
        return list(self.roster.up.values())

    @property
    def size(self) -> int:
        """How many requests the servers should hold in all."""
        return sum(endpoint.window.size for endpoint in self.up)

    @property
    def limit(self) -> int:
        """How many of those may be this chunk's."""
        return sum(endpoint.window.limit for endpoint in self.up)

    @property
    def is_in_use(self) -> bool:
        """By other chunks or clients."""
        return any(endpoint.window.others for endpoint in self.up)

    @property
    def sessions(self) -> set[str]:
        return {endpoint.session.id for endpoint in self.up}

    def readings(self, *, has_more: bool) -> list[Reading]:
        """`has_more`: whether the run has prompts that are not begun yet."""
        lacks_prompts = not has_more and any(endpoint.window.is_short_of(endpoint.held) for endpoint in self.up)
        return [
            endpoint.reading(self._servers.name(server), has_more=has_more, lacks_prompts=lacks_prompts)
            for server, endpoint in self.roster.up.items()
        ]

    def shorten_pieces(self, seconds: float) -> None:
        """Of the requests from now on, at the servers that are up."""
        for endpoint in self.up:
            endpoint.receiver.piece_seconds = seconds

    def are_one_model(self, sessions: Iterable[str]) -> bool:
        """Whether these sessions' ids may stand in one reply."""
        makers = [self._admission.makers.of(session) for session in set(sessions)]
        return len({maker.all_sessions[0] for maker in makers if maker}) < 2

    def changed(self) -> None:
        """Have all who wait in `until` look again."""
        self._change.set()
        self._change = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._change.wait()

    def give_way(self, ahead: int, their_size: int) -> None:
        """To the run's earlier chunks, which could send `ahead` requests, and have found `their_size` to be right."""
        size = self.size
        for endpoint in self.up:
            share = endpoint.window.size / size
            endpoint.window.give_way(round(ahead * share), round(their_size * share))
        self.changed()

    async def least_busy(self, preferred_session: str | None) -> Endpoint:
        """Or the preferred session's server, if it has room: its cache holds the conversation so far."""
        await self.until(lambda: not self._lone_requests and any(endpoint.has_room for endpoint in self.up))
        roomy = [endpoint for endpoint in self.up if endpoint.has_room]
        preferred = [endpoint for endpoint in roomy if endpoint.session.id == preferred_session]
        return min(preferred or roomy, key=lambda endpoint: endpoint.held / endpoint.window.size)

    def promise_faster(self, leaving: Endpoint) -> Endpoint | None:
        """A clearly faster server with an idle slot, if there is one. The caller has to take back its `promised`.

        While new prompts are waiting no slot is idle, so replies move only as a run drains.
        """
        pace = leaving.receiver.pace
        if not pace or self._lone_requests:
            return None
        idle = [endpoint for endpoint in self.up if endpoint.held < endpoint.window.slots]
        fastest = max(idle, key=lambda endpoint: endpoint.receiver.pace or 0, default=leaving)
        if (fastest.receiver.pace or 0) < _WORTH_MOVING * pace:
            return None
        fastest.promised += 1
        return fastest

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[Endpoint]:
        """A server with no other request of this chunk, and no other lone request from this host."""
        host_turn = AsyncFileLock(home.folder("sharing") / f"{self._servers.identity}.lock", run_in_executor=False)
        self._lone_requests += 1
        try:
            async with self._lone_turn, host_turn:
                yield await self._empty_server()
        finally:
            self._lone_requests -= 1
            self.changed()

    async def _empty_server(self) -> Endpoint:
        while True:
            await self.until(lambda: any(not endpoint.in_flight for endpoint in self.up))
            endpoint = next(endpoint for endpoint in self.up if not endpoint.in_flight)
            await endpoint.verify()
            await endpoint.read_load()  # a crash proves little if others have requests there
            if not endpoint.down.done():
                return endpoint


def _allow_many_connections() -> None:
    """Each request in flight is one, and the usual soft limit of 1,024 open files is too low for two servers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = 1 << 16 if hard == resource.RLIM_INFINITY else min(1 << 16, hard)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
