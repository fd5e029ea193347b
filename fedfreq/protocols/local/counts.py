"""What every local protocol's sum comes down to: three counts a key, and their expectations."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import numpy as np

from fedfreq.arrays import Bools, Floats, Ints
from fedfreq.domain import MAX_ITEMS, Domain
from fedfreq.protocols.base import Proposal, Protocol, RoundSum
from fedfreq.protocols.binomial import implausible
from fedfreq.protocols.histogram import Histogram
from fedfreq.protocols.local import side
from fedfreq.protocols.losses import TOP, Losses
from fedfreq.protocols.workload import Workload
from fedfreq.users import Users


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

    def frequency_sd(self) -> Floats:
        """(keys,) the standard error of that estimate, for users drawn from a large population."""
        shown = (self.present + 0.5) / (self.trials + 1)
        return np.asarray(np.sqrt(shown * (1 - shown) / (self.trials + 1)) / self.gain)


@dataclass(frozen=True)
class KeyValueProtocol(Protocol):
    """A local protocol whose sum reads as ``KeyCounts``, which is all that `bayes` needs.

    A vector is the users, the reports about keys and, with a ``side_share``, the answers to the
    side question. Each user gives one or the other, by a coin that does not look at their data.
    The side question is randomised response at the epsilon of ``cost``, so that holds either way.
    """

    local: ClassVar[bool] = True

    side_share: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        if not is_whole(self.domain_size, 1, MAX_ITEMS):
            raise ValueError(f"a domain holds 1 to {MAX_ITEMS:,} items")
        if not 0 <= self.side_share < 1:
            raise ValueError("the side question's share is at least 0 and under 1")

    @property
    def length(self) -> int:
        return 1 + self.cells + side.ANSWERS * bool(self.side_share)

    def encode(self, users: Users, domain: Domain, rng: np.random.Generator) -> Ints:
        aside = rng.random(len(users)) < self.side_share
        vector = np.append(len(users), self.reports(users, ~aside, rng))
        if not self.side_share:
            return vector
        epsilon = self.cost(0, "replace").epsilon
        return np.append(vector, side.answer(users.take(np.flatnonzero(aside)), epsilon, rng))

    def faked(self, fakes: int, reports: Ints) -> Ints:
        """The (length,) vector of fake users with these (cells,) reports, and no side answers."""
        return np.concatenate(([fakes], reports, np.zeros(self.length - 1 - self.cells, np.int64)))

    def violations(self, total: Ints, inflation: float, chance: float) -> Iterator[str]:
        yield from super().violations(total, inflation, chance)
        if total.min() < 0:
            yield "a count is below zero"
        else:
            yield from self.key_violations(total, chance)

    def key_violations(self, total: Ints, chance: float) -> Iterator[str]:
        """Whatever a user holds, their report shows a key with a chance between two known ones."""
        counts = self.counts(total)
        low, high = counts.base, counts.base + counts.gain
        if implausible(counts.present, counts.trials, low, high, chance):
            yield "a key is shown more or less often than any data would show it"

    def side_answers(self, total: Ints) -> side.SideAnswers | None:
        if not (seen := total[1 + self.cells :]).any():
            return None
        values = bool(self.counts(total).sign_gain)
        return side.SideAnswers(seen, self.cost(0, "replace").epsilon, values)

    @property
    @abstractmethod
    def cells(self) -> int:
        """How many cells the reports about keys take."""

    @abstractmethod
    def reports(self, users: Users, asked: Bools, rng: np.random.Generator) -> Ints:
        """(cells,) the sum of the reports of those who are ``asked``, which is (users,)."""

    @abstractmethod
    def counts(self, total: Ints) -> KeyCounts:
        """Read a (length,) sum."""

    @abstractmethod
    def too_noisy(self, counts: KeyCounts) -> str | None:
        """Why noise hides these counts, and what would do better; None if there is no noise."""

    def losses(self, total: Ints, users: int, histogram: Histogram) -> Losses | None:
        """What a contribution bound took from all the ``users``; None if it can take nothing."""
        return None

    def proposal(
        self,
        workload: Workload,
        trials: float,
        shape: str,
        losses: Losses | None = None,
        **options: Any,
    ) -> Proposal:
        """With the error of measuring each key apart, where ``trials`` users could report on it."""
        from fedfreq.protocols.accuracy import CountDistribution, least_limit

        users, bound = workload.users, losses.bound if losses else self.domain_size
        keys = CountDistribution.of(workload.holders(bound), workload.items, self.domain_size)
        frequency = np.minimum(keys.count / users, 1)
        counts = self.counts(np.zeros(self.length, np.int64))
        shown = counts.base + counts.gain * frequency
        variance = users**2 * shown * (1 - shown) / (trials * counts.gain**2)
        variance /= 1 - self.side_share
        # The error is against these very users, so their own scatter is no part of it.
        error = keys.errors(variance - keys.count * (1 - frequency))
        if losses:
            kept, top = keys.count[:, None], keys.highest(TOP)
            error = losses.estimate(kept + error, np.sqrt(variance)[:, None], top) - kept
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


def scattered(reports: int, among: Ints, cells: int, rng: np.random.Generator) -> Ints:
    """(cells,) counts of so many reports, each in a random one of the cells ``among``."""
    return np.bincount(among[rng.integers(len(among), size=reports)], minlength=cells)


def is_whole(number: object, low: int, high: int) -> bool:
    return isinstance(number, int) and low <= number <= high


def ratio(top: Floats, bottom: Floats, otherwise: Floats | float = 0.0) -> Floats:
    """``top / bottom``, and ``otherwise`` where ``bottom`` is 0."""
    return np.divide(top, bottom, out=np.zeros(top.shape) + otherwise, where=bottom != 0)
