"""A protocol from outside fedfreq, in one file, with one option of its own."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedfreq import Ask, Cost, Estimate, Option, Protocol


@dataclass(frozen=True)
class Thinned(Protocol):
    """Randomised response on one item, by the share of the users who speak at all."""

    local = True
    options: ClassVar = {"speaking_share": Option(float, 1.0, "Who speaks.", low=0.01, high=1)}

    epsilon: float
    share: float

    @classmethod
    def next_round(cls, setting, past):
        this = cls(len(setting.domain), setting.options.epsilon, setting.options.speaking_share)
        return Ask(this, len(past)) if len(past) < setting.cohorts else None

    @classmethod
    def estimators(cls):
        return {"inverse": inverse}

    @property
    def length(self):
        return 2 + self.domain_size

    @property
    def honesty(self):
        return np.expm1(self.epsilon) / (np.exp(self.epsilon) + self.domain_size)

    def encode(self, users, domain, rng):
        users = users.capped(1, rng)
        held = np.full(len(users), self.domain_size)
        held[users.owner] = users.item
        random = rng.integers(self.domain_size + 1, size=len(users))
        told = np.where(rng.random(len(users)) < self.honesty, held, random)
        told = told[rng.random(len(users)) < self.share]
        return np.append(len(users), np.bincount(told, minlength=self.domain_size + 1))

    def cost(self, delta, adjacency):
        return Cost(self.epsilon)

    def facts(self):
        return {"honesty": float(self.honesty), "share_used": self.share}


def inverse(sums, domain):
    total, honesty = sum(s.total for s in sums), sums[0].protocol.honesty
    shares = total[1:-1] / max(total[1:].sum(), 1)
    return Estimate(float(total[0]), (shares - (1 - honesty) / (len(domain) + 1)) / honesty)
