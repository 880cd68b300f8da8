"""A host as the launcher sees it: somewhere to call the agent, and a way to reach the ports there."""

import os
import subprocess
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, TypeVarTuple

from tracemill.errors import TracemillError
from tracemill.launch.agent import control
from tracemill.launch.agent.network import authority

R = TypeVar("R")
A = TypeVarTuple("A")


class HostAway(TracemillError):
    """A host can't be reached just now."""


class LinkDropped(HostAway):
    """The host has been reached before, so it is worth waiting for."""


class Route:
    """The way to some ports on a host. This class is the direct way, which needs no tunnel."""

    def __init__(self, targets: Sequence[tuple[str, int]]) -> None:
        self.targets = list(targets)
        self.urls = [f"http://{authority(*target)}" for target in targets]

    @property
    def works(self) -> bool:
        return True

    def close(self) -> None:
        pass


class Host:
    """The worker's own host, where a call to the agent is a plain call."""

    name = ""

    def call(self, function: Callable[[*A], R], *arguments: *A) -> R:
        return function(*arguments)

    def tell(self, function: Callable[[*A], Any], *arguments: *A) -> None:
        """A call that is neither waited for nor worth a new connection."""
        function(*arguments)

    def default_key(self) -> str:
        """The API key for a server there, if the user has set none."""
        return self.call(control.default_key)

    def route(self, targets: Sequence[tuple[str, int]]) -> Route:
        return Route(targets)

    def most_requests(self, servers: int) -> int | None:
        """How many requests at once the route to each of so many servers can carry, if there is a limit."""
        return None

    def spawn(self, command: Sequence[str], errors: Any) -> subprocess.Popen[bytes]:
        """Run a command there, with pipes to it."""
        # Inside a job of its own, the worker would hand that job's sizes on to ours.
        env = {name: value for name, value in os.environ.items() if name == "SLURM_CONF" or "SLURM_" not in name}
        return piped(command, env, errors)

    def close(self) -> None:
        """End the connection, and any calls in progress."""

    def said(self, text: str) -> str:
        """The text as a message about this host."""
        return f"{self.name}: {text}" if self.name else text


def piped(command: Sequence[str], env: dict[str, str], errors: Any) -> subprocess.Popen[bytes]:
    """Start a command in a session of its own, where it has no terminal to ask questions on and gets no Ctrl-C."""
    child = subprocess.Popen(
        command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, start_new_session=True
    )
    threading.Thread(target=child.wait, daemon=True).start()  # leave no zombie
    return child
