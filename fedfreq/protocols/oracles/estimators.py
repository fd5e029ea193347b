"""The estimators that all oracles share. They differ in the estimate, and agree on the rest."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.domain import Domain
from fedfreq.errors import RoundFailedError
from fedfreq.protocols.base import PILOT, Estimate, RoundSum
from fedfreq.protocols.bounding import overflow_weight
from fedfreq.protocols.flags import CLEAR, NOTABLE, WARNINGS
from fedfreq.protocols.local import sizes
from fedfreq.protocols.local.reports import Reports
from fedfreq.protocols.losses import Losses
from fedfreq.protocols.oracles.inputs import OUTSIDE, OVERFLOW
from fedfreq.protocols.oracles.support import Support
from fedfreq.protocols.sketch.prior import EM_STEPS, Observations, Prior
from fedfreq.protocols.tails import detected

_LEAST_VARIANCE = 1e-3  # keeps an exact measurement's weights finite
_MOST = 0.5  # of the rows
Counter = Callable[[Support, int, float], Floats]
"""(items,) counts, from the support of all inputs, the number of items, and all counts' sum."""


def unbiased(sums: Sequence[RoundSum[Any]], domain: Domain) -> Estimate:
    """(support - n q) / (p - q), which may leave 0 to 1. It leaves out what the bound took."""
    return _estimate(sums, domain, lambda support, items, _: support.measured[:items], raw=True)


def norm_sub(sums: Sequence[RoundSum[Any]], domain: Domain) -> Estimate:
    """The nearest counts that are not negative and have the known sum (Wang et al., 2020)."""
    return _estimate(sums, domain, _projected)


def bayes(sums: Sequence[RoundSum[Any]], domain: Domain) -> Estimate:
    """Each count's posterior mean, under a prior that is learned from all of them."""
    return _estimate(sums, domain, _posterior)


def _projected(support: Support, items: int, total: float) -> Floats:
    falling = np.sort(support.measured)[::-1]
    shift = ((falling.cumsum() - total) / np.arange(1, len(falling) + 1)).max()
    return np.asarray((support.measured[:items] - shift).clip(0))


def _posterior(support: Support, items: int, total: float) -> Floats:
    measured, others = support.measured[:items], support.measured[items:]
    held = max(total - others.clip(0).sum(), 1)
    doubt = math.sqrt(support.variance(others).sum())
    prior = Prior.over_counts(held / items, support.users, doubt / items)
    observed = Observations(measured, support.variance(measured).clip(_LEAST_VARIANCE), prior)
    mean, variance = observed.learned(EM_STEPS).moments()
    # The counts' sum is known, so each takes a part of the gap in proportion to its variance.
    mean += (held - mean.sum()) * variance / (variance.sum() + doubt**2)
    return mean.clip(0, support.users)


def _estimate(
    sums: Sequence[RoundSum[Any]], domain: Domain, counter: Counter, raw: bool = False
) -> Estimate:
    main = [ended for ended in sums if ended.cohort != PILOT]
    if not main:
        raise RoundFailedError("none of the rounds that ended asked who holds the items")
    protocol, users = main[0].protocol, sum(int(ended.total[0]) for ended in sums)
    items, everyone = protocol.domain_size, max(users, 1)
    inputs = protocol.inputs(np.sum([ended.total for ended in main], axis=0))
    support = Support(inputs, everyone, protocol.crosstalk)

    count = counter(support, items, protocol.bound * everyone)
    low, high = (end[:items] for end in support.interval())
    inside = count.clip(0, everyone)
    low, high, losses = np.minimum(low, inside), np.maximum(high, inside), None
    if protocol.overflows:
        overflows = support.measured[items + OVERFLOW]
        losses = Losses.of_overflows(
            protocol.bound,
            everyone,
            sizes.histogram(sums, items, everyone),
            float(np.clip(overflows, 0, everyone / overflow_weight(protocol.bound))),
            math.sqrt(support.variance(overflows)),
        )
        restored, low, high = losses.restored(inside, low, high, np.sqrt(support.variance(inside)))
        count = count if raw else restored

    frequency = count / everyone if raw else (count / everyone).clip(0, 1)
    interval = [(end / everyone).clip(0, 1) for end in (low, high)]
    reports = Reports([(protocol, protocol.of_items(inputs))], users, losses, None)
    found = detected(support.unheld()[:items])
    estimate = reports.estimate(frequency, frequency, interval, detected=found)
    ignored = ["A frequency oracle gives no means: --protocol pckv does."] * domain.has_values
    outside, warnings = _outside(support, items, protocol.bound * everyone), estimate.warnings
    if outside > NOTABLE:  # where most rows are outside, it is not the noise that hides the items
        warnings = (f"About {outside:.0%} {WARNINGS['outside']}", *warnings * (outside < _MOST))
    return replace(estimate, warnings=(*warnings, *ignored))


def _outside(support: Support, items: int, total: float) -> float:
    """The share of rows that are clearly outside the domain, of those within the bound."""
    outside, unused = support.measured[items + OUTSIDE], support.measured[items + OUTSIDE + 1 :]
    share = min(outside / max(total - unused.clip(0).sum(), 1), 1)
    clear = outside > CLEAR * math.sqrt(support.variance(0))
    return float(share * clear)
