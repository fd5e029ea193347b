"""The bound on each user's contributions: its option, and the histogram that shows its cost."""

import math
from dataclasses import dataclass

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.option import Option

MAX_BOUND = 4096
MAX_ITEMS = Option(int, None, "Most items that one user contributes.", low=1, high=MAX_BOUND)
TOPS = np.array([1, 2, *(step << power for power in range(11) for step in (3, 4)), 8192])


def candidates(domain_size: int) -> list[int]:
    """The bounds worth trying."""
    return sorted({min(int(top), domain_size, MAX_BOUND) for top in TOPS})


@dataclass(frozen=True, eq=False)
class Histogram:
    """Bin j has the ``users[j]`` who hold over ``tops[j - 1]`` items, and at most ``tops[j]``."""

    tops: Ints
    users: Floats

    @property
    def bottoms(self) -> Ints:
        return np.append(1, self.tops[:-1] + 1)

    @property
    def typical(self) -> Floats:
        return np.asarray(np.sqrt(self.bottoms * self.tops))

    def pairs(self, bound: float = math.inf) -> float:
        """About how many pairs the users hold, counting at most ``bound`` of each."""
        return float(self.users @ np.minimum(self.typical, bound))

    def left_out(self, bound: int) -> float | None:
        """The share of pairs past the bound. The users in its own bin may all be within it."""
        over = np.where(bound < self.bottoms, self.typical - bound, 0)
        return float(self.users @ over) / self.pairs() if self.pairs() else None
