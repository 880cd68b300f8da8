"""One server as a chunk sees it: its requests there, how many more it takes, and whether it is still up."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from tracemill.client.admission import Admission, OtherModel
from tracemill.client.backends.base import Ask, Backend, Piece, Size
from tracemill.client.backends.faults import Busy, Disconnected, Fault, NeverConnected
from tracemill.client.hangs import HangWatch
from tracemill.client.pool.limits import LimitWatch, Reading
from tracemill.client.pool.restarts import Comparison, RestartWatch
from tracemill.client.pool.window import Window
from tracemill.client.receiver import Receiver
from tracemill.dataset.runs.progress import ServerState
from tracemill.dataset.runs.usage import Limit
from tracemill.dataset.sessions import Session
from tracemill.errors import FatalError
from tracemill.launch.address import Address
from tracemill.launch.agent.health import Load
from tracemill.model.spec import ModelSpec
from tracemill.recipe import Recipe

_LOOKS_IN_A_SECOND = 4


class Outage(Exception):
    """The server died or hung while it had this request."""

    def __init__(self, alone: bool) -> None:
        self.alone = alone  # the server had no other request


@dataclass
class _Request:
    cutoff: asyncio.Timeout | None = None  # through which an outage interrupts it
    began: float = field(default_factory=time.monotonic)
    has_tokens: bool = False


class Endpoint:
    """One session with one server. It is never used again once down."""

    def __init__(
        self,
        address: Address,
        backend: Backend,
        session: Session,
        *,
        load: Load | None,
        size: Size,
        recipe: Recipe,
        model: ModelSpec,
        admission: Admission,
    ) -> None:
        self.backend = backend
        self.session = session
        self.note_progress = address.note_progress  # useful work resets the supervisor's limit on restarts
        self.window = Window(
            size, tells_load=load is not None, fixed=recipe.generate.concurrency, ceiling=address.most_requests
        )
        self._limits = LimitWatch(prefills_apart=bool(backend.sides))
        if load:
            self.window.note_load(load, ours=0)
            self._limits.note_load(load, time.monotonic())
        self.receiver = Receiver(
            backend, recipe.server.hang_timeout, pace=session.pace, in_parts=session.ignores_interval
        )
        self.context = session.server.room or model.context
        self.promised = 0  # requests that are on their way here from another server
        self.down: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # with the reason
        self._continues_all = all(self.receiver.can_continue(mode.sampling) for mode in model.in_every_mode)
        self._requests: dict[str, _Request] = {}
        self._orphans: list[str] = []  # requests that we have given up, and that may still be running there
        self._aborts: set[asyncio.Task[None]] = set()
        self._had_one_request = False  # when it went down
        self._hangs = HangWatch(backend, recipe.server.hang_timeout)
        self._restarts = RestartWatch(backend, load)
        tells_its_start = bool(address.start_id or (load and load.started))
        self._comparison = None if tells_its_start else Comparison(admission, backend, session)

    @property
    def in_flight(self) -> int:
        return len(self._requests)

    @property
    def has_room(self) -> bool:
        return self.in_flight + self.promised < self.window.limit

    @property
    def held(self) -> int:
        """All the requests at the server, whoever has sent them."""
        return self.in_flight + self.promised + self.window.others

    @property
    def oldest_request(self) -> float:
        """How many seconds the server has been working on our oldest request."""
        now = time.monotonic()
        return max((now - request.began for request in self._requests.values()), default=0)

    def state(self, server: str) -> ServerState:
        return ServerState(server, up=True, requests=self.in_flight, silence=self._hangs.silence())

    def reading(self, server: str, *, has_more: bool, lacks_prompts: bool) -> Reading:
        limit = Limit.PROMPTS if lacks_prompts else self._limits.limit()
        if limit is None and self.window.holds_back(self.held):
            limit = Limit.CONCURRENCY
        elif limit is None:
            limit = Limit.CLIENT if has_more else Limit.PROMPTS
        share = (self.in_flight + self.promised) / self.held if self.held else 1
        load = self._limits.load or Load(requests=0)
        return Reading(
            server, limit, share, gpus=load.gpus, slots=load.slots, cache_use=load.cache_use, started=load.started
        )

    @asynccontextmanager
    async def request(self) -> AsyncIterator[str]:
        """A new request id. If the server goes down, the block is interrupted and this raises Outage."""
        if self.down.done():
            raise NeverConnected("its session has ended")
        # /abort_request matches by prefix, and remembers an id that it doesn't know: so fixed length, never reused.
        rid = secrets.token_hex(16)
        self._requests[rid] = _Request()
        try:
            async with self._until_down(rid):
                yield rid
        except (Outage, asyncio.CancelledError):
            self._orphans.append(rid)
            raise
        except Fault as fault:
            await self._look_into(fault, rid)
            raise
        finally:
            del self._requests[rid]
        self._hangs.clock.note_progress()

    async def generate(self, ask: Ask) -> AsyncGenerator[Piece, None]:
        """Within `request`: a reply's pieces. If the caller leaves before the last, the server's slot is freed."""
        began, tokens, is_finished = time.monotonic(), 0, False
        try:
            async with aclosing(self.receiver.generate(ask)) as pieces:
                async for piece in pieces:
                    self._require_same_weights(piece)
                    self._requests[ask.rid].has_tokens = True
                    tokens += len(piece.output_ids)
                    is_finished = piece.finish_reason is not None
                    if piece.retractions:
                        self._limits.note_retraction(time.monotonic())
                    if len(piece.output_ids) > 1:
                        self.note_progress()
                    yield piece
        except GeneratorExit:
            if not is_finished:  # by itself, SGLang takes seconds to notice the closed connection
                abort = asyncio.create_task(self.backend.abort([ask.rid]))
                self._aborts.add(abort)
                abort.add_done_callback(self._aborts.discard)
            raise
        self.window.note_reply(tokens, time.monotonic() - began, ours=self.in_flight)

    def room_after(self, tokens: int) -> int | None:
        """How many tokens may follow so many, if the context is known. Asking for more is an error."""
        longest_prompt = self.session.server.max_prompt
        if longest_prompt and tokens >= longest_prompt:
            return 0
        return max(0, self.context - tokens - 1) if self.context else None

    async def watch(self) -> str:
        """Follow the server's load and health. Returns, with the reason, once the server is down."""
        watchers = [asyncio.create_task(self._follow_load()), asyncio.create_task(self._follow_health())]
        try:
            either: list[asyncio.Future[Any]] = [self.down, *watchers]
            done, _ = await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            for finished in done:
                finished.result()  # a watcher ends only with an error
        finally:
            for watcher in watchers:
                watcher.cancel()
        return self.down.result()

    async def verify(self) -> None:
        """Go down unless the server is still there, and has not restarted."""
        if not self.down.done() and (trouble := await self._restarts.trouble()):
            self.fail(trouble)

    def fail(self, why: str) -> None:
        if self.down.done():
            return
        self._had_one_request = self.in_flight <= 1 and not self.window.is_shared
        self.down.set_result(why)
        for request in self._requests.values():
            if request.cutoff:
                request.cutoff.reschedule(0)

    async def abort_all(self) -> list[str]:
        """Free the slots of our requests. Returns their ids, since a server that is away has not heard this."""
        rids = list(dict.fromkeys([*self._requests, *self._orphans]))
        await asyncio.gather(self.backend.abort(rids), *self._aborts)
        return list(dict.fromkeys([*rids, *self._orphans]))

    @asynccontextmanager
    async def _until_down(self, rid: str) -> AsyncIterator[None]:
        request, cutoff = self._requests[rid], asyncio.timeout(None)
        try:
            async with cutoff:
                request.cutoff = cutoff
                if self._comparison and (difference := await self._comparison.difference()):
                    self.fail(difference)  # its next session is then refused
                    raise Outage(alone=self._had_one_request)
                yield
        except TimeoutError:
            if cutoff.expired():
                raise Outage(alone=self._had_one_request) from None
            raise
        finally:
            request.cutoff = None

    async def _look_into(self, fault: Fault, rid: str) -> None:
        """Raises Outage if the fault has come from the server's going down."""
        if self._comparison:
            self._comparison.faults += 1
        if isinstance(fault, Busy):
            self.window.note_refusal()
        if isinstance(fault, Disconnected):
            await self.verify()
            if self.down.done() and not isinstance(fault, NeverConnected):
                self._orphans.append(rid)
                raise Outage(alone=self._had_one_request) from None

    def _require_same_weights(self, piece: Piece) -> None:
        before, now = self.session.server.weight_version, piece.weight_version
        if before is not None and now is not None and before != now:
            raise OtherModel(
                f"{self.backend.url} changed its weights during the run (version {before}, now {now}). "
                "None of the new ids is stored. Bring the earlier weights back, on a server that the run has to itself."
            )

    async def _follow_load(self) -> None:
        """The load is read more often while we share the server, or have to know whether a request is alone there."""
        while True:
            for look in range(_LOOKS_IN_A_SECOND):
                await asyncio.sleep(1 / _LOOKS_IN_A_SECOND)
                if not self.window.tells_load:
                    self.window.note_streams(self.receiver.streams)
                elif look == 0 or self.window.others or self.in_flight == 1:
                    await self.read_load()
            self.window.recover()

    async def read_load(self) -> None:
        ours = self.in_flight
        with suppress(Fault, FatalError):  # `_follow_health` judges whether the server is well
            if load := await self.backend.load():
                self.window.note_load(load, ours=max(ours, self.in_flight))
                self._limits.note_load(load, time.monotonic())

    async def _follow_health(self) -> None:
        while True:
            await asyncio.sleep(self._hangs.clock.interval)
            if await self._hangs.hangs(has_our_requests=bool(self._requests), owes_tokens=self._owes_tokens):
                self.fail(self._hangs.diagnosis)
            await self.verify()

    @property
    def _owes_tokens(self) -> bool:
        """Whether silence means a hang. Only parts are sure to be short; whole replies may take or queue for long."""
        if not (self._requests and self.receiver.in_parts and self._continues_all):
            return False
        has_begun = any(request.has_tokens for request in self._requests.values())
        return has_begun or not self.window.others  # ours may wait behind another chunk's
