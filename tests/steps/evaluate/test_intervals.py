"""The intervals hold the truth about 19 times in 20, though replies differ in length and in difficulty."""

import numpy as np
import pytest

from tracemill.steps.evaluate.intervals import paired_difference, ratio
from tracemill.steps.evaluate.speed import _Stream

TRIES = 1000


def replies(random, count):
    """Steps and the chance of a draft, for each. Longer replies are harder."""
    steps = np.ceil(random.lognormal(5, 0.8, count)).astype(int)
    return steps, np.clip(random.normal(0.9 - 0.07 * np.log(steps), 0.08), 0.05, 0.95)


def counted(random, steps, chances):
    return list(zip(steps + random.binomial(3 * steps, chances), steps, strict=True))


@pytest.mark.parametrize("count", [4, 16, 64])
def test_the_interval_of_an_acceptance_length(count):
    random = np.random.default_rng(count)
    steps, chances = replies(random, 1_000_000)
    truth = 1 + 3 * np.average(chances, weights=steps)
    estimates = [ratio(counted(random, *replies(random, count))) for _ in range(TRIES)]
    assert 0.91 <= np.mean([each.low <= truth <= each.high for each in estimates]) <= 0.98


@pytest.mark.parametrize(("better_by", "least", "most"), [(0, 0.005, 0.045), (0.02, 0.95, 1)])
def test_an_equal_drafter_seldom_beats_its_rival_and_a_better_one_does(better_by, least, most):
    random, wins = np.random.default_rng(0), 0
    for _ in range(TRIES):
        steps, chances = replies(random, 64)
        wins += paired_difference(counted(random, steps, chances + better_by), counted(random, steps, chances)).low > 0
    assert least <= wins / TRIES <= most


def test_one_reply_gives_no_interval_and_beats_nothing():
    assert ratio([(30, 10), (0, 0)]).margin is None and ratio([(0, 0)]) is None
    assert paired_difference([(30, 10), (20, 10)], [(10, 10), (0, 0)]).low < 0


def test_tokens_that_arrive_in_pieces_are_spread_over_the_time_in_which_they_were_made():
    stream = _Stream()
    for now, tokens in ((1, 1), (6, 100), (11, 50)):
        stream.hear(tokens, now)
    assert [stream.tokens_between(*span) for span in ((0, 1), (1, 2), (5, 7), (0, 12))] == pytest.approx(
        [1, 20, 30, 151]
    )
