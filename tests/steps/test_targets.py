"""A source's `tokens`: it publishes the fewest of its first prompts that reach so many."""

import random
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest

from tests.support.forks import run_and_kill
from tests.support.project import cli, last_user_turn, not_in_ci, questions, wait_for
from tracemill.airflow import embedded
from tracemill.dataset.journal import unfinished
from tracemill.dataset.prompts import prompts_of
from tracemill.dataset.runs.closing import close_run
from tracemill.dataset.runs.progress import all_progress
from tracemill.dataset.runs.results import Projection
from tracemill.dataset.state import DatasetState
from tracemill.errors import FatalError, UsageError
from tracemill.recipe.connections import Connections
from tracemill.steps import lanes
from tracemill.steps.pipeline import conclude, run_recipe
from tracemill.steps.plan import targets
from tracemill.steps.plan.again import plan_further
from tracemill.steps.plan.estimate import estimate
from tracemill.steps.run import Run, current_run
from tracemill.steps.stage import extent, read_on, stager
from tracemill.web.run_status import read_run_status


def of_stated_length(text):
    """A reply to the last `#N#` in the prompt, with N digits of thought."""
    if not (stated := re.findall(r"#(\d+)#", text)):
        return None
    digits = "".join(random.Random(text).choices("0123456789", k=int(stated[-1])))
    return f"<think>\n{digits}" if "[unclosed]" in text else f"<think>\n{digits}\n</think>\n\n\\boxed{{{digits[0]}}}"


def long_tailed(count, seed=0, name="Case", faulty=0.0):
    chance = random.Random(seed)
    lengths = [min(900, 1 + int(chance.lognormvariate(3.5, 1.1))) for _ in range(count)]
    return [f"{name} {at} #{length}#" + " [unclosed]" * (chance.random() < faulty) for at, length in enumerate(lengths)]


@pytest.fixture
def mix(project, server):
    server.b.respond = of_stated_length
    return project.set(sampling={"max_new_tokens": 1000}, validate={"replay": {"rows": 0}, "drift": False})


def aim(project, tokens, **more):
    return project.set(sources=[{"path": "set.jsonl", "tokens": tokens, **more}])


def taken(project, source="set"):
    """The published tokens of each prompt that has any row, by its number in its file."""
    tokens = Counter()
    for kind in ("data/", "quarantine/", "low-score/"):
        for row in project.rows(kind):
            if row["source"] == source:
                tokens[int(row["source_id"])] += row["output_tokens"] * (kind == "data/")
    return tokens


def assert_fewest_first_prompts(project, target, source="set"):
    tokens = taken(project, source)
    last = max(tokens)
    assert sorted(tokens) == list(range(1, last + 1))
    assert tokens.total() - tokens[last] < target <= tokens.total()
    assert not project.manifest.partial


@pytest.mark.parametrize("seed", [0, *map(not_in_ci, range(1, 6))])
def test_a_target_is_met_by_the_first_prompts_whatever_interrupts_raises_or_lowers_it(mix, server, seed):
    chance = random.Random(seed)
    low, high = chance.randint(2000, 4000), chance.randint(9000, 12_000)
    server.b.seconds_per_token = 0.0002  # so that short replies end first
    mix.prompts(long_tailed(1000, seed, faulty=0.05)).set(generate={"chunk_size": chance.randint(30, 60)})
    aim(mix, high).set(budget={"tokens": chance.randint(4500, 6000)}).run()
    assert mix.manifest.partial and taken(mix).total() < high

    aim(mix, low).set(budget=None).run()
    assert_fewest_first_prompts(mix, low)
    few = mix.rows()
    aim(mix, high).run()
    assert_fewest_first_prompts(mix, high)
    assert {tuple(row["input_ids"]) for row in few} < {tuple(row["input_ids"]) for row in mix.rows()}
    prompts = list(map(tuple, mix.journalled_prompts()))
    assert len(set(prompts)) == len(prompts) <= mix.manifest.counts.selected + 40

    server.stop()
    assert mix.run().kind == "unchanged"
    aim(mix, low).run()
    assert sorted(row["input_ids"] for row in mix.rows()) == sorted(row["input_ids"] for row in few)


@pytest.mark.parametrize("seed", range(3))
def test_the_estimates_pay_little_beyond_a_target_in_few_rounds(seed):
    lengths = np.random.default_rng(seed).lognormal(np.log(1500), 1.2, 100_000).clip(8, 16_384)
    for needed in (3000, 30_000):
        target, finished, rounds = int(lengths[:needed].sum()), 0, 0
        while finished < needed:
            finished = estimate(np.append(lengths[:finished], np.nan), target, most=16_384).take
            rounds += 1
        assert finished <= 1.025 * needed and rounds <= 9


def test_the_short_replies_that_end_first_do_not_make_a_source_take_more():
    lengths = np.random.default_rng(0).lognormal(np.log(1500), 1.2, 2000).clip(8, 16_384)
    so_far = np.where((np.arange(2000) >= 1000) & (lengths > 1500), np.nan, lengths)
    assert 1900 < estimate(so_far, int(lengths.sum()), most=16_384).needed < 2100


def test_a_long_reply_keeps_its_place_though_shorter_ones_after_it_would_reach_the_target(mix, server):
    server.b.gate_file = mix.folder / "gate"
    server.b.gate_file.touch()
    run = aim(mix.prompts(["First #300# [gated]", *(f"Case {at} #50#" for at in range(20))]), 300).planned()
    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(lanes.generate_task, run, 0)
        wait_for(lambda: len(server.ledger) == 7)
        close_run(run.folder, "it was stopped")
        working.result()
    conclude(run)
    assert mix.manifest.partial and 1 not in taken(mix)
    server.b.gate_file.unlink()
    mix.run()
    assert list(taken(mix)) == [1]


def test_samples_turns_scores_and_shared_replies_count_as_they_are_published(mix):
    def chat(number):
        texts = [f"Opening {number % 7} #40#", "", f"Then {number} #{10 + number % 50}#"]
        return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}

    mix.prompts([{"prompt": text, "answer": "3"} for text in long_tailed(900)]).prompts(
        map(chat, range(200)), "b.jsonl"
    )
    mix.prompts([f"Opening {number} #40#" for number in range(3)], "a.jsonl")
    graded = {"grade": "exact", "reference_column": "answer", "keep_replies": "correct", "sampling": {"samples": 3}}
    sources = [{"path": "a.jsonl"}, {"path": "b.jsonl", "tokens": 2000}, {"path": "set.jsonl", "tokens": 600, **graded}]
    mix.set(sources=sources).run()
    assert_fewest_first_prompts(mix, 600)
    assert_fewest_first_prompts(mix, 2000, "b")
    assert mix.manifest.counts.low_score > mix.manifest.sources[2].output.published
    assert mix.manifest.statistics.shared_turns > 3


def test_a_later_source_takes_only_what_the_earlier_has_left_and_says_when_it_runs_out(mix):
    mix.prompts(long_tailed(60))
    mix.set(sources=[{"path": "set.jsonl", "tokens": 900}, {"path": "set.jsonl", "name": "rest", "tokens": 90_000}])
    said = cli("run", mix.path)
    assert_fewest_first_prompts(mix, 900)
    assert sorted([*taken(mix), *taken(mix, "rest")]) == list(range(1, 61))
    first, rest = (source.input for source in mix.manifest.sources)
    assert (first.shortfall, first.filtered_by) == (None, {"tokens": 60 - first.selected})
    assert (rest.shortfall, rest.duplicate) == ("it has run out of prompts", first.selected)
    assert re.search(r"rest: [\d,]+ of 90,000 tokens, from \d+ prompts. The target is not met: it has run out", said)
    card = mix.storage.get(f"versions/{mix.manifest.version}/README.md").decode()
    for text in (said, card):
        assert "Source rest has not met its target in tokens: it has run out of prompts." in text


def test_top_ups_grow_a_source_until_its_target_and_a_night_does_not_redo_it_in_rounds(mix):
    aim(mix.prompts([f"Case {at} #60#" for at in range(200)]), 2000, top_up=15)
    run_recipe(mix.recipe, scheduled=True)
    assert mix.manifest.sources[0].input.shortfall == "its top-ups allow no more prompts yet"
    assert [run_recipe(mix.recipe, scheduled=True).kind for _ in range(2)] == ["published", "unchanged"]
    assert_fewest_first_prompts(mix, 2000)
    with pytest.raises(FatalError, match=f"would generate {len(taken(mix))} of"):
        run_recipe(mix.set(sampling={"temperature": 0.1}, max_redo=0.9).recipe, scheduled=True)


def test_a_shuffled_source_keeps_its_rows_when_it_grows_and_stored_replies_go_first(mix, server):
    prompts = long_tailed(400)
    mix.prompts(prompts[200:210]).run()
    aim(mix.prompts(prompts[:300]), 2500, shuffle=True).run()
    before = set(map(last_user_turn, mix.rows()))
    assert before > set(prompts[200:210]) and before != set(prompts[: len(before) - 10] + prompts[200:210])
    server.stop()
    mix.prompts(prompts).run()
    assert set(map(last_user_turn, mix.rows())) == before


def test_a_source_is_read_further_only_when_its_target_needs_that(mix, monkeypatch):
    monkeypatch.setattr(stager, "LEAST_ROWS", 0)
    monkeypatch.setattr(extent, "_LEAST_STEP", 16)
    aim(mix.prompts([f"Case {at} #9#" for at in range(2000)]), 1500).run()
    assert_fewest_first_prompts(mix, 1500)
    assert 16 < mix.manifest.counts.selected < mix.manifest.counts.read < 500
    assert mix.run().kind == "unchanged"


def test_reading_further_can_be_repeated_and_refuses_a_source_that_has_changed(mix, monkeypatch):
    monkeypatch.setattr(stager, "LEAST_ROWS", 0)
    monkeypatch.setattr(extent, "_LEAST_STEP", 16)
    run = aim(mix.prompts(long_tailed(2000)), 1500).planned()
    read_on(run, "set", 64)
    once = run.staged()
    read_on(run, "set", 64)
    assert run.staged() == once
    mix.prompts(long_tailed(30, name="Other"))
    with pytest.raises(FatalError, match=r"Source set has changed since this run began.* Start a new run"):
        read_on(run, "set", 128)
    assert run.staged() == once


def test_a_version_that_ends_with_an_open_target_lowers_neither_the_guards_nor_the_top_up(mix):
    prompts = [f"Case {at} #20#" for at in range(100)]
    aim(mix.prompts(prompts), 9000, limit=60, top_up=5).run()
    for _ in range(2):
        outcome = mix.set(refresh="all", budget={"tokens": 50}, generate={"concurrency": 1}).run()
        state = DatasetState(mix.storage)
        partial = state.published_selection()
        assert partial.version == outcome.version and partial.counts.selected < 40
        assert state.limit(mix.recipe.sources[0], scheduled=True) == 65
        assert state.expected_rows() == {"set": 60}

    order = mix.storage.get("work/orders/set.parquet")
    with pytest.raises(FatalError, match="source set goes from 60 to 40"):
        run_recipe(mix.prompts(prompts[20:60]).set(budget=None).recipe, scheduled=True)
    assert mix.storage.get("work/orders/set.parquet") == order


def test_a_target_that_follows_an_interrupted_limit_keeps_the_places_of_the_long_replies(mix):
    long = ["First #300#", "Second #300#"]
    run = mix.prompts(long).planned()
    stretches = []
    for prompt in prompts_of(mix.storage, run.folder.plan().selection):
        reply = unfinished.UnfinishedReply(prompt.id, key=prompt.id, continues="", prompt=np.ones(1, np.int32))
        reply.add("earlier", np.ones(5, np.int32))
        stretches += reply.unsaved()
    short = [f"Case {at} #50#" for at in range(12)]
    mix.prompts(short).run()
    mix.storage.put(f"{unfinished.chunk_folder(run.id, 0)}/a/0.seg", unfinished.encode_stretches(stretches))

    aim(mix.prompts([long[0], *short[:2], long[1], *short[2:]]), 600).run()
    assert_fewest_first_prompts(mix, 600)
    assert set(long) < set(map(last_user_turn, mix.rows()))


def test_a_night_is_refused_when_a_small_source_has_become_all_duplicates(mix):
    mix.prompts(questions(20)).prompts(questions(1, start=20), "b.jsonl")
    mix.set(sources=[{"path": "set.jsonl"}, {"path": "b.jsonl"}]).run()
    with pytest.raises(FatalError, match=r"prompts where .* source b goes from 1 to 0"):
        run_recipe(mix.prompts(questions(1), "b.jsonl").recipe, scheduled=True)


def test_a_first_turn_that_is_in_flight_goes_to_no_second_chunk(mix):
    def chat(opening, number):
        texts = [f"Opening {opening} #40#", "", f"Then {number} #10#"]
        return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}

    mix.prompts(chat(number % 8, number) for number in range(100))
    run = aim(mix, 3000).set(generate={"chunk_size": 4}).planned()
    first = run.folder.plan()
    lanes.generate(run, 0)
    plan_further(run, first, finished={0})
    _, in_flight, *added = (
        {prompt.script.opening[0].content for prompt in prompts_of(mix.storage, [chunk.prompts])}
        for chunk in run.folder.plan().chunks
    )
    assert added and in_flight.isdisjoint(set().union(*added))


def test_a_lane_shows_that_it_lives_while_its_chunk_has_no_progress_yet(mix, monkeypatch):
    run = aim(mix.prompts(long_tailed(50)), 300).planned()
    other = lanes._Lane(run, 1, threading.Event())

    def taker():
        return lanes.documents.read(run.storage, run.folder.key("lanes/0"), lanes._Taken)

    def load_slowly(*_):
        seen = taker()
        other._unchanged_since["0", seen] = -np.inf
        assert other._is_free("0", seen, None)
        wait_for(lambda: taker() != seen, seconds=10)
        assert not other._is_free("0", taker(), None)
        close_run(run.folder, "it was stopped")

    monkeypatch.setattr(lanes, "_RENEW_SECONDS", 0.01)
    monkeypatch.setattr(lanes, "generate", load_slowly)
    lanes.generate_task(run, 0)
    assert taker() is None


def test_a_source_that_publishes_nothing_is_given_up(mix, server, monkeypatch):
    monkeypatch.setattr(targets, "_HOPELESS_AFTER", 20)
    mix.prompts([{"prompt": text, "answer": "none"} for text in long_tailed(500)])
    with pytest.raises(FatalError, match="keep_replies leaves out every sound row"):
        aim(mix, 5000, grade="exact", reference_column="answer", keep_replies="correct").run()
    assert len(server.ledger) == 32


def test_a_trial_projects_the_target_and_its_replies_are_kept(mix, server):
    aim(mix.prompts([f"Case {at} #60#" for at in range(900)]), 30_000, shuffle=True)
    run_recipe(mix.recipe, trial=12)
    projection = current_run(mix.storage, Connections()).folder.read("projection.json", Projection)
    each = len(server.ledger[0]["output"])
    assert projection.prompts == pytest.approx(30_000 / each, rel=0.03)
    assert projection.likely_tokens == pytest.approx((30_000, 30_000), rel=0.01)
    server.stop()
    aim(mix, 11 * each, shuffle=True).run()
    assert not mix.manifest.partial


def test_check_says_what_a_source_takes_and_calls_no_unneeded_row_filtered(mix):
    mix.prompts(questions(1000)).prompts(long_tailed(300), "b.jsonl")
    said = cli(
        "check", mix.set(sources=[{"path": "set.jsonl", "limit": 4}, {"path": "b.jsonl", "tokens": 20_000}]).path
    )
    assert re.search(r"filtered +rejected +not taken +selected\nset +\w+ +1,000 +0 +0 +0 +996 +4\n", said)
    assert "b: 0 of 20,000 tokens so far. It takes 20 prompts for now, and more as" in said


def test_a_benchmark_has_no_target(project):
    with pytest.raises(UsageError, match="tokens has no effect on the `exclude` set"):
        _ = project.set(exclude=[{"path": "set.jsonl", "tokens": 5}]).recipe


def test_lanes_that_share_only_storage_take_over_from_one_that_has_died(mix, server, monkeypatch):
    monkeypatch.setattr(lanes, "_ABANDONED_SECONDS", 0)
    monkeypatch.setattr(lanes, "_LOOK_SECONDS", 0.05)
    run = aim(mix.prompts(long_tailed(400)), 3000).planned()
    assert lanes._Lane(run, 5, threading.Event())._wait_for_a_job() == "0"
    lanes.generate_task(Run.open(run.ref, Connections()), 1)
    conclude(run)
    assert_fewest_first_prompts(mix, 3000)


@pytest.mark.lengthy
def test_killed_before_any_write_it_ends_with_the_same_rows(mix, server):
    aim(mix.prompts(long_tailed(200)), 2000)
    for write in range(1, 200, 5):
        mix.set(output={"uri": f"out-{write}"})
        if not run_and_kill(mix.path, before_write=write):
            break
        mix.run()
        assert_fewest_first_prompts(mix, 2000)
    assert write > 30


@pytest.mark.lengthy
def test_workers_on_s3_fill_two_targets_side_by_side(mix, server, s3):
    server.b.seconds_per_token = 0.002
    mix.prompts(long_tailed(3000)).prompts(long_tailed(3000, 1, "Other"), "b.jsonl")
    mix.set(sources=[{"path": "set.jsonl", "tokens": 60_000}, {"path": "b.jsonl", "tokens": 20_000}])
    run = mix.set(output={"uri": s3.uri}, generate={"chunk_size": 80, "parallel_chunks": 4}).planned()
    with ThreadPoolExecutor(4) as workers:
        list(workers.map(lambda lane: lanes.generate_task(Run.open(run.ref, Connections()), lane), range(4)))
    conclude(run)
    assert_fewest_first_prompts(mix, 60_000)
    assert_fewest_first_prompts(mix, 20_000, "b")
    prompts = [tuple(entry["prompt"]) for entry in server.replies]
    assert len(set(prompts)) == len(prompts) <= mix.manifest.counts.selected + 80
    chunks = sorted(all_progress(run.folder), key=lambda chunk: chunk.began)
    assert any(later.began < earlier.updated for earlier, later in pairwise(chunks))


@pytest.mark.lengthy
def test_one_dag_run_fills_a_target(mix):
    aim(mix.prompts(long_tailed(600)), 9000).set(generate={"chunk_size": 40, "parallel_chunks": 2})
    (mix.folder / "dags.py").write_text(
        f"from tracemill.airflow import build_dag\ndag = build_dag({str(mix.path)!r})  # an Airflow DAG\n"
    )
    embedded.run_dag(mix.folder, "tracemill_set")
    assert_fewest_first_prompts(mix, 9000)


def test_status_counts_the_prompts_that_a_target_has_yet_to_take(mix):
    mix.prompts([f"Case {at} #60#" for at in range(900)]).set(sources=[{"path": "set.jsonl", "limit": 10}]).run()
    run = aim(mix, 50 * mix.manifest.statistics.output_tokens).planned()
    status = read_run_status(run.folder, run.settings)
    assert run.folder.plan().sources["set"].selected < 100
    assert (status.overall.done, status.overall.total) == (10, pytest.approx(500, abs=1))
