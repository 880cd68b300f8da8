"""The detached process that owns one process of a server: it restarts a crash or a hang, and stops it once unused.

It is given the server's identity as its argument, and the server's environment, key and image on stdin.
"""

from __future__ import annotations

import ctypes
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import IO, Any, Literal, NamedTuple, Union

from tracemill.errors import FatalError, TracemillError
from tracemill.launch.agent import containers, images, network
from tracemill.launch.agent.diagnosis import explain
from tracemill.launch.agent.environment import in_container
from tracemill.launch.agent.folder import ServerFolder, State, host_lock
from tracemill.launch.agent.health import HangClock, Health
from tracemill.launch.agent.images import Image
from tracemill.launch.agent.processes import Process, describe

GRACE_SECONDS = 10.0
_LOG_BYTES = 64 << 20
_PR_SET_PDEATHSIG = 1
# The router takes its key only as a flag, and anyone on the host can read a command line.
_WITH_KEY = (
    "import os, runpy, sys; module = sys.argv.pop(1); sys.argv += ['--api-key', os.environ.pop('TRACEMILL_KEY')]; "
    "runpy.run_module(module, run_name='__main__')"
)

_Findings = SimpleQueue[Union[Literal["ready", "hung"], FatalError]]


class _Unwanted(Exception):
    """The server has no claim left, or the supervisor has been told to stop."""


class _Trouble(NamedTuple):
    what: str  # completes a sentence that begins with the program's name
    elsewhere: str = ""  # the error of another of the server's processes, if that was the cause


class Supervisor:
    def __init__(
        self, folder: ServerFolder, state: State, env: dict[str, str], api_key: str, image: Image | None
    ) -> None:
        self._image = image
        self._folder = folder
        self._state = state
        self._command = state.command
        self._env = env
        self._key = api_key
        self._loaded = False  # whether the present start has been ready
        self._told_to_stop = False
        job = os.environ.get("TRACEMILL_JOB_PROCESS")  # not every Slurm finds what a job has detached
        self._job = Process(**json.loads(job)) if job else None

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._on_sigterm)
        error = None
        try:
            error = self._serve()
        except _Unwanted:
            self._update(phase="stopping")
        except (OSError, TracemillError) as failure:
            error = f"{self._command.program} could not be started: {failure}"
        finally:
            # A server that is still loading has nothing to finish, and a part of one can't finish alone.
            whole = self._command.role == "server" and len(self._command.all_ports) <= 1
            survivors = self._stop_server(GRACE_SECONDS if self._loaded and whole else 0)
            self._folder.key_file.unlink(missing_ok=True)
        if survivors:
            self._update(phase="stopping", error=error)
        else:
            self._update(phase="failed" if error else "stopped", error=error)

    def _on_sigterm(self, *_: object) -> None:
        self._told_to_stop = True

    def _serve(self) -> str:
        """Keep the server up. Returns why that is no longer possible."""
        while True:
            child = self._spawn()
            copier = threading.Thread(target=self._copy_log, args=[child.stdout], daemon=True)
            copier.start()
            trouble = self._until_trouble(child)
            never_ready = self._state.phase == "starting" and not self._state.restarts
            self._update(phase="starting")
            self._stop_server(grace=0)
            child.poll()
            copier.join(2)
            happened = f"{self._command.program} {trouble.what}"
            restarts = 0 if self._has_progressed() else self._state.restarts
            if never_ready:
                return self._explain(f"{happened} before it was ready.", trouble)
            if self._command.follows is not None:  # only the head restarts a server of several processes
                return self._explain(f"{happened}.", trouble)
            if restarts >= self._command.max_restarts:
                noun = "restart" if restarts == 1 else "restarts"
                return self._explain(f"{happened}, after {restarts} {noun} without progress.", trouble)
            self._write_log(f"tracemill: {happened}; restarting it\n".encode())
            self._update(restarts=restarts + 1)

    def _has_progressed(self) -> bool:
        """Whether a task has reported useful work since the server's last start."""
        progress = self._folder.progress
        return progress.exists() and progress.stat().st_mtime > self._state.began

    def _until_trouble(self, child: subprocess.Popen[bytes]) -> _Trouble:
        findings: _Findings = SimpleQueue()
        threading.Thread(target=self._watch, args=[child, findings], daemon=True).start()
        deadline = time.monotonic() + self._command.ready_timeout
        while child.poll() is None:
            self._require_a_claim()
            with suppress(OSError, ValueError):
                order = json.loads(self._folder.restart.read_bytes())
                if order["start_id"] == self._state.start_id:
                    return _Trouble("lost one of its processes", elsewhere=order["why"])
            if not self._loaded and time.monotonic() > deadline:
                return _Trouble(f"ran past server.launch.ready_timeout ({self._command.ready_timeout:.0f} s)")
            try:
                finding = findings.get(timeout=0.2)
            except Empty:
                continue
            if isinstance(finding, FatalError):
                raise finding
            if finding == "hung":
                return _Trouble(f"made no progress for {self._command.hang_timeout:.0f} s (server.hang_timeout)")
            self._loaded = True
            self._update(phase="ready")
        if child.returncode < 0:
            return _Trouble(f"died of signal {-child.returncode}")
        return _Trouble(f"exited with status {child.returncode}")

    def _watch(self, child: subprocess.Popen[bytes], findings: _Findings) -> None:
        """Runs in a thread of its own, since a question to a hung server may take long to time out."""
        command = self._command
        if command.role == "rank":  # only the first rank answers requests
            findings.put("ready")
            return
        health = Health(command, self._key)
        server = Process.of(child.pid)
        while child.returncode is None:
            listeners = set(network.listeners(command.port))
            # SGLang finds out only after loading the weights, and until then the stranger would pass for it.
            if listeners and listeners.isdisjoint(self._pids(server)) and server.alive():
                findings.put(FatalError(network.port_taken(command.host, command.port)))
                return
            if listeners and health.ready():
                break
            time.sleep(0.25)
        findings.put("ready")
        if command.role == "router":  # the servers behind it are watched by their own supervisors
            return
        clock = HangClock(command.hang_timeout)
        while child.returncode is None:
            if health.hangs(clock):
                findings.put("hung")
                return
            time.sleep(clock.interval)

    def _pids(self, server: Process) -> list[int]:
        return containers.members(server) if self._image else server.session()

    def _require_a_claim(self) -> None:
        if self._told_to_stop or (self._job and not self._job.alive()):
            raise _Unwanted
        with suppress(BlockingIOError), host_lock(wait=False):
            if not self._folder.claims.live():
                self._write_log(b"tracemill: nothing uses this server; stopping it\n")
                self._update(phase="stopping")
                raise _Unwanted

    def _spawn(self) -> subprocess.Popen[bytes]:
        self._loaded = False
        argv = list(self._command.argv)
        env = dict(self._env)
        self._folder.save_key(self._key)  # before the start is recorded, for the tasks that adopt the server
        if self._command.role == "router":
            argv[1:2] = ["-c", _WITH_KEY]  # in place of -m
            env["TRACEMILL_KEY"] = self._key
        else:  # in a private file, since anyone on the host can read a command line
            argv += ["--config", str(self._folder.key_file)]
        # A file store, since torch's TCP store listens everywhere.
        if "--device cpu" in " ".join(argv) and "--dist-init-addr" not in argv:
            store = self._folder.path / "torch-store"
            store.unlink(missing_ok=True)
            env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{store}"
        if self._image:
            pulled = images.find(self._image)  # at each start, since a tag or a file may have been replaced
            argv = in_container(self._image, pulled, argv, self._folder.path)
            self._update(engine=pulled.engine, image=f"{self._image.reference.partition('@')[0]}@{pulled.digest}")
        prctl = getattr(ctypes.CDLL(None), "prctl", lambda *_: 0)
        began = time.time()
        child = subprocess.Popen(
            argv,
            env=env,
            cwd=self._folder.path,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            # If the supervisor is killed, the server goes too, rather than hold the GPUs unowned.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        self._update(phase="starting", server=Process.of(child.pid), start_id=uuid.uuid4().hex, began=began)
        return child

    def _copy_log(self, output: IO[bytes]) -> None:
        # Some SGLang releases print their arguments, key included, and escape its quotes and backslashes.
        spellings = (json.dumps(self._key)[1:-1], repr(self._key)[1:-1], self._key)
        key = re.compile("|".join(map(re.escape, spellings)).encode())
        for line in output:
            self._write_log(key.sub(b"***", line))

    def _write_log(self, data: bytes) -> None:
        log = self._folder.log
        with suppress(OSError), log.open("ab") as file:  # a full disk must not block the server's output
            file.write(data)
            if file.tell() > _LOG_BYTES:
                log.replace(log.with_suffix(".log.1"))

    def _stop_server(self, grace: float) -> list[str]:
        return stop_server(self._state, grace)

    def _explain(self, headline: str, trouble: _Trouble) -> str:
        """The headline, with the likely cause and the end of the log."""
        if trouble.elsewhere:
            return f"{headline} {trouble.elsewhere}"
        return explain(headline, self._folder.log)

    def _update(self, **changes: Any) -> None:
        self._state = replace(self._state, **changes)
        with suppress(OSError):
            self._folder.save(self._state)


def stop_server(state: State, grace: float) -> list[str]:
    """End all that a supervisor has started. Returns a description of each thing that survives."""
    if state.server is None:
        return []
    if state.engine:
        return containers.stop(state.server, state.engine, grace)
    return [describe(pid) for pid in state.server.stop_session(grace)]


def main() -> None:
    # `control.start` saves the first state before it closes our stdin.
    given = json.load(sys.stdin)
    folder = ServerFolder(sys.argv[1])
    state = folder.state()
    if state and state.supervisor.pid == os.getpid():
        image = Image(**given["image"]) if given["image"] else None
        Supervisor(folder, state, given["env"], given["api_key"], image).run()
