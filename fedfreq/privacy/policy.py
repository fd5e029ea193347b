"""The limits that a node's operator sets. Nothing that the server sends can change them."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from fedfreq.configs import HandshakeRequest, Offer, Opening, RoundConfig, SumConfig, build
from fedfreq.errors import InputError, RefusedError
from fedfreq.options import MAX_NODES
from fedfreq.privacy.budget import Limits
from fedfreq.protocols.base import Cost
from fedfreq.protocols.registry import BUILT_IN, protocol_named
from fedfreq.summation import AGGREGATORS, Floors


@dataclass(frozen=True)
class Policy:
    """Set by `--node-config`, with hyphens for the underscores."""

    max_epsilon: float = 2.0
    max_delta: float = 1e-5
    total_epsilon: float = 8.0
    total_delta: float = 1e-4
    budget_days: float = 0.0
    roster: str = ""
    trust_server: bool = False
    min_cohort: int = 3
    max_cohort: int = MAX_NODES
    min_colluders: float = 0.05
    allow_local: bool = False
    allow_replace: bool = False
    allow_seeded: bool = False
    allow_noiseless: bool = False
    allow_central: bool = False
    allow_unmasked: bool = False
    allow_protocols: str = ""

    def __post_init__(self) -> None:
        if self.budget_days < 0:
            raise InputError("node config: budget-days is a number of days, or 0 for no end")

    @classmethod
    def of(cls, node_config: Mapping[str, Any]) -> Self:
        """Other keys are left to the app, but a near miss must not leave a default in force."""
        names = [field.name for field in fields(cls)]
        given = {key.replace("-", "_"): value for key, value in node_config.items()}
        for key in given.keys() - names:
            for close in (name for name in names if _resembles(key, name)):
                raise InputError(f"node config: is {key!r} meant to be {close.replace('_', '-')}?")
        try:
            return build(cls, {name: given[name] for name in names if name in given})
        except TypeError as error:
            raise InputError(f"node config: a limit has the wrong type ({error})") from error

    @property
    def limits(self) -> Limits:
        query, total = (
            Cost(self.max_epsilon, self.max_delta),
            Cost(self.total_epsilon, self.total_delta),
        )
        return Limits(query, total, self.allow_noiseless, self.budget_days)

    def offer(self, opening: Opening, roster: int) -> Offer:
        """Refuse now what `check` would refuse later. `check` does not rely on this."""
        exact = False
        if isinstance(opening, HandshakeRequest):
            local = self._is_local(opening.name, opening.seeded)
            exact = self._is_exact(local, opening.adjacency, opening.central, opening.epsilon)
            if local and not exact:
                return Offer(self._accepted(opening.aggregations, local=True))
        return Offer(self._accepted(opening.aggregations, exact), self._floors(roster))

    def check(self, config: SumConfig, roster: int) -> None:
        """Refuse a round whose guarantee would rest on more than this node grants."""
        exact = False
        if isinstance(config, RoundConfig):
            local = self._is_local(config.name, config.seed is not None)
            epsilon = config.cost("replace" if local else config.adjacency).epsilon
            exact = self._is_exact(local, config.adjacency, config.central, epsilon)
            # A local report needs no masks and no peers only because of the noise that is in it.
            if local and not exact:
                return
        self._accepted((config.aggregation,), exact)
        config.aggregator.check(config.cohort, self._floors(roster))

    def _is_local(self, protocol: str, seeded: bool) -> bool:
        """Whether an allowed protocol's reports are private by themselves, if they are noised."""
        if protocol not in (*BUILT_IN, *self.allow_protocols.split()):
            raise RefusedError("this protocol needs allow-protocols in the node's config")
        self._require(not seeded, "seeded")
        self._require(not (local := protocol_named(protocol).local), "local")
        return local

    def _is_exact(self, local: bool, adjacency: str, central: bool, epsilon: float) -> bool:
        """Whether an allowed round is one to which the node adds no noise."""
        # A price under replacement says nothing of the noise on the number of users.
        self._require(local or adjacency == "add-remove", "replace")
        self._require(not central, "central")
        self._require(math.isfinite(epsilon), "noiseless")
        return central or not math.isfinite(epsilon)

    def _accepted(
        self, asked: tuple[str, ...], exact: bool = False, local: bool = False
    ) -> tuple[str, ...]:
        """Allowing exact sums already trusts the server, unless a roster says whom to sum with."""
        granted = {
            "roster": bool(self.roster),
            "trust-server": local or self.trust_server or (exact and not self.roster),
            "allow-unmasked": local or self.allow_unmasked,
        }
        unaided = "allow-unmasked" if exact else None  # no noise leaves a vector bare
        needs = {name: AGGREGATORS[name].needs or unaided for name in asked}
        if accepted := tuple(name for name, key in needs.items() if key is None or granted[key]):
            return accepted
        keys = " or ".join(filter(None, needs.values()))
        raise RefusedError(f"this request needs {keys} in the node's config")

    def _floors(self, roster: int) -> Floors:
        return Floors(self.min_cohort, self.max_cohort, self.min_colluders, roster)

    def _require(self, holds: bool, otherwise: str) -> None:
        if not holds and not getattr(self, f"allow_{otherwise}"):
            raise RefusedError(f"a {otherwise} query needs allow-{otherwise} in the node's config")


def _resembles(key: str, name: str) -> bool:
    """A slip, or a shorter or longer form: max_epsilom, max_eps, min_cohort_size."""
    begins_alike = min(len(key), len(name)) > len(name.partition("_")[0]) + 3 and (
        name.startswith(key) or key.startswith(name)
    )
    return begins_alike or difflib.SequenceMatcher(None, key, name).ratio() >= 0.88
