"""Where a recipe's requests go: the servers that it launches, or those it attaches to."""

import asyncio
import os
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from tracemill.digest import digest
from tracemill.errors import UsageError
from tracemill.launch.address import Address
from tracemill.launch.agent import control
from tracemill.launch.agent.folder import State
from tracemill.launch.groups import HostGroup
from tracemill.launch.host_refs import THIS_HOST, host_at, host_refs_of, remember
from tracemill.launch.launcher import Task
from tracemill.launch.plan.footprint import Footprint, footprint
from tracemill.launch.plan.topology import Topology
from tracemill.launch.slurm import SlurmGroup
from tracemill.launch.waiting import Waiting
from tracemill.model import files
from tracemill.model.spec import ModelSpec
from tracemill.model.weight_files import local_weights
from tracemill.recipe import Recipe
from tracemill.recipe.connections import Connections
from tracemill.recipe.schema import Server

_MOST_SERVERS = 256


class ServerId(NamedTuple):
    group: int  # the index of its host group, or of its URL
    replica: int = 0


def _api_key(saved: str | None, source: str) -> str | None:
    """A key that was read from a file often keeps its line end."""
    key = (saved or "").strip()
    if not key.isprintable():
        raise UsageError(f"The API key in {source} has a line break or an invisible character inside. Set it again.")
    return key or None


def _key_of_own_servers(urls: list[str]) -> str | None:
    """The key of servers that tracemill has launched on this host. With any other among the URLs, there is none."""
    launched = {}
    with suppress(OSError):  # attaching needs no home
        for report in control.reports(lines=0):
            if report.state and report.api_key:
                launched[report.state.command.url] = report.api_key
    keys = {launched.get(url.replace("//localhost:", "//127.0.0.1:")) for url in urls}
    return keys.pop() if len(keys) == 1 else None


def connection_servers(connections: Connections, name: str) -> tuple[list[str], str | None]:
    """The URLs and the API key in a connection."""
    login = connections.login(name)
    key = _api_key(login.secret, f"the connection {name!r}")
    try:
        return Server(urls=[url.strip() for url in login.url.split(",")]).urls or [], key
    except ValueError:
        raise UsageError(f"The connection {name!r} needs a host such as http://gpu1:30000.") from None


def _read_footprint(model: ModelSpec, model_path: str | None, hub_token: str | None) -> Footprint:
    """It may fetch the model's small files, but no weights."""
    folder = files.small_files(model.path, model.commit, hub_token)
    weights = model.weights
    if not weights and model_path:
        weights = local_weights(Path(model_path))
    return footprint(
        files.read_json(folder / "config.json"),
        weights,
        index=files.read_json(folder / "model.safetensors.index.json"),
        quant_config=files.read_json(folder / "hf_quant_config.json"),
    )


class Servers:
    """One task's use of a recipe's servers. Once it has located a server, it keeps that up until it is closed."""

    def __init__(
        self,
        recipe: Recipe,
        model: ModelSpec,
        connections: Connections,
        hub_token: str | None,
        owner: str | None,
        tell: Callable[[str, str], None],
        job: str | None = None,
        note: Callable[[str, State | None], None] | None = None,
    ) -> None:
        """`tell` is called with a short name for a server, and with what that server is being waited for.
        `note` is called with that name too, and as `Waiting` says.

        Launches with the same `job` run in one Slurm job, whatever their flags.
        """
        self._job = job
        self.recipe = recipe
        self.model = model
        self.launch = recipe.server.launch
        # The data set rather than the run, so that a resumed run's teardown also ends its dead forerunner's claim.
        self.owner = owner or recipe.uri
        self._connections = connections
        self._hub_token = hub_token
        self._tell = tell
        self._note = note or (lambda *_: None)
        settings = recipe.server
        self.api_key = _api_key(os.environ.get(settings.api_key_env), settings.api_key_env)
        self.urls = settings.urls or []
        if settings.connection:
            self.urls, key = connection_servers(connections, settings.connection)
            self.api_key = key or self.api_key
        if self.urls and not self.api_key:
            self.api_key = _key_of_own_servers(self.urls)
        self.groups = self._host_groups()
        self._threads = ThreadPoolExecutor(_MOST_SERVERS)  # each may wait for an hour

    @property
    def identity(self) -> str:
        """The same for all tasks that use the same servers."""
        launched = (self.model.parts["weights"], self.launch.model_dump(mode="json")) if self.launch else None
        return digest(launched or sorted(self.urls))[:12]

    @cached_property
    def topology(self) -> Topology:
        assert self.launch
        size = _read_footprint(self.model, self.launch.model_path, self._hub_token)
        if (drafter := self.model.drafter) and self.launch.drafter:
            config = drafter.config | {"num_hidden_layers": drafter.kv_layers}
            size = replace(size, drafter=footprint(config, drafter.files, index={}, quant_config={}))
        return Topology(
            self.model,
            self.launch,
            size,
            hang_timeout=self.recipe.server.hang_timeout,
            reply_tokens=max(sampling.cap(1) for sampling in self.recipe.samplings.values()),
            concurrency=self.recipe.generate.concurrency,
        )

    def _host_groups(self) -> list[HostGroup | SlurmGroup]:
        launch = self.launch
        if launch is None:
            return []
        task = Task(
            name=f"task {uuid.uuid4().hex[:12]}",
            owner=self.owner,
            idle_timeout=self.recipe.server.idle_timeout,
            api_key=self.api_key,
        )
        hosts = [host_at(ref, self._connections) for ref in host_refs_of(launch) or [THIS_HOST]]
        if launch.slurm:
            return [SlurmGroup(self.topology, hosts[0], task, self._hub_token, self._job)]
        return [
            HostGroup(self.topology, hosts[first : first + launch.nodes], task, self._hub_token)
            for first in range(0, len(hosts), launch.nodes)
        ]

    def ids(self) -> list[ServerId]:
        """More may appear once the first server of a host group has been located."""
        if not self.launch:
            return [ServerId(index) for index in range(len(self.urls))]
        return [
            ServerId(index, replica) for index, group in enumerate(self.groups) for replica in range(group.replicas)
        ]

    def name(self, server: ServerId) -> str:
        """A name for people. A launched server's URL may be a tunnel's, which differs from task to task."""
        if not self.launch:
            return self.urls[server.group]
        group = self.groups[server.group]
        return f"{group.name}, server {server.replica + 1}" if group.replicas > 1 else group.name

    async def locate(self, server: ServerId, stop: threading.Event, revive: bool = True) -> Address:
        """A server that the recipe launches is adopted or started, and waited for. See `Launcher.ensure`."""
        if not self.launch:
            return Address(self.urls[server.group], self.api_key)
        return await asyncio.wrap_future(self._threads.submit(self._ensure, server, stop, revive))

    def _ensure(self, server: ServerId, stop: threading.Event, revive: bool) -> Address:
        for ref in host_refs_of(self.launch):
            remember(ref)
        name = f"{server.group}-{server.replica}"
        waiting = Waiting(stop, partial(self._tell, name), partial(self._note, name))
        try:
            return self.groups[server.group].locate(server.replica, waiting, revive)
        finally:
            waiting.end()

    def claim(self, server: ServerId, owner: str, seconds: float | None) -> None:
        """Keep a located server up for this owner: for so many seconds, or with None until the claim is released."""
        if self.launch:
            self.groups[server.group].claim(server.replica, owner, seconds)

    def close(self, release: bool = False) -> None:
        """`release`: give up the data set's claim too. The `stop` of any `locate` in progress has to be set."""
        wait([self._threads.submit(group.close, release) for group in self.groups])
        self._threads.shutdown()
