"""Integer noise that nodes can add in shares: a difference of two negative binomials NB(r, p).

The dispersion is 1 / r, from 0 (Skellam) to 1 (discrete Laplace). A share s of the noise has r s
and the same p, so independent shares add up. With variance v and dispersion d, its moment
generating function is (1 - v d (cosh t - 1))^(-s / d).
"""

import math

import numpy as np

from fedfreq.arrays import Floats, Ints

# Keeps r finite. Double precision cannot tell a smaller dispersion from this one.
_LEAST_DISPERSION = 1e-30
# Past this many jumps a cell in each negative binomial, drawing every cell is faster.
_MOST_JUMPS = 1.0


def draw(variance: Floats, dispersion: float, share: float, rng: np.random.Generator) -> Ints:
    """Draw ``share`` of the independent noise whose whole has the (cells,) variances."""
    if not dispersion:
        return skellam(variance * share, rng)
    dispersion = max(dispersion, _LEAST_DISPERSION)
    shape, cells, common = share / dispersion, len(variance), variance.min()
    scale, wider = odds(common, dispersion), np.flatnonzero(variance > common)
    rate = shape * math.log1p(scale)
    noise = np.zeros(cells, np.int64)
    for move in (np.add, np.subtract):
        if rate > _MOST_JUMPS:
            move(noise, rng.poisson(rng.gamma(shape, scale, cells)), out=noise)
        else:
            # A negative binomial is a Poisson number of logarithmic jumps, most often none.
            places = rng.integers(cells, size=rng.poisson(rate * cells))
            move.at(noise, places, rng.logseries(scale / (1 + scale), len(places)))
    means = rng.standard_gamma(shape, (2, len(wider))) * odds(variance[wider], dispersion)
    sides = rng.poisson(means)
    noise[wider] = sides[0] - sides[1]
    return noise


def skellam(variance: Floats, rng: np.random.Generator) -> Ints:
    """Draw independent Skellam noise with the (cells,) variances."""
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


def odds(variance: float | Floats, dispersion: float) -> Floats:
    """p / (1 - p), where NB(r, p) has masses that fall as p^k: v = 2 r odds (1 + odds)."""
    return np.asarray(variance * dispersion / (1 + np.sqrt(1 + 2 * variance * dispersion)))


def tail(variance: float, dispersion: float, share: float, chance: float) -> int:
    """A size that ``share`` of the noise passes, in either direction, with at most ``chance``."""
    if not variance * share:
        return 0
    log = math.log(2 / chance)
    if not dispersion:  # Bernstein's inequality
        return math.ceil(log / 3 + math.sqrt(log**2 / 9 + 2 * variance * share * log))
    dispersion = max(dispersion, _LEAST_DISPERSION)

    def chernoff(log_mgf: float) -> float:
        cosh_less_one = -math.expm1(-log_mgf * dispersion / share) / dispersion / variance
        return (log_mgf + log) / (2 * math.asinh(math.sqrt(cosh_less_one / 2)))

    # Any tilt gives a bound. The best has log_mgf = log for Gaussian tails, and less for heavier.
    return int(min(chernoff(log / 1.5**step) for step in range(14)))


def fourth_cumulant(variance: float, dispersion: float) -> float:
    """The fourth cumulant of the whole noise. A share has that share of it."""
    return variance + 3 * dispersion * variance**2
