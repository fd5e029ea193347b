"""The default estimator: all items and all rounds decoded jointly, with 95% intervals."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.privacy.noise import fourth_cumulant
from fedfreq.protocols.base import Estimate, RoundSum
from fedfreq.protocols.bounding import overflow_weight
from fedfreq.protocols.sketch.clipping import clip_gain, unclipped
from fedfreq.protocols.sketch.counters import Counters
from fedfreq.protocols.sketch.counts import Counts
from fedfreq.protocols.sketch.graph import SummedTable
from fedfreq.protocols.sketch.means import means
from fedfreq.protocols.sketch.mechanism import NO_VALUE, CountSketch
from fedfreq.protocols.sketch.prior import EM_STEPS, Observations, Prior
from fedfreq.protocols.sketch.propagation import propagate
from fedfreq.protocols.tails import Tails, detected

Sums = Sequence[RoundSum[CountSketch]]

_USERS_Z = 2.12  # of the noise in the number of users, which may be Laplace
_ROUGH = 0.2  # the relative error in a number of pairs, where several sizes share a bin
_HEADROOM = 1.2  # the prior reaches this far past the number of users
_HIDDEN = 4.0  # deviations of a counter that the first guess allows for
_COLLISION_KURTOSIS = 1.5  # the errors that other slots leave in a cell are not normal either
_SAYS_NOTHING = (
    "These results say almost nothing: not even the top item is pinned down. More users, a larger "
    "--epsilon or, if you set them, a larger --width or --max-items would do better."
)


def bayes(sums: Sums, domain: Domain, only: int | None = None) -> Estimate:
    """Estimate the frequencies among all users, or ``only`` among those of one cohort."""
    asked = _asked(sums, only)
    counters, read = Counters(asked), Counters(_alike(asked, asked[-1].protocol))
    items = slots = decode(sums, domain, only)
    if domain.has_values:
        items = _items(slots, read)
    counts = unclipped(Counts.of(items, read.noise * read.sketch.slots_per_item), read)
    sd = np.sqrt(items.variance)
    # A count is whole, so half a step belongs to the noise.
    there = detected(items.tails.above((items.measured - 0.5) / sd))

    mean: Sequence[Floats | None] = (None, None, None)
    if domain.has_values:
        mean = _means(slots, items, counts, read)
    if read.losses:
        counts = Counts.between(*read.losses.restored(counts.value, *counts.ends, sd))
    users = read.users
    if len(read.sums) < len(asked):  # a pilot that cannot be read: scale up to cover its users
        users = max(counters.users, users)
        counts = counts.sampled(1 - read.users / users).scaled(users / read.users)

    shares, error = counts.whole().scaled(1 / users), _USERS_Z * read.users_sd
    shares = shares.widened(
        shares.value * error / (read.users + error),
        shares.value * error / max(read.users - error, 1),
    )
    frequency, low, high = (end.clip(0, 1) for end in (shares.value, *shares.ends))
    facts = {"pairs_left_out": read.pairs_left_out(), **counters.facts()}
    top = frequency.argmax()
    vague = low[top] <= 0 < high[top] or high[top] - low[top] > 0.5
    warnings = counters.warnings() + (_SAYS_NOTHING,) * bool(vague)
    return Estimate(users, frequency, low, high, mean[0], mean[1], mean[2], facts, warnings, there)


def decode(sums: Sums, domain: Domain, only: int | None = None) -> Observations:
    """Observations of each slot's count after the bound, with the prior learned over those counts.

    It covers the rounds that have the last round's bound, or ``only`` one cohort, which the other
    rounds with its bound then help to decode.
    """
    asked = _asked(sums, only)
    counters = Counters(sums := _alike(sums, asked[-1].protocol))
    # Rounds with the same hashes are one table. The cohort that was asked for comes first.
    groups: dict[object, list[RoundSum[CountSketch]]] = defaultdict(list)
    for s in sorted(sums, key=lambda s: s.cohort != only):
        p = s.protocol
        hashes = p.dense or (p.rows, p.width, p.bucket_salt, p.sign_salt)
        groups[hashes, s.cohort == only].append(s)

    # In the order of the fingerprints, not even rounding depends on the order of the domain.
    step = counters.sketch.slots_per_item
    order = (step * np.argsort(domain.fingerprints)[:, None] + np.arange(step)).ravel()
    users = dict(zip(sums, counters.users_by_round(), strict=True))
    tables = [
        _table(group, sum(users[s] for s in group), counters, domain, order)
        for group in groups.values()
    ]
    seen = propagate(tables, _first_guess(counters, len(order)), first=only is not None)
    tails = _tails(Counters(_alike(asked, asked[-1].protocol)), float(np.median(seen.variance)))
    seen = Observations(seen.measured, seen.variance, seen.prior, tails)
    return (seen.learned(EM_STEPS) if tails.kurtosis else seen).at(np.argsort(order))


def _asked(sums: Sums, only: int | None) -> Sums:
    if not (asked := [s for s in sums if only in (None, s.cohort)]):
        raise InputError(f"cohort {only} has no sum")
    return asked


def _alike(sums: Sums, sketch: CountSketch) -> Sums:
    """The sums whose tables count what that of ``sketch`` does."""
    kind = sketch.bound, sketch.extended
    return [s for s in sums if s.protocol.rows and (s.protocol.bound, s.protocol.extended) == kind]


def _table(
    group: Sums, users: float, overall: Counters, domain: Domain, order: Ints
) -> SummedTable:
    """The sum of rounds with the same hashes, with its slots in ``order``."""
    protocol = group[0].protocol
    table = np.sum([protocol.table(s.total) for s in group], axis=0)
    noise = sum(s.protocol.table_variance * s.variance_inflation for s in group)
    gain = 1.0 if protocol.dense else clip_gain(overall, protocol.width)
    if gain < 1:  # two pairs that share a cell and a sign leave an error of 1 there
        pairs = overall.histogram.denoised().pairs(protocol.bound) * users / overall.users
        noise += (1 - gain) * pairs / (2 * protocol.width)
    return SummedTable.of(table / gain, *protocol.places(domain, order), noise / gain**2, users)


def _tails(counters: Counters, variance: float) -> Tails:
    """Of a measurement with this variance, which averages over the rows and adds up the rounds."""
    cumulant = sum(
        s.variance_inflation * fourth_cumulant(p.table_variance, p.dispersion) / p.rows**3
        for s in counters.sums
        for p in [s.protocol]
    )
    collisions = 0 if counters.sketch.dense else max(variance - counters.noise, 0)
    cumulant += _COLLISION_KURTOSIS * collisions**2
    return Tails(cumulant / max(variance, counters.noise) ** 2)


def _first_guess(counters: Counters, slots: int) -> Prior:
    """A prior whose mean is what the counters say of the number of pairs in the tables."""
    sketch, histogram = counters.sketch, counters.histogram.denoised()
    users = max(counters.users, counters.users_sd)
    if pairs := histogram.pairs(sketch.bound):
        unsized = max(users - histogram.users.sum(), 0) * sketch.sizes
        rough = _ROUGH * pairs * (sketch.bound > 4)
        uncertainty = rough + sketch.bound * (unsized + _HIDDEN * histogram.sd)
        if counters.losses:  # each overflow took the place of a pair
            pairs -= counters.losses.least / overflow_weight(sketch.bound)
    else:
        pairs = uncertainty = users * sketch.bound if histogram.sd else 0.0
    most = _HEADROOM * users + _HIDDEN * counters.users_sd
    return Prior.over_counts(max(pairs, 0.1) / slots, most, uncertainty / slots)


def _items(slots: Observations, counters: Counters, first: int | None = None) -> Observations:
    """Observations of each item's slots together, or of the ``first`` of them."""
    shape = -1, counters.sketch.slots_per_item
    measured, variance = (x.reshape(shape)[:, :first] for x in (slots.measured, slots.variance))
    tails = Tails(slots.tails.kurtosis / measured.shape[1])
    prior = _first_guess(counters, len(measured))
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
