"""The published estimators for shared, fresh and hybrid hashes."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.domain import Domain
from fedfreq.protocols.base import Estimate, RoundSum
from fedfreq.protocols.sketch.counters import Counters
from fedfreq.protocols.sketch.mechanism import DOWN, UP, CountSketch


def median_counts(sums: Sequence[RoundSum[CountSketch]], domain: Domain) -> Floats:
    """(slots,) unclipped counts.

    One rule gives all three estimators: among rounds with the same buckets, add each row's signed
    cell and take one median over the rows; then add those medians.
    """
    groups: dict[tuple[int, int, int], list[RoundSum[CountSketch]]] = defaultdict(list)
    for s in sums:
        groups[s.protocol.rows, s.protocol.width, s.protocol.bucket_salt].append(s)
    counts = np.zeros(sums[0].protocol.slots)
    for group in groups.values():
        readings = np.zeros((group[0].protocol.rows, len(counts)))
        for s in group:
            buckets, signs = s.protocol.places(domain)
            readings += signs * np.take_along_axis(s.protocol.table(s.total), buckets, axis=1)
        counts += np.median(readings, axis=0)
    return counts


def median(sums: Sequence[RoundSum[CountSketch]], domain: Domain) -> Estimate:
    """As published, a pilot only sizes the sketch, so the other rounds speak for its users."""
    main = [s for s in sums if s.cohort >= 0] or sums
    counters, asked = Counters(sums), Counters(main)
    shares = median_counts(main, domain) / asked.users
    mean = None
    if domain.has_values:
        slots = shares.reshape(len(domain), -1)
        up, down, shares = slots[:, UP], slots[:, DOWN], slots.sum(axis=1)
        mean = np.divide(up - down, up + down, out=np.zeros(len(domain)), where=up + down > 0).clip(
            -1, 1
        )
    facts = asked.bound_facts() | counters.facts()
    return Estimate(counters.users, shares, mean=mean, facts=facts, warnings=counters.warnings())
