"""A query as a series of exchanges: the handshake, then each round's stages."""

import logging
import math
import secrets
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedfreq.configs import HandshakeRequest, HandshakeResponse
from fedfreq.domain import Domain
from fedfreq.errors import RoundFailedError
from fedfreq.messages import QUERY
from fedfreq.options import Options
from fedfreq.protocols.base import PILOT
from fedfreq.results.folder import SAVED_QUERY

from . import saved
from .exchange import Exchange, wait_for_nodes
from .query import Query, Round
from .summing import Summing

Progress = Callable[[str, float], None]
"""Told what is under way, and the share of the query that is done."""

log = logging.getLogger("flwr")


@dataclass
class Collection:
    """With a ``folder``, each round is saved there, and a query saved there goes on.

    ``about`` is the Query's, and ``simulation`` the handshake's. ``nodes`` is how many to wait for,
    where the options do not say.
    """

    options: Options
    domain: Domain
    folder: Path | None = None
    query_id: str = field(default_factory=lambda: secrets.token_hex(16))
    about: Mapping[str, Any] = field(default_factory=dict)
    simulation: str = ""
    nodes: int | None = None
    progress: Progress | None = None
    groups: dict[int, int] = field(default_factory=dict)  # by pseudonym, as the next
    node_ids: dict[int, int] = field(default_factory=dict)
    lack_domain: set[int] = field(default_factory=set)

    def exchanges(self, grid: Grid) -> Generator[Exchange, None, Query]:
        """Yield each exchange, to be carried out among the nodes of ``grid``."""
        folder, query = self.folder, None
        if folder and (folder / SAVED_QUERY).exists():
            query = saved.resumed(folder, self.options, self.domain, self.about)
            if query.next_round() is None:
                return query
        yield from self._handshake(query.id if query else self.query_id, grid)
        query = query or Query.plan(
            self.query_id, self.options, self.domain, self.groups, self.about
        )
        while (coming := query.next_round()) is not None:
            if folder and not query.rounds:
                saved.save_query(query, folder)
            query.rounds.append(ended := (yield from self._round(query, coming)))
            if folder:
                saved.save_round(ended, folder)
            if self.progress is None:
                outcome = ended.failure or f"{len(ended.counted)} nodes counted"
                level = logging.WARNING if ended.failure else logging.INFO
                log.log(level, "fedfreq: %s: %s", ended.name, outcome)
        return query

    def _handshake(self, query_id: str, grid: Grid) -> Iterator[Exchange]:
        """Find the nodes that agree to the query. Nothing has been spent if this fails."""
        options, wanted = self.options, self.nodes or self.options.nodes
        nodes = wait_for_nodes(grid, wanted, options.timeout)
        request = HandshakeRequest.opening(query_id, options, self.domain)
        parts = {"handshake": replace(request, simulation=self.simulation).as_bytes}

        def receive(node: int, body: bytes) -> None:
            response = HandshakeResponse.from_bytes(body)
            if self.node_ids.setdefault(response.pseudonym, node) != node:
                exchange.reasons["it shares its ledger and its data setting with another"] += 1
            elif not response.has_domain:
                self.lack_domain.add(node)
            self.groups.setdefault(response.pseudonym, response.group)

        exchange = Exchange(QUERY, options.timeout, ((node, parts) for node in nodes), receive)
        yield exchange
        told = f"{len(self.groups)} of {len(nodes)} nodes accepted the query{exchange.why()}"
        if len(self.groups) < math.ceil((wanted or len(nodes)) * (1 - options.max_dropout)):
            raise RoundFailedError(f"only {told}, so it was not run")
        if len(self.groups) < len(nodes):
            log.warning("fedfreq: %s", told)

    def _round(self, query: Query, coming: Round) -> Generator[Exchange, None, Round]:
        pseudonyms, asked = query.cohorts[coming.cohort], False
        nodes = [self.node_ids.get(pseudonym) for pseudonym in pseudonyms.tolist()]
        domain = {"domain": self.domain.as_bytes} if self.lack_domain else {}
        summing = Summing(coming.config, nodes, lambda n: domain if n in self.lack_domain else {})
        try:
            for exchange in summing.exchanges(QUERY, self.options.timeout):
                asked |= summing.carries_data
                if summing.carries_data and self.folder:  # a resumed server must not ask again
                    saved.save_round(
                        coming.failed("the server stopped during it", asked), self.folder
                    )
                if self.progress:
                    stage = summing.sum.stage / len(summing.sum.stages)
                    done = coming.cohort + (PILOT in query.cohorts) + stage
                    self.progress(coming.name, done / len(query.cohorts))
                yield exchange
        except RoundFailedError as error:
            return coming.failed(str(error), asked)
        included = summing.sum.included
        counted = {nodes[place] for place in included}
        self.lack_domain -= counted
        missing = sorted(node for node in nodes if node is not None and node not in counted)
        traffic = int(summing.upload[included].sum()), int(summing.download[included].sum())
        return replace(coming, missing=missing).summed(
            summing.sum.total, pseudonyms[included], *traffic
        )
