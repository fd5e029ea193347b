"""Each item's mean value, from the counts of its values rounded up and rounded down."""

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.protocols.measurements import DOWN, UP
from fedfreq.protocols.sketch.prior import Z95, Observations, Prior

_PASSES, _EM_STEPS = 3, 10  # the variances and the prior depend on each other, and settle soon
_TINY = 1e-3  # a count that guards against division by zero
_INFORMATIVE = 0.5  # a mean with a larger variance says too little to teach the prior
_IN_VALUES = 0.6  # unknown: 0 if an item's values are all alike, 1 if all are at the ends


def means(slots: Observations, valued: Observations, step: int) -> tuple[Floats, Floats, Floats]:
    """(items,) posterior means in [-1, 1], and the ends of their intervals.

    An item has ``step`` slots, and ``valued`` observes up + down. The contrast
    up - down - tilt x (up + down) has noise that is uncorrelated with that. For a mean m it comes
    to (m - tilt) x count, give or take a variance of at most (1 - m^2) x count from the rounding.
    """
    up, down = slots.measured[UP::step], slots.measured[DOWN::step]
    up_variance, down_variance = slots.variance[UP::step], slots.variance[DOWN::step]
    tilt = (up_variance - down_variance) / valued.variance
    noise = 4 * up_variance * down_variance / valued.variance
    count, count_variance = valued.moments()
    count = np.maximum(count, _TINY)
    # Under heavy tails a large error in the sum likely comes from one slot, and so shows in the
    # contrast too. The weight runs from 0 for normal noise to 1 for the heaviest tails.
    kurtosis = slots.tails.kurtosis
    noise = noise + kurtosis / (kurtosis + 6) * (valued.measured - count) ** 2
    measured = tilt + (up - down - tilt * valued.measured) / count

    prior = Prior.over_means()
    mean, square = np.zeros(len(count)), np.full(len(count), 1 / 3)
    for _ in range(_PASSES):
        rounding = count * np.maximum(1 - square, 2 / (count + 2))
        variance = noise + rounding + (square - 2 * mean * tilt + tilt**2) * count_variance
        variance /= count**2
        if (useful := variance < _INFORMATIVE).any():
            prior = Observations(measured[useful], variance[useful], prior).learned(_EM_STEPS).prior
        observed = Observations(measured, variance, prior, valued.tails)
        mean, spread = observed.moments()
        square = mean**2 + spread
    # That is the mean of the distribution behind an item's values. The few holders of a rare item
    # stray from it, by the part of the rounding's variance that is in the values themselves.
    low, high = observed.interval()
    stray = (
        Z95
        * (1 - spread / variance).clip(0)
        * np.sqrt(_IN_VALUES * (1 - square).clip(0) / count.clip(1))
    )
    low, high = mean - np.hypot(mean - low, stray), mean + np.hypot(high - mean, stray)
    return mean.clip(-1, 1), low.clip(-1, 1), high.clip(-1, 1)
