"""The queries that are audited, and the rounds that ask one user in each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fedfreq.breakdown import Breakdown
from fedfreq.configs import RoundConfig
from fedfreq.domain import FREQUENCY, Domain
from fedfreq.errors import InputError
from fedfreq.options import DISTRIBUTION, Options
from fedfreq.protocols.base import PILOT, Cost
from fedfreq.randomness import generator
from fedfreq_simulations.auditing import neighbours
from fedfreq_strategies.query import Query

# In a small domain every report is common, so few trials measure its chance.
_FEW_ITEMS = 4
# A local protocol gets enough items to sample or hash, and any other too many for one cell each.
_MANY_LOCAL_ITEMS, _MANY_ITEMS = 16, 50_000
_FEW_NODES, _MANY_NODES = 20, 400  # with many nodes and two rounds, a pilot has its own cohort
# How many users are encoded, and how many each stands for. Local reports need their own coins.
_LOCAL_USERS, _USERS = (20_000, 1), (1000, 100)
_MOST_ROUNDS = 250
_GROUPS = Breakdown("group", ("first", "second"))


@dataclass(frozen=True, eq=False)
class Exposure:
    """All the rounds that ask one user in a query, and what the query claims to have spent."""

    name: str
    adjacency: str
    domain: Domain
    rounds: tuple[RoundConfig, ...]
    claim: Cost
    pilot_only: bool


@dataclass(frozen=True)
class Scenario:
    """A kind of query. With ``bounded`` it sets a contribution bound of 1, and needs no pilot."""

    name: str
    single_item: bool = False
    values: bool = False
    bounded: bool = False
    large: bool = False
    grouped: bool = False
    statistic: str = FREQUENCY

    def applies(self, options: Options) -> bool:
        if self.bounded:
            return "max_items" in options.own and options.own["max_items"] is None
        protocol = options.protocol_class
        if self.statistic != FREQUENCY and not protocol.measure:
            return False
        return protocol.breaks_down or not self.grouped

    def exposures(self, options: Options, domain_size: int | None) -> Iterator[Exposure]:
        """Run the query on made-up users, so that its rounds are steered as real ones are."""
        options = options.changed(
            rounds=1 + self.large, **({"max_items": 1} if self.bounded else {})
        )
        nodes = dict.fromkeys(range(_MANY_NODES if self.large else _FEW_NODES), 0)
        domain, about = self._domain(options, domain_size), {"single_item": self.single_item}
        query = Query.plan("audit", options, domain, nodes, about)
        rng = generator(options.seed, "background", self.name)
        distinct, copies = _LOCAL_USERS if options.local else _USERS
        users = neighbours.background(domain, self.single_item, distinct, rng)
        while (coming := query.next_round()) is not None:
            if len(query.rounds) == _MOST_ROUNDS:
                raise InputError(f"an audit follows a query for at most {_MOST_ROUNDS} rounds")
            asked = query.cohorts[coming.cohort]
            noise = coming.config.encode([], domain, rng, len(asked))
            total = copies * coming.config.unnoised(users, domain, rng) + noise
            query.rounds.append(coming.summed(total, asked, 0, 0))

        spent = query.spent()
        claim = Cost(min(spent.epsilon, options.epsilon), min(spent.delta, options.delta))
        everyone = {PILOT} if query.pilot == "all" else set()
        # The last cohort stands for them all, since its rounds follow from the most sums.
        asking = {self.name: {query.setting.cohorts - 1, *everyone}}
        if PILOT in query.cohorts and not everyone:
            asking[f"{self.name}: the pilot's users"] = {PILOT}
        for name, cohorts in asking.items():
            if rounds := tuple(past.config for past in query.rounds if past.cohort in cohorts):
                yield Exposure(name, options.adjacency, domain, rounds, claim, cohorts == {PILOT})

    def _domain(self, options: Options, size: int | None) -> Domain:
        ranges = (-1, 1) if self.values else None
        if options.protocol_class.discovers:
            domain = Domain.unlisted(ranges)
        else:
            many = _MANY_LOCAL_ITEMS if options.local else _MANY_ITEMS
            domain = Domain.of(range(size or (many if self.large else _FEW_ITEMS)), ranges)
        return replace(
            domain, statistic=self.statistic, breakdown=_GROUPS if self.grouped else None
        )


SCENARIOS = (
    Scenario("one item", single_item=True),
    Scenario("one item, values", single_item=True, values=True),
    Scenario("many items, bound of 1", bounded=True),
    Scenario("many items, values", values=True),
    Scenario("many items, large domain", large=True),
    Scenario("groups, values", values=True, grouped=True),
    Scenario("groups, totals", values=True, grouped=True, statistic="total"),
    Scenario("distribution", values=True, statistic=DISTRIBUTION),
)
