"""The largest error of a Bayesian estimator, given how sharply each count is measured."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import gammaln, ndtr

from fedfreq.arrays import TINY, Floats
from fedfreq.protocols.tails import NORMAL, Tails

_WHOLE = 12  # counts below this are modelled one by one
_GROWTH, _BLUR = 1.2, 0.11  # larger ones in steps of this ratio, each this wide, as the prior has
_REACH = 4 * _WHOLE  # a Poisson count with a mean under _WHOLE stays below this
_NEGLIGIBLE = 1e-3  # of a user, or of an item
_LEAST_VARIANCE = 1e-3  # keeps an exact measurement's weights finite
_PRECISION = 1.003  # the search for a limit stops within this ratio
_LOG_FLOOR = -50  # guards against underflow
_SCORES = np.linspace(-6, 6, 37)
CHANCES = np.exp(-(_SCORES**2) / 2) / np.exp(-(_SCORES**2) / 2).sum()


def least_limit(within: Callable[[float], Any], chance: float, users: float) -> float:
    """The least error in frequency at which the rising function ``within`` reaches ``chance``."""
    if within(0) >= chance:
        return 0.0
    low, high = _NEGLIGIBLE / users, 1.0
    while high > _PRECISION * low:
        limit = math.sqrt(low * high)
        low, high = (low, limit) if within(limit) >= chance else (limit, high)
    return high


@dataclass(frozen=True, eq=False)
class CountDistribution:
    """(counts,) the counts that occur, how many items have each, and its blur in the prior."""

    count: Floats
    items: Floats
    blur: Floats

    @classmethod
    def of(cls, expected: Floats, items: Floats, domain_size: int) -> Self:
        """From (levels,) expected counts, about which real ones scatter as Poisson numbers."""
        whole, small = np.arange(float(_REACH)), expected < _WHOLE
        rate = np.maximum(expected[small, None], TINY)
        poisson = items[small] @ np.exp(whole * np.log(rate) - rate - gammaln(whole + 1))
        poisson[0] = max(domain_size - poisson[1:].sum() - items[~small].sum(), _NEGLIGIBLE)
        count, items = np.append(whole, expected[~small]), np.append(poisson, items[~small])
        steps = np.log(np.maximum(count / _WHOLE, 1)) / math.log(_GROWTH)
        level = np.rint(np.minimum(count, _WHOLE) + steps).astype(np.int64)
        merged = np.bincount(level, items).astype(float)
        used = merged > _NEGLIGIBLE
        count = np.bincount(level, items * count)[used] / merged[used]
        return cls(count, merged[used], np.where(count < _WHOLE - 0.5, 0, (_BLUR * count) ** 2))

    def highest(self, items: int) -> Floats:
        """The counts of so many most frequent items."""
        place = np.searchsorted(self.items[::-1].cumsum(), np.arange(items) + 0.5)
        return np.asarray(np.append(self.count[::-1], 0)[place])

    def measured(self, variance: float | Floats, tails: Tails = NORMAL) -> Floats:
        """(counts, scores) the quantiles of each count's measurement."""
        scores = np.sign(_SCORES) * tails.score(ndtr(-np.abs(_SCORES)))
        return np.asarray(self.count[:, None] + np.outer(np.sqrt(variance), scores))

    def errors(self, variance: float | Floats, tails: Tails = NORMAL) -> Floats:
        """(counts, scores) the posterior mean's error, when the measurement's is at that quantile.

        ``variance`` is the measurement's: one for all, or (counts,).
        """
        variance = np.maximum(variance, _LEAST_VARIANCE)
        measured = self.measured(variance, tails)
        gap, total = measured[..., None] - self.count, variance + self.blur
        log = np.log(self.items / np.sqrt(total)) - gap**2 / (2 * total)
        weight = np.exp(np.maximum(log - log.max(axis=-1, keepdims=True), _LOG_FLOOR))
        pull = (weight * gap) @ (variance / total) / weight.sum(axis=-1)
        return np.asarray(measured - pull - self.count[:, None])

    def all_within(
        self, error: Floats, further: Floats | float = 0.0, twins: float = 0.0
    ) -> Callable[[float], float]:
        """The chance that no item's error passes a limit in users, as a function of that limit.

        ``error`` is (counts, scores), and ``further`` the (counts,) variance on top of it.
        ``twins`` is the chance that an item is mistaken for another.
        """
        # Each score stands for those around it, so smooth over the step to the nearer neighbour.
        steps = np.pad(np.abs(np.diff(error)), ((0, 0), (1, 1)), "edge")
        step = np.minimum(steps[:, 1:], steps[:, :-1])
        error, spread = (
            np.abs(error),
            np.sqrt(np.reshape(further, (-1, 1)) + step**2 / 6 + _NEGLIGIBLE**2),
        )

        def chance(limit: float) -> float:
            passes = (ndtr((error - limit) / spread) + ndtr((-error - limit) / spread)) @ CHANCES
            passes += twins * (self.count > 2 * limit)
            return math.exp(self.items @ np.log1p(-np.minimum(passes, 1 - TINY)))

        return chance
