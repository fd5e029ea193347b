"""The Flower Strategy: it runs any protocol over any Grid."""

import time
from collections.abc import Generator, Iterable
from dataclasses import replace
from os import PathLike
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedfreq.domain import ALL, DISCOVER, Domain
from fedfreq.errors import InputError
from fedfreq.options import Options, normalised
from fedfreq.protocols.registry import estimator_named
from fedfreq.results.folder import claimed
from fedfreq.results.result import Result

from . import account
from .collection import Collection, log
from .exchange import Exchange
from .query import Query
from .repeating import sized


class FedFreq(Strategy):
    """Estimates how many users hold each item of ``domain``, and its mean value.

    ``domain`` is a list of items, a domain file or a Domain; without one, the items are discovered.
    The keyword arguments are the options
    of `fedfreq run`, with underscores. Each of Flower's training rounds is one exchange: the
    handshake, or a stage of a sum. Nothing is evaluated.
    """

    def __init__(
        self, domain: Domain | Iterable[object] | PathLike[str] | None = None, /, **options: Any
    ) -> None:
        from fedfreq.data.domains import asked, read_domain

        given = normalised(options)
        if domain is None:
            pooled = Options(item=given.get("item")).pooled
            domain = [ALL] if pooled else given.get("domain") or DISCOVER
        value_range = Options(value_range=given.get("value_range")).value_range
        if isinstance(domain, str | PathLike):
            domain = read_domain(str(domain), value_range, encoding=given.get("encoding"))
        elif not isinstance(domain, Domain):
            domain = Domain.of(domain, value_range)
        self.options = sized(Options.of(given if domain.listed else given | {"domain": DISCOVER}))
        if self.options.pooled and domain.items != (ALL,):
            raise InputError("item='none' makes all rows one item: give no list of items")
        domain = replace(domain, ranges=None) if self.options.value == "none" else domain
        self.domain = asked(domain, self.options)
        estimator_named(self.options.protocol_class, self.options.estimator)
        self._exchanges: Generator[Exchange, None, Query] | None = None
        self._exchange: Exchange | None = None
        self._query: Query | None = None

    def start(self, grid: Grid, out: Any = None, *loop: Any, **named: Any) -> Any:  # type: ignore[override]
        """Run the query, and return its Result. With a folder as ``out``, it is saved there.

        Given Flower's arguments instead, from ``initial_arrays`` on, this is Flower's own loop.
        """
        if isinstance(out, ArrayRecord) or "initial_arrays" in named:
            return super().start(grid, named.pop("initial_arrays", out), *loop, **named)
        if loop or named:
            raise InputError("start takes out, or initial_arrays and Flower's other arguments")
        began = time.perf_counter()
        with claimed(out, self.options.resume) as folder:
            self.summary()
            result = account.read(self.collect(grid, folder=folder))
            result.finish("flower", began, folder)
        return result.checked()

    def collect(self, grid: Grid, **context: Any) -> Query:
        """Run the hooks until the query ends, and return its sums. ``context`` is Collection's."""
        self._open(grid, **context)
        server_round = 0
        while exchange := self._exchange:
            server_round += 1
            messages = self.configure_train(server_round, ArrayRecord(), ConfigRecord(), grid)
            self.aggregate_train(server_round, exchange.stream(grid, messages))
        assert self._query
        return self._query

    @property
    def finished(self) -> bool:
        return self._query is not None

    def result(self) -> Result:
        """The estimates of the query that the hooks have finished."""
        if self._query is None:
            raise InputError("the query has not finished: give Flower's loop more rounds")
        return account.read(self._query).checked()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """The next exchange's messages. Round 1 opens a new query, unless one is under way."""
        if self._exchange is None and (server_round == 1 or self._exchanges is None):
            self._open(grid)
        return self._exchange.messages() if self._exchange else []

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Take the exchange's replies, one at a time, and prepare the next."""
        if self._exchange:
            self._exchange.take(replies)
            self._advance()
        return None, MetricRecord({"finished": int(self.finished)})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return None

    def summary(self) -> None:
        options = self.options
        log.info(
            "fedfreq: %s over %s, epsilon %g",
            *(
                options.protocol,
                f"{len(self.domain):,} items" if self.domain.listed else "any strings",
                options.epsilon,
            ),
        )

    def _open(self, grid: Grid, **context: Any) -> None:
        self._query = None
        self._exchanges = Collection(self.options, self.domain, **context).exchanges(grid)
        self._advance()

    def _advance(self) -> None:
        assert self._exchanges
        self._exchange = None
        try:
            self._exchange = next(self._exchanges)
        except StopIteration as end:
            self._query = end.value
