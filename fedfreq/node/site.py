"""All that differs between a deployed node and a simulated one."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.configs import HandshakeRequest, Offer, Opening, RoundConfig, SetUp, SumConfig
from fedfreq.domain import Domain
from fedfreq.summation import Signer
from fedfreq.users import Users


class Site(ABC):
    """A node's users and its guards. A guard declines by raising RefusedError."""

    domain: Domain | None = None
    """A domain that the node holds already, and need not be sent."""

    group: int = -1
    """The round that a simulation has put this node in, if any."""

    @abstractmethod
    def offer(self, opening: Opening) -> Offer:
        """The aggregations that the node accepts, of those asked for."""

    @abstractmethod
    def signer(self) -> Signer:
        """The node's signing key and its roster."""

    @abstractmethod
    def greet(self, handshake: HandshakeRequest) -> int:
        """Agree to a query, and return the node's label in it."""

    @abstractmethod
    def admit(self, config: SumConfig, source: str) -> None:
        """Agree to a round, before its first stage."""

    def release(self, handshake: HandshakeRequest, config: RoundConfig, domain: Domain) -> Users:
        """The users that a round asks, at a site that leaves `vector` as it is."""
        raise NotImplementedError

    def foresee(self, handshake: HandshakeRequest, config: RoundConfig) -> None:  # noqa: B027
        """Decline an admitted round unless the rest of its query is sure to fit the budget."""

    def vector(
        self,
        handshake: HandshakeRequest,
        config: RoundConfig,
        domain: Domain,
        rng: np.random.Generator,
    ) -> Ints:
        """Pay for a round, and return the node's (length,) vector with its noise."""
        return config.encode([self.release(handshake, config, domain)], domain, rng)

    def padded(self, cells: int) -> AbstractContextManager[object]:
        """Hides how long a block takes to make a vector of ``cells``."""
        return nullcontext()

    def record(
        self, session: bytes, stage: int, ticket: int, binding: bool, kept: bytes = b""
    ) -> int:
        """Note an answered stage before its reply leaves, and decline if it was answered before.

        Stages count up from 0. Stage 0 returns a ticket, to be kept with the session's secrets
        and shown at each later stage. Until a ``binding`` stage, a session may begin again with
        new secrets, as it does when a server resumes; that voids the old ticket. ``kept`` is for
        `recall`, until the next stage.
        """
        return 0

    def recall(self, session: bytes) -> tuple[int, bytes]:
        """After a restart: a session's ticket, and what its last stage kept."""
        return 0, b""

    def drops_out(self, set_up: SetUp, stage: int) -> bool:
        return False
