"""The kinds of sum. All that differs between them is here, and a new kind is a new entry."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from fedfreq.summation import wire
from fedfreq.summation.base import Sum
from fedfreq.summation.cohort import BREACH, Cohort, check_cohort
from fedfreq.summation.plain import PlainSum, plain_reply, reply_bytes
from fedfreq.summation.residues import Layout
from fedfreq.summation.secure_node import secure_reply
from fedfreq.summation.secure_server import SecureSum
from fedfreq.summation.shamir import SHARE_BYTES


@dataclass(frozen=True)
class Traffic:
    """Bytes that a node sends and receives, its X25519 exchanges, and bytes of mask it expands."""

    upload: int
    download: int = 0
    key_exchanges: int = 0
    mask_bytes: int = 0


class Aggregator(ABC):
    """Until a kind says otherwise it hides nothing: results say so, and nodes refuse it."""

    server: ClassVar[type[Sum]]
    reply: ClassVar[Callable[..., tuple[bytes, bytes]]]
    hides_vectors: ClassVar[bool] = False
    fewest_nodes: ClassVar[int] = 1

    def cohort(
        self, size: int, colluders: float, max_dropout: float, neighbours: int | None
    ) -> Cohort:
        """A round's threat model, from shares of its nodes."""
        return Cohort.unmasked(size, math.ceil(max_dropout * size - 1e-9))

    def leak(self, cohort: Cohort) -> str | None:
        """Why the server may learn more than the sum of the cohort's vectors, if it may."""
        return "Vectors were not masked, so the server saw each node's, with little or no noise."

    @abstractmethod
    def check(self, cohort: Cohort, min_size: int, min_colluders_share: float) -> None:
        """At a node: raise RefusedError if the cohort hides less than the node's floors ask."""

    @abstractmethod
    def traffic(self, cohort: Cohort, layout: Layout, users_per_node: int = 1) -> Traffic:
        """One node's costs in a round without dropouts."""


class Plain(Aggregator):
    server, reply = PlainSum, staticmethod(plain_reply)

    def check(self, cohort: Cohort, min_size: int, min_colluders_share: float) -> None:
        """A node that allows a plain sum relies on no peer."""

    def traffic(self, cohort: Cohort, layout: Layout, users_per_node: int = 1) -> Traffic:
        return Traffic(reply_bytes(layout, users_per_node))


class Secure(Aggregator):
    server, reply = SecureSum, staticmethod(secure_reply)
    hides_vectors = True
    fewest_nodes = 3  # two honest ones, and a colluder

    def cohort(
        self, size: int, colluders: float, max_dropout: float, neighbours: int | None
    ) -> Cohort:
        return Cohort.derive(size, colluders, max_dropout, neighbours)

    def leak(self, cohort: Cohort) -> str | None:
        weak = cohort.breach > BREACH
        return "Nodes had too few neighbours to withstand the stated colluders." if weak else None

    def check(self, cohort: Cohort, min_size: int, min_colluders_share: float) -> None:
        check_cohort(cohort, min_size, min_colluders_share)

    def traffic(self, cohort: Cohort, layout: Layout, users_per_node: int = 1) -> Traffic:
        peers = cohort.neighbours
        frames = len(wire.STAGES) * wire.FRAME_BYTES
        shares = wire.share_reply_bytes(peers) + (1 + peers) * SHARE_BYTES
        return Traffic(
            upload=frames + wire.PUBLIC_KEY_BYTES + shares + layout.packed_bytes,
            download=frames + peers * (wire.PUBLIC_KEY_BYTES + 1 + wire.SEALED_BYTES + 1),
            key_exchanges=peers,
            mask_bytes=(1 + peers) * layout.mask_bytes,
        )


AGGREGATORS: dict[str, Aggregator] = {"secure": Secure(), "plain": Plain()}


def traffic(cohort: Cohort, layout: Layout, secure: bool, users_per_node: int = 1) -> Traffic:
    """One node's costs in a `SecureSum` or a `PlainSum`, for callers that drive those directly."""
    return (Secure() if secure else Plain()).traffic(cohort, layout, users_per_node)
