"""From the scores of two neighbours' releases to a lower bound on epsilon.

Under (epsilon, delta)-privacy no test has TPR > exp(epsilon) FPR + delta. So with a lower limit on
one rate and an upper limit on the other, epsilon is at least ln((TPR - delta) / FPR). The limits
are Clopper and Pearson's, joined by the union bound, so the two sides may share their noise.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from fedfreq.arrays import TINY, Floats

BATCH = 500  # users who are encoded in one call, where their reports can be told apart again
_THRESHOLDS = 500
_CAUTION = 1e-3  # the risk at which tests are compared, so that a lucky rare event does not win


def lower_bound(
    true: ArrayLike, false: ArrayLike, trials: float, delta: float, risk: float
) -> Floats:
    """From ``true`` and ``false`` positives in ``trials`` each. It errs with at most ``risk``."""
    true, false = np.asarray(true, float), np.asarray(false, float)
    least = betaincinv(np.maximum(true, TINY), trials - true + 1, risk / 2)
    most = betaincinv(false + 1, np.maximum(trials - false, TINY), 1 - risk / 2)
    return np.asarray(np.log(np.maximum((least - delta) / most, 1)))


@dataclass(frozen=True)
class Threshold:
    """A test, which says "the first neighbour" where a score is at least ``level``.

    If ``swapped``, it says "the second" where a score is at most -``level``.
    """

    level: float
    swapped: bool
    promise: float

    @classmethod
    def best(cls, scores: Floats, delta: float) -> Self:
        """The test whose bound, its ``promise``, is highest on these (2, trials) scores."""
        trials, found = scores.shape[1], []
        ranks = np.unique(np.geomspace(1, trials, _THRESHOLDS).astype(int))
        rising = np.sort(scores)
        for swapped, sides in ((False, rising), (True, -rising[::-1, ::-1])):
            levels = sides[0][-ranks]
            true, false = (trials - np.searchsorted(side, levels) for side in sides)
            bounds = lower_bound(true, false, trials, delta, _CAUTION)
            best = len(bounds) - 1 - int(bounds[::-1].argmax())  # of equals, the commonest event
            found.append(cls(float(levels[best]), swapped, float(bounds[best])))
        return max(found, key=lambda test: test.promise)

    def positives(self, scores: Floats) -> Floats:
        """(2, batches) true and false positives in each BATCH of the (2, trials) scores."""
        sides = -scores[::-1] if self.swapped else scores
        return np.asarray((sides >= self.level).reshape(2, -1, BATCH).sum(axis=2), float)


def design_effect(positives: Floats) -> float:
    """How many times more the (2, batches) counts vary than those of independent trials would.

    Dividing trials and positives by it keeps the limits about right for an encoder whose users
    share coins within a batch.
    """
    mean = positives.mean(axis=1)
    return max(
        float((positives.var(axis=1) / np.maximum(mean * (1 - mean / BATCH), TINY)).max()), 1
    )
