"""The oracles whose report is one cell, which supports the inputs of a hyperplane."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedfreq.arrays import Bools, Floats, Ints
from fedfreq.protocols.oracles import modular
from fedfreq.protocols.oracles.base import Oracle

_NEAR_BEST = 1.002  # PGR takes the fewest cells whose variance is within this of the best
_LARGEST_PRIME = 3200  # whose plane already has more points than a vector has cells


@dataclass(frozen=True)
class Hadamard(Oracle):
    """Hadamard response (Acharya, Sun and Zhang, 2019), in its form with one block.

    Input x has row x + 1 of Sylvester's matrix. A column where that row is +1 is e^epsilon times
    as likely as one where it is -1, and every row has as many of each.
    """

    named = 1

    @property
    def width(self) -> int:
        return 1 << self.size.bit_length()

    def chances(self) -> tuple[float, float]:
        return self.odds / (self.odds + 1), 0.5

    def randomise(self, items: Ints, rng: np.random.Generator) -> Ints:
        row, column = items + 1, rng.integers(self.width, size=len(items))
        minus = rng.random(len(items)) < 1 / (self.odds + 1)
        # Changing a bit that the row has pairs each column with one of the other sign.
        return np.asarray(column ^ (row & -row) * (np.bitwise_count(row & column) & 1 ^ minus))

    def support(self, tally: Ints) -> Floats:
        signed = _transformed(tally)
        return np.asarray((signed[0] + signed[1 : self.size + 1]) / 2)

    def crafted(self, fakes: int, targets: Ints, rng: np.random.Generator) -> Ints:
        rows = np.bincount(targets + 1, minlength=self.width)
        return self.best_cells(fakes, _transformed(rows), rng)


def _transformed(vector: Ints) -> Ints:
    """The fast Walsh-Hadamard transform."""
    for _ in range(len(vector).bit_length() - 1):
        vector = np.concatenate((vector[::2] + vector[1::2], vector[::2] - vector[1::2]))
    return vector


@dataclass(frozen=True)
class PGR(Oracle):
    """Projective geometry response (Feldman, Nelson, Nguyen and Talwar, 2022).

    Cells are the points of a projective space, and each input has a hyperplane. A point in it is
    e^epsilon times as likely as one outside, and all hyperplanes are as large. In Singer's
    numbering the hyperplane of x is that of 0 shifted by x, so one correlation decodes all.
    """

    named = 1

    @cached_property
    def space(self) -> tuple[int, int]:
        """The field's prime, and the dimension. A line, of dimension 2, is randomised response."""
        most = self.most_cells
        prime, dimension = np.meshgrid(
            modular.primes_to(_LARGEST_PRIME).astype(float), np.arange(3, most.bit_length() + 1)
        )
        points = _points(prime, dimension)
        fits = (self.size <= points) & (points <= most)
        prime = np.append(prime[fits], modular.prime_from(self.size - 1))
        dimension = np.append(dimension[fits], 2)
        p, q = _chances(prime, dimension, self.odds)
        variance = q * (1 - q) / (p - q) ** 2 + (1 - p - q) / (p - q) / self.size
        near = variance <= _NEAR_BEST * variance.min()
        best = np.where(near, _points(prime, dimension), np.inf).argmin()
        return int(prime[best]), int(dimension[best])

    @property
    def width(self) -> int:
        return int(_points(*self.space))

    def chances(self) -> tuple[float, float]:
        return _chances(*self.space, self.odds)

    def randomise(self, items: Ints, rng: np.random.Generator) -> Ints:
        plane, users = modular.hyperplane(*self.space), len(items)
        uniform = rng.random(users) < self.width / ((self.odds - 1) * len(plane) + self.width)
        offset = rng.integers(self.width, size=users)
        offset = np.where(uniform, offset, plane[rng.integers(len(plane), size=users)])
        return np.asarray((offset - items) % self.width)

    def support(self, tally: Ints) -> Floats:
        return modular.correlation(tally[None], [self._pattern], self.size)

    def crafted(self, fakes: int, targets: Ints, rng: np.random.Generator) -> Ints:
        wanted = np.bincount(targets, minlength=self.width)
        supporting = modular.correlation(wanted[None], [self._pattern], self.width)
        return self.best_cells(fakes, supporting.astype(np.int64), rng)

    @property
    def _pattern(self) -> Bools:
        return np.bincount(modular.hyperplane(*self.space), minlength=self.width) > 0


def _points(prime: Any, dimension: Any) -> Any:
    """For numbers or arrays."""
    return (prime**dimension - 1) / (prime - 1)


def _chances(prime: Any, dimension: Any, odds: float) -> tuple[Any, Any]:
    every, plane, shared = (_points(prime, dimension - less) for less in range(3))
    total = (odds - 1) * plane + every
    return odds * plane / total, ((odds - 1) * shared + plane) / total
