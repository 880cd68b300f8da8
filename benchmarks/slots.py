"""How busy `tracemill run` keeps the slots, and what it costs the client."""

import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import mean

from benchmarks.clients import CLIENTS, peer_environment
from benchmarks.harness import SPEED, TRACEMILL, Command, Figure, Usage, run_client, simulated
from benchmarks.load import Lengths, correlated, long_tailed, write_prompts, write_recipe

PROMPTS, REPEATS = 4000, range(5)


def one_run(
    model: Path,
    name: str,
    slots: int,
    lengths: Lengths,
    order: int,
    answers: Lengths | None = None,
    lacks: Sequence[str] = (),
) -> tuple[float, Usage]:
    folder = Path(tempfile.mkdtemp(dir=model.parent))
    prompts = write_prompts(folder / "prompts.jsonl", lengths, order, answers)
    with simulated(model, slots, lacks=lacks) as server:
        command = CLIENTS[name](prompts, model, server, False)
        usage = run_client(command.words, folder, command.env, int(name == "speculators"))
        timeline = server.timeline()
    if len(timeline.starts) != len(lengths):
        raise RuntimeError(f"{name} sent {len(timeline.starts)} requests for {len(lengths)} prompts.")
    shutil.rmtree(folder)
    return timeline.busy(), usage


def beside_peers(slots: int, model: Path) -> Iterator[Figure]:
    peer_environment()
    run = partial(one_run, model, slots=slots, lengths=long_tailed(PROMPTS))
    # With few slots the clients mostly wait, so they share the time, each with a server of its own.
    with ThreadPoolExecutor(len(CLIENTS) if slots <= 32 else 1) as pool:
        rounds = [dict(zip(CLIENTS, pool.map(partial(run, order=n), CLIENTS), strict=True)) for n in REPEATS]
    busy = {name: mean(runs[name][0] for runs in rounds) for name in CLIENTS}
    yield Figure(
        f"Slots busy, {slots} slots",
        ", ".join(f"{name} {share:.1%}" for name, share in busy.items()),
        "within 2 points of the best peer",
        busy["tracemill"] >= max(busy.values()) - 0.02,
    )
    if slots == 128:
        cpu = {name: mean(runs[name][1].cpu_seconds for runs in rounds) for name in CLIENTS}
        result = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in cpu.items())
        yield Figure("Client CPU", result, "below speculators'", cpu["tracemill"] < cpu["speculators"])


def long_first_on_half_a_core(model: Path) -> Iterator[Figure]:
    """Stands in for a processor of half the speed: a busy loop shares the client's core."""
    spinner = Command([sys.executable, "-c", "while True: pass"], model.parent).start(core=0)
    try:
        yield from long_first(model, ", on half a core")
    finally:
        spinner.kill()
        spinner.wait()


def long_first(model: Path, remark: str = "") -> Iterator[Figure]:
    shares = []
    for seed in REPEATS:
        lengths = long_tailed(PROMPTS, seed)
        shares.append(one_run(model, "tracemill", 128, lengths, seed, correlated(lengths, 0.7, seed))[0])
    result = f"{mean(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})"
    yield Figure(f"Slots busy, 128 slots, with source answers{remark}", result, "94%", mean(shares) >= 0.94)


def no_load_endpoint(model: Path) -> Iterator[Figure]:
    for slots in (128, 512):
        busy, _ = one_run(model, "tracemill", slots, long_tailed(PROMPTS), 0, lacks=["/v1/loads"])
        yield Figure(f"Slots busy, {slots} slots that the server doesn't report", f"{busy:.1%}")


def unequal_servers(model: Path) -> Iterator[Figure]:
    folder, lengths = Path(tempfile.mkdtemp(dir=model.parent)), long_tailed(5 * PROMPTS)
    with ExitStack() as stack:
        servers = [stack.enter_context(simulated(model, 128, SPEED / slower)) for slower in (1, 2, 4)]
        recipe = write_recipe(write_prompts(folder / "prompts.jsonl", lengths), model, [s.url for s in servers])
        run_client([TRACEMILL, "run", recipe], folder)
        timelines = [server.timeline() for server in servers]
    first, last_start = min(t.starts.min() for t in timelines), max(t.starts.max() for t in timelines)

    def share(until: float) -> float:
        made = sum(t.busy(first, until) * server.speed for t, server in zip(timelines, servers, strict=True))
        return made / sum(server.speed for server in servers)

    whole = share(max(t.ends.max() for t in timelines))
    result = f"{share(last_start):.1%} until the last request begins, {whole:.1%} with the final drain"
    yield Figure(
        "Three unequal servers, share of their summed rate",
        result,
        "95% and 93%",
        share(last_start) >= 0.95 and whole >= 0.93,
    )


def many_slots(model: Path) -> Iterator[Figure]:
    """Eight replicas behind one address, at a real pace. A budget ends the run, whose drain would take minutes."""
    folder, slots, seconds = Path(tempfile.mkdtemp(dir=model.parent)), 4096, 240
    prompts = write_prompts(folder / "prompts.jsonl", long_tailed(8 * slots))
    with simulated(model, slots, speed=40) as server:
        usage = run_client(
            [TRACEMILL, "run", write_recipe(prompts, model, [server.url], budget={"time": seconds})], folder
        )
        timeline = server.timeline()
    since, until = timeline.ramped_up(), timeline.starts.max()
    busy = timeline.busy(since, until)
    result = f"{busy:.1%} after {since - timeline.starts.min():.0f} s of ramp-up, {usage.gigabytes:.2f} GB"
    result += f", {usage.cpu_seconds / usage.seconds:.0%} of a core"
    yield Figure(
        "Slots busy, 4,096 slots at 40 tokens a second", result, "97%, 1.5 GB", busy >= 0.97 and usage.gigabytes < 1.5
    )
