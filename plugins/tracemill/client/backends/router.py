"""A router that someone else has started: sglang-router, or its successor smg. We can't reach the servers behind it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from tracemill.client.backends.base import Size
from tracemill.client.backends.http import QUICK, Http, required
from tracemill.client.backends.sglang import Sglang
from tracemill.dataset.sessions import ServerInfo

# The routers have parsers of their own, most under other names than SGLang's.
_PARSERS = {
    **dict.fromkeys(("qwen25", "hermes"), "qwen"),
    **dict.fromkeys(("glm", "glm45"), "glm45_moe"),
    "glm47": "glm47_moe",
    "qwen3_coder": "qwen_coder",
    "kimi_k2": "kimik2",
    "deepseekv3": "deepseek",
    "deepseekv31": "deepseek31",
    "deepseekv32": "deepseek32",
    "deepseekv4": "deepseek_v4",
    "deepseekv41": "deepseek_v41",
    "minimax-m2": "minimax_m2",
    "llama3": "llama",
}


class Router(Sglang):
    abilities = replace(Sglang.abilities, hides_servers=True)

    @classmethod
    async def recognise(cls, http: Http, card: dict[str, Any]) -> Self | None:
        return cls(http) if card.get("owned_by") != "sglang" and "workers" in await http.optional("/workers") else None

    async def describe(self) -> ServerInfo:
        """What it passes on is one worker's answer, which may be that of a prefill server."""
        return replace(await super().describe(), side=None)

    async def load(self) -> None:
        """smg's /loads is as old as its last poll of the workers, too old to steer by or to tell a hang."""

    async def size(self) -> Size:
        ranks = _generating((await self.http.optional("/loads")).get("loads"))
        workers = _generating((await self.http.optional("/workers")).get("workers"))
        copies = (int((each.get("metadata") or each.get("labels") or {}).get("dp_size") or 1) for each in workers)
        return Size(sum(rank.get("max_running_requests") or 0 for rank in ranks), sum(copies) or 1)

    async def abort(self, rids: Sequence[str]) -> None:
        """A router aborts a request when its connection closes, and in no other way."""

    async def parse_calls(self, text: str, tools: Sequence[Any], parser: str) -> tuple[str, list[tuple[str, str]]]:
        body = {"text": text, "tools": tools, "tool_call_parser": _PARSERS.get(parser, parser)}
        answer = await self.http.call("/parse/function_call", body, QUICK)
        calls = [required(call, "function") for call in required(answer, "tool_calls")]
        rest = answer.get("remaining_text") or ""
        return rest.strip(), [(call.get("name") or "", call.get("arguments") or "{}") for call in calls]


def _generating(workers: list[dict[str, Any]] | None) -> list[dict[str, Any]]:
    return [each for each in workers or () if each.get("worker_type") != "prefill" and each.get("is_healthy", True)]
