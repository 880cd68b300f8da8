from collections import deque

import numpy as np
import pytest
from msgspec.structs import replace

from tests.support.batcher import Batcher, Job
from tests.support.project import not_in_ci
from tracemill.client.backends.base import Size
from tracemill.client.pool.limits import LimitWatch, Reading
from tracemill.client.pool.window import Window
from tracemill.client.reply.growing import Arrival
from tracemill.dataset.runs.progress import ChunkProgress
from tracemill.dataset.runs.results import Projection
from tracemill.dataset.runs.usage import Limit
from tracemill.launch.agent.health import sglang_load
from tracemill.steps.generate.meter import Meter
from tracemill.steps.publish.projection import likely_hours, likely_range

PROMPT, CAP, PIECE = 10, 320, 8
SERVERS = {
    "one pace": {},
    "slowed by its batch": {"per_request": 0.002},
    "slowed by contexts": {"per_context_token": 1e-5},
    "a small pool": {"pool": 1200, "per_request": 0.0005, "per_prefilled_token": 1e-4},
}


def generated(lengths, server, metered=False):
    """A chunk's progress after a run on a model of a server, in that model's own time."""
    batcher = Batcher(slots=16, **server)
    window, watch, progress = Window(Size(batcher.slots), tells_load=True), LimitWatch(), ChunkProgress(0, began=1)
    meter, unsent, heard, now = Meter(progress.usage, None), deque(lengths), {}, 1.0
    while unsent or heard:
        while unsent and len(heard) < window.size:
            batcher.waiting.append(job := Job(PROMPT, unsent.popleft(), CAP))
            heard[job] = (now, 0)
        seconds, batch = batcher.advance()
        now += seconds
        arrivals = []
        for job in batch:
            if job.made == job.length or (metered and job.made % PIECE == 1):
                since, made = heard.pop(job)
                arrivals.append(Arrival(since, now, job.made - made, PROMPT + (made + job.made) / 2))
                if job.made < job.length:
                    heard[job] = (now, job.made)
        if metered and (batcher.steps % 4 == 0 or arrivals):
            load = sglang_load(batcher.loads())
            window.note_load(load, ours=len(heard))
            watch.note_load(load, now)
            limit = Limit.PROMPTS if not unsent and window.is_short_of(len(heard)) else watch.limit() or Limit.CLIENT
            meter.note([Reading("server", limit, share=1, cache_use=load.cache_use)], arrivals, now)
    progress.updated, progress.tokens, progress.request_seconds = now, sum(lengths), 1
    return progress


@pytest.mark.parametrize("rows", [25, 50, not_in_ci(100)])
@pytest.mark.parametrize("server", SERVERS)
def test_a_trial_that_fills_the_slots_holds_the_true_time_within_a_factor_of_two_nine_times_in_ten(server, rows):
    random = np.random.default_rng(0)
    every = random.lognormal(np.log(30), 1, 2000).clip(1, CAP).astype(int)
    truth = (generated(every.tolist(), SERVERS[server]).updated - 1) / 3600
    held = close = 0
    spans = []
    for _ in range(100):
        sample = random.choice(every, rows, replace=False)
        tokens = likely_range(round(sample.mean() * len(every)), [(sample.astype(float), len(every))])
        least, most = likely_hours([generated(sample.tolist(), SERVERS[server], metered=True)], *tokens)
        held += least <= truth <= most
        close += truth / 2 <= (least * most) ** 0.5 <= 2 * truth
        spans.append(most / least)
    assert close >= 90 and held >= (90 if rows >= 50 else 85)
    assert np.median(spans) < {25: 3.7, 50: 2.7, 100: 2.2}[rows]


def test_the_likeliest_time_leads_its_range_where_there_is_one():
    sizes = {"prompts": 9, "tokens": 90, "truncated": 0, "bytes": 0, "sources": {}}
    projection = Projection(**sizes, hours=(2, 8), likeliest_hours=4, gpu_hours=(16, 64))
    assert "tokens, about 4.0 h (2.0 h to 8.0 h, or 16 to 64 GPU-hours), " in str(projection)
    assert "tokens, 2.0 h to 8.0 h (16 to 64 GPU-hours), " in str(replace(projection, likeliest_hours=None))


def test_the_time_lies_between_that_of_busy_slots_and_that_of_the_trials_own_pace():
    chunk = ChunkProgress(0, began=100, updated=110, tokens=1000, slots=4, request_seconds=20)
    assert likely_hours([chunk], 720_000, 720_000) == (1, 2)


def test_a_trial_that_was_ended_before_any_new_reply_was_finished_gives_no_time():
    assert likely_hours([ChunkProgress(0, began=100, updated=110, tokens=1000, slots=4)], 1, 2) is None
