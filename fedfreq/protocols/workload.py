"""A workload model: how many they are, how much each holds, and of what."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedfreq.arrays import Floats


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
        """Merge the levels that lie within 10% of each other."""
        held = (share > 0) & (items > 0)
        _, level = np.unique(np.rint(10 * np.log(share[held])), return_inverse=True)
        merged = np.bincount(level, items[held]).astype(float)
        return cls(users, np.bincount(level, (share * items)[held]) / merged, merged, size, part)

    def holders(self, bound: float = np.inf) -> Floats:
        """(levels,) the users who hold an item, and keep it under the bound."""
        holds = np.minimum(np.outer(self.share, self.size), 1)
        return np.asarray(self.users * holds @ (self.part * np.minimum(bound / self.size, 1)))

    def lost(self, bound: float, kept: Floats) -> Floats:
        """The holders that items of these ``kept`` counts have lost to the bound."""
        holders = self.holders(bound)
        lost = np.append(0, self.holders() - holders)
        return np.asarray(np.interp(kept, np.append(0, holders), lost))

    def pairs(self, bound: float = np.inf) -> float:
        return float(self.users * self.part @ np.minimum(self.size, bound))

    def companions(self, bound: float) -> float:
        """How many other pairs the user of a typical pair keeps."""
        kept = np.minimum(self.size, bound)
        return float(self.part @ (kept * (kept - 1)) / max(self.part @ kept, 1e-12))
