"""What the cap and the clip take from the counts, as far as the tally of sizes can tell."""

import numpy as np
from scipy.special import i0e, i1e

from fedfreq.arrays import Floats
from fedfreq.protocols.sketch.counts import Counts
from fedfreq.protocols.sketch.prior import Z95
from fedfreq.protocols.sketch.tallies import _SIZE_BOTTOMS, SIZE_TOPS, Tallies

_SIZES = np.sqrt(_SIZE_BOTTOMS * SIZE_TOPS)
# How far the loss to the cap may lie from the modelled one; see `uncapped`.
_LEAST_LOSS, _MOST_LOSS = 0.5, 1.5


def clip_gain(tallies: Tallies, width: int) -> float:
    """The share of the average count that a cell shows, when users clip their own cells."""
    if tallies.sizes is None or tallies.cap == 1 or not tallies.pairs():
        return 1.0
    pairs = tallies.believed_sizes() * np.minimum(_SIZES, tallies.cap)
    return float(np.average(_gains(tallies.cap, width), weights=pairs))


def unclipped(counts: Counts, tallies: Tallies, rows: int, width: int) -> Counts:
    """Mend counts that were read with the average gain, and allow for what that cannot know.

    The holders of a frequent item have fewer items than the holders of a rare one, so they lose
    less. An item also loses more in a cell that it shares with another frequent item.
    """
    gain = clip_gain(tallies, width)
    if gain == 1 or not counts.value.any():
        return counts
    kept = _holders(counts.value, tallies) * _keeps(tallies.cap)
    value = np.interp(counts.value, kept @ _gains(tallies.cap, width) / gain, kept.sum(axis=1))
    value = np.where(counts.value < kept[-1].sum(), value, np.minimum(counts.value, tallies.users))
    mates = np.sum((value / tallies.users) ** 2) / (2 * rows * width)
    error = value * np.hypot(1 - gain, Z95 * np.sqrt(mates))
    return Counts(value, counts.below, counts.above).widened(error, error)


def uncapped(counts: Counts, tallies: Tallies) -> Counts:
    """Add to each count the holders who dropped the item because of the cap.

    The model's users differ in size alone. Real users with many items lean to rare ones, so a
    cap that cuts only the largest users costs frequent items less than the model says. The
    estimate therefore takes the modelled loss times the root of the share of pairs left out, and
    the interval reaches from well below that to well above the model.
    """
    if tallies.sizes is None:
        return counts
    left_out = tallies.pairs_left_out()
    if left_out and counts.value.any():
        rate = _smoothed(counts)
        holders, keeps = _holders(rate, tallies), _keeps(tallies.cap)
        kept, lost = holders @ keeps, holders @ (1 - keeps)

        def loss(count: Floats) -> Floats:
            return np.asarray(np.interp(count, kept, lost))

        lean = np.sqrt(left_out)
        trust = lean + (1 - lean) * 4 * _rarity(rate) ** 3  # 1 on average over the pairs
        added = trust * loss(rate)
        chance = Counts(rate, counts.below, counts.above).sampled(1.0)
        fewest, most = np.maximum(rate - chance.below, 0), rate + chance.above
        # An end has three errors: that of the kept count, that of the model, and chance.
        below = [
            counts.below + added - trust * loss(fewest),
            added * (1 - _LEAST_LOSS * lean),
            Z95 * np.sqrt(added),
        ]
        above = [
            counts.above + np.maximum(trust, 1) * (loss(most) - loss(rate)),
            _MOST_LOSS * np.maximum(added, loss(rate)) - added,
            Z95 * np.sqrt(_MOST_LOSS * loss(most)),
        ]
        counts = Counts(
            counts.value + added,
            np.minimum(np.linalg.norm(below, axis=0), added + counts.below),
            np.linalg.norm(above, axis=0),
        )
    return Counts(counts.value, counts.below, counts.above + _users_of_unknown_size(tallies))


def _users_of_unknown_size(tallies: Tallies) -> float:
    """Users who may hold any item, since the noise hides how many they have."""
    believed = tallies.believed_sizes()
    if not believed.any():
        return tallies.users if tallies.sizes_sd else 0.0
    bins = np.flatnonzero(believed)[-1] + 1
    doubt = np.sqrt(tallies.users_sd**2 + tallies.flags_sd**2 + bins * tallies.sizes_sd**2)
    return max(float(tallies.users - tallies.outside - believed.sum() - 3 * doubt), 0.0)


def _rarity(rate: Floats) -> Floats:
    """(items,) the share of the pairs that belong to more frequent items; ties count half."""
    level = np.unique(-rate, return_inverse=True)[1]
    pairs = np.bincount(level, rate)
    return np.asarray((pairs.cumsum() - pairs / 2)[level] / pairs.sum())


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


def _gains(cap: int, width: int) -> Floats:
    """(sizes,) the mean of a user's clipped cell, at one of their k items.

    The other items add a Skellam number S of variance (k - 1) / width, and the mean of
    sign(1 + S) is P(S = 0) + P(S = 1).
    """
    others = (np.minimum(_SIZES, cap) - 1) / width
    return np.asarray(i0e(others) + i1e(others))


def _keeps(cap: int) -> Floats:
    """(sizes,) the chance that a user keeps any one item."""
    return np.asarray(np.minimum(cap / _SIZES, 1))


def _holders(rate: Floats, tallies: Tallies) -> Floats:
    """(appeals, sizes) the holders of each size, for items from the rarest to one that all hold.

    A user of size k holds an item of appeal a with chance 1 - exp(-reach_k x a). The reaches make
    the chances add up to k, and the appeals give the counts that were seen.
    """
    users = tallies.believed_sizes()
    level = np.rint(4 * np.log(np.maximum(rate, 1e-9) / 1e-9)).astype(np.int64)
    items = np.bincount(level)
    seen = np.bincount(level, rate)[items > 0] / items[items > 0]
    items = items[items > 0]
    appeal = seen / rate.sum()
    appeals, reaches = np.geomspace(1e-12, 1e2, 600), np.geomspace(1e-2, 1e8, 200)
    for _ in range(6):
        sizes = -np.expm1(-np.outer(reaches, appeal)) @ items
        reach = np.interp(_SIZES, sizes, reaches)
        holders = -np.expm1(-np.outer(appeals, reach)) * users
        appeal = np.interp(seen, holders @ _keeps(tallies.cap), appeals)
    return np.asarray(holders)
