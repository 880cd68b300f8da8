"""Find the replies that a server's context has cut, and that this run's servers have room to continue."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from tracemill.dataset.sessions import Session, launch_digest, read_session
from tracemill.dataset.storage import Storage
from tracemill.errors import TracemillError
from tracemill.model.spec import ModelSpec
from tracemill.recipe import Recipe
from tracemill.recipe.schema import Launch
from tracemill.servers.addresses import Servers
from tracemill.servers.backends import connect
from tracemill.servers.backends.faults import Fault
from tracemill.servers.launch.parallel import number

_ASK_SECONDS = 5


def outgrown_sessions(
    storage: Storage, recipe: Recipe, model: ModelSpec, servers: Callable[[], Servers], cut: dict[str, int]
) -> list[str]:
    """`cut` has the longest row that each session has cut. In doubt there is none, so that no night starts a server."""
    launch, outgrown = recipe.server.launch, []
    room = asyncio.run(_least_room(servers())) if cut and not launch else None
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


async def _least_room(servers: Servers) -> int | None:
    """Of the servers that answer now and tell theirs."""

    async def room(url: str) -> int | None:
        with suppress(Fault, TracemillError, TimeoutError):
            async with asyncio.timeout(_ASK_SECONDS), connect(url, servers.api_key) as backend:
                return (await backend.describe()).room
        return None

    return min(filter(None, await asyncio.gather(*map(room, servers.urls))), default=None)
