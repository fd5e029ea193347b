"""What the cap and the clip take from the counts, as far as the tally of sizes can tell."""

import numpy as np
from scipy.special import i0e, i1e

from fedfreq.arrays import Floats
from fedfreq.protocols.sketch.counts import Counts
from fedfreq.protocols.sketch.tallies import _SIZE_BOTTOMS, SIZE_TOPS, Tallies

_SIZES = np.sqrt(_SIZE_BOTTOMS * SIZE_TOPS)
# How far the loss to the cap may lie from the modelled one; see `uncapped`.
_LEAST_LOSS, _MOST_LOSS = 0.5, 1.5


def clip_gain(tallies: Tallies, width: int) -> float:
    """The share of a count that a cell shows, when users clip their own cells to [-1, 1].

    A user's k - 1 other items add to the cell a Skellam number S of variance (k - 1) / width,
    and the mean of sign(1 + S) is P(S = 0) + P(S = 1).
    """
    if tallies.sizes is None or tallies.cap == 1:
        return 1.0
    kept = np.minimum(_SIZES, tallies.cap)
    pairs = tallies.believed_sizes() * kept
    if not pairs.any():
        return 1.0
    others = (kept - 1) / width
    return float(np.average(i0e(others) + i1e(others), weights=pairs))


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
        kept, lost = _loss_curve(rate, tallies)

        def loss(count: Floats) -> Floats:
            return np.asarray(np.interp(count, kept, lost))

        trust = np.sqrt(left_out)
        added = trust * loss(rate)
        chance = Counts(rate, counts.below, counts.above).sampled(1.0)
        fewest, most = np.maximum(rate - chance.below, 0), rate + chance.above
        # Each end of the loss has two errors: that of the kept count, and that of the model.
        below = np.hypot(
            counts.below + added - trust * loss(fewest), added * (1 - _LEAST_LOSS * trust)
        )
        above = np.hypot(counts.above + loss(most) - loss(rate), added * (_MOST_LOSS / trust - 1))
        counts = Counts(counts.value + added, np.minimum(below, added + counts.below), above)
    return Counts(counts.value, counts.below, counts.above + _users_of_unknown_size(tallies))


def _users_of_unknown_size(tallies: Tallies) -> float:
    """Users who may hold any item, since the noise hides how many they have."""
    believed = tallies.believed_sizes()
    if not believed.any():
        return tallies.users if tallies.sizes_sd else 0.0
    bins = np.flatnonzero(believed)[-1] + 1
    doubt = np.sqrt(tallies.users_sd**2 + tallies.flags_sd**2 + bins * tallies.sizes_sd**2)
    return max(float(tallies.users - tallies.outside - believed.sum() - 3 * doubt), 0.0)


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


def _loss_curve(rate: Floats, tallies: Tallies) -> tuple[Floats, Floats]:
    """Rising counts after the cap, and the holders that an item with each has lost.

    A user of size k holds an item of appeal a with chance 1 - exp(-reach_k x a). The reaches make
    the chances add up to k, and the appeals give the counts that were seen.
    """
    users = tallies.believed_sizes()
    keeps = np.minimum(tallies.cap / _SIZES, 1)
    level = np.rint(4 * np.log(np.maximum(rate, 1e-9) / 1e-9)).astype(np.int64)
    items = np.bincount(level)
    seen = np.bincount(level, rate)[items > 0] / items[items > 0]
    items = items[items > 0]
    appeal = seen / rate.sum()
    appeals, reaches = np.geomspace(1e-12, 1e2, 600), np.geomspace(1e-2, 1e8, 200)
    for _ in range(6):
        sizes = -np.expm1(-np.outer(reaches, appeal)) @ items
        reach = np.interp(_SIZES, sizes, reaches)
        holds = -np.expm1(-np.outer(reach, appeals))
        kept = (users * keeps) @ holds
        appeal = np.interp(seen, kept, appeals)
    return kept, (users * (1 - keeps)) @ holds
