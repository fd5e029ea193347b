"""Protocols whose privacy claims are false, and two unusual ones whose claims are true."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fedfreq import Ask, Cost, Option, Protocol
from fedfreq.protocols.local.pckv import PCKV
from fedfreq.protocols.local.privkvm import PrivKVM
from fedfreq.protocols.sketch.protocol import Sketch


@dataclass(frozen=True)
class Bits(Protocol):
    """A bit an item, each flipped at half of ``spend`` x epsilon. A user keeps ``kept`` items."""

    local = True
    options: ClassVar = {"spend": Option(float, 1.0, low=0), "kept": Option(int, 1, low=1)}

    epsilon: float
    spend: float
    kept: int

    @classmethod
    def next_round(cls, setting, past):
        told = setting.options
        this = cls(len(setting.domain), told.epsilon, told.spend, told.kept)
        return Ask(this, len(past)) if len(past) < setting.cohorts else None

    @classmethod
    def estimators(cls):
        return {}

    @property
    def length(self):
        return 1 + self.domain_size

    def held(self, users, rng):
        return np.bincount(users.capped(self.kept, rng).item, minlength=self.domain_size)

    def encode(self, users, domain, rng):
        held, flip = self.held(users, rng), 1 / (1 + math.exp(self.spend * self.epsilon / 2))
        shown = rng.binomial(held, 1 - flip) + rng.binomial(len(users) - held, flip)
        return np.append(len(users), shown)

    def cost(self, delta, adjacency):
        return Cost(self.epsilon)


class Truthful(Bits):
    def encode(self, users, domain, rng):
        return np.append(len(users), self.held(users, rng))


class Counts(Truthful):
    """Laplace noise for the user count and one item, with no `moves`. Its claim is true."""

    local = False
    noise_dispersion = 1.0

    def noise(self):
        fall = math.exp(-self.spend * self.epsilon / 2)
        return np.full(self.length, 2 * fall / (1 - fall) ** 2)


class SharedCoin(Bits):
    """All the users of a call send the same random index, which says nothing of any of them."""

    one_hot = True

    def encode(self, users, domain, rng):
        vector = np.zeros(self.length, np.int64)
        vector[[0, rng.integers(1, self.length)]] = len(users)
        return vector


class HalfNoise(Sketch):
    def noise(self):
        return super().noise() / 2


class FreePilot(Sketch):
    """A pilot that asks everyone spends a whole budget, and is not charged."""

    def noised(self, epsilon, delta, adjacency, **shares):
        return super().noised(epsilon / self.share, delta, adjacency, **shares)

    def cost(self, delta, adjacency):
        return super().cost(delta, adjacency) if self.rows else Cost(0.0, delta * self.share)


class RareNoise(PCKV):
    def chances(self):
        hidden, shown = super().chances()
        return 0.9 * hidden, shown


class LoudPilot(PCKV):
    def reports(self, users, asked, rng):
        louder = replace(self, epsilon=1.2 * self.epsilon) if self.variant == "sizes" else self
        return PCKV.reports(louder, users, asked, rng)


class LoudPasses(PrivKVM):
    """Each later pass spends three times its share, which is still far less than the whole."""

    def reports(self, users, asked, rng):
        louder = replace(self, value_epsilon=3 * self.value_epsilon) if self.index else self
        return PrivKVM.reports(louder, users, asked, rng)
