"""The estimators as their papers give them: `mle` for each protocol, and `em` for PrivKV."""

import math
from collections.abc import Sequence

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.domain import Domain
from fedfreq.protocols.base import Estimate, RoundSum
from fedfreq.protocols.local.counts import KeyCounts, ratio
from fedfreq.protocols.local.pckv import PCKV
from fedfreq.protocols.local.privkv import PrivKV, flip_probability
from fedfreq.protocols.local.privkvm import PrivKVM
from fedfreq.protocols.local.reports import Reports

EM_TOLERANCE = 1e-4


def present_mean(protocol: PrivKV, counts: KeyCounts) -> Floats:
    """(keys,) the mean value of the reports that show the key, fakes among them."""
    sign_kept = math.tanh(protocol.value_epsilon / 2)
    return ratio(
        counts.plus - counts.minus, sign_kept * counts.present, protocol.dummy_values
    ).clip(-1, 1)


def privkv_mle(sums: Sequence[RoundSum[PrivKV]], domain: Domain) -> Estimate:
    reports = Reports.of(sums)
    protocol, counts = reports.passes[0]
    return reports.estimate(counts.frequency().clip(0, 1), present_mean(protocol, counts))


def privkvm_mle(sums: Sequence[RoundSum[PrivKVM]], domain: Domain) -> Estimate:
    """The frequency of the first pass, and the mean of the last."""
    reports = Reports.of(sums)
    protocol, first = reports.passes[0]
    frequency = first.frequency().clip(0, 1)
    mean = present_mean(*reports.passes[-1])
    if protocol.variant == "virtual":
        # Each pass would repeat the last one's change, shrunk by the fake share of the reports.
        dummy_share = ratio(first.base * (1 - frequency), first.base + first.gain * frequency)
        mean = (mean * np.polyval(np.ones(protocol.passes), dummy_share)).clip(-1, 1)
    return reports.estimate(frequency, mean)


def pckv_mle(sums: Sequence[RoundSum[PCKV]], domain: Domain) -> Estimate:
    reports = Reports.of(sums)
    protocol, counts = reports.passes[0]
    users = max(counts.trials[0], 1)
    unbiased = counts.frequency()
    frequency = unbiased.clip(1 / users, 1)
    # The paper's 2 x 2 system, solved as a sum and a difference, for the users who drew the key.
    scale = users / protocol.bound
    signed = ratio(counts.plus - counts.minus, counts.sign_gain * counts.trials)
    plus, minus = (
        np.clip(scale * (unbiased + sign * signed) / 2, 1, scale * frequency) for sign in (1, -1)
    )
    return reports.estimate(frequency, (plus - minus) / (scale * frequency))


def em(sums: Sequence[RoundSum[PrivKV]], domain: Domain) -> Estimate:
    """The four-state EM of Horigome, Kikuchi and Yu (2023). Each key stops once it settles."""
    reports = Reports.of(sums)
    protocol, counts = reports.passes[0]
    seen = np.stack((counts.plus, counts.minus, counts.trials - counts.present), axis=1)
    seen, kind = np.unique(seen, axis=0, return_inverse=True)
    table = em_table(protocol)
    states = np.full((len(seen), 4), 0.25)
    moving = np.flatnonzero(seen.any(axis=1))
    shares, current = seen[moving] / seen[moving].sum(axis=1, keepdims=True), states[moving]
    while len(moving):
        previous, current = current, em_step(current, shares, table)
        going = np.abs(current - previous).max(axis=1) > EM_TOLERANCE
        if not going.all():
            states[moving] = current
            moving, shares, current = moving[going], shares[going], current[going]
    plus, minus = states[kind.ravel(), :2].T
    return reports.estimate((plus + minus).clip(0, 1), ratio(plus - minus, plus + minus))


def em_table(protocol: PrivKV) -> Floats:
    """(4, 3) chances of +1, -1 and absent, from: held +1, held -1, not held +1, not held -1."""
    q1, q2 = flip_probability(protocol.key_epsilon), flip_probability(protocol.value_epsilon)
    p1, p2 = 1 - q1, 1 - q2
    held = [[p1 * p2, p1 * q2, q1], [p1 * q2, p1 * p2, q1]]
    return np.array([*held, [q1 * p2, q1 * q2, p1], [q1 * q2, q1 * p2, p1]])


def em_step(states: Floats, shares: Floats, table: Floats) -> Floats:
    """One Bayes update of the (keys, 4) states, given the (keys, 3) shares of the outputs."""
    return states * (ratio(shares, states @ table) @ table.T)
