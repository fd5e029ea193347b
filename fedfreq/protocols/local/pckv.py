"""PCKV (Gu, Li, Cheng, Xiong and Cao, 2020): each user randomises one of their own pairs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from fedfreq.arrays import Bools, Ints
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
from fedfreq.protocols.binomial import implausible
from fedfreq.protocols.bounding import MAX_ITEMS, bounded, candidates, overflow_weight
from fedfreq.protocols.histogram import Histogram
from fedfreq.protocols.local import sizes
from fedfreq.protocols.local.counts import KeyCounts, KeyValueProtocol, is_whole, ratio, scattered
from fedfreq.protocols.local.reports import Reports
from fedfreq.protocols.local.side import side_share
from fedfreq.protocols.losses import Losses
from fedfreq.protocols.workload import Workload
from fedfreq.users import Users

VARIANTS = ("response", "unary")
# Rarer noise than this would be lost to rounding, so a larger finite epsilon is not used up.
_LARGEST_EPSILON = 25.0


@dataclass(frozen=True)
class PCKV(KeyValueProtocol):
    """The reports are every key with "+1", then (with ``values``) every key with "-1".

    A user pads their pairs to ``bound`` with dummies and draws one. The ``variant`` "unary" answers
    about every key. "response" names one cell, and a last cell stands for all the dummies.
    "sizes" is the pilot, which tells only how many pairs the user holds.

    ``lossless`` records that no user can have more than ``bound``. With ``overflow``, one more key
    follows the domain's. It is the overflow counter of bounding.py, and its value is always 1.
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
    overflow: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.epsilon > 0 or self.variant not in (*VARIANTS, "sizes"):
            raise ValueError("PCKV needs an epsilon above 0 and a known variant")
        if not is_whole(self.bound, 1, self.domain_size):
            raise ValueError("the contribution bound is from 1 to the number of keys")

    @classmethod
    def wants_pilot(cls, setting: Setting) -> bool:
        known = setting.single_item or setting.options.max_items or len(setting.domain) == 1
        return not known

    @classmethod
    def next_round(cls, setting: Setting, past: Sequence[RoundSum[Self]]) -> Ask[Self] | None:
        options, keys = setting.options, len(setting.domain)
        cohort = sum(ended.cohort != PILOT for ended in past)
        if cohort >= setting.cohorts:
            return None
        if cohort:
            return Ask(past[-1].protocol, cohort)
        plain = cls(keys, options.epsilon, values=setting.domain.has_values)
        if not cls.wants_pilot(setting):
            bound = 1 if setting.single_item else min(options.max_items or 1, keys)
        elif not past:
            return Ask(replace(plain, variant="sizes"), PILOT)
        else:
            bound = sizes.chosen_bound(
                past, keys, lambda each, users: plain.padded(each, options.variant).variance(users)
            )
        return Ask(plain.padded(bound, options.variant, setting.single_item), 0)

    @classmethod
    def estimators(cls) -> Mapping[str, Estimator]:
        from fedfreq.protocols.local.bayes import bayes

        return {"bayes": bayes, "mle": mle}

    @classmethod
    def propose(
        cls, setting: Setting, workload: Workload, fits: Callable[[Protocol], bool]
    ) -> Proposal | None:
        options, keys, found = setting.options, len(setting.domain), []
        useful = [bound for bound in candidates(keys) if bound < 2 * workload.size.max(initial=1)]
        names = VARIANTS if options.variant == "auto" else (options.variant,)
        plain = cls(keys, options.epsilon, values=setting.domain.has_values)
        for bound in [min(options.max_items, keys)] if options.max_items else useful:
            forms = [plain.padded(bound, name, setting.single_item) for name in names]
            if best := min(filter(fits, forms), key=lambda form: form.variance(1), default=None):
                users, losses = workload.users, None
                if best.overflow:  # a given bound has no pilot, so no bin is known
                    sd = (
                        overflow_weight(bound)
                        * users
                        * math.sqrt(best.variance(users) / best.signs)
                    )
                    losses = workload.losses(bound, keys, sd, bin_sd=users)
                found.append(best.proposal(workload, users, best.variant, losses, **best.facts()))
        return min(found, key=lambda each: each.max_error, default=None)

    def padded(self, bound: int, variant: str = "auto", single_item: bool = False) -> Self:
        """The round that a query asks with this bound; for "auto", the variant of less variance."""
        lossless = single_item or bound == self.domain_size
        aside = side_share(self.epsilon, self.values)
        form = replace(
            self, bound=bound, lossless=lossless, overflow=not lossless, side_share=aside
        )
        names = VARIANTS if variant == "auto" else (variant,)
        return min((replace(form, variant=n) for n in names), key=lambda each: each.variance(1))

    @property
    def signs(self) -> int:
        return 2 if self.values else 1

    @property
    def keys(self) -> int:
        return self.domain_size + self.overflow

    @property
    def cells(self) -> int:
        if self.variant == "sizes":
            return len(sizes.tops(self.domain_size))
        return self.signs * self.keys + self.one_hot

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
        padded_keys = self.keys + self.bound
        shown = self.signs / (self.bound * growth + self.signs * padded_keys)
        return padded_keys * shown, shown

    def reports(self, users: Users, asked: Bools, rng: np.random.Generator) -> Ints:
        if self.variant == "sizes":
            users = users.take(np.flatnonzero(asked))
            return sizes.encode(users, self.domain_size, self.epsilon, rng)
        size, keys, overflow = int(asked.sum()), self.keys, np.zeros(len(users), bool)
        if self.overflow:
            users, overflow = bounded(users, self.bound, rng)
        hidden, shown = self.chances()
        place = rng.integers(np.maximum(users.sizes, self.bound))
        told = asked & (rng.random(len(users)) >= hidden)
        pairs = (users.start[:-1] + place)[told & (place < users.sizes)]
        cells = users.item[pairs]
        if self.values:
            value = 0.0 if users.value is None else users.value[pairs]
            cells = cells + keys * (rng.uniform(-1, 1, len(pairs)) >= value)
        overflows = np.count_nonzero(told & overflow & (place == users.sizes))
        cells = np.append(cells, np.full(overflows, self.domain_size))
        if self.variant == "response":
            noise = rng.integers(self.signs * (keys + self.bound), size=size - told.sum())
            cells = np.append(cells, noise[noise < self.signs * keys])
        vector = np.bincount(cells, minlength=self.cells)
        if self.variant == "response":
            vector[-1] = size - len(cells)
        else:
            _add_unary_noise(vector.reshape(self.signs, keys), size, shown, rng)
        return vector

    def cost(self, delta: float, adjacency: str) -> Cost:
        """This is the privacy argument. With h and b from ``chances`` and s signs:

        Unary: a user's report is pure noise with a chance of at least h. Otherwise one slot is
        forced, which multiplies an output's chance by at most s / b. So any user's chance of an
        output lies between h and h + (1 - h) s / b times that of noise: a ratio of e^epsilon.

        Response: noise gives every padded (key, sign) the chance b / s. A user draws any one of
        them with a chance of at most 1 / bound, and so adds at most (1 - h) / bound, which is
        (e^epsilon - 1) b / s. Merging the dummies' cells afterwards can only hide more.

        The overflow is a key like any other, which takes the place of one of the user's own. Both
        arguments hold for any set of pairs, so they hold whatever ``bounded`` keeps.

        The pilot and the side question are randomised response at epsilon, in place of a key.
        """
        return Cost(float(self.epsilon))

    def variance(self, users: float) -> float:
        """The variance of the unbiased estimate of a rare key's frequency."""
        shown = self.chances()[1]
        return shown * (1 - shown) / (users * (1 - self.side_share) * self._gains()[0] ** 2)

    def counts(self, total: Ints) -> KeyCounts:
        keys = self.domain_size
        blocks = (
            total[1 : 1 + self.signs * self.keys].reshape(self.signs, -1)[:, :keys].astype(float)
        )
        trials = np.full(keys, float(self._asked(total)))
        shown = self.chances()[1]
        return KeyCounts(
            trials, blocks.sum(axis=0), blocks[0], np.zeros(keys), shown, *self._gains()
        )

    def random_reports(self, fakes: int, domain: Domain, rng: np.random.Generator) -> Ints:
        if self.variant == "unary":  # each key is shown with either sign, or not at all
            blocks = np.zeros((self.signs, self.keys), np.int64)
            _add_unary_noise(blocks, fakes, self.signs / (self.signs + 1), rng)
            return self.faked(fakes, blocks.ravel())
        # The last cell stands for every dummy.
        reports = (
            self.signs * (self.keys + self.bound) if self.variant == "response" else self.cells
        )
        among = np.minimum(np.arange(reports), self.cells - 1)
        return self.faked(fakes, scattered(fakes, among, self.cells, rng))

    def maximal_reports(
        self, fakes: int, targets: Ints, domain: Domain, rng: np.random.Generator
    ) -> Ints:
        """A response names one target with "+1". A unary report does so for all of them, and shows
        other keys at random until it has as many as an honest holder's."""
        if self.variant == "sizes":
            return self.faked(fakes, sizes.crafted(fakes, self.domain_size))
        if self.variant == "response":
            return self.faked(fakes, scattered(fakes, targets, self.cells, rng))
        others = self.keys * self.chances()[1] + self._gains()[0] * self.bound - len(targets)
        blocks = np.zeros((self.signs, self.keys), np.int64)
        blocks[0, targets] = fakes
        _add_unary_noise(blocks, fakes, max(others, 0) / max(self.keys - len(targets), 1), rng)
        return self.faked(fakes, blocks.ravel())

    def key_violations(self, total: Ints, chance: float) -> Iterator[str]:
        if self.variant == "sizes":
            yield from sizes.violations(total[1 : 1 + self.cells], self.epsilon, chance)
            return
        yield from super().key_violations(total, chance)
        # Given the pair that a user drew, a unary report's keys are shown independently.
        counts, slots = self.counts(total), 1 if self.one_hot else self.domain_size
        noise = self.domain_size * counts.base
        low, high = noise / slots, (noise + counts.gain * self.bound) / slots
        if implausible(counts.present.sum(), counts.trials[0] * slots, low, high, chance):
            yield "the reports show more or fewer keys than any data would"

    def too_noisy(self, counts: KeyCounts) -> str | None:
        advice = "the noise hides every item; --protocol sketch would do better"
        return advice if math.isfinite(self.epsilon) else None

    def losses(self, total: Ints, users: int, histogram: Histogram) -> Losses | None:
        if self.lossless:
            return None
        if not self.overflow:
            return Losses.of_histogram(self.bound, users, histogram)
        # Only the overflow's "+1" cell is read, which has half of a key's noise.
        hidden, shown = self.chances()
        base, asked = shown / self.signs, max(self._asked(total), 1)
        scale = users * self.bound / (asked * (1 - hidden) * (1 if self.one_hot else 1 - base))
        seen = int(total[self.keys])
        # At least the noise's own variance, and that of one report, as a sample may show none.
        sd = math.sqrt(max(seen * (1 - seen / asked), asked * base * (1 - base)) + 1)
        overflows = np.clip(scale * (seen - asked * base), 0, users / overflow_weight(self.bound))
        return Losses.of_overflows(self.bound, users, histogram, float(overflows), scale * sd)

    def facts(self) -> Mapping[str, Any]:
        return {} if self.variant == "sizes" else {"variant": self.variant, "max_items": self.bound}

    def _asked(self, total: Ints) -> int:
        """How many users reported on keys."""
        return int(total[0] - total[1 + self.cells :].sum())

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
