"""The default estimator: all items and all rounds decoded jointly, with 95% intervals."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.protocols.base import Estimate, RoundSum
from fedfreq.protocols.sketch.capping import clip_gain, uncapped, unclipped
from fedfreq.protocols.sketch.counters import Counters
from fedfreq.protocols.sketch.counts import Counts
from fedfreq.protocols.sketch.graph import SummedTable
from fedfreq.protocols.sketch.headcount import sharpened, users_by_round
from fedfreq.protocols.sketch.means import means
from fedfreq.protocols.sketch.mechanism import CountSketch
from fedfreq.protocols.sketch.prior import Z95, Observations, Prior
from fedfreq.protocols.sketch.propagation import propagate

Sums = Sequence[RoundSum[CountSketch]]

_SAYS_NOTHING = (
    "These results say almost nothing: not even the top item is pinned down. More users, a larger "
    "--epsilon or, if you set them, a larger --width or --max-items would do better."
)


def bayes(sums: Sums, domain: Domain, only: int | None = None) -> Estimate:
    """Estimate the frequencies among all users, or ``only`` among those of one cohort."""
    asked = _asked(sums, only)
    counters = Counters.of(asked)
    read = [s for s in asked if s.protocol.bound == counters.bound]
    seen = sharpened(read)
    items = slots = decode(sums, domain, only)
    mean = mean_low = mean_high = None
    if domain.has_values:
        items = _items(slots, seen)
        mean, mean_low, mean_high = means(slots, items)

    counts = Counts.of(items)
    if not (last := read[-1].protocol).dense:
        counts = unclipped(counts, seen, last.rows, last.width)
    users = seen.users
    if len(read) < len(asked):  # a pilot with another cap: the others speak for its users
        users = max(counters.users, users)
        counts = counts.sampled(1 - seen.users / users).scaled(users / seen.users)
    counts = uncapped(counts, counters)

    shares = counts.whole().scaled(1 / users)
    uncertainty = Z95 * seen.users_sd
    shares = shares.widened(
        shares.value * uncertainty / (seen.users + uncertainty),
        shares.value * uncertainty / max(seen.users - uncertainty, 1),
    )
    ends = (shares.value, shares.value - shares.below, shares.value + shares.above)
    frequency, low, high = (end.clip(0, 1) for end in ends)
    facts, warnings = counters.facts(), counters.warnings()
    top = frequency.argmax()
    if low[top] <= 0 < high[top] or high[top] - low[top] > 0.5:
        warnings += (_SAYS_NOTHING,)
    return Estimate(users, frequency, low, high, mean, mean_low, mean_high, facts, warnings)


def decode(sums: Sums, domain: Domain, only: int | None = None) -> Observations:
    """The evidence on each slot's count after the cap, with the prior learned over those counts.

    It covers the rounds that have the last round's cap, or ``only`` one cohort, which the other
    rounds with its cap then help to decode.
    """
    bound = _asked(sums, only)[-1].protocol.bound
    sums = [s for s in sums if s.protocol.bound == bound]
    counters = Counters.of(sums)
    # Rounds with the same hashes are one table. The cohort that was asked for comes first.
    groups: dict[object, list[RoundSum[CountSketch]]] = defaultdict(list)
    for s in sorted(sums, key=lambda s: s.cohort != only):
        p = s.protocol
        hashes = p.dense or (p.rows, p.width, p.bucket_salt, p.sign_salt)
        groups[hashes, s.cohort == only].append(s)

    # In the order of the fingerprints, not even rounding depends on the order of the domain.
    order = np.argsort(domain.fingerprints)
    if domain.has_values:
        order = (2 * order[:, None] + np.arange(2)).ravel()
    users = dict(zip(sums, users_by_round(sums), strict=True))
    tables = [
        _table(group, sum(users[s] for s in group), counters, domain, order)
        for group in groups.values()
    ]
    observed = propagate(tables, _first_guess(counters, len(order)), first=only is not None)
    return observed.at(np.argsort(order))


def _asked(sums: Sums, only: int | None) -> Sums:
    if not (asked := [s for s in sums if only in (None, s.cohort)]):
        raise InputError(f"cohort {only} has no sum")
    return asked


def _table(
    group: Sums, users: float, overall: Counters, domain: Domain, order: Ints
) -> SummedTable:
    """The sum of rounds with the same hashes, with its slots in ``order``."""
    protocol = group[0].protocol
    table = np.sum([protocol.table(s.total) for s in group], axis=0)
    noise = sum(s.protocol.table_variance * s.variance_inflation for s in group)
    gain = 1.0 if protocol.dense else clip_gain(overall, protocol.width)
    if gain < 1:  # two pairs that share a cell and a sign leave an error of 1 there
        pairs = overall.pairs(overall.bound) * users / overall.users
        noise += (1 - gain) * pairs / (2 * protocol.width)
    return SummedTable.of(table / gain, *protocol.places(domain, order), noise / gain**2, users)


def _first_guess(counters: Counters, slots: int) -> Prior:
    """A prior whose mean is what the tallies say of the number of pairs in the tables."""
    users = max(counters.users, counters.users_sd)
    if counters.sizes is None:
        pairs = users - (counters.outside if counters.outside > 2 * counters.flags_sd else 0)
        uncertainty = 2 * math.hypot(counters.users_sd, counters.flags_sd)
    elif pairs := counters.pairs(counters.bound):
        rough = 0.2 * pairs * (counters.bound > 4)  # larger sizes share their bins
        unsized = max(users - counters.outside - counters.believed_sizes().sum(), 0)
        uncertainty = rough + counters.bound * (unsized + 4 * counters.sizes_sd)
    else:
        pairs = uncertainty = users * counters.bound if counters.sizes_sd else 0.0
    most = 1.2 * users + 4 * counters.users_sd
    return Prior.over_counts(max(pairs, 0.1) / slots, most, uncertainty / slots)


def _items(slots: Observations, counters: Counters) -> Observations:
    """The evidence on each item's two slots together."""
    measured, variance = (x[::2] + x[1::2] for x in (slots.measured, slots.variance))
    return Observations(measured, variance, _first_guess(counters, len(measured))).learned(50)
