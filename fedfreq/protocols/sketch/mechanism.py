"""The count sketch of Wu, Zhu, Kairouz and Braverman (2023), bounded and noised."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Self

import numpy as np

from fedfreq.arrays import TINY, Floats, Ints, Words
from fedfreq.breakdown import MAX_GROUPS
from fedfreq.domain import MAX_ITEMS, Domain
from fedfreq.privacy.accounting import Moves, best_dispersion, calibrate, epsilon_spent
from fedfreq.protocols.base import MAX_CELLS, Cost, Protocol
from fedfreq.protocols.bounding import MAX_BOUND, TOPS, bounded
from fedfreq.protocols.measurements import NO_VALUE
from fedfreq.protocols.sketch import hashing
from fedfreq.protocols.sketch.excess import excess
from fedfreq.summation import BREACH
from fedfreq.users import Users

MAX_ROWS, MAX_TIERS = 64, 32
MOST_DENSE_CELLS = 3 * MAX_ITEMS
_SLOT_KEYS = np.array([0, 2**64 - 1, 0x9E3779B97F4A7C15], np.uint64)  # set an item's slots apart
_GROUP_KEY = np.uint64(0xD1B54A32D192ED03)  # its multiples set an item's groups apart
# The counters' shares of the budget, under normal and under Laplace noise. The number of users
# divides every count, so it gets the most, unless a small dense table counts them more sharply.
_SHARES = {"users": (0.03, 0.06), "flags": (0.005, 0.012), "sizes": (0.015, 0.015)}
_BY_GROUP = 0.85  # of the users' share, where they are also counted by group
_TIERS_SHARE = 0.12  # large, so that a few heavy users stand out
_COLLISION_KURTOSIS = 12  # the least that keeps false discoveries rare with 2 to 7 rows
_REPEATS = 8  # from a pair for so many slots, counting repeats is faster than hashing them
_RECOUNTED, _RECOUNTED_SLOTS = 0.02, 1000


@dataclass(frozen=True)
class CountSketch(Protocol):
    """A table of ``rows`` x ``width`` cells, and a few auxiliary counters: see ``parts``.

    An item is one slot or, with ``values``, three: for a value rounded UP to +1, rounded DOWN to
    -1, and NO_VALUE. A ``dense`` table has one row and one cell a slot. A pilot may have no rows.
    Variances are those of a round's sum, and ``share`` is the round's part of the query's budget.
    With ``groups``, each has slots of its own, and a user fills those of their group alone.
    Format 1 is not ``extended``: it has no third slot, and no parts after the table.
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
    dispersion: float = 0.0
    share: float = 1.0
    extended: bool = True
    groups: int = 0
    tiers: int = 1
    groups_variance: float = 0.0
    tiers_variance: float = 0.0

    breaks_down: ClassVar[bool] = True
    most_rows: ClassVar[int] = MAX_ROWS

    def __post_init__(self) -> None:
        rows = self.most_rows
        if not (0 <= self.rows <= rows and 1 <= self.bound <= MAX_BOUND and self.width >= 1):
            raise ValueError(f"a sketch has at most {rows} rows, and a bound of 1 to {MAX_BOUND}")
        if self.dense and (self.rows, self.width) != (1, self.slots):
            raise ValueError("a dense table has one row and one cell a slot")
        if self.rows * self.width > MAX_CELLS and not self.dense:
            raise ValueError(f"a sketch holds at most {MAX_CELLS:,} cells")
        if not 0 < self.share <= 1:
            raise ValueError("a share of the budget is above 0 and at most 1")
        if not (0 <= self.groups <= MAX_GROUPS and 1 <= self.tiers <= MAX_TIERS):
            raise ValueError(f"a sketch has at most {MAX_GROUPS} groups and {MAX_TIERS} tiers")
        if (self.groups or self.tiers > 1) and not self.extended:
            raise ValueError("a sketch of format 1 has no groups or tiers")
        if self.groups and self.dense and self.width > MOST_DENSE_CELLS:
            raise ValueError(f"a table holds at most {MOST_DENSE_CELLS:,} cells")

    @property
    def slots_per_item(self) -> int:
        return 2 + self.extended if self.values else 1

    @property
    def blocks(self) -> int:
        """The groups, or the one that everyone is in."""
        return self.groups or 1

    @property
    def slots(self) -> int:
        return self.blocks * self.domain_size * self.slots_per_item

    @property
    def twins(self) -> float:
        """How many other slots have all of a slot's cells and signs, on average."""
        return 0.0 if self.dense else float(self.slots * (2.0 * self.width) ** -self.rows)

    @property
    def collision_kurtosis(self) -> float:
        """Of a slot's collision error. With few rows, frequent items can meet it in most."""
        return 0.0 if self.dense else _COLLISION_KURTOSIS / self.rows**2

    @cached_property
    def parts(self) -> dict[str, slice]:
        """Where each part of a vector is.

        users:    1 for each user
        outside, clipped, missing: a user raises at most one of these flags, each with the share of
                  their own items that are outside the domain, were clipped, or have no value
        sizes:    the contribution histogram, unless the layout gives each user one item
        groups:   the users of each group, and then those in none
        tiers:    the users of each tier
        overflow: (groups, tiers, rows) for users past the bound (see bounding.py)
        padding:  (groups, contributions) a user raises one cell for each contribution that they
                  have left, so that a dense table counts the users again
        """
        padded = self.extended and self.dense and self.table_variance > 0
        lengths = {
            **dict.fromkeys(("users", "outside", "clipped"), 1),
            "sizes": len(TOPS) * self.sizes,
            "table": self.rows * self.width,
            "missing": self.extended and self.values,
            "groups": self.groups + bool(self.groups),
            "tiers": self.tiers * (self.tiers > 1),
            "overflow": self.blocks * self.tiers * self.rows * (self.extended and self.sizes),
            "padding": self.blocks * self.contributions * padded,
        }
        edges = pairwise(accumulate(lengths.values(), initial=0))
        return {name: slice(*edge) for name, edge in zip(lengths, edges, strict=True)}

    @property
    def contributions(self) -> int:
        """The most items that a user keeps."""
        return min(self.bound, self.domain_size)

    @property
    def count_variance(self) -> float:
        """The noise in the best estimate of one group's users, or everyone's without groups."""
        counted = self.groups_variance if self.groups else self.users_variance
        return counted and 1 / (1 / counted + 1 / self.recount_variance)

    @property
    def recount_variance(self) -> float:
        """The noise in that number as the table gives it, which it does only with padding."""
        if self.parts["padding"].start == self.length:
            return math.inf
        cells = self.slots // self.blocks + self.sizes * self.tiers + self.contributions
        return cells * self.table_variance / self.contributions**2

    @property
    def length(self) -> int:
        return int(self.parts["padding"].stop)

    def table(self, total: Ints) -> Ints:
        """The (rows, width) table in a vector."""
        return total[self.parts["table"]].reshape(self.rows, self.width)

    def places(self, domain: Domain, slots: Ints | None = None) -> tuple[Ints, Ints]:
        """The (rows, slots) buckets and signs of the given slots, by default all."""
        slots = np.arange(self.slots) if slots is None else slots
        if self.dense:
            return slots[None], np.ones((1, len(slots)), np.int64)
        if self.values:
            item, kind = np.divmod(slots, self.slots_per_item)
            prints = self.fingerprints(domain, item) ^ _SLOT_KEYS[kind]
        else:
            prints = self.fingerprints(domain, slots)
        return (
            hashing.buckets(prints, self.bucket_salt, self.rows, self.width),
            hashing.signs(prints, self.sign_salt, self.rows),
        )

    def fingerprints(self, domain: Domain, item: Ints) -> Words:
        """Of items that are numbered group after group."""
        if not self.groups:
            return domain.fingerprints[item]
        group, item = np.divmod(item, self.domain_size)
        return domain.fingerprints[item] + group.astype(np.uint64) * _GROUP_KEY

    def encode(self, users: Users, domain: Domain, rng: np.random.Generator) -> Ints:
        vector, parts = np.zeros(self.length, np.int64), self.parts
        vector[parts["users"]] = len(users)
        for name, raised in self._flags(users, rng).items():
            vector[parts[name]] = raised
        if self.sizes:
            bins = np.searchsorted(TOPS[:-1], users.sizes[users.sizes > 0])
            vector[parts["sizes"]] = np.bincount(bins, minlength=len(TOPS))
        group, tier = self._strata(users)
        if self.groups:
            vector[parts["groups"]] = np.bincount(group % (self.groups + 1), None, self.groups + 1)
        if self.tiers > 1:
            vector[parts["tiers"]] = np.bincount(tier, minlength=self.tiers)
        if not self.rows:
            return vector
        if self.extended and self.sizes:
            kept, overflow = bounded(users, self.bound, rng)
            overflows = np.bincount(
                (group * self.tiers + tier)[overflow], None, self.blocks * self.tiers
            )
            vector[parts["overflow"]] = overflows.repeat(self.rows)
        else:
            kept = users.capped(self.bound, rng)
        if len(padding := vector[parts["padding"]]):
            short = (users.sizes < self.contributions) & (group >= 0)
            held = np.bincount(
                (group * self.contributions + users.sizes)[short], None, len(padding)
            )
            padding[:] = held.reshape(self.blocks, -1).cumsum(axis=1).ravel()
        vector[parts["table"]] = self._table(kept, domain, rng)
        return vector

    def _strata(self, users: Users) -> tuple[Ints, Ints]:
        """(users,) each user's group and tier."""
        return _classes(users.group, self.groups, users), _classes(
            users.tier, self.tiers * (self.tiers > 1), users
        )

    def _flags(self, users: Users, rng: np.random.Generator) -> dict[str, int]:
        """How many users raise each flag: that of one of their items, drawn at random."""
        marks = {"clipped": users.clipped, "missing": users.missing} if self.values else {}
        marked = {name: mark for name, mark in marks.items() if mark is not None and mark.any()}
        if not (marked or users.outside.any()):
            return {}
        drawn = rng.integers(np.maximum(users.sizes + users.outside, 1))
        pairs = (users.start[:-1] + drawn)[drawn < users.sizes]
        outside = np.count_nonzero((drawn >= users.sizes) & (users.outside > 0))
        return {"outside": int(outside)} | {k: int(m[pairs].sum()) for k, m in marked.items()}

    def _table(self, users: Users, domain: Domain, rng: np.random.Generator) -> Ints:
        """(rows x width,) the sum of the users' tables, each clipped to [-1, 1]."""
        slots, size = users.item, self.rows * self.width
        if self.groups:
            slots = slots + self.domain_size * self._strata(users)[0][users.owner]
        if self.values:
            assert users.value is not None
            kind = (rng.uniform(-1, 1, len(slots)) >= users.value).astype(np.int64)
            if users.missing is not None and self.extended:
                kind[users.missing] = NO_VALUE
            slots = self.slots_per_item * slots + kind
        if self.dense:  # a user's items are distinct, so there is nothing to clip
            return np.bincount(slots, minlength=size)
        copies, of_pair = np.ones(1, np.int64), None
        alone = self.bound == 1 or users.sizes.max(initial=0) <= 1
        if len(slots) > self.slots // _REPEATS:  # hash each slot once
            counts = np.bincount(slots)
            of_pair = None if alone else (counts > 0).cumsum()[slots] - 1
            slots = np.flatnonzero(counts > 0)
            copies = counts[slots]
        buckets, signs = self.places(domain, slots)
        cells = buckets + np.arange(0, size, self.width)[:, None]
        table = np.bincount(cells.ravel(), (signs * copies).ravel(), size).astype(np.int64)
        return table if alone else table - excess(users, buckets, signs, of_pair, self.width)

    def noise(self) -> Floats | None:
        if not self.users_variance:
            return None
        variance = np.full(self.length, float(self.table_variance))
        variance[self.parts["users"]] = self.users_variance
        variance[self.parts["sizes"]] = self.sizes_variance
        variance[self.parts["groups"]] = self.groups_variance
        variance[self.parts["tiers"]] = self.tiers_variance
        for flag in ("outside", "clipped", "missing"):
            variance[self.parts[flag]] = self.flags_variance
        return variance

    @property
    def noise_dispersion(self) -> float:
        return self.dispersion

    def moves(self, adjacency: str) -> tuple[Moves, ...]:
        """The sensitivity: how far one user can move the sum. This is the privacy argument.

        A vector is a sum over users, each of whose parts depends on that user's rows and fresh
        coins alone. For any coins, a user's kept items, overflow and padding number at most
        ``contributions``, and after the clip each moves at most one cell a row by +1 or -1. All of
        those cells have the table's noise. The user also adds 1 to the count, to at most one flag,
        size, group and tier. Their group and tier follow from their own rows too, and only say
        which cells they move. Replacing a user takes one such part away and adds another: the
        count stays, and two moves in a hashed table stack where their signs are opposed.
        """
        replacing = adjacency == "replace"
        users = 2 if replacing else 1
        touched = self.rows * min(self.contributions, self.width + self.extended * self.sizes)
        # Without values there is one flag. Format 1 let a user raise both of its two.
        flags = (users if self.extended else 2) if self.values else 1
        moves = (
            Moves(self.table_variance, users * touched, replacing and not self.dense),
            Moves(self.users_variance, 0 if replacing else 1),
            Moves(self.flags_variance, flags),
            Moves(self.sizes_variance, users * self.sizes),
            Moves(self.groups_variance, users * bool(self.groups)),
            Moves(self.tiers_variance, users * (self.tiers > 1)),
        )
        return tuple(replace(part, dispersion=self.dispersion) for part in moves if part.count)

    def cost(self, delta: float, adjacency: str) -> Cost:
        """A sliver of delta pays for an unlucky graph in the secure sum."""
        if not self.users_variance > 0:  # `noise` then adds none anywhere
            return Cost(math.inf)
        delta *= self.share
        return Cost(epsilon_spent(self.moves(adjacency), delta - BREACH), delta)

    def noised(self, epsilon: float, delta: float, adjacency: str, **shares: float) -> Self:
        """This sketch with the least noise that keeps its cost within its share of the budget.

        ``shares`` are those of the `users`, `flags` and `sizes`, where the usual ones will not do.
        The table takes the rest.
        """
        if math.isinf(epsilon):
            return self
        epsilon, delta = epsilon * self.share * (1 - TINY), delta * self.share - BREACH
        table = self.moves(adjacency)[0] if self.rows else Moves(1.0, 1)
        dispersion = best_dispersion(table.count, epsilon, delta, table.may_stack)
        recounted = self.dense and self.slots <= _RECOUNTED_SLOTS * self.blocks
        usual = {name: np.interp(dispersion, (0, 1), ends) for name, ends in _SHARES.items()}
        shares = usual | {"users": min(usual["users"], _RECOUNTED if recounted else 1)} | shares
        rest = 1 - shares["users"] - shares["flags"] - shares["sizes"] * self.sizes
        if self.groups:
            shares |= {
                "groups": shares["users"] * _BY_GROUP,
                "users": shares["users"] * (1 - _BY_GROUP),
            }
        if self.tiers > 1:
            shares["tiers"], rest = _TIERS_SHARE * rest, (1 - _TIERS_SHARE) * rest
        each = rest / self.moves("add-remove")[0].count if self.rows else 1.0

        def at(scale: float) -> Any:
            # Privacy loss adds up in 1 / variance for normal noise, and in its root for Laplace.
            variance = {name: scale * (each / s) ** (1 + dispersion) for name, s in shares.items()}
            return replace(
                self,
                table_variance=scale if self.rows else 0.0,
                users_variance=float(variance["users"]),
                flags_variance=float(variance["flags"]),
                sizes_variance=float(variance["sizes"]) if self.sizes else 0.0,
                groups_variance=float(variance.get("groups", 0)),
                tiers_variance=float(variance.get("tiers", 0)),
                dispersion=dispersion,
            )

        noised: Self = at(calibrate(lambda scale: at(scale).moves(adjacency), epsilon, delta))
        return noised

    def as_options(self) -> Mapping[str, Any]:
        """A dense table stays so, even if the list has grown."""
        width = MAX_CELLS if self.dense else self.width
        return {"max_items": self.bound, "rows": self.rows, "width": width}

    def facts(self) -> Mapping[str, Any]:
        return {
            "rows": self.rows,
            "width": self.width,
            "one_cell_an_item": self.dense,
            "max_items": self.bound,
            "noise_sigma": math.sqrt(self.table_variance),
            "noise_dispersion": self.dispersion,
        }


def _classes(given: Ints | None, counted: int, users: Users) -> Ints:
    """(users,) the ``given`` classes, if the round counts any, and otherwise 0 for all."""
    if not counted:
        return np.broadcast_to(0, len(users))
    if given is None or given.max(initial=0) >= counted:
        raise ValueError("the users' groups or tiers are not those that the round counts")
    return given
