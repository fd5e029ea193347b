"""The few noised cells before a sketch's table, which show what the table leaves out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.protocols.base import RoundSum
from fedfreq.protocols.bounding import TOPS, Histogram
from fedfreq.protocols.sketch.mechanism import (
    CLIPPED,
    OUTSIDE,
    SIZES,
    USERS,
    CountSketch,
    counter_cells,
)

_BINS = Histogram(TOPS, np.zeros(len(TOPS)))
SIZE_TOPS, SIZE_BOTTOMS, TYPICAL_SIZES = TOPS, _BINS.bottoms, _BINS.typical
_NOTABLE = 0.05


@dataclass(frozen=True, eq=False)
class Counters:
    """The tallies of some rounds, added up. Each ``*_sd`` is the noise in one such number.

    sizes: (bins,) users in each size bin; None if the rounds did not ask
    """

    users: float
    users_sd: float
    outside: float
    clipped: float
    flags_sd: float
    sizes: Floats | None
    sizes_sd: float
    bound: int
    values: bool

    @classmethod
    def of(cls, sums: Sequence[RoundSum[CountSketch]]) -> Self:
        last = sums[-1].protocol
        sizes = all(s.protocol.sizes for s in sums)
        total = np.sum([s.total[: counter_cells(sizes)] for s in sums], axis=0, dtype=float)

        def sd(name: str) -> float:
            return math.sqrt(sum(getattr(s.protocol, name) * s.variance_inflation for s in sums))

        return cls(
            users=max(float(total[USERS]), 1.0),
            users_sd=sd("users_variance"),
            outside=float(total[OUTSIDE]),
            clipped=float(total[CLIPPED]),
            flags_sd=sd("flags_variance"),
            sizes=total[SIZES:] if sizes else None,
            sizes_sd=sd("sizes_variance"),
            bound=last.bound,
            values=last.values,
        )

    def believed_sizes(self) -> Floats:
        """(bins,) ``sizes`` up to the last bin that stands out from the noise, and one more.

        Noise in a far bin would otherwise pass for thousands of pairs.
        """
        assert self.sizes is not None
        clear = np.flatnonzero(self.sizes > 4 * self.sizes_sd)
        believed = np.maximum(self.sizes, 0)
        if len(clear) and clear[-1] == 0:
            believed[1] *= believed[1] > 2 * self.sizes_sd
        believed[clear[-1] + 2 if len(clear) else 0 :] = 0
        return believed

    def pairs(self, bound: float = math.inf) -> float:
        """About how many pairs the users hold, counting at most ``bound`` of each."""
        return Histogram(TOPS, self.believed_sizes()).pairs(bound)

    def pairs_left_out(self) -> float | None:
        """The share of pairs that the cap dropped; None where the noise hides it."""
        if self.sizes is None:
            return 0.0
        return Histogram(TOPS, self.believed_sizes()).left_out(self.bound)

    def facts(self) -> dict[str, Any]:
        facts = {
            "pairs_left_out": self.pairs_left_out(),
            "outside_share": self._share(self.outside),
        }
        return facts | ({"clipped_share": self._share(self.clipped)} if self.values else {})

    def warnings(self) -> tuple[str, ...]:
        found = []
        if self.users < 4 * self.users_sd:
            found.append("There are too few users to stand out from the noise at this epsilon.")
        if self._notable(self.outside):
            share = self._share(self.outside)
            found.append(f"About {share:.0%} of the rows are outside the domain: check the list.")
        if self.values and self._notable(self.clipped):
            share = self._share(self.clipped)
            found.append(f"About {share:.0%} of the values were clipped: check the range.")
        return tuple(found)

    def _share(self, flagged: float) -> float:
        return min(max(flagged / self.users, 0.0), 1.0)

    def _notable(self, flagged: float) -> bool:
        return flagged > max(_NOTABLE * self.users, 3 * self.flags_sd)
