"""One summation among nodes, as a series of exchanges."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from fedfreq.configs import SumConfig
from fedfreq.errors import RoundFailedError

from .exchange import Exchange


class Summing:
    """Sums the vectors of ``nodes``, which has None for one that is gone.

    ``extras`` adds to a node's first request. ``upload`` and ``download`` are (nodes,) bytes.
    """

    def __init__(
        self,
        config: SumConfig,
        nodes: Sequence[int | None],
        extras: Callable[[int], Mapping[str, bytes]] = lambda node: {},
    ) -> None:
        self.config, self.nodes, self.extras = config, nodes, extras
        session = hashlib.sha256(config.as_bytes).digest()
        self.sum = config.aggregator.server(config.cohort, config.layout, session)
        self.upload, self.download = np.zeros((2, len(nodes)), np.int64)
        self._position = {node: place for place, node in enumerate(nodes)}

    @property
    def carries_data(self) -> bool:
        return self.sum.stage == self.sum.input_stage

    def exchanges(self, action: str, timeout: float) -> Iterator[Exchange]:
        """Yield each stage, to be carried out. Raise RoundFailedError if too few nodes are left."""
        reasons: Counter[str] = Counter()
        while not self.sum.done:
            size = self.config.layout.packed_bytes if self.carries_data else 1
            exchange = Exchange(action, timeout, self._requests(), self._receive, size, reasons)
            yield exchange
            try:
                self.sum.advance()
            except RoundFailedError as error:
                raise RoundFailedError(f"{error}{exchange.why()}") from None

    def _requests(self) -> Iterator[tuple[int, Mapping[str, bytes]]]:
        for place, body in self.sum.requests():
            if (node := self.nodes[place]) is not None:
                first = {} if self.sum.stage else {"config": self.config.as_bytes}
                self.download[place] += len(body) + len(first.get("config", b""))
                yield node, {"body": body, **first, **(self.extras(node) if first else {})}

    def _receive(self, node: int, body: bytes) -> None:
        self.sum.receive(self._position[node], body)
        self.upload[self._position[node]] += len(body)
