"""Estimates a part of each item's count at each level, such as the rows that have no value.

A cell's share is expected to be that of its level, since heavy users may have other values than
the rest, plus an offset of its item. How much levels and items differ is learned from all cells.
"""

import numpy as np

from fedfreq.arrays import TINY, Floats

# A share near -1 or 1 has little room to vary: 1 - share^2, and at least this.
_LEAST_ROOM = 0.03
_UNLIKE = 0.03  # the least that items' shares differ, as a part of that room
_DRIFTS = np.geomspace(1e-4, 1, 9)  # how far a share may move from one level to the next


def likely_part(measured: Floats, variance: Floats, whole: Floats) -> Floats:
    """(groups, items, levels) posterior means, of parts that lie within plus or minus ``whole``."""
    share = measured / whole.clip(TINY)
    usual = _by_level(share, whole**2 / (whole + variance + TINY))
    off, room = share - usual, (1 - usual**2).clip(_LEAST_ROOM)
    sharp = whole**2 / (whole * room + variance + TINY)  # the precision of a share
    surplus = np.sum(sharp * (sharp * off**2 - 1)) / max(np.sum(sharp**2), TINY)
    least = _UNLIKE * np.average(room, weights=sharp.sum(axis=(0, 1)) + TINY)
    unlike = np.clip(surplus, least**2, 1)
    weight = sharp / (1 + unlike * sharp)
    offset = (weight * off).sum(-1) / (weight.sum(-1) + 1 / unlike)
    expected, prior = whole * (usual + offset[..., None]), whole * room + unlike * whole**2
    return np.asarray(expected + (measured - expected) * prior / (prior + variance + TINY))


def _by_level(share: Floats, sharp: Floats) -> Floats:
    """(levels,) the share over all items, as a random walk whose step is weighed by its fit."""
    precision = sharp.sum(axis=(0, 1)) + TINY
    pooled = (sharp * share).sum(axis=(0, 1)) / precision
    steps = np.arange(len(pooled))
    fits, means = [], []
    for drift in _DRIFTS:
        prior = 1 + drift**2 * np.minimum.outer(steps, steps)
        spread = prior + np.diag(1 / precision)
        scaled = np.linalg.solve(spread, pooled)
        fits.append(-(pooled @ scaled + np.linalg.slogdet(spread)[1]) / 2)
        means.append(prior @ scaled)
    return np.asarray(np.average(means, axis=0, weights=np.exp(np.array(fits) - max(fits))))
