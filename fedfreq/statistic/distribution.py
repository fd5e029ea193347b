"""How each item's values are spread.

A user reports one of their values for each item, drawn at random, so every user weighs the same.
The value raises two cells: its fine bin, and the block that holds the bin (see bins.py).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.protocols.base import Estimate
from fedfreq.protocols.measurements import Measured
from fedfreq.statistic.answer import Answer
from fedfreq.statistic.base import Statistic, numbered, pairs_in
from fedfreq.statistic.bins import Bins
from fedfreq.users import Users

_ROUNDING = 1e-9  # of a user, in a running sum of weights
_LARGEST_END, _LEAST_SPAN = 1e100, 1e-100  # the squares of values must stay ordinary numbers


class Distribution(Statistic):
    copies = 2

    def counted(self, domain: Domain) -> Domain:
        return _prepared(domain)[0]

    def cells(self, domain: Domain) -> int:
        return Bins.of(domain).cells

    def check(self, domain: Domain) -> None:
        if domain.ranges is None:
            raise InputError("--statistic distribution needs values, and their --value-range")
        if (
            np.abs(domain.ranges).max() > _LARGEST_END
            or np.ptp(domain.ranges, 1).min() < _LEAST_SPAN
        ):
            raise InputError("the range is too large or too small for a distribution: rescale it")
        super().check(domain)

    def contributions(self, users: Users, domain: Domain, rng: np.random.Generator) -> Users:
        assert users.value is not None
        assert users.clipped is not None
        bins, (_, edges, offsets) = Bins.of(domain), _prepared(domain)
        row = _draw_rows(users, rng)
        item, value = users.item[row], users.value[row]
        key = bins.kind[item] + 1j * value
        below, upto = (np.searchsorted(edges, key, side) for side in ("left", "right"))
        fine = np.minimum(upto, below + 1) + below - 2 * offsets[bins.kind[item]]
        fine += np.sign(value).astype(np.int64) * users.clipped[row]
        cells = np.stack([fine, bins.blocks * bins.span + fine // bins.span], axis=1)
        used = np.ones(cells.shape, bool)
        if users.missing is not None:
            cells[users.missing[row], 0], used[:, 1] = bins.cells - 1, ~users.missing[row]
        sizes = np.bincount(users.owner[row], used.sum(axis=1), len(users)).astype(np.int64)
        return replace(
            users,
            start=np.append(0, sizes.cumsum()),
            item=(cells + bins.cells * item[:, None])[used],
            outside=self.copies * users.outside,
            value=None,
            clipped=None,
            missing=None,
        )

    def answer(
        self,
        estimate: Callable[[], Estimate],
        measure: Callable[[], Measured],
        domain: Domain,
        one_row_each: bool,
        levels: Sequence[float],
    ) -> Answer:
        from fedfreq.statistic.summaries import distributions

        return distributions(measure(), domain, one_row_each, levels)

    def truth(
        self, rows: Users, size: int, domain: Domain, levels: Sequence[float]
    ) -> dict[str, Floats]:
        """A quantile is the least value that has at least that share at or below it."""
        rows = rows if rows.missing is None else rows.having(~rows.missing)
        assert rows.value is not None
        repeats = pairs_in(rows)[1]
        weight = (1 if rows.count is None else rows.count[rows.owner]) / repeats.repeat(repeats)
        order = rows.value.argsort()  # and then by item, in a third of the time of `lexsort`
        order = order[np.sort(rows.item[order] << 32 | np.arange(len(order))) & 0xFFFFFFFF]
        item, weight = rows.item[order], weight[order]
        value = domain.unscale(rows.value[order], item % len(domain))
        holders = np.bincount(item, weight, size)
        known = np.where(holders > 0, holders, np.nan)
        mean = np.bincount(item, weight * value, size) / known
        variance = np.bincount(item, weight * (value - mean[item]) ** 2, size) / known
        wanted = (holders.cumsum() - holders)[:, None] + np.outer(known, levels)
        place = np.searchsorted(weight.cumsum(), wanted - _ROUNDING * (1 + wanted / 1000))
        return {"sd": np.sqrt(variance), "quantiles": np.append(value, np.nan)[place]}


def _draw_rows(users: Users, rng: np.random.Generator) -> Ints:
    """(pairs,) a row of each user and item: one with a value, if there is one."""
    first, rows = pairs_in(users)
    if users.missing is None:
        return first + rng.integers(rows)
    before = np.append(0, (~users.missing).cumsum())
    valued = before[first + rows] - before[first]
    drawn = np.searchsorted(before, before[first] + rng.integers(valued.clip(1)), "right") - 1
    return np.where(valued > 0, drawn, first)


@lru_cache(maxsize=1)
def _prepared(domain: Domain) -> tuple[Domain, Floats, Ints]:
    """The cells; each kind's scaled edges as (kind + edge i), in order; and where each kind starts.

    Edges are scaled as values are, so a value that equals an edge still does.
    """
    bins = Bins.of(domain)
    lengths = np.array([len(edges) for edges in bins.edges])
    kind = np.arange(len(lengths)).repeat(lengths)
    example = np.unique(bins.kind, return_index=True)[1]
    edges = kind + 1j * domain.scale(np.concatenate(bins.edges), example[kind])
    return numbered(domain, bins.cells), edges, lengths.cumsum() - lengths
