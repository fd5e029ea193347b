"""PCKV (Gu, Li, Cheng, Xiong and Cao, 2020): each user randomises one of their own pairs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.domain import Domain
from fedfreq.option import Option
from fedfreq.protocols.base import (
    PILOT,
    Ask,
    Cost,
    Estimate,
    Estimator,
    Proposal,
    Protocol,
    RoundSum,
    Setting,
)
from fedfreq.protocols.bounding import MAX_ITEMS, candidates
from fedfreq.protocols.local import sizes
from fedfreq.protocols.local.bayes import bayes
from fedfreq.protocols.local.counts import KeyCounts, KeyValueProtocol, is_whole, ratio
from fedfreq.protocols.local.reports import Reports
from fedfreq.protocols.workload import Workload
from fedfreq.users import Users

VARIANTS = ("response", "unary")
# Rarer noise than this would be lost to rounding, so a larger finite epsilon is not used up.
_LARGEST_EPSILON = 25.0


@dataclass(frozen=True)
class PCKV(KeyValueProtocol):
    """A vector is the users, then every key with "+1", then (with ``values``) with "-1".

    A user pads their pairs to ``bound`` with dummies and draws one. The ``variant`` "unary" answers
    about every key. "response" names one cell, and a last cell stands for all the dummies.
    "sizes" is the pilot, which tells only how many pairs the user holds. ``lossless`` records
    that no user can have more than ``bound``.
    """

    options: ClassVar = {
        "max_items": MAX_ITEMS,
        "variant": Option(str, "auto", "The protocol's form.", choices=("auto", *VARIANTS)),
    }

    epsilon: float
    variant: str = "response"
    bound: int = 1
    values: bool = True
    lossless: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.epsilon > 0 or self.variant not in (*VARIANTS, "sizes"):
            raise ValueError("PCKV needs an epsilon above 0 and a known variant")
        if not is_whole(self.bound, 1, self.domain_size):
            raise ValueError("the cap is from 1 to the number of keys")

    @classmethod
    def wants_pilot(cls, setting: Setting) -> bool:
        known = setting.single_item or setting.options.max_items or len(setting.domain) == 1
        return not known

    @classmethod
    def next_round(cls, setting: Setting, past: Sequence[RoundSum[Self]]) -> Ask[Self] | None:
        variant = setting.options.variant
        options, keys = setting.options, len(setting.domain)
        cohort = sum(ended.cohort != PILOT for ended in past)
        if cohort >= setting.cohorts:
            return None
        if cohort:
            return Ask(past[-1].protocol, cohort)
        pilot = cls(keys, options.epsilon, "sizes", values=setting.domain.has_values)
        if not cls.wants_pilot(setting):
            bound = 1 if setting.single_item else min(options.max_items or 1, keys)
        elif not past:
            return Ask(pilot, PILOT)
        elif found := sizes.Sizes.of(past):
            bound = found.best_bound(
                lambda bound, users: pilot.padded(bound, variant).variance(users)
            )
        else:  # nothing is known, so leave nothing out
            bound = keys
        lossless = setting.single_item or bound == keys
        return Ask(replace(pilot.padded(bound, variant), lossless=lossless), 0)

    @classmethod
    def estimators(cls) -> Mapping[str, Estimator]:
        return {"bayes": bayes, "mle": mle}

    @classmethod
    def propose(
        cls, setting: Setting, workload: Workload, fits: Callable[[Protocol], bool]
    ) -> Proposal | None:
        options, keys, found = setting.options, len(setting.domain), []
        useful = [bound for bound in candidates(keys) if bound < 2 * workload.size.max(initial=1)]
        names = VARIANTS if options.variant == "auto" else (options.variant,)
        for bound in [min(options.max_items, keys)] if options.max_items else useful:
            forms = [cls(keys, options.epsilon, n, bound, setting.domain.has_values) for n in names]
            if best := min(filter(fits, forms), key=lambda form: form.variance(1), default=None):
                found.append(best.proposal(workload, workload.users, best.variant, **best.facts()))
        return min(found, key=lambda each: each.max_error, default=None)

    def padded(self, bound: int, variant: str = "auto") -> Self:
        """This protocol with the given cap and variant; for "auto", the one of lower variance."""
        names = VARIANTS if variant == "auto" else (variant,)
        choices = [replace(self, bound=bound, variant=name) for name in names]
        return min(choices, key=lambda choice: choice.variance(1))

    @property
    def signs(self) -> int:
        return 2 if self.values else 1

    @property
    def length(self) -> int:
        if self.variant == "sizes":
            return 1 + len(sizes.tops(self.domain_size))
        return 1 + self.signs * self.domain_size + self.one_hot

    @property
    def one_hot(self) -> bool:
        return self.variant != "unary"

    def chances(self) -> tuple[float, float]:
        """The chance that the drawn pair gives way to noise, and that noise shows a given key.

        This is the paper's mechanism with its optimised budgets, written as a mixture. The second
        is its b. Noise takes either sign alike.
        """
        if math.isinf(self.epsilon):
            return 0.0, 0.0
        growth = math.expm1(min(self.epsilon, _LARGEST_EPSILON))
        if self.variant == "unary":
            shown = self.signs / (growth + 2 * self.signs)
            return 0.5 / (1 - shown), shown
        padded_keys = self.domain_size + self.bound
        shown = self.signs / (self.bound * growth + self.signs * padded_keys)
        return padded_keys * shown, shown

    def encode(self, users: Users, domain: Domain, rng: np.random.Generator) -> Ints:
        if self.variant == "sizes":
            return sizes.encode(users, self.domain_size, self.epsilon, rng)
        size, keys = len(users), self.domain_size
        hidden, shown = self.chances()
        place = rng.integers(np.maximum(users.sizes, self.bound))
        noisy = rng.random(size) < hidden
        pairs = (users.start[:-1] + place)[(place < users.sizes) & ~noisy]
        cells = users.item[pairs]
        if self.values:
            value = 0.0 if users.value is None else users.value[pairs]
            cells = cells + keys * (rng.uniform(-1, 1, len(pairs)) >= value)
        if self.variant == "response":
            noise = rng.integers(self.signs * (keys + self.bound), size=np.count_nonzero(noisy))
            cells = np.concatenate((cells, noise[noise < self.signs * keys]))
        vector = np.bincount(1 + cells, minlength=self.length)
        vector[0] = size
        if self.variant == "response":
            vector[-1] = size - len(cells)
        else:
            _add_unary_noise(vector[1:].reshape(self.signs, keys), size, shown, rng)
        return vector

    def cost(self, delta: float, adjacency: str) -> Cost:
        """This is the privacy argument. With h and b from ``chances`` and s signs:

        Unary: a user's report is pure noise with a chance of at least h. Otherwise one slot is
        forced, which multiplies an output's chance by at most s / b. So any user's chance of an
        output lies between h and h + (1 - h) s / b times that of noise: a ratio of e^epsilon.

        Response: noise gives every padded (key, sign) the chance b / s. A user draws any one of
        them with a chance of at most 1 / cap, and so adds at most (1 - h) / cap, which is
        (e^epsilon - 1) b / s. Merging the dummies' cells afterwards can only hide more.

        The pilot is plain randomised response.
        """
        return Cost(float(self.epsilon))

    def variance(self, users: float) -> float:
        """The variance of the unbiased estimate of a rare key's frequency."""
        shown = self.chances()[1]
        return shown * (1 - shown) / (users * self._gains()[0] ** 2)

    def counts(self, total: Ints) -> KeyCounts:
        keys = self.domain_size
        blocks = total[1 : 1 + self.signs * keys].reshape(-1, keys).astype(float)
        trials = np.full(keys, float(total[0]))
        shown = self.chances()[1]
        return KeyCounts(
            trials, blocks.sum(axis=0), blocks[0], np.zeros(keys), shown, *self._gains()
        )

    def too_noisy(self, counts: KeyCounts) -> str | None:
        advice = "the noise hides every item; --protocol sketch would do better"
        return advice if math.isfinite(self.epsilon) else None

    @property
    def drops_beyond(self) -> int | None:
        return None if self.lossless else self.bound

    def facts(self) -> Mapping[str, Any]:
        return {} if self.variant == "sizes" else {"variant": self.variant, "max_items": self.bound}

    def _gains(self) -> tuple[float, float]:
        """What a holder adds to the chance of their key, and to its expected sign at value 1."""
        hidden, shown = self.chances()
        told = (1 - hidden) / self.bound
        return told * (1 - shown if self.variant == "unary" else 1), told * self.values


def frequency_variance(
    users: float, keys: int, epsilon: float, cap: int = 1, values: bool = True
) -> float:
    """The variance of the unbiased estimate of a rare key's frequency, in the better variant."""
    return PCKV(keys, epsilon, values=values).padded(min(cap, keys)).variance(users)


def _add_unary_noise(blocks: Ints, users: int, shown: float, rng: np.random.Generator) -> None:
    """Add to the (signs, keys) true reports the noise of every other slot of every user.

    Slots are independent, so their sum is drawn directly, whatever the number of users.
    """
    free = users - blocks.sum(axis=0)
    if users == 1:  # the same draw, several times faster
        draw = rng.random(len(free))
        noise, minus = free & (draw < shown), free & (draw < shown / 2)
    else:
        noise = rng.binomial(free, shown)
        minus = rng.binomial(noise, 0.5)
    if len(blocks) == 1:
        blocks += noise
    else:
        blocks[0] += noise - minus
        blocks[1] += minus


def mle(sums: Sequence[RoundSum[PCKV]], domain: Domain) -> Estimate:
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
