"""vLLM, through its completions endpoint."""

import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, Self

import numpy as np

from tracemill.client.backends.base import (
    Abilities,
    Ask,
    Backend,
    Piece,
    checked_ids,
    decoded,
    finish_of,
    model_cards,
    names_in,
    whole,
)
from tracemill.client.backends.faults import Fault, Refused
from tracemill.client.backends.http import QUICK, Http
from tracemill.dataset.sessions import ServerInfo
from tracemill.errors import FatalError
from tracemill.launch.agent.health import Load

_RENAMED = {"max_new_tokens": "max_tokens", "sampling_seed": "seed"}


class Vllm(Backend):
    abilities = Abilities(renders_harmony=True, forgetful_penalties=("presence_penalty", "frequency_penalty"))

    def __init__(self, http: Http, model: str) -> None:
        super().__init__(http)
        self._model = model

    @classmethod
    async def recognise(cls, http: Http, card: dict[str, Any]) -> Self | None:
        return cls(http, card["id"]) if card.get("owned_by") == "vllm" else None

    async def describe(self) -> ServerInfo:
        cards, version = await model_cards(self.http), (await self.http.optional("/version")).get("version")
        return ServerInfo("vllm", tuple(names_in(cards)), version=version, context=cards[0].get("max_model_len"))

    async def load(self) -> Load | None:
        return _vllm_load((await self.http.send("/metrics", None, QUICK))[1].decode(errors="replace"))

    async def generate(self, ask: Ask) -> Piece:
        reply = vllm_reply(await self.http.call("/v1/completions", self._body(ask), None), ask.prompt, ask.vocab_size)
        self.tokens_received += len(reply.output_ids)
        return reply

    async def stream(self, ask: Ask, interval: int | None) -> AsyncGenerator[Piece, None]:
        """Its events have only the new ids, so a release or a router that ignores the interval costs little."""
        options = {"include_usage": True, "continuous_usage_stats": True}
        body = self._body(ask) | {"stream": True, "stream_options": options, "stream_interval": interval or 1}
        tokens = 0
        async with aclosing(self.http.events("/v1/completions", body)) as batches:
            async for events in batches:
                for answer in map(decoded, events):
                    if isinstance(answer, dict) and answer.get("choices") == []:
                        continue  # the counts again
                    piece = _piece(answer, tokens, ask.prompt, ask.vocab_size)
                    tokens += len(piece.output_ids)
                    self.tokens_received += len(piece.output_ids)
                    yield piece

    def _body(self, ask: Ask) -> dict[str, Any]:
        body = {_RENAMED.get(name, name): value for name, value in ask.sampling.items()}
        if ask.logprobs:
            body["logprobs"] = 0
        return body | {"model": self._model, "prompt": ask.prompt, "return_token_ids": True}

    async def score(self, prompt: list[int], output: list[int], rid: str) -> list[float]:
        places = await self.likeliest(prompt, output, rid, count=0)
        return [place[id_] for id_, place in zip(output, places, strict=True)]

    async def likeliest(self, prompt: list[int], output: list[int], rid: str, count: int) -> list[dict[int, float]]:
        """vLLM adds the output's own id at each place."""
        body = {"model": self._model, "prompt": prompt + output, "max_tokens": 1, "prompt_logprobs": count}
        answer = await self.http.call("/v1/completions", body, None)
        try:
            entries = answer["choices"][0]["prompt_logprobs"][len(prompt) :]
            return [
                {int(id_): float(entry[id_]["logprob"]) for id_ in (str(own), *entry)}
                for own, entry in zip(output, entries, strict=True)
            ]
        except (LookupError, TypeError, ValueError) as error:
            raise Refused(f"the reply has no logprobs for the ids that were sent ({error!r})") from None

    async def abort(self, rids: Sequence[str]) -> None:
        """vLLM aborts a request when its connection closes, and in no other way."""


def vllm_reply(answer: Any, prompt: list[int], vocab_size: int) -> Piece:
    return whole(_piece(answer, 0, prompt, vocab_size))


def _piece(answer: Any, known: int, prompt: list[int], vocab_size: int) -> Piece:
    try:
        choice, usage = answer["choices"][0], answer["usage"]
        if choice.get("token_ids") is None:
            raise FatalError("This vLLM does not return token ids. Use a release that has return_token_ids.")
        sent, counted = np.asarray(choice["token_ids"]), usage["completion_tokens"] - known
        ids = checked_ids(sent, counted=counted, read=usage["prompt_tokens"], prompt=prompt, vocab_size=vocab_size)
        logprobs = (choice.get("logprobs") or {}).get("token_logprobs") or []
        return Piece(ids, finish_of(choice["finish_reason"]), logprobs=logprobs if len(logprobs) == len(ids) else [])
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise Fault(f"the reply is not in vLLM's format ({error!r})") from None


def _vllm_load(metrics: str) -> Load | None:
    """vLLM's /health only says that its engine is alive, so progress is read from its token counters."""

    def total(name: str) -> float:
        return sum(map(float, re.findall(rf"^vllm:{name}(?:\{{.*\}})? (\S+)", metrics, re.M)))

    if "vllm:generation_tokens_total" not in metrics:
        return None
    running, waiting = int(total("num_requests_running")), int(total("num_requests_waiting"))
    return Load(requests=running + waiting, waiting=waiting, counters=[total("(?:generation|prompt)_tokens_total")])
