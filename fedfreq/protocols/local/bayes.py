"""The default estimator: each key's posterior, under a prior learnt from all the keys.

It reads any local protocol through its ``KeyCounts``. The likelihood is the exact one, with dummy
values of known mean, so both frequency and mean converge to the truth as users grow.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import betainc

from fedfreq.arrays import Floats, Ints
from fedfreq.domain import Domain
from fedfreq.protocols.base import Estimate, RoundSum
from fedfreq.protocols.local import prior
from fedfreq.protocols.local.likelihood import Likelihood, alike, subset
from fedfreq.protocols.local.reports import Reports
from fedfreq.protocols.tails import MISS, detected, ranked

_CHUNK = 32  # keys whose grids fit in a processor's cache together
_TRAINING_SAMPLE = 1500  # about the most groups of keys that the prior is learnt from


def bayes(sums: Sequence[RoundSum[Any]], domain: Domain) -> Estimate:
    reports = Reports.of(sums)
    users = max(reports.users, 1)
    passes, group = alike([counts for _, counts in reports.passes], users)
    frequencies, means = prior.frequency_cells(users), prior.mean_cells(bool(passes[0].sign_gain))
    shape = len(frequencies) - 1, len(means) - 1

    def likelihoods(groups: Ints) -> Iterator[Likelihood]:
        for first in range(0, len(groups), _CHUNK):
            chunk = subset(passes, groups[first : first + _CHUNK])
            yield Likelihood.of(chunk, users, frequencies, means)

    members = np.bincount(group)
    training, keys = _sample(members)
    taught = list(likelihoods(training))
    observed = np.concatenate([_by_cell(chunk, shape) for chunk in taught])
    learnt, flat = prior.learn(observed, keys, frequencies, means), prior.flat(frequencies, means)

    chunks = taught if len(training) == len(members) else likelihoods(np.arange(len(members)))
    results = np.hstack([_posterior(chunk, learnt, flat) for chunk in chunks])
    # Rounding turns the thin end cells into the values that they stand for.
    frequency, low, high, *mean = results.round(12)[:, group] + 0.0

    # A quantile of a smooth prior never reaches 0 or 1, so exact tests decide on those.
    first = reports.passes[0][1]
    unheld = _at_least(first.present, first.trials, first.base)
    held_by_all = _at_least(first.trials - first.present, first.trials, 1 - first.base - first.gain)
    low[unheld > MISS], high[held_by_all > MISS] = 0, 1
    low = ranked(low, first.frequency(), first.frequency_sd())

    valued = frequency * users
    if side := reports.side:
        mean, valued = side.undiluted(mean[0], mean[1], mean[2], low), valued * side.valued()
    if losses := reports.losses:
        mean[1:] = losses.mean_interval(mean[0], mean[1], mean[2], valued, high * users)
        kept = (users * share for share in (frequency, low, high, first.frequency_sd()))
        frequency, low, high = ((count / users).clip(0, 1) for count in losses.restored(*kept))
    return reports.estimate(frequency, mean[0], (low, high), _to_ends(*mean[1:]), detected(unheld))


def _to_ends(low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """All of a key's holders may give the top value, which a smooth posterior only comes near."""
    near = MISS * (high - low)
    return np.where(low < near - 1, -1, low), np.where(high > 1 - near, 1, high)


def _at_least(hits: Floats, trials: Floats, chance: float) -> Floats:
    """(keys,) the binomial chance of so many hits or more."""
    return np.where(hits, betainc(hits.clip(1), trials - hits + 1, max(chance, 0)), 1)


def _sample(members: Ints) -> tuple[Ints, Floats]:
    """Pick groups evenly, and large ones surely. Return them, and the keys that each stands for."""
    if len(members) <= _TRAINING_SAMPLE:
        return np.arange(len(members)), members.astype(float)
    chance = np.minimum((members / members.sum() + 1 / len(members)) * _TRAINING_SAMPLE / 2, 1)
    picked = np.flatnonzero(np.diff(np.floor(chance.cumsum() + 0.5), prepend=0))
    return picked, members[picked] / chance[picked]


def _by_cell(likelihood: Likelihood, shape: tuple[int, int]) -> Floats:
    """(keys, *shape) each key's average likelihood in each of the prior's cells."""
    keys, cells = len(likelihood.weight), shape[0] * shape[1]
    places = likelihood.places(shape[1]) + cells * np.arange(keys)[:, None, None]
    sums = np.bincount(places.ravel(), likelihood.weight.ravel(), keys * cells)
    return np.asarray(sums, float).reshape(keys, *shape)


def _posterior(likelihood: Likelihood, learnt: Floats, flat: Floats) -> Floats:
    """(6, keys) the estimate, low and high of the frequency, and then of the mean.

    A learnt prior's intervals are right on average over many keys, but too short for few keys and
    for a key unlike the rest. So each interval also spans that of the flat prior.
    """
    places = likelihood.places(learnt.shape[1])
    joints = [likelihood.weight * belief.take(places) for belief in (learnt, flat)]
    rows = []
    for axis, kept in ((likelihood.frequency, "kfm->kf"), (likelihood.mean, "kfm->km")):
        masses = [np.einsum(kept, joint) for joint in joints]
        estimate = axis.mean(masses[0])
        ends = [estimate, *(axis.quantile(mass, q) for mass in masses for q in (MISS, 1 - MISS))]
        rows += [estimate, np.min(ends, axis=0), np.max(ends, axis=0)]
    return np.array(rows)
