"""Work off a backlog: begin conversations as the servers have room, and journal each reply."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from tracemill.client.pool import Pool
from tracemill.client.reply import Replier
from tracemill.client.reply.growing import Paused, PieceStore
from tracemill.client.tasks import task_group
from tracemill.dataset import journal
from tracemill.dataset.conversation import Request
from tracemill.dataset.records import Asked, Prompt
from tracemill.dataset.runs.progress import SHARE_SECONDS
from tracemill.errors import FatalError, Stopped
from tracemill.steps.generate.breaker import Breaker
from tracemill.steps.generate.chunk import Attempt, Backlog
from tracemill.steps.generate.line import EarlierChunks, has_begun_all
from tracemill.steps.generate.meter import Meter
from tracemill.steps.generate.records import Unjudged
from tracemill.steps.generate.replay import replay, require_no_mismatch
from tracemill.steps.generate.turn import Turns
from tracemill.steps.run import Run
from tracemill.storage import StorageError

T = TypeVar("T")

_TICK_SECONDS = 0.1
_WRITTEN_SECONDS = 0.02  # between looks at whether a reply is stored
_LINE_SECONDS = 0.5  # between looks at the earlier chunks, while they leave us no room


class Conversations:
    def __init__(self, run: Run, attempt: Attempt, backlog: Backlog, next_may_load: threading.Event) -> None:
        self._run = run
        self._attempt = attempt
        self._reporter = attempt.reporter
        self._backlog = backlog
        self._next_may_load = next_may_load
        self._breaker = Breaker(run.folder, run.recipe.validation, run.chat, self._reporter.progress.stopped_by)
        self._earlier = EarlierChunks(run.folder, attempt.index)
        self._servers = run.servers()
        self._pool = Pool(self._servers, run.sessions(), run.stop, preflight_again=self._breaker.awaits_preflight)
        self._writer = journal.Writer(run.storage, run.id, attempt.index)
        self._store = PieceStore(self._writer.unfinished_replies, backlog.stored_stretches)
        self._replier = Replier(self._pool, run.recipe)
        self._turns = Turns(run, self._replier, self._store, has_follow_ups=attempt.has_follow_ups)
        launched_since = run.settings.started.timestamp() if run.recipe.server.launch else None
        self._meter = Meter(self._reporter.progress.usage, launched_since)
        self._judging = ThreadPoolExecutor(1)
        self._ending = threading.Event()
        self._keys_in_flight: dict[str, asyncio.Event] = {}
        self._active = 0  # conversations that need a slot
        self._awaiting_judgement = 0  # conversations that meanwhile leave their slots to others
        self._unbegun = len(backlog.conversations)
        self._no_later_prompts = attempt.index == attempt.last_index

    async def run(self) -> None:
        try:
            async with task_group() as group:
                conversing = group.create_task(self._converse_all())
                helpers = [
                    self._pool.roster.watch(),
                    self._tick(conversing),
                    self._exchange_news(),
                    self._wait_in_line(),
                ]
                helping = [group.create_task(helper) for helper in helpers]
                await asyncio.wait([conversing])
                self._count_tokens()
                self._measure()
                if not self._replier.replay_sample.is_empty:
                    await asyncio.to_thread(self._close_writer)
                    in_a_hurry = self._is_closed() or (self._run.is_paused and not self._pool.up)
                    await replay(self._run, self._attempt.journal_folder, self._pool, in_a_hurry=in_a_hurry)
                for helper in helping:
                    helper.cancel()
        finally:
            self._close()

    async def _converse_all(self) -> None:
        await self._pool.until(lambda: self._pool.up)
        connected = time.monotonic()
        with suppress(StorageError):  # generation goes on while storage is away
            await asyncio.to_thread(self._earlier.poll)
        self._give_way()
        await self._pool.until(lambda: self._pool.is_in_use or time.monotonic() - connected >= self._earlier.head_start)
        await self._pool.until(lambda: self._pool.limit)
        with suppress(StorageError):
            await asyncio.to_thread(self._breaker.begin)
            await asyncio.to_thread(self._attempt.budget.poll)
        self._reporter.begin(self._pool.size)
        self._measure()
        async with task_group() as group:
            for prompt, sample in self._backlog.conversations:
                await self._pool.until(lambda: self._active < self._pool.limit)
                if self._is_closed() or self._run.is_paused:
                    return
                self._active += 1
                self._unbegun -= 1
                group.create_task(self._converse_until_paused(prompt, sample))

    async def _converse_until_paused(self, prompt: Prompt, sample: int) -> None:
        with suppress(Paused):
            await self._converse(prompt, sample)

    async def _converse(self, prompt: Prompt, sample: int) -> None:
        next_request = partial(self._backlog.records.next_request, prompt, sample)
        tokens = 0
        while (request := await self._once_judged(next_request)) and not self._is_closed():
            if twin := self._keys_in_flight.get(request.key):  # another conversation begins the same way
                await twin.wait()
            else:
                tokens += await self._take_turn(Asked(prompt, sample, request.turn), request)
        if request is None:
            self._reporter.conversation_done(prompt.source, tokens)
        self._active -= 1
        self._pool.changed()

    async def _take_turn(self, asked: Asked, request: Request) -> int:
        """Returns the reply's tokens."""
        records = self._backlog.records
        self._keys_in_flight[request.key] = asyncio.Event()
        ticket = None if request.again else self._breaker.ticket()
        sent = time.monotonic()
        trace = await self._turns.take(asked.prompt, request)
        seconds = time.monotonic() - sent
        trace = records.add(trace, asked, self._writer)
        self._keys_in_flight.pop(request.key).set()
        if records.needs_judging:
            self._breaker.observe(ticket, trace, asked.prompt.mode)  # a broken server is not to wait for a slow grader
            trace = await self._once_judged(partial(records.with_judgement, trace, asked))
        reasons = self._attempt.rules[asked.prompt.source].reasons(trace.generation.faults)
        self._reporter.reply(asked.prompt, trace, reasons, seconds)
        self._breaker.observe(ticket, trace, asked.prompt.mode)
        return trace.generation.output_tokens + trace.generation.lost_tokens

    async def _once_judged(self, look: Callable[[], T]) -> T:
        """What `look` returns once the records that it looks up have their judgements."""
        while True:
            try:
                return look()
            except Unjudged as error:
                unjudged = error
            self._active -= 1
            self._awaiting_judgement += 1
            self._pool.changed()
            await asyncio.get_running_loop().run_in_executor(self._judging, self._judge_when_stored, unjudged)
            self._awaiting_judgement -= 1
            self._active += 1

    def _judge_when_stored(self, unjudged: Unjudged) -> None:
        while self._writer.is_unwritten(unjudged.record.id):
            if not self._active:  # no other reply would join it in the segment
                self._writer.hurry()
            if self._ending.wait(_WRITTEN_SECONDS):
                raise Stopped
        self._backlog.records.work_out(unjudged, self._ending)

    def _count_tokens(self) -> None:
        count, self._store.tokens_received = self._store.tokens_received, 0
        if count:
            self._reporter.tokens_arrived(count)

    def _measure(self) -> None:
        if not self._reporter.has_begun:
            return
        has_more = self._unbegun > 0 or self._awaiting_judgement > 0 or not self._no_later_prompts
        readings = self._pool.readings(has_more=has_more and not (self._is_closed() or self._run.is_paused))
        arrivals, self._store.arrivals = self._store.arrivals, []
        self._meter.note(readings, arrivals, time.time())
        if observer := self._run.observer:
            self._pool.shorten_pieces(observer.piece_seconds)
            observer.note(self._attempt.index, readings, arrivals, time.time())

    def _is_closed(self) -> bool:
        self._count_tokens()
        return self._attempt.closed is not None

    def _give_way(self) -> None:
        earlier = self._earlier.using([self._servers.name(server) for server in self._servers.ids()])
        ahead = sum(progress.demand for progress in earlier)
        self._pool.give_way(ahead, their_size=max((progress.slots for progress in earlier), default=0))
        if self._reporter.has_begun and ahead <= 2 * self._pool.size:
            self._next_may_load.set()

    async def _tick(self, conversing: asyncio.Task[None]) -> None:
        """What must happen promptly, and never waits for storage."""
        while True:
            if self._run.stop.is_set():
                raise Stopped
            if self._writer.error:
                raise self._writer.error
            self._give_way()
            self._measure()
            self._store.is_pausing = self._run.is_paused
            if self._is_closed() or (self._run.is_paused and not self._store.streams):
                conversing.cancel()  # what the replies have so far is stored, and the next run goes on from there
            self._reporter.log(periodic=True)
            await asyncio.sleep(_TICK_SECONDS)

    async def _wait_in_line(self) -> None:
        while True:
            await asyncio.sleep(SHARE_SECONDS if self._reporter.has_begun else _LINE_SECONDS)
            with suppress(StorageError):
                await asyncio.to_thread(self._earlier.poll)
                if not (self._unbegun or self._no_later_prompts):
                    last = self._attempt.last_index
                    self._no_later_prompts = await asyncio.to_thread(has_begun_all, self._run.folder, last)

    async def _exchange_news(self) -> None:
        progress = self._reporter.progress
        while True:
            progress.servers = self._pool.roster.states()
            progress.demand = self._reporter.left - self._awaiting_judgement
            progress.unbegun = self._unbegun
            progress.longest_in_flight = self._store.longest
            progress.slots = self._pool.size or progress.slots
            with suppress(StorageError):
                await asyncio.to_thread(self._read_and_write_news)
            await asyncio.sleep(SHARE_SECONDS)

    def _read_and_write_news(self) -> None:
        self._breaker.poll()
        require_no_mismatch(self._run.folder)
        self._attempt.budget.poll()
        if retired := journal.retired_sessions(self._run.storage) & self._pool.sessions:
            raise FatalError(f"Server session {min(retired)} was discarded. Fix the server, then run again.")
        self._reporter.save("running")
        self._backlog.records.save_now_and_then()

    def _close_writer(self) -> None:
        self._writer.close(self._run.recipe.server.outage_timeout, self._run.stop)

    def _close(self) -> None:
        self._ending.set()
        self._reporter.progress.cut_off_tokens = self._store.tokens_cut_off
        # Together, since SIGTERM leaves 5 s for both. A closed run's server stops while the chunk is writing.
        with ThreadPoolExecutor(1) as beside:
            beside.submit(self._servers.close, self._is_closed())
            self._close_writer()
        with suppress(StorageError):  # the other chunks have breakers of their own
            self._breaker.save()
        self._judging.shutdown(cancel_futures=True)
        self._backlog.records.save()
