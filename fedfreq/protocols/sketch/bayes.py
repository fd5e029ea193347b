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
from fedfreq.protocols.sketch.counts import Counts
from fedfreq.protocols.sketch.graph import Table
from fedfreq.protocols.sketch.headcount import sharpened, users_by_round
from fedfreq.protocols.sketch.means import means
from fedfreq.protocols.sketch.prior import Z95, Evidence, Prior
from fedfreq.protocols.sketch.propagation import propagate
from fedfreq.protocols.sketch.protocol import Sketch
from fedfreq.protocols.sketch.tallies import Tallies

Sums = Sequence[RoundSum[Sketch]]

_SAYS_NOTHING = (
    "These results say almost nothing: not even the top item is pinned down. More users, a larger "
    "--epsilon or, if you set them, a larger --width or --max-items would do better."
)


def bayes(sums: Sums, domain: Domain, only: int | None = None) -> Estimate:
    """Estimate the frequencies among all users, or ``only`` among those of one cohort."""
    asked = _asked(sums, only)
    tallies = Tallies.of(asked)
    read = [s for s in asked if s.protocol.cap == tallies.cap]
    seen = sharpened(read)
    items = slots = decode(sums, domain, only)
    mean = mean_low = mean_high = None
    if domain.has_values:
        items = _items(slots, seen)
        mean, mean_low, mean_high = means(slots, items)

    counts = Counts.of(items)
    if not (last := read[-1].protocol).direct:
        counts = unclipped(counts, seen, last.rows, last.width)
    users = seen.users
    if len(read) < len(asked):  # a pilot with another cap: the others speak for its users
        users = max(tallies.users, users)
        counts = counts.sampled(1 - seen.users / users).scaled(users / seen.users)
    counts = uncapped(counts, tallies)

    shares = counts.whole().scaled(1 / users)
    doubt = Z95 * seen.users_sd
    shares = shares.widened(
        shares.value * doubt / (seen.users + doubt),
        shares.value * doubt / max(seen.users - doubt, 1),
    )
    ends = (shares.value, shares.value - shares.below, shares.value + shares.above)
    frequency, low, high = (end.clip(0, 1) for end in ends)
    facts, warnings = tallies.facts(), tallies.warnings()
    top = frequency.argmax()
    if low[top] <= 0 < high[top] or high[top] - low[top] > 0.5:
        warnings += (_SAYS_NOTHING,)
    return Estimate(users, frequency, low, high, mean, mean_low, mean_high, facts, warnings)


def decode(sums: Sums, domain: Domain, only: int | None = None) -> Evidence:
    """The evidence on each slot's count after the cap, with the prior learned over those counts.

    It covers the rounds that have the last round's cap, or ``only`` one cohort, which the other
    rounds with its cap then help to decode.
    """
    cap = _asked(sums, only)[-1].protocol.cap
    sums = [s for s in sums if s.protocol.cap == cap]
    tallies = Tallies.of(sums)
    # Rounds with the same hashes are one table. The cohort that was asked for comes first.
    groups: dict[object, list[RoundSum[Sketch]]] = defaultdict(list)
    for s in sorted(sums, key=lambda s: s.cohort != only):
        p = s.protocol
        hashes = p.direct or (p.rows, p.width, p.bucket_salt, p.sign_salt)
        groups[hashes, s.cohort == only].append(s)

    # In the order of the fingerprints, not even rounding depends on the order of the domain.
    order = np.argsort(domain.fingerprints)
    if domain.has_values:
        order = (2 * order[:, None] + np.arange(2)).ravel()
    users = dict(zip(sums, users_by_round(sums), strict=True))
    tables = [
        _table(group, sum(users[s] for s in group), tallies, domain, order)
        for group in groups.values()
    ]
    evidence = propagate(tables, _first_guess(tallies, len(order)), first=only is not None)
    return evidence.at(np.argsort(order))


def _asked(sums: Sums, only: int | None) -> Sums:
    if not (asked := [s for s in sums if only in (None, s.cohort)]):
        raise InputError(f"cohort {only} has no sum")
    return asked


def _table(group: Sums, users: float, overall: Tallies, domain: Domain, order: Ints) -> Table:
    """The sum of rounds with the same hashes, with its slots in ``order``."""
    protocol = group[0].protocol
    table = np.sum([protocol.table(s.total) for s in group], axis=0)
    noise = sum(s.protocol.table_variance * s.noise_excess for s in group)
    gain = 1.0 if protocol.direct else clip_gain(overall, protocol.width)
    if gain < 1:  # two pairs that share a cell and a sign leave an error of 1 there
        pairs = overall.pairs(overall.cap) * users / overall.users
        noise += (1 - gain) * pairs / (2 * protocol.width)
    return Table.of(table / gain, *protocol.places(domain, order), noise / gain**2, users)


def _first_guess(tallies: Tallies, slots: int) -> Prior:
    """A prior whose mean is what the tallies say of the number of pairs in the tables."""
    users = max(tallies.users, tallies.users_sd)
    if tallies.sizes is None:
        pairs = users - (tallies.outside if tallies.outside > 2 * tallies.flags_sd else 0)
        doubt = 2 * math.hypot(tallies.users_sd, tallies.flags_sd)
    elif pairs := tallies.pairs(tallies.cap):
        rough = 0.2 * pairs * (tallies.cap > 4)  # larger sizes share their bins
        unsized = max(users - tallies.outside - tallies.believed_sizes().sum(), 0)
        doubt = rough + tallies.cap * (unsized + 4 * tallies.sizes_sd)
    else:
        pairs = doubt = users * tallies.cap if tallies.sizes_sd else 0.0
    most = 1.2 * users + 4 * tallies.users_sd
    return Prior.over_counts(max(pairs, 0.1) / slots, most, doubt / slots)


def _items(slots: Evidence, tallies: Tallies) -> Evidence:
    """The evidence on each item's two slots together."""
    measured, variance = (x[::2] + x[1::2] for x in (slots.measured, slots.variance))
    return Evidence(measured, variance, _first_guess(tallies, len(measured))).learned(50)
