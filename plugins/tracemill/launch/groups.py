"""A host group is the hosts that one server spans. It is usually one host, which may run several replicas."""

import os
import threading
from collections.abc import Sequence
from dataclasses import replace

from tracemill.errors import FatalError, TracemillError
from tracemill.launch.address import Address
from tracemill.launch.agent import control
from tracemill.launch.agent.survey import Survey, survey
from tracemill.launch.launcher import Launcher, Task
from tracemill.launch.plan.topology import Topology
from tracemill.launch.preparation import Preparation
from tracemill.launch.reach.hosts import Host
from tracemill.launch.waiting import Waiting
from tracemill.wording import counted


class HostGroup:
    """One task's use of the servers on a host group."""

    def __init__(self, topology: Topology, hosts: Sequence[Host], task: Task, hub_token: str | None) -> None:
        self._topology = topology
        self._hosts = hosts
        self._task = task
        self.preparation = Preparation(topology, hosts, hub_token)
        self._launchers: list[Launcher] = []  # one for each replica, once the hosts have been surveyed
        self._lock = threading.Lock()

    @property
    def name(self) -> str:
        return self._hosts[0].name or os.uname().nodename

    @property
    def host_names(self) -> list[str]:
        """The worker's own host has an empty name."""
        return [host.name for host in self._hosts]

    @property
    def replicas(self) -> int:
        """It is 1 until the first `locate` has surveyed the hosts."""
        return len(self._launchers) or 1

    @property
    def has_progressed(self) -> bool:
        return any(launcher.has_progressed for launcher in self._launchers)

    def surveys(self) -> list[Survey]:
        """What each host has. A host on which another release's server runs is refused."""
        for host in self._hosts:
            if refusals := host.call(control.servers_of_other_releases):
                raise FatalError(host.said(" ".join(refusals)))
        return [host.call(survey) for host in self._hosts]

    def locate(self, replica: int, waiting: Waiting, revive: bool) -> Address:
        with self._lock:
            if not self._launchers:
                self._launchers = self._new_launchers(waiting.stop)
        if replica >= len(self._launchers):
            raise TracemillError(f"There are GPUs for only {counted(len(self._launchers), 'replica')} now.")
        address = self._launchers[replica].ensure(waiting, revive)
        return replace(address, most_requests=self._hosts[0].most_requests(self.replicas))

    def claim(self, replica: int, owner: str, seconds: float | None) -> None:
        self._launchers[replica].claim(owner, seconds)

    def close(self, release: bool) -> None:
        for launcher in self._launchers:
            launcher.close(release)
        for host in self._hosts:
            host.close()

    def _new_launchers(self, stop: threading.Event) -> list[Launcher]:
        topology, preparation = self._topology, self.preparation
        servers = preparation.plan(self.surveys(), stop)
        return [
            Launcher(topology, server, replica=replica, hosts=self._hosts, preparation=preparation, task=self._task)
            for replica, server in enumerate(servers)
        ]
