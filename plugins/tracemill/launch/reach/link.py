"""Calls to a remote host's agent, through a command's standard input and output."""

import logging
import os
import signal
import subprocess
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import count
from queue import Empty, SimpleQueue
from typing import IO, Any

from tracemill.errors import Stopped, TracemillError
from tracemill.launch.agent import wire
from tracemill.launch.reach.hosts import A, Host, HostAway, LinkDropped, R

log = logging.getLogger(__name__)

_GREETING_SECONDS = 90  # for the login, and for the agent to start
_FAREWELL_SECONDS = 2


class LinkedHost(Host, ABC):
    """Connects at the first call, and again at the first after the link has dropped."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._link: _Link | None = None
        self._lock = threading.Lock()
        self._closed = False
        self.was_reached = False

    @abstractmethod
    def open(self, errors: IO[bytes]) -> tuple[subprocess.Popen[bytes], bytes]:
        """A command that leads to the agent, and what to send it first."""

    @abstractmethod
    def explain(self, status: int | None, said: str) -> TracemillError:
        """Why that command has ended before the agent answered."""

    def call(self, function: Callable[[*A], R], *arguments: *A) -> R:
        with self._lock:
            if self._closed:
                raise Stopped
            if self._link is None or self._link.ended:
                self._link = _Link(self)
            link = self._link
        number, answer = link.ask(function, arguments)
        stops = [each for each in arguments if isinstance(each, threading.Event)]
        while not wait([answer], 0.1).done:
            if any(stop.is_set() for stop in stops):
                link.send({"stop": number})
                raise Stopped
        result: R = answer.result()
        return result

    def tell(self, function: Callable[[*A], Any], *arguments: *A) -> None:
        if self._link:
            self._link.ask(function, arguments)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._link:
            self._link.close()


class _Link:
    """One run of the command. Threads read and write, so that no caller is stuck on a link that has gone silent."""

    def __init__(self, host: LinkedHost) -> None:
        self._host = host
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115  `_read` closes it
        self._process, greeting = host.open(self._errors)
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._outbox.put(greeting)
        self._answers: dict[int, Future[Any]] = {}
        self._numbers = count()
        self._lock = threading.Lock()
        self._heard = time.monotonic()
        self._greeted = threading.Event()
        self.ended: TracemillError | None = None
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, daemon=True).start()

    def ask(self, function: Callable[..., Any], arguments: Any) -> tuple[int, Future[Any]]:
        """Returns the call's number, and its answer to come."""
        number = next(self._numbers)
        answer = Future[Any]()
        with self._lock:
            if self.ended:
                answer.set_exception(self.ended)
            else:
                self._answers[number] = answer
                self.send({"id": number, "call": function.__name__, "with": arguments})
        return number, answer

    def send(self, message: dict[str, Any]) -> None:
        self._outbox.put(wire.encode(message))

    def close(self) -> None:
        """The agent finishes what it has been told, and then ends."""
        self._outbox.put(None)
        self._reader.join(_FAREWELL_SECONDS if self._greeted.is_set() else 0)
        self._end(Stopped())

    def _write(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:
            data = self._outbox.get()
            while data is not None and not self.ended:
                pipe.write(data)
                pipe.flush()
                patience = wire.SILENT_SECONDS if self._greeted.is_set() else _GREETING_SECONDS
                if time.monotonic() - self._heard > patience:
                    self._end(LinkDropped(f"{self._host.name} has stopped answering."))
                try:
                    data = self._outbox.get(timeout=wire.PING_SECONDS)
                except Empty:
                    data = wire.encode({"ping": True})

    def _read(self) -> None:
        assert self._process.stdout
        with self._errors, self._process.stdout as pipe:
            relayed = None
            for message in filter(None, map(wire.decode, pipe)):
                if relayed := message.get("ended"):  # the status and the errors of a command behind a relay
                    break
                self._heard = time.monotonic()
                self._greeted.set()
                self._host.was_reached = True
                self._take(message)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0 if relayed else _FAREWELL_SECONDS)
            if self._greeted.is_set():
                self._end(LinkDropped(f"The link to {self._host.name} has dropped."))
            else:
                status, said = relayed or (self._process.returncode, written(self._errors))
                why = self._host.explain(status, said)
                if isinstance(why, HostAway) and self._host.was_reached:
                    why = LinkDropped(str(why))
                self._end(why)

    def _take(self, message: dict[str, Any]) -> None:
        if "log" in message:
            level, text = message["log"]
            log.log(level, "%s", self._host.said(text))
        with self._lock:
            answer = self._answers.pop(message.get("id", -1), None)
        if answer is None:
            return
        if "error" in message:
            kind, text = message["error"]
            answer.set_exception(Stopped() if kind == "Stopped" else wire.ERRORS[kind](self._host.said(text)))
        else:
            answer.set_result(message["result"])

    def _end(self, why: TracemillError) -> None:
        with self._lock:
            self.ended = self.ended or why
            unanswered = list(self._answers.values())
            self._answers.clear()
        for answer in unanswered:
            answer.set_exception(why)
        end_command(self._process)


def end_command(process: subprocess.Popen[bytes]) -> None:
    """Kill a command with what it has started, such as the ssh to a jump host."""
    if process.returncode is None:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)


def written(errors: IO[bytes]) -> str:
    """The end of what a command has written to this file, to which it may still be writing."""
    size = os.fstat(errors.fileno()).st_size
    return os.pread(errors.fileno(), 4096, max(0, size - 4096)).decode(errors="replace")
