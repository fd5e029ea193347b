"""PrivKVM (Ye, Hu, Meng and Zheng, 2019): PrivKV again and again, with better dummy values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.option import Option
from fedfreq.protocols.base import Ask, Estimate, Estimator, Proposal, Protocol, RoundSum, Setting
from fedfreq.protocols.local.counts import pooled, ratio
from fedfreq.protocols.local.privkv import ROUND_DOWN, PrivKV, present_mean, split
from fedfreq.protocols.local.reports import Reports
from fedfreq.protocols.local.side import side_share
from fedfreq.protocols.workload import Workload

# What a pass costs the adaptive form, as the average change in the means that would repay it.
PASS_PRICE = 0.05
_MOST_KEPT, _DUMMY_ROUNDS = 150_000_000, 7  # a pass's dummy means take the memory of so many sums


@dataclass(frozen=True)
class PrivKVM(PrivKV):
    """Pass ``index`` (from 0) of at most ``passes``. No ``dummy_means`` stands for all 0.

    The ``variant`` "real" makes every pass, "adaptive" stops once the means settle, and "virtual"
    makes one and leaves the rest to `mle`. Each pass draws fresh coins, so their costs add.
    Only the first asks the side question.
    """

    options: ClassVar = PrivKV.options | {
        "passes": Option(int, 3, "How often PrivKVM asks each user.", low=1, high=100),
        "variant": Option(
            str, "auto", "The protocol's form.", choices=("auto", "real", "virtual", "adaptive")
        ),
    }

    variant: str = "real"
    passes: int = 1
    index: int = 0
    dummy_means: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if (
            self.dummy_values.shape != (self.domain_size,)
            or not (np.abs(self.dummy_values) <= 1).all()
        ):
            raise ValueError("each key needs one dummy mean from -1 to 1")

    @property
    def most_asks(self) -> int:
        return 1 if self.variant == "virtual" else self.passes

    @classmethod
    def next_round(cls, setting: Setting, past: Sequence[RoundSum[Self]]) -> Ask[Self] | None:
        variant = "real" if setting.options.variant == "auto" else setting.options.variant
        options, domain = setting.options, setting.domain
        index, cohort = divmod(len(past), setting.cohorts)
        if cohort:
            return Ask(past[-1].protocol, cohort)
        passes = options.passes if domain.has_values else 1
        shares = _value_shares(variant, passes)
        if index >= len(shares):
            return None
        epsilon = options.epsilon * (ROUND_DOWN if len(shares) > 1 else 1)
        if index == 0:
            _check_fits(len(domain), len(shares), setting.cohorts)
            epsilons = split(epsilon, options.budget, domain.has_values, shares[0])
            first = cls(len(domain), *epsilons, options.budget, variant, passes)
            return Ask(replace(first, side_share=side_share(epsilon, domain.has_values)), 0)

        if not (answered := pooled(past)):
            return None
        last, counts = answered[-1]
        means = present_mean(last, counts)
        if variant == "adaptive" and np.abs(means - last.dummy_values).mean() <= PASS_PRICE:
            return None
        dummy_values = tuple(means.round(4).tolist())  # four places keep the message short
        epsilons = 0.0, epsilon * shares[index]
        return Ask(
            cls(len(domain), *epsilons, options.budget, variant, passes, index, dummy_values), 0
        )

    @classmethod
    def estimators(cls) -> Mapping[str, Estimator]:
        from fedfreq.protocols.local.bayes import bayes

        return {"bayes": bayes, "mle": mle}

    @classmethod
    def propose(
        cls, setting: Setting, workload: Workload, fits: Callable[[Protocol], bool]
    ) -> Proposal | None:
        raise NotImplementedError  # how many passes it makes depends on the data

    @cached_property
    def dummy_values(self) -> Floats:
        return np.array(self.dummy_means, float) if self.dummy_means else np.zeros(self.domain_size)

    def facts(self) -> Mapping[str, Any]:
        passes = self.passes if self.variant == "virtual" else self.index + 1
        return {**super().facts(), "variant": self.variant, "passes": passes}


def _check_fits(keys: int, passes: int, rounds: int) -> None:
    if passes > 1 and keys * passes * (rounds + _DUMMY_ROUNDS) > _MOST_KEPT:
        raise InputError(
            f"keys x passes x (rounds + {_DUMMY_ROUNDS}) is at most {_MOST_KEPT:,} for PrivKVM: "
            "lower --passes or --rounds, or give --variant virtual"
        )


def _value_shares(variant: str, passes: int) -> list[float]:
    """The paper's share of epsilon for the values in each pass that asks users. They sum to 1/2."""
    if variant == "virtual":
        return [0.5]
    if variant == "real":
        return [0.5 / passes] * passes
    # Not knowing when it will stop, each pass takes half of what is left, and the last all of it.
    return [0.5 ** min(index + 2, passes) for index in range(passes)]


def mle(sums: Sequence[RoundSum[PrivKVM]], domain: Domain) -> Estimate:
    """The frequency of the first pass, and the mean of the last."""
    reports = Reports.of(sums)
    protocol, first = reports.passes[0]
    frequency = first.frequency().clip(0, 1)
    mean = present_mean(*reports.passes[-1])
    if protocol.variant == "virtual":
        # Each pass would repeat the last one's change, shrunk by the dummy values' share.
        dummy_share = ratio(first.base * (1 - frequency), first.base + first.gain * frequency)
        mean = (mean * np.polyval(np.ones(protocol.passes), dummy_share)).clip(-1, 1)
    return reports.estimate(frequency, mean)
