"""A query as a series of exchanges: the handshake, then each round's stages."""

import logging
import secrets
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedfreq.configs import HandshakeRequest
from fedfreq.domain import Domain
from fedfreq.errors import RoundFailedError
from fedfreq.messages import QUERY
from fedfreq.options import Options
from fedfreq.protocols.base import PILOT
from fedfreq.results.folder import SAVED_QUERY

from . import saved, tampering
from .exchange import Exchange
from .handshake import Handshake
from .query import Query, Round
from .summing import Summing

Progress = Callable[[str, float], None]
"""Told what is under way, and the share of the query that is done."""

_STOPPED = "the server stopped during it"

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
    _prepared: Summing | None = None  # set up during the round before

    def exchanges(self, grid: Grid) -> Generator[Exchange, None, Query]:
        """Yield each exchange, to be carried out among the nodes of ``grid``."""
        folder, query, stopped = self.folder, None, None
        if folder and (folder / SAVED_QUERY).exists():
            query = saved.resumed(folder, self.options, self.domain, self.about)
            stopped = next((past for past in query.rounds[-1:] if past.failure == _STOPPED), None)
            if not stopped and query.next_round() is None:
                return query
        options = query.options if query else self.options
        request = HandshakeRequest.opening(
            query.id if query else self.query_id, options, self.domain
        )
        if query:  # its mode is settled
            chosen = (options.aggregator_name,)
            request = replace(request, aggregations=chosen, first_round=len(query.rounds))
        handshake = Handshake(grid, QUERY, replace(request, simulation=self.simulation), options)
        yield from handshake.open(self.nodes or options.nodes)
        query = self._agreed(handshake, query)
        if stopped and handshake.none_paid(query.cohorts[stopped.cohort], stopped.config.index):
            query.rounds.pop()  # its request reached nobody, so it can run after all
            handshake.request = replace(handshake.request, first_round=None)  # it voids the keys
        if self.progress is None and not options.local and (mode := query.options.aggregator.mode):
            log.info("fedfreq: the nodes' trust mode is %s", mode)
        while (coming := query.next_round()) is not None:
            if folder and not query.rounds:
                saved.save_query(query, folder)
            query.rounds.append(ended := (yield from self._round(query, coming, handshake)))
            if folder:
                saved.save_round(ended, folder)
            if self.progress is None:
                outcome = ended.failure or f"{len(ended.counted)} nodes counted"
                level = logging.WARNING if ended.failure else logging.INFO
                log.log(level, "fedfreq: %s: %s", ended.name, outcome)
        return query

    def _agreed(self, handshake: Handshake, resumed: Query | None) -> Query:
        """The query among the nodes whose floors all of its cohorts meet."""
        options, warnings = handshake.settle()
        while True:
            groups = {name: response.group for name, response in handshake.responses.items()}
            query = resumed or replace(
                Query.plan(
                    self.query_id, options, self.domain, groups, self.about, handshake.roster
                ),
                warnings=warnings,
            )
            if not handshake.turn_away(query.threat_models()):
                return query

    def _round(
        self, query: Query, coming: Round, handshake: Handshake
    ) -> Generator[Exchange, None, Round]:
        yield from handshake.rejoin()
        pseudonyms, asked = query.cohorts[coming.cohort], False
        members, set_up, summing = pseudonyms.tolist(), coming.config.set_up, self._prepared
        if not (summing and summing.carries_data and summing.set_up == set_up):
            summing = Summing(set_up, members, handshake)
        if screen := tampering.screen(coming.config, query.options.node_users):
            summing.sum.screen = screen
        following = query.set_up_after(coming)
        self._prepared = Summing(following, members, handshake) if following else None
        try:
            for exchange in summing.exchanges(coming.config, self.domain.as_bytes, self._prepared):
                asked |= summing.carries_data
                if summing.carries_data and self.folder:  # a resumed server must not ask again
                    saved.save_round(coming.failed(_STOPPED, asked), self.folder)
                if self.progress:
                    stage = summing.sum.stage / len(summing.sum.stages)
                    done = coming.cohort + (PILOT in query.cohorts) + stage
                    self.progress(coming.name, done / len(query.cohorts))
                yield exchange
        except RoundFailedError as error:
            return coming.failed(str(error), asked)
        if summing.over_claims:
            tampering.note_left_out(query, coming, summing.over_claims)
            if self.folder:
                saved.save_query(query, self.folder)
        included = summing.sum.included
        nodes = [handshake.node_ids.get(member) for member in members]
        counted = {nodes[place] for place in included}
        missing = sorted(node for node in nodes if node is not None and node not in counted)
        traffic = int(summing.upload[included].sum()), int(summing.download[included].sum())
        coming = replace(coming, missing=missing)
        return tampering.vetted(coming.summed(summing.sum.total, pseudonyms[included], *traffic))
