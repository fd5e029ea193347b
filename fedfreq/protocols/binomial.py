"""The test behind the tampering checks of local protocols."""

import math

import numpy as np
from numpy.typing import ArrayLike

_ROUNDING = 1e-12  # of the chances, which widens their range by as much


def implausible(
    hits: ArrayLike, trials: ArrayLike, low: ArrayLike, high: ArrayLike, chance: float
) -> bool:
    """Whether any count of ``hits`` is too far from what its ``trials`` should give.

    The four broadcast together. Each count must be a sum of independent trials with outcomes from
    0 to 1, whose expectation is on average from ``low`` to ``high``. The answer is then True with
    at most ``chance``: by Hoeffding (1963, Theorem 1), a share s of n trials passes its expectation
    p with at most exp(-n KL(s, p)), and the union bound covers both sides of every count.
    """
    seen, size = np.broadcast_arrays(np.asarray(hits, float), np.asarray(trials, float))
    if ((seen < 0) | (seen > size)).any():
        return True
    share = seen / np.maximum(size, 1)
    nearest = share.clip(np.subtract(low, _ROUNDING), np.add(high, _ROUNDING))
    out = share != nearest
    share, nearest = share[out], nearest[out]
    divergence = sum(
        own * np.log(np.maximum(own, _ROUNDING) / other)
        for own, other in ((share, nearest), (1 - share, 1 - nearest))
    )
    return bool((size[out] * divergence > math.log(2 * max(seen.size, 1) / chance)).any())
