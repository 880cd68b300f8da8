"""What a server's answer means: a reply to keep, or which kind of fault."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np

from tracemill.dataset.records import Ids
from tracemill.errors import FatalError

T = TypeVar("T")

_MAX_LEADING_PROMPT_IDS = 5  # SGLang 0.5.1 to 0.5.4.post2 put up to this many before the output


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


class Refused(Exception):
    """The server will never accept this request."""

    def context_limit(self) -> int | None:
        found = re.search(r"(?:context length (?:is|of) |max_model_len=)(\d+)", str(self))
        return int(found[1]) if found else None


@dataclass(frozen=True)
class Reply:
    output_ids: Ids
    finish_reason: Literal["stop", "length"]
    weight_version: str | None = None
    logprobs: Sequence[float] = ()


async def patiently(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat a small request through passing faults."""
    for attempt in range(7):
        try:
            return await call()
        except (Absent, NeverConnected):
            raise
        except Fault:
            await asyncio.sleep(0.05 * 2**attempt)
    return await call()


def error_for(status: int, body: bytes, url: str) -> Exception:
    if status in (401, 403):
        return FatalError(
            f"{url} answered HTTP {status}: the API key is missing or wrong. Set SGLANG_API_KEY (or the "
            "variable that server.api_key_env names), or the connection's password."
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


def sglang_reply(answer: Any, prompt: list[int], vocab_size: int) -> Reply:
    try:
        meta = answer["meta_info"]
        finish = meta["finish_reason"]
        if finish["type"] == "abort":
            status = finish.get("status_code") or 500
            raise error_for(status, f"aborted: {finish.get('message')}".encode(), "The server")
        if isinstance(finish.get("matched"), str):  # no stop strings are sent, so this is "NaN happened"
            raise Fault(f"the generation is corrupt: {finish['matched']}")
        ids = answer["output_ids"]
        extra = len(ids) - meta["completion_tokens"]
        if 0 < extra <= _MAX_LEADING_PROMPT_IDS and ids[:extra] == prompt[-extra:]:
            ids = ids[extra:]
        if finish["type"] == "stop" and finish.get("matched") not in (None, *ids[-1:]):
            raise Fault("the reply's ids lack the token that it stopped on")
        checked = _checked_ids(ids, meta["completion_tokens"], meta["prompt_tokens"], prompt, vocab_size)
        logprobs = [float(entry[0]) for entry in meta.get("output_token_logprobs") or () if entry[0] is not None]
        return Reply(
            checked, _finish(finish["type"]), meta.get("weight_version"), logprobs if len(logprobs) == len(ids) else []
        )
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise Fault(f"the reply is not in SGLang's format ({error!r})") from None


def vllm_reply(answer: Any, prompt: list[int], vocab_size: int) -> Reply:
    try:
        choice, usage = answer["choices"][0], answer["usage"]
        if choice.get("token_ids") is None:
            raise FatalError("This vLLM does not return token ids. Use a release that has return_token_ids.")
        ids = _checked_ids(choice["token_ids"], usage["completion_tokens"], usage["prompt_tokens"], prompt, vocab_size)
        return Reply(ids, _finish(choice["finish_reason"]))
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise Fault(f"the reply is not in vLLM's format ({error!r})") from None


def _finish(kind: str) -> Literal["stop", "length"]:
    if kind not in ("stop", "length"):
        raise Fault(f"the generation ended with {kind!r}")
    return "stop" if kind == "stop" else "length"


def _checked_ids(ids: list[int], counted: int, seen: int, prompt: list[int], vocab_size: int) -> Ids:
    if seen != len(prompt):
        raise FatalError(
            f"The server read {seen} prompt tokens where {len(prompt)} were sent, so its replies answer "
            "another prompt. Restart it without --allow-auto-truncate."
        )
    if not ids or len(ids) != counted:
        raise Fault(f"the reply has {len(ids)} ids but counts {counted}")
    array = np.array(ids, dtype=np.int32)
    if array.min() < 0 or array.max() >= vocab_size:
        raise Fault("the reply has ids outside the model's vocabulary")
    return array
