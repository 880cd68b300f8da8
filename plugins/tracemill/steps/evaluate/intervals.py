"""95% intervals, by the jackknife. A whole reply is one sample, since the steps within it depend on each other."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tracemill.dataset.evaluations import Estimate

Fractions = Sequence[tuple[float, float]]  # a numerator and a denominator for each sample

_STUDENTS_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78}  # by the degrees of freedom


def ratio(samples: Fractions) -> Estimate | None:
    """The numerators' sum over the denominators'. None if there is nothing to divide by."""
    counted = [sample for sample in samples if sample[1]]
    if not counted:
        return None
    return Estimate(_ratio(counted), _margin(_without_each(counted), counted) if len(counted) > 1 else None)


def paired_difference(first: Fractions, second: Fractions) -> Estimate:
    """Of two ratios over the same prompts. A prompt counts only if both have a figure for it."""
    pairs = [(one, other) for one, other in zip(first, second, strict=True) if one[1] and other[1]]
    if not pairs:
        return Estimate(0, None)
    ones, others = zip(*pairs, strict=True)
    margin = _margin(_without_each(ones) - _without_each(others), ones) if len(pairs) > 1 else None
    return Estimate(_ratio(ones) - _ratio(others), margin)


def quotient(top: Estimate, bottom: Estimate) -> Estimate:
    """Of two figures that were measured apart."""
    value = top.value / bottom.value
    if top.margin is None or bottom.margin is None:
        return Estimate(value, None)
    return Estimate(value, math.hypot(top.margin, value * bottom.margin) / bottom.value)


def _ratio(samples: Fractions) -> float:
    top, bottom = np.sum(samples, axis=0)
    return float(top / bottom)


def _without_each(samples: Fractions) -> NDArray[np.float64]:
    tops, bottoms = (np.sum(samples, axis=0) - np.array(samples, np.float64)).T
    return np.asarray(tops / bottoms)


def _margin(without_each: NDArray[np.float64], samples: Fractions) -> float:
    """A few long replies can outweigh all others. So the degrees of freedom follow the weights (Satterthwaite)."""
    squares = np.array(samples, np.float64)[:, 1] ** 2
    degrees = min(len(samples) - 1, round(squares.sum() ** 2 / (squares**2).sum()))
    students_t = _STUDENTS_T.get(degrees, 1.96 + 2.4 / degrees + 3 / degrees**2)
    return students_t * math.sqrt((len(samples) - 1) * without_each.var())
