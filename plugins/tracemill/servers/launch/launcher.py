"""Start, adopt and stop this host's servers. Every call here can be repeated safely."""

import json
import logging
import math
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from tracemill.errors import FatalError, Stopped, TracemillError
from tracemill.model import files
from tracemill.model.digest import digest
from tracemill.model.spec import ModelSpec
from tracemill.recipe.schema import Launch, Server
from tracemill.servers.host import gpus, processes
from tracemill.servers.host.folder import Command, ServerFolder, State, host_lock
from tracemill.servers.host.machine import this_machine
from tracemill.servers.host.processes import Process
from tracemill.servers.host.supervisor import GRACE_SECONDS
from tracemill.servers.host.weights import weights_folder
from tracemill.servers.launch.fit import assess
from tracemill.servers.launch.flags import check_flags, merged_flags, to_argv
from tracemill.servers.launch.footprint import footprint
from tracemill.servers.launch.runtime import Runtime, choose_runtime, make_ready
from tracemill.servers.launch.sizing import Sizing, size_for, small_flags

log = logging.getLogger(__name__)

_REPORT_SECONDS = 15


@dataclass(frozen=True)
class Launcher:
    model: ModelSpec
    server: Server
    launch: Launch
    api_key: str | None = field(default=None, repr=False)
    hub_token: str | None = field(default=None, repr=False)

    @cached_property
    def runtime(self) -> Runtime:
        return choose_runtime(self.launch)

    @cached_property
    def _sizing(self) -> Sizing:
        size = footprint(self.model, self.launch.model_path, self.hub_token)
        asked, threads = merged_flags(self.model, self.launch), self.launch.env.get("OMP_NUM_THREADS")
        return size_for(size, self.model.context, this_machine(), asked, threads)

    @cached_property
    def flags(self) -> dict[str, Any]:
        asked = merged_flags(self.model, self.launch)
        if not self.runtime.on_cpu:
            return asked
        # An earlier release gave every model a small one's flags, and its server may still hold the port.
        earlier = {**self.runtime.flags, **small_flags(self.model.context), **asked}
        running = {folder.identity for folder in ServerFolder.launched() if (state := folder.state()) and state.running}
        return earlier if self._identity(earlier) in running else {**self.runtime.flags, **self._sizing.flags, **asked}

    @cached_property
    def folder(self) -> ServerFolder:
        return ServerFolder(self._identity(self.flags))

    def _identity(self, flags: dict[str, Any]) -> str:
        """Recipes that would start the same server share one. Prompts arrive as ids, whatever the template."""
        parts = [self.model.parts[name] for name in ("weights", "config", "tokenizer")]
        launch = self.launch
        place = (self.model.path, launch.model_path, self.runtime.python, launch.host, launch.port)
        return digest(parts, place, sorted(flags.items()), sorted(launch.env.items()))[:12]

    def _environment(self) -> dict[str, str]:
        # The warm-up compiles kernels, which can take far longer than the 600 s that SGLang gives it.
        environment = {"SGLANG_WARMUP_TIMEOUT": f"{self.launch.ready_timeout:g}", **self.runtime.environment()}
        return environment | ({"OMP_NUM_THREADS": self._sizing.threads} if self.runtime.on_cpu else {})

    def argv(self, weights: str, port: int | str) -> list[str]:
        flags = {"model_path": weights, "served_model_name": self.model.path, **self.flags}
        # SGLang's watchdog times the warm-up's steps too. The supervisor ends a hang, so it need never fire first.
        flags.setdefault("watchdog_timeout", math.ceil(max(self.launch.ready_timeout, 2 * self.server.hang_timeout)))
        if self.model.tokenizer_path != self.model.path:
            spec = self.model
            flags["tokenizer_path"] = str(files.small_files(spec.tokenizer_path, spec.tokenizer_commit, self.hub_token))
        flags |= {"host": self.launch.host, "port": port}
        return [self.runtime.python, "-m", "sglang.launch_server", *to_argv(flags)]

    def ensure(self, owner: str, stop: threading.Event, *, revive: bool = True) -> State:
        """Adopt this server or start it, and wait until it is ready.

        Without `revive`, a server that its supervisor has given up on is an error, not a reason to begin anew.
        """
        waiting = _Waiting(stop)
        weights, started = None, False
        while True:
            if stop.is_set():
                raise Stopped
            with host_lock():
                self.folder.claim(owner, self.server.idle_timeout)
                state = self.folder.state()
                if state and state.running:
                    if state.phase == "ready" and state.server and state.server.alive():
                        return state
                    revive = revive and state.phase != "starting"
                    news = f"Waiting for SGLang: {_activity(self.folder.log_tail(50))}"
                elif state and not revive and (state.phase == "failed" or started):
                    raise TracemillError(state.error or f"The server was stopped:\n{self.folder.log_tail(15)}")
                elif weights is not None:
                    news = self._start(weights, waiting)
                    started = not news
                    revive = revive and not started
            if weights is None and not (state and state.running):
                weights = self._get_ready(stop)  # slow, so not under the lock
            else:
                waiting.pause(news)

    def _get_ready(self, stop: threading.Event) -> str:
        self._own_servers_in_the_way([])  # a stranger on the port fails here, before anything slow
        fit = assess(self.model, self.launch, self.hub_token)
        if fit.problems:
            raise FatalError(" ".join(fit.problems))
        for level, sentences in ((logging.INFO, fit.notes), (logging.WARNING, fit.warnings)):
            for sentence in sentences:
                log.log(level, "%s", sentence)
        make_ready(self.runtime, stop)
        check_flags(self.runtime, self.flags, stop)
        return str(weights_folder(self.model, self.launch.model_path, self.hub_token, stop))

    def _start(self, weights: str, waiting: "_Waiting") -> str:
        """Under the host lock: start the supervisor, or return what there is to wait for."""
        environment = self._environment()
        wanted = [] if self.runtime.on_cpu else gpus.wanted(self.flags, environment.get("CUDA_VISIBLE_DEVICES"))
        if others := self._own_servers_in_the_way(wanted):
            waiting.blocked_since = None
            return f"Waiting for our turn: {others}"
        if holder := gpus.occupied(wanted):
            waiting.blocked_since = waiting.blocked_since or time.monotonic()
            if time.monotonic() - waiting.blocked_since > self.launch.gpu_wait:
                raise TracemillError(
                    f"{holder}, and has for {self.launch.gpu_wait:.0f} s. End that job, choose other GPUs with "
                    "CUDA_VISIBLE_DEVICES in server.launch.env, or raise server.launch.gpu_wait."
                )
            return f"Waiting for the GPUs: {holder}"

        launch = self.launch
        port = launch.port or free_port(launch.host)
        argv = self.argv(weights, port)
        limits = (launch.ready_timeout, self.server.hang_timeout, launch.max_restarts)
        command = Command(self.model.path, argv, launch.host, port, wanted, *limits)
        if waiting.stop.is_set():  # the lock and nvidia-smi can take a while
            raise Stopped
        log.info("Starting SGLang on %s; its log is %s", command.url, self.folder.log)
        with self.folder.log.open("wb"), self.folder.log.open("ab") as output:
            supervisor = subprocess.Popen(
                [sys.executable, "-P", "-m", "tracemill.servers.host.supervisor", self.folder.identity],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        assert supervisor.stdin
        with supervisor.stdin:
            self.folder.save(State(command, Process.of(supervisor.pid), "starting"))
            supervisor.stdin.write(json.dumps({"env": environment, "api_key": self.api_key}).encode())
        threading.Thread(target=supervisor.wait, daemon=True).start()  # leave no zombie
        return ""

    def _own_servers_in_the_way(self, wanted: list[str]) -> str | None:
        with host_lock():
            for folder in ServerFolder.launched():
                if (state := folder.state()) is None:
                    continue
                if not state.running:
                    _clear_remains(folder, state)
                elif state.command.port == self.launch.port or set(state.command.gpus) & set(wanted):
                    return f"{state.command.model} is in use by {', '.join(folder.users()) or 'nothing, and stopping'}"
            if self.launch.port and not processes.port_is_free(self.launch.host, self.launch.port):
                raise FatalError(processes.port_taken(self.launch.host, self.launch.port))
        return None


class _Waiting:
    def __init__(self, stop: threading.Event) -> None:
        self.stop = stop
        self._began = self._reported = time.monotonic()
        self._topic = ""
        self.blocked_since: float | None = None

    def pause(self, news: str) -> None:
        now, topic = time.monotonic(), news.partition(":")[0]
        if topic != self._topic:
            self._began = now
        if news and (topic != self._topic or now - self._reported > _REPORT_SECONDS):
            log.info("%s (%.0f s)", news, now - self._began)
            self._reported, self._topic = now, topic
        if self.stop.wait(1.0 if self.blocked_since else 0.2):
            raise Stopped


def _activity(log_tail: str) -> str:
    """The last line of SGLang's log that tells how far it is: a time-stamped one, or a progress bar."""
    lines = (line for line in reversed(log_tail.splitlines()) if line.startswith("[") or "%" in line)
    return next((re.sub(r"^\[.*?\] ", "", line)[:100] for line in lines if "HTTP/1.1" not in line), "starting")


def free_port(host: str) -> int:
    """At random, because SGLang binds minutes after it starts and another launcher may be choosing too."""
    ours = {state.command.port for folder in ServerFolder.launched() if (state := folder.state()) and state.running}
    for port in random.sample(range(30000, 32000), 50):
        if port not in ours and processes.port_is_free(host, port):
            return port
    raise FatalError(f"Cannot listen on {host}. Check server.launch.host.")


def _clear_remains(folder: ServerFolder, state: State) -> None:
    """End what is left of a server of ours, once only: its pid may be another's by the next time."""
    if state.phase in ("stopped", "failed"):
        return
    if state.server and (survivors := state.server.stop_session(grace=0)):
        names = ", ".join(map(processes.describe, survivors))
        raise TracemillError(f"SGLang survived SIGKILL: {names}. The GPU driver may be stuck; check the host.")
    folder.save(msgspec.structs.replace(state, phase="stopped"))


def release_servers(owner: str) -> None:
    """Give up a claim, and stop each server that nothing else is using."""
    with host_lock():
        for folder in ServerFolder.launched():
            if folder.release(owner):
                if users := folder.users():
                    if (state := folder.state()) and state.running:
                        log.info("The server stays up for %s", ", ".join(users))
                else:
                    end_server(folder)


def end_server(folder: ServerFolder) -> None:
    """Stop a server whoever uses it, and make sure that its processes are gone and its port is free."""
    with host_lock():
        if (state := folder.state()) is None:
            return
        was_running = state.running
        for number, patience in ((signal.SIGTERM, GRACE_SECONDS + 10), (signal.SIGKILL, 5)):
            if state.running:
                with suppress(ProcessLookupError):
                    os.kill(state.supervisor.pid, number)
            deadline = time.monotonic() + patience
            while state.running and time.monotonic() < deadline:
                time.sleep(0.05)
        _clear_remains(folder, folder.state() or state)
        folder.release_all()
        host, port = state.command.host, state.command.port
        if was_running and state.phase == "ready" and not processes.port_is_free(host, port):
            raise TracemillError(f"SGLang has stopped, but its port is not free. {processes.port_taken(host, port)}")
        if was_running:
            log.info("Stopped SGLang on %s", state.command.url)
