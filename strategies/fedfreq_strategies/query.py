"""The server's side of one query, without transport: what to ask next, and what came back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.configs import RoundConfig, SetUp, field_values
from fedfreq.domain import FREQUENCY, Domain
from fedfreq.errors import RoundFailedError
from fedfreq.options import Options
from fedfreq.privacy.amplification import MaskedRound
from fedfreq.privacy.guarantee import Guarantee
from fedfreq.privacy.noise import draw
from fedfreq.protocols.base import PILOT, Cost, RoundSum, Setting
from fedfreq.protocols.limits import check_kept
from fedfreq.randomness import generator
from fedfreq.statistic import statistic_of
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
        inflation = self.config.inflation(len(self.counted))
        return RoundSum(self.config.protocol, self.cohort, self.total, inflation)

    @property
    def masked(self) -> MaskedRound:
        """A round that failed has no known users, so nothing is claimed for it."""
        epsilon, users = self.config.cost("replace").epsilon, int(self.total[:1].sum())
        return MaskedRound(self.cohort, epsilon, users, len(self.counted), self.config.cohort)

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
            rng = generator(config.seed, "central", config.index)
            total = total + draw(variance, config.protocol.noise_dispersion, 1.0, rng)
        try:
            inflation = config.inflation(config.cohort.size)
            total = config.protocol.unwrapped(total, config.layout, inflation)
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
    else that must be the same when the query resumes. A ``pilot`` has its own "nodes", takes some
    "users" of every node, or asks "all" users. ``roster`` is the size of the nodes' roster, and
    ``warnings`` are about the fleet. ``unread`` counts saved rounds that are damaged.
    """

    id: str
    options: Options
    domain: Domain
    about: Mapping[str, Any]
    cohorts: dict[int, Ints]
    pilot: str = "nodes"
    rounds: list[Round] = field(default_factory=list)
    roster: int = 0
    warnings: Sequence[str] = ()
    unread: int = 0

    @classmethod
    def plan(
        cls,
        query_id: str,
        options: Options,
        domain: Domain,
        groups: Mapping[int, int],
        about: Mapping[str, Any],
        roster: int = 0,
    ) -> Self:
        """Form the cohorts from the labels in ``groups``. Impossible settings fail here."""
        rng = generator(query_id if options.seed is None else options.seed, "cohorts")
        main = cohorts.split(groups, options, rng)
        query = cls(
            query_id, options, domain, about, dict(enumerate(main)), roster=roster or len(groups)
        )
        if (protocol := options.protocol_class).wants_pilot(query.setting):
            apart = cohorts.set_aside_pilot(main, options)
            kind = "nodes" if apart else "users"
            if protocol.splits_budget(query.setting) and (len(main) == 1 or not apart):
                kind, apart = "all", None
            first, main = apart or (np.concatenate(main), main)
            query = replace(query, cohorts={PILOT: first, **dict(enumerate(main))}, pilot=kind)
        query.threat_models()
        return query

    def threat_models(self) -> list[Cohort]:
        """One for each size of cohort."""
        by_size = {len(nodes): cohort for cohort, nodes in self.cohorts.items()}
        return [self.threat_model(cohort) for cohort in by_size.values()]

    def threat_model(self, cohort: int) -> Cohort:
        return cohorts.threat_model(len(self.cohorts[cohort]), self.options, self.roster)

    def set_up_after(self, coming: Round) -> SetUp | None:
        """That of the next round, if it is sure to ask the same nodes."""
        if coming.cohort == PILOT and np.array_equal(self.cohorts[PILOT], self.cohorts[0]):
            return replace(coming.config.set_up, index=coming.config.index + 1)
        return None

    @cached_property
    def setting(self) -> Setting:
        options = self.options
        rng = generator(self.id if options.seed is None else options.seed, "salt")
        statistic, own = statistic_of(self.domain), options.for_protocol()
        single_item = bool(self.about.get("single_item")) or self.domain.pooled
        statistic.adapt(own, self.domain, single_item)
        return Setting(
            own,
            statistic.counted(self.domain),
            cohorts=len(self.cohorts) - (PILOT in self.cohorts),
            salt=int(rng.integers(2**63)),
            variance_inflation=cohorts.most_inflation(self.threat_model(0), options),
            single_item=single_item and statistic.copies == 1,
            pilot_asks_all=self.pilot == "all",
            groups=self.domain.groups,
            tiers=1 if self.about.get("single_item") else statistic.tiers,
            masked=options.aggregator.hides_vectors,
            measured=self.domain.statistic != FREQUENCY,
        )

    def next_round(self) -> Round | None:
        options, central = self.options, self.options.noise == "central"
        ask = options.protocol_class.next_round(self.setting, [past.sum for past in self.rounds])
        if ask is None:
            return None
        if ask.cohort == 0:
            check_kept(self.setting.cohorts * ask.protocol.most_asks, ask.protocol.length)
        cohort = self.threat_model(ask.cohort)
        most_users = options.node_users and options.node_users * cohort.size
        part = "pilot" if ask.cohort == PILOT else "rest"
        config = RoundConfig(
            query=self.id,
            cohort=cohort,
            layout=ask.protocol.layout(most_users, cohorts.most_inflation(cohort, options)),
            aggregation=options.aggregator_name,
            index=len(self.rounds),
            name=options.protocol,
            parameters=field_values(ask.protocol),
            part=part if self.pilot == "users" else "all",
            central=central,
            delta=options.delta,
            adjacency=options.adjacency,
            seed=options.seed,
        )
        return Round(
            config, ask.cohort, asked_before=sum(p.cohort == ask.cohort for p in self.rounds)
        )

    def spent(self) -> Cost:
        """The rounds that ask one user add up. Cohorts hold different users."""
        totals = {cohort: np.zeros(2) for cohort in self.cohorts}
        for past in self.rounds:
            if past.asked:
                totals[past.cohort] += astuple(past.config.cost(past.config.adjacency))
        common = totals.pop(PILOT) if self.pilot == "all" else 0
        return Cost(*(common + np.max(list(totals.values()), axis=0)).tolist())

    def counted(self, rounds: Sequence[Round]) -> list[Round]:
        """Those of the ``rounds`` whose users the answer is about, each user in one cohort.

        A pilot's users count only if they are its own, and the other rounds can speak for them.
        They cannot for those of a node that gave only its pilot's share, or only the rest.
        """
        summed = [past for past in rounds if not past.failure]
        main = [past for past in summed if past.cohort != PILOT]
        same = np.array_equal(nodes_in(main), nodes_in(set(summed) - set(main)))
        return summed if self.pilot == "nodes" or (self.pilot == "users" and same) else main

    def guarantee(self) -> Guarantee:
        threat_models = [past.config.cohort for past in self.rounds]
        public = self.about.get("public_domain", True)
        if self.unread:  # what was promised bounds what is not known
            return Guarantee.of(self.options, None, threat_models, public)
        rounds = [past.masked for past in self.rounds if past.asked and self.options.local]
        if self.pilot == "all":  # its users are those of every cohort
            rounds = [replace(each, group=PILOT) for each in rounds]
        return Guarantee.of(self.options, self.spent(), threat_models, public, rounds)
