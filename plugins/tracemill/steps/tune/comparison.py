"""Compare two tries as if they had met the same contexts.

A server slows down as the replies in flight grow, so a later try has harder work, unless more slots have let young
replies in. So each try's rate is fitted against the context, and the two fits are read at one context.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracemill.dataset.runs.tuning import Gain, Slice, Try

SLICES = 8  # in one fit

# The rate falls as a power of the context: 0 if contexts cost nothing, and -1 if the KV pool or attention is all
# that counts. Where a try's own slices can't tell the power, this belief stands in, and its doubt becomes noise.
_POWER, _POWER_DOUBT = -0.4, 0.3
_BETWEEN_STARTS = 0.015  # by which two starts are taken to differ, which no single start can show
_DEVIATIONS = 2.4


class _Estimate(NamedTuple):
    log_rate: float
    variance: float


def mean_of(slices: Sequence[Slice]) -> Slice:
    return Slice(float(np.mean([each.rate for each in slices])), float(np.mean([each.context for each in slices])))


def gain_of(slices: Sequence[Slice], other: Try) -> Gain:
    """At the latest context of `slices`, or halfway to the nearest that the other try has met."""
    own = mean_of(slices[-SLICES:]).context
    contexts = [each.context for each in other.slices]
    context = math.sqrt(own * min(max(own, min(contexts)), max(contexts)))
    new, old = _at(context, slices), _at(context, other.slices)
    deviation = math.sqrt(new.variance + old.variance + _BETWEEN_STARTS**2)
    return Gain(other.number, factor=math.exp(new.log_rate - old.log_rate), noise=math.exp(_DEVIATIONS * deviation))


def _at(context: float, slices: Sequence[Slice]) -> _Estimate:
    """From the run of slices that is nearest to this context. Single slices would leave out a cycle's other parts."""
    runs = [slices[first : first + SLICES] for first in range(max(1, len(slices) - SLICES + 1))]
    near = min(reversed(runs), key=lambda run: abs(math.log(mean_of(run).context / context)))
    mean = mean_of(near)
    x = np.log([each.context / mean.context for each in near])
    centre = x.mean()
    x -= centre
    y = np.array([each.rate / mean.rate - 1 for each in near])

    own_power = np.clip(x @ y / (x @ x or 1), -1, 0)
    misses = y - own_power * x
    variance = max(1e-6, misses @ misses / (len(near) - 2))
    # Neighbouring slices that miss alike are not independent evidence.
    likeness = np.clip(misses[1:] @ misses[:-1] / (misses @ misses or 1) + 1 / len(near), 0, 0.7)
    variance *= (1 + likeness) / (1 - likeness)

    own_weight, belief_weight = x @ x / variance, _POWER_DOUBT**-2
    power = (own_power * own_weight + _POWER * belief_weight) / (own_weight + belief_weight)
    distance = math.log(context / mean.context) - centre
    # The power itself changes with the context, so beyond the slices it is in doubt however well they fit.
    beyond = max(0, distance - x.max(), x.min() - distance)
    return _Estimate(
        log_rate=math.log(mean.rate) + power * distance,
        variance=variance / len(near) + distance**2 / (own_weight + belief_weight) + (beyond * _POWER_DOUBT / 2) ** 2,
    )
