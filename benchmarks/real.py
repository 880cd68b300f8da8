"""`tracemill run` on real SGLang on the CPU: beside a bare client that keeps it saturated, and against its trials."""

import asyncio
import json
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from statistics import mean, median
from typing import Any

import aiohttp
import pyarrow.parquet as pq

from benchmarks.harness import TRACEMILL, Command, Figure, free_port, new_folder, scaled, tracemill_run
from benchmarks.load import SMOL, write_recipe

_TOKENS = 32
_ROUNDS = 2
_SAMPLING = {"temperature": 0, "max_new_tokens": _TOKENS}  # greedy, so that both clients ask for the same work
_TRIALS = 10
_OPENINGS = ("", "Hello! ", "I have a question. ", "This is for school. ")
_TASKS = (
    "Explain ",
    "Write a story about ",
    "Give one fact about ",
    "Define ",
    "Write a poem about ",
    "Name a use of ",
)
_TOPICS = (
    *("tides", "bread", "chess", "volcanoes", "inflation", "sorting", "bees", "Rome", "sleep", "prime numbers"),
    *("glass", "rivers", "jazz", "vaccines", "maps", "salt", "clocks", "deserts", "bridges", "tea"),
)
_ENDINGS = (".", ", in one sentence.", ", briefly.", ", for a child.", ", in detail.")


def real_sglang(model: Path) -> Iterator[Figure]:
    count = scaled(96)
    prompts = new_folder() / "prompts.jsonl"
    with prompts.open("w") as file:
        for sailors in range(2, count + 2):
            file.write(json.dumps({"prompt": f"Tell a long story about {sailors} sailors."}) + "\n")
    sections = {
        "sampling": _SAMPLING,
        "validate": {"max_truncated": 1, "checks": {"truncated": "keep"}},
        "generate": {"chunk_size": count // 2},
    }
    our_rates = []
    bare_rates = []
    # Without the prefix cache, or the second client would find its prompts computed already.
    with _served(prompts, disable_radix_cache=True) as url:
        key = subprocess.check_output([TRACEMILL, "server", "key"], text=True).strip()
        for number in range(_ROUNDS):
            name = f"round{number}"
            tracemill_run(write_recipe(prompts, SMOL, [url], name, **sections)).run()
            dataset = prompts.parent / "out" / name
            records, seconds = _generated(dataset)
            our_rates.append(sum(record["output_tokens"] for record in records) / seconds)
            bare_rates.append(asyncio.run(_bare_client(url, key, [record["prompt_ids"] for record in records])))
    share = mean(our_rates) / mean(bare_rates)
    yield Figure(
        measure="Real SGLang on the CPU, against a bare client",
        result=f"{share:.1%} ({mean(our_rates):.1f} and {mean(bare_rates):.1f} tokens a second)",
        target="97%",
        met=share >= 0.97,
    )


def trials(model: Path) -> Iterator[Figure]:
    """Each run has prompts of its own, drawn alike, since a trial always takes the same ones of a source."""
    prompts = new_folder() / "prompts.jsonl"
    every = ["".join(parts) for parts in product(_OPENINGS, _TASKS, _TOPICS, _ENDINGS)]
    sections = {
        "sampling": {"temperature": 0.8, "max_new_tokens": 256},
        "validate": {"max_truncated": 1, "max_quarantined": 1, "checks": {"truncated": "keep"}},
    }

    def run(name: str, *options: str) -> Path:
        drawn = random.Random(name).sample(every, scaled(400))
        prompts.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in drawn))
        Command(
            [TRACEMILL, "run", write_recipe(prompts, SMOL, [url], name, **sections), *options], prompts.parent
        ).run()
        return prompts.parent / "out" / name

    prompts.write_text(json.dumps({"prompt": every[0]}))
    with _served(prompts, max_running_requests=16) as url:
        _, truth = _generated(run("full"))
        datasets = [run(f"trial{number}", "--trial", "50") for number in range(_TRIALS)]
    projections = [json.loads(next(each.glob("work/runs/*/projection.json")).read_text()) for each in datasets]
    ratios = [3600 * (each["likeliest_hours"] or 0) / truth for each in projections]
    close = sum(1 / 2 <= ratio <= 2 for ratio in ratios)
    yield Figure(
        measure="Trials of 50 prompts whose time is within a factor of 2 of the full run's",
        result=f"{close} of {_TRIALS} ({min(ratios):.2f} to {max(ratios):.2f} times its {truth:.0f} s)",
        target="9 in 10",
        met=close >= 0.9 * _TRIALS,
    )
    ranges = [[3600 * hours / truth for hours in each["hours"]] for each in projections]
    held = sum(least <= 1 <= most for least, most in ranges)
    narrow = sum(least >= 1 / 2 and most <= 2 for least, most in ranges)
    span = median(most / least for least, most in ranges)
    yield Figure(
        measure="Their ranges that hold that time",
        result=f"{held} of {_TRIALS}; the median spans a factor of {span:.1f}, and {narrow} lie wholly within 2 of it",
        target="9 in 10",
        met=held >= 0.9 * _TRIALS,
    )


@contextmanager
def _served(prompts: Path, **args: object) -> Iterator[str]:
    port = free_port()
    launch = {"device": "cpu", "port": port, "args": args}
    recipe = write_recipe(prompts, SMOL, [], name="own", server={"launch": launch})
    subprocess.run([TRACEMILL, "server", "start", recipe], check=True, stdout=sys.stderr)  # stdout is the table
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        subprocess.run([TRACEMILL, "server", "stop", "--force"], check=True, stdout=sys.stderr)


def _generated(dataset: Path) -> tuple[list[dict[str, Any]], float]:
    """The records of a data set's only run, and the seconds from its first request to the last of them."""
    records = pq.read_table(list(dataset.glob("work/journal/*/*/*.parquet"))).to_pylist()
    began = min(json.loads(file.read_text())["began"] for file in dataset.glob("work/runs/*/progress/*.json"))
    return records, max(record["created"] for record in records) / 1e6 - began


async def _bare_client(url: str, key: str, prompts: list[list[int]]) -> float:
    """Send all prompts at once, and return the tokens a second."""

    async def ask(ids: list[int]) -> int:
        body = {"input_ids": ids, "sampling_params": _SAMPLING}
        async with http.post(f"{url}/generate", json=body, headers={"Authorization": f"Bearer {key}"}) as response:
            answer = await response.json()
        return int(answer["meta_info"]["completion_tokens"])

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()) as http:
        began = time.monotonic()
        tokens = sum(await asyncio.gather(*map(ask, prompts)))
        return tokens / (time.monotonic() - began)
