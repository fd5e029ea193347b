"""Renyi divergences of one round, at the orders that a ledger adds up."""

import math
from collections.abc import Callable

import numpy as np

from fedfreq.privacy.accounting import Moves, _can_price, _cell_loss

ORDERS = (4, 12, 32)
"""Part of the ledger's format, so no setting or query can change them under a running ledger.

4 suits the default total, 12 a total of 2 or 3, and 32 a total of 1, or Laplace noise.
"""
CUT = 2.0**-43
"""The most mass that a round's divergence leaves out, and so a chance of failure to be paid for."""

_ROUND_UP = 1 + 1e-6  # far above the rounding in the masses
# No calibrated sketch has less than this much of the divergence of normal noise, by order.
_LEAST_OF_NORMAL = (0.95, 0.7, 0.4)
_LARGEST_EPSILON = 100  # e^epsilon must be finite
_LARGEST_EXPONENT = 500  # past this, `of_moves` may overflow to infinity

Divergences = tuple[float, ...]


def of_moves(release: tuple[Moves, ...]) -> Divergences:
    """From each cell's mass function, but for outcomes with a mass of CUT in all.

    Divergences of independent cells add. The worst moves, and the pair of distributions that
    stands for one cell, are those of accounting.py: the true pair is a post-processing of it.
    """
    total, cut = np.zeros(len(ORDERS)), 0.0
    tilt = np.array(ORDERS) - 1
    for moves in release:
        if not _can_price(moves):
            return (math.inf,) * len(ORDERS)
        pairs = moves.count // 2 if moves.may_stack else 0
        for shift, count in ((2, pairs), (1, moves.count - 2 * pairs)):
            if count:
                loss = _cell_loss(moves.variance, moves.dispersion, shift)
                with np.errstate(over="ignore", invalid="ignore"):
                    excess = np.expm1(np.outer(tilt, loss.value)) @ loss.mass
                total += count * np.log1p(np.where(np.isnan(excess), np.inf, excess)) / tilt
                cut += count * loss.infinite
    return tuple(np.where(cut <= CUT, total.clip(0) * _ROUND_UP, np.inf).tolist())


def of_pure(epsilon: float) -> Divergences:
    """Of randomised response, of which every epsilon-private round is a post-processing."""
    lie = math.exp(-epsilon)
    return tuple(
        _ROUND_UP * max(epsilon + math.log((1 + lie ** (2 * a - 1)) / (1 + lie)) / (a - 1), 0)
        for a in ORDERS
    )


def least(epsilon: float, delta: float) -> Divergences:
    """A low guess for a round that will spend (epsilon, delta). No guarantee rests on it."""
    if not (0 < epsilon < _LARGEST_EPSILON and delta > 0):
        return (0.0,) * len(ORDERS)
    mu, parts = _normal(epsilon, delta), zip(ORDERS, _LEAST_OF_NORMAL, strict=True)
    return tuple(part * min(order * mu**2 / 2, epsilon) for order, part in parts)


def most(epsilon: float, delta: float) -> Divergences:
    """An upper bound for a round that will spend (epsilon, delta), whichever noise it takes.

    The mean of e^((a - 1) L) is an integral over the round's curve of delta against epsilon. Up to
    ``epsilon`` that curve is within ``delta`` of randomised response's. Past it, no noise of
    noise.py has a heavier tail of losses than the normal noise of the same cost, which is checked
    by test and not proved. No guarantee rests on it: the round is priced again when it comes.
    """
    if not (0 < epsilon < _LARGEST_EPSILON and delta > 0):
        return (math.inf,) * len(ORDERS)
    mu, bounds = _normal(epsilon, delta), []
    for a, pure in zip(ORDERS, of_pure(epsilon), strict=True):
        body, tail = (a - 1) * pure, (a - 1) * a * mu**2 / 2
        if max(body, tail) > _LARGEST_EXPONENT:
            bounds.append(math.inf)
            continue
        moment = math.exp(body) + 2 * a * delta * math.exp((a - 1) * epsilon)
        moment += math.exp(tail) * _above(epsilon / mu - (a - 0.5) * mu)
        bounds.append(_ROUND_UP * math.log(moment) / (a - 1))
    return tuple(bounds)


def most_if_replaced(epsilon: float, delta: float) -> float:
    """The most epsilon for replacing a user, given that for adding one.

    Replacing at most doubles each move, which doubles a pure epsilon and is worst for normal noise.
    """
    if not (0 < epsilon < _LARGEST_EPSILON and delta > 0):
        return 2 * epsilon
    mu = 2 * _normal(epsilon, delta)
    return max(_least_where(lambda e: _normal_delta(e, mu) <= delta, 700), 2 * epsilon)


def to_epsilon(divergence: float, order: int, delta: float) -> float:
    """The epsilon at ``delta`` that a divergence implies.

    For any loss L, 1 - e^(eps - L) <= e^((a - 1)(L - eps)) (1 - 1/a)^(a - 1) / a: take the mean.
    """
    if not delta > 0:
        return math.inf
    return divergence + math.log1p(-1 / order) - math.log(delta * order) / (order - 1)


def _normal(epsilon: float, delta: float) -> float:
    """The sensitivity over the deviation, for normal noise that spends (epsilon, delta)."""
    return _least_where(lambda mu: _normal_delta(epsilon, mu) > delta, 100)


def _normal_delta(epsilon: float, mu: float) -> float:
    return _above(epsilon / mu - mu / 2) - math.exp(epsilon) * _above(epsilon / mu + mu / 2)


def _above(deviations: float) -> float:
    return math.erfc(deviations / math.sqrt(2)) / 2


def _least_where(holds: Callable[[float], bool], high: float) -> float:
    low = 0.0
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
