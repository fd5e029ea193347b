"""The distribution of a measurement's error, whose tails may be heavier than normal."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, roots_genlaguerre

from fedfreq.arrays import Bools, Floats

MISS = 0.025  # the chance of missing at either end of an interval
FALSE_DISCOVERIES = 0.03  # 5% is promised; the rest allows for tails known only roughly
_NODES = 8  # of the quadrature; they follow a Laplace tail down to a chance of about 1e-7
_NORMAL, _HEAVIEST = 0.05, 6.0  # the range of excess kurtosis that is told apart
_SCORES = np.linspace(0, 30, 601)
_PASSES = 3  # in which `ranked` narrows down an item's rivals


@dataclass(frozen=True)
class Tails:
    """A normal error whose variance has a gamma distribution with mean 1.

    That is the continuous form of a difference of negative binomials, and of any sum of them. An
    excess ``kurtosis`` of 0 is normal, and 3 is Laplace.
    """

    kurtosis: float = 0.0

    @cached_property
    def mixture(self) -> tuple[Floats, Floats]:
        """(nodes,) variances and their weights."""
        if self.kurtosis < _NORMAL:
            return np.ones(1), np.ones(1)
        shape = 3 / min(self.kurtosis, _HEAVIEST)
        nodes, weights = roots_genlaguerre(_NODES, shape - 1)
        return nodes / shape, weights / weights.sum()

    def above(self, score: Floats) -> Floats:
        """The chance of an error over so many standard deviations."""
        upper = np.exp(np.interp(np.abs(score), _SCORES, np.log(self._upper)))
        return np.where(score < 0, 1 - upper, upper)

    def density(self, score: Floats) -> Floats:
        """In proportion to the chance of an error of about so many standard deviations."""
        steps = np.minimum(np.abs(score), _SCORES[-1]) / _SCORES[1] + 0.5
        return np.asarray(self._density[steps.astype(np.int64)])

    def score(self, chance: Floats | float) -> Floats:
        """The inverse of ``above``, for chances up to a half."""
        return np.asarray(np.interp(-np.log(chance), -np.log(self._upper), _SCORES))

    @cached_property
    def _density(self) -> Floats:
        variances, weights = self.mixture
        return np.asarray(
            np.exp(-(_SCORES[:, None] ** 2) / (2 * variances)) @ (weights / np.sqrt(variances))
        )

    @cached_property
    def _upper(self) -> Floats:
        variances, weights = self.mixture
        return np.asarray(ndtr(-_SCORES[:, None] / np.sqrt(variances)) @ weights + 1e-300)


NORMAL = Tails()


def detected(p_values: Floats) -> Bools:
    """The items that are there, by the step-up rule of Benjamini and Hochberg (1995)."""
    small = np.sort(p_values[p_values <= FALSE_DISCOVERIES])
    passed = small[small <= FALSE_DISCOVERIES * np.arange(1, len(small) + 1) / len(p_values)]
    return np.asarray(p_values <= passed.max(initial=-1))


def ranked(low: Floats, measured: Floats, sd: Floats, tails: Tails = NORMAL) -> Floats:
    """The intervals' ``low`` ends, lowered so that they hold for the highest of many equal items.

    The r-th highest of m gets r/m of the usual chance of a miss (Benjamini and Yekutieli, 2005).
    Only the measurements above an item's lower end are its rivals, so m starts at all and falls.
    """
    at, ordered = np.flatnonzero(low > 0), np.sort(measured)
    rank, end = len(low) - ordered.searchsorted(measured[at]), np.full(len(at), -np.inf)
    for _ in range(_PASSES):
        rivals = len(low) - ordered.searchsorted(end)
        end = measured[at] - sd[at] * tails.score(MISS * rank / rivals)
    lowered = low.copy()
    lowered[at] = np.where(rivals > rank, end.clip(0, low[at]), low[at])
    return lowered
