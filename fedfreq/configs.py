"""What the server tells nodes, as inert descriptions with a strict JSON form."""

import json
import struct
import typing
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, fields, is_dataclass
from functools import cache, cached_property, lru_cache
from itertools import chain
from typing import Any, Self, TypeVar

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.domain import Domain
from fedfreq.errors import MalformedError
from fedfreq.options import Options
from fedfreq.privacy.guarantee import Guarantee
from fedfreq.privacy.noise import draw
from fedfreq.protocols.base import Cost, Protocol
from fedfreq.protocols.registry import protocol_named
from fedfreq.statistic import statistic_of
from fedfreq.summation import AGGREGATORS, Aggregator, Cohort, Floors, Layout, wire
from fedfreq.users import Users

PARTS = ("all", "pilot", "rest")
NO_COHORT, NO_LAYOUT = Cohort.unmasked(1), Layout(1, 2)  # for the stages that need none
T = TypeVar("T")


@dataclass(frozen=True)
class _Json:
    @cached_property
    def as_bytes(self) -> bytes:
        return json.dumps(self, default=field_values, separators=(",", ":")).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            return build(cls, json.loads(data))
        except (TypeError, ValueError) as error:
            raise MalformedError(f"not a valid {cls.__name__}: {error}") from error


@dataclass(frozen=True)
class Opening(_Json):
    """Asks which of the ``aggregations`` a node accepts, and for its key under each.

    The keys are for round ``first_round``; with None, none is wanted.
    """

    PART: typing.ClassVar[str] = "opening"

    query: str
    _: KW_ONLY
    aggregations: tuple[str, ...]
    first_round: int | None = 0

    def __post_init__(self) -> None:
        if not 0 < len(self.aggregations) == len(AGGREGATORS.keys() & self.aggregations):
            raise ValueError("unknown aggregation")


@dataclass(frozen=True)
class HandshakeRequest(Opening):
    """Opens a query, so that a node can decline before anything is spent.

    The budget, ``name``, ``seeded`` and ``central`` are the server's promise; the node checks and
    prices each round again.
    ``simulation`` tells Flower's simulated nodes what data to hold; other nodes ignore it.
    ``by`` is the column of a breakdown.
    """

    PART = "handshake"

    table: str
    domain: str
    values: bool
    epsilon: float
    delta: float
    adjacency: str
    name: str
    seeded: bool
    central: bool
    simulation: str = ""
    by: str = ""

    @property
    def source(self) -> str:
        """A pilot and its rest ask different users only if they read the same rows alike.

        A row without an id is told from others by its content, and that includes its group.
        """
        return f"{self.table}\0{self.domain}" if self.by else self.table

    @classmethod
    def opening(cls, query: str, options: Options, domain: Domain) -> Self:
        promise = Guarantee.of(options)
        budget = promise.epsilon, promise.delta, promise.adjacency
        kind = options.protocol, options.seed is not None, options.noise == "central"
        data = options.table or "", domain.digest, domain.has_values
        return cls(
            query,
            *data,
            *budget,
            *kind,
            by=options.by or "",
            aggregations=options.aggregator_choices,
        )


@dataclass(frozen=True)
class Offer(_Json):
    """The aggregations that a node accepts, its floors, and a digest of its roster.

    A node with a ledger has paid for no round of the query from ``unpaid_from`` on.
    """

    aggregations: tuple[str, ...]
    floors: Floors = Floors()  # noqa: RUF009 (frozen)
    roster: str = ""
    unpaid_from: int | None = None


@dataclass(frozen=True)
class HandshakeResponse:
    """``pseudonym`` names the node within this query, across restarts.

    ``keys`` has a reply to the advertise stage, or nothing, for each aggregation on ``offer``.
    """

    pseudonym: int
    group: int
    has_domain: bool
    offer: Offer
    keys: tuple[bytes, ...]

    _FORMAT: typing.ClassVar[struct.Struct] = struct.Struct("<qh?")
    SIZE: typing.ClassVar[int] = _FORMAT.size

    def answering(self, request: Opening) -> bytes:
        """An offer of all that was asked, with no floors, goes without saying."""
        head = self._FORMAT.pack(self.pseudonym, self.group, self.has_domain)
        offer = b"" if self.offer == Offer(request.aggregations) else self.offer.as_bytes
        return head + wire.join(offer, wire.join(*self.keys)) * any((offer, *self.keys))

    @classmethod
    def read(cls, data: bytes, request: Opening) -> Self:
        if len(data) < cls.SIZE:
            raise MalformedError("not a valid HandshakeResponse")
        said, keys = wire.split(data[cls.SIZE :] or bytes(4), 2)
        offer = _offer(said) if said else Offer(request.aggregations)
        if not offer.aggregations or not set(offer.aggregations) <= set(request.aggregations):
            raise MalformedError("the node offers nothing that was asked for")
        count = len(offer.aggregations)
        each = tuple(wire.split(keys, count)) if keys else (b"",) * count
        pseudonym, group, has_domain = cls._FORMAT.unpack_from(data)
        return cls(pseudonym, group, has_domain, offer, each)


_offer = lru_cache(maxsize=16)(Offer.from_bytes)


@dataclass(frozen=True)
class _Summation(_Json):
    query: str
    cohort: Cohort
    aggregation: str

    def __post_init__(self) -> None:
        if self.aggregation not in AGGREGATORS:
            raise ValueError("unknown aggregation")

    @property
    def aggregator(self) -> Aggregator:
        return AGGREGATORS[self.aggregation]


@dataclass(frozen=True)
class SetUp(_Summation):
    """All that the keys and shares of round ``index`` depend on."""

    index: int

    @cached_property
    def session(self) -> bytes:
        return json.dumps([self.query, self.index, self.aggregation]).encode()


@dataclass(frozen=True)
class SumConfig(_Summation):
    """One summation. Its bytes are bound into the masks, so nodes on other settings fail."""

    layout: Layout

    @cached_property
    def set_up(self) -> SetUp:
        return SetUp(self.query, self.cohort, self.aggregation, getattr(self, "index", 0))


@dataclass(frozen=True)
class VectorConfig(SumConfig):
    """A secure sum of the app's own vectors, whose entries lie within +-``bound``."""

    bound: int


@dataclass(frozen=True)
class RoundConfig(SumConfig):
    """Round ``index`` of a query. ``part`` says which of a node's users it asks."""

    index: int
    name: str
    parameters: dict[str, Any]
    part: str
    central: bool
    delta: float
    adjacency: str
    seed: int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.part not in PARTS or self.adjacency not in ("add-remove", "replace"):
            raise ValueError("unknown part or adjacency")
        if not 0 < self.delta < 1:
            raise ValueError("delta is a probability")

    @cached_property
    def protocol(self) -> Protocol:
        """This imports ``name``, so a deployed node checks the name first."""
        try:
            return build(protocol_named(self.name), self.parameters)
        except (TypeError, ValueError) as error:
            raise MalformedError(f"not a valid {self.name} round: {error}") from error

    def cost(self, adjacency: str) -> Cost:
        return self.protocol.cost(self.delta, adjacency)

    def inflation(self, nodes: int) -> float:
        """The noise's variance in a sum of ``nodes`` vectors, over the accounted one."""
        return 1.0 if self.central else nodes / self.aggregator.noise_shares(self.cohort)

    def unnoised(self, users: Users, domain: Domain, rng: np.random.Generator) -> Ints:
        statistic = statistic_of(domain)
        held = statistic.contributions(users, domain, rng)
        return self.protocol.encode(held, statistic.counted(domain), rng)

    def encode(
        self, users: Iterable[Users], domain: Domain, rng: np.random.Generator, nodes: int = 1
    ) -> Ints:
        """The vector of ``nodes`` nodes that hold ``users``, with their part of the noise.

        A node adds the whole noise, or else 1 / (n - c - D) of it. Then a sum is opened only if at
        least n - D nodes are in it, and at most c of those can reveal or withhold their noise, so
        the rest hold the whole. Any more is independent noise on top, which cannot cost privacy.
        """
        vector = np.zeros(self.protocol.length, np.int64)
        for batch in chain.from_iterable(group.batches() for group in users):
            vector += self.unnoised(batch, domain, rng)
        if not self.central and (variance := self.protocol.noise()) is not None:
            vector += self.noise(variance, rng, nodes)
        return vector

    def noise(self, variance: Floats, rng: np.random.Generator, nodes: int) -> Ints:
        """What ``nodes`` nodes add to cells whose whole noise has the (cells,) variances."""
        return draw(variance, self.protocol.noise_dispersion, self.inflation(nodes), rng)


def field_values(instance: Any) -> dict[str, Any]:
    return {field.name: _plain(getattr(instance, field.name)) for field in fields(instance)}


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def build(kind: type[T], values: Mapping[str, Any]) -> T:
    """Make a dataclass from JSON values, refusing unknown names and wrong types."""
    hints = _hints(kind)  # type: ignore[arg-type]
    if not isinstance(values, Mapping) or not values.keys() <= hints.keys():
        raise TypeError(f"unknown fields for {kind.__name__}")
    return kind(**{name: _typed(hints[name], value) for name, value in values.items()})


_hints = cache(typing.get_type_hints)


def _typed(hint: Any, value: Any) -> Any:
    if isinstance(hint, type) and is_dataclass(hint):
        return build(hint, value)
    origin = typing.get_origin(hint)
    if origin is tuple:
        element = typing.get_args(hint)[0]
        return tuple(_typed(element, entry) for entry in value)
    if hint is float and type(value) is int:
        return float(value)
    if not isinstance(value, dict if origin is dict else hint) or value != value:
        raise TypeError(f"expected {getattr(hint, '__name__', hint)}")
    return value
