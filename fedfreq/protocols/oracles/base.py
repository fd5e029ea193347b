"""What all frequency oracles share: sampling one item a user, the rounds, and reading a sum."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from fedfreq.arrays import Bools, Floats, Ints
from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.protocols.base import (
    MAX_CELLS,
    PILOT,
    Ask,
    Cost,
    Estimator,
    Proposal,
    Protocol,
    RoundSum,
    Setting,
)
from fedfreq.protocols.binomial import implausible
from fedfreq.protocols.bounding import MAX_ITEMS, candidates, overflow_weight
from fedfreq.protocols.local import sizes
from fedfreq.protocols.local.counts import KeyCounts, KeyValueProtocol, is_whole, scattered
from fedfreq.protocols.oracles.inputs import OUTSIDE, OVERFLOW, one_each, sampled
from fedfreq.protocols.oracles.subsets import subset_sum
from fedfreq.protocols.workload import Workload
from fedfreq.randomness import generator
from fedfreq.summation import Layout
from fedfreq.summation.listing import report_bits
from fedfreq.users import Users

_LEAST_EPSILON = 1e-6  # keeps p and q apart in floating point
# Rarer noise than this would be lost to rounding, so a larger epsilon is not used up.
_LARGEST_EPSILON = 25.0
_AT_ONCE = 1 << 20  # entries of reports that are held in memory
# Every node and every mask pays for each cell. An oracle may take so many, or so many an input.
_CHEAP_CELLS, _CELLS_AN_INPUT = 1 << 21, 64
_TRIES = 200  # reports that an attacker compares, where nothing is known of their structure

Reports = Ints | Bools


@dataclass(frozen=True)
class Oracle(KeyValueProtocol):
    """A subclass gives ``randomise`` and ``chances``, over the inputs 0 to ``size`` - 1.

    If its reports are not about the inputs themselves, it also gives ``width`` and ``support``.

    Each user draws one input from up to ``bound`` items (inputs.py). With ``single``, each user has
    one row. A ``pilot`` asks only how many items they hold.
    """

    options: ClassVar = {"max_items": MAX_ITEMS}
    gives_means: ClassVar[bool] = False

    epsilon: float
    bound: int = field(default=1, kw_only=True)
    single: bool = field(default=True, kw_only=True)
    pilot: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.epsilon >= _LEAST_EPSILON or self.side_share:
            raise ValueError("an oracle needs an epsilon above 0, and asks no side question")
        if not is_whole(self.bound, 1, 1 if self.single else self.domain_size):
            raise ValueError("the contribution bound is from 1 to the number of items")

    # What a subclass gives.

    @abstractmethod
    def chances(self) -> tuple[float, float]:
        """p and q: the chance that a report supports its user's input, and any one other input."""

    @abstractmethod
    def randomise(self, items: Ints, rng: np.random.Generator) -> Reports:
        """An epsilon-locally private report for each of the (users,) inputs.

        That is (users,) cells, or (users, k) distinct cells each, or (users, width) booleans.
        """

    @property
    def width(self) -> int:
        """The number of cells that reports are counted in."""
        return self.size

    def support(self, tally: Ints) -> Floats:
        """(size,) how many of the reports in the (width,) tally support each input."""
        return tally.astype(float)

    def tally(self, items: Ints, rng: np.random.Generator) -> Ints:
        """(width,) the sum of the reports. An override must have exactly this distribution."""
        step = max(_AT_ONCE // (self.named or self.report_bits), 1)
        total = self.counted(self.randomise(items[:step], rng))
        for first in range(step, len(items), step):
            total += self.counted(self.randomise(items[first : first + step], rng))
        return total

    @cached_property
    def named(self) -> int:
        """How many cells a report names; 0 if it has a bit for each."""
        report = self.randomise(np.zeros(1, np.int64), generator(0))
        if report.dtype != bool and len(np.unique(report)) < report.size:
            raise InputError("randomise must give distinct cells, or else an array of booleans")
        return 0 if report.dtype == bool else report.size

    @property
    def crosstalk(self) -> float:
        """Under fixed hashes, the variance of the share of one input's count in another's."""
        return 0.0

    @classmethod
    def own_fields(cls, setting: Setting) -> dict[str, Any]:
        """The values of the subclass's fields. By default, its options of the same names."""
        own = cls.options.keys() & cls.__dataclass_fields__.keys()
        return {name: getattr(setting.options, name) for name in own}

    # What a subclass uses.

    @property
    def size(self) -> int:
        """The number of inputs."""
        return self.domain_size + (OUTSIDE if self.single else OVERFLOW) + 1

    @property
    def odds(self) -> float:
        """e^epsilon."""
        return math.exp(min(self.epsilon, _LARGEST_EPSILON))

    @property
    def most_cells(self) -> int:
        """The largest ``width`` that is worth a shorter report or less variance."""
        return min(max(_CELLS_AN_INPUT * self.size, _CHEAP_CELLS), MAX_CELLS - 1)

    def counted(self, reports: Reports) -> Ints:
        """(width,) the sum of reports such as ``randomise`` gives."""
        if reports.dtype == bool:
            return np.asarray(reports.sum(axis=0))
        return np.bincount(reports.ravel(), minlength=self.width)

    # The rounds.

    @classmethod
    def wants_pilot(cls, setting: Setting) -> bool:
        return not (setting.single_item or setting.options.max_items or len(setting.domain) == 1)

    @classmethod
    def next_round(cls, setting: Setting, past: Sequence[RoundSum[Self]]) -> Ask[Self] | None:
        if (cohort := sum(ended.cohort != PILOT for ended in past)) >= setting.cohorts:
            return None
        first = cls._first(setting)
        if not cls.wants_pilot(setting):
            return Ask(first, cohort)
        if not past:
            return Ask(replace(first, pilot=True), PILOT)
        unit = first.variance(1)
        bound = sizes.chosen_bound(past, first.domain_size, lambda k, users: k**2 * unit / users)
        return Ask(replace(first, bound=bound), cohort)

    @classmethod
    def _first(cls, setting: Setting) -> Self:
        """The main round, with a bound of 1 unless one is given."""
        items, options, single = len(setting.domain), setting.options, setting.single_item
        bound = 1 if single else min(options.max_items or 1, items)
        return cls(items, options.epsilon, bound=bound, single=single, **cls.own_fields(setting))

    @classmethod
    def estimators(cls) -> Mapping[str, Estimator]:
        from fedfreq.protocols.oracles.estimators import bayes, norm_sub, unbiased

        return {"bayes": bayes, "unbiased": unbiased, "norm-sub": norm_sub}

    @classmethod
    def propose(
        cls, setting: Setting, workload: Workload, fits: Callable[[Protocol], bool]
    ) -> Proposal | None:
        first, users, found = cls._first(setting), workload.users, []
        if not fits(first):
            return None
        useful = [k for k in candidates(first.domain_size) if k < 2 * workload.size.max(initial=1)]
        for bound in useful if cls.wants_pilot(setting) else [first.bound]:
            each, losses = replace(first, bound=bound), None
            if each.overflows:  # a given bound has no pilot, so no bin is known
                sd = overflow_weight(bound) * users * math.sqrt(each.variance(users))
                losses = workload.losses(bound, each.domain_size, sd, bin_sd=users)
            shape = f"{each.report_bits:,} bits a user"
            found.append(each.proposal(workload, users, shape, losses, max_items=bound))
        return min(found, key=lambda each: each.max_error)

    # A node's side.

    @property
    def cells(self) -> int:
        return len(sizes.tops(self.domain_size)) if self.pilot else self.width

    @property
    def one_hot(self) -> bool:
        return self.pilot or self.named == 1

    def encode(self, users: Users, domain: Domain, rng: np.random.Generator) -> Ints:
        return np.append(len(users), self._reports(users, rng))

    def reports(self, users: Users, asked: Bools, rng: np.random.Generator) -> Ints:
        return self._reports(users.take(np.flatnonzero(asked)), rng)

    def _reports(self, users: Users, rng: np.random.Generator) -> Ints:
        if self.pilot:
            return sizes.encode(users, self.domain_size, self.epsilon, rng)
        if self.single:
            return self.tally(one_each(users, self.domain_size, rng), rng)
        return self.tally(sampled(users, self.domain_size, self.bound, rng), rng)

    def cost(self, delta: float, adjacency: str) -> Cost:
        """Whatever a user holds, their report is a mixture of the randomiser's outputs on single
        inputs, and mixing keeps every ratio within e^epsilon. The pilot is randomised response.
        """
        return Cost(float(self.epsilon))

    def layout(self, most_users: int | None, inflation: float) -> Layout:
        plain = super().layout(most_users, inflation)
        return replace(plain, named=1) if self.pilot else self._listed(plain)

    def _listed(self, plain: Layout) -> Layout:
        """The layout with the shorter form of a single report."""
        forms = [replace(plain, named=self.named)] if self.named else []
        return min([*forms, replace(plain, blocks=1)], key=report_bits)

    @property
    def report_bits(self) -> int:
        return report_bits(self.layout(1, 1.0))

    # The server's side.

    def variance(self, users: float) -> float:
        """The variance of the unbiased estimate of a rare item's frequency."""
        p, q = self.chances()
        return q * (1 - q) * (self.bound / (p - q)) ** 2 / users

    def inputs(self, total: Ints) -> KeyCounts:
        """Like ``counts``, for all ``size`` inputs."""
        (p, q), nothing = self.chances(), np.zeros(self.size)
        support = self.support(total[1:]) if total[0] and not self.pilot else nothing
        trials = np.full(self.size, float(total[0]))
        return KeyCounts(trials, support, support, nothing, q, (p - q) / self.bound, 0.0)

    def counts(self, total: Ints) -> KeyCounts:
        return self.of_items(self.inputs(total))

    def of_items(self, every: KeyCounts) -> KeyCounts:
        """The counts of the domain's items alone."""
        trials, support, dummy = (
            each[: self.domain_size] for each in (every.trials, every.present, every.dummy)
        )
        return replace(every, trials=trials, present=support, plus=support, dummy=dummy)

    def too_noisy(self, counts: KeyCounts) -> str | None:
        return "the noise hides every item; --protocol sketch would do better"

    def facts(self) -> Mapping[str, Any]:
        return {} if self.pilot else {"max_items": self.bound, "report_bits": self.report_bits}

    @property
    def overflows(self) -> bool:
        """Whether a user may hold more than the bound."""
        return not self.single and self.bound < self.domain_size

    # Poisoning.

    def random_reports(self, fakes: int, domain: Domain, rng: np.random.Generator) -> Ints:
        if self.one_hot:
            return super().random_reports(fakes, domain, rng)
        return self.faked(fakes, self.uniform(fakes, rng))

    def uniform(self, fakes: int, rng: np.random.Generator) -> Ints:
        """(width,) the sum of reports that are drawn uniformly."""
        if self.named:
            return subset_sum(fakes, self.width, self.named, rng)
        return rng.binomial(fakes, 0.5, self.width)

    def maximal_reports(
        self, fakes: int, targets: Ints, domain: Domain, rng: np.random.Generator
    ) -> Ints:
        if self.pilot:
            return self.faked(fakes, sizes.crafted(fakes, self.domain_size))
        return self.faked(fakes, self.crafted(fakes, targets, rng))

    def crafted(self, fakes: int, targets: Ints, rng: np.random.Generator) -> Ints:
        """(width,) the sum of reports that support the most targets (Cao, Jia and Gong, 2021).

        Where cells are not inputs, this is the best of some honest reports of the targets.
        """
        if type(self).support is Oracle.support:
            return self.filled(fakes, targets, rng)
        tried = (self.tally(rng.choice(targets, 1), rng) for _ in range(_TRIES))
        return fakes * max(tried, key=lambda report: self.support(report)[targets].sum())

    def filled(self, fakes: int, targets: Ints, rng: np.random.Generator) -> Ints:
        """For cells that are inputs: ``crafted``, with others to fill a report's usual weight."""
        p, q = self.chances()
        weight = self.named or max(int(p + (self.size - 1) * q), len(targets))
        others, tally = np.delete(np.arange(self.size), targets), np.zeros(self.size, np.int64)
        tally[targets] = subset_sum(fakes, len(targets), min(weight, len(targets)), rng)
        tally[others] = subset_sum(fakes, len(others), max(weight - len(targets), 0), rng)
        return tally

    def best_cells(self, fakes: int, supporting: Ints, rng: np.random.Generator) -> Ints:
        """For one-cell reports: ``crafted``, given how many targets each of (width,) supports."""
        return scattered(fakes, np.flatnonzero(supporting == supporting.max()), self.width, rng)

    def key_violations(self, total: Ints, chance: float) -> Iterator[str]:
        if self.pilot:
            yield from sizes.violations(total[1:], self.epsilon, chance)
            return
        users, p = int(total[0]), self.chances()[0]
        if self.named > 1 and total[1:].sum(dtype=float) != self.named * users:
            yield "the reports do not add up to the number of users"
        if implausible(self.inputs(total).present, users, self.least_chance, p, chance):
            yield "an item has more or less support than any data could give it"

    @property
    def least_chance(self) -> float:
        """The least chance that a report supports a given input."""
        return self.chances()[1]
