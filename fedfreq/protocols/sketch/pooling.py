"""A count that is split among parts, such as rounds, each of which is measured on its own.

Part m holds the share p_m of the count, give or take an error of variance p_m x scatter, and these
errors add up to 0. Users dealt out at random give a scatter equal to the count.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedfreq.arrays import Floats, Ints


@dataclass(frozen=True, eq=False)
class Parts:
    """What each part says of the whole. Arrays are (parts, counts).

    held:      the share, less what the part's own measurement explains
    precision: the part's term in the precision of the whole
    weighted:  its term in that precision times the measurement of the whole
    """

    held: Floats
    precision: Floats
    weighted: Floats

    @classmethod
    def of(cls, share: Floats, scatter: Floats, precision: Floats, weighted: Floats) -> Self:
        """From each part's ``precision``, and its measurement ``weighted`` by that."""
        shared = share * precision
        held = share / (1 + scatter * shared)
        return cls(held, held * shared, held * weighted)

    def whole(self) -> Self:
        return type(self)(self.held.sum(0), self.precision.sum(0), self.weighted.sum(0))

    def measurement(self) -> tuple[Floats, Floats]:
        """Of a whole: the best linear unbiased estimate of the count, and its variance."""
        return self.weighted / self.precision, self.held / self.precision

    def given(
        self, whole: Self, mean: Floats, variance: Floats, scatter: Floats
    ) -> tuple[Floats, Floats]:
        """Each part's mean and variance, given those of the whole count.

        ``scatter`` is the one expected now, which is small if the count is probably 0.
        """
        portion = self.held / whole.held
        surplus = self.weighted - portion * whole.weighted
        return (
            portion * mean + scatter * surplus,
            portion**2 * variance + scatter * self.held * (1 - portion),
        )


class Drift:
    """How much more counts scatter among rounds than chance explains."""

    def __init__(self, slots: int) -> None:
        self.common = 0.0
        self.own = np.zeros(slots)

    def scatter(self, mean: Floats, variance: Floats, slots: Ints | slice) -> Floats:
        return np.maximum(mean, 0) + self.common * (mean**2 + variance) + self.own[slots]

    def learn(self, slots, share, scatter, precision, weighted):
        _STEP = 0.7
        measured, variance = Parts.of(share, scatter, precision, weighted).whole().measurement()
        large = measured > 5 * np.sqrt(variance) + 5
        self.own *= 1 - _STEP
        if not large.any():
            self.common *= 0.5
            return
        precision, x = precision[:, large], measured[large]
        weight = share / (share * scatter[large] + 1 / precision) ** 2
        gap = weighted[:, large] / precision - share * x
        freedom = 1 - share
        information = (weight * share * freedom).sum(0)
        seen = (weight * (gap**2 - freedom / precision)).sum(0) / information
        w = information * x**4
        w = np.minimum(w, np.median(w) * 10)
        drift = np.clip(w @ ((seen - x) / x**2) / w.sum(), 0, 1)
        self.common += _STEP * (drift - self.common)
        over = seen - x - self.common * x**2 - 2 * np.sqrt(2 / information)
        self.own[slots[large]] += _STEP * np.clip(over, 0, x**2)
