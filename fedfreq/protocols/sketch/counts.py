"""Estimated counts with their 95% intervals."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.protocols.sketch.hedging import hedges
from fedfreq.protocols.sketch.prior import Z95, Observations
from fedfreq.protocols.tails import ranked

_SURELY_HELD = 0.01  # an interval leaves out 0 only if noise reaches the measurement so rarely
# The prior lowers the highest measurements by so many deviations at most. Items that it does not
# expect then have under twice the error of their measurement.
_GUARDED, _MOST_SHRINKAGE = 500, 1.6
_CERTAIN = 0.03  # a count's variance, below which the next whole number is 3 deviations away
# An end that passes a whole number by less than this is rounded back to it. Noise that spans
# several whole numbers loses little by the larger slack, where a sharper measurement would.
_SLACK, _NOISY_SLACK = 0.25, 0.75


@dataclass(frozen=True, eq=False)
class Counts:
    """Arrays are (items,). An interval runs from ``value - below`` to ``value + above``."""

    value: Floats
    below: Floats
    above: Floats

    @classmethod
    def of(
        cls, observed: Observations, noise: float = 0.0, slots: int = 1, target: float = 0.0
    ) -> Self:
        """Posterior means, of counts that add up so many ``slots``, each with that much ``noise``.

        A count is whole, so one that is all but certain is rounded. With a ``target`` error in
        users, means without noise are hedged against missing it.
        """
        mean, variance = observed.moments()
        low, high = observed.interval()
        if target and not noise:
            mean += hedges(observed, target)
            low, high = np.minimum(low, mean), np.maximum(high, mean)
        measured, sd = observed.measured, np.sqrt(observed.variance)
        low = np.where(measured < observed.tails.score(_SURELY_HELD) * sd, 0, low)
        low = ranked(low, measured, sd, observed.tails)
        if noise:  # limited translation (Efron and Morris, 1971)
            top = np.argpartition(-measured, min(_GUARDED, len(mean) - 1))[:_GUARDED]
            slack = _MOST_SHRINKAGE * observed.variance[top] / math.sqrt(noise * slots)
            mean[top] = np.maximum(mean[top], measured[top] - slack)
        limit = _CERTAIN * (1 if noise else slots)  # each exact slot has a nominal variance
        certain = (variance < limit) & (observed.variance < limit)
        mean, low, high = (np.where(certain, np.rint(mean), x).clip(0) for x in (mean, low, high))
        return cls.between(mean, low, high)

    @classmethod
    def between(cls, value: Floats, low: Floats, high: Floats) -> Self:
        return cls(value, value - low, high - value)

    @property
    def ends(self) -> tuple[Floats, Floats]:
        return self.value - self.below, self.value + self.above

    def whole(self, noise: float) -> Self:
        """With the ends at whole numbers, where the true count must be."""
        slack = _NOISY_SLACK if noise > 1 else _SLACK
        low, high = (
            np.floor(self.value - self.below + slack),
            np.ceil(self.value + self.above - slack),
        )
        return type(self)(self.value, (self.value - low).clip(0), (high - self.value).clip(0))

    def scaled(self, factor: float) -> Self:
        return type(self)(self.value * factor, self.below * factor, self.above * factor)

    def widened(self, below: Floats, above: Floats) -> Self:
        """With a further, independent error of these 95% extents."""
        return type(self)(self.value, np.hypot(self.below, below), np.hypot(self.above, above))

    def sampled(self, unseen: float) -> Self:
        """With the error of having seen all but the share ``unseen`` of each count (Wilson)."""
        skew = Z95**2 * unseen / 2
        root = np.sqrt(2 * skew * self.value.clip(0) + skew**2)
        return self.widened(root - skew, root + skew)
