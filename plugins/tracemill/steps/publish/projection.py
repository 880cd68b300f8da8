"""What a trial says about the full run."""

import math
from collections.abc import Iterable

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.progress import ChunkProgress, all_progress, usage_of
from tracemill.dataset.runs.results import Projection, SourceProjection, Validation
from tracemill.dataset.runs.usage import Limit, Usage
from tracemill.dataset.versions.manifest import Manifest
from tracemill.storage.tables import read_table

_DEVIATIONS = 2.2
_ASSUMED_ROWS = 4  # a few rows seldom show the long tail, so as many again are taken to vary by their whole mean
_PACE_MARGIN = 1.2
_CONTEXT_COST = 0.5  # the power of the context by which a full server is taken to slow down, at most


def likely_range(total: int, sources: Iterable[tuple[NDArray[np.float64], int]]) -> tuple[int, int]:
    """The range of the full run's tokens, around their estimated `total`.

    `sources`: for each, the tokens of each sampled prompt, and how many prompts there are in all.
    """
    variance = 0.0
    for tokens, prompts in sources:
        if count := len(tokens):
            spread = (count * tokens.var() + _ASSUMED_ROWS * tokens.mean() ** 2) / (count - 1 + _ASSUMED_ROWS)
            variance += prompts * max(0, prompts - count) * spread / count
    # As a factor, since lengths are skewed: a sample falls far short more often than it goes far over.
    factor = math.exp(_DEVIATIONS * math.sqrt(variance) / max(1, total))
    return round(total / factor), round(total * factor)


def project(run: RunFolder, validation: Validation, manifest: Manifest) -> Projection:
    rows = read_table(
        run.storage, validation.verdicts, ["source", "conversation_id", "output_tokens", "imported_tokens"]
    )
    by_prompt = rows.group_by(["source", "conversation_id"]).aggregate([("output_tokens", "sum")])
    sources = {}
    sampled = []
    imported = 0.0
    for name, counts in run.plan().sources.items():
        seen = validation.sources[name]
        prompts = counts.selected + counts.filtered_by.get("trial", 0)
        target = run.plan().targets.get(name)
        if target and target.open:
            prompts = target.prompts_at(seen.output_tokens, counts.selected - seen.pending)
        scale = prompts / max(1, counts.selected - seen.pending)
        truncated = seen.truncated / max(1, seen.rows)
        own = by_prompt.filter(pc.equal(by_prompt["source"], name))
        is_fixed = target and seen.output_tokens * scale >= target.tokens  # then only its prompts are in doubt
        sampled.append((own["output_tokens_sum"].to_numpy().astype(np.float64), len(own) if is_fixed else prompts))
        tokens = round(seen.generated_tokens * scale)
        if target:  # whose trial passes over the imported replies
            imported += min(tokens, target.imported)
        else:
            imported += scale * rows.filter(pc.equal(rows["source"], name))["imported_tokens"].to_numpy().sum()
        sources[name] = SourceProjection(prompts, tokens, truncated, likely_range(tokens, sampled[-1:]))
    tokens = sum(source.tokens for source in sources.values())
    least, most = likely_range(tokens, sampled)
    prompts = sum(source.prompts for source in sources.values())
    truncated = sum(source.truncated * source.prompts for source in sources.values()) / prompts

    # A journal file may hold other runs' records too, so the trial's own shards stand in for its size.
    shards = sum(file.bytes for file in manifest.files if file.rows and not file.path.startswith("rejected/"))
    exports = sum(file.bytes for file in manifest.files if file.path.endswith(".jsonl"))
    size = round((2 * shards + exports) * tokens / max(1, validation.total.generated_tokens))

    chunks = all_progress(run)
    to_generate = 1 - imported / max(1, tokens)
    hours = likely_hours(chunks, max(1, round(least * to_generate)), max(1, round(most * to_generate)))
    usage = usage_of(chunks)
    gpus = sum({span.server: span.gpus or 1 for span in usage.spans}.values())
    return Projection(
        prompts=prompts,
        tokens=tokens,
        truncated=truncated,
        bytes=size,
        hours=hours,
        likeliest_hours=math.sqrt(hours[0] * hours[1]) if hours and usage.was_busy else None,
        sources=sources,
        likely_tokens=(least, most),
        gpu_hours=(hours[0] * gpus, hours[1] * gpus) if hours and gpus else None,
        unit=usage.unit,
    )


def likely_hours(chunks: Iterable[ChunkProgress], least_tokens: int, most_tokens: int) -> tuple[float, float] | None:
    """The least and the most time that the full run takes. None if the trial has timed no whole reply."""
    progress = [chunk for chunk in chunks if chunk.tokens]
    request_seconds = sum(chunk.request_seconds for chunk in progress)
    if not request_seconds:
        return None
    made = sum(chunk.tokens for chunk in progress)
    usage = usage_of(progress)
    if usage.was_busy:
        slow, fast = _steady_rates(usage)
        drain = usage.seconds.get(Limit.PROMPTS, 0)  # the full run ends with one too
        likeliest = math.sqrt(least_tokens * most_tokens / (slow * fast)) + drain
        # The tokens and the rate are seldom both at their worst.
        factor = math.exp(math.hypot(math.log(most_tokens / max(1, least_tokens)), math.log(fast / slow)) / 2)
        return likeliest / factor / 3600, likeliest * factor / 3600
    # The trial was all ramp-up and tail, so its own pace is the slow end. The fast end has every slot
    # busy at the speed of one of its requests.
    slow = made / (max(chunk.updated for chunk in progress) - min(chunk.began for chunk in progress))
    fast = max(chunk.slots for chunk in progress) * made / request_seconds
    return least_tokens / max(fast, slow) / 3600, most_tokens / slow / 3600


def _steady_rates(usage: Usage) -> tuple[float, float]:
    """The least and the most tokens a second that the full run makes.

    A trial fills the servers only at its start, with young replies. In the full run, the replies in flight have the
    contexts of all the trial's tokens. Those cost more attention, and fewer of them fit the KV pool.
    """
    rate = usage.busy_tokens / usage.busy_seconds
    growth = max(1, (usage.contexts / usage.tokens) / (usage.busy_contexts / usage.busy_tokens))
    crowding = max(1, growth * usage.busy_pool_seconds / usage.busy_seconds)
    slowing = max(crowding, growth**_CONTEXT_COST)
    return rate / slowing / _PACE_MARGIN, rate / math.sqrt(crowding) * _PACE_MARGIN
