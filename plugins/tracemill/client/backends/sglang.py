"""SGLang."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, Self

import numpy as np

from tracemill.client.backends.base import (
    Abilities,
    Ask,
    Backend,
    IntervalIgnored,
    Piece,
    checked_ids,
    decoded,
    finish_of,
    model_cards,
    names_in,
    whole,
)
from tracemill.client.backends.faults import Corrupt, Fault, error_for
from tracemill.client.backends.http import QUICK, Http, required
from tracemill.dataset.sessions import ServerInfo
from tracemill.errors import FatalError
from tracemill.launch.agent.health import Load, sglang_load
from tracemill.model.spec import OUTPUT_FLAGS

# /server_info can hold the API key, in several places. So only these are ever taken from it.
_KEPT_FLAGS = (
    *OUTPUT_FLAGS,
    *("load_format", "device", "context_length"),
    *("tp_size", "pp_size", "dp_size", "attn_dp_size", "ep_size", "attention_backend", "sampling_backend"),
    *("reasoning_parser", "tool_call_parser", "trust_remote_code", "speculative_algorithm"),
    *("speculative_draft_model_path", "speculative_num_steps", "speculative_eagle_topk"),
    "speculative_num_draft_tokens",
    *("speculative_accept_threshold_single", "speculative_accept_threshold_acc", "max_running_requests"),
    *("allow_auto_truncate", "skip_tokenizer_init", "enable_deterministic_inference", "is_embedding"),
    *("mem_fraction_static", "max_total_tokens", "chunked_prefill_size"),
)
_SMALL_PIECE = 4  # ids; events of fewer cost the client too much


class Sglang(Backend):
    abilities = Abilities(replays=True, parses_calls=True, may_be_deterministic=True)

    @classmethod
    async def recognise(cls, http: Http, card: dict[str, Any]) -> Self | None:
        """Not every release names itself, so this takes any server. `describe` refuses a stranger."""
        return cls(http)

    async def generate(self, ask: Ask) -> Piece:
        reply = sglang_reply(await self.http.call("/generate", _body(ask), None), ask.prompt, ask.vocab_size)
        self.tokens_received += len(reply.output_ids)
        return reply

    async def stream(self, ask: Ask, interval: int | None) -> AsyncGenerator[Piece, None]:
        body = _body(ask) | {"stream": True}
        if interval:
            body["sampling_params"] = ask.sampling | {"stream_interval": interval}
        reader, events_seen = SglangStream(ask.prompt, ask.vocab_size), 0
        async with aclosing(self.http.events("/generate", body)) as batches:
            async for events in batches:
                events_seen += len(events)
                # The last cumulative event holds all before it, unless it is an error.
                for event in events[-2:] if reader.cumulative else events:
                    piece = reader.read(decoded(event))
                    self.tokens_received += len(piece.output_ids)
                    yield piece
                comes_too_often = interval and events_seen >= 3 and reader.tokens <= interval
                is_costly = reader.cumulative or reader.tokens < _SMALL_PIECE * events_seen
                if comes_too_often and is_costly and piece.finish_reason is None:
                    raise IntervalIgnored

    async def score(self, prompt: list[int], output: list[int], rid: str) -> list[float]:
        meta = await self._scored(prompt, output, rid)
        return [entry[0] for entry in meta["input_token_logprobs"][-len(output) :]]

    async def likeliest(self, prompt: list[int], output: list[int], rid: str, count: int) -> list[dict[int, float]]:
        meta = await self._scored(prompt, output, rid, top_logprobs_num=count)
        places = required(meta, "input_top_logprobs")[-len(output) :]
        return [{id_: logprob for logprob, id_, *_ in place} for place in places]

    async def _scored(self, prompt: list[int], output: list[int], rid: str, **options: int) -> Any:
        body = {
            "input_ids": prompt + output,
            "sampling_params": {"max_new_tokens": 0, "temperature": 1.0},
            "rid": rid,
            "return_logprob": True,
            "logprob_start_len": len(prompt) - 1,
            **options,
        }
        meta = required(await self.http.call("/generate", body, None), "meta_info")
        entries = required(meta, "input_token_logprobs")[-len(output) :]
        if [entry[1] for entry in entries if entry[0] is not None] != output:
            raise Fault("the reply scores other ids than were sent")
        return meta

    async def abort(self, rids: Sequence[str]) -> None:
        calls = (self.http.call("/abort_request", {"rid": rid}, 1.0) for rid in rids)
        await asyncio.gather(*calls, return_exceptions=True)

    async def describe(self) -> ServerInfo:
        cards = await model_cards(self.http)
        model = await self.http.optional("/model_info") or await self.http.optional("/get_model_info")
        if cards == [{}] and not model:
            raise FatalError(f"{self.url} answers, but not as SGLang or vLLM would. Check server.urls.")
        info = await self.http.optional("/server_info") or await self.http.optional("/get_server_info")
        flags = {name: info[name] for name in _KEPT_FLAGS if name in info}
        # Only the scheduler of a model with Mamba layers works out a size for their cache.
        if any(state.get("max_mamba_cache_size") for state in info.get("internal_states") or ()):
            flags |= {name: info.get(name) for name in ("max_mamba_cache_size", "mamba_full_memory_ratio")}
        side = model.get("disaggregation_mode") or info.get("disaggregation_mode")
        return ServerInfo(
            backend="sglang",
            names=tuple(dict.fromkeys(filter(None, [model.get("model_path"), *names_in(cards)]))),
            model_type=model.get("model_type"),
            version=info.get("version"),
            flags=flags or None,
            context=cards[0].get("max_model_len") or info.get("context_length"),
            max_prompt=info.get("max_req_input_len"),
            weight_version=model.get("weight_version"),
            tool_parser=model.get("tool_call_parser"),
            side=side if side in ("prefill", "decode") else None,
        )

    async def load(self) -> Load | None:
        return sglang_load(await self.http.optional("/v1/loads"))

    async def parse_calls(self, text: str, tools: Sequence[Any], parser: str) -> tuple[str, list[tuple[str, str]]]:
        body = {"text": text, "tools": tools, "tool_call_parser": parser}
        answer = await self.http.call("/parse_function_call", body, QUICK)
        calls = [(call.get("name") or "", call.get("parameters") or "{}") for call in required(answer, "calls")]
        return answer.get("normal_text") or "", calls


def _body(ask: Ask) -> dict[str, Any]:
    body = {"input_ids": ask.prompt, "sampling_params": ask.sampling, "rid": ask.rid, "return_logprob": ask.logprobs}
    return body | {"extra_key": ask.rid} if ask.is_uncached else body


def sglang_reply(answer: Any, prompt: list[int], vocab_size: int) -> Piece:
    return whole(SglangStream(prompt, vocab_size).read(answer))


class SglangStream:
    """Turns events into pieces. Each event has all ids so far or, with --incremental-streaming-output, the new ones."""

    def __init__(self, prompt: list[int], vocab_size: int) -> None:
        self._prompt = prompt
        self._vocab_size = vocab_size
        self._last_id: int | None = None
        self._retractions = 0
        self.tokens = 0
        self.cumulative = False

    def read(self, answer: Any) -> Piece:
        try:
            return self._piece(answer["output_ids"], answer["meta_info"])
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise Fault(f"the reply is not in SGLang's format ({error!r})") from None

    def _piece(self, sent: list[Any], meta: dict[str, Any]) -> Piece:
        finish = meta["finish_reason"] or {}
        if finish.get("type") == "abort":
            status = finish.get("status_code") or 500
            raise error_for(status, f"aborted: {finish.get('message')}".encode(), "The server")
        if isinstance(finish.get("matched"), str):  # no stop strings are sent, so this is "NaN happened"
            raise Corrupt(f"the generation is corrupt: {finish['matched']}")
        known, total = self.tokens, meta["completion_tokens"]
        ids = checked_ids(
            np.asarray(self._new_ids(sent, total, is_last=bool(finish))),
            counted=total - known,
            read=meta["prompt_tokens"],
            prompt=self._prompt,
            vocab_size=self._vocab_size,
        )
        self.tokens = total
        if len(ids):
            self._last_id = int(ids[-1])
        if finish.get("type") == "stop" and finish.get("matched") not in (None, self._last_id):
            raise Corrupt("the reply's ids lack the token that it stopped on")
        scores = meta.get("output_token_logprobs") or []
        if len(scores) >= total:  # they are cumulative too
            scores = scores[known:total]
        logprobs = [float(entry[0]) for entry in scores if entry[0] is not None]
        retracted_before, self._retractions = self._retractions, meta.get("num_retractions") or self._retractions
        return Piece(
            ids,
            finish_of(finish["type"] if finish else None),
            weight_version=meta.get("weight_version"),
            logprobs=logprobs if len(logprobs) == len(ids) else [],
            steps=meta.get("spec_correct_drafts_histogram") or (),
            retractions=self._retractions - retracted_before,
        )

    def _new_ids(self, sent: list[Any], total: int, is_last: bool) -> list[Any]:
        known = self.tokens
        if len(sent) < total:  # it has only the new ones
            return sent
        if known and sent[known - 1] != self._last_id:
            raise Corrupt("the stream has changed ids that it had sent")
        self.cumulative = known > 0
        return sent[known:] if is_last else sent[known:total]  # an event may hold ids that it doesn't count yet
