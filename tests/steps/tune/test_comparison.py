"""Tries that follow each other on a model of a server, in that model's own time, while the replies in flight grow."""

import numpy as np
import pytest

from tests.support.batcher import Batcher, Job
from tracemill.client.pool.limits import Reading
from tracemill.client.reply.growing import Arrival
from tracemill.dataset.runs.tuning import Setting, Slice, Try
from tracemill.dataset.runs.usage import Limit
from tracemill.steps.tune.comparison import SLICES, gain_of, mean_of
from tracemill.steps.tune.gauge import Gauge

PROMPT, PIECE = 20, 8
SLOWED_BY_CONTEXTS = {"slots": 8, "step": 0.004, "per_context_token": 4e-6, "per_prefilled_token": 1e-4}


def tried(server, begun, lengths, slice_seconds, speed=1):
    """One try's slices. It goes on with the replies in `begun`, and leaves there those that are then in flight."""
    batcher, gauge, now = Batcher(**server), Gauge(slice_seconds), 1.0
    batcher.waiting.extend(begun)
    heard = {job: (now, job.made) for job in begun}
    gauge.note(0, [Reading("server", Limit.SLOTS, 1)], [], now)
    while batcher.steps % 16 or not gauge.has_enough():
        while len(heard) < batcher.slots + 2:
            batcher.waiting.append(job := Job(PROMPT, lengths(), most=10**5))
            heard[job] = (now, 0)
        seconds, batch = batcher.advance()
        now += seconds / speed
        arrivals = []
        for job in batch:
            if job.made == job.length or job.made % PIECE == 1:
                since, made = heard.pop(job)
                arrivals.append(Arrival(since, now, job.made - made, PROMPT + (made + job.made) / 2))
                if job.made < job.length:
                    heard[job] = (now, job.made)
        if arrivals:
            gauge.note(0, [Reading("server", Limit.SLOTS, 1)], arrivals, now)
    begun[:] = [*batcher.running, *batcher.waiting]
    return gauge.slices()


def compared(seed, median, second=SLOWED_BY_CONTEXTS, speed=1, slice_seconds=0.5):
    """The second try's gain, and what its bare rate would have made of it."""
    random, begun = np.random.default_rng(seed), []

    def lengths():
        return max(2, int(random.lognormal(np.log(median), 1)))

    old = tried(SLOWED_BY_CONTEXTS, begun, lengths, slice_seconds)
    new = tried(second, begun, lengths, slice_seconds, speed)
    bare = mean_of(new[-SLICES:]).rate / mean_of(old[-SLICES:]).rate
    return gain_of(new, Try(1, Setting(), slices=old)), bare


@pytest.mark.parametrize("median", [50, 400, 5000])
def test_the_same_setting_again_is_neither_a_gain_nor_a_loss(median):
    gains = [compared(seed, median)[0] for seed in range(20)]
    assert sum(gain.is_real or gain.is_loss for gain in gains) <= 1
    assert np.median([gain.noise for gain in gains]) < 1.15


def test_a_faster_setting_is_found_though_longer_contexts_hide_its_gain():
    for seed in range(5):
        gain, bare = compared(seed, median=5000, speed=1.25)
        assert bare < 1.05 and gain.is_real and gain.factor == pytest.approx(1.25, rel=0.08)


def test_a_setting_gets_no_credit_for_the_young_replies_that_its_slots_let_in():
    """Attention is all that this server spends time on, so at one context its slots make no difference."""
    server = SLOWED_BY_CONTEXTS | {"step": 0}
    begun = []
    old = tried(server, begun, lambda: 10**5, 0.5)
    new = tried(server | {"slots": 64, "per_prefilled_token": 1e-5}, begun, lambda: 10**5, 0.5)
    assert mean_of(new[-SLICES:]).rate > 1.5 * mean_of(old[-SLICES:]).rate
    assert not gain_of(new, Try(1, Setting(), slices=old)).is_real


@pytest.mark.parametrize("likeness", [0, 0.5])
def test_a_noisy_machine_seldom_makes_a_gain_and_does_not_hide_a_large_one(likeness):
    random = np.random.default_rng(0)

    def slices(rate):
        drift = [random.normal(0, 0.1)]
        while len(drift) < SLICES:
            drift.append(likeness * drift[-1] + random.normal(0, 0.1 * (1 - likeness**2) ** 0.5))
        return [Slice(rate * (1 + each), 500 * random.uniform(0.95, 1.05)) for each in drift]

    def gains(factor):
        return sum(gain_of(slices(100 * factor), Try(1, Setting(), slices=slices(100))).is_real for _ in range(200))

    assert gains(1) <= 10 and gains(1.5) >= 180


def test_the_reading_of_the_replies_that_a_try_takes_over_is_not_held_against_it():
    slow_to_read = SLOWED_BY_CONTEXTS | {"per_prefilled_token": 2e-4}
    gain, _ = compared(0, median=50_000, second=slow_to_read)
    assert not gain.is_loss
