"""What every local protocol's sum comes down to: three counts a key, and their expectations."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.domain import MAX_ITEMS
from fedfreq.protocols.base import Proposal, Protocol, RoundSum
from fedfreq.protocols.workload import Workload


@dataclass(frozen=True, eq=False)
class KeyCounts:
    """For a key of frequency f and mean m, each of ``trials`` reports shows the key with
    probability ``base + gain f``, and its sign (0 if not shown) has the expectation
    ``sign_gain f m + dummy (1 - f)``.

    Arrays are (keys,). ``plus`` of the ``present`` reports had the sign +1. Without values,
    ``sign_gain`` is 0.
    """

    trials: Floats
    present: Floats
    plus: Floats
    dummy: Floats
    base: float
    gain: float
    sign_gain: float

    @property
    def minus(self) -> Floats:
        return self.present - self.plus

    def frequency(self) -> Floats:
        """(keys,) the unbiased estimate, which may leave [0, 1]; 0 for a key without reports."""
        return ratio(self.present - self.base * self.trials, self.gain * self.trials)


@dataclass(frozen=True)
class KeyValueProtocol(Protocol):
    """A local protocol whose sum reads as ``KeyCounts``, which is all that `bayes` needs."""

    local: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not is_whole(self.domain_size, 1, MAX_ITEMS):
            raise ValueError(f"a domain holds 1 to {MAX_ITEMS:,} items")

    @abstractmethod
    def counts(self, total: Ints) -> KeyCounts:
        """Read a (length,) sum."""

    @abstractmethod
    def too_noisy(self, counts: KeyCounts) -> str | None:
        """Why noise hides these counts, and what would do better; None if there is no noise."""

    @property
    def drops_beyond(self) -> int | None:
        """The contribution bound, if some user may hold more items than that."""
        return None

    def proposal(self, workload: Workload, trials: float, shape: str, **options: Any) -> Proposal:
        """With the error of measuring each key apart, through ``trials`` reports."""
        from fedfreq.protocols.accuracy import CountDistribution, least_limit

        users, bound = workload.users, self.drops_beyond or self.domain_size
        keys = CountDistribution.of(workload.holders(bound), workload.items, self.domain_size)
        frequency = np.minimum(keys.count / users, 1)
        counts = self.counts(np.zeros(self.length, np.int64))
        shown = counts.base + counts.gain * frequency
        variance = users**2 * shown * (1 - shown) / (trials * counts.gain**2)
        # The error is against these very users, so their own scatter is no part of it.
        error = keys.errors(variance - keys.count * (1 - frequency))
        within = keys.all_within(error - workload.lost(bound, keys.count)[:, None])
        errors = (least_limit(lambda e: within(e * users), chance, users) for chance in (0.5, 0.9))
        return Proposal(self, options, shape, next(errors), next(errors))


K = TypeVar("K", bound=KeyValueProtocol)


def pooled(sums: Sequence[RoundSum[K]]) -> list[tuple[K, KeyCounts]]:
    """Add up the cohorts that were asked the same question, in order. A pilot asks no keys."""
    totals: dict[K, Any] = defaultdict(int)
    for ended in sums:
        if ended.cohort >= 0 and not ended.failed:
            totals[ended.protocol] += ended.total
    return [(protocol, protocol.counts(total)) for protocol, total in totals.items()]


def flip_odds(epsilon: float) -> float:
    """e^-epsilon, which is 0 only where epsilon is infinite."""
    return 0.0 if math.isinf(epsilon) else math.exp(-min(epsilon, 700))


def is_whole(number: object, low: int, high: int) -> bool:
    return isinstance(number, int) and low <= number <= high


def ratio(top: Floats, bottom: Floats, otherwise: Floats | float = 0.0) -> Floats:
    """``top / bottom``, and ``otherwise`` where ``bottom`` is 0."""
    return np.divide(top, bottom, out=np.zeros(top.shape) + otherwise, where=bottom != 0)
