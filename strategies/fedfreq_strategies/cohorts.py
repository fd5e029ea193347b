"""Who is asked in which round, and how wide the cells of a round's sum must be."""

import math
from collections.abc import Mapping

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.errors import InputError, RoundFailedError
from fedfreq.options import Options
from fedfreq.privacy.noise import tail
from fedfreq.protocols.base import PILOT_SHARE, Protocol
from fedfreq.summation import Cohort, Layout

LARGEST_COHORT = 10_000
_PILOT_BY_NODE = 300  # from here a tenth of the nodes is a fair sample, and a safe cohort
_WRAP_CHANCE = 2.0**-40


def split(groups: Mapping[int, int], options: Options, rng: np.random.Generator) -> list[Ints]:
    """Disjoint cohorts of labels: as ``groups`` (label to round) says, or at random."""
    pseudonyms = np.array(sorted(groups), np.int64)
    if options.round_column:
        group = np.array([groups[pseudonym] for pseudonym in pseudonyms.tolist()])
        return [pseudonyms[group == g] for g in np.unique(group)]
    rounds = options.rounds or math.ceil(len(pseudonyms) / (options.cohort_size or LARGEST_COHORT))
    if rounds > len(pseudonyms):
        raise InputError(f"{rounds} rounds need more than {len(pseudonyms)} nodes")
    if options.cohort_size and rounds * options.cohort_size < len(pseudonyms):
        raise InputError(
            f"{rounds} rounds of {options.cohort_size} cannot ask {len(pseudonyms)} nodes"
        )
    return np.array_split(rng.permutation(pseudonyms), rounds)


def set_aside_pilot(cohorts: list[Ints], options: Options) -> tuple[Ints, list[Ints]] | None:
    """Take the pilot's nodes out of the cohorts; None if it has to take users from every node."""
    pseudonyms = np.concatenate(cohorts)
    taken = round(PILOT_SHARE * len(pseudonyms))
    grouped = options.round_column or options.node_column
    if grouped or len(pseudonyms) < _PILOT_BY_NODE or len(pseudonyms) - taken < 3 * len(cohorts):
        return None
    return pseudonyms[:taken], np.array_split(pseudonyms[taken:], len(cohorts))


def threat_model(size: int, options: Options, local: bool) -> Cohort:
    if options.aggregation == "secure":
        return Cohort.derive(size, options.colluders, options.max_dropout, options.neighbours)
    shares_noise = not local and options.noise == "distributed" and math.isfinite(options.epsilon)
    dropouts = math.ceil(options.max_dropout * size - 1e-9) if shares_noise else size
    return Cohort.unmasked(size, dropouts)


def most_inflation(cohort: Cohort, central: bool) -> float:
    """The most noise that a sum holds, over the accounted amount."""
    return 1.0 if central else cohort.size / cohort.honest


def layout_for(protocol: Protocol, bound: int | None, inflation: float) -> Layout:
    """The fewest bits that hold ``bound`` users under ``inflation`` times the accounted noise."""
    count_tail, cell_tail = _tails(protocol, inflation)
    largest = (bound or 0) + 2 * count_tail + cell_tail
    bits = max(largest.bit_length() + (not protocol.one_hot), 2 if bound else 32)
    counted = protocol.local and not cell_tail
    return Layout(protocol.length, bits, wide=1, one_hot=protocol.one_hot, counted=counted)


def unwrapped(total: Ints, protocol: Protocol, layout: Layout, inflation: float) -> Ints:
    """The true sum, or RoundFailedError if a cell may have wrapped.

    A user moves a cell by at most 1, and the count in cell 0 is too wide to wrap itself.
    """
    capacity = (1 << (layout.bits - (not protocol.one_hot))) - 1
    if int(total[0]) + sum(_tails(protocol, inflation)) > capacity:
        raise RoundFailedError(
            f"the nodes hold more users than {layout.bits}-bit cells can count: raise --node-users"
        )
    return total & capacity if protocol.one_hot else total


def _tails(protocol: Protocol, inflation: float) -> tuple[int, int]:
    """Bounds on the noise in the count and in any other cell."""
    variance = protocol.noise()
    if variance is None:
        return 0, 0
    chance = _WRAP_CHANCE / len(variance)
    return tail(inflation * variance[0], chance), tail(inflation * variance[1:].max(), chance)
