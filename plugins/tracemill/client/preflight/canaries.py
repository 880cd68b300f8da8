"""Simple questions whose replies show that reasoning is captured, kept short where the server is slow."""

import random
import time
from collections import Counter
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracemill.client.backends.base import Ask, Piece
from tracemill.client.backends.faults import TooLong
from tracemill.client.receiver import Receiver
from tracemill.client.tasks import together
from tracemill.dataset.sessions import Status
from tracemill.model.chat import Chat
from tracemill.model.reading import Reading
from tracemill.quality.checks import explain_unsplit, find_faults
from tracemill.recipe import Recipe

Finding = tuple[Status, str]

QUESTIONS = (
    *("What is 2 + 3?", "What is the capital of France?", "What color is grass?", "How many legs has a cat?"),
    *("What is 10 - 4?", "What is the opposite of hot?", "How many days are in a week?", "What do bees make?"),
)
_MOST_TOKENS, _LEAST_TOKENS, _TIMED_TOKENS = 2048, 16, 8
_SECONDS = 30  # that one reply, by itself, may take


@dataclass(frozen=True)
class _Canary:
    text: str
    faults: list[str]  # less those that the recipe keeps
    thinks: bool  # it has begun a thought
    fatal: str | None  # a fault that one reply proves, with its fix


class Canaries:
    def __init__(self, receiver: Receiver, chat: Chat, recipe: Recipe, *, room: int | None, seeded: bool) -> None:
        self._receiver = receiver
        self._chat = chat
        self._spec = chat.spec
        self._validation = recipe.validation
        self._room = room or chat.spec.context
        self._seeded = seeded
        self._cap = min(recipe.sampling.max_new_tokens, _MOST_TOKENS)
        self.affordable = self._cap  # the tokens that a reply may have, at this server's pace

    async def run(self, prompts: Sequence[list[int]]) -> Finding:
        """`prompts` are the ids of QUESTIONS."""
        await self._time(prompts[0])
        hurried = self.affordable < self._cap
        results: list[_Canary] = []
        for half in (prompts[:4], prompts[4:]):
            results += await together(map(self._canary, half))
            if fatal := next((result for result in results if result.fatal), None):
                return "failed", f"one reply is {fatal.text[:300]!r}, so {fatal.fatal}"
            if sound := sum(not result.faults for result in results):
                found = f"{sound} of {len(results)} simple prompts got a whole reply, and all counts agree"
                if hurried and sound < len(results):
                    found += f"; the server is slow, so replies were cut at {self.affordable} tokens"
                return "passed", found
            begun = [self._begins_well(result) for result in results]
            if hurried and any(begun):
                return "passed", (
                    f"{sum(begun)} of {len(results)} replies begin as they should; the server is slow, so they were "
                    f"cut at {self.affordable} tokens"
                )
        return self._verdict(results)

    async def ask(self, ids: list[int], tokens: int, **changes: Any) -> Piece:
        spec = self._spec

        def send() -> Awaitable[Piece]:
            most = max(1, min(tokens, self._room - len(ids) - 1)) if self._room else tokens
            sampling = {**spec.sampling, "max_new_tokens": most, "stop_token_ids": spec.stop_ids}
            if self._seeded:
                sampling["sampling_seed"] = random.getrandbits(31)
            return self._receiver.whole(Ask(ids, sampling | changes, "preflight", spec.vocab_size))

        try:
            return await send()
        except TooLong as refusal:
            self._room = refusal.context
            return await send()

    async def _canary(self, ids: list[int]) -> _Canary:
        chat, reply = self._chat, await self.ask(ids, self.affordable)
        stopped = reply.finish_reason == "stop"
        parts = chat.split(np.array(ids, np.int32), reply.output_ids, stopped)
        reading = Reading(chat, reply.output_ids, stopped, parts)
        faults = [
            name for name in find_faults(reading) if name == "truncated" or self._validation.policy(name) != "keep"
        ]
        fatal = explain_unsplit(reading) if "reasoning_unsplit" in faults else None
        return _Canary(chat.decode(reply.output_ids), faults, thinks=parts.opened, fatal=fatal)

    async def _time(self, ids: list[int]) -> None:
        await self.ask(ids, 1)  # puts the system prompt into the cache
        began = time.monotonic()
        tokens = len((await self.ask(ids, _TIMED_TOKENS)).output_ids)
        self.affordable = min(self._cap, max(_LEAST_TOKENS, int(_SECONDS * tokens / (time.monotonic() - began))))

    def _begins_well(self, result: _Canary) -> bool:
        expected = self._spec.markers is not None and self._spec.must_think
        return result.faults == ["truncated"] and (result.thinks or not expected)

    def _verdict(self, results: list[_Canary]) -> Finding:
        """None was whole. A cut reply counts against the model only if it had room to begin a thought, and didn't."""

        def fault(result: _Canary) -> str:
            thoughtless = result.faults == ["truncated"] and not self._begins_well(result)
            return "reasoning_empty" if thoughtless and self._cap >= _LEAST_TOKENS else result.faults[0]

        summary = ", ".join(f"{count} {name}" for name, count in Counter(map(fault, results)).most_common())
        if len(wrong := [result for result in results if fault(result) != "truncated"]) < 4:
            return "warning", f"no reply was whole ({summary}); sampling.max_new_tokens may be too low"
        return "failed", (
            f"none of {len(results)} simple prompts got a whole reply ({summary}). One was {wrong[-1].text[:300]!r}. "
            "Check model.reasoning, model.family and the thinking switch; for a model that does not reason, "
            "set model.reasoning: false"
        )
