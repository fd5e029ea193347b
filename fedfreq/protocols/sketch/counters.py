"""The few noised cells before a sketch's table, which show what the table leaves out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.protocols.base import RoundSum
from fedfreq.users import Users

if TYPE_CHECKING:
    from fedfreq.protocols.sketch.protocol import Sketch

USERS, OUTSIDE, CLIPPED, SIZES = range(4)

# Size bin j counts the users with more than SIZE_TOPS[j - 1] and at most SIZE_TOPS[j] items. The
# last bin has no top.
SIZE_TOPS = np.array([1, 2, *(step << power for power in range(11) for step in (3, 4)), 8192])
SIZE_BOTTOMS = np.concatenate(([1], SIZE_TOPS[:-1] + 1))
TYPICAL_SIZES = np.sqrt(SIZE_BOTTOMS * SIZE_TOPS)
_NOTABLE = 0.05


def cells(sizes: bool) -> int:
    return SIZES + (len(SIZE_TOPS) if sizes else 0)


def encode(users: Users, sizes: bool, values: bool, rng: np.random.Generator) -> Ints:
    """A user raises each flag with the share of their own rows that it concerns."""
    vector = np.zeros(cells(sizes), np.int64)
    vector[USERS] = len(users)
    if users.outside.any():
        draw = rng.random(len(users)) * (users.sizes + users.outside)
        vector[OUTSIDE] = np.count_nonzero(draw < users.outside)
    if values and users.clipped is not None and users.clipped.any():
        clipped = np.bincount(users.owner[users.clipped], minlength=len(users))
        vector[CLIPPED] = np.count_nonzero(rng.random(len(users)) * users.sizes < clipped)
    if sizes:
        bins = np.searchsorted(SIZE_TOPS[:-1], users.sizes[users.sizes > 0])
        vector[SIZES:] = np.bincount(bins, minlength=len(SIZE_TOPS))
    return vector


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
    def of(cls, sums: Sequence[RoundSum[Sketch]]) -> Counters:
        last = sums[-1].protocol
        sizes = all(s.protocol.sizes for s in sums)
        total = np.sum([s.total[: cells(sizes)] for s in sums], axis=0, dtype=float)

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
        return float(self.believed_sizes() @ np.minimum(TYPICAL_SIZES, bound))

    def pairs_left_out(self) -> float | None:
        """The share of pairs that the cap dropped; None where the noise hides it."""
        if self.sizes is None:
            return 0.0
        # Users in the bin that holds the cap may all be within it, so they show no loss.
        over = np.where(self.bound < SIZE_BOTTOMS, TYPICAL_SIZES - self.bound, 0)
        return float(self.believed_sizes() @ over) / self.pairs() if self.pairs() else None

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
