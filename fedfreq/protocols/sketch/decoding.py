"""Decodes all slots and all rounds jointly: from the sums to a measurement of each count."""

from collections import defaultdict
from functools import reduce

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.privacy.noise import fourth_cumulant
from fedfreq.protocols.base import RoundSum
from fedfreq.protocols.bounding import overflow_weight
from fedfreq.protocols.sketch.clipping import clip_gain
from fedfreq.protocols.sketch.counters import Counters, Sums
from fedfreq.protocols.sketch.graph import SummedTable, ports_of
from fedfreq.protocols.sketch.mechanism import CountSketch
from fedfreq.protocols.sketch.memory import MOST_HELPED, blocks, check_decodable
from fedfreq.protocols.sketch.prior import EM_STEPS, Observations, Prior
from fedfreq.protocols.sketch.propagation import propagate
from fedfreq.protocols.tails import Tails

_ROUGH = 0.2  # the relative error in a number of pairs, where several sizes share a bin
_EXACT_SIZES = 4  # up to here each size has a bin of its own
_NO_PAIRS = 0.1  # the prior needs a mean above 0
_HEADROOM = 1.2  # the prior reaches this far past the number of users
_SET_APART = 2  # tables that the design did not count: a pilot's, and that of one cohort alone
_HIDDEN = 4.0  # deviations of a counter that the first guess allows for


def decode(sums: Sums, domain: Domain, only: int | None = None) -> Observations:
    """Observations of each slot's count after the bound, with the prior learned over those counts.

    It covers the rounds that have the last round's bound, or ``only`` one cohort, which the other
    rounds with its bound then help to decode.
    """
    asked = of_cohort(sums, only)
    alone = (last := asked[-1].protocol).dense and last.slots > MOST_HELPED
    counters = Counters(sums := alike(asked if alone else sums, last))
    # Rounds with the same hashes are one table. The cohort that was asked for comes first.
    groups: dict[object, list[RoundSum[CountSketch]]] = defaultdict(list)
    for s in sorted(sums, key=lambda s: s.cohort != only):
        p = s.protocol
        hashes = p.dense or (p.rows, p.width, p.bucket_salt, p.sign_salt)
        groups[hashes, s.cohort == only].append(s)
    check_decodable(counters.sketch, len(sums) - 1, max(len(groups) - _SET_APART, 1))

    # In the order of the fingerprints, not even rounding depends on the order of the domain.
    step = counters.sketch.slots_per_item
    prints = counters.sketch.fingerprints(domain, np.arange(counters.sketch.slots // step))
    order = (step * np.argsort(prints)[:, None] + np.arange(step)).ravel()
    users = dict(zip(sums, counters.users_by_round(), strict=True))
    tables = [
        _table(group, sum(users[s] for s in group), counters, domain, order)
        for group in groups.values()
    ]
    in_cell = Tails(3 * counters.sketch.dispersion)  # the heaviest that one cell's noise can be
    seen = propagate(tables, first_guess(counters, len(order)), only is not None, in_cell)
    del tables
    tails = _tails(Counters(alike(asked, asked[-1].protocol)), float(np.median(seen.variance)))
    seen = Observations(seen.measured, seen.variance, seen.prior, tails)
    return (seen.learned(EM_STEPS) if tails.kurtosis else seen).at(np.argsort(order))


def of_cohort(sums: Sums, only: int | None) -> Sums:
    if not (asked := [s for s in sums if only in (None, s.cohort)]):
        raise InputError(f"cohort {only} has no sum")
    return asked


def alike(sums: Sums, sketch: CountSketch) -> Sums:
    """The sums whose tables count what that of ``sketch`` does."""
    kind = sketch.bound, sketch.extended
    return [s for s in sums if s.protocol.rows and (s.protocol.bound, s.protocol.extended) == kind]


def _table(
    group: Sums, users: float, overall: Counters, domain: Domain, order: Ints
) -> SummedTable:
    """The sum of rounds with the same hashes, with its slots in ``order``."""
    protocol = group[0].protocol
    table = reduce(np.add, (protocol.table(s.total) for s in group))
    noise = sum(s.protocol.table_variance * s.variance_inflation for s in group)
    gain = 1.0 if protocol.dense else clip_gain(overall, protocol.width)
    if gain < 1:  # two pairs that share a cell and a sign leave an error of 1 there
        pairs = overall.histogram.denoised().pairs(protocol.bound) * users / overall.users
        noise += (1 - gain) * pairs / (2 * protocol.width)
    ports = np.empty((len(order), protocol.rows), np.int32)
    for block in blocks(*ports.shape):
        ports[block] = ports_of(protocol.width, *protocol.places(domain, order[block]))
    return SummedTable(table.ravel() / gain, ports, noise / gain**2, users)


def _tails(counters: Counters, variance: float) -> Tails:
    """Of a measurement with this variance, which averages over the rows and adds up the rounds."""
    cumulant = sum(
        s.variance_inflation * fourth_cumulant(p.table_variance, p.dispersion) / p.rows**3
        for s in counters.sums
        for p in [s.protocol]
    )
    return Tails(cumulant and cumulant / max(variance, counters.noise) ** 2)


def first_guess(counters: Counters, slots: int) -> Prior:
    """A prior whose mean is what the counters say of the number of pairs in the tables."""
    sketch, histogram = counters.sketch, counters.histogram.denoised()
    users = max(counters.users, counters.users_sd)
    if pairs := histogram.pairs(sketch.bound):
        unsized = max(users - histogram.users.sum(), 0) * sketch.sizes
        rough = _ROUGH * pairs * (sketch.bound > _EXACT_SIZES)
        uncertainty = rough + sketch.bound * (unsized + _HIDDEN * histogram.sd)
        if counters.losses:  # each overflow took the place of a pair
            pairs -= counters.losses.least / overflow_weight(sketch.bound)
        if counters.group is not None:  # the histogram is of all groups, which may be unlike
            pairs *= min(users / max(histogram.users.sum(), 1), 1) if sketch.sizes else 1
            uncertainty += users * (sketch.bound - 1) + _HIDDEN * counters.users_sd
    else:
        pairs = uncertainty = users * sketch.bound if histogram.sd else 0.0
    most = _HEADROOM * users + _HIDDEN * counters.users_sd
    return Prior.over_counts(max(pairs, _NO_PAIRS) / slots, most, uncertainty / slots)
