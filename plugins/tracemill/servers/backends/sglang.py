"""The HTTP client for SGLang (also behind its router) and for vLLM."""

import asyncio
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp
import msgspec

from tracemill.errors import FatalError
from tracemill.servers.backends import faults as replies
from tracemill.servers.backends.faults import Disconnected, Fault, NeverConnected, Refused, Reply

_QUICK = 30.0  # seconds for a question that needs no generation
_HEALTH = 45.0  # SGLang's own health check gives up after 20 s without output
# /server_info can hold the API key, in several places. So only these are ever taken from it.
_KEPT_FLAGS = (
    *("dtype", "quantization", "kv_cache_dtype", "load_format", "device", "context_length"),
    *("tp_size", "pp_size", "dp_size", "attn_dp_size", "ep_size", "attention_backend", "sampling_backend"),
    *("reasoning_parser", "tool_call_parser", "trust_remote_code", "speculative_algorithm"),
    *("speculative_accept_threshold_single", "speculative_accept_threshold_acc", "max_running_requests"),
    *("allow_auto_truncate", "skip_tokenizer_init", "enable_deterministic_inference", "is_embedding"),
)
_PROGRESS_COUNTERS = ("num_used_tokens", "num_tokens", "total_prefill_steps", "decode_moments", "gen_throughput")


@dataclass(frozen=True)
class ServerInfo:
    """What a server says of itself. Routers and old versions leave parts out."""

    backend: str
    names: tuple[str, ...]
    model_type: str | None = None
    version: str | None = None
    flags: dict[str, Any] | None = None
    context: int | None = None
    max_prompt: int | None = None
    weight_version: str | None = None

    @property
    def room(self) -> int | None:
        """For a prompt and its reply. SGLang's longest prompt is 6 short of the least of context and KV pool."""
        return min(filter(None, [self.context, self.max_prompt and self.max_prompt + 6]), default=None)


@dataclass(frozen=True)
class Load:
    requests: int  # running or waiting
    slots: int
    started: float | None  # tells one life of a server from the next
    counters: list[Any] = field(default_factory=list)  # these move while it generates
    waiting: int = 0
    cache_use: float = 0  # the share of the KV cache that running requests hold


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = url
        self._key = api_key
        self._vllm_model: str | None = None

    async def __aenter__(self) -> Self:
        self._http = aiohttp.ClientSession(
            # The server closes idle connections after 5 s; reusing one at that moment loses a request.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3, socket_factory=_probing_socket),
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def generate(
        self, prompt: list[int], sampling: dict[str, Any], rid: str, vocab_size: int, logprobs: bool = False
    ) -> Reply:
        """One generation, with no time limit: a healthy reply can take an hour."""
        if self._vllm_model is not None:
            renamed = {"max_new_tokens": "max_tokens", "sampling_seed": "seed"}
            body = {renamed.get(name, name): value for name, value in sampling.items()}
            body |= {"model": self._vllm_model, "prompt": prompt, "return_token_ids": True}
            return replies.vllm_reply(await self._call("/v1/completions", body, None), prompt, vocab_size)
        body = {"input_ids": prompt, "sampling_params": sampling, "rid": rid, "return_logprob": logprobs}
        return replies.sglang_reply(await self._call("/generate", body, None), prompt, vocab_size)

    async def score(self, prompt: list[int], output: list[int], rid: str) -> list[float]:
        """The logprob of each output id after all the ids before it."""
        body = {
            "input_ids": prompt + output,
            "sampling_params": {"max_new_tokens": 0, "temperature": 1.0},
            "rid": rid,
            "return_logprob": True,
            "logprob_start_len": len(prompt) - 1,
        }
        meta = _field(await self._call("/generate", body, None), "meta_info")
        entries = _field(meta, "input_token_logprobs")[-len(output) :]
        if [entry[1] for entry in entries if entry[0] is not None] != output:
            raise Fault("the reply scores other ids than were sent")
        return [entry[0] for entry in entries]

    async def abort(self, rids: Sequence[str]) -> None:
        """Free the server's slots at once. Where this fails, the closed connections free them soon after."""
        calls = (self._call("/abort_request", {"rid": rid}, 1.0) for rid in rids)
        await asyncio.gather(*calls, return_exceptions=True)

    async def describe(self) -> ServerInfo:
        listing = await self._optional("/v1/models")
        cards = listing.get("data") or [{}]
        names = [card.get(key) for card in cards for key in ("id", "root")]
        context = cards[0].get("max_model_len")
        if cards[0].get("owned_by") == "vllm":
            self._vllm_model = cards[0]["id"]
            version = (await self._optional("/version")).get("version")
            return ServerInfo("vllm", tuple(filter(None, names)), version=version, context=context)
        model = await self._optional("/model_info") or await self._optional("/get_model_info")
        if not listing and not model:
            raise FatalError(f"{self.url} answers, but not as SGLang or vLLM would. Check server.urls.")
        info = await self._optional("/server_info") or await self._optional("/get_server_info")
        flags = {name: info[name] for name in _KEPT_FLAGS if name in info}
        return ServerInfo(
            backend="sglang",
            names=tuple(dict.fromkeys(filter(None, [model.get("model_path"), *names]))),
            model_type=model.get("model_type"),
            version=info.get("version"),
            flags=flags or None,
            context=context or info.get("context_length"),
            max_prompt=info.get("max_req_input_len"),
            weight_version=model.get("weight_version"),
        )

    async def healthy(self) -> bool:
        """Whether the server produces tokens. Raises Disconnected if nothing answers at all."""
        for path in ("/health_generate", "/health"):
            status, body = await self._send(path, None, _HEALTH)
            if status in (401, 403):
                raise replies.error_for(status, body, self.url)
            if status != 404:
                return status == 200
        return True

    async def load(self) -> Load | None:
        if self._vllm_model is not None:
            return _vllm_load((await self._send("/metrics", None, _QUICK))[1].decode(errors="replace"))
        answer = await self._optional("/v1/loads")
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

    async def tokenize(self, text: str) -> list[int] | None:
        return (await self._optional("/tokenize", {"prompt": text, "add_special_tokens": False})).get("tokens")

    async def render(self, messages: list[dict[str, Any]], tools: Sequence[Any], kwargs: dict[str, Any]) -> list[int]:
        """The server's own rendering of a conversation."""
        body = {"messages": messages, "chat_template_kwargs": kwargs} | ({"tools": tools} if tools else {})
        return list(_field(await self._call("/tokenize", body, _QUICK), "tokens"))

    async def parse_calls(self, text: str, tools: Sequence[Any], parser: str) -> tuple[str, list[tuple[str, str]]]:
        """The text outside tool calls, and each call's name and arguments."""
        body = {"text": text, "tools": tools, "tool_call_parser": parser}
        answer = await self._call("/parse_function_call", body, _QUICK)
        calls = [(call.get("name") or "", call.get("parameters") or "{}") for call in _field(answer, "calls")]
        return answer.get("normal_text") or "", calls

    async def chat(self, body: dict[str, Any]) -> dict[str, Any]:
        answer = await self._call("/v1/chat/completions", body, None)
        return dict(_field(answer, "choices")[0]["message"])

    async def _optional(self, path: str, body: Any = None) -> dict[str, Any]:
        """The answer, or nothing from a server that lacks this endpoint."""
        try:
            answer = await self._call(path, body, _QUICK)
        except (Disconnected, replies.Busy):
            raise
        except (Fault, Refused):
            return {}
        return answer if isinstance(answer, dict) else {}

    async def _call(self, path: str, body: Any, timeout: float | None) -> Any:
        status, data = await self._send(path, body, timeout)
        if status != 200:
            # A proxy's error page may quote our headers.
            raise replies.error_for(status, data.replace(self._key.encode(), b"***") if self._key else data, self.url)
        try:
            return msgspec.json.decode(data)
        except ValueError:
            raise Fault("the reply was cut off or is not JSON") from None

    async def _send(self, path: str, body: Any, timeout: float | None) -> tuple[int, bytes]:
        try:
            async with self._http.request(
                "GET" if body is None else "POST",
                self.url + path,
                data=None if body is None else msgspec.json.encode(body),
                timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=15),
            ) as response:
                return response.status, await response.read()
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise NeverConnected(f"cannot connect ({getattr(error, 'strerror', None) or 'timed out'})") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Disconnected(f"the connection broke ({type(error).__name__})") from None


def _vllm_load(metrics: str) -> Load | None:
    """vLLM's /health only says that its engine is alive, so progress is read from its token counters."""

    def total(name: str) -> float:
        return sum(map(float, re.findall(rf"^vllm:{name}(?:\{{.*\}})? (\S+)", metrics, re.M)))

    if "vllm:generation_tokens_total" not in metrics:
        return None
    running, waiting = int(total("num_requests_running")), int(total("num_requests_waiting"))
    return Load(running + waiting, 0, None, [total("(?:generation|prompt)_tokens_total")], waiting)


def _field(answer: Any, name: str) -> Any:
    if not isinstance(answer, dict) or answer.get(name) is None:
        raise Fault(f"the reply has no {name!r}")
    return answer[name]


def _probing_socket(address: Any) -> socket.socket:
    """A reply is silent for up to an hour. TCP probes keep firewalls from dropping it, and find dead hosts."""
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    with suppress(AttributeError):  # not on macOS
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 20)
    return sock
