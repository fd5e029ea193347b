"""The estimators: search the sums for strings, and then count those that were found."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from scipy.special import erfcx

from fedfreq.arrays import TINY
from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.protocols.base import Estimate, RoundSum
from fedfreq.protocols.discovery.findings import Findings
from fedfreq.protocols.discovery.mechanism import TreeSketch
from fedfreq.protocols.sketch.bayes import estimate
from fedfreq.protocols.sketch.clipping import clip_gain
from fedfreq.protocols.sketch.counters import Counters
from fedfreq.protocols.sketch.decoding import first_guess, of_cohort
from fedfreq.protocols.sketch.graph import SummedTable
from fedfreq.protocols.sketch.median import plain_estimate
from fedfreq.protocols.sketch.prior import EM_STEPS, Observations
from fedfreq.protocols.sketch.propagation import propagate

Rounds = Sequence[RoundSum[TreeSketch]]

_PICKED_FROM = 3.0  # deviations: about the least that the check rows show of a listed string
_UNAFFECTED = 10.0  # deviations past that cut, from which it makes no difference


def bayes(sums: Rounds, domain: Domain, only: int | None = None) -> Estimate:
    """All rounds are searched. The counts are of all users, or ``only`` of those of one cohort."""
    asked = cast(Rounds, of_cohort(sums, only))
    found = Findings(sums, _with_tables(asked))
    if not found.items:
        return found.nothing(asked)
    slots = _decoded(found, only)
    counts = slots.measured.reshape(found.sketch.blocks, len(found.items), -1)
    return found.described(estimate(slots, asked, all_items=False), counts)


def median(sums: Rounds, domain: Domain) -> Estimate:
    """The same search. A count is the median of its rows, each added up over the rounds."""
    found = Findings(sums, _with_tables(sums))
    if not found.items:
        return replace(found.nothing(sums), low=None, high=None, mean_low=None, mean_high=None)
    readings = np.zeros(found.ports.shape)
    for s in found.sums:
        buckets, signs = s.protocol.code.places(found.ports, s.protocol.phase)
        cells = s.protocol.table(s.total)[s.protocol.counting_rows]
        readings += signs * np.take_along_axis(cells, buckets, axis=1)
    counts = np.median(readings, axis=0)
    return found.described(plain_estimate(counts, sums), counts)


def _with_tables(sums: Rounds) -> Rounds:
    if not (tabled := [s for s in sums if s.protocol.rows]):
        raise InputError("discovery's pilot only counts the users, and holds no strings to read")
    return tabled


def _decoded(found: Findings, only: int | None) -> Observations:
    """The joint decoder's observations of each slot of the found strings."""
    slots = found.ports.shape[1]
    prior = first_guess(Counters(found.sums), slots)
    prior = replace(prior, mean_range=(0, prior.mean_range[1]))
    seen = propagate(list(_tables(found, only)), prior, only is not None)
    if found.sketch.slotted or (only is not None and len(found.sums) > 1):
        return seen  # other rows, or mostly other users, picked the strings
    # The winner's curse: a measurement is known to be past a cut, and so says less than it seems
    # to. Take off the bias of a normal variable so truncated, which may be off by as much.
    cut = (_PICKED_FROM - seen.measured / np.sqrt(seen.variance)).clip(-_UNAFFECTED, 0)
    bias = math.sqrt(2 / math.pi) / erfcx(cut / math.sqrt(2))
    measured = seen.measured - bias * np.sqrt(seen.variance)
    variance = seen.variance * (1 + bias**2)
    return Observations(measured, variance, seen.prior).learned(EM_STEPS)


def _tables(found: Findings, only: int | None) -> Iterator[SummedTable]:
    """Rounds of one phase are one table. The cohort that was asked for comes first."""
    counters, sketch = Counters(found.sums), found.sketch
    users = dict(zip(found.sums, counters.users_by_round(), strict=True))
    alike: dict[tuple[int, bool], list[RoundSum[TreeSketch]]] = defaultdict(list)
    for s in sorted(found.sums, key=lambda s: s.cohort != only):
        alike[s.protocol.phase, s.cohort == only].append(s)
    gain = clip_gain(counters, sketch.width)
    for (phase, _), group in alike.items():
        cells = np.sum([sketch.table(s.total)[sketch.counting_rows] for s in group], axis=0)
        noise = sum(s.protocol.table_variance * s.variance_inflation for s in group)
        held = sum(users[s] for s in group)
        noise += found.collisions * held / max(sum(users.values()), TINY)
        places = sketch.code.places(found.ports, phase)
        yield SummedTable.of(cells / gain, *places, noise / gain**2, held)
