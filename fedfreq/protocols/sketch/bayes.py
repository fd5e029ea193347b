"""The default estimator: all items and all rounds decoded jointly, with 95% intervals."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.protocols.base import Estimate, RoundSum
from fedfreq.protocols.sketch.capping import clip_gain, uncapped, unclipped
from fedfreq.protocols.sketch.counts import Counts
from fedfreq.protocols.sketch.means import means
from fedfreq.protocols.sketch.prior import Z95, Evidence, Prior
from fedfreq.protocols.sketch.graph import Table
from fedfreq.protocols.sketch.propagation import propagate
from fedfreq.protocols.sketch.protocol import Sketch
from fedfreq.protocols.sketch.tallies import Tallies

Sums = Sequence[RoundSum[Sketch]]


def bayes(sums: Sums, domain: Domain, only: int | None = None) -> Estimate:
    """Estimate the frequencies among all users, or ``only`` among those of one cohort."""
    asked = [s for s in sums if only in (None, s.cohort)]
    if not asked:
        raise InputError(f"cohort {only} has no sum")
    tallies = Tallies.of(asked)
    read = [s for s in asked if s.protocol.cap == tallies.cap]
    slots = decode(sums, domain, only)
    items, values = slots, (None, None, None)
    if domain.has_values:
        items = _items(slots, Tallies.of(read))
        values = means(slots, items)

    seen = _sharpened(Tallies.of(read), read)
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
    return Estimate(users, frequency, low, high, *values, tallies.facts(), tallies.warnings())


def decode(sums: Sums, domain: Domain, only: int | None = None) -> Evidence:
    """The evidence on each slot's count after the cap, with the prior learned over those counts.

    It covers the rounds that have the last round's cap, or ``only`` one cohort, which the other
    rounds with its cap then help to decode.
    """
    cap = [s for s in sums if only in (None, s.cohort)][-1].protocol.cap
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
    tables = [_table(group, domain, order, tallies) for group in groups.values()]
    evidence = propagate(tables, _first_guess(tallies, len(order)), first=only is not None)
    return evidence.at(np.argsort(order))


def _table(group: Sums, domain: Domain, order: Ints, overall: Tallies) -> Table:
    protocol, tallies = group[0].protocol, Tallies.of(group)
    table = np.sum([protocol.table(s.total) for s in group], axis=0)
    noise = sum(s.protocol.table_variance * s.noise_excess for s in group)
    gain = 1.0 if protocol.direct else clip_gain(overall, protocol.width)
    if gain < 1:  # each pair that a user's clip removes is an error of 1 in some cell
        noise += (
            (1 - gain)
            * overall.pairs(overall.cap)
            * tallies.users
            / overall.users
            / protocol.width
            / 2
        )
    users = max(tallies.users, tallies.users_sd)
    return Table.of(table / gain, *protocol.places(domain, order), noise / gain**2, users)


def _first_guess(tallies: Tallies, slots: int) -> Prior:
    """A prior whose mean is what the tallies say of the number of pairs in the tables."""
    users = max(tallies.users, tallies.users_sd)
    if tallies.sizes is None:
        pairs = users - (tallies.outside if tallies.outside > 2 * tallies.flags_sd else 0)
        doubt = 2 * math.hypot(tallies.users_sd, tallies.flags_sd)
    elif pairs := tallies.pairs(tallies.cap):
        rough = 0.1 * pairs * (tallies.cap > 4)  # larger sizes share their bins
        doubt = rough + 4 * tallies.cap * tallies.sizes_sd
    else:
        pairs = doubt = users * tallies.cap if tallies.sizes_sd else 0.0
    most = 1.2 * users + 4 * tallies.users_sd
    return Prior.over_counts(max(pairs, 0.1) / slots, most, doubt / slots)


def _items(slots: Evidence, tallies: Tallies) -> Evidence:
    """The evidence on each item's two slots together."""
    measured, variance = (x[::2] + x[1::2] for x in (slots.measured, slots.variance))
    return Evidence(measured, variance, _first_guess(tallies, len(measured))).learned(50)


def _sharpened(tallies: Tallies, sums: Sums) -> Tallies:
    """With one item a user, a direct table counts the users again, less those outside."""
    if tallies.sizes is not None or not tallies.users_sd:
        return tallies
    if not all(s.protocol.direct for s in sums):
        return tallies
    inside = float(sum(s.protocol.table(s.total).sum() for s in sums))
    noise = sum(s.protocol.slots * s.protocol.table_variance * s.noise_excess for s in sums)
    counted = tallies.users_sd**2
    weights = np.array([1 / (counted + noise), 1 / tallies.flags_sd**2])
    measured = np.average([tallies.users - inside, tallies.outside], weights=weights, keepdims=True)
    prior = Prior.over_counts(0.01 * tallies.users, tallies.users + 4 * tallies.users_sd)
    outside, doubt = Evidence(measured, 1 / weights.sum(keepdims=True), prior).moments()
    trust = counted / (counted + noise)
    users = tallies.users + trust * (inside + outside[0] - tallies.users)
    return replace(
        tallies, users=max(users, 1.0), users_sd=math.sqrt(trust * noise + trust**2 * doubt[0])
    )
