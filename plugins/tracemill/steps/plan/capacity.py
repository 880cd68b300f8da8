"""What a plan takes from its servers: how large a chunk should be, and which replies they can mend."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tracemill.client.backends import connect
from tracemill.client.backends.base import Backend
from tracemill.client.backends.faults import Fault
from tracemill.client.pool.window import MOST_SLOTS
from tracemill.client.rendering import calls_unparsed, tool_parser
from tracemill.dataset.journal import Index
from tracemill.dataset.migrations.replies import sessions_with_misread_calls
from tracemill.dataset.runs.results import Mendable
from tracemill.dataset.sessions import Session, launch_digest, read_session
from tracemill.errors import TracemillError
from tracemill.launch.address import Address
from tracemill.launch.plan.parallel import layout, number
from tracemill.launch.servers import Servers
from tracemill.model import families
from tracemill.model.spec import ModelSpec
from tracemill.recipe import Recipe
from tracemill.recipe.launch import Launch
from tracemill.storage import Storage

_ASK_SECONDS = 5
_USUAL_CHUNK, _USUAL_SLOTS = 1000, 500


def chunk_size(recipe: Recipe, servers: Callable[[], Servers], prompts: int) -> int:
    """Twice the slots. A chunk lasts as long as its longest reply, so a few smaller ones couldn't fill them."""
    settings, launch = recipe.generate, recipe.server.launch
    if settings.chunk_size or prompts <= _USUAL_CHUNK:
        return settings.chunk_size or _USUAL_CHUNK
    if launch:
        slots = (settings.concurrency or _USUAL_SLOTS * layout(launch.args).replicas) * launch.likely_replicas
    else:
        slots = settings.concurrency or max(_ask_each(servers(), _slots), default=0)
    return max(_USUAL_CHUNK, 2 * min(slots, MOST_SLOTS))


def mendable(
    storage: Storage, recipe: Recipe, model: ModelSpec, servers: Callable[[], Servers], index: Index
) -> Mendable:
    """In doubt there is nothing to mend, so that no night starts a server in vain."""
    outgrown = _outgrown(storage, recipe, model, servers, index.cut_by_context)
    unparsed = _unparsed(storage, recipe, model, servers, index.with_invalid_calls)
    return Mendable(outgrown, unparsed + sessions_with_misread_calls(storage, index))


def _unparsed(
    storage: Storage, recipe: Recipe, model: ModelSpec, servers: Callable[[], Servers], suspects: set[str]
) -> list[str]:
    launch, family = recipe.server.launch, families.named(model.family)
    found = (read_session(storage, id_) for id_ in sorted(suspects))
    sessions = [session for session in found if session and not session.parses_calls]

    async def parses(backend: Backend) -> int:
        parser = tool_parser(backend, family, await backend.describe())
        return bool(parser and not await calls_unparsed(backend, parser))

    if launch:
        has_parser = launch.args.get("tool_call_parser", family.tool_parser)
        return [session.id for session in sessions if has_parser and session.launch_args != launch_digest(launch)]
    return [session.id for session in sessions] if sessions and _ask_each(servers(), parses) else []


def _outgrown(
    storage: Storage, recipe: Recipe, model: ModelSpec, servers: Callable[[], Servers], cut: dict[str, int]
) -> list[str]:
    """`cut` has the longest row that each session has cut."""
    launch, outgrown = recipe.server.launch, []
    room = min(_ask_each(servers(), _room), default=None) if cut and not launch else None
    for id_, longest in cut.items():
        if (session := read_session(storage, id_)) is None:
            continue
        had = session.server.room or longest + 1  # a router tells none
        if _relaunched_larger(launch, model, session, had) if launch else room and room > had:
            outgrown.append(id_)
    return outgrown


def _relaunched_larger(launch: Launch, model: ModelSpec, session: Session, had: int) -> bool:
    """The KV cache may have been the limit, and only a start tells its size. So any change of flags gets one try."""
    asked = int(number(launch.args, "context_length"))
    if session.launch_args is None:  # we attached to that server, or an earlier release launched it
        return asked > (session.server.context or had)
    return session.launch_args != launch_digest(launch) and (asked or model.context or had + 1) > had


async def _room(backend: Backend) -> int | None:
    return (await backend.describe()).room


async def _slots(backend: Backend) -> int | None:
    size = await backend.size()
    return size.slots or _USUAL_SLOTS * size.servers


def _ask_each(servers: Servers, question: Callable[[Backend], Awaitable[int | None]]) -> list[int]:
    """The answers of the servers that are up now, and tell."""

    async def ask(url: str) -> int | None:
        with suppress(Fault, TracemillError, TimeoutError):
            async with asyncio.timeout(_ASK_SECONDS), connect(Address(url, servers.api_key)) as backend:
                return await question(backend)
        return None

    async def ask_all() -> list[int | None]:
        return await asyncio.gather(*map(ask, servers.urls))

    with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has a running loop already
        return list(filter(None, thread.submit(asyncio.run, ask_all()).result()))
