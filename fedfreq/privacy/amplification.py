"""The central epsilon of a masked sum of local reports.

The sum of the honest nodes' reports is a function of those reports in random order, so it hides at
least what a shuffler hides. This is the numerical bound of Feldman, McMillan and Talwar, "Hiding
among the clones" (2021), which holds for any randomiser of pure local epsilon.

Each other user's report is, with the chance e^-epsilon, distributed as that of one of the two
users who are to be told apart, either alike. All that an observer can learn is then how many of
these clones, with the user's own report, fall on each side.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from fedfreq.summation import BREACH, Cohort

_BANDS = 200  # of the number of clones; each counts as its fewest, which can only overstate
_REACH = 9.0  # deviations that the bands span on either side; the rest lies in the outer two
_HOPELESS = 100.0  # a local epsilon at which no report has a clone
_STEPS = 22  # of the bisection, which ends within 3e-7 of the local epsilon


@dataclass(frozen=True)
class MaskedRound:
    """A round that asked the users of ``group`` at a local ``epsilon``, and counted ``users``."""

    group: int
    epsilon: float
    users: int
    nodes: int
    cohort: Cohort

    def honest_users(self, node_users: int | None) -> int:
        """Colluding nodes know their own reports, so their users hide nobody.

        Each is taken to hold the public bound or, without one, as many as the average node.
        """
        each = node_users or self.users / max(self.nodes, 1)
        return max(math.floor(self.users - self.cohort.colluders * each), 0)


@dataclass(frozen=True)
class Amplified:
    """(epsilon, delta) for replacing a user, if ``users`` of every round are at honest nodes."""

    epsilon: float
    delta: float
    users: int

    @classmethod
    def of(cls, rounds: Sequence[MaskedRound], delta: float, node_users: int | None) -> Self:
        """The rounds that ask one group add up, and share delta with their unlucky graphs."""
        users = min(each.honest_users(node_users) for each in rounds)
        groups = defaultdict(list)
        for each in rounds:
            groups[each.group].append(each.epsilon)
        spent = (
            sum(amplified_epsilon(epsilon, users, delta / len(asked) - BREACH) for epsilon in asked)
            for asked in groups.values()
        )
        return cls(max(spent), delta, users)


@lru_cache(maxsize=256)
def amplified_epsilon(local_epsilon: float, users: int, delta: float) -> float:
    """An upper bound on the epsilon of so many users' shuffled reports, at ``delta``."""
    from scipy.special import betainc  # a node imports this file, and never calls it

    if users < 2 or not 0 < local_epsilon < _HOPELESS:
        return local_epsilon
    others, clone = users - 1, math.exp(-local_epsilon)
    reach = _REACH * (math.sqrt(others * clone * (1 - clone)) + 1)
    edges = others * clone + np.linspace(-reach, reach, _BANDS)
    clones = np.unique(np.append(0, edges.clip(0, others)).round())
    fewer = np.append(0, betainc(others - clones[1:] + 1, clones[1:], 1 - clone))
    weight = np.diff(fewer, append=1)
    own = 1 / (1 + clone)  # the chance that the user's report falls on their own side

    def at_least(heads: np.ndarray) -> np.ndarray:
        inside = heads.clip(1, clones.clip(1))
        tail = betainc(inside, (clones - inside + 1).clip(1), 0.5)
        return np.where(heads <= 0, 1, np.where(heads > clones, 0, tail))

    def divergence(epsilon: float) -> float:
        """The hockey stick: over the counts of one side at which the ratio passes e^epsilon."""
        gain, loss = own - math.exp(epsilon) * (1 - own), math.exp(epsilon) * own - (1 - own)
        first = np.minimum(np.floor((clones + 1) * loss / (gain + loss)), clones) + 1
        return float(weight @ (gain * at_least(first - 1) - loss * at_least(first)))

    low, high = 0.0, local_epsilon
    for _ in range(_STEPS):
        middle = (low + high) / 2
        low, high = (low, middle) if divergence(middle) <= delta else (middle, high)
    return high
