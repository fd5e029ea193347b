"""Priors over (frequency, mean): one learnt from all the keys' counts, and a flat one.

A prior is a (frequency cells, mean cells) table of masses, each spread evenly over its cell.
"""

import math

import numpy as np

from fedfreq.arrays import Floats

# Cells this thin at the ends stand for 0, 1 and -1 themselves, which real data often has.
_POINT = 1e-13
_END_MASS, _ZERO_MASS = 0.04, 0.01  # their extra mass at first: each end mean's, and frequency 0's
_RATIO, _STEP, _MEAN_CELLS = 1.5, 0.03, 20  # the grid; a finer one is sharper, and slower
# EM starts from power laws over frequency and Gaussians over the mean. The floor rules no mean out.
_EXPONENTS = np.arange(-2, 2.01, 0.125)
_CENTRES, _WIDTHS, _FLOOR = np.linspace(-1, 1, 11), np.array([0.2, 0.5]), 0.01
# Three things keep EM from fitting the noise of a few keys: it stops early, it adds the starting
# distribution as pseudo-counts, and it smooths with a Gaussian kernel this many cells wide.
_EM_STEPS, _PSEUDO_KEYS, _BANDWIDTH = 20, 3, 0.8
_KERNEL_REACH = 6  # in bandwidths; beyond it the kernel is negligible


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
    """Uniform over frequency and mean, given the cells' edges."""
    return np.outer(np.diff(frequencies), _uniform(means))


def learn(observed: Floats, keys: Floats, frequencies: Floats, means: Floats) -> Floats:
    """Fit a prior by EM to (groups, *cells) likelihoods, each standing for (groups,) ``keys``."""
    shape = observed.shape[1:]
    start = _start(observed, keys, _power_laws(frequencies), _gaussians(means))
    rows = observed.reshape(len(keys), -1)
    down, across = _kernel(shape[0]), _kernel(shape[1])
    weights = start
    for _ in range(_EM_STEPS):
        prior = down @ weights @ across.T
        gradient = ((keys / (rows @ prior.ravel())) @ rows).reshape(shape)
        weights = weights * (down.T @ gradient @ across) + _PSEUDO_KEYS * start
        weights /= weights.sum()
    return down @ weights @ across.T


def _uniform(means: Floats) -> Floats:
    masses = np.diff(means) / 2
    masses[[0, -1]] += _END_MASS
    return np.asarray(masses / masses.sum())


def _start(observed: Floats, keys: Floats, power_laws: Floats, gaussians: Floats) -> Floats:
    """Average the products of a frequency and a mean distribution, by marginal likelihood.

    EM alone would need thousands of steps to learn what many noisy keys show together.
    """
    fit = np.tensordot(keys, np.log(power_laws @ observed @ gaussians.T), 1)
    posterior = np.exp(fit - fit.max())
    return np.asarray(power_laws.T @ posterior @ gaussians / posterior.sum())


def _power_laws(frequencies: Floats) -> Floats:
    """(distributions, frequency cells) from nearly all keys rare to most of them common."""
    inner = frequencies[1:-1]
    mass = np.diff(inner) * ((inner[1:] + inner[:-1]) / 2) ** (_EXPONENTS[:, None] - 1)
    mass /= mass.sum(axis=1, keepdims=True)
    mass = np.hstack((mass[:, :1] + _ZERO_MASS, mass, mass[:, -1:] / 2))  # the points 0 and 1
    return np.asarray(mass / mass.sum(axis=1, keepdims=True))


def _gaussians(means: Floats) -> Floats:
    """(distributions, mean cells) Gaussians with a uniform floor, and the uniform itself."""
    distance = ((means[1:] + means[:-1]) / 2 - _CENTRES[:, None]) / _WIDTHS[:, None, None]
    gaussians = np.exp(-0.5 * distance**2).reshape(-1, len(means) - 1) + _FLOOR
    gaussians = np.vstack((gaussians, np.ones(len(means) - 1))) * _uniform(means)
    return np.asarray(gaussians / gaussians.sum(axis=1, keepdims=True))


def _kernel(cells: int) -> Floats:
    """(cells, cells) whose columns are Gaussian kernels that sum to 1."""
    distance = np.abs(np.arange(cells)[:, None] - np.arange(cells)) / _BANDWIDTH
    kernel = np.exp(-0.5 * distance**2) * (distance < _KERNEL_REACH)
    return np.asarray(kernel / kernel.sum(axis=0))
