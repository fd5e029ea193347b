"""Moves estimates a little, so that the largest error is more likely to stay within a target.

The posterior mean has the least squared error, but it draws a count that is barely visible almost
to 0, and those few counts make the largest errors. A hedged estimate minimises the posterior
expectation of its squared error plus a price for a miss, which is an error past the limit. The
price is the expected squared error of all items together, over the expected misses if there is
more than one. So hedging can at most double the expected squared error, and it moves nothing
where no miss is likely. It is for sums without noise, whose errors are close to normal.
"""

import math

import numpy as np
from scipy.special import ndtr

from fedfreq.arrays import TINY, Floats
from fedfreq.protocols.sketch.prior import Observations

_AIM = 1.2  # a target over the limit, since real errors have heavier tails than the posterior
_STEPS = 24  # grid points to a limit
_REACH = 4  # limits; the prior draws a larger count too little to cause a miss
_MEASUREMENTS, _DEVIATIONS = 64, 4  # the grid of measurements, and how far below 0 it starts
_LEVELS = 6  # variances that are told apart in an octave
_LEAST_DEVIATION = 1 / 12  # of a limit; a sharper measurement never misses


def hedges(items: Observations, target: float) -> Floats:
    """(items,) what to add to the posterior means, for a ``target`` error in users."""
    prior, shift = items.prior, np.zeros(len(items.measured))
    counts = prior.centre, prior.variance, prior.weight * len(shift)
    levels = np.rint(_LEVELS * np.log2(items.variance))
    for level in np.unique(levels):
        own, variance = levels == level, 2 ** (level / _LEVELS)
        shift[own] = shifts(items.measured[own], variance, *counts, target)
    return shift


def shifts(
    measured: Floats,
    variance: float,
    centre: Floats,
    blur: Floats,
    items: Floats,
    target: float,
) -> Floats:
    """The hedge for each of the ``measured`` counts, which have any shape and one ``variance``.

    The prior has (components,) so many ``items`` round each ``centre``, with the variance ``blur``.
    """
    limit = target / _AIM
    deviation, step = math.sqrt(variance), limit / _STEPS
    if deviation < _LEAST_DEVIATION * limit:
        return np.zeros(measured.shape)
    count = step * np.arange(_REACH * _STEPS)
    below = ndtr((count[:, None] + step / 2 - centre) / np.sqrt(blur + TINY)) @ items
    grid = np.linspace(-_DEVIATIONS * deviation, count[-1] - limit + deviation, _MEASUREMENTS)
    density = np.exp(-((grid[:, None] - count) ** 2) / (2 * variance))
    density /= math.sqrt(2 * math.pi * variance)
    # (measurements, counts) how many items are expected to have each pair.
    joint = density * np.diff(below, prepend=0) * (grid[1] - grid[0]) + TINY**4
    seen = joint.sum(axis=1, keepdims=True)
    mean = joint @ count[:, None] / seen
    # (measurements, estimates) the misses, for each count as the estimate.
    misses = joint @ (np.abs(count[:, None] - count) > limit + step / 2)
    plain = np.rint(mean / step).astype(np.int64)
    expected = np.take_along_axis(misses, plain, 1).sum()
    price = np.sum(joint * (count - mean) ** 2) / max(expected, 1)
    best = (seen * (count - mean) ** 2 + price * misses).argmin(axis=1)
    return np.asarray(np.interp(measured, grid, step * (best - plain[:, 0]), right=0))
