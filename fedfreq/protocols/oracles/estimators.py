"""The estimators that all oracles share. They differ in the estimate, and agree on the rest."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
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
from fedfreq.protocols.tails import detected, ranked

_LEAST_VARIANCE = 1e-3  # keeps an exact measurement's weights finite
_MOST = 0.5  # of the rows


def unbiased(sums: Sequence[RoundSum[Any]], domain: Domain) -> Estimate:
    """(support - n q) / (p - q), which may leave 0 to 1. It leaves out what the bound took."""
    return _estimate(sums, domain, lambda each: each.support.measured[: each.items], raw=True)


def norm_sub(sums: Sequence[RoundSum[Any]], domain: Domain) -> Estimate:
    """The nearest counts that are not negative and have the known sum (Wang et al., 2020)."""
    return _estimate(sums, domain, _Counts.projected)


def bayes(sums: Sequence[RoundSum[Any]], domain: Domain) -> Estimate:
    """Each count's posterior mean, under a prior that is learned from all of them."""
    return _estimate(sums, domain, _Counts.posterior_means)


@dataclass(frozen=True, eq=False)
class _Counts:
    """The counts of the first ``items`` inputs. Those of all the inputs add up to ``total``."""

    support: Support
    items: int
    total: float

    def projected(self) -> Floats:
        falling = np.sort(self.support.measured)[::-1]
        shift = ((falling.cumsum() - self.total) / np.arange(1, len(falling) + 1)).max()
        return np.asarray((self.support.measured[: self.items] - shift).clip(0))

    def posterior_means(self) -> Floats:
        (mean, variance), (held, doubt) = self._posterior.moments(), self._held
        # The counts' sum is known, so each takes a part of the gap in proportion to its variance.
        mean += (held - mean.sum()) * variance / (variance.sum() + doubt**2)
        return mean.clip(0, self.support.users)

    def interval(self) -> tuple[Floats, Floats]:
        """The measurement's own interval holds for any item that was named beforehand. The
        posterior's and `ranked` allow for the items that rank highest, which noise has favoured."""
        (low, high), (lower, higher) = self.support.interval(), self._posterior.interval()
        low, high = np.minimum(low[: self.items], lower), np.maximum(high[: self.items], higher)
        low = ranked(low, self._posterior.measured, np.sqrt(self._posterior.variance))
        return low.clip(0), high.clip(0, self.support.users)

    def outside(self) -> float:
        """The share of rows that are clearly outside the domain, of those within the bound."""
        outside, *unused = self.support.measured[self.items + OUTSIDE :]
        share = min(outside / max(self.total - np.clip(unused, 0, None).sum(), 1), 1)
        return float(share * (outside > CLEAR * math.sqrt(self.support.variance(0))))

    @cached_property
    def _held(self) -> tuple[float, float]:
        """The sum of the items' counts, and its standard error."""
        others = self.support.measured[self.items :]
        doubt = math.sqrt(self.support.variance(others).sum())
        return max(self.total - float(others.clip(0).sum()), 1), doubt

    @cached_property
    def _posterior(self) -> Observations:
        measured, (held, doubt) = self.support.measured[: self.items], self._held
        prior = Prior.over_counts(held / self.items, self.support.users, doubt / self.items)
        variance = self.support.variance(measured).clip(_LEAST_VARIANCE)
        return Observations(measured, variance, prior).learned(EM_STEPS)


def _estimate(
    sums: Sequence[RoundSum[Any]],
    domain: Domain,
    counter: Callable[[_Counts], Floats],
    raw: bool = False,
) -> Estimate:
    main = [ended for ended in sums if ended.cohort != PILOT]
    if not main:
        raise RoundFailedError("none of the rounds that ended asked who holds the items")
    protocol, users = main[0].protocol, sum(int(ended.total[0]) for ended in sums)
    items, everyone = protocol.domain_size, max(users, 1)
    inputs = protocol.inputs(np.sum([ended.total for ended in main], axis=0))
    support = Support(inputs, everyone, protocol.crosstalk)

    counts = _Counts(support, items, protocol.bound * everyone)
    count, (low, high) = counter(counts), counts.interval()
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
    outside, warnings = counts.outside(), estimate.warnings
    if outside > NOTABLE:  # where most rows are outside, it is not the noise that hides the items
        warnings = (f"About {outside:.0%} {WARNINGS['outside']}", *warnings * (outside < _MOST))
    return replace(estimate, warnings=(*warnings, *ignored))
