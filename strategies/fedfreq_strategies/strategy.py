"""The Flower Strategy: it runs any protocol over any Grid."""

import logging
import math
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedfreq.configs import HandshakeRequest, HandshakeResponse
from fedfreq.domain import Domain
from fedfreq.errors import InputError, MalformedError, RoundFailedError
from fedfreq.messages import QUERY
from fedfreq.options import Options
from fedfreq.protocols.base import PILOT
from fedfreq.protocols.registry import estimator_named, protocol_named
from fedfreq.results.folder import SAVED_QUERY, claimed
from fedfreq.results.result import Result

from . import account, saved
from .exchange import Exchange, run_sum, wait_for_nodes
from .query import Query, Round

Progress = Callable[[str, float], None]
"""Told what is under way, and the share of the query that is done."""

log = logging.getLogger("flwr")


class FedFreq(Strategy):
    """Estimates how many users hold each item of ``domain``, and its mean value.

    ``domain`` is a list of items, a domain file or a Domain. The keyword arguments are the options
    of `fedfreq run`, with underscores.
    """

    def __init__(
        self, domain: Domain | Iterable[object] | PathLike[str], /, **options: Any
    ) -> None:
        self.options = Options.of(options)
        if isinstance(domain, str | PathLike):
            from fedfreq.data.domains import read_domain

            domain = read_domain(str(domain), self.options.value_range)
        elif not isinstance(domain, Domain):
            domain = Domain.of(domain, self.options.value_range)
        self.domain = replace(domain, ranges=None) if self.options.value == "none" else domain
        estimator_named(protocol_named(self.options.protocol), self.options.estimator)

    def start(  # type: ignore[override]
        self, grid: Grid, out: str | PathLike[str] | None = None
    ) -> Result:
        """Run the query. With ``out``, each round and the result are saved in that folder."""
        began = time.perf_counter()
        with claimed(out, self.options.resume) as folder:
            self.summary()
            query = self.collect(grid, folder)
            result = account.read(query)
            result.finish("flower", began, folder)
        return result

    def collect(
        self,
        grid: Grid,
        folder: Path | None,
        *,
        query_id: str | None = None,
        about: Mapping[str, Any] | None = None,
        nodes: int | None = None,
        description: str = "",
        progress: Progress | None = None,
    ) -> Query:
        """Ask the nodes, round by round, and return the sums without reading them."""
        options, domain, about = self.options, self.domain, about or {}
        query = None
        if folder and (folder / SAVED_QUERY).exists():
            query = saved.resumed(folder, options, domain, about)
            if query.next_round() is None:
                return query
        query_id = query.id if query else query_id or new_query_id()
        handshake = replace(
            HandshakeRequest.opening(query_id, options, domain), simulation=description
        )
        roster = self._greet(grid, handshake, nodes or options.nodes)
        if query is None:
            groups = {pseudonym: response.group for pseudonym, (_, response) in roster.items()}
            query = Query.plan(query_id, options, domain, groups, about)
        while (coming := query.next_round()) is not None:
            if folder and not query.rounds:
                saved.save_query(query, folder)
            ended = self._run_round(grid, query, coming, roster, folder, progress)
            query.rounds.append(ended)
            if folder:
                saved.save_round(ended, folder)
            if progress is None:
                outcome = ended.failure or f"{len(ended.counted)} nodes counted"
                level = logging.WARNING if ended.failure else logging.INFO
                log.log(level, "fedfreq: %s: %s", ended.name, outcome)
        return query

    def _greet(
        self, grid: Grid, handshake: HandshakeRequest, wanted: int | None
    ) -> dict[int, tuple[int, HandshakeResponse]]:
        """The nodes that agree to the query, by label. Nothing has been spent if this fails."""
        options = self.options
        nodes = wait_for_nodes(grid, wanted, options.timeout)
        roster: dict[int, tuple[int, HandshakeResponse]] = {}

        def receive(node: int, body: bytes) -> None:
            response = HandshakeResponse.from_bytes(body)
            if response.pseudonym in roster:
                exchange.reasons["it shares its ledger and its data setting with another"] += 1
                raise MalformedError
            roster[response.pseudonym] = (node, response)

        exchange = Exchange(grid, QUERY, options.timeout)
        exchange.ask(((node, {"handshake": handshake.as_bytes}) for node in nodes), receive)
        told = f"{len(roster)} of {len(nodes)} nodes accepted the query{exchange.why()}"
        if len(roster) < math.ceil((wanted or len(nodes)) * (1 - options.max_dropout)):
            raise RoundFailedError(f"only {told}, so it was not run")
        if len(roster) < len(nodes):
            log.warning("fedfreq: %s", told)
        return roster

    def _run_round(
        self,
        grid: Grid,
        query: Query,
        coming: Round,
        roster: dict[int, tuple[int, HandshakeResponse]],
        folder: Path | None,
        progress: Progress | None,
    ) -> Round:
        pseudonyms = query.cohorts[coming.cohort]
        present = {
            roster[pseudonym][0]: pseudonym
            for pseudonym in pseudonyms.tolist()
            if pseudonym in roster
        }
        asked = False

        def extras(node: int) -> Mapping[str, bytes]:
            return {} if roster[present[node]][1].has_domain else {"domain": self.domain.as_bytes}

        def on_stage(done: float, carries_data: bool) -> None:
            nonlocal asked
            asked |= carries_data
            if carries_data and folder:  # from here on, a resumed server must not ask again
                saved.save_round(coming.failed("the server stopped during it", asked), folder)
            if progress:
                before = coming.cohort + 1 if PILOT in query.cohorts else coming.cohort
                progress(coming.name, (before + done) / len(query.cohorts))

        nodes = [
            roster[pseudonym][0] if pseudonym in roster else None
            for pseudonym in pseudonyms.tolist()
        ]
        exchange = Exchange(grid, QUERY, self.options.timeout)
        try:
            summed = run_sum(exchange, coming.config, nodes, extras, on_stage)
        except RoundFailedError as error:
            return coming.failed(str(error), asked)
        counted = pseudonyms[summed.included]
        for pseudonym in counted.tolist():
            node, response = roster[pseudonym]
            roster[pseudonym] = (node, replace(response, has_domain=True))
        missing = sorted(present.keys() - {nodes[place] for place in summed.included.tolist()})
        coming = replace(coming, missing=missing)
        return coming.summed(summed.total, counted, summed.upload, summed.download)

    def summary(self) -> None:
        options = self.options
        log.info(
            "fedfreq: %s over %s items, epsilon %g, %s aggregation",
            *(options.protocol, f"{len(self.domain):,}", options.epsilon, options.aggregation),
        )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        raise InputError(_NO_HOOKS)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        raise InputError(_NO_HOOKS)

    configure_evaluate = configure_train
    aggregate_evaluate = aggregate_train


_NO_HOOKS = "FedFreq neither trains nor evaluates: call its start(grid) beside your own strategy"


def new_query_id() -> str:
    return secrets.token_hex(16)
