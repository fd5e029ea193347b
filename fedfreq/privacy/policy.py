"""The limits that a node's operator sets. Nothing that the server sends can change them."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from fedfreq.configs import HandshakeRequest, RoundConfig, SumConfig, build
from fedfreq.errors import InputError, RefusedError
from fedfreq.options import MAX_NODES
from fedfreq.privacy.budget import Limits
from fedfreq.protocols.base import Cost
from fedfreq.protocols.registry import BUILT_IN


@dataclass(frozen=True)
class Policy:
    """Set by `--node-config`, with hyphens for the underscores."""

    max_epsilon: float = 2.0
    max_delta: float = 1e-5
    total_epsilon: float = 8.0
    total_delta: float = 1e-4
    budget_days: float = 0.0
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

    def check_query(self, handshake: HandshakeRequest) -> None:
        """Only a local protocol promises a delta of 0. `check` does not rely on the promise."""
        self._require(
            handshake.adjacency == "add-remove", "replace" if handshake.delta else "local"
        )

    def check(self, config: SumConfig) -> None:
        """Refuse a round whose guarantee would rest on more than this node grants."""
        if isinstance(config, RoundConfig):
            if config.name not in (*BUILT_IN, *self.allow_protocols.split()):
                raise RefusedError("this protocol needs allow-protocols in the node's config")
            self._require(config.seed is None, "seeded")
            if config.protocol.local:
                self._require(False, "local")
                return
            # Its price under replacement says nothing of the noise on the number of users.
            self._require(config.adjacency == "add-remove", "replace")
            self._require(not config.central, "central")
        # The larger the cohort that the server claims, the smaller this node's share of the noise.
        if not self.min_cohort <= (size := config.cohort.size) <= self.max_cohort:
            raise RefusedError(
                f"a cohort has {size} nodes, where this node's min-cohort is {self.min_cohort} "
                f"and its max-cohort {self.max_cohort}"
            )
        self._require(config.aggregator.hides_vectors, "unmasked")
        config.aggregator.check(config.cohort, self.min_cohort, self.min_colluders)

    def _require(self, holds: bool, otherwise: str) -> None:
        if not holds and not getattr(self, f"allow_{otherwise}"):
            raise RefusedError(f"a {otherwise} query needs allow-{otherwise} in the node's config")


def _resembles(key: str, name: str) -> bool:
    """A slip, or a shorter or longer form: max_epsilom, max_eps, min_cohort_size."""
    begins_alike = min(len(key), len(name)) > name.index("_") + 3 and (
        name.startswith(key) or key.startswith(name)
    )
    return begins_alike or difflib.SequenceMatcher(None, key, name).ratio() >= 0.88
