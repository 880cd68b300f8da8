"""What a plan takes from its servers' size: how large a chunk should be, and which cut replies can go on."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from tracemill.dataset.sessions import Session, launch_digest, read_session
from tracemill.dataset.storage import Storage
from tracemill.errors import TracemillError
from tracemill.model.spec import ModelSpec
from tracemill.recipe import Recipe
from tracemill.recipe.schema import Launch
from tracemill.servers.addresses import Servers
from tracemill.servers.backends import connect
from tracemill.servers.backends.base import Backend
from tracemill.servers.backends.faults import Fault
from tracemill.servers.dispatch.window import MOST_SLOTS
from tracemill.servers.launch.parallel import layout, number

_ASK_SECONDS = 5
_USUAL_CHUNK, _USUAL_SLOTS = 1000, 500


def chunk_size(recipe: Recipe, servers: Callable[[], Servers], prompts: int) -> int:
    """Twice the slots. A chunk lasts as long as its longest reply, so a few smaller ones couldn't fill them."""
    settings, launch = recipe.generate, recipe.server.launch
    if settings.chunk_size or prompts <= _USUAL_CHUNK:
        return settings.chunk_size or _USUAL_CHUNK
    if launch:
        slots = settings.concurrency or _USUAL_SLOTS * layout(launch.args).replicas
    else:
        slots = settings.concurrency or max(_ask_each(servers(), _slots), default=0)
    return max(_USUAL_CHUNK, 2 * min(slots, MOST_SLOTS))


def outgrown_sessions(
    storage: Storage, recipe: Recipe, model: ModelSpec, servers: Callable[[], Servers], cut: dict[str, int]
) -> list[str]:
    """`cut` has the longest row that each session has cut. In doubt there is none, so that no night starts a server."""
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
    return load.slots if (load := await backend.load()) else None


def _ask_each(servers: Servers, question: Callable[[Backend], Awaitable[int | None]]) -> list[int]:
    """The answers of the servers that are up now, and tell."""

    async def ask(url: str) -> int | None:
        with suppress(Fault, TracemillError, TimeoutError):
            async with asyncio.timeout(_ASK_SECONDS), connect(url, servers.api_key) as backend:
                return await question(backend)
        return None

    async def ask_all() -> list[int | None]:
        return await asyncio.gather(*map(ask, servers.urls))

    return list(filter(None, asyncio.run(ask_all())))
