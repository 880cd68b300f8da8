"""SGLang, directly or behind its router."""

import asyncio
from collections.abc import Sequence
from typing import Any, Self

from tracemill.dataset.sessions import ServerInfo
from tracemill.errors import FatalError
from tracemill.servers.backends.base import (
    Abilities,
    Backend,
    Load,
    Reply,
    checked_ids,
    finish_of,
    model_cards,
    names_in,
)
from tracemill.servers.backends.faults import Fault, error_for
from tracemill.servers.backends.http import QUICK, Http, required

# /server_info can hold the API key, in several places. So only these are ever taken from it.
_KEPT_FLAGS = (
    *("dtype", "quantization", "kv_cache_dtype", "load_format", "device", "context_length"),
    *("tp_size", "pp_size", "dp_size", "attn_dp_size", "ep_size", "attention_backend", "sampling_backend"),
    *("reasoning_parser", "tool_call_parser", "trust_remote_code", "speculative_algorithm"),
    *("speculative_accept_threshold_single", "speculative_accept_threshold_acc", "max_running_requests"),
    *("allow_auto_truncate", "skip_tokenizer_init", "enable_deterministic_inference", "is_embedding"),
)
_MAX_LEADING_PROMPT_IDS = 5  # SGLang 0.5.1 to 0.5.4.post2 put up to this many before the output
_PROGRESS_COUNTERS = ("num_used_tokens", "num_tokens", "total_prefill_steps", "decode_moments", "gen_throughput")


class Sglang(Backend):
    abilities = Abilities(scores=True, parses_calls=True, may_be_deterministic=True)

    @classmethod
    def recognise(cls, http: Http, card: dict[str, Any]) -> Self:
        """Routers and old releases don't name themselves, so it takes any server. `describe` refuses a stranger."""
        return cls(http)

    async def generate(
        self, prompt: list[int], sampling: dict[str, Any], rid: str, vocab_size: int, logprobs: bool = False
    ) -> Reply:
        body = {"input_ids": prompt, "sampling_params": sampling, "rid": rid, "return_logprob": logprobs}
        return sglang_reply(await self.http.call("/generate", body, None), prompt, vocab_size)

    async def score(self, prompt: list[int], output: list[int], rid: str) -> list[float]:
        body = {
            "input_ids": prompt + output,
            "sampling_params": {"max_new_tokens": 0, "temperature": 1.0},
            "rid": rid,
            "return_logprob": True,
            "logprob_start_len": len(prompt) - 1,
        }
        meta = required(await self.http.call("/generate", body, None), "meta_info")
        entries = required(meta, "input_token_logprobs")[-len(output) :]
        if [entry[1] for entry in entries if entry[0] is not None] != output:
            raise Fault("the reply scores other ids than were sent")
        return [entry[0] for entry in entries]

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
        return ServerInfo(
            backend="sglang",
            names=tuple(dict.fromkeys(filter(None, [model.get("model_path"), *names_in(cards)]))),
            model_type=model.get("model_type"),
            version=info.get("version"),
            flags=flags or None,
            context=cards[0].get("max_model_len") or info.get("context_length"),
            max_prompt=info.get("max_req_input_len"),
            weight_version=model.get("weight_version"),
        )

    async def load(self) -> Load | None:
        answer = await self.http.optional("/v1/loads")
        if not (ranks := answer.get("loads")):
            return None
        return Load(
            requests=sum(rank.get("num_running_reqs", 0) + rank.get("num_waiting_reqs", 0) for rank in ranks),
            slots=sum(rank.get("max_running_requests") or 0 for rank in ranks),
            started=answer.get("process_start_time"),
            counters=[rank.get(name) for rank in ranks for name in _PROGRESS_COUNTERS],
            waiting=sum(rank.get("num_waiting_reqs", 0) for rank in ranks),
            cache_use=min(rank.get("token_usage") or 0 for rank in ranks),
        )

    async def parse_calls(self, text: str, tools: Sequence[Any], parser: str) -> tuple[str, list[tuple[str, str]]]:
        body = {"text": text, "tools": tools, "tool_call_parser": parser}
        answer = await self.http.call("/parse_function_call", body, QUICK)
        calls = [(call.get("name") or "", call.get("parameters") or "{}") for call in required(answer, "calls")]
        return answer.get("normal_text") or "", calls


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
        checked = checked_ids(ids, meta["completion_tokens"], meta["prompt_tokens"], prompt, vocab_size)
        logprobs = [float(entry[0]) for entry in meta.get("output_token_logprobs") or () if entry[0] is not None]
        return Reply(
            checked,
            finish_of(finish["type"]),
            meta.get("weight_version"),
            logprobs if len(logprobs) == len(ids) else [],
        )
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise Fault(f"the reply is not in SGLang's format ({error!r})") from None
