"""What the contribution bound took from each item: its limits, whoever holds what.

Users past the bound may hold any items with any values. So the intervals rest only on the measured
loss (see bounding.py) and on the contribution histogram. A model places the estimate inside them.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedfreq.arrays import TINY, Floats, Ints
from fedfreq.protocols.bounding import keep_chance, overflow_weight
from fedfreq.protocols.histogram import Histogram

_Z = 1.96
# The loss widens one end only, and an item that loses all of it cannot miss at the other.
ONE_SIDED = 1.7
_UNSEEN = 2.0  # overflows that chance may withhold when none is seen
# The model may add this many deviations, and these multiples of what an item, or the TOP items on
# average, surely lost. If it is quite wrong, the error is still under twice that of adding nothing.
_MODEL_DEVIATIONS, _MODEL_ALONE, _MODEL_JOINTLY, TOP = 1.2, 2.5, 1.6, 20
_APPEALS = np.geomspace(1e-12, 30, 300)  # the model's grid, from the rarest item to one all hold


@dataclass(frozen=True, eq=False)
class Losses:
    """``loss`` is as measured, with noise of ``loss_sd``. There are at most ``users`` users.

    Counts are (items,) numbers of users. Without ``overflows``, no user gave up an item.
    """

    bound: int
    users: float
    histogram: Histogram
    loss: float
    loss_sd: float
    overflows: bool = True

    @classmethod
    def of_overflows(
        cls, bound: int, users: float, histogram: Histogram, overflows: float, sd: float
    ) -> "Losses":
        weight = overflow_weight(bound)
        return cls(bound, users, histogram, weight * overflows, weight * sd)

    @classmethod
    def of_histogram(cls, bound: int, users: float, histogram: Histogram) -> "Losses":
        """For sums without an overflow counter. Users are taken to be at the top of their bin."""
        drops = 1 - np.minimum(bound / histogram.tops, 1)
        sd = histogram.sd * float(np.linalg.norm(drops))
        return cls(bound, users, histogram, float(histogram.users @ drops), sd, overflows=False)

    def estimate(self, kept: Floats, sd: Floats | float, top: Floats | None = None) -> Floats:
        """Counts before the bound, from the ``kept`` ones, whose noise is ``sd``.

        The model counts as far as an item has surely lost, or the ``top`` counts have together.
        """
        top = np.sort(kept)[-TOP:] if top is None else top
        jointly = float(self._least_lost(top.sum(), len(top))) / len(top)
        trust = min(
            _MODEL_JOINTLY * jointly / max(float(np.sqrt(np.mean(self._modelled(top) ** 2))), 1), 1
        )
        surely, modelled = self._least_lost(kept), self._modelled(kept)
        allowed = np.hypot(
            _MODEL_DEVIATIONS * sd, np.maximum(_MODEL_ALONE * surely, trust * modelled)
        )
        return np.asarray(kept + np.maximum(np.minimum(modelled, allowed), surely))

    def restored(self, kept: Floats, low: Floats, high: Floats, sd: Floats) -> tuple[Floats, ...]:
        """The estimate and its interval before the bound, from those after it."""
        # The errors of the kept count and of the loss are independent.
        widest = kept + self.loss + np.hypot(high - kept, self._margin)
        high = np.clip(widest, high, high + self._lost_by_sizes(high))
        low = np.minimum(low + self._least_lost(low), high)
        return self.estimate(kept, sd).clip(low, high), low, high

    def mean_interval(
        self, mean: Floats, low: Floats, high: Floats, valued: Floats, kept_high: Floats
    ) -> tuple[Floats, Floats]:
        """Widen the interval of a mean in [-1, 1], which ``valued`` kept pairs gave.

        The lost pairs may all have the lowest value, or all the highest.
        """
        most = self.most_lost(kept_high)
        likely = np.minimum(max(self.loss, 0), most)
        ends = []
        for side, end in ((-1, low), (1, high)):
            pull, far = (
                (1 - side * mean) * n / np.maximum(valued + n, TINY) for n in (likely, most)
            )
            noise = np.abs(end - mean) * (1 - likely / np.maximum(valued + likely, TINY))
            ends.append((mean + side * (pull + np.hypot(noise, far - pull))).clip(-1, 1))
        return np.minimum(ends[0], low), np.maximum(ends[1], high)

    def most_lost(self, kept_high: Floats) -> Floats:
        """The most holders that items lost, of whom at most ``kept_high`` were kept."""
        return np.asarray(np.minimum(self.most, self._lost_by_sizes(kept_high)))

    def left_out(self) -> float | list[float]:
        """The share of all pairs that are past the bound or, where that is not known, its range."""
        bottoms, tops, bound = self.histogram.bottoms, self.histogram.tops, self.bound
        fewest, largest = self.histogram.fewest(), self._largest
        # A user who is one item past the bound has the most loss for each such item.
        least = self.least / float(1 - self._keeps(np.array(bound + 1)))
        least = max(least, float(fewest @ (bottoms - bound).clip(0)))
        loss, past = largest * (1 - self._keeps(tops)), largest * (tops - bound).clip(0)
        most = float(_filled(max(self.most, self._margin), loss[::-1], past[::-1]))
        low = least / max(least + float(largest @ tops.clip(0, bound)), 1)
        high = most / max(most + float(fewest @ bottoms.clip(0, bound)), 1)
        return high if high <= low else [low, high]

    @property
    def most(self) -> float:
        """The most holders that any item lost."""
        return max(self.loss + self._margin, 0)

    @property
    def least(self) -> float:
        """The least that the loss can be."""
        return max(self.loss - _Z / ONE_SIDED * self._margin, 0) if self.overflows else 0.0

    @cached_property
    def _margin(self) -> float:
        """Besides the noise, both the overflows and an item's dropped holders are random draws."""
        draws = (overflow_weight(self.bound) + 1) * max(self.loss, 0)
        return max(
            ONE_SIDED * math.sqrt(self.loss_sd**2 + draws), _UNSEEN * overflow_weight(self.bound)
        )

    @cached_property
    def _largest(self) -> Floats:
        return self.histogram.most(self.users, from_top=True)

    def _keeps(self, size: Ints | Floats) -> Floats:
        return keep_chance(size, self.bound) if self.overflows else np.minimum(self.bound / size, 1)

    def _lost_by_sizes(self, kept: Floats) -> Floats:
        """If the item's holders were the largest users who could have left so few."""
        keeps = self._keeps(self.histogram.tops)
        expected = (np.sqrt(kept.clip(0) + 1) + _Z / 2) ** 2  # a Poisson count's upper limit
        lost = _filled(expected, (self._largest * keeps)[::-1], (self._largest * (1 - keeps))[::-1])
        return lost + _Z * np.sqrt(lost)

    def _least_lost(self, kept: Floats, items: int = 1) -> Floats:
        """If so many items' holders were the smallest users there may be."""
        histogram = self.histogram
        held = histogram.most(self.users, from_top=False) * np.minimum(histogram.tops, items)
        keeps = self._keeps(histogram.bottoms)
        lost = _filled(kept - _Z * np.sqrt(kept.clip(0)), held * keeps, held * (1 - keeps))
        return np.asarray((lost - _Z * np.sqrt(lost)).clip(0))

    def _modelled(self, kept: Floats) -> Floats:
        """If a user with m items held an item of appeal a with the chance 1 - exp(-a m)."""
        users, size = self.histogram.denoised().users, self.histogram.typical
        # Users past the bound whom the histogram hides are taken to hold twice the bound.
        hidden = max(self.least - users @ (1 - self._keeps(size)), 0)
        size = np.append(size, 2 * self.bound)
        keeps = self._keeps(size)
        holders = -np.expm1(-np.outer(_APPEALS, size)) * np.append(users, hidden / (1 - keeps[-1]))
        lost: Floats = np.interp(kept, holders @ keeps, holders @ (1 - keeps))
        return lost.clip(0, max(self.loss, 0))


def _filled(budget: Floats | float, cost: Floats, gain: Floats) -> Floats:
    """The gain from spending the budget on the (bins,) in order, each up to its cost."""
    return np.asarray(np.interp(budget, np.append(0, cost.cumsum()), np.append(0, gain.cumsum())))
