"""What tracemill asks of any server. A backend is one subclass, in a file of its own."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from tracemill.client.backends.faults import Absent, Corrupt, Fault, error_for
from tracemill.client.backends.http import QUICK, Http, required
from tracemill.dataset.sessions import ServerInfo
from tracemill.errors import FatalError
from tracemill.launch.agent.health import HEALTH_PATHS, HEALTH_SECONDS, Load
from tracemill.model.messages import Ids


class Piece(msgspec.Struct, frozen=True):
    """The next ids of a reply. A request that is not streamed gets them all in one piece."""

    output_ids: Ids
    finish_reason: Literal["stop", "length"] | None  # None: more is to come
    weight_version: str | None = None
    logprobs: Sequence[float] = ()
    # With the last piece from a speculating SGLang: how many steps had no draft accepted, how many one, and so on.
    steps: Sequence[int] = ()
    retractions: int = 0  # how often the server has set the request aside since the last piece, for lack of KV pool


@dataclass(frozen=True)
class Size:
    slots: int = 0  # 0: it doesn't tell
    servers: int = 1  # behind the address


@dataclass(frozen=True)
class Abilities:
    replays: bool = False  # it can score whole replies beside its other work, as the replay proof needs
    parses_calls: bool = False
    may_be_deterministic: bool = False  # it has a mode in which all requests without a seed share one
    hides_servers: bool = False  # any flags that it shows are those of one server among several
    renders_harmony: bool = False  # it renders gpt-oss with its own code rather than the model's template
    # The penalties that count only a request's own output, and so begin again when a reply is continued from its ids.
    forgetful_penalties: tuple[str, ...] = ("presence_penalty", "frequency_penalty", "repetition_penalty")


class Ask(msgspec.Struct, frozen=True):
    """One request for a generation."""

    prompt: list[int]
    sampling: dict[str, Any]  # by SGLang's names, with max_new_tokens
    rid: str
    vocab_size: int
    logprobs: bool = False
    largest_piece: int | None = None  # of a stream, in ids
    is_uncached: bool = False  # SGLang is to share none of its cache with other requests


class IntervalIgnored(Exception):
    """The stream has an event for every token, as behind a router. The pieces so far are sound."""


class Backend(ABC):
    """The methods that have a body here are the same on every OpenAI-compatible server."""

    abilities: ClassVar[Abilities]
    sides: Sequence[tuple[str, "Backend"]] = ()  # the servers behind it that we can reach too, each with its role

    def __init__(self, http: Http) -> None:
        self.http = http
        self.url = http.url
        self.tokens_received = 0

    @classmethod
    @abstractmethod
    async def recognise(cls, http: Http, card: dict[str, Any]) -> Self | None:
        """A backend for this server, if its first card in /v1/models is of this kind."""

    @abstractmethod
    async def describe(self) -> ServerInfo: ...

    @abstractmethod
    async def load(self) -> Load | None:
        """None if the server doesn't tell."""

    async def size(self) -> Size:
        load = await self.load()
        return Size(load.slots if load else 0)

    @abstractmethod
    async def generate(self, ask: Ask) -> Piece:
        """One generation in one answer, with no time limit: a healthy reply can take an hour."""

    @abstractmethod
    def stream(self, ask: Ask, interval: int | None) -> AsyncGenerator[Piece, None]:
        """One generation in pieces of about `interval` ids, or in whatever pieces the server likes."""

    @abstractmethod
    async def abort(self, rids: Sequence[str]) -> None:
        """Free these requests' slots at once. Where this fails, the closed connections free them soon after."""

    @abstractmethod
    async def score(self, prompt: list[int], output: list[int], rid: str) -> list[float]:
        """The logprob of each output id after all the ids before it."""

    @abstractmethod
    async def likeliest(self, prompt: list[int], output: list[int], rid: str, count: int) -> list[dict[int, float]]:
        """For each place in the output, the logprobs of at least the `count` ids that are likeliest there."""

    async def parse_calls(self, text: str, tools: Sequence[Any], parser: str) -> tuple[str, list[tuple[str, str]]]:
        """The text outside tool calls, and each call's name and arguments."""
        raise Absent("this kind of server can't parse tool calls")

    async def healthy(self) -> bool:
        """Whether the server produces tokens. Raises Disconnected if nothing answers at all."""
        for path in HEALTH_PATHS:
            status, body = await self.http.send(path, None, HEALTH_SECONDS)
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
        message = dict(required(answer, "choices")[0]["message"])
        self.tokens_received += (answer.get("usage") or {}).get("completion_tokens") or 0
        return message


async def model_cards(http: Http) -> list[dict[str, Any]]:
    return list((await http.optional("/v1/models")).get("data") or [{}])


def names_in(cards: list[dict[str, Any]]) -> list[str]:
    return [card[key] for card in cards for key in ("id", "root") if card.get(key)]


def finish_of(kind: str | None) -> Literal["stop", "length"] | None:
    match kind:
        case None | "stop" | "length":
            return kind
    raise Fault(f"the generation ended with {kind!r}")


def checked_ids(ids: NDArray[Any], *, counted: int, read: int, prompt: list[int], vocab_size: int) -> Ids:
    """`counted` and `read` are the server's own counts of these ids and of the prompt's."""
    if read != len(prompt):
        raise FatalError(
            f"The server read {read} prompt tokens where {len(prompt)} were sent, so its replies answer "
            "another prompt. Restart it without --allow-auto-truncate."
        )
    if len(ids) != counted:
        raise Corrupt(f"the reply has {len(ids)} ids but counts {counted}")
    are_numbers = ids.dtype == np.int64 and ids.ndim == 1
    if len(ids) and not (are_numbers and ids.min() >= 0 and ids.max() < vocab_size):
        raise Corrupt("the reply has ids outside the model's vocabulary")
    return ids.astype(np.int32)


def whole(reply: Piece) -> Piece:
    if reply.finish_reason is None or not len(reply.output_ids):
        raise Fault("the reply has no ids, or no end")
    return reply


def decoded(event: bytes) -> Any:
    """A stream has begun with HTTP 200 whatever follows, so an error is one of its events."""
    try:
        answer = msgspec.json.decode(event)
    except ValueError:
        raise Fault("the reply was cut off or is not JSON") from None
    if isinstance(answer, dict) and (error := answer.get("error")):
        code = error.get("code") if isinstance(error, dict) else None
        raise error_for(code if isinstance(code, int) else 500, event, "The server")
    return answer
