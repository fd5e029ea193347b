"""What the clip takes off a table, where a user has several entries in one cell."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedfreq.arrays import Ints
from fedfreq.users import Users

_MOST_COMPARED = 12  # up to so many items a user, comparing all of them is faster than sorting


def excess(users: Users, buckets: Ints, signs: Ints, of_pair: Ints | None, width: int) -> Ints:
    """(rows x width,) from the (rows, slots) places. ``of_pair`` gives each pair's slot in those.

    Without it, the slots are the pairs.
    """
    kind = np.int32 if len(users) * width < 2**30 else np.int64  # 32 bits are faster
    # An entry is its user, its bucket, and in the last bit its sign.
    entries: NDArray[Any] = buckets.astype(kind)
    entries <<= 1
    entries |= signs > 0
    entries = entries if of_pair is None else entries.take(of_pair, axis=1)
    entries += (offset := (2 * width * users.owner).astype(kind))
    most = int(users.sizes.max())
    first, sums = _by_comparing(entries, most) if most <= _MOST_COMPARED else _by_sorting(entries)
    entries -= offset
    entries >>= 1
    entries += np.arange(len(entries), dtype=kind)[:, None] * width
    taken = np.bincount(entries.take(first), sums - np.sign(sums), len(entries) * width)
    return taken.astype(np.int64)


def _by_comparing(entries: NDArray[Any], most: int) -> tuple[Ints, NDArray[Any]]:
    """For each cell that a user moves by over 1: an entry's flat index, and the move."""
    cells, signs = entries >> 1, 2 * (entries.astype(np.int8) & 1) - 1
    sums, leads = signs.copy(), np.ones(entries.shape, bool)
    for step in range(1, most):
        same = cells[:, step:] == cells[:, :-step]
        sums[:, :-step] += same * signs[:, step:]
        leads[:, step:] &= ~same
    first = np.flatnonzero(leads & (np.abs(sums) > 1))
    return first, sums.take(first)


def _by_sorting(entries: NDArray[Any]) -> tuple[Ints, NDArray[Any]]:
    """The same for every cell that has several entries. Each user's are sorted in place."""
    entries.sort(axis=1)
    repeats = np.zeros(entries.shape, bool)
    repeats[:, 1:] = (entries[:, 1:] ^ entries[:, :-1]) <= 1
    shared = np.flatnonzero(repeats | np.roll(repeats, -1))
    starts = np.flatnonzero(~repeats.take(shared))
    return shared[starts], np.add.reduceat(2 * (entries.take(shared) & 1) - 1, starts)
