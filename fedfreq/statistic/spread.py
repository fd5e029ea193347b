"""Quantiles, moments and shares of some distributions that have the same bins.

Intervals assume no shape. They rest on the plain measurements of all bins, on where a value can be
within its bin, and on the users whom the contribution bound took having any values at all.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedfreq.arrays import TINY, Floats, Ints
from fedfreq.protocols.sketch.prior import Z95
from fedfreq.protocols.tails import MISS, Tails
from fedfreq.statistic.shapes import joined, likeliest

_ROUNDING = 1e-9  # of a user


@dataclass(frozen=True, eq=False)
class Spread:
    """Each method gives (3, rows, ...): estimates, NaN where nobody was seen, and their 95% ends.

    fine, variance: (rows, blocks, span) the fine bins' measurements; 0 for bins that do not exist
    block, block_variance: (rows, blocks) those of the blocks' own cells
    lower, upper:   (blocks x span,) the ends of the fine bins
    lost:           (rows,) the most holders that the bound took
    drawn:          the share of a sample's variance that is in the counts, from 0 to 1
    """

    fine: Floats
    variance: Floats
    block: Floats
    block_variance: Floats
    lower: Floats
    upper: Floats
    lost: Floats
    drawn: float
    tails: Tails

    @cached_property
    def likely(self) -> Floats:
        """(rows, bins)."""
        width = (self.upper - self.lower).reshape(self.fine.shape[1:])
        found = likeliest(self.fine, self.variance, *self._blocks, width, self.tails)
        return found.reshape(len(found), -1)

    @cached_property
    def holders(self) -> tuple[Floats, Floats]:
        """(rows,) the plain measurement of those with a value, and its variance."""
        return self._blocks[0].sum(axis=1), self._blocks[1].sum(axis=1)

    def quantiles(self, levels: Sequence[float]) -> Floats:
        rows, running = np.arange(len(self.fine)), self.likely.cumsum(axis=1)
        found = np.empty((3, len(rows), len(levels)))
        for at, level in enumerate(levels):
            wanted = level * running[:, -1]
            place = (running >= wanted[:, None] - _ROUNDING).argmax(axis=1)
            part = 1 - (running[rows, place] - wanted) / self.likely[rows, place].clip(TINY)
            value = self.lower[place] + part.clip(0, 1) * (self.upper - self.lower)[place]
            # A bin may hold the quantile if enough users can be at or below it, and few before it.
            surplus, error = self._surplus(level)
            reached = surplus + error + (1 - level) * self.lost[:, None] >= -_ROUNDING
            passed = surplus - error - level * self.lost[:, None] >= -_ROUNDING
            reached[:, -1] = passed[:, -1] = True
            first = reached[:, 1:].argmax(axis=1)
            last = (len(self.lower) - (~passed)[:, ::-1].argmax(axis=1)).clip(
                first, len(self.lower) - 1
            )
            found[:, :, at] = value, self.lower[first], self.upper[last]
        return self._finished(found, self.lower[0], self.upper[-1])

    def mean_and_sd(self) -> tuple[Floats, Floats]:
        middle, (start, stop) = (self.lower + self.upper) / 2, (self.lower[0], self.upper[-1])
        share = self.likely / self.likely.sum(axis=1, keepdims=True).clip(TINY)
        mean = share @ middle
        gap = np.abs(middle - mean[:, None])
        half = (self.upper - self.lower) / 2
        square = (share * (gap**2 + half**2 / 3)).sum(axis=1)
        far = np.maximum(mean - start, stop - mean)
        low = self._average(self.lower + 0 * gap, start, -1)
        high = self._average(self.upper + 0 * gap, stop, 1)
        # A lower limit needs only the blocks in use: users elsewhere would add to the spread.
        seen = self.likely.reshape(self.fine.shape).any(axis=-1).repeat(self.fine.shape[-1], axis=1)
        least = self._average((gap - half).clip(0) ** 2 * seen, 0, -1)
        shift = np.maximum(
            mean - self._average(np.where(seen, self.lower, mean[:, None]), start, -1),
            self._average(np.where(seen, self.upper, mean[:, None]), stop, 1) - mean,
        )
        most = self._average((gap + half) ** 2, far**2, 1)
        sd = np.sqrt(np.stack([square, least - shift**2, most]).clip(0))
        return (
            self._finished(np.stack([mean, low, high]), start, stop),
            self._finished(sd, 0, (stop - start) / 2),
        )

    def shares(self, cuts: Ints) -> Floats:
        """Of the runs of fine bins that begin at the ``cuts``."""
        inside = np.searchsorted(cuts, np.arange(len(self.lower)), "right") - 1
        likely = np.add.reduceat(self.likely, cuts, axis=1)
        found = np.empty((3, *likely.shape))
        found[0] = likely / likely.sum(axis=1, keepdims=True).clip(TINY)
        for at in range(len(cuts)):
            marked = np.broadcast_to((inside == at).astype(float), self.likely.shape)
            found[1:, :, at] = self._average(marked, 0, -1), self._average(marked, 1, 1)
        return self._finished(found, 0, 1)

    def rows(self, which: Ints) -> "Spread":
        """Some of the rows, which keep what they learned from the others."""
        names = "fine", "variance", "block", "block_variance", "lost"
        some = replace(self, **{name: getattr(self, name)[which] for name in names})
        some.__dict__["likely"] = self.likely[which]
        return some

    @cached_property
    def _blocks(self) -> tuple[Floats, Floats]:
        return joined(self.fine, self.variance, self.block, self.block_variance)

    @cached_property
    def _both(self) -> Floats:
        """(rows, blocks, 1) the variance of the gap between a block's two measurements."""
        return np.asarray(self.variance.sum(axis=-1) + self.block_variance + TINY)[..., None]

    @cached_property
    def _plain(self) -> Floats:
        """(rows, blocks, span) the least-squares counts, which add up to their blocks'."""
        gap = (self.block - self.fine.sum(axis=-1))[..., None]
        return np.asarray(self.fine + gap * self.variance / self._both)

    def _average(self, value: Floats, worst: Floats | float, side: int) -> Floats:
        """(rows,) one end of the interval for the users' average of a (rows, bins) ``value``.

        It is Fieller's limit for a ratio. Those whom the bound took have the ``worst`` value.
        """
        origin = value.min(axis=1)  # squares of values far from 0 would lose their differences
        value, worst = value - origin[:, None], worst - origin
        (users, noise), shaped = self.holders, value.reshape(self.fine.shape)
        weighted, whole = (shaped * self.variance).sum(axis=-1), self.variance.sum(axis=-1)
        own = (shaped**2 * self.variance).sum(axis=(1, 2)) - (weighted**2 / self._both[..., 0]).sum(
            1
        )
        shared = (weighted * (1 - whole / self._both[..., 0])).sum(axis=1)
        # Count two users more, so that a bin which a sample missed is not taken to be empty.
        seen = self.drawn * (self.likely + 2 / value.shape[1])
        own, shared, noise = (
            own + (seen * value**2).sum(1),
            shared + (seen * value).sum(1),
            noise + seen.sum(1),
        )
        total, users = (
            (self._plain * shaped).sum(axis=(1, 2)) + self.lost * worst,
            users + self.lost,
        )
        a, b = users**2 - self._z**2 * noise, total * users - self._z**2 * shared
        root = np.sqrt((b**2 - a * (total**2 - self._z**2 * own)).clip(0))
        return np.where(
            (a > 0) & (users > 0), origin + (b + side * root) / a.clip(TINY), side * np.inf
        )

    def _surplus(self, level: float) -> tuple[Floats, Floats]:
        """(rows, bins + 1) the users before each bin less ``level`` of all, and its error."""
        rows, (users, _), block_variance = len(self.fine), self.holders, self._blocks[1][..., None]
        before = block_variance.cumsum(axis=1) - block_variance
        after = block_variance.sum(axis=1, keepdims=True) - before - block_variance
        part, whole = self.variance.cumsum(axis=-1), self.variance.sum(axis=-1, keepdims=True)
        within = (1 - level) ** 2 * part + level**2 * (whole - part)
        within -= (part - level * whole) ** 2 / self._both
        variance = ((1 - level) ** 2 * before + within + level**2 * after).reshape(rows, -1)
        variance = np.hstack([level**2 * self.holders[1][:, None], variance])
        variance += (self.drawn * level * (1 - level) * self.likely.sum(axis=1))[:, None]
        running = np.pad(self._plain.reshape(rows, -1).cumsum(axis=1), ((0, 0), (1, 0)))
        return running - level * users[:, None], self._z * np.sqrt(variance.clip(0))

    @cached_property
    def _z(self) -> float:
        return max(float(self.tails.score(MISS)), Z95)

    def _finished(self, found: Floats, least: float, most: float) -> Floats:
        """Within the limits, and with each interval around its estimate."""
        found = found.clip(least, most)
        found[0, ~self.likely.any(axis=1)] = np.nan
        found[1:] = np.nanmin(found, axis=0), np.nanmax(found, axis=0)
        return found
