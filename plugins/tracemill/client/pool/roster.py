"""Keep each of a recipe's servers connected: launch or reach it, preflight it, and try again when it fails."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tracemill.client.backends import connect
from tracemill.client.backends.base import Backend
from tracemill.client.backends.faults import Busy, Fault, patiently
from tracemill.client.pool.endpoint import Endpoint
from tracemill.client.sessions import Sessions
from tracemill.client.tasks import task_group
from tracemill.dataset.runs.progress import ServerState
from tracemill.errors import FatalError, Stopped, TracemillError
from tracemill.launch.address import Address
from tracemill.launch.reach.hosts import HostAway, LinkDropped
from tracemill.launch.servers import ServerId, Servers

log = logging.getLogger(__name__)

_LINK_WAS_BACK_SECONDS = 120  # longer than a try to connect and greet the agent takes


class NoServer(TracemillError):
    """No server can be had, so other chunks need not try."""


@dataclass
class _Status:
    endpoint: Endpoint | None = None
    is_connecting: bool = False  # it has been located, and is to pass preflight
    trouble: str = ""
    failing_since: float | None = None
    given_up: Exception | None = None
    start_id: str | None = None  # of the start that was last connected to
    orphans: list[str] = field(default_factory=list)  # requests that may still be running in that start

    @property
    def is_up(self) -> bool:
        return self.endpoint is not None and not self.endpoint.down.done()


class _Halt(threading.Event):
    """Ends the launches. It reads as set from the moment that `stop` is, so nothing is launched after that."""

    def __init__(self, stop: threading.Event) -> None:
        super().__init__()
        self._stop = stop

    def is_set(self) -> bool:
        return super().is_set() or self._stop.is_set()


class Roster:
    def __init__(
        self,
        servers: Servers,
        sessions: Sessions,
        stop: threading.Event,
        *,
        preflight_again: bool,
        first_contact: bool = False,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        """At a run's `first_contact`, a server that can't be reached is more likely a mistake than an outage.

        So only one that is starting, or whose link has dropped, is then waited for.
        """
        self._servers = servers
        self._sessions = sessions
        self._halt = _Halt(stop)
        self._preflight_again = preflight_again
        self._first_contact = first_contact
        self._on_change = on_change
        self._statuses: dict[ServerId, _Status] = {}

    @property
    def up(self) -> dict[ServerId, Endpoint]:
        statuses = list(self._statuses.items())  # another thread may ask
        return {server: status.endpoint for server, status in statuses if status.endpoint and status.is_up}

    @property
    def troubles(self) -> str:
        return " ".join(dict.fromkeys(status.trouble for status in self._statuses.values() if status.trouble))

    def is_settled(self, *, all_of_them: bool) -> bool:
        """Whether a server is up, and none is in preflight. With `all_of_them`, none is being launched either."""
        statuses = self._every_status()
        if not self.up or any(status.is_connecting for status in statuses):
            return False
        return not all_of_them or all(status.is_up or self._is_past_waiting_for(status) for status in statuses)

    def _every_status(self) -> list[_Status]:
        """With a blank one for each server that has not been tried yet."""
        return [self._statuses.get(server, _Status()) for server in self._servers.ids()]

    def _is_past_waiting_for(self, status: _Status) -> bool:
        if status.given_up:
            return True
        if status.failing_since is None:
            return False
        return time.monotonic() - status.failing_since > self._servers.recipe.server.outage_timeout

    def states(self) -> list[ServerState]:
        states = []
        for server in self._servers.ids():
            status, name = self._statuses.get(server, _Status()), self._servers.name(server)
            if status.endpoint and status.is_up:
                states.append(status.endpoint.state(name))
                continue
            trouble = status.trouble or (status.endpoint.down.result() if status.endpoint else "")
            headline = trouble.partition("\n")[0].removeprefix(f"{name}: ").removesuffix(".")
            states.append(ServerState(name, up=False, trouble=headline))
        return states

    async def watch(self) -> None:
        """Until cancelled. Raises when a server fails its preflight, or none can be had."""
        try:
            async with task_group() as group:
                while True:
                    for server in self._servers.ids():  # more may appear once a host has been reached
                        if server not in self._statuses:
                            self._statuses[server] = _Status()
                            group.create_task(self._keep_connected(server, self._statuses[server]))
                    await asyncio.sleep(0.2)
        finally:
            self._halt.set()

    async def _keep_connected(self, server: ServerId, status: _Status) -> None:
        while not status.given_up:
            if address := await self._locate(server, status):
                await self._use(address, status)
            if status.trouble:
                self._require_hope()
                await asyncio.sleep(min(2.0, self._servers.recipe.server.hang_timeout / 5))

    async def _locate(self, server: ServerId, status: _Status) -> Address | None:
        began = time.monotonic()
        try:
            return await self._servers.locate(server, self._halt, revive=status.start_id is None)
        except Stopped:
            raise
        except TracemillError as error:
            if self._first_contact and time.monotonic() - began > _LINK_WAS_BACK_SECONDS:
                status.failing_since = None  # the link held while the weights loaded, so this is a new outage
            may_pass = isinstance(error, LinkDropped if self._first_contact else HostAway)
            self._note_failure(status, str(error), given_up=None if may_pass else error)
            return None

    async def _use(self, address: Address, status: _Status) -> None:
        """Connect and preflight, and return once the server is down."""
        if address.start_id != (status.start_id or ""):
            status.failing_since = None
        status.is_connecting = True
        try:
            async with connect(address) as backend:
                status.endpoint = await self._open(address, backend, status)
                status.is_connecting = False
                status.trouble, status.failing_since = "", None
                self._on_change()
                try:
                    why = await status.endpoint.watch()
                    log.warning("%s is down (%s). Its replies will go on from their ids.", address.url, why)
                finally:
                    status.orphans = await status.endpoint.abort_all()
        except Fault as fault:
            may_pass = isinstance(fault, Busy) or not self._first_contact
            self._note_failure(status, f"{address.url}: {fault}.", given_up=None if may_pass else fault)
        status.is_connecting = False
        status.start_id = address.start_id

    async def _open(self, address: Address, backend: Backend, status: _Status) -> Endpoint:
        if address.start_id and address.start_id == status.start_id:  # only the link was away
            await backend.abort(status.orphans)
        # Where we can't tell one start of a server from the next, any return is taken for a new one.
        may_be_new = status.start_id is not None and not address.start_id
        fresh = self._preflight_again or may_be_new
        session = await self._sessions.open(backend, address.start_id, fresh=fresh, image=address.image)
        size, fixed = await patiently(backend.size), self._servers.recipe.generate.concurrency
        if self._first_contact and fixed and 0 < size.slots < fixed:
            log.warning(
                "generate.concurrency is %d, but %s runs only %d requests at once, and the rest wait in its queue. "
                "To run more, raise its max_running_requests, which is 48 by default if it speculates.",
                fixed,
                address.url,
                size.slots,
            )
        endpoint = Endpoint(
            address,
            backend,
            session,
            size=size,
            load=await patiently(backend.load),
            recipe=self._servers.recipe,
            model=self._servers.model,
            admission=self._sessions.admission,
        )
        endpoint.window.waits_its_turn = status.endpoint is not None  # it has been down
        return endpoint

    def _note_failure(self, status: _Status, trouble: str, given_up: Exception | None) -> None:
        is_news = status.failing_since is None
        status.trouble, status.given_up = trouble, given_up
        status.failing_since = status.failing_since or time.monotonic()
        if given_up:
            self._require_hope()
            log.warning("Work goes on without one of the servers. %s", trouble)
        elif is_news:
            log.warning("Waiting for a server. %s", trouble)

    def _require_hope(self) -> None:
        statuses = self._every_status()
        errors = [status.given_up for status in statuses if status.given_up]
        if len(errors) == len(statuses):
            raise self._all_given_up(errors)
        failures = [status.failing_since for status in statuses if status.failing_since]
        if len(failures) < len(statuses):
            return
        away = time.monotonic() - max(failures)
        if away > self._servers.recipe.server.outage_timeout:
            raise NoServer(
                f"No server has answered for {away:.0f} s (server.outage_timeout). {self.troubles} Finished "
                "generations are stored; bring a server back and run again."
            )

    def _all_given_up(self, errors: list[Exception]) -> Exception:
        if any(isinstance(error, Fault) for error in errors):
            fix = "See `tracemill server logs`" if self._servers.launch else "Start the server, or correct server.urls"
            return NoServer(f"No server is ready. {self.troubles} {fix}.")
        if all(isinstance(error, FatalError) for error in errors):
            return type(errors[0])(self.troubles)
        return NoServer(self.troubles)
