"""How many users the sums hold, when the tally of them is itself noised."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.protocols.base import PILOT, RoundSum
from fedfreq.protocols.sketch.counters import Counters
from fedfreq.protocols.sketch.mechanism import CountSketch
from fedfreq.protocols.sketch.prior import Observations, Prior


def users_by_round(sums: Sequence[RoundSum[CountSketch]]) -> Floats:
    """(rounds,) with the cohorts drawn toward their mean, as far as they differ by noise alone.

    Rounds are weighed by their users, and noise in those weights would bias every count down.
    """
    users, sd = np.array([(t.users, t.users_sd) for t in (Counters.of([s]) for s in sums)]).T
    main = np.array([s.cohort != PILOT for s in sums])
    if main.sum() > 1 and (seen := users[main].var(ddof=1)):
        mean = Counters.of([s for s in sums if s.cohort != PILOT]).users / main.sum()
        real = max(1 - np.mean(sd[main] ** 2) / seen, 0)
        users[main] = mean + real * (users[main] - users[main].mean())
    return np.asarray(users.clip(users.max() * 1e-9))


def sharpened(sums: Sequence[RoundSum[CountSketch]]) -> Counters:
    """The tallies. With one item a user, direct tables count the users inside the domain again."""
    counters = Counters.of(sums)
    if not (counters.sizes is None and counters.users_sd and all(s.protocol.dense for s in sums)):
        return counters
    inside = float(sum(s.protocol.table(s.total).sum() for s in sums))
    noise = sum(s.protocol.slots * s.protocol.table_variance * s.variance_inflation for s in sums)
    counted = counters.users_sd**2
    # The users outside are measured twice, and are most often none.
    weights = np.array([1 / (counted + noise), 1 / counters.flags_sd**2])
    measured = np.average(
        [counters.users - inside, counters.outside], weights=weights, keepdims=True
    )
    prior = Prior.over_counts(0.01 * counters.users, counters.users + 4 * counters.users_sd)
    outside, uncertainty = Observations(measured, 1 / weights.sum(keepdims=True), prior).moments()
    trust = counted / (counted + noise)
    users = counters.users + trust * (inside + outside[0] - counters.users)
    return replace(
        counters,
        users=max(users, 1.0),
        users_sd=math.sqrt(trust * noise + trust**2 * uncertainty[0]),
    )
