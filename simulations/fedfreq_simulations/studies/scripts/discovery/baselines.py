"""Other ways to find strings, each as the chance of finding a typical string at any count.

A typical string is one of the data's most frequent, with its count changed and all others' kept.
Its chance is then a product over its prefixes, so the rules need not be run to be tuned.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import count as count_from
from itertools import product

import numpy as np
from scipy.special import bdtrc, ndtr, ndtri

from fedfreq.arrays import Floats
from fedfreq_simulations.studies.scripts.discovery.trial import Strings

_TYPICAL = 500
_LONGEST = 16  # bytes, the end mark included, that tuning tries
_END = b"\xff"
_KEPT = (1, 4, 16, 64)  # prefixes that prefix extension may keep at each level
_FALSE_LIST = 0.05  # the chance that prefix extension lists a string that nobody holds
_DRAWS = 9  # of the noise in a level's other prefixes, whose cuts are averaged
_HALVINGS = 14
_HASH_REPORT = 5  # bytes: a 32-bit seed, and the hashed value


@dataclass(frozen=True, eq=False)
class Baseline:
    """``upload`` is in bytes for each user who is asked."""

    setting: str
    chance: Callable[[float], float]
    upload: float
    users: float

    def found_at(self, share: float = 0.5) -> float:
        """The count from which that share is found; infinite if all the users would not do."""
        low, high = 1.0, self.users
        if self.chance(high) < share:
            return math.inf
        for _ in range(_HALVINGS):
            count = math.sqrt(low * high)
            low, high = (low, count) if self.chance(count) >= share else (count, high)
        return high


class Baselines:
    """For users of one string each, who hold the ``held`` strings, at one epsilon and delta."""

    def __init__(self, held: Strings, epsilon: float, delta: float) -> None:
        self.epsilon, self.delta, self.users = epsilon, delta, float(held.count.sum())
        self._strings, self._count = [text.encode() + _END for text in held.text], held.count
        self._typical = np.argsort(-held.count, kind="stable")[:_TYPICAL]
        self._length = np.array([len(self._strings[index]) for index in self._typical])
        self._mean_length = float(np.average(list(map(len, self._strings)), weights=held.count))
        self._prefixes = cache(self._count_prefixes)

    def curator(self) -> Baseline:
        """The best chances that the guarantee allows, if an unheld string has none."""
        grow, chances = math.exp(self.epsilon), [0.0]
        while (last := chances[-1]) < 1:
            chances.append(min(grow * last + self.delta, 1 - (1 - last - self.delta) / grow, 1))

        def chance(count: float) -> float:
            return float(np.interp(count, range(len(chances)), chances))

        return Baseline("", chance, self._mean_length, self.users)

    def triehh(self, levels: int, step: int) -> Baseline:
        """Each level samples users, who vote for ``step`` more bytes. A prefix needs theta."""
        votes = next(
            theta
            for theta in count_from(5)
            if math.factorial(theta) * (theta - 3) / (theta - 2) >= 1 / self.delta
            and theta >= math.expm1(self.epsilon / levels)
        )
        rate, others = -math.expm1(-self.epsilon / levels) / votes, self._others(levels, step)

        def chance(count: float) -> float:
            voters = np.maximum(np.rint(others + count).astype(np.int64), votes - 1)
            passes = bdtrc(votes - 1, voters, rate)
            passes[np.arange(levels)[:, None] * step >= self._length] = 1  # it has ended by then
            return float(np.mean(passes.prod(axis=0) * (self._length <= levels * step)))

        upload = min(self._mean_length, levels * step)
        return Baseline(f"levels: {levels}, votes: {votes}", chance, upload, self.users)

    def prefix_extension(self, levels: int, step: int, kept: int) -> Baseline:
        """Each level has a group of users, who report a prefix by optimal local hashing.

        The server keeps the ``kept`` highest among the last level's prefixes with ``step`` more
        bytes. Estimates are taken as normal, and the true prefixes as rivals at every level.
        """
        grow, rng = math.exp(self.epsilon), np.random.default_rng(0)
        sd = math.sqrt(4 * grow / (grow - 1) ** 2 * self.users * levels)
        cuts = np.empty((levels, 1))
        for level in range(levels):
            empty = (kept if level else 1) * 256**step
            true = np.sort(list(self._prefixes((level + 1) * step).values()))[-max(_KEPT) :]
            # The highest of so many normal estimates, from the gaps between uniform numbers.
            highest = -ndtri(rng.exponential(size=(_DRAWS, kept)).cumsum(axis=1) / (empty + 1))
            rivals = np.hstack((sd * highest, rng.normal(true, sd, (_DRAWS, len(true)))))
            cuts[level] = np.sort(rivals, axis=1)[:, -kept].mean()
        cuts[-1] = max(cuts[-1, 0], -sd * ndtri(_FALSE_LIST / empty))
        others = self._others(levels, step)

        def chance(count: float) -> float:
            passes = ndtr((others + count - cuts) / sd).prod(axis=0)
            return float(np.mean(passes * (self._length <= levels * step + 1)))  # needs no end mark

        setting = f"groups: {levels}, bytes each: {step}, kept: {kept}"
        return Baseline(setting, chance, _HASH_REPORT, self.users)

    def tuned(self) -> dict[str, Baseline]:
        """Each at its least threshold.

        Prefix extension adds at most three bytes a level, since the server checks every user's
        report against every candidate.
        """

        def levels(step: int) -> range:
            return range(1, math.ceil(_LONGEST / step) + 1)

        def best(tried: Iterable[Baseline]) -> Baseline:
            return min(tried, key=Baseline.found_at)

        return {
            "trusted curator": self.curator(),
            "TrieHH, whole strings": self.triehh(1, int(self._length.max())),
            "TrieHH": best(self.triehh(n, 1) for n in levels(1)),
            "prefix extension": best(
                self.prefix_extension(n, step, kept)
                for step, kept in product((1, 2, 3), _KEPT)
                for n in levels(step)
            ),
        }

    def _others(self, levels: int, step: int) -> Floats:
        """(levels, typical) the users of other strings with a typical string's prefix."""
        sizes, typical = range(step, levels * step + 1, step), self._typical
        users = [[self._prefixes(n)[self._strings[i][:n]] for i in typical] for n in sizes]
        return np.asarray(np.subtract(users, self._count[typical]), float)

    def _count_prefixes(self, size: int) -> Counter[bytes]:
        users: Counter[bytes] = Counter()
        for string, count in zip(self._strings, self._count.tolist(), strict=True):
            users[string[:size]] += count
        return users
