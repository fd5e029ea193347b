"""The server's side of one query, without transport: what to ask next, and what came back."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.configs import RoundConfig, field_values
from fedfreq.domain import Domain
from fedfreq.errors import RoundFailedError
from fedfreq.options import Options
from fedfreq.privacy.noise import skellam
from fedfreq.protocols.base import PILOT, Protocol, RoundSum, Setting
from fedfreq.protocols.registry import protocol_named
from fedfreq.randomness import generator
from fedfreq.summation import Cohort

from . import cohorts


def _empty() -> Ints:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class Round:
    """One round, before or after it ran.

    asked:   nodes may have paid for it, so it must never run again
    counted: (nodes,) labels of the nodes in ``total``
    upload, download: bytes, summed over the counted nodes
    asked_before: how many earlier rounds were for the same cohort
    missing: Flower's ids of the nodes that were asked, and are not in ``total``
    """

    config: RoundConfig
    cohort: int
    asked: bool = False
    failure: str = ""
    total: Ints = field(default_factory=_empty)
    counted: Ints = field(default_factory=_empty)
    upload: int = 0
    download: int = 0
    asked_before: int = 0
    missing: Sequence[int] = ()

    @cached_property
    def sum(self) -> RoundSum[Any]:
        inflation = 1.0 if self.config.central else len(self.counted) / self.config.cohort.honest
        return RoundSum(self.config.protocol, self.cohort, self.total, inflation)

    @property
    def name(self) -> str:
        again = f" (pass {self.asked_before + 1})" if self.asked_before else ""
        return "the pilot" if self.cohort == PILOT else f"round {self.cohort + 1}{again}"

    def failed(self, reason: str, asked: bool) -> "Round":
        return replace(self, asked=asked, failure=reason)

    def summed(self, total: Ints, counted: Ints, upload: int, download: int) -> "Round":
        """The round with its sum: noised if that is central, and only then checked for wrapping."""
        config = self.config
        if config.central and (variance := config.protocol.noise()) is not None:
            total = total + skellam(variance, generator(config.seed, "central", config.index))
        try:
            inflation = cohorts.most_inflation(config.cohort, config.central)
            total = cohorts.unwrapped(total, config.protocol, config.layout, inflation)
        except RoundFailedError as error:
            return self.failed(str(error), asked=True)
        return replace(
            self, asked=True, total=total, counted=counted, upload=upload, download=download
        )


def nodes_in(rounds: Iterable[Round]) -> Ints:
    """The labels of the nodes that any of the rounds counted, each once and in order."""
    return np.unique(np.concatenate([_empty(), *(past.counted for past in rounds)]))


@dataclass(eq=False)
class Query:
    """``cohorts`` maps 0, 1, ... and perhaps PILOT to node labels.

    ``about`` holds what the caller knows of the data: `single_item`, `public_domain`, and anything
    else that must be the same when the query resumes.
    """

    id: str
    options: Options
    domain: Domain
    about: Mapping[str, Any]
    cohorts: dict[int, Ints]
    pilot_takes_users: bool = False
    rounds: list[Round] = field(default_factory=list)

    @classmethod
    def plan(
        cls,
        query_id: str,
        options: Options,
        domain: Domain,
        groups: Mapping[int, int],
        about: Mapping[str, Any],
    ) -> Self:
        """Form the cohorts from the labels in ``groups``. Impossible settings fail here."""
        rng = generator(query_id if options.seed is None else options.seed, "cohorts")
        main = cohorts.split(groups, options, rng)
        query = cls(query_id, options, domain, about, dict(enumerate(main)))
        if query.protocol.wants_pilot(query.setting):
            apart = cohorts.set_aside_pilot(main, options)
            pilot, main = apart or (np.concatenate(main), main)
            pseudonyms = {PILOT: pilot, **dict(enumerate(main))}
            query = cls(query_id, options, domain, about, pseudonyms, pilot_takes_users=not apart)
        for size in {len(pseudonyms) for pseudonyms in query.cohorts.values()}:
            query._threat_model(size)
        return query

    @cached_property
    def protocol(self) -> type[Protocol]:
        return protocol_named(self.options.protocol)

    @property
    def adjacency(self) -> str:
        return "replace" if self.protocol.local else self.options.adjacency

    @property
    def central(self) -> bool:
        return self.options.noise == "central" and not self.protocol.local

    @cached_property
    def setting(self) -> Setting:
        seed = self.id if self.options.seed is None else self.options.seed
        return Setting(
            self.options,
            self.domain,
            cohorts=len(self.cohorts) - (PILOT in self.cohorts),
            salt=int(generator(seed, "salt").integers(2**63)),
            variance_inflation=cohorts.most_inflation(
                self._threat_model(len(self.cohorts[0])), self.central
            ),
            single_item=bool(self.about.get("single_item")),
        )

    def next_round(self) -> Round | None:
        ask = self.protocol.next_round(self.setting, [past.sum for past in self.rounds])
        if ask is None:
            return None
        options, cohort = self.options, self._threat_model(len(self.cohorts[ask.cohort]))
        bound = options.node_users and options.node_users * cohort.size
        part = "pilot" if ask.cohort == PILOT else "rest"
        config = RoundConfig(
            query=self.id,
            cohort=cohort,
            layout=cohorts.layout_for(
                ask.protocol, bound, cohorts.most_inflation(cohort, self.central)
            ),
            secure=options.aggregation == "secure",
            index=len(self.rounds),
            name=options.protocol,
            parameters=field_values(ask.protocol),
            part=part if self.pilot_takes_users else "all",
            central=self.central,
            delta=options.delta,
            adjacency=self.adjacency,
            seed=options.seed,
        )
        return Round(
            config, ask.cohort, asked_before=sum(p.cohort == ask.cohort for p in self.rounds)
        )

    def spent(self) -> tuple[float, float]:
        """Epsilon and delta. Cohorts hold different users; the rounds of one cohort add up."""
        totals = {cohort: np.zeros(2) for cohort in self.cohorts}
        for past in self.rounds:
            if past.asked:
                cost = past.config.cost(self.adjacency)
                totals[past.cohort] += (cost.epsilon, cost.delta)
        epsilon, delta = np.max(list(totals.values()), axis=0).tolist()
        return epsilon, delta if math.isfinite(epsilon) else math.inf

    def _threat_model(self, size: int) -> Cohort:
        return cohorts.threat_model(size, self.options, self.protocol.local)
