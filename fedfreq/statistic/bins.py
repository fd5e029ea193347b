"""The public bins of a distribution, which follow from the ranges alone.

Edges are round numbers. They crowd toward 0, so that a bin is a small part of the values in it
however generous the range is. Each edge has a bin of its own for values that equal it, which keeps
ratings and other round values exact. Runs of these fine bins form blocks, which are counted too:
a sum of many bins then needs the noise of few cells.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.domain import MAX_ITEMS, Domain

_STRETCHES = (1, 2, 5, 10)  # of each decade
_MOST_DECADES = 9


@dataclass(frozen=True)
class Resolution:
    """``steps`` are in hundredths of a decade's start, for each of its stretches.

    The edges cover so many ``decades`` below the range's far end, or more to come down to 1. No bin
    is wider than the range over ``parts``. It serves while a query has at most ``cells`` in all.
    """

    steps: tuple[int, int, int]
    decades: int
    parts: int
    cells: int

    def edges(self, low: float, high: float) -> Floats:
        far, widest = math.log10(max(-low, high)), (high - low) / self.parts
        power = math.floor(math.log10(widest))
        cap = max(step for step in (1, 2, 5) if step == 1 or step * 10.0**power <= widest), power
        top = math.floor(far)
        found = {low, high, 0.0}
        for decade in range(max(min(top - self.decades + 1, 0), top - _MOST_DECADES), top + 1):
            for start, stop, step in zip(_STRETCHES, _STRETCHES[1:], self.steps, strict=False):
                step, power = min((step, decade - 2), cap, key=lambda s: math.log10(s[0]) + s[1])
                for sign, near, end in ((1, low, high), (-1, -high, -low)):
                    near = max(near, float(f"{start}e{decade}"))
                    if near <= (end := min(end, float(f"{stop}e{decade}"))):
                        first, last = (round(x / float(f"{step}e{power}")) for x in (near, end))
                        found |= {
                            sign * float(f"{n * step}e{power}") for n in range(first, last + 1)
                        }
        return np.array(sorted(edge for edge in found if low <= edge <= high))


# Where there are many items, each has few users, for whom finer bins would show only noise.
RESOLUTIONS = (
    Resolution((2, 5, 10), 6, 100, 50_000),
    Resolution((10, 25, 50), 5, 25, 500_000),
    Resolution((50, 50, 100), 3, 8, MAX_ITEMS),
)


@dataclass(frozen=True, eq=False)
class Bins:
    """Item i has the ``edges[kind[i]]``, in the user's units.

    Its fine bins are: below the range, the first edge, between that and the next, and so on to the
    last edge, and above the range. Its cells are those bins, filled up to ``blocks`` x ``span``;
    then the blocks; then one for holders without a value.
    """

    edges: tuple[Floats, ...]
    kind: Ints

    @classmethod
    @lru_cache(maxsize=1)
    def of(cls, domain: Domain) -> Self:
        """The finest that fit. If none does, they are cut short, and too many for any query."""
        assert domain.ranges is not None
        ranges, kind = np.unique(domain.ranges, axis=0, return_inverse=True)
        rows = (domain.groups or 1) * len(domain)
        for resolution in RESOLUTIONS:
            edges: list[Floats] = []
            for low, high in ranges.tolist():
                edges.append(resolution.edges(low, high))
                if 2 * len(edges[-1]) * rows > resolution.cells:
                    break
            else:
                break
        return cls(tuple(edges), kind.ravel())

    @cached_property
    def span(self) -> int:
        """Fine bins in a block."""
        return math.ceil(math.sqrt(self._fine))

    @cached_property
    def blocks(self) -> int:
        return math.ceil(self._fine / self.span)

    @property
    def cells(self) -> int:
        return self.blocks * (self.span + 1) + 1

    def ends(self, kind: int) -> tuple[Floats, Floats]:
        """(blocks x span,) the lower and the upper end of each fine bin."""
        edges = self.edges[kind].repeat(2)
        edges = np.pad(edges, (1, self.blocks * self.span - len(edges)), "edge")
        return edges[:-1], edges[1:]

    @cached_property
    def _fine(self) -> int:
        return 2 * max(map(len, self.edges)) + 1
