"""What the cap and the clip take from the counts, as far as the tally of sizes can tell."""

import numpy as np
from scipy.special import i0e, i1e

from fedfreq.arrays import Floats, Ints
from fedfreq.protocols.sketch.counters import SIZE_BOTTOMS, SIZE_TOPS, TYPICAL_SIZES, Counters
from fedfreq.protocols.sketch.counts import Counts
from fedfreq.protocols.sketch.prior import Z95

# The range of a true loss over the modelled one, as seen in ratings and in text (docs/decoder.md).
_LEAST_LOSS, _MOST_LOSS = 0.5, 1.5


def clip_gain(counters: Counters, width: int) -> float:
    """The share of the average count that a cell shows, when users clip their own cells."""
    if counters.sizes is None or counters.bound == 1 or not counters.pairs():
        return 1.0
    pairs = counters.believed_sizes() * np.minimum(TYPICAL_SIZES, counters.bound)
    return float(np.average(_gains(counters.bound, width), weights=pairs))


def unclipped(counts: Counts, counters: Counters, rows: int, width: int) -> Counts:
    """Mend counts that were read with the average gain, and allow for what that cannot know.

    The holders of a frequent item have fewer items than the holders of a rare one, so they lose
    less. An item also loses more in a cell that it shares with another frequent item.
    """
    gain = clip_gain(counters, width)
    if gain == 1 or not counts.value.any():
        return counts
    kept = _holders(counts.value, counters) * _keeps(counters.bound, len(counts.value))
    value = np.interp(counts.value, kept @ _gains(counters.bound, width) / gain, kept.sum(axis=1))
    value = np.where(counts.value < kept[-1].sum(), value, np.minimum(counts.value, counters.users))
    mates = np.sum((value / counters.users) ** 2) / (2 * rows * width)
    error = value * np.hypot(1 - gain, Z95 * np.sqrt(mates))
    return Counts(value, counts.below, counts.above).widened(error, error)


def uncapped(counts: Counts, counters: Counters) -> Counts:
    """Add to each count the holders who dropped the item because of the cap."""
    if counters.sizes is None or counters.bound >= len(counts.value):
        return counts
    if counts.value.any() and counters.believed_sizes()[counters.bound < SIZE_TOPS].any():
        counts = _with_losses(counts, counters)
    return Counts(counts.value, counts.below, counts.above + _users_of_unknown_size(counters))


def _with_losses(counts: Counts, counters: Counters) -> Counts:
    """The modelled loss, moved toward rare items, with an interval that doubts the model.

    The model's users differ in size alone. Real users with many items lean to rare ones, so a cap
    that cuts only the largest users costs frequent items less than the model says.
    """
    rate = _smoothed(counts)
    holders, keeps = _holders(rate, counters), _keeps(counters.bound, len(rate))
    # Where the cap falls inside a bin of sizes, those users may have lost nothing.
    drops = np.where(counters.bound < SIZE_BOTTOMS, 1 - keeps, 0)
    may_drop = np.where(
        counters.bound < SIZE_BOTTOMS, drops, 1 - np.minimum(counters.bound / SIZE_TOPS, 1)
    )

    def loss(count: Floats, dropped: Floats = drops) -> Floats:
        return np.asarray(np.interp(count, holders @ keeps, holders @ dropped))

    # How alike in size the owners of all pairs and of dropped pairs are (Bhattacharyya, squared).
    pairs = counters.believed_sizes() * TYPICAL_SIZES
    alike = (pairs @ np.sqrt(drops)) ** 2 / max(pairs.sum() * (pairs @ drops), 1e-9)
    trust = alike + (1 - alike) * _rarity(rate)  # 1 on average over the pairs
    added = trust * loss(rate)
    chance = Counts(rate, counts.below, counts.above).sampled(1.0)
    fewest, most = np.maximum(rate - chance.below, 0), rate + chance.above
    # An end has three errors: that of the kept count, that of the model, and chance.
    below = [
        counts.below + added - trust * loss(fewest),
        added * (1 - _LEAST_LOSS * alike),
        Z95 * np.sqrt(added),
    ]
    above = [
        counts.above + np.maximum(trust, 1) * (loss(most) - loss(rate)),
        _MOST_LOSS * np.maximum(added, loss(rate, may_drop)) - added,
        Z95 * np.sqrt(_MOST_LOSS * loss(most, may_drop)),
    ]
    return Counts(
        counts.value + added,
        np.minimum(np.linalg.norm(below, axis=0), added + counts.below),
        np.linalg.norm(above, axis=0),
    )


def _users_of_unknown_size(counters: Counters) -> float:
    """Users who may hold any item, since the noise hides how many they have."""
    believed = counters.believed_sizes()
    if not believed.any():
        return counters.users if counters.sizes_sd else 0.0
    bins = np.flatnonzero(believed)[-1] + 1
    uncertainty = np.sqrt(counters.users_sd**2 + counters.flags_sd**2 + bins * counters.sizes_sd**2)
    return max(float(counters.users - counters.outside - believed.sum() - 3 * uncertainty), 0.0)


def _rarity(rate: Floats) -> Floats:
    """(items,) the cubed share of the pairs in clearly more frequent items, over its mean."""
    seen, items = _levels(rate)
    pairs = seen * items
    rarity = (1 / (1 + (seen[:, None] / seen) ** 2) @ pairs) ** 3
    return np.asarray(np.interp(rate, seen, rarity / np.average(rarity, weights=pairs)))


def _levels(rate: Floats) -> tuple[Floats, Ints]:
    """(levels,) rising counts that stand for all the items, and for how many each stands."""
    rate = np.maximum(rate, 1e-9)
    level = np.rint(4 * np.log(rate / 1e-9)).astype(np.int64)
    items = np.bincount(level)
    return np.bincount(level, rate)[items > 0] / items[items > 0], items[items > 0]


def _smoothed(counts: Counts) -> Floats:
    """(items,) the counts to expect if the users chose again (Ney's absolute discounting)."""
    sharp = np.rint(counts.value[counts.below + counts.above <= 1])
    once, twice = np.count_nonzero(sharp == 1), np.count_nonzero(sharp == 2)
    seen = np.minimum(counts.value, 1)
    discount = seen * once / (once + 2 * twice + 1)
    room = 1 - seen
    return np.asarray(
        counts.value - discount + room * min(discount.sum() / max(room.sum(), 1), 0.5)
    )


def _gains(bound: int, width: int) -> Floats:
    """(sizes,) the mean of a user's clipped cell, at one of their k items.

    The other items add a Skellam number S of variance (k - 1) / width, and the mean of
    sign(1 + S) is P(S = 0) + P(S = 1).
    """
    others = (np.minimum(TYPICAL_SIZES, bound) - 1) / width
    return np.asarray(i0e(others) + i1e(others))


def _keeps(bound: int, items: int) -> Floats:
    """(sizes,) the chance that a user keeps any one item."""
    return np.asarray(np.minimum(bound / np.minimum(TYPICAL_SIZES, items), 1))


def _holders(rate: Floats, counters: Counters) -> Floats:
    """(appeals, sizes) the holders of each size, for items from the rarest to one that all hold.

    A user of size k holds an item of appeal a with chance 1 - exp(-reach_k x a). The reaches make
    the chances add up to k, and the appeals give the counts that were seen.
    """
    users = counters.believed_sizes()
    seen, items = _levels(rate)
    appeal = seen / (seen @ items)
    appeals, reaches = np.geomspace(1e-12, 1e2, 600), np.geomspace(1e-2, 1e8, 200)
    for _ in range(6):
        sizes = -np.expm1(-np.outer(reaches, appeal)) @ items
        reach = np.interp(TYPICAL_SIZES, sizes, reaches)
        holders = -np.expm1(-np.outer(appeals, reach)) * users
        appeal = np.interp(seen, holders @ _keeps(counters.bound, len(rate)), appeals)
    return np.asarray(holders)
