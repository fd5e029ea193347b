"""The bound on each user's contributions: how it is applied, and how its loss is measured.

A user with m items and a bound of K drops each with some chance. No item can lose more holders, on
average, than the sum of those chances over all users: the *loss*. To measure it as sharply as a
count and at no cost in privacy, a user past the bound raises an *overflow* counter with a chance in
proportion to their own, and gives up one kept item when they do. So nobody contributes more than K.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from fedfreq.arrays import Bools, Floats
from fedfreq.option import Option
from fedfreq.users import Users

MAX_BOUND = 4096
MAX_ITEMS = Option(int, None, "Most items that one user contributes.", low=1, high=MAX_BOUND)
# The part of the loss that counts as error. Few items lose all of it, but intervals allow for all.
_SHARE_LOST = 0.7
TOPS = np.array([1, 2, *(step << power for power in range(11) for step in (3, 4)), 8192])
"""The largest sizes in the bins of a contribution histogram. The last bin has no top."""


def candidates(domain_size: int) -> list[int]:
    """The bounds worth trying."""
    return sorted({min(int(top), domain_size, MAX_BOUND) for top in TOPS})


def best_bound(
    domain_size: int, variance: Callable[[int], float], loss: Callable[[int], float]
) -> int:
    """The bound of least squared error, given a count's ``variance`` and the ``loss``."""
    best, least = 1, math.inf
    for bound in candidates(domain_size):
        if (noise := variance(bound)) >= least:
            break
        if (error := noise + (_SHARE_LOST * loss(bound)) ** 2) < least:
            best, least = bound, error
        if not loss(bound):
            break
    return best


def overflow_weight(bound: int) -> float:
    """The loss that one overflow stands for.

    At 1 the loss is measured most sharply, but under a bound of 1 the users past it would keep
    nothing. This way they keep at least half of what they otherwise would.
    """
    return 1 + 1 / bound


def keep_chance(size: ArrayLike, bound: int) -> Floats:
    """The chance that a user of each size keeps any one of their items."""
    size = np.asarray(size, float)
    return np.asarray(np.minimum((bound - _overflow_chance(size, bound)) / size, 1))


def bounded(users: Users, bound: int, rng: np.random.Generator) -> tuple[Users, Bools]:
    """What the users keep, and the (users,) overflows. Together they are at most ``bound`` each."""
    overflow = np.zeros(len(users), bool)
    if not len(past := np.flatnonzero(users.sizes > bound)):
        return users, overflow
    overflow[past] = rng.random(len(past)) < _overflow_chance(users.sizes[past], bound)
    return users.capped(bound - overflow, rng), overflow


def _overflow_chance(size: ArrayLike, bound: int) -> Floats:
    """The q for which weight x q is the chance of dropping an item, 1 - (bound - q) / size."""
    size = np.maximum(size, bound)
    return np.asarray((size - bound) / (overflow_weight(bound) * size - 1))
