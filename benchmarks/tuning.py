"""`tracemill tune` on real SGLang on the CPU, against an exhaustive grid, and datatrove on the untuned server."""

import asyncio
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import aiohttp
from aiohttp import web
from huggingface_hub import snapshot_download

from benchmarks.clients import peer_environment
from benchmarks.harness import ROOT, TRACEMILL, Command, Figure, free_port, new_folder, tracemill_run
from benchmarks.load import SMOL, read_manifest, write_recipe
from tracemill import home
from tracemill.dataset import journal
from tracemill.dataset.journal import unfinished
from tracemill.dataset.runs.tuning import TUNING, Tuning
from tracemill.dataset.sessions import all_sessions
from tracemill.launch.agent import cpu
from tracemill.quality.judged_records import JudgedRecords
from tracemill.recipe import load_recipe
from tracemill.recipe.connections import Connections
from tracemill.steps.run import Run, current_run
from tracemill.storage import open_storage

_LAYERS = 2
_TOKENS = 64
_CONTEXT = 192
_SETTLE_SECONDS, _MEASURE_SECONDS = 2, 12
_TIME_IN_STARTS = 6  # the tuning's time


class Setting(NamedTuple):
    max_running_requests: int
    max_total_tokens: int

    def __str__(self) -> str:
        return f"{self.max_running_requests} slots and a pool of {self.max_total_tokens:,}"


_GRID = [Setting(slots, pool) for slots in (2, 8, 32) for pool in (256, 1024, 4096)]
_STARTS = {"slots": Setting(2, 4096), "pool": Setting(32, 256)}


@dataclass(frozen=True)
class _Bench:
    model: Path
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def recipe(self, prompts: Path, setting: Setting) -> Path:
        args = {"context_length": _CONTEXT, "decode_log_interval": 1, "sleep_on_idle": True, **setting._asdict()}
        return write_recipe(
            prompts,
            self.model,
            [],
            server={"launch": {"device": "cpu", "port": self.port, "args": args}},
            sampling={"temperature": 1, "max_new_tokens": _TOKENS},
            validate={"max_truncated": 1, "max_quarantined": 1, "checks": {"truncated": "keep", "repetition": "keep"}},
        )


def tuning(model: Path) -> Iterator[Figure]:
    bench = _Bench(_shallow_model(), free_port())
    peer_environment()
    rates: dict[Setting, float] = {}
    start_seconds = []
    for setting in _GRID:
        began = time.monotonic()
        with _served(bench, setting) as key:
            start_seconds.append(time.monotonic() - began)
            rates[setting] = asyncio.run(_steady_rate(bench, key, setting))
            print(f"{setting}: {rates[setting]:.0f} tokens a second", file=sys.stderr)
            if setting == _STARTS["slots"]:
                datatrove = _datatrove_rate(bench, key, round(20 * rates[setting] / _TOKENS))
    best = max(rates.values())
    grid = "; ".join(f"{slots} and {pool:,}: {rate:.0f}" for (slots, pool), rate in rates.items())
    yield Figure("Tokens a second in the grid, by slots and pool", grid)

    seconds = _TIME_IN_STARTS * median(start_seconds)
    for limit, start in _STARTS.items():
        prompts = _prompts(round(seconds * best / _TOKENS))
        tuned = _tuned(bench.recipe(prompts, start), seconds)
        chosen = start._replace(**tuned.best_args)
        if chosen not in rates:
            with _served(bench, chosen) as key:
                rates[chosen] = asyncio.run(_steady_rate(bench, key, chosen))
        yield from _verdicts(f"From a start held back by its {limit}", tuned, chosen, share=rates[chosen] / best)
        if limit == "slots":
            rest = tracemill_run(bench.recipe(prompts, chosen)).run()
            tokens = read_manifest(prompts.parent)["statistics"]["output_tokens"]
            ours = tokens / (tuned.seconds + rest.seconds)
            yield Figure(
                f"A whole job of {tokens:,} tokens, with {tuned.seconds:.0f} s of tuning, against datatrove untuned",
                f"{ours / datatrove:.2f} times ({ours:.0f} and {datatrove:.0f} tokens a second)",
                target="1.3 times",
                met=ours >= 1.3 * datatrove,
            )


class _Tuned(NamedTuple):
    best_args: dict[str, int]
    starts: int
    seconds: float
    kept_share: float


def _verdicts(title: str, tuned: _Tuned, chosen: Setting, share: float) -> Iterator[Figure]:
    most = len(_GRID) // 2
    yield Figure(
        f"{title}: the chosen setting, against the grid's best", f"{share:.0%} ({chosen})", "95%", share >= 0.95
    )
    yield Figure(f"{title}: starts", f"{tuned.starts} against {len(_GRID)}", "at most half", tuned.starts <= most)
    yield Figure(
        f"{title}: the tuning's tokens that are kept", f"{tuned.kept_share:.1%}", "95%", tuned.kept_share >= 0.95
    )


def _tuned(recipe: Path, seconds: float) -> _Tuned:
    began = time.time()
    usage = Command([TRACEMILL, "tune", recipe, f"--time={seconds:.0f}s"], recipe.parent).run()
    run = current_run(open_storage(load_recipe(recipe).uri), Connections())
    assert run
    tried = run.folder.require(TUNING, Tuning)
    print(*tried.rows, *tried.notes, sep="\n", file=sys.stderr)
    preflight = sum(session.preflight_tokens for session in all_sessions(run.storage))
    kept = _stored_tokens(run)
    args = {name: int(value) for name, value in tried.ranked[0].setting.args.items()}
    return _Tuned(args, len(tried.tries), usage.seconds, kept_share=kept / (_tokens_made(began) - preflight))


def _stored_tokens(run: Run) -> int:
    """Of the finished replies, and of those that the next run would go on with."""
    records = JudgedRecords(run.storage, journal.compact(run.storage), run.judge)
    begun = unfinished.tidy(run.storage, records.checked, retired=set())
    return int(records.index.replies["output_tokens"].to_numpy().sum()) + sum(begun.values())


def _tokens_made(since: float) -> int:
    """By the logs of the servers that have run since then. Each step gives each of its requests a token."""
    logs = [log for log in home.folder("servers").glob("*/server.log") if log.stat().st_mtime > since]
    steps = r"(?:Prefill batch.*? #new-seq|Decode batch.*? #running-req): (\d+)"
    return sum(int(count) for log in logs for count in re.findall(steps, log.read_text()))


def _shallow_model() -> Path:
    """SmolLM2's first layers, which SGLang loads and schedules as it would the whole model. They write nonsense."""
    folder = new_folder()
    for file in Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])).iterdir():
        if file.name == "config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | {"num_hidden_layers": _LAYERS}))
        elif file.is_file():
            (folder / file.name).symlink_to(file.resolve())
    return folder


def _question(number: int) -> str:
    return f"Tell a long story about {number} sailors."


def _prompts(count: int) -> Path:
    path = new_folder() / "prompts.jsonl"
    rows = ({"id": str(n), "conversations": [{"role": "user", "content": _question(n)}]} for n in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@contextmanager
def _served(bench: _Bench, setting: Setting) -> Iterator[str]:
    """Yields the server's key."""
    recipe = bench.recipe(_prompts(1), setting)
    Command([TRACEMILL, "server", "start", recipe], recipe.parent).run()
    try:
        yield subprocess.check_output([TRACEMILL, "server", "key"], text=True).strip()
    finally:
        Command([TRACEMILL, "server", "stop", "--force"], recipe.parent).run()


async def _steady_rate(bench: _Bench, key: str, setting: Setting) -> float:
    """With a bare client that keeps a queue at the server. The tokens are those of whole waves of replies."""
    ends: list[tuple[float, int]] = []

    async def keep_asking(first: int) -> None:
        for number in range(first, sys.maxsize, 1000):
            messages = [{"role": "user", "content": _question(number)}]
            body: dict[str, Any] = {"model": "", "messages": messages, "temperature": 1, "max_tokens": _TOKENS}
            async with http.post(f"{bench.url}/v1/chat/completions", json=body) as response:
                ends.append((time.monotonic(), (await response.json())["usage"]["completion_tokens"]))

    headers = {"Authorization": f"Bearer {key}"}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as http:
        asking = [asyncio.create_task(keep_asking(first)) for first in range(2 * setting.max_running_requests)]
        await asyncio.sleep(_SETTLE_SECONDS)
        wave = setting.max_running_requests
        while len(ends) < wave:
            await asyncio.sleep(0.1)
        first = len(ends) // wave * wave
        last = first + wave
        while len(ends) < last or ends[last - 1][0] - ends[first - 1][0] < _MEASURE_SECONDS:
            last += wave * (len(ends) >= last)
            await asyncio.wait(asking, timeout=0.05)
            for task in filter(asyncio.Task.done, asking):
                task.result()
        for task in asking:
            task.cancel()
        await asyncio.gather(*asking, return_exceptions=True)
    return sum(tokens for _, tokens in ends[first:last]) / (ends[last - 1][0] - ends[first - 1][0])


def _datatrove_rate(bench: _Bench, key: str, count: int) -> float:
    """Only while it generates: neither the server's start nor its own counts against it."""
    prompts = _prompts(count)
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    words = [cpu.python(), "-P", ROOT / "benchmarks/run_datatrove.py", prompts, bench.model, url, 500]
    command = Command(words, prompts.parent, peer_environment() | {"MAX_TOKENS": str(_TOKENS)})
    asyncio.run(_run_with_key(command, port, bench.url, key))
    rows = [json.loads(line) for file in prompts.parent.glob("out/*.jsonl") for line in file.read_text().splitlines()]
    tokens = sum(result["usage"]["completion_tokens"] for row in rows for result in row["metadata"]["rollout_results"])
    return float(tokens / float(re.findall(r"Generated for (\S+) s", command.output())[0]))


async def _run_with_key(command: Command, port: int, url: str, key: str) -> None:
    """datatrove sends no key to a server on its own host. So its requests to `port` go on to `url` with the key."""

    async def relay(request: web.BaseRequest) -> web.Response:
        async with http.request(request.method, url + request.path, data=await request.read()) as response:
            return web.Response(status=response.status, body=await response.read(), content_type="application/json")

    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as http:
        runner = web.ServerRunner(web.Server(relay))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        try:
            await asyncio.to_thread(command.run)
        finally:
            await runner.cleanup()
