"""What a run says of its cost, and of what holds it back."""

import asyncio
import json
import re
from unittest.mock import AsyncMock, Mock

import pytest

from tests.support.pages import printed, text_in
from tests.support.project import ROOT, cli, questions
from tracemill.client.backends.disaggregated import Disaggregated
from tracemill.client.pool.limits import LimitWatch, Reading
from tracemill.client.reply.growing import Arrival
from tracemill.dataset.runs.progress import ChunkProgress, all_progress, usage_of
from tracemill.dataset.runs.usage import Limit, Span, Usage
from tracemill.launch.agent.health import Load, sglang_load
from tracemill.steps.generate import generate
from tracemill.steps.generate.meter import Meter
from tracemill.steps.run import current_run
from tracemill.web.run_page import render_report
from tracemill.web.run_status import read_run_status


def cost_after_a_run(project):
    project.run()
    run = current_run(project.storage, None)
    return read_run_status(run.folder, run.settings).cost


@pytest.mark.parametrize(
    ("batching", "recipe", "said"),
    [
        ({"slots": 4, "step": 0.002}, {}, "cap on requests.*Restart the server with a higher max_running_requests"),
        (
            {"pool": 2000, "step": 0.001},
            {},
            r"the KV pool, \d+% of the time, with [1-9]\d* retraction.*max_total_tokens",
        ),
        ({"pool": 2000, "step": 0.001, "gpus": 2}, {}, "the KV pool.*mem_fraction_static or tp_size"),
        ({"slots": 4, "step": 0.0002, "per_prefilled_token": 0.02}, {}, "is prefill.*chunked_prefill_size"),
        ({"step": 0.002}, {"generate": {"concurrency": 4}}, "recipe's concurrency.*Raise generate.concurrency"),
        ({"step": 0.001}, {"generate": {"chunk_size": 4, "parallel_chunks": 1}}, "the client.*parallel_chunks"),
        ({"step": 0.001}, {}, "too few prompts"),
    ],
    ids=["slots", "pool", "pool on GPUs", "prefill", "concurrency", "client", "prompts"],
)
def test_a_run_names_its_limit_and_the_setting_that_lifts_it(project_for, batching, recipe, said):
    project, _ = project_for("qwen3", batching=batching)
    project.prompts(questions(16, "[long]")).set(sampling={"max_new_tokens": 1000}, **recipe)
    assert re.search(said, cost_after_a_run(project).limit)


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ({}, "higher mamba_full_memory_ratio."),
        ({"max_mamba_cache_size": 20, "max_running_requests": 4}, "max_mamba_cache_size and max_running_requests."),
    ],
)
def test_a_mamba_cache_is_named_where_it_caps_the_requests(project_for, flags, remedy):
    told = {"mamba_full_memory_ratio": 0.9, "internal_states": [{"max_mamba_cache_size": 20}], **flags}
    project, _ = project_for("qwen3", batching={"slots": 4, "step": 0.002}, flags=told)
    project.prompts(questions(16, "[long]")).set(sampling={"max_new_tokens": 1000})
    assert cost_after_a_run(project).limit.endswith(remedy)


def test_a_server_with_room_for_all_the_prompts_is_not_held_back_by_the_client(project_for, monkeypatch):
    monkeypatch.setattr("tracemill.client.pool.window._MOST_SLOTS_AT_FIRST", 16)
    project, _ = project_for("qwen3", batching={"slots": 4096, "step": 0.003})
    project.prompts(questions(20, "[long]")).set(sampling={"max_new_tokens": 1000})
    assert "too few prompts" in cost_after_a_run(project).limit


def test_behind_a_router_no_limit_is_made_up(project_for):
    project, _ = project_for("qwen3", flavor="router", delay=0.1)
    cost = cost_after_a_run(project.prompts(questions(40)).set(generate={"concurrency": 4}))
    assert cost.limit == "The server's figures don't tell what limits it." and cost.unit == "server-hour"


def test_the_summary_status_and_the_page_give_the_cost_in_gpu_hours(project_for):
    project, _ = project_for("qwen3", batching={"slots": 2, "step": 0.005, "gpus": 8})
    summary = cli("run", project.prompts(questions(30)).path)
    run = current_run(project.storage, None)
    for said in (summary, printed("status", project.path), text_in(render_report(run.folder, run.settings))):
        assert "okens per GPU-hour" in said and "GPU-hours spent" in said and "The limit is the server's cap" in said
    usage = usage_of(all_progress(run.folder))
    assert usage.busy_gpu_seconds == pytest.approx(8 * usage.busy_seconds)
    assert usage.tokens == project.manifest.statistics.output_tokens


def test_the_hours_left_are_those_of_the_prompts_left(project_for):
    project, _ = project_for("qwen3", batching={"slots": 2, "step": 0.002, "gpus": 2})
    run = project.prompts(questions(40)).set(generate={"chunk_size": 10}).planned()
    generate(run, 0)
    status = read_run_status(run.folder, run.settings)
    assert status.cost.hours_left * status.cost.tokens_per_hour == pytest.approx(3 * status.tokens)


@pytest.mark.parametrize(("done", "in_flight", "tokens_left"), [(1, 19_000, None), (20, 2000, 20_000), (20, 0, 20_000)])
def test_replies_in_flight_do_not_swell_the_hours_left(project, done, in_flight, tokens_left):
    run = project.prompts(questions(40)).planned()
    tokens = 1000 * done + in_flight
    usage = Usage([Span("gpu1", 1, 0, 3600)], tokens=tokens)
    progress = ChunkProgress(0, left={"set": 40 - done}, tokens=tokens, finished_tokens=1000 * done, usage=usage)
    run.folder.write("progress/00000.json", progress)
    cost = read_run_status(run.folder, run.settings).cost
    assert cost.hours_left == (tokens_left and pytest.approx(tokens_left / cost.tokens_per_hour))


def test_a_trial_gives_gpu_hours_and_each_sources_tokens_as_a_range(project_for):
    project, _ = project_for("qwen3", batching={"slots": 2, "step": 0.005, "gpus": 4})
    said = cli("run", project.prompts(questions(2000)).path, "--trial", 20)
    assert "GPU-hours)" in said and "The limit is the server's cap" in said
    assert " to " in next(line for line in said.splitlines() if line.startswith("set ") and "100.0%" in line)


def test_overlapping_chunks_count_a_servers_time_once():
    chunks = [Usage(), Usage()]
    for usage, share in zip(chunks, (0.75, 0.25), strict=True):
        meter = Meter(usage, launched_since=None)
        for now in (1000, 2800):
            meter.note([Reading("gpu1", Limit.SLOTS, share, gpus=8)], [], now)
    both = chunks[0] + chunks[1]
    assert (both.gpu_hours, both.busy_seconds, both.busy_gpu_seconds) == (4, 1800, 4 * 3600)
    assert (both + Usage([Span("gpu1", 8, 9000, 9450), Span("gpu2", 2, 1000, 2800)])).gpu_hours == 6


@pytest.mark.parametrize(("launched_since", "hours"), [(None, 0), (100, 2), (3700, 1)])
def test_a_launched_server_costs_from_its_start_but_not_from_before_the_run(launched_since, hours):
    usage = Usage()
    Meter(usage, launched_since).note([Reading("gpu1", Limit.SLOTS, 1, gpus=1, started=100)], [], now=7300)
    assert usage.gpu_hours == hours


def test_prefill_and_decode_servers_cost_from_the_earliest_start():
    starts = {"prefill": 100, "decode": 130}
    sides = [(role, Mock(load=AsyncMock(return_value=Load(0, started=at)))) for role, at in starts.items()]
    assert asyncio.run(Disaggregated(Mock(), sides).load()).started == 100


def test_tokens_count_for_the_time_in_which_they_were_made():
    usage = Usage()
    meter = Meter(usage, launched_since=None)
    meter.note([Reading("gpu1", Limit.SLOTS, 1)], [], now=10)
    meter.note([Reading("gpu1", Limit.SLOTS, 1)], [], now=11)
    meter.note([Reading("gpu1", Limit.PROMPTS, 1)], [Arrival(10, 14, tokens=400, context=200)], now=14)
    assert (usage.tokens, usage.busy_tokens, usage.busy_contexts) == (400, 100, 100 * 50)


def test_a_load_that_lacks_the_requests_just_prefilled_is_not_taken_for_a_full_pool():
    watch = LimitWatch()
    for now in range(3):
        load = Load(5, waiting=3, slots=4, prefill_seconds=0, decode_steps=10 * now, decode_requests=40 * now)
        watch.note_load(load, now)
    assert watch.limit() is Limit.SLOTS


def test_sglangs_own_load_tells_its_prefill_its_batches_and_its_gpus():
    answer = json.loads((ROOT / "tests/data/captures/1.0.1/v1_loads_busy.json").read_text())["response"]
    load = sglang_load(answer)
    assert (load.gpus, load.prefill_seconds, load.decode_steps, load.decode_requests) == (0, 2.558091, 190, 205)
    four_ranks = answer | {"accelerator": "NVIDIA H200", "num_accelerators": 2, "loads": answer["loads"] * 4}
    load = sglang_load(four_ranks)
    assert (load.gpus, load.prefill_seconds, load.decode_steps, load.decode_requests) == (8, 2.558091, 190, 820)
