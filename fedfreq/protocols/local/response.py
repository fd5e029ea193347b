"""Randomised response over a few answers, as the pilot and the side question use it."""

import math
from dataclasses import dataclass

import numpy as np

from fedfreq.arrays import Floats, Ints

_Z = 1.96


def flip_odds(epsilon: float) -> float:
    """e^-epsilon, which is 0 only where epsilon is infinite."""
    return 0.0 if math.isinf(epsilon) else math.exp(-min(epsilon, 700))


def respond(answers: Ints, choices: int, epsilon: float, rng: np.random.Generator) -> Ints:
    """(choices,) counts. A user's own answer is e^epsilon times as likely as any other."""
    noisy = rng.random(len(answers)) < choices * _false_chance(choices, epsilon)
    noise = rng.integers(choices, size=np.count_nonzero(noisy))
    return np.bincount(np.concatenate((answers[~noisy], noise)), minlength=choices)


def _false_chance(choices: int, epsilon: float) -> float:
    odds = flip_odds(epsilon)
    return odds / (1 + (choices - 1) * odds)


@dataclass(frozen=True, eq=False)
class Responses:
    """An answer that the share s of users would give is seen with the chance base + gain s."""

    seen: Ints
    epsilon: float

    @property
    def users(self) -> int:
        return max(int(self.seen.sum()), 1)

    @property
    def base(self) -> float:
        return _false_chance(len(self.seen), self.epsilon)

    @property
    def gain(self) -> float:
        return 1 - len(self.seen) * self.base

    @property
    def shares(self) -> Floats:
        """(choices,) the unbiased estimates, which may leave [0, 1]."""
        return np.asarray((self.seen / self.users - self.base) / self.gain)

    def score(self, *answers: int) -> float:
        """By how many deviations these answers together stand out from the noise."""
        seen = self.seen[list(answers)].sum() / self.users
        return 2 * math.sqrt(self.users) * (_angle(seen) - _angle(len(answers) * self.base))

    def most(self, *answers: int) -> float:
        """The upper 97.5% limit of the share of these answers together."""
        seen = (self.seen[list(answers)].sum() + 1) / self.users
        angle = min(_angle(seen) + _Z / (2 * math.sqrt(self.users)), math.pi / 2)
        return min(max((math.sin(angle) ** 2 - len(answers) * self.base) / self.gain, 0), 1)


def _angle(share: float) -> float:
    """On this scale a share of n reports has the variance 1 / 4n, however small it is."""
    return math.asin(math.sqrt(min(share, 1)))
