"""The prior over (frequency, mean), learnt from all the keys' counts together."""

import math

import numpy as np

from fedfreq.arrays import Floats

# Cells this thin at the ends stand for the values 0, 1 and -1 themselves, which real data has.
POINT = 1e-13
_RATIO, _STEP, _MEAN_CELLS = 1.5, 0.03, 20
_POINT_MASS = 0.04
_EXPONENTS = np.arange(-2, 2.01, 0.125)
STEPS = 20
_PSEUDO_KEYS = 2
_BLUR = 0.7
CAUTION = 0.2


def frequency_cells(users: int) -> Floats:
    """Edges that grow by a ratio from half a user, and then by even steps."""
    turn = _STEP / (_RATIO - 1)
    least = min(0.5 / users, turn / _RATIO)
    rare = np.geomspace(least, turn, math.ceil(math.log(turn / least, _RATIO)), endpoint=False)
    common = np.linspace(turn, 1 - POINT, round((1 - turn) / _STEP) + 1)
    return np.concatenate(([0, POINT], rare, common, [1]))


def mean_cells(values: bool) -> Floats:
    inner = np.linspace(POINT - 1, 1 - POINT, _MEAN_CELLS + 1) if values else []
    return np.concatenate(([-1], inner, [1]))


def learn(evidence: Floats, keys: Floats, frequencies: Floats) -> tuple[Floats, Floats]:
    rows, *shape = evidence.shape
    start = _power_law(evidence, keys, frequencies)
    flat = evidence.reshape(rows, -1)
    across, along = _blur(shape[0]), _blur(shape[1])
    weights = start
    for _ in range(STEPS):
        prior = across @ weights @ along.T
        pull = ((keys / (flat @ prior.ravel())) @ flat).reshape(shape)
        weights = weights * (across.T @ pull @ along) + _PSEUDO_KEYS * start
        weights /= weights.sum()
    prior = across @ weights @ along.T
    return prior, (1 - CAUTION) * prior + CAUTION * start


def _power_law(evidence: Floats, keys: Floats, frequencies: Floats) -> Floats:
    means = np.ones(evidence.shape[2])
    means[[0, -1]] = _POINT_MASS * len(means)
    means /= means.sum()
    inner = frequencies[1:-1]
    middles = (inner[1:] + inner[:-1]) / 2
    laws = np.diff(inner) * middles ** (_EXPONENTS[:, None] - 1)
    laws /= laws.sum(axis=1, keepdims=True)
    laws = np.hstack((laws[:, :1] + 0.01, laws, laws[:, -1:] / 2))
    laws /= laws.sum(axis=1, keepdims=True)
    fit = keys @ np.log(evidence @ means @ laws.T)
    belief = np.exp(fit - fit.max())
    return np.outer(belief @ laws / belief.sum(), means)


def _blur(cells: int) -> Floats:
    index = np.arange(cells)
    kernel = np.exp(-0.5 * (np.minimum(abs(index[:, None] - index), 8 * _BLUR) / _BLUR) ** 2)
    return np.asarray(kernel / kernel.sum(axis=0))
