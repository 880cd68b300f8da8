"""What it costs to fill sources' targets in tokens, with nothing known of the replies' lengths."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Figure, Timeline, scaled, simulated, tracemill_run
from benchmarks.load import long_tailed, read_manifest, write_prompts, write_recipe

_SLOTS = 128


def targets(model: Path) -> Iterator[Figure]:
    """Against the same rows by `limit`s, which only hindsight can give. One source's replies are a third as long."""
    tokens = [scaled(8_000_000), scaled(4_000_000)]
    lengths = [long_tailed(scaled(30_000), seed) // divisor + 8 for seed, divisor in enumerate((1, 3))]
    in_order = [each[np.random.default_rng(order).permutation(len(each))] for order, each in enumerate(lengths)]
    limits = [int(np.searchsorted(each.cumsum(), target)) + 1 for each, target in zip(in_order, tokens, strict=True)]

    def measure(key: str, values: list[int]) -> tuple[Any, Timeline]:
        files = [write_prompts(each, order=order) for order, each in enumerate(lengths)]
        sources = [{"path": str(files[at]), "name": f"source-{at}", key: value} for at, value in enumerate(values)]
        with simulated(model, _SLOTS) as server:
            tracemill_run(write_recipe(files[0], model, [server.url], sources=sources)).run()
            return read_manifest(files[0].parent), server.timeline()

    with ThreadPoolExecutor(2) as pool:
        (manifest, timeline), (_, by_limits) = pool.map(measure, ["tokens", "limit"], [tokens, limits])
    published = [source["output"]["output_tokens"] for source in manifest["sources"]]
    over = [made / target - 1 for made, target in zip(published, tokens, strict=True)]
    yield Figure(
        measure=f"Published tokens beyond targets of {tokens[0]:,} and {tokens[1]:,}",
        result=f"{over[0]:.2%} and {over[1]:.2%}",
        target="within 2%",
        met=all(0 <= each <= 0.02 for each in over),
    )
    unused = manifest["spending"]["unused"] / sum(published)
    yield Figure("Tokens paid for beyond those", f"{unused:.1%}", target="at most 2%", met=unused <= 0.02)
    seconds, hindsight = (each.last_end - each.first_start for each in (timeline, by_limits))
    yield Figure(
        measure=f"The time at {_SLOTS} slots, against the same rows by `limit`",
        result=f"{seconds / hindsight:.2f} times ({seconds:.0f} s and {hindsight:.0f} s)",
    )
