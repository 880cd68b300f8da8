"""Whether a server is ready, and whether it hangs. Its supervisor and the client go by the same rule."""

from __future__ import annotations

import json
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from typing import Any

from tracemill.launch.agent.folder import Command
from tracemill.launch.agent.network import reachable

HEALTH_PATHS = ("/health_generate", "/health")  # the first that the server has
HEALTH_SECONDS = 45.0  # SGLang's own health check gives up after 20 s without output
MOST_INTERVAL = 10.0  # seconds between two readings
_PROGRESS_COUNTERS = ("num_used_tokens", "num_tokens", "total_prefill_steps", "decode_moments", "gen_throughput")


@dataclass(frozen=True)
class Load:
    """What a server reports of its work, whoever has sent it."""

    requests: int  # running or waiting
    waiting: int = 0
    slots: int = 0  # 0 if the server doesn't tell
    cache_use: float = 0  # the share of the KV cache that running requests hold
    started: float | None = None  # tells one start of a server from the next
    counters: list[Any] = field(default_factory=list)  # these move while the server generates
    gpus: int = 0  # 0 if it has none, or doesn't tell
    # Since it started, for the mean rank:
    prefill_seconds: float | None = None
    decode_steps: float = 0
    decode_requests: float = 0  # the sum of those steps' batches, on all ranks


def sglang_load(answer: dict[str, Any]) -> Load | None:
    """From an answer of /v1/loads, which has an entry for each data-parallel rank."""
    ranks = answer.get("loads")
    if not ranks:
        return None
    waiting = sum(map(_waiting, ranks))
    prefills = [rank["total_prefill_busy_us"] for rank in ranks if "total_prefill_busy_us" in rank]
    decodes = [rank.get("decode_moments") or (0, 0) for rank in ranks]
    return Load(
        requests=waiting + sum(rank.get("num_running_reqs", 0) for rank in ranks),
        waiting=waiting,
        slots=sum(rank.get("max_running_requests") or 0 for rank in ranks),
        cache_use=min(rank.get("token_usage") or 0 for rank in ranks),
        started=answer.get("process_start_time"),
        counters=[rank.get(name) for rank in ranks for name in _PROGRESS_COUNTERS],
        gpus=len(ranks) * answer.get("num_accelerators", 0) if answer.get("accelerator") else 0,
        prefill_seconds=sum(prefills) / len(prefills) / 1e6 if prefills else None,
        decode_steps=sum(moments[0] for moments in decodes) / len(ranks),
        decode_requests=sum(moments[1] for moments in decodes),
    )


def _waiting(rank: dict[str, Any]) -> int:
    """A prefill server also counts requests that await a decode slot. It has no work to do for those yet."""
    awaiting_decode = (rank.get("disaggregation") or {}).get("prefill_bootstrap_queue_reqs", 0)
    return int(max(0, rank.get("num_waiting_reqs", 0) - awaiting_decode))


class HangClock:
    """A server hangs when it has shown no progress for `timeout` seconds. A request's age says nothing."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.interval = min(MOST_INTERVAL, timeout / 5)
        self._last_progress = time.monotonic()
        self._counters: list[Any] | None = None

    @property
    def silence(self) -> float:
        return time.monotonic() - self._last_progress

    @property
    def has_run_out(self) -> bool:
        return self.silence > self.timeout

    def note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def note_load(self, load: Load | None) -> bool:
        """Returns whether the server is busy. Only an idle one needs a health check, which would wait in a queue."""
        before = self._counters
        self._counters = load.counters if load else None
        if load is None or not load.requests:
            return False
        if load.counters != before:
            self.note_progress()
        return True


class Health:
    """Asks a server on this host."""

    def __init__(self, command: Command, api_key: str) -> None:
        self._command = command
        self._headers = {"Authorization": f"Bearer {api_key}"}

    def ready(self, patience: float = HEALTH_SECONDS) -> bool:
        paths = ("/readiness",) if self._command.role == "router" else HEALTH_PATHS
        for path in paths:
            status, _ = self._get(path, patience)
            if status != 404:
                return status == 200
        return True

    def hangs(self, clock: HangClock) -> bool:
        """Take one reading."""
        status, body = self._get("/v1/loads", clock.timeout)
        load = None
        with suppress(ValueError, AttributeError, TypeError):
            load = sglang_load(json.loads(body))
        is_busy = clock.note_load(load)
        if not is_busy and status is not None and self.ready(min(HEALTH_SECONDS, clock.timeout)):
            clock.note_progress()
        return clock.has_run_out

    def _get(self, path: str, patience: float) -> tuple[int | None, bytes]:
        with (
            suppress(OSError, HTTPException),
            closing(HTTPConnection(reachable(self._command.host), self._command.port, timeout=patience)) as connection,
        ):
            connection.request("GET", path, headers=self._headers)
            response = connection.getresponse()
            return response.status, response.read()
        return None, b""
