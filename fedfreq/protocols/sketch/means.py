"""Each item's mean value, from the counts of its values rounded up and rounded down."""

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.protocols.sketch.prior import Z95, Observations, Prior

_INFORMATIVE = 0.5  # a mean with a larger variance says too little to teach the prior
_IN_VALUES = 0.6  # unknown: 0 if an item's values are all alike, 1 if all are at the ends


def means(slots: Observations, items: Observations) -> tuple[Floats, Floats, Floats]:
    """(items,) posterior means in [-1, 1], and the ends of their intervals.

    ``items`` is the evidence on up + down. The contrast up - down - tilt x (up + down) has noise
    that is independent of it, and for a mean m it comes to (m - tilt) x count, give or take a
    variance of at most (1 - m^2) x count from the rounding.
    """
    up, down = slots.measured[::2], slots.measured[1::2]
    up_variance, down_variance = slots.variance[::2], slots.variance[1::2]
    tilt = (up_variance - down_variance) / items.variance
    noise = 4 * up_variance * down_variance / items.variance
    count, count_variance = items.moments()
    count = np.maximum(count, 1e-3)
    measured = tilt + (up - down - tilt * items.measured) / count

    prior = Prior.over_means()
    mean, square = np.zeros(len(count)), np.full(len(count), 1 / 3)
    for _ in range(3):
        rounding = count * np.maximum(1 - square, 2 / (count + 2))
        variance = noise + rounding + (square - 2 * mean * tilt + tilt**2) * count_variance
        variance /= count**2
        if (useful := variance < _INFORMATIVE).any():
            prior = Observations(measured[useful], variance[useful], prior).learned(10).prior
        observed = Observations(measured, variance, prior)
        mean, spread = observed.moments()
        square = mean**2 + spread
    # That is the mean of the law behind an item's values. The few holders of a rare item stray
    # from it, by the part of the rounding's variance that is in the values themselves.
    low, high = observed.interval()
    stray = (
        Z95
        * (1 - spread / variance).clip(0)
        * np.sqrt(_IN_VALUES * (1 - square).clip(0) / count.clip(1))
    )
    low, high = mean - np.hypot(mean - low, stray), mean + np.hypot(high - mean, stray)
    return mean.clip(-1, 1), low.clip(-1, 1), high.clip(-1, 1)
