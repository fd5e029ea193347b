"""Each item's mean value, from the counts of its values rounded up and rounded down."""

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.protocols.sketch.prior import Evidence, Prior

_INFORMATIVE = 0.5  # a mean with a larger variance says too little to teach the prior


def means(slots: Evidence, items: Evidence) -> tuple[Floats, Floats, Floats]:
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
            prior = Evidence(measured[useful], variance[useful], prior).learn(10)
        evidence = Evidence(measured, variance, prior)
        mean, spread = evidence.moments()
        square = mean**2 + spread
    low, high = evidence.interval()
    return mean.clip(-1, 1), low.clip(-1, 1), high.clip(-1, 1)
