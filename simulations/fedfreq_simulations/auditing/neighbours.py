"""Made-up users: the extreme ones whom the audit tries to tell apart, and those around them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.domain import FREQUENCY, Domain
from fedfreq.users import Users

_BACKGROUND_ITEMS = 3
_HEAVY = 16  # items past the contribution bound
_SMALL = 16  # in such a domain every item is tried alone, and so is each half
_ROWS = 40  # of one item, where rows count
_DRAWN_SETS = 6  # these find items whose hashes collide
_OUTSIDE = 1000  # so many that a row drawn at random is one of them
_NAMES = 10_000  # more than the heaviest user holds
# The first and last strings are the shortest, and longer than any limit, in characters of 3 bytes.
_STRINGS = ("a", *(f"{number}" + "é" * (number % 30) for number in range(_NAMES - 2)), "語" * 400)


@dataclass(frozen=True)
class Candidate:
    """One user, whose ``items`` all have one ``value``. A value of None is missing.

    With ``outside`` they also have rows outside the domain. With ``last`` they are in the last
    group, or in none if they hold nothing, and where rows count they have many of each item.
    """

    items: tuple[int, ...]
    value: float | None = 1.0
    outside: bool = False
    last: bool = False

    def copies(self, count: int, domain: Domain) -> Users:
        rows = np.array(self.items, np.int64).repeat(self._rows(domain))
        group = (domain.groups - 1 if self.items else -1) * self.last
        return replace(
            _users(np.tile(rows, (count, 1)), self.value, domain),
            outside=np.full(count, _OUTSIDE * self.outside),
            group=np.full(count, group) if domain.groups else None,
        )

    def described(self, domain: Domain) -> str:
        size = len(self.items)
        listed = ", ".join(map(str, self.items[:5])) + ", ..." * (size > 5)
        said = [f"{size} item{'s' * (size > 1)} ({listed})" if size else "no items"]
        if size and self._rows(domain) > 1:
            said.append(f"{self._rows(domain)} rows an item")
        if size and domain.has_values:
            said.append("no values" if self.value is None else f"value {self.value:+g}")
        said += ["rows outside the domain"] * self.outside
        said += ["another group"] * (self.last and domain.groups > 0)
        return ", ".join(said)

    def _rows(self, domain: Domain) -> int:
        return _ROWS if self.last and domain.statistic != FREQUENCY else 1


def candidates(domain: Domain, bound: int, rng: np.random.Generator) -> list[Candidate]:
    """Users at every extreme: of size, around the contribution ``bound`` too, and of value.

    A node prices a round by its parameters alone, so the cost must hold for a user with many items
    even where the server expects one.
    """
    kinds: list[tuple[float | None, bool, bool]] = [(1.0, False, False), (-1.0, True, True)]
    if domain.has_values:
        kinds += [(-1.0, False, False), (None, False, True)]
    found = (
        Candidate(items, value if items else 1.0, outside, last)
        for items, (value, outside, last) in product(_item_sets(_size(domain), bound, rng), kinds)
    )
    return list(dict.fromkeys(found))


def few_candidates(domain: Domain) -> list[Candidate]:
    """The least that shows both the randomiser and the contribution bound."""
    last = _size(domain) - 1
    return [Candidate((0,)), Candidate((last,), -1.0), Candidate((1, 2)[:last])]


def background(domain: Domain, single_item: bool, count: int, rng: np.random.Generator) -> Users:
    """The other users of a query. Their values are all -1, which takes learnt means to an end."""
    size = _size(domain)
    first = (rng.zipf(1.2, count) - 1) % size
    held = np.arange(1 if single_item else min(_BACKGROUND_ITEMS, size))
    users = _users(np.sort((first[:, None] + held) % size), -1.0, domain)
    group = rng.integers(domain.groups, size=len(users)) if domain.groups else None
    return replace(users, group=group)


def _item_sets(size: int, bound: int, rng: np.random.Generator) -> Iterator[tuple[int, ...]]:
    for count in (0, 1, bound, bound + 1, size // 2 if size <= _SMALL else 0, bound + _HEAVY):
        yield tuple(range(size)[:count])
        yield tuple(range(max(size - count, 0), size))
    yield from ((item,) for item in range(size if size <= _SMALL else 0))
    for _ in range(_DRAWN_SETS):
        yield tuple(sorted(rng.choice(size, min(bound, size), replace=False).tolist()))


def _size(domain: Domain) -> int:
    return len(domain) if domain.listed else _NAMES


def _users(items: Ints, value: float | None, domain: Domain) -> Users:
    """Users who hold the (users, size) ``items``. A value of +1 counts as clipped."""
    count, size = items.shape
    key, start = np.arange(count, dtype=np.uint64), np.arange(count + 1) * size
    names = None if domain.listed else _STRINGS
    users = Users(key, start, items.ravel(), np.zeros(count, np.int64), names=names)
    if not domain.has_values:
        return users
    return replace(
        users,
        value=np.full(items.size, value or 0.0),
        clipped=np.full(items.size, value == 1),
        missing=np.ones(items.size, bool) if value is None else None,
    )
