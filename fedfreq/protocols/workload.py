"""A workload model: how many they are, how much each holds, and of what."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedfreq.arrays import TINY, Floats
from fedfreq.protocols.bounding import TOPS, keep_chance
from fedfreq.protocols.histogram import Histogram
from fedfreq.protocols.losses import Losses

LEVELS = 10  # for each unit of a logarithm, so that what lies within about 10% is merged


@dataclass(frozen=True, eq=False)
class Workload:
    """Items are grouped in levels of like frequency, and users in bins of like size.

    share: (levels,) the part of all pairs that one item of the level takes
    items: (levels,) how many items are at the level; the rest of the domain is held by nobody
    size:  (bins,) how many items a user of the bin holds
    part:  (bins,) the part of the users who are in the bin
    """

    users: float
    share: Floats
    items: Floats
    size: Floats
    part: Floats

    @classmethod
    def of(cls, users: float, share: Floats, items: Floats, size: Floats, part: Floats) -> Self:
        """Merge the levels that lie close together."""
        held = (share > 0) & (items > 0)
        _, level = np.unique(np.rint(LEVELS * np.log(share[held])), return_inverse=True)
        merged = np.bincount(level, items[held]).astype(float)
        return cls(users, np.bincount(level, (share * items)[held]) / merged, merged, size, part)

    def holders(self, bound: int | None = None) -> Floats:
        """(levels,) the users who hold an item, and keep it under the bound."""
        holds = np.minimum(np.outer(self.share, self.size), 1)
        return np.asarray(self.users * holds @ (self.part * self._keeps(bound)))

    def lost(self, bound: int, kept: Floats) -> Floats:
        """The holders that items of these ``kept`` counts have lost to the bound."""
        holders = self.holders(bound)
        lost = np.append(0, self.holders() - holders)
        return np.asarray(np.interp(kept, np.append(0, holders), lost))

    def pairs(self, bound: int | None = None) -> float:
        return float(self.users * self.part @ (self.size * self._keeps(bound)))

    def loss(self, bound: int) -> float:
        """The holders that an item would lose to the bound if everyone held it."""
        return float(self.users * self.part @ (1 - self._keeps(bound)))

    def losses(self, bound: int, domain_size: int, loss_sd: float, bin_sd: float) -> Losses:
        """What a query would measure of the bound's cost, under that noise."""
        bins = np.searchsorted(TOPS[:-1], np.rint(self.size))
        users = np.bincount(bins, self.users * self.part, len(TOPS)).astype(float)
        histogram = Histogram.within(domain_size, TOPS, users, bin_sd)
        return Losses(bound, self.users, histogram, self.loss(bound), loss_sd)

    def companions(self, bound: int) -> float:
        """How many other pairs the user of a typical pair keeps."""
        kept = np.minimum(self.size, bound)
        return float(self.part @ (kept * (kept - 1)) / max(self.part @ kept, TINY))

    def _keeps(self, bound: int | None) -> Floats:
        return keep_chance(self.size, bound) if bound else np.ones(len(self.size))
