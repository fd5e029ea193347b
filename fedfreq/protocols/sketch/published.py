"""The sizing rules of Wu, Zhu, Kairouz and Braverman (2023), for their median estimator.

Each gives the width of one row for a target error in frequency. The constants are those of the
authors' experiments, which use ROWS rows, and a pilot of PILOT_ROWS x PILOT_WIDTH.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from fedfreq.errors import InputError

ROWS = 5
PILOT_ROWS, PILOT_WIDTH = 8, 200
FITTED = 20
_ROUNDING = 1e-12  # a whole width must not be rounded up for a floating-point error


def worst_case_width(target: float, users: float) -> int:
    """2 min(2 / target, users), whatever the frequencies."""
    return _width(2 * min(2 / _checked(target), users))


def instance_width(frequencies: ArrayLike, target: float) -> int:
    """2 (the items at or above the target + the sum of (f / target)^2 over the others)."""
    relative = np.clip(np.asarray(frequencies, float) / _checked(target), 0, 1)
    return _width(2 * float(np.sum(relative**2)))


def fit_power_law(top_frequencies: ArrayLike) -> tuple[float, float]:
    """The scale b and exponent a of f_i = b i^-a, by least squares on the logarithms.

    The frequencies may come in any order. Those that are not positive are left out.
    """
    top = np.sort(np.asarray(top_frequencies, float))[::-1]
    top = top[top > 0]
    if len(top) < 2:
        raise InputError("a power law needs at least two positive frequencies")
    slope, intercept = np.polyfit(np.log(np.arange(1, len(top) + 1)), np.log(top), 1)
    return math.exp(intercept), -float(slope)


def two_phase_width(pilot_frequencies: ArrayLike, target: float, domain_size: int) -> int:
    """The instance rule on the power law that fits the pilot's FITTED largest estimates."""
    top = np.sort(np.asarray(pilot_frequencies, float))[-FITTED:]
    if np.count_nonzero(top > 0) < 2:
        return instance_width(top, target)
    scale, exponent = fit_power_law(top)
    return instance_width(scale * np.arange(1.0, domain_size + 1) ** -exponent, target)


def _checked(target: float) -> float:
    if not 0 < target <= 1:
        raise InputError(f"a target error is above 0 and at most 1, not {target}")
    return target


def _width(cells: float) -> int:
    return max(math.ceil(cells * (1 - _ROUNDING)), 2)
