"""A count sketch whose rows spell out the strings that it counts.

Only the places of a string differ from the sketch's (see code.py). A kept string still moves one
cell a row by 1, and each user's cells are clipped, so the sensitivity, the noise and the privacy
argument are those of CountSketch. A node's strings decide which cells it moves, and nothing else.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np

from fedfreq.arrays import Ints, Words
from fedfreq.domain import Domain
from fedfreq.protocols.discovery.code import BLOCK, TreeCode, spelled
from fedfreq.protocols.sketch import tampering
from fedfreq.protocols.sketch.mechanism import CountSketch
from fedfreq.users import Users

MAX_LENGTH, MOST_CELLS, MOST_PATTERNS = 256, 2_000_000, 8
_MOST_BYTES = 4  # of a character
_SHORTEST = 32  # a lower --max-length saves no more rows
_ENTRIES = 1 << 19  # that are placed at once, which bounds the encoder's memory


@dataclass(frozen=True)
class TreeShape:
    """With fewer rows a byte, a table is soon too crowded for long strings. More cost time."""

    prefix_rows: int
    check_rows: int
    rows: int

    @classmethod
    def of(cls, max_length: int, slotted: bool) -> Self:
        part = math.ceil(max(max_length, _SHORTEST) / 4)
        return cls(6 * part, 2 * part, (8 + 3 * slotted) * part)


_LARGEST = TreeShape.of(MAX_LENGTH, slotted=True)


@dataclass(frozen=True)
class TreeSketch(CountSketch):
    """The table has ``prefix_rows``, ``check_rows`` and, with values or groups, *slot rows*.

    The first two kinds ignore values and groups, so a string is found by its total. Slot rows hash
    it together with its group and its rounded value. All rounds share their buckets, and a round's
    signs follow from its ``phase``, which is under ``patterns``. A pilot has no rows.
    """

    max_length: int = 64
    prefix_rows: int = 0
    check_rows: int = 0
    patterns: int = 1
    phase: int = 0

    discovers: ClassVar[bool] = True
    most_rows: ClassVar[int] = _LARGEST.rows

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dense or not self.extended or self.domain_size < self.bound:
            raise ValueError("discovery hashes, and a user may hold as many strings as the bound")
        if not 1 <= self.max_length <= MAX_LENGTH:
            raise ValueError(f"a string has at most {MAX_LENGTH} bytes")
        if not 0 <= self.phase < self.patterns <= MOST_PATTERNS or self.patterns.bit_count() > 1:
            raise ValueError(f"the patterns of signs are a power of two up to {MOST_PATTERNS}")
        slot_rows = self.rows - self.prefix_rows - self.check_rows
        if self.rows and not (
            self.max_length <= self.prefix_rows <= _LARGEST.prefix_rows
            and self.check_rows > 0
            and (slot_rows > 0 if self.slotted else slot_rows == 0)
            and BLOCK <= self.width <= MOST_CELLS / self.rows
        ):
            raise ValueError("the table's shape does not suit its strings")

    @property
    def slotted(self) -> bool:
        return self.values or bool(self.groups)

    @property
    def code(self) -> TreeCode:
        shape = self.prefix_rows, self.check_rows, self.width, self.patterns
        return TreeCode(self.bucket_salt, self.max_length, *shape)

    def encode(self, users: Users, domain: Domain, rng: np.random.Generator) -> Ints:
        """Strings that are too long count as outside the domain, and take up none of the bound."""
        strings, item = _held(users, domain)
        lengths = np.fromiter(map(len, strings), np.int64, len(strings))
        fits = lengths <= self.max_length
        for at in np.flatnonzero(fits & (_MOST_BYTES * lengths > self.max_length)).tolist():
            fits[at] = len(spelled(strings[at])) <= self.max_length
        return super().encode(users.only(fits[item]), domain, rng)

    def _table(self, users: Users, domain: Domain, rng: np.random.Generator) -> Ints:
        """Piece by piece, each a sketch of the list of its own strings."""
        users = users.take(np.flatnonzero(users.sizes))
        if len(users.item) * self.rows > _ENTRIES:  # bring together those who hold the same
            users = users.take(np.argsort(users.item[users.start[:-1]]))
        pieces = np.flatnonzero(np.diff(users.start[:-1] * self.rows // _ENTRIES, prepend=-1))
        table = np.zeros(self.rows * self.width, np.int64)
        for first, stop in pairwise([*pieces.tolist(), len(users)]):
            strings, item = _held(piece := users.between(first, stop), domain)
            listed = replace(self, domain_size=max(len(strings), self.bound))
            table += CountSketch._table(listed, replace(piece, item=item), Domain(strings), rng)
        return table

    def places(self, domain: Domain, slots: Ints | None = None) -> tuple[Ints, Ints]:
        """For a ``domain`` that lists strings of at most ``max_length`` bytes."""
        slots, code = np.arange(self.slots) if slots is None else slots, self.code
        ports, keys = code.ports([spelled(item) for item in domain.items])
        ports = ports.take(slots // self.slots_per_item % self.domain_size, axis=1)
        if self.slotted:
            ports = np.vstack((ports, self.counting_ports(keys, slots)))
        return code.places(ports, self.phase)

    @property
    def counting_rows(self) -> slice:
        """The rows that count the slots of found strings."""
        return slice(self.prefix_rows + self.check_rows * self.slotted, self.rows)

    def counting_ports(self, keys: Words, slots: Ints | None = None) -> Ints:
        """(counting rows, slots) for items with these keys. By default, all of their slots."""
        items, step = len(keys) if slots is None else self.domain_size, self.slots_per_item
        slots = np.arange(self.blocks * items * step) if slots is None else slots
        item, kind = np.divmod(slots, step)
        group, item = np.divmod(item, items)
        number = group * step + kind
        return self.code.whole_ports(keys[item], self.counting_rows, number)

    def violations(self, total: Ints, inflation: float, chance: float) -> Iterator[str]:
        yield from super().violations(total, inflation, chance)
        yield from tampering.violations(self, total, inflation, chance)

    def as_options(self) -> Mapping[str, Any]:
        cells = self.rows * self.width
        return {"max_items": self.bound, "cells": cells, "max_length": self.max_length}

    def facts(self) -> Mapping[str, Any]:
        return {**super().facts(), **self.as_options()}


def _held(users: Users, domain: Domain) -> tuple[tuple[str, ...], Ints]:
    """The distinct strings that the users hold, and the (pairs,) place of each pair among them."""
    names = domain.items if users.names is None else users.names
    used, item = np.unique(users.item, return_inverse=True)
    return tuple(map(names.__getitem__, used.tolist())), item
