"""The servers of an evaluation: launched with a drafter or without, or those of the attached ones that are so."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass
from posixpath import normpath
from typing import Any, TypeVar

from tracemill.client.pool import Pool
from tracemill.client.tasks import task_group
from tracemill.dataset.sessions import Session
from tracemill.errors import Stopped, UsageError
from tracemill.launch.host_refs import host_refs_of, release_servers
from tracemill.steps.run import Run

T = TypeVar("T")

_TICK_SECONDS = 0.1
_LAYOUT = ("device", "tp_size", "pp_size", "dp_size")


@dataclass(frozen=True)
class Setup:
    run: Run  # a dry one, whose recipe launches this setup if it launches at all
    url: str | None = None  # of the attached server

    def use(self, work: Callable[[Pool], Awaitable[T]]) -> T:
        """Do some work once all servers have passed preflight. Those that were launched for it are then stopped."""
        run = self.run
        owner = f"the evaluation {run.id}"  # not the data set, whose claim a run may be relying on
        try:
            with closing(run.servers(owner)) as servers:
                if self.url:
                    servers.urls = [self.url]
                pool = Pool(servers, run.sessions(), run.stop, preflight_again=False, first_contact=True)
                return asyncio.run(self._beside_the_pool(pool, work))
        finally:
            if run.recipe.server.launch:
                release_servers(owner, host_refs_of(run.recipe.server.launch), run.connections)

    async def _beside_the_pool(self, pool: Pool, work: Callable[[Pool], Awaitable[T]]) -> T:
        async with task_group() as group:
            helpers = [group.create_task(helper) for helper in (pool.roster.watch(), self._tick(pool))]
            await pool.until(lambda: pool.roster.is_settled(all_of_them=True))
            result = await work(pool)
            for helper in helpers:
                helper.cancel()
        return result

    async def _tick(self, pool: Pool) -> None:
        while not self.run.stop.is_set():
            await asyncio.sleep(_TICK_SECONDS)
            pool.changed()
        raise Stopped


class Attached:
    """The recipe's servers, by the drafter that each says it has loaded."""

    def __init__(self, run: Run) -> None:
        async def sessions(pool: Pool) -> list[Session]:
            return [endpoint.session for endpoint in pool.up]

        self._run = run
        self._flags = {session.url: session.server.flags for session in Setup(run).use(sessions)}
        self._drafters = {url: _drafter_of(flags) for url, flags in self._flags.items()}

    def without_a_drafter(self, like: dict[str, Any]) -> Setup | None:
        """One that is spread over its devices as the server with these flags is."""
        for url, flags in self._flags.items():
            if flags and not self._drafters[url] and all(flags.get(name) == like.get(name) for name in _LAYOUT):
                return Setup(self._run, url)
        return None

    def with_drafter(self, path: str) -> Setup:
        for url, drafter in self._drafters.items():
            if drafter and normpath(drafter) == normpath(path):
                return Setup(self._run, url)
        said = {None: "doesn't tell its drafter, as only SGLang does", "": "doesn't speculate"}
        have = "; ".join(f"{url} {said.get(drafter, f'has {drafter}')}" for url, drafter in self._drafters.items())
        raise UsageError(
            f"No server has the drafter {path}: {have}. Name the drafter as its server does, or let server.launch "
            "start one. `tracemill convert` gives the folder and the flags for a server of your own."
        )


def _drafter_of(flags: dict[str, Any] | None) -> str | None:
    """Empty if the server doesn't speculate, and None if it doesn't tell."""
    if flags is None:
        return None
    if not (algorithm := flags.get("speculative_algorithm")):
        return ""
    return str(flags.get("speculative_draft_model_path") or algorithm)
