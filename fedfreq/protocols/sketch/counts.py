"""Estimated counts with their 95% intervals."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.protocols.sketch.prior import Z95, Observations


@dataclass(frozen=True, eq=False)
class Counts:
    """Arrays are (items,). An interval runs from ``value - below`` to ``value + above``."""

    value: Floats
    below: Floats
    above: Floats

    @classmethod
    def of(cls, observed: Observations) -> Self:
        """Posterior means. A count is whole, so one that is all but certain is rounded."""
        mean, variance = observed.moments()
        low, high = observed.interval()
        # No number of items can teach the prior to tell 0 from a count far below the noise.
        low = np.where(low**2 < observed.variance / 4, 0, low)
        certain = (variance < 0.03) & (observed.variance < 0.03)
        mean, low, high = (np.where(certain, np.rint(mean), x).clip(0) for x in (mean, low, high))
        return cls(mean, mean - low, high - mean)

    def whole(self) -> Self:
        """With the ends at whole numbers, where the true count must be."""
        low, high = (
            np.floor(self.value - self.below + 0.25),
            np.ceil(self.value + self.above - 0.25),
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
        root = np.sqrt(2 * skew * self.value + skew**2)
        return self.widened(root - skew, root + skew)
