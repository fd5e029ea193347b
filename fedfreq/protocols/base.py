"""What a protocol is: public parameters, one integer vector a node, a sum, an estimator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from fedfreq.arrays import Bools, Floats, Ints
from fedfreq.domain import Domain
from fedfreq.errors import RoundFailedError
from fedfreq.option import Option
from fedfreq.privacy.accounting import Moves
from fedfreq.privacy.noise import tail
from fedfreq.protocols.workload import Workload
from fedfreq.summation import Layout
from fedfreq.users import Users

MAX_CELLS = 10_000_000
PILOT = -1
PILOT_SHARE = 0.1
MOST_CHECKS = 20  # that a protocol's `violations` may make
OVERFULL = "the nodes hold more users than"  # how the failure of a sum that may have wrapped begins
_WRAP_CHANCE = 2.0**-40
_UNBOUNDED_BITS = 32  # for a fleet that states no bound on its users

P = TypeVar("P", bound="Protocol", covariant=True)


@dataclass(frozen=True)
class Cost:
    """One round is (epsilon, delta)-differentially private for each user who is asked in it."""

    epsilon: float
    delta: float = 0.0


@dataclass(frozen=True)
class Setting:
    """All that the server knows before the first round.

    options:            epsilon, delta, adjacency, and the protocol's own options
    cohorts:            how many disjoint groups of nodes there are to ask, the pilot aside
    salt:               public randomness of this query, for hashes
    variance_inflation: a round's noise variance with no dropouts, over the accounted one
    single_item:        the data's layout gives each user one row, so a bound of 1 loses nothing
    pilot_asks_all:     a pilot asks the users of every cohort, so its cost adds to theirs
    groups, tiers:      how many values ``Users.group`` and ``Users.tier`` take: 0 and 1 if unused
    masked:             vectors travel whole under masks, so a short report saves no bytes
    measured:           the items are a statistic's cells, which are read through ``measure``
    """

    options: SimpleNamespace
    domain: Domain
    cohorts: int = 1
    salt: int = 0
    variance_inflation: float = 1.0
    single_item: bool = False
    pilot_asks_all: bool = False
    groups: int = 0
    tiers: int = 1
    masked: bool = False
    measured: bool = False


@dataclass(frozen=True)
class Ask(Generic[P]):
    """The next round: ask ``cohort`` (from 0, or PILOT) to encode with ``protocol``."""

    protocol: P
    cohort: int


@dataclass(frozen=True, eq=False)
class RoundSum(Generic[P]):
    """A round that has ended.

    total:              (protocol.length,) the sum; empty if the round failed
    variance_inflation: the variance of the noise in ``total`` over ``protocol.noise()``
    """

    protocol: P
    cohort: int
    total: Ints
    variance_inflation: float = 1.0

    @property
    def failed(self) -> bool:
        return not len(self.total)


@dataclass(frozen=True, eq=False)
class Estimate:
    """What an estimator returns. Arrays are (items,), in the domain's order.

    Frequencies are shares of ``users``: everyone in the sums, the pilot included. Means are
    scaled to [-1, 1]. Intervals are 95%. At most 5% of the items ``detected`` are held by nobody.
    ``facts`` go to run.json, and ``warnings`` are shown above the results.

    A protocol that discovers its ``items`` names them, and the arrays follow that order. In a
    breakdown the arrays run through the items once for each group, and a frequency is a share of
    that group's users, of whom there are (groups,) ``group_users``.
    """

    users: float
    frequency: Floats
    low: Floats | None = None
    high: Floats | None = None
    mean: Floats | None = None
    mean_low: Floats | None = None
    mean_high: Floats | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    detected: Bools | None = None
    items: tuple[str, ...] | None = None
    group_users: Floats | None = None

    @classmethod
    def of_groups(cls, each: Sequence[Self], users: float) -> Self:
        """Join the estimates for each group of a breakdown, among so many users in all.

        In a group that is lost in the noise, a frequency is noise over noise. So an item that is
        not detected is drawn toward its frequency among everyone, wholly if its interval is 0 to 1.
        """
        sizes = np.array([group.users for group in each])
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(group, name) for group in each])
            for name, value in vars(each[0]).items()
            if isinstance(value, np.ndarray)
        }
        if "detected" in arrays:
            own, low, high = arrays["frequency"], arrays["low"], arrays["high"]
            overall = np.tile(sizes @ own.reshape(len(each), -1) / sizes.sum(), len(each))
            doubt = (high - low) ** 2 * ~arrays["detected"]
            arrays["frequency"] = own + doubt * (overall.clip(low, high) - own)
        return cls(users, **arrays, group_users=sizes)


Estimator = Callable[[Sequence[RoundSum[Any]], Domain], Estimate]
"""Reads the sums of the rounds that did not fail (at least one). It sees nothing else.

A pilot is among them only if it has users of its own, at nodes like those of the other rounds.

To read one cohort it is given that cohort's sums or, if it has a parameter ``only``, all the sums
and the cohort.
"""


@dataclass(frozen=True)
class Proposal:
    """How a protocol would run on a workload, and its largest error in any frequency.

    options:    its own options that fix ``protocol`` without a pilot
    max_error:  in a median run; 9 runs of 10 stay under ``sure_error``
    cramped:    the limit on bytes cost accuracy, which further rounds may win back
    """

    protocol: "Protocol"
    options: Mapping[str, Any]
    shape: str
    max_error: float
    sure_error: float
    cramped: bool = False


@dataclass(frozen=True)
class Protocol(ABC):
    """The public parameters of one round.

    A subclass is a frozen dataclass whose fields are bool, int, float, str, or tuples of them.
    They travel to the nodes and into saved rounds as JSON. A node builds the object from what
    the server sent, so ``__post_init__`` must raise ValueError for any values under which
    ``cost`` would be wrong.

    Cell 0 of every vector counts the users. One user moves any cell by at most 1, which is
    what keeps sums from wrapping.
    """

    local: ClassVar[bool] = False
    """Each user's own report is private, so the vector needs neither noise nor masks."""

    discovers: ClassVar[bool] = False
    """It needs no list: its domain is ``Domain.unlisted``, and its users bring their ``names``."""

    gives_means: ClassVar[bool] = True
    """It estimates mean values, where the domain has them."""

    breaks_down: ClassVar[bool] = False
    """It counts each of a setting's ``groups`` apart."""

    measure: ClassVar[Callable[..., Any] | None] = None
    """Like an estimator with ``only``, but gives `Measured`. Totals and distributions need it."""

    options: ClassVar[Mapping[str, Option]] = {}
    """The protocol's own options, by their names with underscores."""

    domain_size: int

    @classmethod
    def settle(cls, options: dict[str, Any], estimator: str | None) -> dict[str, Any]:
        """Check the protocol's own options together, and fill in those that follow from others."""
        return options

    @classmethod
    def wants_pilot(cls, setting: Setting) -> bool:
        """Whether to set PILOT_SHARE of the users aside as the cohort PILOT."""
        return False

    @classmethod
    def splits_budget(cls, setting: Setting) -> bool:
        """Whether its pilot would rather ask every user, for a share of their budget.

        It does so where nodes can be asked twice, and ``setting.pilot_asks_all`` then says so.
        """
        return False

    @classmethod
    def broken_promise(cls, setting: Setting, estimate: Estimate) -> str | None:
        """How the estimate falls short of what the options asked for, if it shows that it does."""
        return None

    @classmethod
    @abstractmethod
    def next_round(cls, setting: Setting, past: Sequence[RoundSum[Self]]) -> Ask[Self] | None:
        """Step from the rounds so far, failed ones included, to the next; None ends the query.

        It depends on its arguments alone, which is what lets a query resume.
        """

    @classmethod
    @abstractmethod
    def estimators(cls) -> Mapping[str, Estimator]:
        """The estimators by name. Import heavy ones here, so that a node does not load them."""

    @classmethod
    def default_estimator(cls) -> str:
        names = list(cls.estimators())
        return "bayes" if "bayes" in names else names[0]

    @classmethod
    def quick_estimator(cls) -> str:
        """The one that `robust` reads each cohort with: cheap, and without a prior if any is."""
        names = cls.estimators()
        plain = (name for name in ("unbiased", "median", "mle") if name in names)
        return next(plain, cls.default_estimator())

    @classmethod
    def propose(
        cls, setting: Setting, workload: Workload, fits: Callable[["Protocol"], bool]
    ) -> Proposal | None:
        """The best round that ``fits`` the limit on bytes, if any does, with its error forecast.

        Without this, `fedfreq plan` simulates the protocol.
        """
        raise NotImplementedError

    @property
    @abstractmethod
    def length(self) -> int:
        """Cells in a vector, cell 0 included."""

    @property
    def most_asks(self) -> int:
        """The most rounds like this one in which a cohort may be asked."""
        return 1

    @property
    def work(self) -> int:
        """For a deployed node's deadline: as many cells as take the time of encoding a batch."""
        return self.length

    @property
    def one_hot(self) -> bool:
        """Each user adds 1 to exactly one cell after cell 0, so a report can travel as an index."""
        return False

    @abstractmethod
    def encode(self, users: Users, domain: Domain, rng: np.random.Generator) -> Ints:
        """Return the (length,) int64 sum of the users' vectors, without the noise of ``noise``."""

    def noise(self) -> Floats | None:
        """(length,) variance of the noise that a round's sum must hold, if any."""
        return None

    @property
    def noise_dispersion(self) -> float:
        """The noise's shape, from 0 (Skellam) to 1 (discrete Laplace)."""
        return 0.0

    def moves(self, adjacency: str) -> tuple[Moves, ...]:
        """The sensitivity under ``noise``, if the cost follows from that alone."""
        return ()

    @abstractmethod
    def cost(self, delta: float, adjacency: str) -> Cost:
        """The privacy that one round spends, worked out from the fields alone.

        ``delta`` is the most that it may use. Local protocols are always asked for "replace".
        """

    def facts(self) -> Mapping[str, Any]:
        """The settings as resolved, for run.json: rows, width, max_items and the like."""
        return {}

    def as_options(self) -> Mapping[str, Any]:
        """The protocol's own options that give this round's bound and sizes, with no pilot."""
        bound = self.facts().get("max_items")
        return {"max_items": bound} if bound and "max_items" in self.options else {}

    def random_reports(self, fakes: int, domain: Domain, rng: np.random.Generator) -> Ints:
        """For `--attack random`: the (length,) sum of so many reports, each drawn uniformly."""
        if not self.one_hot:
            raise NotImplementedError
        cells = self.length - 1
        return np.append(fakes, np.bincount(rng.integers(cells, size=fakes), minlength=cells))

    def maximal_reports(
        self, fakes: int, targets: Ints, domain: Domain, rng: np.random.Generator
    ) -> Ints:
        """For `--attack maximal`: the (length,) sum of so many well-formed reports, crafted to
        raise the frequencies and the means of the (targets,) distinct items the most."""
        raise NotImplementedError

    def violations(self, total: Ints, inflation: float, chance: float) -> Iterator[str]:
        """Say what the (length,) sum shows that honest users cannot produce, whatever they hold.

        Its noise has ``inflation`` times the variance of ``noise``. An honest sum may fail each
        check with ``chance``, and there are at most MOST_CHECKS. These follow from the rules that
        every protocol keeps, and an override adds its own to them.
        """
        limits = self.noise_limits(inflation, chance)
        users = int(total[0]) + int(limits[0])
        if users < 0:
            yield "the number of users is below zero"
        elif (np.abs(total[1:].astype(float)) - limits[1:] > users).any():
            yield "a cell is larger than the number of users"
        elif self.one_hot and not limits.any() and total[1:].sum(dtype=float) != users:
            yield "the reports do not add up to the number of users"

    def noise_limits(self, inflation: float, chance: float) -> Ints:
        """(length,) sizes that the inflated noise passes in no cell, but for ``chance``."""
        if (variance := self.noise()) is None:
            return np.zeros(self.length, np.int64)
        starts = np.flatnonzero(np.diff(variance, prepend=-1))  # of runs of equal variance
        sizes = np.diff(starts, append=len(variance))
        runs = zip(variance[starts].tolist(), (chance / len(starts) / sizes).tolist(), strict=True)
        return np.repeat([tail(v, self.noise_dispersion, inflation, c) for v, c in runs], sizes)

    def layout(self, most_users: int | None, inflation: float) -> Layout:
        """The report's size: the fewest bits that hold the users under the inflated noise."""
        count_tail, cell_tail = self._tails(inflation)
        largest = (most_users or 0) + 2 * count_tail + cell_tail
        bits = max(largest.bit_length() + (not self.one_hot), 2 if most_users else _UNBOUNDED_BITS)
        counted = self.local and not cell_tail
        return Layout(self.length, bits, wide=1, one_hot=self.one_hot, counted=counted)

    def unwrapped(self, total: Ints, layout: Layout, inflation: float) -> Ints:
        """The true sum, or RoundFailedError if a cell may have wrapped.

        A user moves a cell by at most 1, and the count in cell 0 is too wide to wrap itself.
        """
        capacity = (1 << (layout.bits - (not self.one_hot))) - 1
        if int(total[0]) + sum(self._tails(inflation)) > capacity:
            raise RoundFailedError(
                f"{OVERFULL} {layout.bits}-bit cells can count: raise --node-users"
            )
        return total & capacity if self.one_hot else total

    def _tails(self, inflation: float) -> tuple[int, int]:
        """Bounds on the noise in the count and in any other cell."""
        if (variance := self.noise()) is None:
            return 0, 0
        chance = _WRAP_CHANCE / len(variance)
        variances = variance[0], variance[1:].max()
        count, cell = (tail(v, self.noise_dispersion, inflation, chance) for v in variances)
        return count, cell
