"""Carries requests to nodes and replies back, over any Grid."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid

from fedfreq.arrays import Ints
from fedfreq.configs import SumConfig
from fedfreq.errors import MalformedError, RoundFailedError
from fedfreq.messages import REFUSED, unwrap, wrap
from fedfreq.results.text import printable
from fedfreq.summation import PlainSum, SecureSum

_CHUNK = 2048  # messages a call
_CHUNK_BYTES = 32 << 20
_SETTLE = 3.0  # seconds without a new node before a fleet of unknown size counts as complete


def wait_for_nodes(grid: Grid, wanted: int | None, timeout: float) -> list[int]:
    """The connected nodes, once there are ``wanted`` or, without that, once no more arrive."""
    deadline = time.monotonic() + timeout
    nodes: list[int] = []
    changed = time.monotonic()
    while True:
        if len(now := list(grid.get_node_ids())) != len(nodes):
            changed = time.monotonic()
        nodes = now
        late = time.monotonic() > deadline
        if len(nodes) >= (wanted or 1) and (wanted or late or time.monotonic() > changed + _SETTLE):
            return sorted(nodes)
        if late:
            raise RoundFailedError(
                f"{len(nodes)} of {wanted or 'the'} nodes connected within {timeout:g} s"
            )
        time.sleep(0.1)


@dataclass
class Exchange:
    """``reasons`` counts why nodes did not answer, for the error if too few are left."""

    grid: Grid
    action: str
    timeout: float
    reasons: Counter[str] = field(default_factory=Counter)

    def ask(
        self,
        requests: Iterable[tuple[int, Mapping[str, bytes]]],
        receive: Callable[[int, bytes], None],
        reply_bytes: int = 1,
    ) -> None:
        """Send each node its request, and pass on each reply as it arrives.

        A reply that is late, repeated, failed, or that ``receive`` finds malformed, is left out.
        """
        waiting = self._push(iter(requests))
        deadline, pause = time.monotonic() + self.timeout, 0.005
        at_once = min(_CHUNK, max(2, _CHUNK_BYTES // reply_bytes))
        while waiting:
            ids = list(waiting)
            for first in range(0, len(ids), at_once):
                for reply in self.grid.pull_messages(ids[first : first + at_once]):
                    # Flower's own error replies do not name the node, so go by the request's id.
                    if (node := waiting.pop(reply.metadata.reply_to_message_id, None)) is not None:
                        self._deliver(node, reply, receive)
            if waiting and time.monotonic() > deadline:
                self.reasons[f"no reply within {self.timeout:g} s"] += len(waiting)
                return
            if waiting:
                time.sleep(pause := min(2 * pause, 0.25))

    def why(self) -> str:
        """The commonest reasons, as a tail for a message."""
        counts = [f"{n} node{'s' * (n > 1)}: {why}" for why, n in self.reasons.most_common(3)]
        return f" ({'; '.join(counts)})" if counts else ""

    def _push(self, requests: Iterator[tuple[int, Mapping[str, bytes]]]) -> dict[str, int]:
        waiting: dict[str, int] = {}
        kind = f"query.{self.action}"
        while chunk := list(islice(requests, _CHUNK // 8)):
            # A request expires with its stage, so a slow node does not pay for a closed round.
            messages = [Message(wrap(parts), node, kind, ttl=self.timeout) for node, parts in chunk]
            accepted = set(self.grid.push_messages(messages))
            for message in messages:
                if message.metadata.message_id in accepted:
                    waiting[message.metadata.message_id] = message.metadata.dst_node_id
                else:
                    self.reasons["the request could not be delivered"] += 1
        return waiting

    def _deliver(self, node: int, reply: Message, receive: Callable[[int, bytes], None]) -> None:
        if reply.has_error():
            error = reply.error
            prefix = "" if error.code == REFUSED else f"Flower error {error.code}, "
            self.reasons[prefix + printable(error.reason or "", 200)] += 1
            return
        try:
            receive(node, unwrap(reply)["body"])
        except (KeyError, MalformedError):
            self.reasons["a malformed reply"] += 1


@dataclass(frozen=True)
class Summed:
    """``included`` are positions in the cohort; the byte counts are summed over those nodes."""

    total: Ints
    included: Ints
    upload: int
    download: int


def run_sum(
    exchange: Exchange,
    config: SumConfig,
    nodes: Sequence[int | None],
    extras: Callable[[int], Mapping[str, bytes]] = lambda node: {},
    on_stage: Callable[[float, bool], None] = lambda done, carries_data: None,
) -> Summed:
    """Sum the vectors of ``nodes`` (None for one that is gone), or raise RoundFailedError.

    ``extras`` adds to a node's first request. ``on_stage`` is called before each stage is sent.
    """
    kind = SecureSum if config.secure else PlainSum
    summation = kind(config.cohort, config.layout, hashlib.sha256(config.as_bytes).digest())
    position = {node: place for place, node in enumerate(nodes) if node is not None}
    upload, download = np.zeros((2, len(nodes)), np.int64)

    def requests() -> Iterator[tuple[int, Mapping[str, bytes]]]:
        for place, body in summation.requests():
            if (node := nodes[place]) is not None:
                opening = {} if summation.stage else {"config": config.as_bytes, **extras(node)}
                download[place] += len(body) + len(opening.get("config", b""))
                yield node, {"body": body, **opening}

    def receive(node: int, body: bytes) -> None:
        summation.receive(position[node], body)
        upload[position[node]] += len(body)

    while not summation.done:
        carries_data = summation.stage == summation.input_stage
        on_stage(summation.stage / len(summation.stages), carries_data)
        size = config.layout.length * config.layout.bits // 8 + 1 if carries_data else 1
        exchange.ask(requests(), receive, size)
        try:
            summation.advance()
        except RoundFailedError as error:
            raise RoundFailedError(f"{error}{exchange.why()}") from None
    included = np.asarray(summation.included, np.int64)
    sent, received = int(upload[included].sum()), int(download[included].sum())
    return Summed(summation.total, included, sent, received)
