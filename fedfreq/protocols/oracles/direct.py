"""The oracles whose reports name the inputs that they support."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedfreq.arrays import Bools, Ints
from fedfreq.protocols.binomial import implausible
from fedfreq.protocols.oracles.base import Oracle, Reports
from fedfreq.protocols.oracles.subsets import subsets, sweep_is_faster, swept

_SWEEP_WORK = 200  # a step of the sweep takes about as long as making so many plain cells


@dataclass(frozen=True)
class GRR(Oracle):
    """Generalised randomised response. The true input is e^epsilon times as likely as another."""

    named = 1

    def chances(self) -> tuple[float, float]:
        q = 1 / (self.odds + self.size - 1)
        return self.odds * q, q

    def randomise(self, items: Ints, rng: np.random.Generator) -> Ints:
        return respond(items, self.size, self.odds, rng)


def respond(answers: Ints, choices: int, odds: float, rng: np.random.Generator) -> Ints:
    """(users,) each answer, or a uniform one in its place."""
    noisy = rng.random(len(answers)) < choices / (odds + choices - 1)
    return np.where(noisy, rng.integers(choices, size=len(answers)), answers)


@dataclass(frozen=True)
class Unary(Oracle):
    """A bit for each input: the user's own is 1 with the chance p, and each other with q.

    Two users' reports differ in the distribution of two bits, so epsilon is at most
    ln(p (1 - q) / (q (1 - p))).
    """

    named = 0

    def randomise(self, items: Ints, rng: np.random.Generator) -> Reports:
        return noisy_bits(items, self.size, *self.chances(), rng)

    def tally(self, items: Ints, rng: np.random.Generator) -> Ints:
        held = np.bincount(items, minlength=self.size)
        return noisy_sums(held, len(items), *self.chances(), rng)

    def key_violations(self, total: Ints, chance: float) -> Iterator[str]:
        yield from super().key_violations(total, chance)
        if not (self.pilot or self.named):
            yield from bit_violations(total[1:], int(total[0]), self.size, *self.chances(), chance)


def noisy_bits(own: Ints, width: int, p: float, q: float, rng: np.random.Generator) -> Bools:
    """(users, width) bits that are 1 with the chance q, or p at each user's ``own`` place."""
    bits = rng.random((len(own), width)) < q
    bits[np.arange(len(own)), own] = rng.random(len(own)) >= 1 - p
    return bits


def noisy_sums(held: Ints, users: Ints | int, p: float, q: float, rng: np.random.Generator) -> Ints:
    """The sums of ``noisy_bits`` over ``users``, of whom ``held`` own each place.

    All bits are independent, so a sum is two binomial draws.
    """
    return np.asarray(rng.binomial(users - held, q) + held - rng.binomial(held, 1 - p))


def bit_violations(
    sums: Ints, users: int, width: int, p: float, q: float, chance: float
) -> Iterator[str]:
    """The expected number of ones in a report of ``width`` bits does not depend on the data."""
    mean = q + (p - q) / width
    if implausible(sums.sum(dtype=float), float(users) * width, mean, mean, chance):
        yield "the reports hold more or fewer ones than any data would give them"


@dataclass(frozen=True)
class SUE(Unary):
    """Symmetric unary encoding, or basic RAPPOR. Each bit is told at half of epsilon."""

    def chances(self) -> tuple[float, float]:
        q = 1 / (math.sqrt(self.odds) + 1)
        return 1 - q, q


@dataclass(frozen=True)
class OUE(Unary):
    """Optimised unary encoding (Wang, Blocki, Li and Jha, 2017)."""

    def chances(self) -> tuple[float, float]:
        return 0.5, 1 / (self.odds + 1)


@dataclass(frozen=True)
class Subset(Oracle):
    """Subset selection (Ye and Barg, 2018). A report is a set of ``named`` inputs, and one that
    holds the user's is e^epsilon times as likely as one that does not."""

    @cached_property
    def named(self) -> int:
        return max(round(self.size / (self.odds + 1)), 1)

    def chances(self) -> tuple[float, float]:
        p = 1 - self._left_out
        return p, (self.named - 1 + self._left_out) / (self.size - 1)

    def randomise(self, items: Ints, rng: np.random.Generator) -> Ints:
        if self.named == 1:
            return respond(items, self.size, self.odds, rng)[:, None]
        reports = subsets(len(items), self.size - 1, self.named, rng)
        reports += reports >= items[:, None]
        told = np.flatnonzero(rng.random(len(items)) >= self._left_out)
        reports[told, rng.integers(self.named, size=len(told))] = items[told]
        return reports

    def tally(self, items: Ints, rng: np.random.Generator) -> Ints:
        if self.named == 1 or not sweep_is_faster(len(items), self.size, self.named):
            return super().tally(items, rng)
        # A user either sends a uniform subset, or their input and a uniform subset of the others.
        uniform = self._left_out * self.size / (self.size - self.named)
        told = np.bincount(items[rng.random(len(items)) >= uniform], minlength=self.size)
        honest = int(told.sum())
        return told + swept(told, {self.named: len(items) - honest}, {self.named - 1: honest}, rng)

    @property
    def work(self) -> int:
        return self.length * (_SWEEP_WORK if self.named > 1 else 1)

    @property
    def _left_out(self) -> float:
        """1 - p."""
        return (self.size - self.named) / (self.named * self.odds + self.size - self.named)
