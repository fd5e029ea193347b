"""The oracles in which a user picks a hash function, and randomises their input's bucket."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.protocols.base import MAX_CELLS, Setting
from fedfreq.protocols.local.counts import is_whole
from fedfreq.protocols.oracles import modular
from fedfreq.protocols.oracles.base import Oracle, Reports
from fedfreq.protocols.oracles.direct import Unary, bit_violations, noisy_bits, noisy_sums, respond
from fedfreq.protocols.sketch.hashing import buckets
from fedfreq.summation import Layout

_LEAST_PRIME = 500  # one hash in so many says nothing, which adds 0.4% to the variance
_A_BUCKET = 10  # functions, so that the constant one gives all inputs under 5% of their noise
_AT_ONCE = 1 << 16  # hashes that are worked out together, within a processor's cache
_SPREAD = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's step, which its finaliser is made for


@dataclass(frozen=True)
class OLH(Unary):
    """Optimised local hashing (Wang, Blocki, Li and Jha, 2017): randomised response on one of
    ``buckets``, under a hash function that the user picks whatever they hold.

    If ``compact``, a report is a cell that names the function and the bucket. For a prime P that
    is 1 modulo the buckets, function k < P gives x the discrete logarithm of x + k, and function P
    is constant. The ratio (x + k) / (y + k) takes each value but 0 and 1 once, so any two inputs
    share a bucket under exactly one function in ``buckets``. Where x + k is 0 the bucket is random,
    and each report counts for that share.

    Otherwise the function is fully random, and a report travels as the inputs that it supports.
    Those are independent bits, so it is a unary encoding. That is smaller under masks.
    """

    compact: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.compact and not self._fits:
            raise ValueError("there are too many hash functions and buckets to number")

    @classmethod
    def own_fields(cls, setting: Setting) -> dict[str, Any]:
        items, epsilon = len(setting.domain), setting.options.epsilon
        fits = cls(items, epsilon, single=setting.single_item)._fits
        return {"compact": fits and not setting.masked}

    @property
    def buckets(self) -> int:
        return round(self.odds) + 1

    @property
    def named(self) -> int:  # type: ignore[override]
        return int(self.compact)

    @property
    def width(self) -> int:
        return self.buckets * (self._prime + 1) if self.compact else self.size

    def chances(self) -> tuple[float, float]:
        p, q = self.odds / (self.odds + self.buckets - 1), 1 / self.buckets
        return (p - (p - q) / (self._prime + 1) if self.compact else p), q

    def randomise(self, items: Ints, rng: np.random.Generator) -> Reports:
        if not self.compact:
            return super().randomise(items, rng)
        prime = self._prime
        function = rng.integers(prime + 1, size=len(items))
        place = np.where(function < prime, (items + function) % prime, 1)
        bucket = modular.logarithms(prime)[place] % self.buckets
        bucket[place == 0] = rng.integers(self.buckets, size=np.count_nonzero(place == 0))
        return respond(bucket, self.buckets, self.odds, rng) * (prime + 1) + function

    def tally(self, items: Ints, rng: np.random.Generator) -> Ints:
        return (
            self.counted(self.randomise(items, rng)) if self.compact else super().tally(items, rng)
        )

    def support(self, tally: Ints) -> Floats:
        if not self.compact:
            return super().support(tally)
        table = tally.reshape(self.buckets, -1)
        shifted, constant = table[:, :-1], table[0, -1]
        bucket = self._table()
        patterns = (bucket == each for each in range(self.buckets))
        at_zero = shifted.sum(axis=0)[-np.arange(self.size)] / self.buckets
        return np.asarray(modular.correlation(shifted, patterns, self.size) + constant + at_zero)

    def crafted(self, fakes: int, targets: Ints, rng: np.random.Generator) -> Ints:
        if not self.compact:
            return self.filled(fakes, targets, rng)
        # The constant function raises every input alike, and so promotes none.
        supporting = np.zeros((self.buckets + 1, self._prime + 1), np.int64)
        bucket, functions = self._table(), np.arange(self._prime)
        for target in targets:
            supporting[np.roll(bucket, -target), functions] += 1
        return self.best_cells(fakes, supporting[:-1].ravel(), rng)

    def _table(self) -> Ints:
        """(prime,) the bucket of each x + k; past the last for 0."""
        return np.append(self.buckets, modular.logarithms(self._prime)[1:] % self.buckets)

    @property
    def _prime(self) -> int:
        return modular.prime_from(
            max(self.size, _LEAST_PRIME, _A_BUCKET * self.buckets), self.buckets
        )

    @property
    def _fits(self) -> bool:
        most = self.most_cells
        return self.buckets**2 < most and self.buckets * (self._prime + 1) <= most


@dataclass(frozen=True)
class CMS(Oracle):
    """Apple's count mean sketch (2017). A user picks one of ``hashes`` public functions, whatever
    they hold, and tells each of its ``buckets`` by randomised response at half of epsilon.

    Each function has a block of cells: the users who picked it, then its buckets. The chance q
    is an average over the ``salt``. Under any one salt, frequent inputs add ``crosstalk``.
    """

    named = 0

    salt: int = 0
    hashes: int = 1024
    buckets: int = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        whole = is_whole(self.hashes, 2, MAX_CELLS) and is_whole(self.buckets, 2, MAX_CELLS)
        if not (whole and self.width < MAX_CELLS):
            raise ValueError(f"a sketch has 2 hashes and buckets, to {MAX_CELLS:,} cells")

    @classmethod
    def own_fields(cls, setting: Setting) -> dict[str, Any]:
        return super().own_fields(setting) | {"salt": setting.salt}

    @property
    def width(self) -> int:
        return self.hashes * (1 + self.buckets)

    @property
    def least_chance(self) -> float:
        return 1 / (math.sqrt(self.odds) + 1)

    def chances(self) -> tuple[float, float]:
        flip = self.least_chance
        return 1 - flip, flip + (1 - 2 * flip) / self.buckets

    @property
    def crosstalk(self) -> float:
        return 1 / (self.hashes * (self.buckets - 1))

    def randomise(self, items: Ints, rng: np.random.Generator) -> Ints:
        """(users, 1 + buckets) the function and the bits."""
        function, bucket = self._picked(items, rng)
        return np.column_stack((function, noisy_bits(bucket, self.buckets, *self._bit, rng)))

    def counted(self, reports: Reports) -> Ints:
        start = reports[:, 0] * (1 + self.buckets)
        user, bucket = reports[:, 1:].nonzero()
        return np.bincount(np.append(start, start[user] + 1 + bucket), minlength=self.width)

    def tally(self, items: Ints, rng: np.random.Generator) -> Ints:
        if len(items) < self.hashes:
            return self.counted(self.randomise(items, rng))
        function, bucket = self._picked(items, rng)
        held = np.bincount(function * self.buckets + bucket, minlength=self.hashes * self.buckets)
        held = held.reshape(self.hashes, -1)
        users = held.sum(axis=1)
        return _blocks(users, noisy_sums(held, users[:, None], *self._bit, rng))

    def support(self, tally: Ints) -> Floats:
        starts = 1 + (1 + self.buckets) * np.arange(self.hashes)[:, None]
        inputs, step = np.arange(self.size), max(_AT_ONCE // self.hashes, 1)
        chunks = (inputs[first : first + step] for first in range(0, self.size, step))
        sums = [tally.take(starts + self._every(chunk)).sum(axis=0) for chunk in chunks]
        return np.concatenate(sums).astype(float)

    def facts(self) -> Mapping[str, Any]:
        return {**super().facts(), **({} if self.pilot else {"hashes": self.hashes})}

    def uniform(self, fakes: int, rng: np.random.Generator) -> Ints:
        users = rng.multinomial(fakes, np.full(self.hashes, 1 / self.hashes))
        return _blocks(users, rng.binomial(users[:, None], 0.5, (self.hashes, self.buckets)))

    def crafted(self, fakes: int, targets: Ints, rng: np.random.Generator) -> Ints:
        """The targets' bits are set, and others at a rate that gives a report its usual weight."""
        users = rng.multinomial(fakes, np.full(self.hashes, 1 / self.hashes))
        wanted = np.zeros((self.hashes, self.buckets), bool)
        np.put_along_axis(wanted, self._every(targets), True, axis=1)
        lacking = self.buckets * self.chances()[1] - wanted.sum(axis=1)
        rate = lacking.clip(0) / (~wanted).sum(axis=1).clip(1)
        return _blocks(users, rng.binomial(users[:, None], np.where(wanted, 1, rate[:, None])))

    def key_violations(self, total: Ints, chance: float) -> Iterator[str]:
        yield from super().key_violations(total, chance)
        if not self.pilot:
            table, users = total[1:].reshape(self.hashes, -1), int(total[0])
            if table[:, 0].sum(dtype=float) != users or (table > table[:, :1]).any():
                yield "the reports do not add up to the number of users"
            yield from bit_violations(table[:, 1:], users, self.buckets, *self._bit, chance)

    def _listed(self, plain: Layout) -> Layout:
        return replace(plain, blocks=self.hashes)

    @property
    def _bit(self) -> tuple[float, float]:
        """The chance of a 1 in the input's bucket, and in another."""
        return 1 - self.least_chance, self.least_chance

    def _picked(self, items: Ints, rng: np.random.Generator) -> tuple[Ints, Ints]:
        """(users,) each user's function, and their input's bucket under it."""
        function = rng.integers(self.hashes, size=len(items))
        return function, self._bucket(function, items)

    def _every(self, items: Ints) -> Ints:
        """(hashes, items) buckets."""
        return self._bucket(np.arange(self.hashes)[:, None], items)

    def _bucket(self, function: Ints, items: Ints) -> Ints:
        pairs = (function * self.size + items).view(np.uint64) * _SPREAD
        return buckets(pairs.ravel(), self.salt, 1, self.buckets).reshape(pairs.shape)


def _blocks(users: Ints, table: Ints) -> Ints:
    return np.column_stack((users, table)).ravel()
