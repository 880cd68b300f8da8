"""Answers a worker's calls on standard input and output, and ends when the worker goes or falls silent."""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tracemill.errors import TracemillError
from tracemill.launch.agent import control, drafters, environment, images, resolver, slurm, survey, weights, wire

# A `threading.Event` among a call's arguments is set when the caller's is, or when the caller is lost.
CALLS: tuple[Callable[..., Any], ...] = (
    survey.survey,
    environment.make_ready,
    images.has_engine,
    resolver.ask,
    resolver.forget_failures,
    weights.read_small_files,
    weights.list_weights,
    weights.check_weights,
    weights.download,
    drafters.open_copy,
    drafters.add_piece,
    drafters.finish_file,
    control.default_key,
    control.reports,
    control.servers_of_other_releases,
    control.claim,
    control.renew_claims,
    control.release_claims,
    control.restart,
    control.free_ports,
    control.obstacle,
    control.start,
    control.release,
    control.end,
    slurm.jobs,
    slurm.claimed_jobs,
    slurm.jobs_of_other_releases,
    slurm.claim_job,
    slurm.renew_job_claims,
    slurm.release_job_claim,
    slurm.full_share,
    slurm.submit,
    slurm.release_job,
    slurm.last_logs,
)


class _Agent(logging.Handler):
    """It is a log handler too, so that what the calls log reaches the worker."""

    def __init__(self) -> None:
        super().__init__()
        self._calls = {call.__name__: call for call in CALLS}
        self._stops: dict[int, list[threading.Event]] = {}  # of each call in progress
        self._writing = threading.Lock()
        self._heard = time.monotonic()
        self._closed = threading.Event()

    def serve(self) -> None:
        self._send({"hello": True})
        threading.Thread(target=self._read, daemon=True).start()
        while not self._closed.wait(1) and time.monotonic() - self._heard < wire.SILENT_SECONDS:
            pass
        for stops in list(self._stops.values()):
            for stop in stops:
                stop.set()
        deadline = time.monotonic() + wire.SILENT_SECONDS
        while self._stops and time.monotonic() < deadline:  # a download is being killed, or a server stopped
            time.sleep(0.05)

    def emit(self, record: logging.LogRecord) -> None:
        self._send({"log": [record.levelno, record.getMessage()]})

    def _read(self) -> None:
        for message in filter(None, map(wire.decode, sys.stdin.buffer)):
            self._heard = time.monotonic()
            self._send({"heard": True})  # a call may take an hour to answer
            if "call" in message:
                self._stops[message["id"]] = [each for each in message["with"] if isinstance(each, threading.Event)]
                threading.Thread(target=self._answer, args=[message], daemon=True).start()
            elif "stop" in message:
                for stop in self._stops.get(message["stop"], ()):
                    stop.set()
        self._closed.set()

    def _answer(self, message: dict[str, Any]) -> None:
        try:
            answer = {"result": self._calls[message["call"]](*message["with"])}
        except TracemillError as error:
            answer = {"error": [type(error).__name__, str(error)]}
        except Exception as error:  # a full disk, say
            answer = {"error": ["TracemillError", f"{message['call']} failed with {type(error).__name__}: {error}"]}
        del self._stops[message["id"]]
        self._send({"id": message["id"], **answer})

    def _send(self, message: dict[str, Any]) -> None:
        with self._writing, suppress(OSError):
            sys.stdout.buffer.write(wire.encode(message))
            sys.stdout.buffer.flush()


def main() -> None:
    agent = _Agent()
    logging.basicConfig(level=logging.INFO, handlers=[agent])
    agent.serve()
    os._exit(0)  # its threads may be stuck on a link that has died
