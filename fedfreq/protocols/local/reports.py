"""What every local estimator shares: the pooled counts, the users, the facts and the warnings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np

from fedfreq.arrays import Bools, Floats
from fedfreq.errors import RoundFailedError
from fedfreq.protocols.base import Estimate, RoundSum
from fedfreq.protocols.local import sizes
from fedfreq.protocols.local.counts import K, KeyCounts, pooled, ratio
from fedfreq.protocols.local.side import SideAnswers
from fedfreq.protocols.losses import Losses

# With this much noise in a frequency, its 95% interval is as wide as all of 0 to 1.
_HOPELESS_SD = 0.25


@dataclass(frozen=True, eq=False)
class Reports(Generic[K]):
    """``users`` include the pilot's, and those who answered the side question."""

    passes: list[tuple[K, KeyCounts]]
    users: int
    losses: Losses | None
    side: SideAnswers | None

    @staticmethod
    def of(sums: Sequence[RoundSum[K]]) -> "Reports[K]":
        passes = pooled(sums)
        if not passes or not passes[0][1].gain:
            raise RoundFailedError("none of the rounds that ended asked who holds the items")
        cohorts: dict[int, int] = {}
        for ended in sums:  # PrivKVM asks a cohort several times
            cohorts[ended.cohort] = max(cohorts.get(ended.cohort, 0), int(ended.total[0]))
        protocol, users = passes[0][0], sum(cohorts.values())
        total = np.sum(
            [ended.total for ended in sums if ended.protocol == protocol and not ended.failed],
            axis=0,
        )
        histogram = sizes.histogram(sums, protocol.domain_size, max(users, 1))
        losses = protocol.losses(total, max(users, 1), histogram)
        return Reports(passes, users, losses, protocol.side_answers(total))

    def estimate(
        self,
        frequency: Floats,
        mean: Floats,
        interval: Sequence[Floats | None] = (None, None),
        mean_interval: Sequence[Floats | None] = (None, None),
        detected: Bools | None = None,
    ) -> Estimate:
        """Wrap (keys,) results. The means are dropped where the reports carry no values."""
        protocol, counts = self.passes[-1]
        means = (mean, *mean_interval) if counts.sign_gain else (None, None, None)
        left_out = self.losses.left_out() if self.losses else 0.0
        facts: dict[str, Any] = {**protocol.facts(), "pairs_left_out": left_out}
        return Estimate(
            users=self.users,
            frequency=frequency,
            low=interval[0],
            high=interval[1],
            mean=means[0],
            mean_low=means[1],
            mean_high=means[2],
            facts=facts | (self.side.facts() if self.side else {}),
            warnings=(*self._noise_warning(), *(self.side.warnings() if self.side else ())),
            detected=detected,
        )

    def _noise_warning(self) -> list[str]:
        protocol, counts = self.passes[0]
        if _says_something(counts) or (self.side and self.side.mostly_outside):
            return []  # in the second case the list is the cause, and has a warning of its own
        advice = protocol.too_noisy(counts)
        if advice and self.side and self.side.may_be_mostly_outside:
            advice += ", unless the rows are outside the domain"
        return [f"These results say almost nothing: {advice}."] if advice else []


def _says_something(counts: KeyCounts) -> bool:
    """Whether the average frequency stands out from one key's noise, or some key from the rest."""
    trials = counts.trials
    if not (shown := counts.present.sum() / max(trials.sum(), 1)):
        return False
    error = math.sqrt(shown * (1 - shown) / trials.mean()) / counts.gain
    if error >= _HOPELESS_SD:
        return False
    if (shown - counts.base) / counts.gain > 2 * error:
        return True
    # Chernoff's bound on each key's tail, against a 1% chance that noise lifts any of them.
    share = ratio(counts.present, trials).clip(shown, 1 - 1e-12)
    divergence = share * np.log(share / shown) + (1 - share) * np.log((1 - share) / (1 - shown))
    return bool((trials * divergence).max() > math.log(100 * len(trials)))
