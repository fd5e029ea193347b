"""Unbiased measurements of each count, for statistics that add many counts up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedfreq.arrays import Floats
from fedfreq.protocols.base import Estimate
from fedfreq.protocols.histogram import Histogram
from fedfreq.protocols.losses import Losses

if TYPE_CHECKING:  # it loads SciPy, which a node does without
    from fedfreq.protocols.tails import Tails

UP, DOWN, NO_VALUE = range(3)
"""With values an item has three slots: for a value rounded up to +1, down to -1, and for none."""


@dataclass(frozen=True, eq=False)
class Stratum:
    """What the counters say of one group, or of everyone.

    losses:  what the contribution bound took; None if it can have taken nothing
    by_tier: the part of the loss that each tier bears
    """

    losses: Losses | None
    by_tier: Histogram


@dataclass(frozen=True, eq=False)
class Measured:
    """``count`` and ``variance`` are (groups, items, slots), after the contribution bound.

    The errors are independent, and have these ``tails``. Without a breakdown there is one group.
    ``tiers`` has the users of each tier, in all groups together.
    ``scale`` is how many users the answer is about, for each one that was measured. ``estimate``
    turns other such counts and variances, of sums of items, into frequencies and means.
    """

    count: Floats
    variance: Floats
    tails: "Tails"
    strata: Sequence[Stratum]
    tiers: Histogram
    scale: float
    estimate: Callable[[Floats, Floats], Estimate]
