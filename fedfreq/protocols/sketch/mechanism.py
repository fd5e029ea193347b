"""The count sketch of Wu, Zhu, Kairouz and Braverman (2023), with a cap and distributed noise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.domain import Domain
from fedfreq.privacy.accounting import Moves, calibrate, epsilon_spent
from fedfreq.protocols.base import MAX_CELLS, Cost, Protocol
from fedfreq.protocols.bounding import MAX_BOUND, TOPS
from fedfreq.protocols.sketch import hashing
from fedfreq.summation import BREACH
from fedfreq.users import Users

MAX_ROWS = 64
USERS, OUTSIDE, CLIPPED, SIZES = range(4)


@dataclass(frozen=True)
class CountSketch(Protocol):
    """A vector is the tallies, then a table of ``rows`` x ``width`` cells.

    A slot is an item or, with ``values``, 2 x item for its value rounded up to +1 and
    2 x item + 1 for it rounded down to -1. A ``dense`` table has one row and one cell a slot.
    ``sizes`` adds the tally of how many items users hold. Variances are those of a round's sum.
    """

    rows: int
    width: int
    bound: int = 1
    dense: bool = False
    values: bool = False
    sizes: bool = False
    bucket_salt: int = 0
    sign_salt: int = 0
    table_variance: float = 0.0
    users_variance: float = 0.0
    flags_variance: float = 0.0
    sizes_variance: float = 0.0

    def __post_init__(self) -> None:
        if min(self.rows, self.width) < 1 or self.rows * self.width > MAX_CELLS:
            raise ValueError(f"a sketch holds 1 to {MAX_CELLS:,} cells")
        if not 1 <= self.bound <= MAX_BOUND or self.rows > MAX_ROWS:
            raise ValueError(f"a sketch has 1 to {MAX_ROWS} rows and a bound up to {MAX_BOUND}")
        if self.dense and (self.rows, self.width) != (1, self.slots):
            raise ValueError("a direct table has one row and one cell a slot")

    @property
    def slots(self) -> int:
        return self.domain_size * (2 if self.values else 1)

    @property
    def length(self) -> int:
        return counter_cells(self.sizes) + self.rows * self.width

    def table(self, total: Ints) -> Ints:
        """The (rows, width) table in a vector."""
        return total[counter_cells(self.sizes) :].reshape(self.rows, self.width)

    def places(self, domain: Domain, slots: Ints | None = None) -> tuple[Ints, Ints]:
        """The (rows, slots) buckets and signs of the given slots, by default all."""
        slots = np.arange(self.slots) if slots is None else slots
        if self.dense:
            return slots[None], np.ones((1, len(slots)), np.int64)
        prints = domain.fingerprints[slots >> self.values]
        if self.values:
            prints = np.where(slots & 1, ~prints, prints)
        return (
            hashing.buckets(prints, self.bucket_salt, self.rows, self.width),
            hashing.signs(prints, self.sign_salt, self.rows),
        )

    def encode(self, users: Users, domain: Domain, rng: np.random.Generator) -> Ints:
        kept = users.capped(self.bound, rng)
        slots = kept.item
        if self.values:
            assert kept.value is not None
            slots = 2 * slots + (rng.uniform(-1, 1, len(slots)) >= kept.value)
        if self.dense:  # a user's items are distinct, so there is nothing to clip
            table = np.bincount(slots, minlength=self.slots)
        else:
            table = self._hashed(kept, slots, domain)
        return np.concatenate((_counters(users, self.sizes, self.values, rng), table))

    def _hashed(self, users: Users, slots: Ints, domain: Domain) -> Ints:
        """(rows x width,) the sum of the users' tables, each clipped to [-1, 1]."""
        size = self.rows * self.width
        alone = self.bound == 1 or users.sizes.max(initial=0) <= 1
        copies = np.ones(1, np.int64)
        if alone and len(slots) > self.slots // 8:  # hash each slot once
            counts = np.bincount(slots)
            slots = np.flatnonzero(counts)
            copies = counts[slots]
        buckets, signs = self.places(domain, slots)
        cells = buckets + np.arange(0, size, self.width)[:, None]
        if alone:
            return np.bincount(cells.ravel(), (signs * copies).ravel(), size).astype(np.int64)
        # Sort to bring together a user's entries in one cell; the last bit carries the sign.
        entries = np.sort(((users.owner * size + cells) << 1 | (signs > 0)).ravel())
        first = np.flatnonzero(np.diff(entries >> 1, prepend=-1))
        clipped = np.sign(np.add.reduceat(2 * (entries & 1) - 1, first))
        return np.bincount((entries[first] >> 1) % size, clipped, size).astype(np.int64)

    def noise(self) -> Floats | None:
        if not self.table_variance:
            return None
        variance = np.full(self.length, float(self.table_variance))
        variance[: counter_cells(self.sizes)] = self.sizes_variance
        variance[USERS] = self.users_variance
        variance[[OUTSIDE, CLIPPED]] = self.flags_variance
        return variance

    def moves(self, adjacency: str) -> tuple[Moves, ...]:
        """How far one user can move the sum. This is the privacy argument.

        A vector is a sum over users, each of whose parts depends on that user's rows and fresh
        coins alone. For any coins, the cap and the clip leave a user at most ``bound`` cells of
        +1 or -1 in each row. They add 1 to the count, 0 or 1 to each flag, and 1 to at most one
        size. Replacing a user takes one such part away and adds another: the count stays, each
        flag still moves by at most 1, and two moves stack where signs are opposed.
        """
        replacing = adjacency == "replace"
        parts = 2 if replacing else 1
        touched = self.rows * min(self.bound, self.width, self.domain_size)
        moves = (
            Moves(self.table_variance, parts * touched, may_stack=replacing and not self.dense),
            Moves(self.users_variance, 0 if replacing else 1),
            Moves(self.flags_variance, 2 if self.values else 1),
            Moves(self.sizes_variance, parts if self.sizes else 0),
        )
        return tuple(part for part in moves if part.count)

    def cost(self, delta: float, adjacency: str) -> Cost:
        """A sliver of delta pays for an unlucky graph in the secure sum."""
        return Cost(epsilon_spent(self.moves(adjacency), delta - BREACH), delta)

    def noised(
        self, epsilon: float, delta: float, adjacency: str, sizes_share: float = 0.02
    ) -> Self:
        """This sketch with the least noise that keeps its cost within (epsilon, delta).

        The tallies take small shares of the precision (moves over variance), the table the rest.
        """
        if math.isinf(epsilon):
            return self
        users_share, flags_share = 0.03, 0.01
        rest = 1 - users_share - flags_share * (1 + self.values) - sizes_share * self.sizes
        touched = self.moves("add-remove")[0].count

        def at(scale: float) -> Any:
            return replace(
                self,
                table_variance=scale * touched / rest,
                users_variance=scale / users_share,
                flags_variance=scale / flags_share,
                sizes_variance=scale / sizes_share if self.sizes else 0.0,
            )

        noised: Self = at(calibrate(lambda s: at(s).moves(adjacency), epsilon, delta - BREACH))
        return noised

    def facts(self) -> Mapping[str, Any]:
        return {
            "rows": self.rows,
            "width": self.width,
            "one_cell_an_item": self.dense,
            "max_items": self.bound,
            "noise_sigma": math.sqrt(self.table_variance),
        }


def counter_cells(sizes: bool) -> int:
    return SIZES + (len(TOPS) if sizes else 0)


def _counters(users: Users, sizes: bool, values: bool, rng: np.random.Generator) -> Ints:
    """A user raises each flag with the share of their own rows that it concerns."""
    vector = np.zeros(counter_cells(sizes), np.int64)
    vector[USERS] = len(users)
    if users.outside.any():
        draw = rng.random(len(users)) * (users.sizes + users.outside)
        vector[OUTSIDE] = np.count_nonzero(draw < users.outside)
    if values and users.clipped is not None and users.clipped.any():
        clipped = np.bincount(users.owner[users.clipped], minlength=len(users))
        vector[CLIPPED] = np.count_nonzero(rng.random(len(users)) * users.sizes < clipped)
    if sizes:
        bins = np.searchsorted(TOPS[:-1], users.sizes[users.sizes > 0])
        vector[SIZES:] = np.bincount(bins, minlength=len(TOPS))
    return vector
