"""Exact privacy accounting for Skellam noise, by privacy loss distributions.

Cells get independent noise, so the loss of a release is the sum of the losses of the cells that
one user moves. Skellam noise is symmetric, so neither the direction of a move nor the order of
the two data sets matters, and moving fewer cells is a post-processing of moving more. Every
approximation below errs toward a larger epsilon.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.errors import InputError

MAX_VARIANCE = 1e11
_TAIL = 1e-20


@dataclass(frozen=True)
class Moves:
    """One user moves at most ``count`` cells by 1, each under noise of ``variance``.

    With ``may_stack``, two of the moves may fall on one cell and move it by 2.
    """

    variance: float
    count: int
    may_stack: bool = False


@dataclass(frozen=True)
class _Loss:
    """The privacy loss of one moved cell: (outcomes,) values and masses, and the mass cut off."""

    value: Floats
    mass: Floats
    infinite: float


@lru_cache(maxsize=1024)
def epsilon_spent(release: tuple[Moves, ...], delta: float) -> float:
    """The least epsilon for which the release is (epsilon, delta)-differentially private."""
    if not all(1e-9 < moves.variance <= MAX_VARIANCE for moves in release):
        return math.inf
    return max(_epsilon(parts, delta) for parts in _worst_cases(release))


def calibrate(
    release_at: Callable[[float], tuple[Moves, ...]], target_epsilon: float, delta: float
) -> float:
    """The scale at which ``release_at(scale)`` spends the target, or at most 0.01% less.

    Variances must be proportional to the scale.
    """
    unit = release_at(1.0)
    largest = math.log(0.999 * MAX_VARIANCE / max(moves.variance for moves in unit))
    precision = sum(moves.count / moves.variance for moves in unit)
    x = math.log(precision * math.log(1 / delta) / target_epsilon**2)
    low, high, slope = -math.inf, math.inf, -0.55
    last: tuple[float, float] | None = None
    while high - low > 1e-6:
        x = min(x, largest)
        spent = epsilon_spent(release_at(math.exp(x)), delta)
        gap = math.log(max(spent, 1e-300) / target_epsilon) + 5e-5
        if abs(gap) < 5e-5:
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


def _worst_cases(release: tuple[Moves, ...]) -> Iterator[list[tuple[_Loss, int]]]:
    """Yield compositions of which one is at least as bad as any way that the moves can fall."""
    if not release:
        yield []
        return
    moves = release[0]
    single = _skellam_loss(moves.variance, 1)
    for rest in _worst_cases(release[1:]):
        if not moves.may_stack:
            yield [(single, moves.count), *rest]
            continue
        double, pairs = _skellam_loss(moves.variance, 2), math.ceil(moves.count / 2)
        # If between `least` and `most` pairs stay apart, at most pairs - least stack.
        least = 0
        while least <= pairs:
            most = min(max(2 * least - 1, least), pairs)
            yield [(double, pairs - least), (single, 2 * most), *rest]
            least = most + 1


@lru_cache(maxsize=8)
def _skellam_loss(variance: float, shift: int) -> _Loss:
    """The loss log p(k) - log p(k - shift), where p(k) = exp(-v) I_k(v) is the Skellam mass."""
    reach = int(10 * math.sqrt(variance)) + 30  # under _TAIL of the mass lies beyond
    # Bessel ratios I_k / I_(k-1), by the backward recurrence, which forgets its start.
    ratio, ratios = 0.0, []
    for k in range(reach + reach // 3, 0, -1):
        ratio = 1 / (2 * k / variance + ratio)
        ratios.append(ratio)
    half = np.cumsum(np.log(ratios[: -reach - 1 : -1]))
    log_mass = np.concatenate((half[::-1], [0.0], half))
    mass = np.exp(log_mass[shift:])
    mass /= mass.sum()
    kept = mass > _TAIL / len(mass)
    return _Loss((log_mass[shift:] - log_mass[:-shift])[kept], mass[kept], 2 * _TAIL)


def _epsilon(parts: list[tuple[_Loss, int]], delta: float) -> float:
    parts = [(loss, count) for loss, count in parts if count]
    moved = sum(count for _, count in parts)
    spread = math.sqrt(sum(count * float(loss.mass @ loss.value**2) for loss, count in parts))
    # Chernoff: the loss passes `top` with a chance under exp(log_mgf - tilt * top).
    top, tilt = min(
        ((sum(n * _log_mgf(loss.value, loss.mass, t) for loss, n in parts) + 40) / t, t)
        for t in np.array([1, 3, 9, 27]) / spread
    )
    if top > 600:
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
