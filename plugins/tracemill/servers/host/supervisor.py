"""The detached process that owns one server: it restarts a crash or a hang, and stops it once unused.

Run as `python -m tracemill.servers.host.supervisor IDENTITY`, with the server's environment and key on stdin.
"""

import asyncio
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
from typing import IO, Any

import msgspec
from filelock import Timeout

from tracemill.errors import FatalError
from tracemill.servers.backends.base import Backend
from tracemill.servers.backends.faults import Fault
from tracemill.servers.backends.hangs import HangWatch
from tracemill.servers.backends.http import Http
from tracemill.servers.backends.sglang import Sglang
from tracemill.servers.host import processes
from tracemill.servers.host.folder import ServerFolder, State, host_lock
from tracemill.servers.host.processes import Process

GRACE_SECONDS = 10.0
_LOG_BYTES = 64 << 20
_PR_SET_PDEATHSIG = 1
_CAUSES = (
    (r"out of memory|OutOfMemory|Not enough memory", "out of memory. Raise tp_size, or change mem_fraction_static"),
    (r"No module named|ImportError", "a package is missing from SGLang's environment. Install it there"),
    (r"[Aa]ddress already in use", "a port that SGLang needs is taken. Stop what holds it"),
    (r"No space left", "the disk is full. Free some space"),
    (r"trust_remote_code=True", "the model needs its own code. Set model.trust_remote_code: true"),
    (r"No such file.*\b(ninja|nvcc)'", "SGLang compiles kernels, and lacks ninja or nvcc. Install them for it"),
    (r"No such file|FileNotFoundError|Cannot find any model weights", "a bad path. Check the model's folder"),
    (r"exit code -9|signal 9", "it was killed, most often for lack of the host's memory"),
)


class Supervisor:
    def __init__(self, folder: ServerFolder, state: State, env: dict[str, str], api_key: str | None) -> None:
        self._folder, self._state, self._env, self._key = folder, state, env, api_key
        self._command = state.command
        self._loaded = False

    async def run(self) -> None:
        serving = asyncio.create_task(self._serve())
        unused = asyncio.create_task(self._until_unused())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
        unused.add_done_callback(lambda _: serving.cancel())
        error = None
        try:
            error = await serving
        except asyncio.CancelledError:
            self._update(phase="stopping")
        except (OSError, FatalError) as failure:
            error = f"SGLang could not be started: {failure}"
        finally:
            survivors = self._stop_server(GRACE_SECONDS if self._loaded else 0)  # else it has nothing to finish
            (self._folder.path / "secrets.yaml").unlink(missing_ok=True)
        self._update(phase="stopping" if survivors else "failed" if error else "stopped", error=error)

    async def _serve(self) -> str:
        """Keep the server up. Returns why that is no longer possible."""
        async with Http(self._command.url, self._key) as http:
            backend = Sglang(http)
            while True:
                began, (child, copier) = time.time(), self._spawn()
                work = asyncio.create_task(self._watch(backend))
                try:
                    while child.poll() is None and not work.done():
                        await asyncio.sleep(0.1)
                    what = work.result() if work.done() else _exit_text(child.returncode)
                finally:
                    work.cancel()
                first_start = self._state.phase == "starting" and not self._state.restarts
                self._update(phase="starting")
                self._stop_server(grace=0)
                copier.join(2)
                progressed = self._folder.progress.exists() and self._folder.progress.stat().st_mtime > began
                restarts = 0 if progressed else self._state.restarts
                if first_start:
                    return self._obituary(f"SGLang {what} before it was ready.")
                if restarts >= self._command.max_restarts:
                    return self._obituary(f"SGLang {what}, after {restarts} restarts without progress.")
                self._write_log(f"tracemill: SGLang {what}; restarting it\n".encode())
                self._update(restarts=restarts + 1)

    async def _watch(self, backend: Backend) -> str:
        """Wait until the server is ready, then until it hangs. Returns what went wrong."""
        command, deadline = self._command, time.monotonic() + self._command.ready_timeout
        while True:
            with suppress(Fault):
                if await self._answers(backend):
                    break
            if time.monotonic() > deadline:
                return f"ran past server.launch.ready_timeout ({command.ready_timeout:.0f} s)"
            await asyncio.sleep(0.25)
        self._loaded = True
        self._update(phase="ready")
        hangs = HangWatch(backend, command.hang_timeout)
        while not await hangs.hung(waiting=False):
            await asyncio.sleep(hangs.interval)
        return f"made no progress for {command.hang_timeout:.0f} s (server.hang_timeout)"

    async def _answers(self, backend: Backend) -> bool:
        host, port = self._command.host, self._command.port
        holders = set(processes.listeners(port))
        ours = {process.pid for process in self._state.server.session()} if holders and self._state.server else set()
        # SGLang finds out only after loading the weights, and until then the stranger would pass for it.
        if holders and not holders & ours:
            raise FatalError(processes.port_taken(host, port))
        return bool(holders) and await backend.healthy()

    async def _until_unused(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            with suppress(Timeout), host_lock().acquire(timeout=0):
                if not self._folder.users():
                    self._write_log(b"tracemill: nothing uses this server; stopping it\n")
                    self._update(phase="stopping")
                    return

    def _spawn(self) -> tuple[subprocess.Popen[bytes], threading.Thread]:
        self._loaded = False
        argv, env = list(self._command.argv), dict(self._env)
        if self._key:  # in a private file, since anyone on the host can read a command line
            secrets = self._folder.path / "secrets.yaml"
            secrets.touch(mode=0o600)
            secrets.write_text(f"api-key: {json.dumps(self._key)}\n")
            argv += ["--config", str(secrets)]
        if "--device cpu" in " ".join(argv):  # a file store, since torch's TCP store listens everywhere
            store = self._folder.path / "torch-store"
            store.unlink(missing_ok=True)
            env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{store}"
        prctl = getattr(ctypes.CDLL(None), "prctl", lambda *_: 0)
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
        self._update(phase="starting", server=Process.of(child.pid), start_id=uuid.uuid4().hex)
        copier = threading.Thread(target=self._copy_log, args=[child.stdout], daemon=True)
        copier.start()
        return child, copier

    def _copy_log(self, output: IO[bytes]) -> None:
        for line in output:
            # Some SGLang releases print their arguments, key included.
            self._write_log(line.replace(self._key.encode(), b"***") if self._key else line)

    def _write_log(self, data: bytes) -> None:
        log = self._folder.log
        with suppress(OSError), log.open("ab") as file:  # a full disk must not block the server's output
            file.write(data)
            if file.tell() > _LOG_BYTES:
                log.replace(log.with_suffix(".log.1"))

    def _stop_server(self, grace: float) -> list[int]:
        return self._state.server.stop_session(grace) if self._state.server else []

    def _obituary(self, headline: str) -> str:
        recent = f"{self._folder.log_tail(200)}\n{headline}"
        cause = next((f" Likely cause: {why}." for pattern, why in _CAUSES if re.search(pattern, recent)), "")
        tail = "\n".join(f"  {line[:300]}" for line in self._folder.log_tail(15).splitlines())
        return f"{headline}{cause}\nThe end of {self._folder.log}:\n{tail}"

    def _update(self, **changes: Any) -> None:
        self._state = msgspec.structs.replace(self._state, **changes)
        with suppress(OSError):
            self._folder.save(self._state)


def _exit_text(code: int) -> str:
    return f"died of signal {-code}" if code < 0 else f"exited with status {code}"


def main() -> None:
    # The launcher saves the first state before it closes our stdin.
    given = json.load(sys.stdin)
    folder = ServerFolder(sys.argv[1])
    state = folder.state()
    if state and state.supervisor.pid == os.getpid():
        asyncio.run(Supervisor(folder, state, given["env"], given["api_key"]).run())


if __name__ == "__main__":
    main()
