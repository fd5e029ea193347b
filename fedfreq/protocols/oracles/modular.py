"""The number theory and the transform behind the oracles whose reports are cyclic shifts."""

import math
from collections.abc import Iterable
from functools import lru_cache
from itertools import count

import numpy as np

from fedfreq.arrays import Bools, Floats, Ints
from fedfreq.randomness import generator

_CACHED = 4  # tables of up to 80 MB each


@lru_cache(maxsize=256)
def prime_from(least: int, step: int = 1) -> int:
    """The first prime from ``least`` on that is 1 more than a multiple of ``step``."""
    first = max(least, 2)
    return next(n for n in count(first + (1 - first) % step, step) if _factors(n) == [n])


@lru_cache(maxsize=1)
def primes_to(most: int) -> Ints:
    prime = np.arange(most + 1) > 1
    for factor in range(2, math.isqrt(most) + 1):
        prime[factor**2 :: factor] = False
    return np.flatnonzero(prime)


@lru_cache(maxsize=_CACHED)
def logarithms(prime: int) -> Ints:
    """(prime,) the discrete logarithm of each residue to the least primitive root; 0 for 0."""
    orders = [(prime - 1) // factor for factor in _factors(prime - 1)]
    root = next(r for r in count(1) if all(pow(r, order, prime) != 1 for order in orders))
    powers = np.ones(1, np.int64)
    while len(powers) < prime - 1:
        powers = np.append(powers, powers * pow(root, len(powers), prime) % prime)
    table = np.zeros(prime, np.int64)
    table[powers[: prime - 1]] = np.arange(prime - 1)
    return table


@lru_cache(maxsize=_CACHED)
def hyperplane(prime: int, dimension: int) -> Ints:
    """A hyperplane of the projective space of GF(prime)^dimension, as a Singer difference set.

    A matrix M whose powers move one vector v through all K points numbers them: point i is M^i v.
    The hyperplanes are then the K cyclic shifts of the points whose first coordinate is 0.
    """
    points = (prime**dimension - 1) // (prime - 1)
    step = _singer_cycle(prime, dimension, points)
    block = math.isqrt(points) + 1
    vectors = _orbit(step, block, prime)
    firsts = _orbit(_power(step, block, prime).T, block, prime)
    # The products stay under 2^53, where floating point is exact.
    coordinate = (firsts.astype(float) @ vectors.T.astype(float)).astype(np.int64) % prime
    return np.flatnonzero(coordinate.ravel()[:points] == 0)


def correlation(tallies: Ints, patterns: Iterable[Bools], shifts: int) -> Floats:
    """(shifts,) the sum over rows r and places k of tallies[r, k] patterns[r, (k + shift) % n].

    Both are (rows, n). The sums are whole, so the transform's rounding errors can be rounded away.
    """
    length = tallies.shape[1] + shifts - 1
    unit = 1 << max(length.bit_length() - 4, 0)  # 9 to 16 such units are a quick length
    size = next(m * unit for m in (1, 2, 4, 6, 8, 9, 10, 12, 15, 16) if m * unit >= length)
    spectrum = np.zeros(size // 2 + 1, complex)
    for tally, pattern in zip(tallies, patterns, strict=True):
        spectrum += np.fft.rfft(tally, size).conj() * np.fft.rfft(np.resize(pattern, length), size)
    return np.rint(np.fft.irfft(spectrum, size)[:shifts]) + 0.0


def _singer_cycle(prime: int, dimension: int, points: int) -> Ints:
    """The companion matrix of a polynomial whose root has the order ``points``, up to scalars.

    Only in a field are there that many units. The search is seeded, so every node finds the same.
    """
    rng, matrix = generator(0), np.eye(dimension, k=-1, dtype=np.int64)

    def scalar(exponent: int) -> bool:
        return not _power(matrix, exponent, prime)[1:, 0].any()

    while True:
        matrix[:, -1] = rng.bit_generator.random_raw(dimension) % prime
        full = matrix[0, -1] and scalar(points)
        if full and not any(scalar(points // factor) for factor in _factors(points)):
            return matrix


def _orbit(matrix: Ints, length: int, prime: int) -> Ints:
    """(length, dimension) the first unit vector, times each power of the matrix."""
    vectors = np.eye(1, len(matrix), dtype=np.int64)
    while len(vectors) < length:
        vectors, matrix = np.vstack((vectors, vectors @ matrix.T % prime)), matrix @ matrix % prime
    return vectors[:length]


def _power(matrix: Ints, exponent: int, prime: int) -> Ints:
    result = np.eye(len(matrix), dtype=np.int64)
    for bit in f"{exponent:b}":
        result = result @ result % prime
        if bit == "1":
            result = result @ matrix % prime
    return result


def _factors(number: int) -> list[int]:
    """Its distinct prime factors."""
    found, factor = [], 2
    while factor * factor <= number:
        if number % factor == 0:
            found.append(factor)
            while number % factor == 0:
                number //= factor
        factor += 1
    return found + [number] * (number > 1)
