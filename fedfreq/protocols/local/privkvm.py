"""PrivKVM (Ye, Hu, Meng and Zheng, 2019): PrivKV again and again, with fakes nearer the mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.protocols.base import Ask, Estimator, RoundSum, Setting
from fedfreq.protocols.local.counts import chosen_variant, pooled
from fedfreq.protocols.local.privkv import ROUND_DOWN, PrivKV, split

# What a pass costs the adaptive form, as the average change in the means that would repay it.
PASS_PRICE = 0.05


@dataclass(frozen=True)
class PrivKVM(PrivKV):
    """Pass ``index`` (from 0) of at most ``passes``. No ``dummy_means`` stands for all 0.

    The ``variant`` "real" makes every pass, "adaptive" stops once the means settle, and "virtual"
    makes one and leaves the rest to `mle`. Each pass draws fresh coins, so their costs add.
    """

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
            raise ValueError("each key needs one fake mean from -1 to 1")

    @classmethod
    def next_round(cls, setting: Setting, past: Sequence[RoundSum[Self]]) -> Ask[Self] | None:
        variant = chosen_variant(setting, "privkvm", "real", "virtual", "adaptive")
        variant = "real" if variant == "auto" else variant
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
            epsilons = split(epsilon, options.budget, domain.has_values, shares[0])
            return Ask(cls(len(domain), *epsilons, options.budget, variant, passes), 0)

        from fedfreq.protocols.local.published import present_mean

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
        from fedfreq.protocols.local.published import privkvm_mle

        return {"bayes": bayes, "mle": privkvm_mle}

    @cached_property
    def dummy_values(self) -> Floats:
        return np.array(self.dummy_means, float) if self.dummy_means else np.zeros(self.domain_size)

    def facts(self) -> Mapping[str, Any]:
        passes = self.passes if self.variant == "virtual" else self.index + 1
        return {**super().facts(), "variant": self.variant, "passes": passes}


def _value_shares(variant: str, passes: int) -> list[float]:
    """The paper's share of epsilon for the values in each pass that asks users. They sum to 1/2."""
    if variant == "virtual":
        return [0.5]
    if variant == "real":
        return [0.5 / passes] * passes
    # Not knowing when it will stop, each pass takes half of what is left, and the last all of it.
    return [0.5 ** min(index + 2, passes) for index in range(passes)]
