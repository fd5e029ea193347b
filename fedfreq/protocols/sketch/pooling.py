"""A random-effects model of a count that is split among separately measured rounds.

Round m holds the share p_m of the count, give or take an error of variance p_m x scatter, and these
errors add up to 0. Users assigned at random give a scatter equal to the count.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedfreq.arrays import Floats, Ints

_LARGE = 4  # drift is learned from counts this many deviations, and as many users, above 0
_MAX_WEIGHT = 10  # times the median weight, so that the largest counts do not decide alone
_SIGNIFICANT = 2  # standard errors taken off each estimate, so that noise is not read as drift


@dataclass(frozen=True, eq=False)
class Measurements:
    """Measurements in information form, which adds up: 1 / variance, and measurement / variance."""

    precision: Floats
    weighted: Floats


@dataclass(frozen=True, eq=False)
class Parts:
    """Each round's terms in the pooled estimate of whole counts. They add up over rounds.

    held:      the round's share, shrunk as far as its own measurement explains its scatter
    precision: over the sum of ``held``, the precision of the whole count
    weighted:  over the sum of ``precision``, the measurement of the whole count
    """

    held: Floats
    precision: Floats
    weighted: Floats

    @classmethod
    def of(cls, share: Floats, scatter: Floats, measured: Measurements) -> Self:
        shared = share * measured.precision
        held = share / (1 + scatter * shared)
        return cls(held, held * shared, held * measured.weighted)

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.held + other.held, self.precision + other.precision, self.weighted + other.weighted
        )

    def whole(self) -> Self:
        """Add up (rounds, counts) arrays."""
        return type(self)(self.held.sum(0), self.precision.sum(0), self.weighted.sum(0))

    def others(self, rounds: Ints) -> Self:
        """For each of ``rounds``, the sum of all the other rounds in (rounds, counts) arrays."""
        terms = (self.held, self.precision, self.weighted)
        return type(self)(*((term.sum(0) - term)[rounds] for term in terms))

    def measurement(self) -> tuple[Floats, Floats]:
        """Of a whole: the best linear unbiased estimate of the count, and its variance."""
        return self.weighted / self.precision, self.held / self.precision

    def given(
        self, whole: Self, mean: Floats, variance: Floats, scatter: Floats
    ) -> tuple[Floats, Floats]:
        """The mean and variance of the round's own count, given those of the whole."""
        portion = self.held / whole.held
        surplus = self.weighted - portion * whole.weighted
        return (
            portion * mean + scatter * surplus,
            portion**2 * variance + scatter * self.held * (1 - portion),
        )


class Drift:
    """How much more counts scatter among rounds than chance explains.

    common: the scatter that all counts have, over their square; 1 if each is in a single round
    own:    (slots,) what a count shows beyond that
    """

    def __init__(self, slots: int) -> None:
        self.common = 0.0
        self.own = np.zeros(slots)

    def scatter(self, mean: Floats, variance: Floats, slots: Ints | slice = slice(None)) -> Floats:
        return np.asarray(mean.clip(0) + self.common * (mean**2 + variance) + self.own[slots])

    def learn(
        self, slots: Ints, share: Floats, scatter: Floats, rounds: Measurements, step: float
    ) -> None:
        """Take a damped step toward the significant scatter in (rounds, slots) measurements."""
        count, variance = Parts.of(share, scatter, rounds).whole().measurement()
        large = count > _LARGE * np.sqrt(variance) + _LARGE
        self.own *= 1 - step
        self.common *= 1 - step
        if not large.any():
            return
        count, noise = count[large], 1 / rounds.precision[:, large]
        gap = rounds.weighted[:, large] * noise - share * count
        # One step of Fisher scoring for a variance component.
        weight = share / (share * scatter[large] + noise) ** 2
        information = (weight * share * (1 - share)).sum(0)
        excess = (weight * (gap**2 - (1 - share) * noise)).sum(0) / information - count
        error = np.sqrt(2 / information)

        trust = (count**2 / error) ** 2
        trust = np.minimum(trust, _MAX_WEIGHT * np.median(trust))
        common = trust @ (excess / count**2) - _SIGNIFICANT * np.linalg.norm(
            trust * error / count**2
        )
        self.common += step * float(np.clip(common / trust.sum(), 0, 1))
        own = excess - self.common * count**2 - _SIGNIFICANT * error
        self.own[slots[large]] += step * own.clip(0, count**2)
