"""The published estimators for shared, fresh and hybrid hashes."""

from collections import defaultdict

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.domain import Domain
from fedfreq.protocols.base import Estimate, RoundSum
from fedfreq.protocols.measurements import DOWN, UP
from fedfreq.protocols.sketch.counters import Counters, Sums
from fedfreq.protocols.sketch.mechanism import CountSketch
from fedfreq.protocols.sketch.memory import blocks


def median_counts(sums: Sums, domain: Domain) -> Floats:
    """(slots,) unclipped counts.

    One rule gives all three estimators: among rounds with the same buckets, add each row's signed
    cell and take one median over the rows; then add those medians.
    """
    groups: dict[tuple[int, int, int], list[RoundSum[CountSketch]]] = defaultdict(list)
    for s in sums:
        groups[s.protocol.rows, s.protocol.width, s.protocol.bucket_salt].append(s)
    counts = np.zeros(sums[0].protocol.slots)
    for group in groups.values():
        rows = group[0].protocol.rows
        for block in blocks(len(counts), rows):
            slots = np.arange(block.start, block.stop)
            readings = np.zeros((rows, len(slots)))
            for s in group:
                buckets, signs = s.protocol.places(domain, slots)
                readings += signs * np.take_along_axis(s.protocol.table(s.total), buckets, axis=1)
            counts[block] += np.median(readings, axis=0)
    return counts


def median(sums: Sums, domain: Domain) -> Estimate:
    return plain_estimate(median_counts(without_pilot(sums), domain), sums)


def without_pilot(sums: Sums) -> Sums:
    """As published, a pilot only sizes the sketch, so the other rounds speak for its users."""
    return [s for s in sums if s.cohort >= 0] or sums


def plain_estimate(counts: Floats, sums: Sums) -> Estimate:
    """From the (slots,) counts in the rounds after the pilot, with no model and no intervals."""
    counters, asked = Counters(sums), Counters(without_pilot(sums))
    sketch = asked.sketch
    users = np.array([group.users for group in asked.by_group()])
    slots = counts.reshape(sketch.blocks, -1, sketch.slots_per_item) / users[:, None, None]
    mean = None
    if sketch.values:
        up, down = slots[..., UP].ravel(), slots[..., DOWN].ravel()
        mean = np.divide(up - down, up + down, out=np.zeros(len(up)), where=up + down > 0)
    return Estimate(
        counters.users,
        slots.sum(axis=-1).ravel(),
        mean=None if mean is None else mean.clip(-1, 1),
        facts=asked.bound_facts() | counters.facts(),
        warnings=counters.warnings(),
        group_users=users * counters.users / asked.users if sketch.groups else None,
    )
