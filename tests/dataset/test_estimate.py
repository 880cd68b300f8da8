"""The time left, against runs whose true end is known. They are simulated, and take no time."""

import random
import time
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from tests.support.project import questions
from tracemill.dataset.runs.closing import seconds_until_spent
from tracemill.dataset.runs.estimate import seconds_left
from tracemill.dataset.runs.progress import TIMELINE_SECONDS, ChunkProgress
from tracemill.dataset.runs.targets import Target
from tracemill.recipe.schema import Budget
from tracemill.web.run_status import read_run_status

LENGTHS = {
    "equal": lambda chance: 2000,
    "skewed": lambda chance: min(16_000, chance.lognormvariate(7, 1)),
    "some loop": lambda chance: 16_000 if chance.random() < 0.05 else chance.uniform(500, 1500),
}


def estimates(lengths, slots, speeds_up):
    """Each estimate with the true time left. A server that `speeds_up` shares one pace among fewer requests."""
    waiting, running, said = [round(length) for length in lengths], [], []
    chunk = ChunkProgress(0, left={"set": len(waiting)}, began=time.time(), updated=time.time())
    while waiting or running:
        while waiting and len(running) < slots:
            running.append([0, waiting.pop()])
        chunk.updated += TIMELINE_SECONDS
        step = 100 * (min(4, slots // len(running)) if speeds_up else 1)
        before = chunk.tokens
        for reply in running:
            chunk.tokens += min(step, reply[1] - reply[0])
            reply[0] += step
            if reply[0] >= reply[1]:
                chunk.left["set"] -= 1
                chunk.finished_tokens += reply[1]
                chunk.longest_tokens = max(chunk.longest_tokens, reply[1])
        running = [reply for reply in running if reply[0] < reply[1]]
        chunk.timeline[int(chunk.updated // TIMELINE_SECONDS)] = chunk.tokens - before
        chunk.unbegun = len(waiting)
        chunk.longest_in_flight = max((made for made, _ in running), default=0)
        left = chunk.left["set"]
        said.append((chunk.updated, seconds_left([chunk], done=len(lengths) - left, left=left)))
    return [(seconds, chunk.updated - when) for when, seconds in said]


@pytest.mark.parametrize("kind", LENGTHS)
@pytest.mark.parametrize("speeds_up", [False, True])
def test_a_long_run_is_told_its_time_left_for_much_of_the_way(kind, speeds_up):
    chance = random.Random(0)
    all_of_them = estimates([LENGTHS[kind](chance) for _ in range(1500)], slots=32, speeds_up=speeds_up)
    ratios = [seconds / true for seconds, true in all_of_them if seconds]
    assert len(ratios) > 0.4 * len(all_of_them)
    assert min(ratios) > 0.5 and max(ratios) < 1.6


@pytest.mark.parametrize("kind", LENGTHS)
@pytest.mark.parametrize("prompts", [8, 40])
def test_a_run_that_hangs_on_a_few_long_replies_is_told_none(kind, prompts):
    chance = random.Random(0)
    all_of_them = estimates([LENGTHS[kind](chance) for _ in range(prompts)], slots=32, speeds_up=False)
    assert not any(seconds for seconds, _ in all_of_them)


def test_a_budget_ends_the_run_at_its_nearest_limit():
    started = datetime.now(UTC) - timedelta(hours=1)

    def seconds(**limits):
        return seconds_until_spent(Budget(**limits), started, tokens=4000, tokens_per_second=10)

    assert seconds() == float("inf") and seconds(tokens=5000, time="3h") == 100 and seconds(time="30m") == 0
    assert seconds(time="3h") == pytest.approx(7200, abs=600)
    assert seconds(until=f"{started + timedelta(hours=2):%H:%M}") == pytest.approx(3600, abs=600)


@pytest.mark.parametrize(
    ("needed", "budget", "seconds"), [(100, None, 680), (1100, None, 10_680), (None, None, None), (100, 35_000, 50)]
)
def test_the_time_left_counts_a_targets_prompts_to_come_and_the_budget(project, needed, budget, seconds):
    run = project.prompts(questions(100)).set(budget={"tokens": budget}).planned()
    target = Target(tokens=10**6, published=30_000, open=True, needed=needed)
    run.folder.write("plan.json", replace(run.folder.plan(), targets={"set": target}, lanes=1))
    now = time.time()
    chunk = ChunkProgress(0, left={"set": 70}, unbegun=62, began=now - 300, updated=now, longest_tokens=1000)
    chunk.tokens = chunk.finished_tokens = 30_000
    chunk.timeline = {int(now // TIMELINE_SECONDS) - ticks: 500 for ticks in range(60)}  # 100 tokens a second
    run.folder.write("progress/00000.json", chunk)
    status = read_run_status(run.folder, run.settings, over=False)
    assert status.overall.seconds_left == (seconds and pytest.approx(seconds, rel=0.2))
