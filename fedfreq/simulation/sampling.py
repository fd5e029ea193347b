"""Draws without replacement from users who are given as counts."""

import numpy as np

from fedfreq.arrays import Ints


def draw(count: Ints, size: int, rng: np.random.Generator) -> Ints:
    """(rows,) how many of each row's users are among ``size`` drawn from all, uniformly.

    Keeping each user with one probability gives a uniform subset of about the right size. Adding
    or removing a uniform few keeps it uniform. NumPy's hypergeometric stops at a billion users.
    """
    drawn: Ints = rng.binomial(count, size / max(int(count.sum()), 1))
    if gap := size - int(drawn.sum()):
        pool = np.cumsum(count - drawn if gap > 0 else drawn)
        picks = rng.choice(int(pool[-1]), abs(gap), replace=False)
        np.add.at(drawn, pool.searchsorted(picks, "right"), 1 if gap > 0 else -1)
    return drawn


def deal(rows: Ints, count: Ints, sizes: Ints, rng: np.random.Generator) -> list[tuple[Ints, Ints]]:
    """Deal the users of ``rows`` at random into hands of ``sizes``: each hand's rows and counts.

    Halving leaves each half only the rows that it holds, so the cost follows the result's size.
    """
    if len(sizes) == 1:
        return [(rows.astype(np.int32), count.astype(np.int32))]  # all hands are held at once
    half = len(sizes) // 2
    drawn = draw(count, int(sizes[:half].sum()), rng)
    hands = []
    for share, part in (drawn, sizes[:half]), (count - drawn, sizes[half:]):
        held = np.flatnonzero(share)
        hands += deal(rows[held], share[held], part, rng)
    return hands
