"""How many rows each item has, and the sum of their values.

A user with m rows of an item reports one cell: the item at a *level* near m. Between two levels
they round at random, so that the level is m on average. They move as many cells as for a frequency,
and the server decides afterwards up to which level there is anything but noise to add up.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.domain import Domain
from fedfreq.protocols.base import Estimate
from fedfreq.protocols.measurements import Measured
from fedfreq.statistic.answer import Answer
from fedfreq.statistic.base import Statistic, numbered, pairs_in
from fedfreq.users import Users

# Close levels leave little to round, and each level that is added up brings its noise.
LEVELS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1024, 4096, 16384, 65536])


class Total(Statistic):
    tiers = len(LEVELS)

    def counted(self, domain: Domain) -> Domain:
        return _counted(domain)

    def cells(self, domain: Domain) -> int:
        return len(LEVELS)

    def contributions(self, users: Users, domain: Domain, rng: np.random.Generator) -> Users:
        """One row, drawn at random, gives the value. A user's tier is their highest level."""
        first, rows = pairs_in(users)
        place = np.interp(rows, LEVELS, np.arange(len(LEVELS))) + rng.random(len(rows))
        level = place.astype(np.int64).clip(0, len(LEVELS) - 1)
        drawn = np.zeros(len(users.item), bool)
        drawn[first + rng.integers(rows)] = True
        pairs, tier = users.having(drawn), np.zeros(len(users), np.int64)
        np.maximum.at(tier, pairs.owner, level)
        return replace(pairs, item=pairs.item * len(LEVELS) + level, tier=tier)

    def answer(
        self,
        estimate: Callable[[], Estimate],
        measure: Callable[[], Measured],
        domain: Domain,
        one_row_each: bool,
        levels: Sequence[float],
    ) -> Answer:
        from fedfreq.statistic.totalling import totals

        return totals(measure(), domain, LEVELS[: 1 if one_row_each else None], len(LEVELS))

    def truth(
        self, rows: Users, size: int, domain: Domain, levels: Sequence[float]
    ) -> dict[str, Floats]:
        weight = np.ones(len(rows.item)) if rows.count is None else rows.count[rows.owner]
        truth = {"total": np.bincount(rows.item, weight, size).astype(float)}
        if rows.value is not None:
            value = domain.unscale(rows.value, rows.item % len(domain))
            value = value if rows.missing is None else np.where(rows.missing, 0, value)
            truth["sum"] = np.bincount(rows.item, weight * value, size).astype(float)
        return truth


@lru_cache(maxsize=1)
def _counted(domain: Domain) -> Domain:
    return numbered(domain, len(LEVELS)).with_range((-1, 1) if domain.has_values else None)
