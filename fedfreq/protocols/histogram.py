"""A noised contribution histogram: how many users hold how many items."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedfreq.arrays import Floats, Ints

# Scores at which a run of 1, 2, 4 or 8 bins stands out. Laplace noise passes one of them, anywhere
# in the histogram, about once in 1,000; a false far bin would multiply the noise of a whole query.
_RUNS = {1: 6.5, 2: 5.5, 4: 4.7, 8: 4.3}
_NEXT = 2.2  # the score for a bin beside one that stands out, where users are to be expected
_Z = 2.1  # one-sided 97.5%, for Laplace noise too


@dataclass(frozen=True, eq=False)
class Histogram:
    """Bin j has the ``users[j]`` who hold over ``tops[j - 1]`` items, and at most ``tops[j]``.

    ``sd`` is the noise in each bin.
    """

    tops: Ints
    users: Floats
    sd: float = 0.0

    @classmethod
    def within(cls, domain_size: int, tops: Ints, users: Floats, sd: float) -> Self:
        """Without the bins that nobody can be in, and ending at the size of the domain."""
        bins = min(int(np.searchsorted(tops, domain_size)) + 1, len(tops))
        return cls(np.append(tops[: bins - 1], domain_size), users[:bins], sd)

    @property
    def bottoms(self) -> Ints:
        return np.append(1, self.tops[:-1] + 1)

    @property
    def typical(self) -> Floats:
        return np.asarray(np.sqrt(self.bottoms * self.tops))

    def pairs(self, bound: float = math.inf) -> float:
        """About how many pairs the users hold, counting at most ``bound`` of each."""
        return float(self.users @ np.minimum(self.typical, bound))

    def denoised(self) -> Self:
        """With 0 in the bins that do not stand out. They may hold users all the same."""
        seen = np.zeros(len(self.users), bool)
        for length, score in _RUNS.items():
            if length <= len(seen):
                run = np.ones(length)
                sums = np.convolve(np.where(seen, 0, self.users), run, "valid")
                seen |= np.convolve(sums > score * self.sd * math.sqrt(length), run) > 0
            for order in (range(len(seen)), range(len(seen) - 1, -1, -1)):
                beside = order[0] == 0  # users of one item are always to be expected
                for j in order:
                    beside = seen[j] = seen[j] or (beside and self.users[j] > _NEXT * self.sd)
        return replace(self, users=np.where(seen, self.users, 0).clip(0))

    def fewest(self) -> Floats:
        """(bins,) users who are surely there."""
        return np.asarray((self.denoised().users - _Z * self.sd).clip(0))

    def most(self, users: float, from_top: bool) -> Floats:
        """(bins,) as many of the ``users`` as may be, in the smallest bins or in the largest.

        It bounds the number of users up to each size, or from each size on.
        """
        step = -1 if from_top else 1
        error = _Z * self.sd * np.sqrt(np.arange(1, len(self.users) + 1))
        running = np.maximum.accumulate(self.users[::step].cumsum() + error).clip(0, users)
        return np.diff(running, prepend=0)[::step]
