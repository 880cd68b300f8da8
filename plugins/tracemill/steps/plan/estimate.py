"""How many prompts a source should take for now, given what its first ones have published.

Too many cost tokens, and too few cost another round, in which the servers wait for the last long reply. So a source
takes fewer than it is likely to need until the rest is small, and then a few more than that.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_FIRST_PROMPTS = 8
_MOST_GROWTH = 4
_DEVIATIONS = 1.75
_ASSUMED_PROMPTS = 4  # a few replies seldom show the long tail, so as many again are taken to vary by their whole mean
_MOST_DOUBT = 0.01  # the share of a sample's tokens that its unfinished prompts could add
_SPARE_SHARE = 0.01  # of its prompts, that a source's last round may take to be sure
_SPARE_PROMPTS = 16
_FILLS_THE_SERVERS = 4000  # prompts
_LEAST_RECENT = 50  # prompts


class Estimate(NamedTuple):
    take: int  # prompts, for now
    needed: int | None = None  # in all, once there are tokens to tell by


def estimate(tokens: NDArray[np.float64], target: int, most: int) -> Estimate:
    """`tokens`: what the source's first prompts publish, NaN where one is unfinished. One may publish `most`."""
    sample = _fair_sample(tokens, most)
    count = len(sample)
    missing = max(0, target - sample.sum())
    surely_needed = count + int(missing // most)
    if not sample.any():
        return Estimate(max(surely_needed, _MOST_GROWTH * count, _FIRST_PROMPTS))
    mean = _mean(sample)
    rest = missing / mean
    spread = (count * sample.var() / sample.mean() ** 2 + _ASSUMED_PROMPTS) / (count - 1 + _ASSUMED_PROMPTS)
    # As a factor, since lengths are skewed. Both the mean and the replies to come may be off.
    doubt = math.exp(_DEVIATIONS * math.sqrt(spread * (1 / count + 1 / max(1, rest))))
    spare = max(_SPARE_SHARE * (count + rest), _SPARE_PROMPTS)
    if rest * (doubt - 1) <= spare or rest <= 2 * spare:
        more = min(rest * doubt, rest + spare)
    else:  # no more than half of a large rest, since a source's later prompts may be unlike its first
        more = max(rest / 2, min(rest / doubt, _FILLS_THE_SERVERS))
    take = min(count + math.ceil(more), max(_MOST_GROWTH * count, _FIRST_PROMPTS))
    return Estimate(max(take, surely_needed), needed=count + math.ceil(rest))


def _fair_sample(tokens: NDArray[np.float64], most: int) -> NDArray[np.float64]:
    """The first prompts, as far as nearly all are finished. Short replies end first, so later ones would mislead."""
    is_unfinished = np.isnan(tokens)
    is_fair = np.cumsum(is_unfinished) * most <= _MOST_DOUBT * np.nancumsum(tokens)
    count = np.flatnonzero(is_fair & ~is_unfinished).max(initial=-1) + 1
    return np.where(is_unfinished, most, tokens)[:count]


def _mean(sample: NDArray[np.float64]) -> float:
    """That of the latest prompts if it plainly differs, as in a file that is sorted by difficulty."""
    recent = sample[-max(_LEAST_RECENT, len(sample) // 4) :]
    differs = abs(recent.mean() - sample.mean()) > 3 * sample.std() / math.sqrt(len(recent))
    return float(recent.mean() if differs and recent.any() else sample.mean())
