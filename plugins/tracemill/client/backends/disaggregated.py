"""Prefill and decode servers that we have launched. Only generating goes through their router, which hides the rest."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tracemill.client.backends.base import Backend
from tracemill.client.backends.http import Http
from tracemill.client.backends.sglang import Sglang
from tracemill.dataset.sessions import ServerInfo
from tracemill.launch.agent.health import Load


class Disaggregated(Sglang):
    def __init__(self, router: Http, sides: Sequence[tuple[str, Backend]]) -> None:
        super().__init__(router)
        self.sides, self._decoders = sides, [side for role, side in sides if role == "decode"]

    async def describe(self) -> ServerInfo:
        infos = await asyncio.gather(*(side.describe() for _, side in self.sides))
        context = min(filter(None, (info.context for info in infos)), default=None)
        max_prompt = min(filter(None, (info.max_prompt for info in infos)), default=None)
        return replace(infos[-1], context=context, max_prompt=max_prompt, side=None)

    async def load(self) -> Load | None:
        """A request counts as waiting at its decode server for as long as it is being prefilled."""
        loads = {side: await side.load() for _, side in self.sides}
        decoding = [load for side in self._decoders if (load := loads[side])]
        if not decoding:
            return None
        prefilling = [load for role, side in self.sides if role == "prefill" and (load := loads[side])]
        prefills = [load.prefill_seconds for load in prefilling if load.prefill_seconds is not None]
        return Load(
            requests=sum(load.requests for load in decoding),
            slots=sum(load.slots for load in decoding),
            started=min((load.started for load in loads.values() if load and load.started), default=None),
            counters=[load.counters for load in loads.values() if load],
            waiting=sum(load.waiting for load in decoding),
            cache_use=min(load.cache_use for load in decoding),
            gpus=sum(load.gpus for load in loads.values() if load),
            prefill_seconds=sum(prefills) / len(prefills) if prefills else None,
            decode_steps=sum(load.decode_steps for load in decoding) / len(decoding),
            decode_requests=sum(load.decode_requests for load in decoding),
        )

    async def abort(self, rids: Sequence[str]) -> None:
        await asyncio.gather(*(side.abort(rids) for _, side in self.sides))

    async def tokenize(self, text: str) -> list[int] | None:
        return await self._decoders[0].tokenize(text)

    async def render(self, messages: list[dict[str, Any]], tools: Sequence[Any], kwargs: dict[str, Any]) -> list[int]:
        return await self._decoders[0].render(messages, tools, kwargs)

    async def parse_calls(self, text: str, tools: Sequence[Any], parser: str) -> tuple[str, list[tuple[str, str]]]:
        return await self._decoders[0].parse_calls(text, tools, parser)
