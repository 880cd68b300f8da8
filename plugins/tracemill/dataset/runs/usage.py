"""What a run's servers have cost, what they gave for it, and what held them back."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import msgspec

from tracemill.dataset.runs.figures import roughly
from tracemill.recipe import Recipe
from tracemill.wording import counted

_LEAST_BUSY_SHARE = 0.1  # of the tokens. With fewer, the servers were full for too short a time to tell a rate.


class Limit(StrEnum):
    """What keeps a server from making more tokens."""

    POOL = "pool"
    SLOTS = "slots"
    CONCURRENCY = "concurrency"
    PREFILL = "prefill"
    CLIENT = "client"
    PROMPTS = "prompts"  # too few are left to fill it
    UNTOLD = "untold"

    @property
    def in_words(self) -> str:
        return _IN_WORDS[self]


_IN_WORDS = {
    Limit.POOL: "the KV pool",
    Limit.SLOTS: "the server's cap on requests",
    Limit.CONCURRENCY: "the recipe's concurrency",
    Limit.PREFILL: "prefill",
    Limit.CLIENT: "the client",
    Limit.PROMPTS: "too few prompts",
    Limit.UNTOLD: "not known",
}


class Span(msgspec.Struct):
    """A stretch of time for which a server was the run's."""

    server: str
    gpus: int  # 0 if it has none, or doesn't tell
    since: float
    until: float


class Usage(msgspec.Struct):
    """One chunk's. Chunks share a server's time by their requests there, so their figures add up.

    Time is *busy* while there are prompts enough to fill the servers.
    """

    spans: list[Span] = []
    seconds: dict[Limit, float] = {}
    retractions: int = 0
    tokens: int = 0
    contexts: float = 0  # the sum, over the tokens, of the context that each was made in
    busy_tokens: float = 0
    busy_contexts: float = 0
    busy_gpu_seconds: float = 0
    busy_pool_seconds: float = 0  # each second counts by the share of the KV pool in use

    def __add__(self, other: "Usage") -> "Usage":
        sums = {name: getattr(self, name) + getattr(other, name) for name in self.__struct_fields__[2:]}
        seconds = {limit: self.seconds.get(limit, 0) + other.seconds.get(limit, 0) for limit in Limit}
        return Usage([*self.spans, *other.spans], seconds, **sums)

    @property
    def busy_seconds(self) -> float:
        return sum(seconds for limit, seconds in self.seconds.items() if limit is not Limit.PROMPTS)

    @property
    def was_busy(self) -> bool:
        return self.busy_seconds > 0 and self.busy_tokens > _LEAST_BUSY_SHARE * self.tokens

    @property
    def limit(self) -> Limit:
        return main_limit(self.seconds) if self.was_busy else Limit.PROMPTS

    @property
    def unit(self) -> str:
        return unit_of(span.gpus for span in self.spans)

    @property
    def gpu_hours(self) -> float:
        """Spans of one server count once where they overlap."""
        seconds = 0.0
        counted_until: dict[str, float] = defaultdict(float)
        for span in sorted(self.spans, key=lambda span: span.since):
            since = max(span.since, counted_until[span.server])
            seconds += max(0, span.until - since) * (span.gpus or 1)
            counted_until[span.server] = max(since, span.until)
        return seconds / 3600


def main_limit(seconds: dict[Limit, float]) -> Limit:
    """The one that has held for longest, of those that a server has told."""
    told = Counter({limit: seconds.get(limit, 0) for limit in Limit if limit not in (Limit.PROMPTS, Limit.UNTOLD)})
    limit, longest = told.most_common(1)[0]
    return limit if longest and longest >= seconds.get(Limit.UNTOLD, 0) / 2 else Limit.UNTOLD


def unit_of(gpus: Iterable[int]) -> str:
    """`gpus` has each server's number. A server that tells of none counts as one."""
    tell = {count > 0 for count in gpus}
    if len(tell) > 1:
        return "GPU- or server-hour"
    return "GPU-hour" if True in tell else "server-hour"


@dataclass(frozen=True)
class Cost:
    """A run's usage, in the figures and words that people are shown."""

    unit: str
    tokens_per_hour: float
    hours_spent: float
    hours_left: float | None
    limit: str  # whole sentences

    def __str__(self) -> str:
        left = f", about {roughly(self.hours_left)} left" if self.hours_left and self.hours_left >= 0.01 else ""
        rate = f"{roughly(self.tokens_per_hour)} tokens per {self.unit}"
        return f"{rate}; {roughly(self.hours_spent)} {self.unit}s spent{left}."


def cost_of(
    whole: Usage, recent: Usage, recipe: Recipe, *, flags: dict[str, Any], tokens_left: float | None, idle_hours: float
) -> Cost | None:
    """The rate and the limit are those of `recent`, since both change as contexts grow. None before any token.

    `flags` are the latest server's, and `idle_hours` those of servers that no chunk has used.
    """
    if not (whole.tokens and whole.gpu_hours):
        return None
    if not recent.was_busy:
        recent = whole
    rate = 3600 * recent.busy_tokens / recent.busy_gpu_seconds if recent.was_busy else whole.tokens / whole.gpu_hours
    return Cost(
        unit=whole.unit,
        tokens_per_hour=rate,
        hours_spent=whole.gpu_hours + idle_hours,
        hours_left=tokens_left / rate if tokens_left else None,
        limit=_limit_in_words(recent, recipe, flags),
    )


def mamba_flag(flags: dict[str, Any]) -> str | None:
    """The flag that sizes a server's Mamba cache, if it has one. SGLang runs no more requests than that cache holds."""
    if flags.get("max_mamba_cache_size"):
        return "max_mamba_cache_size"
    return "mamba_full_memory_ratio" if "mamba_full_memory_ratio" in flags else None


def _limit_in_words(usage: Usage, recipe: Recipe, flags: dict[str, Any]) -> str:
    limit = usage.limit
    if limit is Limit.PROMPTS:
        return "There were too few prompts to fill the servers, so a larger run gets more from each hour."
    if limit is Limit.UNTOLD:
        return "The server's figures don't tell what limits it."
    sentence = f"The limit is {limit.in_words}, {usage.seconds[limit] / usage.busy_seconds:.0%} of the time"
    if limit is Limit.POOL:
        sentence += f", with {counted(usage.retractions, 'retraction')}"
    return f"{sentence}. {_remedy(limit, recipe, flags, has_gpus=any(span.gpus for span in usage.spans))}"


def _remedy(limit: Limit, recipe: Recipe, flags: dict[str, Any], *, has_gpus: bool) -> str:
    launch = recipe.server.launch
    if limit is Limit.CONCURRENCY:
        return "Raise generate.concurrency, or take it out."
    if limit is Limit.CLIENT:
        return "Raise generate.parallel_chunks or generate.chunk_size, or give the worker more processor time."
    if limit is Limit.SLOTS and (mamba := mamba_flag(flags)):
        flag = f"{mamba} and max_running_requests" if flags.get("max_running_requests") else mamba
    elif limit is Limit.SLOTS:
        flag = "max_running_requests"
    elif limit is Limit.PREFILL:
        flag = "chunked_prefill_size"
    elif has_gpus and not (launch and launch.args.get("max_total_tokens")):
        flag = "mem_fraction_static or tp_size"
    else:
        flag = "max_total_tokens"
    return f"Raise {flag} in server.launch.args." if launch else f"Restart the server with a higher {flag}."
