"""What each port says for "a prefix with about so many users is here", against "none is".

A port holds noise and other prefixes, both rare and frequent. The row itself shows how those add
up, so its histogram is the one hypothesis, and the same histogram moved up is the other.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter1d

from fedfreq.arrays import Floats, Ints

UNIT = 8  # scores are whole numbers, in so many parts of a nat
Scores = NDArray[np.int16]

_NORMAL_QUANTILE, _QUANTILE = 0.8416, 0.6  # of the absolute value of a standard normal
_LEAST_SD = 0.25  # of a port, where sums are exact
_BINS_PER_SD, _BINS_PER_LEVEL = 4, 8  # the coarser of the two is used
_REACH = 40  # bins to each side of 0
_POOLED = 9  # so many rows that are about as crowded share a histogram
_SPREAD = 0.17  # of the logarithms of the counts at one level of the ladder
# A port is near the level from the share NEAR of it. It is far above, as that of a prefix which
# many strings share, from these multiples of the level and of the deviation, added up.
NEAR, FAR, _FAR_SDS = 0.7, 1.4, 3.0
_MOST_AGAINST, _MOST_FOR = 7.0, 9.0  # the nats that one port may count for


def deviations(cells: Floats, noise: float) -> Floats:
    """(rows,) of a typical one of (rows, ports) cells, whose noise has at least that variance."""
    size = np.abs(cells)
    place = int(_QUANTILE * size.shape[1])
    typical = np.partition(size, place, axis=1)[:, place] / _NORMAL_QUANTILE
    return np.asarray(np.maximum(typical, max(noise**0.5, _LEAST_SD)))


class Evidence:
    """For prefixes of ``level`` users, in a (rows, ports) ring where a typical port has ``sd``.

    ``ratios`` is (rows, ports), in logarithms of UNITs. A row's ratios have a mean of at most 1. So
    however wrong the model is, a prefix that nobody holds does not gain on average.
    """

    def __init__(self, ring: Floats, sd: float, level: float) -> None:
        # Sums are whole, and each bin must take in as many whole numbers.
        self._size = size = math.ceil(max(sd / _BINS_PER_SD, level / _BINS_PER_LEVEL))
        centres, bins, one = (
            size * np.arange(-_REACH, _REACH + 1.0),
            self._bins(ring),
            1 / len(ring.T),
        )
        own = one * np.bincount(bins.ravel(), None, len(ring) * len(centres)).reshape(len(ring), -1)
        order = np.argsort(own @ np.abs(centres), kind="stable")
        absent = uniform_filter1d(own[order], _POOLED, axis=0)[np.argsort(order)]
        absent = np.maximum(absent, one / _POOLED)

        gap = centres - centres[:, None] - level
        shift = np.exp(-(gap**2) / (2 * (_SPREAD * level) ** 2 + size**2 / 4))
        near = absent @ (shift / shift[0].sum()) / absent
        # A prefix is far above the level as often as the row's high ports are.
        far = centres > FAR * level + _FAR_SDS * sd
        each = 1 / (own @ (centres > NEAR * level) + one)[:, None]
        ratio = (1 - each * (own @ far)[:, None]) * near + each * far
        ratio /= np.maximum((ratio * own).sum(axis=1, keepdims=True), 1)
        ratio = ratio.clip(math.exp(-_MOST_AGAINST), math.exp(_MOST_FOR))
        self._scores = np.rint(UNIT * np.log(ratio)).astype(np.int16)
        self.ratios = self._scores.take(bins)

    def of(self, values: Floats) -> Scores:
        """What ports with these (rows, n) values would say."""
        return np.asarray(self._scores.take(self._bins(values)))

    def _bins(self, values: Floats) -> Ints:
        bins = ((values + 0.25) * (1 / self._size) + (_REACH + 0.5)).clip(0, 2 * _REACH)
        return bins.astype(np.int64) + np.arange(len(values))[:, None] * (2 * _REACH + 1)
