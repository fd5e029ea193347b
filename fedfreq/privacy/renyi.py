"""Renyi divergences of one round, at the orders that a ledger adds up."""

import math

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
    if not (0 < epsilon < 100 and delta > 0):  # e^epsilon must be finite
        return (0.0,) * len(ORDERS)
    low, high = 0.0, 100.0  # the sensitivity over the deviation, for normal noise
    for _ in range(50):
        mu = (low + high) / 2
        near, far = (math.erfc((epsilon / mu + s * mu / 2) / math.sqrt(2)) / 2 for s in (-1, 1))
        low, high = (low, mu) if near - math.exp(epsilon) * far > delta else (mu, high)
    parts = zip(ORDERS, _LEAST_OF_NORMAL, strict=True)
    return tuple(part * min(order * low**2 / 2, epsilon) for order, part in parts)


def to_epsilon(divergence: float, order: int, delta: float) -> float:
    """The epsilon at ``delta`` that a divergence implies.

    For any loss L, 1 - e^(eps - L) <= e^((a - 1)(L - eps)) (1 - 1/a)^(a - 1) / a: take the mean.
    """
    if not delta > 0:
        return math.inf
    return divergence + math.log1p(-1 / order) - math.log(delta * order) / (order - 1)
