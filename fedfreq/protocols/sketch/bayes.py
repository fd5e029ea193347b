"""The default estimator: from the decoded slots to frequencies and means, with 95% intervals."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedfreq.arrays import Bools, Floats
from fedfreq.domain import Domain
from fedfreq.protocols.base import Estimate
from fedfreq.protocols.sketch.clipping import unclipped
from fedfreq.protocols.sketch.counters import Counters
from fedfreq.protocols.sketch.counts import Counts
from fedfreq.protocols.sketch.decoding import Sums, alike, decode, first_guess, of_cohort
from fedfreq.protocols.sketch.means import means
from fedfreq.protocols.sketch.mechanism import NO_VALUE
from fedfreq.protocols.sketch.prior import EM_STEPS, Observations
from fedfreq.protocols.tails import FALSE_DISCOVERIES, Tails, detected

_USERS_Z = 2.12  # of the noise in the number of users, which may be Laplace
_SAYS_NOTHING = (
    "These results say almost nothing: not even the top item is pinned down. More users, a larger "
    "--epsilon or, if you set them, a larger --width or --max-items would do better."
)


def bayes(sums: Sums, domain: Domain, only: int | None = None) -> Estimate:
    """Estimate the frequencies among all users, or ``only`` among those of one cohort."""
    asked = of_cohort(sums, only)
    counters, read = Counters(asked), Counters(alike(asked, asked[-1].protocol))
    items = slots = decode(sums, domain, only)
    if domain.has_values:
        items = _items(slots, read)
    counts = unclipped(Counts.of(items, read.noise, read.sketch.slots_per_item), read)
    sd = np.sqrt(items.variance) * bool(read.noise or not read.sketch.dense)
    there = _detected(items, read)

    mean: Sequence[Floats | None] = (None, None, None)
    if domain.has_values:
        mean = _means(slots, items, counts, read)
    if read.losses:
        counts = Counts.between(*read.losses.restored(counts.value, *counts.ends, sd))
    users = read.users
    if len(read.sums) < len(asked):  # a pilot that cannot be read: scale up to cover its users
        users = max(counters.users, users)
        counts = counts.sampled(1 - read.users / users).scaled(users / read.users)

    shares, error = counts.whole(read.noise).scaled(1 / users), _USERS_Z * read.users_sd
    shares = shares.widened(
        shares.value * error / (read.users + error),
        shares.value * error / max(read.users - error, 1),
    )
    frequency, low, high = (end.clip(0, 1) for end in (shares.value, *shares.ends))
    facts = read.bound_facts() | counters.facts()
    top = frequency.argmax()
    vague = low[top] <= 0 < high[top] or high[top] - low[top] > 0.5
    warnings = counters.warnings() + (_SAYS_NOTHING,) * bool(vague)
    return Estimate(users, frequency, low, high, mean[0], mean[1], mean[2], facts, warnings, there)


def _detected(items: Observations, read: Counters) -> Bools:
    sketch, variance = read.sketch, float(np.median(items.variance))
    collided = max(1 - read.noise * sketch.slots_per_item / variance, 0)
    tails = Tails(items.tails.kurtosis + collided**2 * sketch.collision_kurtosis)
    # A count is whole, so half a step belongs to the noise.
    p_values = tails.above((items.measured - 0.5) / np.sqrt(items.variance))
    return np.asarray(detected(p_values) & (sketch.twins < FALSE_DISCOVERIES))


def _items(slots: Observations, counters: Counters, first: int | None = None) -> Observations:
    """Observations of each item's slots together, or of the ``first`` of them."""
    shape = -1, counters.sketch.slots_per_item
    measured, variance = (x.reshape(shape)[:, :first] for x in (slots.measured, slots.variance))
    tails = Tails(slots.tails.kurtosis / measured.shape[1])
    prior = first_guess(counters, len(measured))
    if first:  # any share of the pairs may lack a value
        prior = replace(prior, mean_range=(0, prior.mean_range[1]))
    return Observations(measured.sum(axis=1), variance.sum(axis=1), prior, tails).learned(EM_STEPS)


def _means(
    slots: Observations, items: Observations, kept: Counts, read: Counters
) -> Sequence[Floats]:
    step = read.sketch.slots_per_item
    valued = _items(slots, read, NO_VALUE) if step > NO_VALUE else items
    mean, low, high = means(slots, valued, step)
    if read.losses:
        low, high = read.losses.mean_interval(
            mean, low, high, valued.moments()[0].clip(0), kept.ends[1]
        )
    return mean, low, high
