"""Who is asked in which round, and under which threat model."""

import math
from collections.abc import Mapping

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.errors import InputError
from fedfreq.options import MAX_ROUNDS, Options
from fedfreq.protocols.base import PILOT_SHARE
from fedfreq.summation import Cohort

LARGEST_COHORT = 10_000
_PILOT_BY_NODE = 300  # from here a tenth of the nodes is a fair sample, and a safe cohort


def count_rounds(nodes: int, options: Options) -> int:
    rounds = options.rounds or math.ceil(nodes / (options.cohort_size or LARGEST_COHORT))
    if rounds > min(nodes, MAX_ROUNDS):
        raise InputError(f"{rounds} rounds need more than {nodes} nodes, or pass {MAX_ROUNDS:,}")
    if options.cohort_size and rounds * options.cohort_size < nodes:
        raise InputError(f"{rounds} rounds of {options.cohort_size} cannot ask {nodes} nodes")
    return rounds


def split(groups: Mapping[int, int], options: Options, rng: np.random.Generator) -> list[Ints]:
    """Disjoint cohorts of labels: as ``groups`` (label to round) says, or at random."""
    pseudonyms = np.array(sorted(groups), np.int64)
    if options.round_column:
        group = np.array([groups[pseudonym] for pseudonym in pseudonyms.tolist()])
        return [pseudonyms[group == g] for g in np.unique(group)]
    rounds = count_rounds(len(pseudonyms), options)
    return np.array_split(rng.permutation(pseudonyms), rounds)


def set_aside_pilot(cohorts: list[Ints], options: Options) -> tuple[Ints, list[Ints]] | None:
    """Take the pilot's nodes out of the cohorts; None if it has to take users from every node."""
    pseudonyms = np.concatenate(cohorts)
    taken = round(PILOT_SHARE * len(pseudonyms))
    grouped = options.round_column or options.node_column
    if grouped or len(pseudonyms) < _PILOT_BY_NODE or len(pseudonyms) - taken < 3 * len(cohorts):
        return None
    return pseudonyms[:taken], np.array_split(pseudonyms[taken:], len(cohorts))


def threat_model(size: int, options: Options, roster: int) -> Cohort:
    """``roster`` counts the nodes that the cohort could have been picked from."""
    aggregator = options.aggregator
    shares_noise = options.noise == "distributed" and math.isfinite(options.epsilon)
    # Nodes that share neither masks nor noise do not depend on each other.
    depend = aggregator.hides_vectors or (shares_noise and not options.local)
    dropouts = options.max_dropout if depend else 1.0
    return aggregator.cohort(size, options.colluders, dropouts, options.neighbours, roster)


def most_inflation(cohort: Cohort, options: Options) -> float:
    """The most noise variance that a sum holds, over the accounted one."""
    central = options.noise == "central"
    return 1.0 if central else cohort.size / options.aggregator.noise_shares(cohort)
