"""Exact privacy accounting for the noise in ``noise.py``, by privacy loss distributions.

Cells get independent noise, so the loss of a release is the sum of the losses of the cells that
one user moves. The noise is symmetric, so neither the direction of a move nor the order of the two
data sets matters. Moving fewer cells is a post-processing of moving more: redraw the others.

Up to dispersion 1 a negative binomial is log-concave, and so is a difference of two. A cell's loss
is then monotone in its outcome, and the best test for any shift is a threshold. So a move by 2
meets the group privacy bound for two moves by 1 exactly, while two moves on separate cells are at
most that bad: the worst case stacks every pair that it may.

Every approximation below errs toward a larger epsilon.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.errors import InputError
from fedfreq.privacy.noise import odds, tail

MAX_VARIANCE = 1e15
# Below dispersion 1 there is no closed form, and pricing takes time in proportion to the deviation.
_MAX_RECURRENCE_VARIANCE = 1e11
_MIN_VARIANCE = 1e-9
# The transform grows as the root of the moves, and has 2^22 points at this many.
_MAX_MOVES = 70_000_000
_TAIL = 1e-20
# Wide noise is priced in this many runs of outcomes, which adds under 0.1% to epsilon.
_RUNS = 2048
# Close enough together that one of them is within 0.5% of the least standard deviation.
_DISPERSIONS = (0.0, 0.06, 0.12, 0.2, 0.3, 0.42, 0.56, 0.72, 0.87, 1.0)


@dataclass(frozen=True)
class Moves:
    """One user moves at most ``count`` cells by 1, under noise of ``variance`` and ``dispersion``.

    With ``may_stack``, two of the moves may fall on one cell and move it by 2.
    """

    variance: float
    count: int
    may_stack: bool = False
    dispersion: float = 0.0


@dataclass(frozen=True)
class _Loss:
    """The privacy loss of one moved cell: (outcomes,) values and masses, and the mass cut off."""

    value: Floats
    mass: Floats
    infinite: float


@lru_cache(maxsize=1024)
def epsilon_spent(release: tuple[Moves, ...], delta: float) -> float:
    """The least epsilon for which the release is (epsilon, delta)-differentially private.

    Noise that cannot be priced costs infinity.
    """
    if not (delta >= 0 and all(map(_can_price, release))):
        return math.inf
    parts = []
    for moves in release:
        pairs = moves.count // 2 if moves.may_stack else 0
        for shift, count in ((2, pairs), (1, moves.count - 2 * pairs)):
            if count:
                parts.append((_cell_loss(moves.variance, moves.dispersion, shift), count))
    pure = sum(n * (math.inf if loss.infinite else float(loss.value.max())) for loss, n in parts)
    return min(pure, _epsilon(parts, delta)) if parts else 0.0


def calibrate(
    release_at: Callable[[float], tuple[Moves, ...]], target_epsilon: float, delta: float
) -> float:
    """The scale at which ``release_at(scale)`` spends the target, or at most 0.01% less.

    Variances must be proportional to the scale. A target too large for even the least noise that
    can be priced gets that noise.
    """
    unit = release_at(1.0)
    least = math.log(1.001 * _MIN_VARIANCE / min(moves.variance for moves in unit))
    largest = math.log(0.999 * min(_most_variance(moves) / moves.variance for moves in unit))
    precision = sum(moves.count / moves.variance for moves in unit)
    x = math.log(precision * math.log(1 / delta) / target_epsilon**2)
    low, high, slope = -math.inf, math.inf, -0.55
    last: tuple[float, float] | None = None
    while high - low > 1e-6:
        x = min(max(x, least), largest)
        spent = epsilon_spent(release_at(math.exp(x)), delta)
        gap = math.log(max(spent, 1e-300) / target_epsilon) + 5e-5
        if abs(gap) < 5e-5 or (gap < 0 and x == least):
            return math.exp(x)
        if gap > 0 and x == largest:
            raise InputError(
                "no supported noise reaches that guarantee: raise --epsilon or --delta"
            )
        low, high = (x, high) if gap > 0 else (low, x)
        if last and -2 < (secant := (gap - last[1]) / (x - last[0])) < -0.01:
            slope = secant
        last = (x, gap)
        x += min(max(-gap / slope, -2), 2)
        if not low < x < high:
            x = (low + high) / 2
    return math.exp(high)


@lru_cache(maxsize=1024)
def best_dispersion(
    count: int, target_epsilon: float, delta: float, may_stack: bool = False
) -> float:
    """The dispersion at which ``count`` moves meet the target with the least variance."""
    cells = count / (1 + may_stack)
    # The loss of this many cells is so nearly Gaussian that no dispersion gains 0.5% on Skellam.
    if not 0 < cells < 5 * math.log(1 / delta) + target_epsilon:
        return 0.0

    def release(index: int, variance: float) -> tuple[Moves, ...]:
        return (Moves(variance, count, may_stack, _DISPERSIONS[index]),)

    # A fit to the optimum, which only shortens the walk downhill.
    depth = math.log1p(target_epsilon / delta) / cells
    index = int(np.abs(np.array(_DISPERSIONS) - depth / 6 - depth**3 / 16).argmin())
    visited = set()
    while index not in visited:
        visited.add(index)
        try:
            variance = calibrate(partial(release, index), target_epsilon, delta)
        except InputError:
            return 1.0  # which can be priced at larger variances
        near = range(max(index - 1, 0), min(index + 2, len(_DISPERSIONS)))
        _, index = min((epsilon_spent(release(i, variance), delta), i) for i in near)
    return _DISPERSIONS[index]


def _most_variance(moves: Moves) -> float:
    return MAX_VARIANCE if moves.dispersion == 1 else _MAX_RECURRENCE_VARIANCE


def _can_price(moves: Moves) -> bool:
    in_range = _MIN_VARIANCE < moves.variance <= _most_variance(moves)
    return in_range and 0 <= moves.dispersion <= 1 and moves.count >= 0


@lru_cache(maxsize=32)
def _cell_loss(variance: float, dispersion: float, shift: int) -> _Loss:
    """The loss log m(k) - log m(k - shift) for a shift of 1 or 2, where m is the mass function."""
    if dispersion == 1:  # m(k) is proportional to p^|k|
        pure = math.log1p(1 / odds(variance, 1))
        p = math.exp(-pure)
        mass = np.array([1, (shift - 1) * p * -math.expm1(-pure), p**shift]) / (1 + p)
        return _Loss(shift * pure * np.array([1, 0, -1]), mass, 0.0)
    gain, mass = _upper_outcomes(variance, dispersion, shift)
    # Outcome shift - k mirrors outcome k. A shift of 2 leaves outcome 1 between them, at no loss.
    value = np.concatenate((-np.log1p(gain), np.log1p(gain), [0]))
    mass = np.concatenate((mass, mass * (1 + gain), [shift - 1]))
    mass /= mass.sum()
    kept = mass > _TAIL / len(mass)
    return _Loss(value[kept], mass[kept], 2 * _TAIL)


def _upper_outcomes(variance: float, dispersion: float, shift: int) -> tuple[Floats, Floats]:
    """For the outcomes k >= shift: gains m(k - shift) / m(k) - 1, and masses in units of m(1).

    With drop(k) = m(k - 1) - m(k), the generating function gives
    (1 + d (k - 1)) drop(k) = 2 k m(k) / v + (d (k + 1) - 1) drop(k + 1).
    """
    # The recurrence runs backward and forgets its start, long before the masses reach _TAIL.
    start = tail(variance, dispersion, 1, _TAIL**1.5) + 4
    length = math.ceil(start / _RUNS)
    # It is linear, so step through all the runs at once, from (m, drop) = (1, 0) and (0, 1).
    k = np.arange(length, start + length, length, dtype=float)
    m, drop = np.eye(2)[:, :, None] * np.ones(len(k))
    run_mass, run_gap = np.zeros((2, *m.shape))
    for _ in range(length):
        m_above, drop_above = m, drop
        m = m + drop
        drop = 2 / variance * k * m + (dispersion * (k + 1) - 1) * drop
        drop /= 1 + dispersion * (k - 1)
        mass, gap = (m, drop) if shift == 1 else (m_above, drop + drop_above)
        run_mass += mass
        run_gap += gap
        k -= 1
    # Each run truly starts from the drop / m at which the run above it ends.
    ratios = [0.0]
    for m0, m1, drop0, drop1 in np.concatenate((m, drop)).T[:0:-1].tolist():
        ratios.append((drop0 + drop1 * ratios[-1]) / (m0 + m1 * ratios[-1]))
    both = np.array([m, mass, gap, run_mass, run_gap])
    m, mass, gap, run_mass, run_gap = both[:, 0] + both[:, 1] * ratios[::-1]
    level = np.cumprod(1 / m)
    # The gain is monotone, so split each run between its first gain and the next run's, keeping
    # its mass under both data sets. The true pair is a post-processing of the split one.
    gain = gap / mass
    upper = ((run_gap - gain * run_mass)[:-1] / np.maximum(np.diff(gain), 1e-30)).clip(0)
    upper = np.minimum(upper, run_mass[:-1]) * level[:-1]
    return gain, run_mass * level - np.diff(upper, prepend=0, append=0)


def _epsilon(parts: list[tuple[_Loss, int]], delta: float) -> float:
    moved = sum(count for _, count in parts)
    spread = math.sqrt(sum(count * float(loss.mass @ loss.value**2) for loss, count in parts))
    # Chernoff: the loss passes `top` with a chance under exp(log_mgf - tilt * top).
    top, tilt = min(
        ((sum(n * _log_mgf(loss.value, loss.mass, t) for loss, n in parts) + 40) / t, t)
        for t in np.array([1, 3, 9, 27]) / spread
    )
    if top > 600 or moved > _MAX_MOVES:
        return math.inf
    points = 1 << max(13, math.ceil(math.log2(500 * math.sqrt(moved))))
    step = 2 * top / (points - 2)
    spectrum = np.ones(points // 2 + 1, complex)
    log_mgf = 0.0
    for loss, count in parts:
        # Split each outcome between its two grid points so that its mass under both data sets is
        # kept. The true pair is a post-processing of the split one (Doroshenko et al. 2022).
        below = np.floor(loss.value / step)
        upper = loss.mass * np.expm1(below * step - loss.value) / math.expm1(-step)
        places = np.concatenate((below, below + 1))
        masses = np.concatenate((loss.mass - upper, upper))
        log_mgf += count * _log_mgf(places * step, masses, tilt)
        spectrum *= np.fft.rfft(np.bincount(places.astype(int) % points, masses, points)) ** count
    # Losses above the window wrap round and vanish, so their mass is charged in full.
    delta -= math.exp(min(log_mgf - tilt * top, 0)) + sum(n * loss.infinite for loss, n in parts)
    delta -= 1e-14 + 4e-16 * moved  # rounding in the transform
    if delta <= 0:
        return math.inf
    value = step * np.arange(points // 2, -1, -1)
    mass = np.fft.irfft(spectrum)[points // 2 :: -1]
    # delta(eps) = first - exp(eps) * second, both summed over the losses above eps.
    first, second = np.cumsum(mass), np.cumsum(mass * np.exp(-value))
    passed = np.flatnonzero(first[:-1] - np.exp(value[1:]) * second[:-1] > delta)
    return math.log((first[passed[0]] - delta) / second[passed[0]]) if len(passed) else 0.0


def _log_mgf(value: Floats, mass: Floats, tilt: float) -> float:
    peak = float(value.max())
    return tilt * peak + math.log(float(mass @ np.exp(tilt * (value - peak))) + 1e-300)
