"""A batch of users and what they hold, in the form that encoders read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fedfreq.arrays import Bools, Floats, Ints, Words

MAX_USERS = 1_000_000_000
BATCH = 1 << 18


@dataclass(frozen=True, eq=False, repr=False)
class Users:
    """User ``u`` holds the pairs ``start[u]:start[u + 1]``, with distinct items in rising order.

    key:     (users,) tells a user from the others at the node, the same each time it is read
    start:   (users + 1,)
    item:    (pairs,) positions in the domain
    outside: (users,) how many of the user's distinct items are not in the domain
    value:   (pairs,) finite and scaled to [-1, 1], or None without values
    clipped: (pairs,) whether the value was outside its range, or None without values
    missing: (pairs,) whether it had no usable value, and has 0 in its place; None if none is so
    count:   (users,) how many identical users each stands for, or None for one each.
             ``batches`` spells them out, so an encoder never meets it.
    names:   without a list of items, the node's own strings, which ``item`` then indexes
    group:   (users,) in a breakdown, each user's group; -1 for a user in none, who holds nothing
    tier:    (users,) a further class of each user, from 0, which the counters tell apart
    """

    key: Words
    start: Ints
    item: Ints
    outside: Ints
    value: Floats | None = None
    clipped: Bools | None = None
    count: Ints | None = None
    missing: Bools | None = None
    names: Sequence[str] | None = None
    group: Ints | None = None
    tier: Ints | None = None

    @classmethod
    def one_item_each(cls, item: Ints, value: Floats | None = None) -> Self:
        n = len(item)
        clipped = None if value is None else np.zeros(n, bool)
        key = np.arange(n, dtype=np.uint64)
        return cls(key, np.arange(n + 1), item, np.zeros(n, np.int64), value, clipped)

    def __len__(self) -> int:
        return len(self.key)

    @property
    def total(self) -> int:
        """The number of users that the batch stands for."""
        return len(self) if self.count is None else int(self.count.sum())

    @cached_property
    def sizes(self) -> Ints:
        """(users,) pairs that each user holds."""
        return self.start[1:] - self.start[:-1]

    @cached_property
    def owner(self) -> Ints:
        """(pairs,) the user who holds each pair."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def between(self, first: int, stop: int) -> Self:
        """A view of the users ``first:stop``."""
        start = self.start[first : stop + 1]
        return self._select(slice(first, stop), start - start[0], slice(start[0], start[-1]))

    def take(self, index: Ints) -> Self:
        """The users at ``index``, in that order."""
        sizes = self.sizes[index]
        start = _offsets(sizes)
        pairs = np.repeat(self.start[index] - start[:-1], sizes) + np.arange(start[-1])
        return self._select(index, start, pairs)

    def having(self, keep: Bools) -> Self:
        """The same users, with the pairs in the (pairs,) mask alone."""
        sizes = np.bincount(self.owner[keep], minlength=len(self))
        return self._select(slice(None), _offsets(sizes), keep)

    def only(self, keep: Bools) -> Self:
        """As ``having``, but the other pairs count as ``outside``."""
        if keep.all():
            return self
        kept = self.having(keep)
        return replace(kept, outside=self.outside + self.sizes - kept.sizes)

    def capped(self, bound: int | Ints, rng: np.random.Generator) -> Self:
        """Keep at most ``bound`` pairs of each user, drawn uniformly. It may be (users,)."""
        if not (cut := self.sizes > bound).any():
            return self
        kept = np.minimum(self.sizes, bound)
        over = np.flatnonzero(cut[self.owner])
        owner = self.owner[over]
        order = np.argsort(owner << 32 | rng.integers(1 << 32, size=len(over)))
        keep = np.ones(len(self.item), bool)
        # Sorting shuffles within each user, so slot j of a user now holds a random pair of theirs.
        keep[over[order[over - self.start[owner] >= kept[owner]]]] = False
        return self._select(slice(None), _offsets(kept), keep)

    def batches(self) -> Iterator[Self]:
        """Yield every user once, without counts, in batches of bounded size."""
        if self.count is None:
            for first in range(0, len(self), BATCH):
                yield self if len(self) <= BATCH else self.between(first, first + BATCH)
            return
        edges = _offsets(self.count)
        single = replace(self, count=None)
        for first in range(0, int(edges[-1]), BATCH):
            copies = np.diff(edges.clip(first, first + BATCH)).astype(np.int64)
            yield single.take(np.repeat(np.arange(len(self)), copies))

    def _select(self, users: slice | Ints, start: Ints, pairs: slice | Ints | Bools) -> Self:
        return type(self)(
            self.key[users],
            start,
            self.item[pairs],
            self.outside[users],
            None if self.value is None else self.value[pairs],
            None if self.clipped is None else self.clipped[pairs],
            None if self.count is None else self.count[users],
            None if self.missing is None else self.missing[pairs],
            self.names,
            None if self.group is None else self.group[users],
            None if self.tier is None else self.tier[users],
        )


def _offsets(sizes: Ints) -> Ints:
    return np.concatenate(([0], np.cumsum(sizes)))
