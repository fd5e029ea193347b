"""Skellam noise: a difference of two Poisson draws. Sums of it are Skellam again."""

import math

import numpy as np

from fedfreq.arrays import Floats, Ints


def skellam(variance: Floats, rng: np.random.Generator) -> Ints:
    """Draw independent noise with the (cells,) variances."""
    cells = len(variance)
    common = float(variance.min())
    if common > 2:
        return np.asarray(rng.poisson(variance / 2) - rng.poisson(variance / 2))
    # One node's share is mostly zeros. Scattering a Poisson number of units uniformly gives each
    # cell an independent Poisson count, for far fewer draws.
    units = np.bincount(rng.integers(2 * cells, size=rng.poisson(common * cells)), None, 2 * cells)
    noise = units[:cells] - units[cells:]
    wider = np.flatnonzero(variance > common)
    extra = rng.poisson((variance[wider] - common) / 2, (2, len(wider)))
    noise[wider] += extra[0] - extra[1]
    return noise


def tail(variance: float, chance: float) -> int:
    """A size that the noise passes with at most ``chance``, by Bernstein's inequality."""
    if not variance:
        return 0
    log = math.log(2 / chance)
    return math.ceil(log / 3 + math.sqrt(log**2 / 9 + 2 * variance * log))
