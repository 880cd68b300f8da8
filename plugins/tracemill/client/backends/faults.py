"""The ways in which a request goes wrong, by what can be done about each."""

import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from tracemill.errors import FatalError

T = TypeVar("T")


class Fault(Exception):
    """A request went wrong in a way that another try may not."""


class Busy(Fault):
    """The server has no room just now, which says nothing about the request."""


class Absent(Fault):
    """The server has no such endpoint."""


class Disconnected(Fault):
    """The connection broke. The server may have died."""


class NeverConnected(Disconnected):
    """The request did not reach the server, so it can't have harmed it."""


class Silent(Disconnected):
    def __init__(self) -> None:
        super().__init__("it takes the connection, but does not answer")


class Corrupt(Fault):
    """The server has sent ids that can't be trusted, so the reply that they are part of must not go on."""


class Refused(Exception):
    """The server will never accept this request."""

    def context_limit(self, prompt_tokens: int) -> int | None:
        """The most tokens of a prompt with its reply, if the refusal tells. `prompt_tokens` is how many were sent."""
        limit = re.search(r"(?:context length (?:is|of) |max_model_len=)(\d+)", str(self))
        if limit is None:
            return None
        # With EAGLE, SGLang reserves room for its drafts, and counts that as input.
        counted = re.search(r"(\d+) tokens from the input", str(self))
        reserved = max(0, int(counted[1]) - prompt_tokens) if counted else 0
        return int(limit[1]) - reserved


class TooLong(Refused):
    """The prompt and its reply don't fit the context, which a router tells in no other way."""

    def __init__(self, refusal: Refused, context: int) -> None:
        super().__init__(str(refusal))
        self.context = context


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, Fault) and not isinstance(error, Absent | NeverConnected)


@retry(retry=retry_if_exception(_may_pass), wait=wait_exponential(0.05), stop=stop_after_attempt(8), reraise=True)
async def patiently(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat a small request through passing faults."""
    return await call()


def error_for(status: int, body: bytes, url: str) -> Exception:
    if status in (401, 403):
        return FatalError(
            f"{url} answered HTTP {status}: the API key is missing or wrong. Set SGLANG_API_KEY (or the "
            "variable that server.api_key_env names), or the connection's password. If tracemill launched that "
            "server, `tracemill server key` prints its key."
        )
    message = f"HTTP {status}: {_error_text(body)}"
    if status in (429, 503):
        return Busy(message)
    if status in (400, 413, 422) and "Duplicate request ID" not in message:
        return Refused(message)
    return Absent(message) if status in (404, 405, 501) else Fault(message)


def _error_text(body: bytes) -> str:
    try:
        error = msgspec.json.decode(body)
    except ValueError:
        return body[:300].decode(errors="replace")
    while isinstance(error, dict):
        error = error.get("error") or error.get("message") or error.get("detail") or str(error)
    return str(error)[:500]
