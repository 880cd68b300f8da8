"""Open a run's session with a server: prove the server right, once for each time that it starts."""

import asyncio
import logging
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from tracemill.dataset.journal import retired_sessions
from tracemill.dataset.runs.folder import RunFolder, RunRef
from tracemill.dataset.sessions import PreflightCheck, Session, launch_digest, store_session
from tracemill.errors import FatalError
from tracemill.model.chat import Chat
from tracemill.model.checks import explain_unsplit, find_faults
from tracemill.model.digest import digest
from tracemill.model.messages import Ids
from tracemill.model.reading import Reading
from tracemill.recipe import Recipe
from tracemill.recipe.schema import Validate
from tracemill.servers.backends.base import Backend, Reply
from tracemill.servers.backends.faults import Busy, patiently
from tracemill.servers.backends.hangs import HangWatch
from tracemill.servers.preflight import Preflight
from tracemill.servers.preflight.canaries import Judged

log = logging.getLogger(__name__)


class Sessions:
    def __init__(self, run: RunFolder, recipe: Recipe, chat: Callable[[], Chat]) -> None:
        self.run, self._recipe, self._chat = run, recipe, chat

    async def open(self, backend: Backend, start_id: str, *, fresh: bool) -> Session:
        """This run's session with a server, after a preflight unless it has passed one since it started.

        Raises a Fault if the server isn't up, and FatalError if it is the wrong one.
        """
        recipe = self._recipe
        load = await patiently(backend.load)
        if not (load and load.requests) and not start_id and not await backend.healthy():
            raise Busy("it is starting, or not healthy")
        info = await patiently(backend.describe)
        if info.side:
            raise FatalError(
                f"{backend.url} is a {info.side} server, which can't make a reply by itself. Attach to the router in "
                "front of the prefill and decode servers instead."
            )
        name = f"sessions/{digest(backend.url, start_id, None if start_id else load and load.started, info)}.json"
        session = None if fresh else await asyncio.to_thread(self._usable, name)
        if session is None:
            log.info("Preflight of %s", backend.url)
            chat = await asyncio.to_thread(self._chat)
            tools = await asyncio.to_thread(self.run.prompts_with_tools)
            preflight = Preflight(backend, info, chat, recipe, partial(_judge, chat, recipe.validation), tools > 0)
            # Preflight's requests are small, so where a server tells no load, as behind a router, silence is a hang.
            watch, received = HangWatch(backend, recipe.server.hang_timeout), backend.tokens_received
            checks = await watch.unless_hung(preflight.run(), owed_tokens=load is None)
            session = Session(
                id=uuid.uuid4().hex[:12],
                run=self.run.id,
                url=backend.url,
                started=datetime.now(UTC),
                server=info,
                preflight=checks,
                takes_seeds=preflight.takes_seeds,
                tolerance=preflight.tolerance,
                launch_args=launch_digest(recipe.server.launch),
                pace=preflight.pieces.pace,
                ignores_interval=preflight.pieces.bounded,
                preflight_tokens=backend.tokens_received - received,
            )
            ref = RunRef(uri=recipe.uri, connection=recipe.output.connection, run=self.run.id)
            await asyncio.to_thread(store_session, self.run, name, session, ref)
            if failure := _failure(session):
                raise FatalError(f"{session.url} failed the preflight check '{failure.name}': {failure.detail}.")
            log.info("Server session %s", session.id)
            if clamp := clamped(recipe, info.room):
                log.warning("%s", clamp)
        return session

    def _usable(self, name: str) -> Session | None:
        session = self.run.read(name, Session)
        usable = session and not _failure(session) and session.id not in retired_sessions(self.run.storage)
        return session if usable else None


def clamped(recipe: Recipe, context: int | None, prompt_tokens: int = 1) -> str | None:
    """A notice, if the context would cut a reply before the recipe's own limits do."""
    sampling = max(recipe.samplings.values(), key=lambda each: each.cap(prompt_tokens))
    if context is None or prompt_tokens + sampling.cap(prompt_tokens) <= context:
        return None
    return (
        f"The context of {context:,} tokens holds a prompt and its reply, so replies are cut before "
        f"sampling.max_new_tokens ({sampling.max_new_tokens:,}). If they need more, raise the server's context_length."
    )


def _failure(session: Session) -> PreflightCheck | None:
    return next((check for check in session.preflight if check.status == "failed"), None)


def _judge(chat: Chat, validation: Validate, prompt_ids: Ids, reply: Reply) -> Judged:
    """A canary's faults, less those that the recipe keeps."""
    stopped = reply.finish_reason == "stop"
    reading = Reading(chat, reply.output_ids, stopped, chat.split(prompt_ids, reply.output_ids, stopped))
    faults = [f for f in find_faults(reading) if f == "truncated" or validation.policy(f) != "keep"]
    fatal = explain_unsplit(reading) if "reasoning_unsplit" in faults else None
    return Judged(chat.decode(reply.output_ids), faults, reading.parts.opened, fatal)
