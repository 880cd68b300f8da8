"""The nodes of our Slurm job. A node's agent is reached by `srun`, and its ports from the login node."""

import subprocess
from collections.abc import Sequence
from typing import IO

from tracemill.errors import TracemillError
from tracemill.launch.agent.slurm import Job
from tracemill.launch.reach.hosts import Host, HostAway, Route
from tracemill.launch.reach.link import LinkedHost


class SlurmNode(LinkedHost):
    def __init__(self, login: Host, name: str, command: list[str]) -> None:
        super().__init__(name)
        self._login = login
        self._command = command

    def open(self, errors: IO[bytes]) -> tuple[subprocess.Popen[bytes], bytes]:
        return self._login.spawn(self._command, errors), b""

    def explain(self, status: int | None, said: str) -> TracemillError:
        cause = " ".join(said.splitlines()[-2:]) or f"status {status}"
        return HostAway(f"Cannot reach the job on {self.name} ({cause}).")

    def default_key(self) -> str:
        return self._login.default_key()

    def route(self, targets: Sequence[tuple[str, int]]) -> Route:
        return self._login.route(targets)

    def most_requests(self, servers: int) -> int | None:
        return self._login.most_requests(servers)


def nodes_of(job: Job, login: Host) -> list[SlurmNode]:
    """Each connects at its first call, and has to be closed."""
    return [SlurmNode(login, name, command) for name, command in job.nodes.items()]
