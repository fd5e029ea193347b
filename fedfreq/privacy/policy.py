"""The limits that a node's operator sets. Nothing that the server sends can change them."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from fedfreq.errors import InputError, RefusedError
from fedfreq.protocols.base import Cost
from fedfreq.protocols.registry import BUILT_IN
from fedfreq.summation import check_cohort
from fedfreq.terms import RoundTerms, SumTerms, build


@dataclass(frozen=True)
class Policy:
    """Set by `--node-config`, with hyphens for the underscores."""

    max_epsilon: float = 2.0
    max_delta: float = 1e-5
    total_epsilon: float = 8.0
    total_delta: float = 1e-4
    min_cohort: int = 3
    min_colluders: float = 0.05
    allow_seeded: bool = False
    allow_noiseless: bool = False
    allow_central: bool = False
    allow_unmasked: bool = False
    allow_protocols: str = ""

    @classmethod
    def of(cls, node_config: Mapping[str, Any]) -> Self:
        """Other keys are left to the app, but a near miss must not leave a default in force."""
        names = [field.name for field in fields(cls)]
        given = {key.replace("-", "_"): value for key, value in node_config.items()}
        for key in given.keys() - names:
            for close in difflib.get_close_matches(key, names, 1, 0.88):
                raise InputError(f"node config: is {key!r} meant to be {close.replace('_', '-')}?")
        try:
            return build(cls, {name: given[name] for name in names if name in given})
        except TypeError as error:
            raise InputError(f"node config: a limit has the wrong type ({error})") from error

    @property
    def query_limit(self) -> Cost:
        return Cost(self.max_epsilon, self.max_delta)

    @property
    def total_limit(self) -> Cost:
        return Cost(self.total_epsilon, self.total_delta)

    def check(self, terms: SumTerms) -> None:
        """Refuse a round whose guarantee would rest on more than this node grants."""
        if isinstance(terms, RoundTerms):
            if terms.name not in (*BUILT_IN, *self.allow_protocols.split()):
                raise RefusedError("this protocol needs allow-protocols in the node's config")
            self._require(terms.seed is None, "seeded")
            self.check_noise(terms.cost("replace").epsilon)
            if terms.protocol.local:
                return
            self._require(not terms.central, "central")
        if terms.cohort.size < self.min_cohort:
            raise RefusedError(f"this node's min-cohort is {self.min_cohort}")
        self._require(terms.secure, "unmasked")
        if not self.allow_unmasked:
            check_cohort(terms.cohort, self.min_cohort, self.min_colluders)

    def check_noise(self, epsilon: float) -> None:
        self._require(0 <= epsilon < math.inf, "noiseless")

    def _require(self, holds: bool, otherwise: str) -> None:
        if not holds and not getattr(self, f"allow_{otherwise}"):
            raise RefusedError(f"a {otherwise} query needs allow-{otherwise} in the node's config")
