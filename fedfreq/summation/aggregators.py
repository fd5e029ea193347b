"""The kinds of sum. All that differs between them is here, and a new kind is a new entry."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from fedfreq.errors import RefusedError
from fedfreq.summation import wire
from fedfreq.summation.base import Sum
from fedfreq.summation.cohort import BREACH, MAX_SIZE, Cohort, check_cohort, check_colluders
from fedfreq.summation.plain import PlainSum, plain_reply, reply_bytes
from fedfreq.summation.residues import Layout
from fedfreq.summation.secure_node import secure_reply
from fedfreq.summation.secure_server import SecureSum
from fedfreq.summation.shamir import SHARE_BYTES
from fedfreq.summation.signed_node import Signer, signed_reply
from fedfreq.summation.signed_server import SignedSum

Reply = Callable[..., tuple[bytes, bytes]]


@dataclass(frozen=True)
class Traffic:
    """Bytes that a node sends and receives, its X25519 exchanges, and bytes of mask it expands."""

    upload: int
    download: int = 0
    key_exchanges: int = 0
    mask_bytes: int = 0


@dataclass(frozen=True)
class Floors:
    """What a node's operator asks of a cohort. ``roster`` is the size of the node's, if any."""

    min_cohort: int = 1
    max_cohort: int = MAX_SIZE
    min_colluders: float = 0.0
    roster: int = 0


class Aggregator(ABC):
    """Until a kind says otherwise it hides nothing: results say so, and nodes refuse it.

    mode:          its value of --trust-mode, if it has one
    needs:         the key of a node's config that allows it, if it needs one
    hides_vectors: vectors leave under masks
    whole_noise:   each vector holds all the noise, and is private by itself
    """

    server: ClassVar[type[Sum]]
    reply: ClassVar[Reply]
    mode: ClassVar[str | None] = None
    needs: ClassVar[str | None] = "allow-unmasked"
    hides_vectors: ClassVar[bool] = False
    whole_noise: ClassVar[bool] = False
    signed: ClassVar[bool] = False
    fewest_nodes: ClassVar[int] = 1

    def cohort(
        self, size: int, colluders: float, max_dropout: float, neighbours: int | None, roster: int
    ) -> Cohort:
        """A round's threat model, from shares of its nodes or of the ``roster``."""
        return Cohort.unmasked(size, math.ceil(max_dropout * size - 1e-9))

    def noise_shares(self, cohort: Cohort) -> int:
        """How many nodes' shares make up the accounted noise."""
        return 1 if self.whole_noise else cohort.honest

    def replier(self, signer: Callable[[], Signer]) -> Reply:
        """A node's side, with the arguments of ``secure_reply``."""
        return type(self).reply

    def leak(self, cohort: Cohort) -> str | None:
        """Why the server may learn more than the sum of the cohort's vectors, if it may."""
        return "Vectors were not masked, so the server saw each node's, with little or no noise."

    def check(self, cohort: Cohort, floors: Floors) -> None:
        """Raise RefusedError if the cohort hides less than a node's floors ask."""
        # The larger the cohort that the server claims, the smaller a node's share of the noise.
        if not floors.min_cohort <= cohort.size <= floors.max_cohort:
            raise RefusedError(
                f"a cohort has {cohort.size} nodes, where this node's min-cohort is "
                f"{floors.min_cohort} and its max-cohort {floors.max_cohort}"
            )

    @abstractmethod
    def traffic(self, cohort: Cohort, layout: Layout, users_per_node: int = 1) -> Traffic:
        """One node's costs in a round without dropouts."""


class Plain(Aggregator):
    server, reply = PlainSum, staticmethod(plain_reply)

    def traffic(self, cohort: Cohort, layout: Layout, users_per_node: int = 1) -> Traffic:
        return Traffic(reply_bytes(layout, users_per_node))


class WholeNoise(Plain):
    """No peer and no word of the server's enters a node's noise, so nothing needs checking."""

    mode, needs, whole_noise = "whole-noise", None, True

    def cohort(
        self, size: int, colluders: float, max_dropout: float, neighbours: int | None, roster: int
    ) -> Cohort:
        return Cohort.unmasked(size, size)

    def leak(self, cohort: Cohort) -> str | None:
        return None

    def check(self, cohort: Cohort, floors: Floors) -> None:
        pass


class Secure(Aggregator):
    server: ClassVar[type[Sum]] = SecureSum
    reply: ClassVar[Reply] = staticmethod(secure_reply)
    mode = needs = "trust-server"
    hides_vectors = True
    fewest_nodes = 3  # two honest ones, and a colluder

    def cohort(
        self, size: int, colluders: float, max_dropout: float, neighbours: int | None, roster: int
    ) -> Cohort:
        return Cohort.derive(size, colluders, max_dropout, neighbours)

    def leak(self, cohort: Cohort) -> str | None:
        weak = cohort.breach > BREACH
        return "Nodes had too few neighbours to withstand the stated colluders." if weak else None

    def check(self, cohort: Cohort, floors: Floors) -> None:
        super().check(cohort, floors)
        check_cohort(cohort, floors.min_cohort, floors.min_colluders)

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


class Signed(Secure):
    server, reply = SignedSum, staticmethod(signed_reply)
    mode = needs = "roster"
    signed = True

    def cohort(
        self, size: int, colluders: float, max_dropout: float, neighbours: int | None, roster: int
    ) -> Cohort:
        return Cohort.on_roster(size, max(roster, size), colluders, max_dropout)

    def replier(self, signer: Callable[[], Signer]) -> Reply:
        return partial(signed_reply, signer=signer())

    def check(self, cohort: Cohort, floors: Floors) -> None:
        """The server picks the cohort, so it can put every colluder of the roster in it."""
        super().check(cohort, floors)
        check_colluders(cohort, floors.roster, floors.min_colluders)

    def traffic(self, cohort: Cohort, layout: Layout, users_per_node: int = 1) -> Traffic:
        unsigned = super().traffic(cohort, layout)
        signatures = (cohort.neighbours + cohort.threshold) * wire.SIGNED_BYTES
        return replace(
            unsigned,
            upload=unsigned.upload + wire.FRAME_BYTES + 2 * wire.SIGNED_BYTES,
            download=unsigned.download + wire.FRAME_BYTES + signatures,
        )


AGGREGATORS: dict[str, Aggregator] = {
    "roster": Signed(),
    "secure": Secure(),
    "whole-noise": WholeNoise(),
    "plain": Plain(),
}
MODES = {kind.mode: name for name, kind in AGGREGATORS.items() if kind.mode}
"""The aggregator of each --trust-mode, the best first."""


def traffic(cohort: Cohort, layout: Layout, secure: bool, users_per_node: int = 1) -> Traffic:
    """One node's costs in a `SecureSum` or a `PlainSum`, for callers that drive those directly."""
    return (Secure() if secure else Plain()).traffic(cohort, layout, users_per_node)
