"""What tracemill asks of any server. A backend is one subclass, in a file of its own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

import numpy as np

from tracemill.dataset.sessions import ServerInfo
from tracemill.errors import FatalError
from tracemill.model.messages import Ids
from tracemill.servers.backends.faults import Absent, Fault, error_for
from tracemill.servers.backends.http import QUICK, Http, required

_HEALTH = 45.0  # SGLang's own health check gives up after 20 s without output


@dataclass(frozen=True)
class Reply:
    output_ids: Ids
    finish_reason: Literal["stop", "length"]
    weight_version: str | None = None
    logprobs: Sequence[float] = ()


@dataclass(frozen=True)
class Load:
    requests: int  # running or waiting
    slots: int
    started: float | None  # tells one start of a server from the next
    counters: list[Any] = field(default_factory=list)  # these move while it generates
    waiting: int = 0
    cache_use: float = 0  # the share of the KV cache that running requests hold


@dataclass(frozen=True)
class Abilities:
    scores: bool = False  # it gives the logprobs of ids that it is sent, as the replay proof needs
    parses_calls: bool = False
    may_be_deterministic: bool = False  # it has a mode in which all requests without a seed share one
    renders_harmony: bool = False  # it renders gpt-oss with its own code rather than the model's template


class Backend(ABC):
    """The methods that have a body here are the same on every OpenAI-compatible server."""

    abilities: ClassVar[Abilities]

    def __init__(self, http: Http) -> None:
        self.http, self.url = http, http.url

    @classmethod
    @abstractmethod
    def recognise(cls, http: Http, card: dict[str, Any]) -> Self | None:
        """A backend for this server, if its first card in /v1/models is of this kind."""

    @abstractmethod
    async def describe(self) -> ServerInfo: ...

    @abstractmethod
    async def load(self) -> Load | None:
        """None if the server doesn't tell."""

    @abstractmethod
    async def generate(
        self, prompt: list[int], sampling: dict[str, Any], rid: str, vocab_size: int, logprobs: bool = False
    ) -> Reply:
        """One generation, with no time limit: a healthy reply can take an hour. `sampling` has SGLang's names."""

    @abstractmethod
    async def abort(self, rids: Sequence[str]) -> None:
        """Free these requests' slots at once. Where this fails, the closed connections free them soon after."""

    async def score(self, prompt: list[int], output: list[int], rid: str) -> list[float]:
        """The logprob of each output id after all the ids before it."""
        raise Absent("this kind of server can't score ids")

    async def parse_calls(self, text: str, tools: Sequence[Any], parser: str) -> tuple[str, list[tuple[str, str]]]:
        """The text outside tool calls, and each call's name and arguments."""
        raise Absent("this kind of server can't parse tool calls")

    async def healthy(self) -> bool:
        """Whether the server produces tokens. Raises Disconnected if nothing answers at all."""
        for path in ("/health_generate", "/health"):
            status, body = await self.http.send(path, None, _HEALTH)
            if status in (401, 403):
                raise error_for(status, body, self.url)
            if status != 404:
                return status == 200
        return True

    async def tokenize(self, text: str) -> list[int] | None:
        return (await self.http.optional("/tokenize", {"prompt": text, "add_special_tokens": False})).get("tokens")

    async def render(self, messages: list[dict[str, Any]], tools: Sequence[Any], kwargs: dict[str, Any]) -> list[int]:
        """The server's own rendering of a conversation."""
        body = {"messages": messages, "chat_template_kwargs": kwargs} | ({"tools": tools} if tools else {})
        return list(required(await self.http.call("/tokenize", body, QUICK), "tokens"))

    async def chat(self, body: dict[str, Any]) -> dict[str, Any]:
        answer = await self.http.call("/v1/chat/completions", body, None)
        return dict(required(answer, "choices")[0]["message"])


async def model_cards(http: Http) -> list[dict[str, Any]]:
    return list((await http.optional("/v1/models")).get("data") or [{}])


def names_in(cards: list[dict[str, Any]]) -> list[str]:
    return [card[key] for card in cards for key in ("id", "root") if card.get(key)]


def finish_of(kind: str) -> Literal["stop", "length"]:
    if kind not in ("stop", "length"):
        raise Fault(f"the generation ended with {kind!r}")
    return "stop" if kind == "stop" else "length"


def checked_ids(ids: list[int], counted: int, seen: int, prompt: list[int], vocab_size: int) -> Ids:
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
