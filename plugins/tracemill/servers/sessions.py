"""Server sessions. A session is one life of one server as a run saw it pass preflight; every record names one."""

import asyncio
import logging
import os
import threading
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

import msgspec

from tracemill import home
from tracemill.dataset.journal import retired_sessions
from tracemill.dataset.records import Ids, digest
from tracemill.dataset.runs.results import Run, RunRef
from tracemill.dataset.storage import Storage, documents
from tracemill.errors import FatalError, UsageError
from tracemill.model.checks import Reading, explain_unsplit, find_faults
from tracemill.recipe.connections import Connections
from tracemill.recipe.schema import Sampling, Server
from tracemill.servers.backends.faults import Busy, Reply, patiently
from tracemill.servers.backends.hangs import Pulse
from tracemill.servers.backends.sglang import Client, ServerInfo
from tracemill.servers.host.folder import ServerFolder
from tracemill.servers.launch.launcher import Launcher
from tracemill.servers.preflight import REPLAY, Check, Preflight
from tracemill.servers.preflight.canaries import Judged
from tracemill.servers.preflight.scoring import LEAST_TOLERANCE

log = logging.getLogger(__name__)


class Session(msgspec.Struct, frozen=True):
    id: str
    run: str
    url: str
    started: datetime
    server: ServerInfo
    preflight: list[Check]
    takes_seeds: bool = True
    tolerance: float = LEAST_TOLERANCE  # of the replay proof

    @property
    def can_replay(self) -> bool:
        return any(check.name == REPLAY and check.status != "not checked" for check in self.preflight)


def read_session(storage: Storage, session_id: str) -> Session | None:
    return documents.read(storage, f"work/sessions/{session_id}.json", Session)


def session_ids(storage: Storage) -> list[str]:
    return [key.rpartition("/")[2].removesuffix(".json") for key in storage.list("work/sessions")]


def run_sessions(run: Run) -> list[Session]:
    """This run's last session with each life of each server, oldest first."""
    found = documents.read_all(run.storage, run.storage.list(run.key("sessions")), Session)
    return sorted(found, key=lambda session: session.started)


def where_session_was(session_id: str) -> RunRef | None:
    """The run that a session belongs to, if it was opened on this host."""
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((home.folder("sessions") / session_id).read_bytes(), type=RunRef)
    return None


def _api_key(saved: str | None, place: str) -> str | None:
    """A key that was read from a file often keeps its line end."""
    key = (saved or "").strip()
    if not key.isprintable():
        raise UsageError(f"The API key in {place} has a line break or an invisible character inside. Set it again.")
    return key or None


def connection_servers(connections: Connections, name: str) -> tuple[list[str], str | None]:
    """The URLs and the API key in a connection."""
    login = connections.login(name)
    key = _api_key(login.secret, f"the connection {name!r}")
    try:
        return Server(urls=[url.strip() for url in login.url.split(",")]).urls or [], key
    except ValueError:
        raise UsageError(f"The connection {name!r} needs a host such as http://gpu1:30000.") from None


class Servers:
    """Where a run's requests go: the server that it launches on this host, or those it attaches to."""

    def __init__(self, run: Run, owner: str | None = None) -> None:
        self._run = run
        # The data set rather than the run, so that a resumed run's teardown also ends its dead forerunner's claim.
        self.owner = owner or run.recipe.uri
        server = run.recipe.server
        self.api_key = _api_key(os.environ.get(server.api_key_env), server.api_key_env)
        self.urls = server.urls or []
        if server.connection:
            self.urls, key = connection_servers(run.connections, server.connection)
            self.api_key = key or self.api_key
        self.launcher = (
            Launcher(run.settings.model, server, server.launch, self.api_key, run.hub_token) if server.launch else None
        )
        self.folder = self.launcher.folder if self.launcher else ServerFolder(digest(sorted(self.urls))[:12])

    def __len__(self) -> int:
        return len(self.urls) or 1

    async def locate(self, slot: int, stop: threading.Event, revive: bool = True) -> tuple[str, str]:
        """A server's address and, if we launched it, which of its lives this is."""
        if not self.launcher:
            return self.urls[slot], ""
        state = await asyncio.to_thread(self.launcher.ensure, self.owner, stop, revive=revive)
        return state.command.url, state.life

    async def open_session(self, client: Client, life: str, *, fresh: bool) -> Session:
        """This run's session with a server, after a preflight unless it has passed one in this life.

        Raises a Fault if the server isn't up, and FatalError if it is the wrong one.
        """
        run = self._run
        load = await patiently(client.load)
        if not (load and load.requests) and not life and not await client.healthy():
            raise Busy("it is starting, or not healthy")
        info = await patiently(client.describe)
        pointer = f"sessions/{digest(client.url, life, None if life else load and load.started, info)}.json"
        session = None if fresh else await asyncio.to_thread(self._standing, pointer)
        if session is None:
            log.info("Preflight of %s", client.url)
            chat = await asyncio.to_thread(lambda: run.chat)
            tools = await asyncio.to_thread(run.prompts_with_tools)
            preflight = Preflight(client, info, chat, run.recipe, partial(_judge, run), tools > 0)
            checks = await Pulse(client, run.recipe.server.hang_timeout).unless_hung(preflight.run())
            found = preflight.takes_seeds, preflight.tolerance
            session = Session(uuid.uuid4().hex[:12], run.id, client.url, datetime.now(UTC), info, checks, *found)
            await asyncio.to_thread(self._store, session, pointer)
            if clamp := clamped(run.recipe.sampling, info.room):
                log.warning("%s", clamp)
        return session

    def _standing(self, pointer: str) -> Session | None:
        session = self._run.read(pointer, Session)
        usable = session and not _failure(session) and session.id not in retired_sessions(self._run.storage)
        return session if usable else None

    def _store(self, session: Session, pointer: str) -> None:
        documents.write(self._run.storage, f"work/sessions/{session.id}.json", session)
        self._run.write(pointer, session)
        with suppress(OSError):
            home.replace_file(home.folder("sessions") / session.id, msgspec.json.encode(self._run.ref))
        if check_ := _failure(session):
            raise FatalError(f"{session.url} failed the preflight check '{check_.name}': {check_.detail}.")
        log.info("Server session %s", session.id)


def clamped(sampling: Sampling, context: int | None, prompt_tokens: int = 1) -> str | None:
    """A notice, if the context would cut a reply before the recipe's own limits do."""
    if context is None or prompt_tokens + sampling.cap(prompt_tokens) <= context:
        return None
    return (
        f"The context of {context:,} tokens holds a prompt and its reply, so replies are cut before "
        f"sampling.max_new_tokens ({sampling.max_new_tokens:,}). If they need more, raise the server's context_length."
    )


def _failure(session: Session) -> Check | None:
    return next((check for check in session.preflight if check.status == "failed"), None)


def _judge(run: Run, prompt_ids: Ids, reply: Reply) -> Judged:
    """A canary's faults, less those that the recipe keeps."""
    stopped = reply.finish_reason == "stop"
    reading = Reading(run.chat, reply.output_ids, stopped, run.chat.split(prompt_ids, reply.output_ids, stopped))
    faults = [f for f in find_faults(reading) if f == "truncated" or run.recipe.validation.policy(f) != "keep"]
    fatal = explain_unsplit(reading) if "reasoning_unsplit" in faults else None
    return Judged(run.chat.decode(reply.output_ids), faults, reading.parts.opened, fatal)
