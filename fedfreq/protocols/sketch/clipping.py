"""What users lose by clipping their own cells, where two of their items share one."""

import numpy as np
from scipy.special import i0e, i1e

from fedfreq.arrays import Floats
from fedfreq.protocols.sketch.counters import Counters
from fedfreq.protocols.sketch.counts import Counts
from fedfreq.protocols.sketch.prior import Z95


def clip_gain(counters: Counters, width: int) -> float:
    """The share of the average count that a cell shows."""
    histogram, bound = counters.histogram.denoised(), counters.sketch.bound
    if bound == 1 or not histogram.pairs():
        return 1.0
    kept = np.minimum(histogram.typical, bound)
    return float(np.average(_gain(kept, width), weights=histogram.users * kept))


def unclipped(counts: Counts, counters: Counters) -> Counts:
    """Allow for what the average gain cannot know.

    An item's own holders may keep one item each, or as many as the bound allows. An item also
    loses more in a cell that it shares with another frequent item.
    """
    sketch = counters.sketch
    if sketch.dense or sketch.bound == 1:
        return counts
    histogram, gain = counters.histogram, clip_gain(counters, sketch.width)
    largest = histogram.tops[histogram.most(counters.users, from_top=True) > 0].max(initial=1)
    least = _gain(np.minimum(largest, sketch.bound), sketch.width)
    mates = np.sum((counts.value / counters.users) ** 2) / (2 * sketch.rows * sketch.width)
    shared = Z95 * np.sqrt(mates) * (largest > 1)
    below, above = np.hypot(1 - gain, shared), np.hypot(gain / least - 1, shared)
    return counts.widened(counts.value * below, counts.value * above)


def _gain(kept: Floats, width: int) -> Floats:
    """The mean of a user's clipped cell, at one of the items that they kept.

    The other k - 1 items add a Skellam number S of variance (k - 1) / width, and the mean of
    sign(1 + S) is P(S = 0) + P(S = 1).
    """
    return np.asarray(i0e((kept - 1) / width) + i1e((kept - 1) / width))
