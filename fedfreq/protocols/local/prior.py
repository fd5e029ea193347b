"""Priors over (frequency, mean): one learnt from all the keys' counts, and a flat one.

A prior is a (frequency cells, mean cells) table of masses, each spread evenly over its cell.
"""

import math

import numpy as np

from fedfreq.arrays import Floats

# Cells this thin at the ends stand for 0, 1 and -1 themselves, which real data often has.
_POINT = 1e-13
_POINT_MASS = 0.04
_RATIO, _STEP, _MEAN_CELLS = 1.5, 0.03, 20
_EXPONENTS = np.arange(-2, 2.01, 0.125)
_CENTRES, _WIDTHS = np.linspace(-1, 1, 11), np.array([0.2, 0.5])
# Three things keep EM from fitting the noise of a few keys: it stops early, it counts the
# starting law as some more keys, and it builds the prior from bumps this many cells wide.
_STEPS, _PSEUDO_KEYS, _BLUR = 20, 3, 0.8


def frequency_cells(users: int) -> Floats:
    """Edges that grow by a ratio from half a user, and then by even steps."""
    turn = _STEP / (_RATIO - 1)
    least = min(0.5 / users, turn / _RATIO)
    rare = np.geomspace(least, turn, math.ceil(math.log(turn / least, _RATIO)), endpoint=False)
    common = np.linspace(turn, 1 - _POINT, round((1 - turn) / _STEP) + 1)
    return np.concatenate(([0, _POINT], rare, common, [1]))


def mean_cells(values: bool) -> Floats:
    inner = np.linspace(_POINT - 1, 1 - _POINT, _MEAN_CELLS + 1 if values else 0)
    return np.concatenate(([-1], inner, [1]))


def flat(frequencies: Floats, means: Floats) -> Floats:
    """Every frequency and mean alike, given the cells' edges."""
    return np.outer(np.diff(frequencies), _even(means))


def learn(observed: Floats, keys: Floats, frequencies: Floats, means: Floats) -> Floats:
    """Fit a prior by EM to (groups, *cells) likelihoods, each standing for (groups,) ``keys``."""
    shape = observed.shape[1:]
    start = _start(observed, keys, _power_laws(frequencies), _bells(means))
    rows = observed.reshape(len(keys), -1)
    down, across = _bumps(shape[0]), _bumps(shape[1])
    weights = start
    for _ in range(_STEPS):
        prior = down @ weights @ across.T
        pull = ((keys / (rows @ prior.ravel())) @ rows).reshape(shape)
        weights = weights * (down.T @ pull @ across) + _PSEUDO_KEYS * start
        weights /= weights.sum()
    return down @ weights @ across.T


def _even(means: Floats) -> Floats:
    masses = np.diff(means) / 2
    masses[[0, -1]] += _POINT_MASS
    return np.asarray(masses / masses.sum())


def _start(observed: Floats, keys: Floats, distributions: Floats, bells: Floats) -> Floats:
    """Average the products of a frequency law and a mean's, by how well each fits the evidence.

    EM alone would need thousands of steps to learn what many faint keys say together.
    """
    fit = np.tensordot(keys, np.log(distributions @ observed @ bells.T), 1)
    belief = np.exp(fit - fit.max())
    return np.asarray(distributions.T @ belief @ bells / belief.sum())


def _power_laws(frequencies: Floats) -> Floats:
    """(laws, frequency cells) from nearly all keys rare to most of them common."""
    inner = frequencies[1:-1]
    distributions = np.diff(inner) * ((inner[1:] + inner[:-1]) / 2) ** (_EXPONENTS[:, None] - 1)
    distributions /= distributions.sum(axis=1, keepdims=True)
    distributions = np.hstack(
        (distributions[:, :1] + 0.01, distributions, distributions[:, -1:] / 2)
    )  # and the points 0 and 1
    return np.asarray(distributions / distributions.sum(axis=1, keepdims=True))


def _bells(means: Floats) -> Floats:
    """(laws, mean cells) the even law, and bell curves that keep a little of it."""
    distance = ((means[1:] + means[:-1]) / 2 - _CENTRES[:, None]) / _WIDTHS[:, None, None]
    bells = np.exp(-0.5 * distance**2).reshape(-1, len(means) - 1) + 0.01
    bells = np.vstack((bells, np.ones(len(means) - 1))) * _even(means)
    return np.asarray(bells / bells.sum(axis=1, keepdims=True))


def _bumps(cells: int) -> Floats:
    """(cells, cells) whose columns are bell curves that sum to 1."""
    distance = np.abs(np.arange(cells)[:, None] - np.arange(cells)) / _BLUR
    bumps = np.exp(-0.5 * distance**2) * (distance < 6)
    return np.asarray(bumps / bumps.sum(axis=0))
