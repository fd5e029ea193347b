"""Simulated nodes. They guard nothing: their data is the experimenter's own."""

import hashlib
import json
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedfreq.arrays import Ints
from fedfreq.configs import HandshakeRequest, Offer, Opening, RoundConfig, SetUp, SumConfig
from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.node.pilot import users_in
from fedfreq.node.site import Site
from fedfreq.options import Options
from fedfreq.randomness import generator
from fedfreq.simulation.datasets import Dataset, load_dataset
from fedfreq.simulation.poisoning import Poisoning
from fedfreq.simulation.population import Part, Population
from fedfreq.summation import AGGREGATORS, Signer
from fedfreq.summation.cohort import MAX_ROSTER
from fedfreq.users import Users

_PIECE = 1 << 23  # users and pairs that are counted at once, so that no copy holds them all


@dataclass(frozen=True)
class DropoutSchedule:
    """Who drops out when, and who is in a pilot: fixed by ``key``, wherever a node runs."""

    key: str
    dropout: float = 0.0

    def leaves_at(self, node: int, set_up: SetUp) -> int | None:
        """The stage of the round that the node fails to answer, if any."""
        if not self.dropout:
            return None
        digest = hashlib.sha256(f"{self.key} dropout {node} {set_up.index}".encode()).digest()
        if int.from_bytes(digest[:6]) >= self.dropout * 2**48:
            return None
        return digest[6] % len(set_up.aggregator.server.stages)

    def users_in(self, part: str, node: int, users: Users) -> Users:
        return users_in(part, users, hashlib.sha256(f"{self.key} pilot {node}".encode()).digest())


@dataclass(eq=False)
class SimulatedSite(Site):
    node: int
    dropouts: DropoutSchedule
    users: Callable[[HandshakeRequest, Domain], Users]
    domain: Domain | None = None
    group: int = -1
    poisoning: Poisoning | None = None
    fakes: Users | None = None

    def greet(self, handshake: HandshakeRequest) -> int:
        return self.node

    def offer(self, opening: Opening) -> Offer:
        """Whatever is asked, but a roster only if nothing else will do."""
        unsigned = tuple(name for name in opening.aggregations if not AGGREGATORS[name].signed)
        return Offer(unsigned or opening.aggregations)

    def signer(self) -> Signer:
        keys, roster = _made_up_roster()
        return Signer(keys[self.node % MAX_ROSTER], roster)

    def admit(self, config: SumConfig, source: str) -> None:
        pass

    def release(self, handshake: HandshakeRequest, config: RoundConfig, domain: Domain) -> Users:
        return self.dropouts.users_in(config.part, self.node, self.users(handshake, domain))

    def vector(
        self,
        handshake: HandshakeRequest,
        config: RoundConfig,
        domain: Domain,
        rng: np.random.Generator,
    ) -> Ints:
        vector = super().vector(handshake, config, domain, rng)
        if self.poisoning and self.fakes:
            asked = self.dropouts.users_in(config.part, self.node, self.fakes)
            vector += self.poisoning.reports(config.protocol, [asked], domain, rng)
        return vector

    def drops_out(self, set_up: SetUp, stage: int) -> bool:
        return stage == self.dropouts.leaves_at(self.node, set_up)


@lru_cache(maxsize=1)
def _made_up_roster() -> tuple[list[Ed25519PrivateKey], frozenset[bytes]]:
    """The same in every process, and no secret."""
    keys = [Ed25519PrivateKey.from_private_bytes(n.to_bytes(32)) for n in range(MAX_ROSTER)]
    return keys, frozenset(key.public_key().public_bytes_raw() for key in keys)


@dataclass(frozen=True, eq=False)
class Shard:
    """Some of a simulation's nodes, with their data: all that a worker needs."""

    holdings: Part
    domain: Domain
    dropouts: DropoutSchedule
    round_of: Ints | None
    poisoning: Poisoning | None = None
    fakes: Part | None = None

    def site(self, node: int) -> SimulatedSite:
        group = -1 if self.round_of is None else int(self.round_of[node])
        return SimulatedSite(
            node,
            self.dropouts,
            lambda *_: self.holdings.users_at(node),
            self.domain,
            group,
            self.poisoning,
            self.fakes.users_at(node) if self.fakes else None,
        )


def nodes_asked(options: Options) -> int | None:
    """How many nodes the options call for, if they say."""
    return options.nodes or (options.rounds or 0) * (options.cohort_size or 0) or None


@dataclass(frozen=True, eq=False)
class Simulation:
    """A data set spread over nodes. The same data, options and key give the same one.

    The key decides who is drawn and where they sit, so it stays out of what a run releases.
    """

    data: Any
    given: Options
    key: str = field(default_factory=secrets.token_hex)

    @cached_property
    def query(self) -> str:
        return hashlib.sha256(self.key.encode()).hexdigest()[:32]

    @cached_property
    def dropouts(self) -> DropoutSchedule:
        seed = self.given.seed
        return DropoutSchedule(self.key if seed is None else str(seed), self.given.dropout)

    @cached_property
    def dataset(self) -> Dataset:
        return load_dataset(self.data, self.given, generator(self.dropouts.key, "data"))

    @cached_property
    def population(self) -> Population:
        options, rng = self.given, generator(self.dropouts.key, "nodes")
        nodes = nodes_asked(options)
        population = Population.split(self.dataset, nodes, rng, rounds=options.rounds or 1)
        if (options.rounds or 1) > population.nodes:
            raise InputError(f"{options.rounds} rounds need more than {population.nodes} nodes")
        return population

    @cached_property
    def options(self) -> Options:
        """The options given, with the bound on a node's users that a fleet would declare."""
        bound = self.given.node_users or max(self.population.largest_node, 1)
        return replace(self.given, node_users=bound)

    @cached_property
    def poisoning(self) -> Poisoning | None:
        return Poisoning.of(self.given, self.dataset.domain)

    @cached_property
    def _sides(self) -> tuple[Population, Population | None]:
        """The honest users, and those whose places fake users have taken."""
        if not self.poisoning:
            return self.population, None
        return self.population.divided(self.poisoning.share, generator(self.dropouts.key, "fakes"))

    @property
    def fakes(self) -> Population | None:
        return self._sides[1]

    def shard(self, nodes: range | None = None) -> Shard:
        def part(whole: Population) -> Part:
            return whole if nodes is None else whole.part(nodes)

        honest, fakes = self._sides
        known = self.dataset.domain, self.dropouts, honest.round_of
        return Shard(part(honest), *known, self.poisoning, fakes and part(fakes))

    def asked(self, part: str, nodes: Ints, *, fake: bool = False) -> Iterator[Users]:
        """The honest users that a round asks at the given nodes, or else the fake ones.

        They come in pieces, since gathering them may copy them.
        """
        if (side := self._sides[fake]) is None:
            return
        if part == "all":
            pieces = 1 + (len(side.users) + len(side.users.item)) * len(nodes) // (
                side.nodes * _PIECE
            )
            yield from map(side.users_of, np.array_split(np.sort(nodes), pieces))
        else:
            held = nodes[side.node_sizes[nodes] > 0].tolist()
            yield from (self.dropouts.users_in(part, n, side.users_at(n)) for n in held)

    def vector(self, config: RoundConfig, nodes: Ints, rng: np.random.Generator) -> Ints:
        """The (length,) sum of what the sites of these nodes would send, drawn at once."""
        domain = self.dataset.domain
        vector = config.encode(self.asked(config.part, nodes), domain, rng, len(nodes))
        if self.poisoning:
            fakes = self.asked(config.part, nodes, fake=True)
            vector += self.poisoning.reports(config.protocol, fakes, domain, rng)
        return vector

    def rehearse(self, config: RoundConfig) -> None:
        """Try the attack on one user. At a node, its error would pass for a dropout."""
        if self.poisoning and self.fakes:
            first = replace(self.fakes.users.between(0, min(len(self.fakes.users), 1)), count=None)
            self.poisoning.reports(config.protocol, [first], self.dataset.domain, generator(0))

    def describe(self) -> str:
        return json.dumps([self.data, self.given.as_json(), self.key])

    @staticmethod
    @lru_cache(maxsize=1)
    def described(text: str) -> "Simulation":
        data, options, key = json.loads(text)
        return Simulation(data, Options.of(options), key)
