"""Where a recipe's requests go: the server that it launches on this host, or those it attaches to."""

import asyncio
import os
import threading

from tracemill.errors import UsageError
from tracemill.model.digest import digest
from tracemill.model.spec import ModelSpec
from tracemill.recipe import Recipe
from tracemill.recipe.connections import Connections
from tracemill.recipe.schema import Server
from tracemill.servers.host.folder import ServerFolder
from tracemill.servers.launch.launcher import Launcher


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
    def __init__(
        self,
        recipe: Recipe,
        model: ModelSpec,
        connections: Connections,
        hub_token: str | None,
        owner: str | None = None,
    ) -> None:
        self.recipe, self.model, server = recipe, model, recipe.server
        # The data set rather than the run, so that a resumed run's teardown also ends its dead forerunner's claim.
        self.owner = owner or recipe.uri
        self.api_key = _api_key(os.environ.get(server.api_key_env), server.api_key_env)
        self.urls = server.urls or []
        if server.connection:
            self.urls, key = connection_servers(connections, server.connection)
            self.api_key = key or self.api_key
        self.launcher = Launcher(model, server, server.launch, self.api_key, hub_token) if server.launch else None
        self.folder = self.launcher.folder if self.launcher else ServerFolder(digest(sorted(self.urls))[:12])

    def __len__(self) -> int:
        return len(self.urls) or 1

    async def locate(self, slot: int, stop: threading.Event, revive: bool = True) -> tuple[str, str]:
        """A server's address and, if we launched it, an id that is new at each of its starts."""
        if not self.launcher:
            return self.urls[slot], ""
        state = await asyncio.to_thread(self.launcher.ensure, self.owner, stop, revive=revive)
        return state.command.url, state.start_id
