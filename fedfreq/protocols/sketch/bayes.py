"""The default estimator: from the decoded slots to frequencies and means, with 95% intervals."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedfreq.arrays import Bools, Floats, Ints
from fedfreq.domain import Domain
from fedfreq.protocols.base import Estimate
from fedfreq.protocols.measurements import NO_VALUE, Measured
from fedfreq.protocols.sketch.clipping import unclipped
from fedfreq.protocols.sketch.counters import Counters, Sums
from fedfreq.protocols.sketch.counts import Counts
from fedfreq.protocols.sketch.decoding import alike, decode, first_guess, of_cohort
from fedfreq.protocols.sketch.means import means
from fedfreq.protocols.sketch.prior import EM_STEPS, Observations, Prior
from fedfreq.protocols.tails import FALSE_DISCOVERIES, Tails, detected

_USERS_Z = 2.12  # of the noise in the number of users, which may be Laplace
_SAYS_NOTHING = (
    "These results say almost nothing: not even the top item is pinned down. More users, a larger "
    "--epsilon or, if you or --like set them, a larger table or --max-items would do better."
)


def bayes(
    sums: Sums, domain: Domain, only: int | None = None, target_error: float | None = None
) -> Estimate:
    """Estimate the frequencies among all users, or ``only`` among those of one cohort.

    With a ``target_error``, the estimates are hedged against missing it.
    """
    return estimate(decode(sums, domain, only), of_cohort(sums, only), target=target_error or 0)


def measure(sums: Sums, domain: Domain, only: int | None = None) -> Measured:
    """The decoder's measurement of each slot, which no prior has drawn anywhere."""
    slots, asked = decode(sums, domain, only), of_cohort(sums, only)
    _, read, scale = _counters(asked)

    def of_sums(count: Floats, variance: Floats) -> Estimate:
        prior, variance = _guess(read, count.size, False), variance.clip(slots.variance.min())
        summed = Observations(count.ravel(), variance.ravel(), prior, slots.tails)
        return estimate(summed.learned(EM_STEPS), asked, all_items=False)

    shape = read.sketch.blocks, -1, read.sketch.slots_per_item
    count, variance = slots.measured, slots.variance
    if read.sketch.dense and not read.noise:  # the decoder's variance is only nominal
        count, variance = np.rint(count), 0 * variance
    strata = [group.stratum() for group in read.by_group()]
    return Measured(
        count.reshape(shape),
        variance.reshape(shape),
        slots.tails,
        strata,
        read.tiers(),
        scale,
        of_sums,
    )


def estimate(
    slots: Observations, asked: Sums, *, all_items: bool = True, target: float = 0.0
) -> Estimate:
    """From (groups x items x slots,) observations of the counts in the rounds ``asked``.

    If they cover ``all_items``, the counters say what they add up to, which helps to learn priors.
    """
    counters, read, scale = _counters(asked)
    groups, facts = read.by_group(), read.bound_facts() | counters.facts()
    if not read.sketch.groups:
        whole = _within(slots, read, scale, all_items, target)
    else:
        each = [
            _within(_of_group(slots, index, group, all_items), group, scale, all_items)
            for index, group in zip(
                np.split(np.arange(slots.measured.size), len(groups)), groups, strict=True
            )
        ]
        whole = Estimate.of_groups(each, read.users * scale)
    assert whole.low is not None
    assert whole.high is not None
    top = (whole.low if read.sketch.groups else whole.frequency).argmax()
    vague = whole.low[top] <= 0 < whole.high[top] or whole.high[top] - whole.low[top] > 0.5
    return replace(
        whole, facts=facts, warnings=counters.warnings() + (_SAYS_NOTHING,) * bool(vague)
    )


def _counters(asked: Sums) -> tuple[Counters, Counters, float]:
    """Those of all rounds and of the rounds that can be read, and the ratio of their users.

    A pilot with another bound cannot be read, so the other rounds are scaled up to cover it.
    """
    counters, read = Counters(asked), Counters(alike(asked, asked[-1].protocol))
    return counters, read, max(counters.users / read.users, 1)


def _of_group(slots: Observations, index: Ints, group: Counters, all_items: bool) -> Observations:
    """Groups differ in size, so each has a prior of its own."""
    prior = _guess(group, len(index), all_items)
    own = Observations(slots.measured[index], slots.variance[index], prior, slots.tails)
    return own.learned(EM_STEPS)


def _guess(counters: Counters, slots: int, all_items: bool) -> Prior:
    prior = first_guess(counters, slots)
    return prior if all_items else replace(prior, mean_range=(0, prior.mean_range[1]))


def _within(
    slots: Observations, read: Counters, scale: float, all_items: bool, target: float = 0.0
) -> Estimate:
    """The estimate for one group, or for everyone."""
    items = slots
    if read.sketch.values:
        items = _items(slots, read, all_items)
    counts = Counts.of(items, read.noise, read.sketch.slots_per_item, target * read.users)
    counts = unclipped(counts, read)
    sd = np.sqrt(items.variance) * bool(read.noise or not read.sketch.dense)
    there = _detected(items, read)

    mean: Sequence[Floats | None] = (None, None, None)
    if read.sketch.values:
        mean = _means(slots, items, counts, read)
    if read.losses:
        counts = Counts.between(*read.losses.restored(counts.value, *counts.ends, sd))
    users = read.users * scale
    if scale > 1:
        counts = counts.sampled(1 - 1 / scale).scaled(scale)
    shares, error = counts.whole(read.noise).scaled(1 / users), _USERS_Z * read.users_sd
    shares = shares.widened(
        shares.value * error / (read.users + error),
        shares.value * error / max(read.users - error, 1),
    )
    frequency, low, high = (end.clip(0, 1) for end in (shares.value, *shares.ends))
    return Estimate(users, frequency, low, high, mean[0], mean[1], mean[2], detected=there)


def _detected(items: Observations, read: Counters) -> Bools:
    sketch, variance = read.sketch, float(np.median(items.variance))
    collided = max(1 - read.noise * sketch.slots_per_item / variance, 0)
    tails = Tails(items.tails.kurtosis + collided**2 * sketch.collision_kurtosis)
    # A count is whole, so half a step belongs to the noise.
    p_values = tails.above((items.measured - 0.5) / np.sqrt(items.variance))
    return np.asarray(detected(p_values) & (sketch.twins < FALSE_DISCOVERIES))


def _items(
    slots: Observations, counters: Counters, all_pairs: bool, first: int | None = None
) -> Observations:
    """Observations of each item's slots together, or of the ``first`` of them."""
    shape = -1, counters.sketch.slots_per_item
    measured, variance = (x.reshape(shape)[:, :first] for x in (slots.measured, slots.variance))
    tails = Tails(slots.tails.kurtosis / measured.shape[1])
    prior = _guess(counters, len(measured), all_pairs)
    return Observations(measured.sum(axis=1), variance.sum(axis=1), prior, tails).learned(EM_STEPS)


def _means(
    slots: Observations, items: Observations, kept: Counts, read: Counters
) -> Sequence[Floats]:
    step = read.sketch.slots_per_item
    # Any share of the pairs may lack a value.
    valued = _items(slots, read, False, NO_VALUE) if step > NO_VALUE else items
    mean, low, high = means(slots, valued, step)
    if read.losses:
        low, high = read.losses.mean_interval(
            mean, low, high, valued.moments()[0].clip(0), kept.ends[1]
        )
    return mean, low, high
