"""Which nodes have agreed to a query, on what terms, and where each is now."""

import logging
import math
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from flwr.serverapp import Grid

from fedfreq.configs import HandshakeResponse, Offer, Opening
from fedfreq.errors import RefusedError, RoundFailedError
from fedfreq.options import Options
from fedfreq.summation import AGGREGATORS, Cohort, Floors

from .exchange import Exchange, wait_for_nodes

log = logging.getLogger("flwr")


@dataclass
class Handshake:
    """``responses`` and ``node_ids`` are by pseudonym. Nothing has been spent when this fails."""

    grid: Grid
    action: str
    request: Opening
    options: Options
    responses: dict[int, HandshakeResponse] = field(default_factory=dict)
    node_ids: dict[int, int] = field(default_factory=dict)
    lack_domain: set[int] = field(default_factory=set)
    _greeted: set[int] = field(default_factory=set)
    _reasons: Counter[str] = field(default_factory=Counter)
    _needed: int = field(init=False)
    _first: Exchange = field(init=False)

    def open(self, wanted: int | None) -> Iterator[Exchange]:
        """Greet the nodes, once ``wanted`` have connected."""
        nodes = wait_for_nodes(self.grid, wanted, self.options.timeout)
        self._needed = math.ceil((wanted or len(nodes)) * (1 - self.options.max_dropout))
        self._first = self._exchange(nodes, self.request, self.responses, self._reasons)
        yield self._first
        self._count()

    def rejoin(self, restarted: Iterable[int] = ()) -> Generator[Exchange, None, set[int]]:
        """Greet the ``restarted`` pseudonyms again, and any new node; return those who answered.

        A restarted node has lost the query, and perhaps its id in Flower, but not its pseudonym.
        """
        nodes = [node for node in self.grid.get_node_ids() if node not in self._greeted]
        nodes += [self.node_ids[name] for name in restarted if name in self.node_ids]
        back: dict[int, HandshakeResponse] = {}
        if nodes:
            yield self._exchange(nodes, replace(self.request, first_round=None), back, Counter())
        return set(back)

    def settle(self) -> tuple[Options, list[str]]:
        """The options in the best mode that every node accepts, and a warning if that is dear."""
        offers = Counter(response.offer for response in self.responses.values())
        lacking = []
        for name in self.request.aggregations:
            kind = AGGREGATORS[name]
            accepting = Counter[str]()
            for offer, count in offers.items():
                accepting[offer.roster * kind.signed] += count * (name in offer.aggregations)
            if (most := max(accepting.values())) == offers.total():
                break
            if most:
                what = f"{'the same ' * kind.signed}{kind.needs}"
                lacking.append(f"{most} of {offers.total()} nodes have {what}")
        else:
            raise RoundFailedError(
                f"the nodes have no mode in common, as only {' and '.join(lacking)}, so the query "
                "was not run: give every node the same roster, or trust-server"
            )
        if name != self.options.aggregator_name:
            self.options = replace(self.options, trust_mode=kind.mode)
        if not (lacking and kind.whole_noise):
            return self.options, []
        warning = f"Only {' and '.join(lacking)}, so each node added the whole noise."
        log.warning("fedfreq: %s", warning)
        return self.options, [warning]

    @property
    def roster(self) -> int:
        """How many nodes are on the largest roster, or else have answered."""
        return max(offer.floors.roster for offer in self._offers()) or len(self.responses)

    def turn_away(self, cohorts: Sequence[Cohort]) -> bool:
        """Leave out the nodes whose floors these cohorts would break. Were there any?"""
        refusals = {}
        for offer in (offer for offer in self._offers() if offer.floors != Floors()):
            try:
                for cohort in cohorts:
                    self.options.aggregator.check(cohort, offer.floors)
            except RefusedError as error:
                refusals[offer] = str(error)
        for name, response in list(self.responses.items()) if refusals else ():
            if response.offer in refusals:
                self._reasons[refusals[response.offer]] += 1
                del self.responses[name], self.node_ids[name]
        if refusals:
            self._count()
        return bool(refusals)

    def none_paid(self, pseudonyms: Iterable[int], index: int) -> bool:
        """Whether each of these nodes says that it has not paid for round ``index``."""
        said = [r.offer.unpaid_from if (r := self.responses.get(p)) else None for p in pseudonyms]
        return all(first is not None and first <= index for first in said)

    def key(self, pseudonym: int, aggregation: str) -> bytes:
        """A node's reply to the advertise stage of the first round, if it gave one."""
        if (response := self.responses.get(pseudonym)) is None:
            return b""
        keys = dict(zip(response.offer.aggregations, response.keys, strict=True))
        return keys.get(aggregation, b"")

    def _offers(self) -> set[Offer]:
        return {response.offer for response in self.responses.values()}

    def _count(self) -> None:
        accepted, asked = len(self.responses), len(self._greeted)
        told = f"{accepted} of {asked} nodes accepted the query{self._first.why()}"
        if accepted < self._needed:
            raise RoundFailedError(f"only {told}, so it was not run")
        if accepted < asked:
            log.warning("fedfreq: %s", told)

    def _exchange(
        self,
        nodes: Sequence[int],
        request: Opening,
        responses: dict[int, HandshakeResponse],
        reasons: Counter[str],
    ) -> Exchange:
        def receive(node: int, body: bytes) -> None:
            response = HandshakeResponse.read(body, request)
            if response.pseudonym not in responses:
                responses[response.pseudonym], self.node_ids[response.pseudonym] = response, node
                if not response.has_domain:
                    self.lack_domain.add(node)
            elif self.node_ids[response.pseudonym] != node:
                reasons["it shares its ledger and its data setting with another"] += 1

        self._greeted.update(nodes)
        parts = {request.PART: request.as_bytes}
        requests = ((node, parts) for node in nodes)
        return Exchange(self.action, self.options.timeout, requests, receive, reasons=reasons)
