"""PrivKV (Ye, Hu, Meng and Zheng, 2019): each user answers about one key, drawn at random."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from fedfreq.arrays import Bools, Floats, Ints
from fedfreq.domain import Domain
from fedfreq.option import Option
from fedfreq.protocols.base import (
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
from fedfreq.protocols.local.counts import KeyCounts, KeyValueProtocol, ratio, scattered
from fedfreq.protocols.local.reports import Reports
from fedfreq.protocols.local.response import flip_odds
from fedfreq.protocols.local.side import side_share
from fedfreq.protocols.workload import Workload
from fedfreq.users import Users

# Shrinks a budget by more than rounding can add to it.
ROUND_DOWN = 1 - 1e-12
EM_TOLERANCE = 1e-4
_MANY_KEYS = 20  # from here PCKV has less noise than PrivKV, at a bound of a few items


@dataclass(frozen=True)
class PrivKV(KeyValueProtocol):
    """The reports are "absent", "+1" and "-1", each in a block with a cell for every key.

    Presence is told by randomised response at ``key_epsilon``, and the sign of the rounded value
    at ``value_epsilon``. Where that is 0 no sign is sent, and the last block is left out.
    ``budget`` only names the split.
    """

    options: ClassVar = {
        "budget": Option(str, "tight", "How PrivKV splits epsilon.", choices=("tight", "paper"))
    }

    key_epsilon: float
    value_epsilon: float
    budget: str = "tight"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.key_epsilon >= 0 and self.value_epsilon >= 0):
            raise ValueError("an epsilon is 0 or more")

    @classmethod
    def next_round(cls, setting: Setting, past: Sequence[RoundSum[Self]]) -> Ask[Self] | None:
        if len(past) >= setting.cohorts:
            return None
        if past:
            return Ask(past[-1].protocol, len(past))
        options, domain = setting.options, setting.domain
        epsilons = split(options.epsilon, options.budget, domain.has_values)
        aside = side_share(options.epsilon, domain.has_values)
        return Ask(cls(len(domain), *epsilons, options.budget, side_share=aside), 0)

    @classmethod
    def estimators(cls) -> Mapping[str, Estimator]:
        from fedfreq.protocols.local.bayes import bayes

        return {"bayes": bayes, "mle": mle, "em": em}

    @classmethod
    def propose(
        cls, setting: Setting, workload: Workload, fits: Callable[[Protocol], bool]
    ) -> Proposal | None:
        ask = cls.next_round(setting, [])
        if not (ask and fits(ask.protocol)):
            return None
        return ask.protocol.proposal(
            workload, workload.users / len(setting.domain), "one key a user"
        )

    @property
    def cells(self) -> int:
        return (3 if self.value_epsilon else 2) * self.domain_size

    @property
    def one_hot(self) -> bool:
        return True

    @cached_property
    def dummy_values(self) -> Floats:
        """(keys,) the value that a user who lacks the key answers with."""
        return np.broadcast_to(0.0, self.domain_size)

    def reports(self, users: Users, asked: Bools, rng: np.random.Generator) -> Ints:
        # Each flip is drawn as `uniform < chance`, so rounding can only make it likelier.
        size = len(users)
        key = rng.integers(self.domain_size, size=size)
        holders, pairs = _find(users, key)
        present = rng.random(size) < flip_probability(self.key_epsilon)
        present[holders] ^= True
        block = present.astype(np.int64)
        if self.value_epsilon:
            value = self.dummy_values[key]
            value[holders] = 0.0 if users.value is None else users.value[pairs]
            minus = rng.uniform(-1, 1, size) >= value
            minus ^= rng.random(size) < flip_probability(self.value_epsilon)
            block += present & minus
        return np.bincount((block * self.domain_size + key)[asked], minlength=self.cells)

    def cost(self, delta: float, adjacency: str) -> Cost:
        """The largest log ratio of two users' chances of one report. This is the privacy argument.

        The key is drawn without looking at the data. Given the key, with p and q the chances of
        keeping and flipping, "absent" has the chance q1 or p1. A sign has a chance from p1 q2 to
        p1 p2 for a holder, and q1 (1 +- dummy (p2 - q2)) / 2 for anyone else. So the largest ratios
        are between two holders, p2 / q2, and between a holder and the rarer sign of a dummy value.

        A user who answers the side question does so at this same loss, and sends nothing else.
        """
        dummy = float(np.abs(self.dummy_values).max())
        against_dummy = self.key_epsilon + _sign_loss(self.value_epsilon, dummy)
        return Cost(float(max(self.value_epsilon, against_dummy)))

    def counts(self, total: Ints) -> KeyCounts:
        blocks = total[1 : 1 + self.cells].reshape(-1, self.domain_size).astype(float)
        flip, sign_kept = flip_probability(self.key_epsilon), math.tanh(self.value_epsilon / 2)
        return KeyCounts(
            trials=blocks.sum(axis=0),
            present=blocks[1:].sum(axis=0),
            plus=blocks[1],
            dummy=flip * sign_kept * self.dummy_values,
            base=flip,
            gain=1 - 2 * flip,
            sign_gain=(1 - flip) * sign_kept,
        )

    def random_reports(self, fakes: int, domain: Domain, rng: np.random.Generator) -> Ints:
        return self.faked(fakes, scattered(fakes, np.arange(self.cells), self.cells, rng))

    def maximal_reports(
        self, fakes: int, targets: Ints, domain: Domain, rng: np.random.Generator
    ) -> Ints:
        """Each fake user picks a target in place of a random key, and answers "+1"."""
        return self.faked(fakes, scattered(fakes, self.domain_size + targets, self.cells, rng))

    def key_violations(self, total: Ints, chance: float) -> Iterator[str]:
        yield from super().key_violations(total, chance)
        counts, each = self.counts(total), 1 / self.domain_size
        if implausible(counts.trials, counts.trials.sum(), each, each, chance):
            yield "the keys were not drawn at random"
        flip = flip_probability(self.value_epsilon)
        if self.value_epsilon and implausible(counts.plus, counts.present, flip, 1 - flip, chance):
            yield "a key's signs agree more than their noise allows"

    def too_noisy(self, counts: KeyCounts) -> str | None:
        each = counts.trials.mean()
        reports = f"about {each:,.0f} reports" if each >= 1.5 else "a report or none"
        advice = f"with {reports} an item, noise hides them; --protocol sketch would do better"
        pckv = ", and so would --protocol pckv if each user holds few of the items"
        return advice + pckv * (self.domain_size > _MANY_KEYS)

    def facts(self) -> Mapping[str, Any]:
        return {"budget": self.budget}


def split(
    epsilon: float, budget: str, values: bool, value_share: float = 0.5
) -> tuple[float, float]:
    """The key's and the value's epsilon in a round whose dummy values have mean 0.

    The paper gives half of ``epsilon`` to the key and ``value_share`` of it to the value, and
    counts the sum of the two. The true loss is less. The tight split doubles the value's part, and
    raises the key's until the loss is that sum.
    """
    if not values:
        return epsilon, 0.0
    if budget == "paper" or math.isinf(epsilon):
        return epsilon / 2, epsilon * value_share
    value_epsilon = 2 * value_share * epsilon
    allowed = (0.5 + value_share) * epsilon * ROUND_DOWN
    return allowed - _sign_loss(value_epsilon, 0.0), value_epsilon


def frequency_variance(
    users: float, keys: int, epsilon: float, budget: str = "tight", values: bool = True
) -> float:
    """The variance of the unbiased estimate of a rare key's frequency."""
    flip = flip_probability(split(epsilon, budget, values)[0])
    return (
        keys / (users * (1 - side_share(epsilon, values))) * flip * (1 - flip) / (1 - 2 * flip) ** 2
    )


def flip_probability(epsilon: float) -> float:
    """1 / (1 + e^epsilon), in a form that cannot overflow."""
    return flip_odds(epsilon) / (1 + flip_odds(epsilon))


def _sign_loss(value_epsilon: float, dummy: float) -> float:
    """The log of a holder's best chance of a sign, p2, over a dummy value's worst."""
    if dummy == 1:
        return value_epsilon
    if value_epsilon < 1:  # the same, without the cancellation
        return -math.log1p((1 + dummy) / 2 * math.expm1(-value_epsilon))
    return -math.log((1 - dummy + (1 + dummy) * math.exp(-value_epsilon)) / 2)


def _find(users: Users, key: Ints) -> tuple[Ints, Ints]:
    """The users who hold their entry of the (users,) ``key``, and where those pairs are."""
    if not len(users.item):
        return key[:0], key[:0]
    # A binary search in every user's sorted items at once, for the last one at or below the key.
    place, last = users.start[:-1], users.start[1:] - 1
    for power in reversed(range(int(users.sizes.max() - 1).bit_length())):
        probe = np.minimum(place + (1 << power), last)
        place = np.where(users.item[probe] <= key, probe, place)
    holders = np.flatnonzero((users.item.take(place, mode="clip") == key) & (users.sizes > 0))
    return holders, place[holders]


def present_mean(protocol: PrivKV, counts: KeyCounts) -> Floats:
    """(keys,) the mean value of the reports that show the key, dummy values among them."""
    sign_kept = math.tanh(protocol.value_epsilon / 2)
    return ratio(
        counts.plus - counts.minus, sign_kept * counts.present, protocol.dummy_values
    ).clip(-1, 1)


def mle(sums: Sequence[RoundSum[PrivKV]], domain: Domain) -> Estimate:
    reports = Reports.of(sums)
    protocol, counts = reports.passes[0]
    return reports.estimate(counts.frequency().clip(0, 1), present_mean(protocol, counts))


def em(sums: Sequence[RoundSum[PrivKV]], domain: Domain) -> Estimate:
    """The four-state EM of Horigome, Kikuchi and Yu (2023). Each key stops once it settles."""
    reports = Reports.of(sums)
    protocol, counts = reports.passes[0]
    seen = np.stack((counts.plus, counts.minus, counts.trials - counts.present), axis=1)
    seen, kind = np.unique(seen, axis=0, return_inverse=True)
    table = em_table(protocol)
    states = np.full((len(seen), 4), 0.25)
    moving = np.flatnonzero(seen.any(axis=1))
    shares, current = seen[moving] / seen[moving].sum(axis=1, keepdims=True), states[moving]
    while len(moving):
        previous, current = current, em_step(current, shares, table)
        going = np.abs(current - previous).max(axis=1) > EM_TOLERANCE
        if not going.all():
            states[moving] = current
            moving, shares, current = moving[going], shares[going], current[going]
    plus, minus = states[kind.ravel(), :2].T
    return reports.estimate((plus + minus).clip(0, 1), ratio(plus - minus, plus + minus))


def em_table(protocol: PrivKV) -> Floats:
    """(4, 3) chances of +1, -1 and absent, from: held +1, held -1, not held +1, not held -1."""
    q1, q2 = flip_probability(protocol.key_epsilon), flip_probability(protocol.value_epsilon)
    p1, p2 = 1 - q1, 1 - q2
    held = [[p1 * p2, p1 * q2, q1], [p1 * q2, p1 * p2, q1]]
    return np.array([*held, [q1 * p2, q1 * q2, p1], [q1 * q2, q1 * p2, p1]])


def em_step(states: Floats, shares: Floats, table: Floats) -> Floats:
    """One Bayes update of the (keys, 4) states, given the (keys, 3) shares of the outputs."""
    return states * (ratio(shares, states @ table) @ table.T)
