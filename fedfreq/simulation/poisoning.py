"""Fake users in a simulation, after Cao, Jia and Gong (2021) and Wu, Cao, Jia and Gong (2022)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self, cast

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.domain import FREQUENCY, Domain
from fedfreq.errors import InputError, quoted
from fedfreq.option import entries
from fedfreq.options import Options
from fedfreq.protocols.base import Estimate, Protocol
from fedfreq.protocols.registry import load_named
from fedfreq.simulation.evaluation import Truth
from fedfreq.users import Users

Attack = Callable[[Protocol, Users, Domain, np.random.Generator, Ints], Ints]
"""Stands in for ``protocol.encode(users, domain, rng)`` for the fake users of one node.

``users`` hold the data that they would have had if honest. The last argument has the targets'
positions in the domain. The node adds the result to its honest users' vector and its noise.
"""


def random_attack(
    protocol: Protocol, users: Users, domain: Domain, rng: np.random.Generator, targets: Ints
) -> Ints:
    return protocol.random_reports(len(users), domain, rng)


def input_attack(
    protocol: Protocol, users: Users, domain: Domain, rng: np.random.Generator, targets: Ints
) -> Ints:
    """Each fake user holds one of the targets at the highest value, and reports it honestly."""
    value = np.ones(len(users)) if domain.has_values else None
    return protocol.encode(Users.one_item_each(rng.choice(targets, len(users)), value), domain, rng)


def maximal_attack(
    protocol: Protocol, users: Users, domain: Domain, rng: np.random.Generator, targets: Ints
) -> Ints:
    return protocol.maximal_reports(len(users), targets, domain, rng)


ATTACKS: dict[str, Attack] = {
    "random": random_attack,
    "input": input_attack,
    "maximal": maximal_attack,
}


@dataclass(frozen=True, eq=False)
class Poisoning:
    """The attack of this ``name``, by a ``share`` of all users, for the (targets,) items."""

    name: str
    share: float
    targets: Ints

    @classmethod
    def of(cls, options: Options, domain: Domain) -> Self | None:
        name, share, targets = options.attack, options.attackers, options.targets
        if name is None and not share and targets is None:
            return None
        if name is None or share is None or targets is None:
            raise InputError("an attack needs all three of --attack, --attackers and --targets")
        if not domain.listed:
            raise InputError("--attack needs a list of items: give --domain FILE, or --domain data")
        if domain.breakdown or domain.statistic != FREQUENCY:
            raise InputError("--attack cannot be simulated with --by or --statistic")
        _attack_named(name)
        return cls(name, share, _positions(targets, domain))

    @property
    def by_user(self) -> bool:
        """Each fake user sends one well-formed report, so many nodes' can be drawn at once."""
        return self.name in ATTACKS

    def reports(
        self, protocol: Protocol, fakes: Iterable[Users], domain: Domain, rng: np.random.Generator
    ) -> Ints:
        """The (length,) vector that the fake users add. Both engines get it from here."""
        attack, vector = _attack_named(self.name), np.zeros(protocol.length, np.int64)
        for batch in chain.from_iterable(group.batches() for group in fakes):
            try:
                part = np.asarray(attack(protocol, batch, domain, rng, self.targets))
            except NotImplementedError:
                raise InputError(
                    f"{type(protocol).__name__} does not define the reports of --attack "
                    f"{self.name}: add that method to it, or use --attack input"
                ) from None
            if part.shape != vector.shape or part.dtype.kind not in "iu":
                raise InputError(f"--attack {self.name} must return {len(vector):,} integers")
            vector += part.astype(np.int64)
        return vector

    def gains(self, estimate: Estimate, honest: Truth) -> dict[str, float | None]:
        """The estimates less the honest users' truth, summed over the targets.

        Means are scaled to [-1, 1]. A target without honest values counts from the middle, 0.
        """

        def gain(guess: Any, true: Any) -> float | None:
            if guess is None or true is None:
                return None
            return float((guess - np.nan_to_num(true))[self.targets].sum())

        return {
            "gain_frequency": gain(estimate.frequency, honest.frequency),
            "gain_mean": gain(estimate.mean, honest.mean),
        }


def _attack_named(name: str) -> Attack:
    found = ATTACKS.get(name) or load_named("attack", name, list(ATTACKS))
    if not callable(found):
        raise InputError(f"--attack {name} is not a function")
    return cast(Attack, found)


def _positions(targets: str, domain: Domain) -> Ints:
    if not (wanted := entries(targets)):
        raise InputError("--targets takes one or more items, with commas between them")
    places = domain.matcher.match(wanted)[0]
    for at in np.flatnonzero(places < 0):
        raise InputError(f"the target {quoted(wanted[at])} is not in the domain")
    return np.unique(places)
