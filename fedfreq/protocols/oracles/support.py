"""What the oracles' reports say about each count, before any prior."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import betainc

from fedfreq.arrays import TINY, Floats
from fedfreq.protocols.local.counts import KeyCounts
from fedfreq.protocols.sketch.prior import Z95


@dataclass(frozen=True, eq=False)
class Support:
    """Counts are among all the ``users``, of whom a sample reported and the rest were the pilot.

    A holder's report supports an input with the chance base + gain, and any other's with base.
    Arrays are (inputs,).
    """

    reports: KeyCounts
    users: float
    crosstalk: float = 0.0

    @cached_property
    def measured(self) -> Floats:
        """The unbiased counts."""
        return self.users * self.reports.frequency()

    def variance(self, count: Floats | float) -> Floats:
        """That of ``measured``, where the true count is this."""
        noise, slope, curve = self._terms
        count = np.clip(count, 0, self.users)
        return np.asarray(np.maximum(noise + count * (slope - curve * count), TINY))

    def interval(self) -> tuple[Floats, Floats]:
        """The counts that lie within 1.96 of their own deviations of the measurement (Wilson).

        Where few reports support an input, or few do not, half a report allows for the steps.
        """
        noise, slope, curve = self._terms
        ends = []
        for side in (-1, 1):
            centre = self.measured + side * self._step / 2
            square, middle = 1 + Z95**2 * curve, centre + Z95**2 * slope / 2
            root = np.sqrt((middle**2 - square * (centre**2 - Z95**2 * noise)).clip(0))
            ends.append(((middle + side * root) / square).clip(0, self.users))
        return np.minimum(ends[0], self.measured.clip(0)), np.maximum(ends[1], ends[0])

    def unheld(self) -> Floats:
        """The chance of so much support or more, if nobody holds the input."""
        hits, which = np.unique(self.reports.present, return_inverse=True)
        trials, base = self._asked, self.reports.base
        # Crosstalk widens the distribution as fewer reports would.
        share = (1 - self._shared / self._terms[0]) if self._shared else 1.0
        tail = betainc((share * hits).clip(TINY), share * (trials - hits).clip(0) + 1, base)
        return np.where(hits > 0, tail, 1)[which]

    @property
    def _asked(self) -> float:
        return max(float(self.reports.trials[0]), 1)

    @property
    def _step(self) -> float:
        """What one supporting report adds to a measured count."""
        return self.users / (self._asked * self.reports.gain)

    @cached_property
    def _shared(self) -> float:
        """The variance from other inputs' users, which follows the sum of the squared counts."""
        if not self.crosstalk:
            return 0.0
        squares = float(self.measured @ self.measured) - len(self.measured) * self._noise
        return self.crosstalk * max(squares, 0)

    @property
    def _noise(self) -> float:
        return self._asked * self.reports.base * (1 - self.reports.base) * self._step**2

    @cached_property
    def _terms(self) -> tuple[float, float, float]:
        """The variance at a count c is noise + slope c - curve c^2."""
        base, gain = self.reports.base, self.reports.gain
        unseen = max(self.users / self._asked - 1, 0)
        slope = (1 - 2 * base - gain) * self._step + unseen
        return self._noise + self._shared, slope, unseen / self.users
