"""Simulated nodes. They guard nothing: their data is the experimenter's own."""

from __future__ import annotations

import hashlib
import json
import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import Context

from fedfreq.arrays import Ints
from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.node.pilot import users_in
from fedfreq.node.site import Site
from fedfreq.options import Options
from fedfreq.randomness import generator
from fedfreq.terms import Hello, RoundTerms, SumTerms
from fedfreq.users import Users

if TYPE_CHECKING:
    from fedfreq.data.datasets import Dataset
    from fedfreq.data.population import Part, Population


@dataclass(frozen=True)
class Fate:
    """Who drops out when, and who is in a pilot: fixed by ``key``, wherever a node runs."""

    key: str
    dropout: float = 0.0

    def leaves_at(self, node: int, index: int, secure: bool) -> int | None:
        """The stage of round ``index`` that the node fails to answer, if any."""
        if not self.dropout:
            return None
        digest = hashlib.sha256(f"{self.key} dropout {node} {index}".encode()).digest()
        if int.from_bytes(digest[:6]) >= self.dropout * 2**48:
            return None
        return digest[6] % 4 if secure else 0

    def users_in(self, part: str, node: int, users: Users) -> Users:
        return users_in(part, users, hashlib.sha256(f"{self.key} pilot {node}".encode()).digest())


@dataclass(eq=False)
class SimulatedSite(Site):
    node: int
    fate: Fate
    users: Callable[[Hello, Domain], Users]
    domain: Domain | None = None
    group: int = -1

    def greet(self, hello: Hello) -> int:
        return self.node

    def admit(self, terms: SumTerms, table: str) -> None:
        pass

    def release(self, hello: Hello, terms: RoundTerms, domain: Domain) -> Users:
        return self.fate.users_in(terms.part, self.node, self.users(hello, domain))

    def drops_out(self, terms: SumTerms, stage: int) -> bool:
        return isinstance(terms, RoundTerms) and stage == self.fate.leaves_at(
            self.node, terms.index, terms.secure
        )


@dataclass(frozen=True, eq=False)
class Fleet:
    """Some of a simulation's nodes, with their data: all that a worker needs."""

    holdings: Part
    domain: Domain
    fate: Fate
    round_of: Ints | None

    def site(self, node: int) -> SimulatedSite:
        group = -1 if self.round_of is None else int(self.round_of[node])
        return SimulatedSite(
            node, self.fate, lambda *_: self.holdings.users_at(node), self.domain, group
        )


@dataclass(frozen=True, eq=False)
class World:
    """A data set spread over nodes. The same data, options and key give the same world.

    The key decides who is drawn and where they sit, so it stays out of what a run releases.
    """

    data: Any
    given: Options
    key: str = field(default_factory=secrets.token_hex)

    @cached_property
    def query(self) -> str:
        return hashlib.sha256(self.key.encode()).hexdigest()[:32]

    @cached_property
    def fate(self) -> Fate:
        seed = self.given.seed
        return Fate(self.key if seed is None else str(seed), self.given.dropout)

    @cached_property
    def dataset(self) -> Dataset:
        from fedfreq.data.datasets import load_dataset

        return load_dataset(self.data, self.given, generator(self.fate.key, "data"))

    @cached_property
    def population(self) -> Population:
        from fedfreq.data.population import Population

        options, rng = self.given, generator(self.fate.key, "nodes")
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

    def fleet(self, nodes: range | None = None) -> Fleet:
        holdings = self.population if nodes is None else self.population.part(nodes)
        return Fleet(holdings, self.dataset.domain, self.fate, self.population.round_of)

    def asked(self, part: str, nodes: Ints) -> list[Users]:
        """The users that a round asks at the given nodes."""
        if part == "all":
            return [self.population.users_of(np.sort(nodes))]
        return [self.fate.users_in(part, n, self.population.users_at(n)) for n in nodes.tolist()]

    def describe(self) -> str:
        return json.dumps([self.data, self.given.as_json(), self.key])

    @staticmethod
    @lru_cache(maxsize=1)
    def described(text: str) -> World:
        data, options, key = json.loads(text)
        return World(data, Options.of(options), key)


@dataclass
class HostedContext(Context):
    """The context of a node on fedfreq's own grids, which hand it its site."""

    site: Site | None = None


def in_flower_simulation(context: Context) -> bool:
    """Whether this is one of the Ray actors of Flower's simulation runtime.

    A partition id proves nothing, since SuperNodes are often given one too, and nothing that the
    server sends may decide this.
    """
    if "flwr.simulation.ray_transport.ray_actor" not in sys.modules:
        return False
    import ray

    return (
        "partition-id" in context.node_config
        and ray.is_initialized()
        and ray.get_runtime_context().worker.mode == ray.WORKER_MODE
    )
