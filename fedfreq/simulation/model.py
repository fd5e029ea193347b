"""Simulated nodes. They guard nothing: their data is the experimenter's own."""

import hashlib
import json
import secrets
from collections.abc import Callable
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
from fedfreq.simulation.population import Part, Population
from fedfreq.summation import AGGREGATORS, Signer
from fedfreq.summation.cohort import MAX_ROSTER
from fedfreq.users import Users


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

    def greet(self, handshake: HandshakeRequest) -> int:
        return self.node

    def offer(self, opening: Opening) -> Offer:
        """Whatever is asked, but a roster only if nothing else will do."""
        unsigned = tuple(name for name in opening.aggregations if not AGGREGATORS[name].signed)
        return Offer(unsigned or opening.aggregations)

    def signer(self) -> Signer:
        keys, roster = _made_up_roster()
        return Signer(keys[self.node % MAX_ROSTER], roster)

    def admit(self, config: SumConfig, table: str) -> None:
        pass

    def release(self, handshake: HandshakeRequest, config: RoundConfig, domain: Domain) -> Users:
        return self.dropouts.users_in(config.part, self.node, self.users(handshake, domain))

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

    def site(self, node: int) -> SimulatedSite:
        group = -1 if self.round_of is None else int(self.round_of[node])
        return SimulatedSite(
            node, self.dropouts, lambda *_: self.holdings.users_at(node), self.domain, group
        )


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
        nodes = options.nodes or (options.rounds or 0) * (options.cohort_size or 0) or None
        population = Population.split(self.dataset, nodes, rng, rounds=options.rounds or 1)
        if (options.rounds or 1) > population.nodes:
            raise InputError(f"{options.rounds} rounds need more than {population.nodes} nodes")
        return population

    @cached_property
    def options(self) -> Options:
        """The options given, with the bound on a node's users that a fleet would declare."""
        bound = self.given.node_users or max(self.population.largest_node, 1)
        return replace(self.given, node_users=bound)

    def shard(self, nodes: range | None = None) -> Shard:
        holdings = self.population if nodes is None else self.population.part(nodes)
        return Shard(holdings, self.dataset.domain, self.dropouts, self.population.round_of)

    def asked(self, part: str, nodes: Ints) -> list[Users]:
        """The users that a round asks at the given nodes."""
        if part == "all":
            return [self.population.users_of(np.sort(nodes))]
        return [
            self.dropouts.users_in(part, n, self.population.users_at(n)) for n in nodes.tolist()
        ]

    def describe(self) -> str:
        return json.dumps([self.data, self.given.as_json(), self.key])

    @staticmethod
    @lru_cache(maxsize=1)
    def described(text: str) -> "Simulation":
        data, options, key = json.loads(text)
        return Simulation(data, Options.of(options), key)
