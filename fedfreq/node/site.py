"""All that differs between a deployed node and a simulated one."""

from abc import ABC, abstractmethod

from fedfreq.configs import HandshakeRequest, RoundConfig, SumConfig
from fedfreq.domain import Domain
from fedfreq.users import Users


class Site(ABC):
    """A node's users and its guards. A guard declines by raising RefusedError."""

    domain: Domain | None = None
    """A domain that the node holds already, and need not be sent."""

    group: int = -1
    """The round that a simulation has put this node in, if any."""

    @abstractmethod
    def greet(self, handshake: HandshakeRequest) -> int:
        """Agree to a query, and return the node's label in it."""

    @abstractmethod
    def admit(self, config: SumConfig, table: str) -> None:
        """Agree to a round, before its first stage."""

    @abstractmethod
    def release(self, handshake: HandshakeRequest, config: RoundConfig, domain: Domain) -> Users:
        """Pay for a round, and return the users that it asks."""

    def drops_out(self, config: SumConfig, stage: int) -> bool:
        return False
