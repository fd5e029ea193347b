"""One summation among nodes, as a series of exchanges."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from fedfreq.configs import NO_LAYOUT, SetUp, SumConfig
from fedfreq.errors import MalformedError, RoundFailedError
from fedfreq.messages import NO_QUERY
from fedfreq.summation import wire

from .exchange import Exchange
from .handshake import Handshake
from .tampering import OVER_CLAIM, OverClaimError


class Summing:
    """Sums the vectors of the nodes whose pseudonyms are ``members``.

    ``upload`` and ``download`` are (members,) bytes.
    """

    def __init__(self, set_up: SetUp, members: Sequence[int], handshake: Handshake) -> None:
        self.set_up, self.members, self.handshake = set_up, members, handshake
        self.sum = set_up.aggregator.server(set_up.cohort, NO_LAYOUT, set_up.session)
        self.upload, self.download = np.zeros((2, len(members)), np.int64)
        self._reasons: Counter[str] = Counter()

    @property
    def carries_data(self) -> bool:
        return self.sum.stage == self.sum.input_stage

    @property
    def over_claims(self) -> int:
        """How many nodes the sum's screen has turned away."""
        return self._reasons[OVER_CLAIM]

    def exchanges(
        self, config: SumConfig, domain: bytes = b"", following: "Summing | None" = None
    ) -> Iterator[Exchange]:
        """Yield each stage, to be carried out. Raise RoundFailedError if too few nodes are left.

        From the input stage on, these also set up the ``following`` sum, of the same members. That
        stops if one is missing, so that it can be set up afresh with a node that has come back.
        """
        self.sum.bind(config.layout, config.as_bytes)
        if self.set_up.index == self.handshake.request.first_round and not self.carries_data:
            self._take_keys()
        first = {"config": config.as_bytes} | ({"domain": domain} if domain else {})
        opening = first
        while not self.sum.done:
            early = self.sum.stage < self.sum.input_stage
            rider = None if early or not following or following.carries_data else following
            yield (exchange := self._exchange(opening, rider))
            if (early or self.carries_data) and (absent := self.sum.awaited()):
                restarted = [self.members[place] for place in absent]
                lost = self._reasons.pop(NO_QUERY, 0)
                back = yield from self.handshake.rejoin(restarted if lost else ())
                if back.intersection(restarted):
                    yield self._exchange(first, rider, back)
            try:
                self.sum.advance()
            except RoundFailedError as error:
                raise RoundFailedError(f"{error}{exchange.why()}") from None
            if rider and rider.sum.awaited():
                following = None
            elif rider:
                rider.sum.advance()
            opening = {}

    def _take_keys(self) -> None:
        for place, member in enumerate(self.members):
            with suppress(MalformedError):
                self._receive(place, self.handshake.key(member, self.set_up.aggregation))
        self.sum.advance()

    def _exchange(
        self,
        opening: Mapping[str, bytes],
        rider: "Summing | None",
        only: Collection[int] | None = None,
    ) -> Exchange:
        handshake, places = self.handshake, {}
        with_no_domain = {name: part for name, part in opening.items() if name != "domain"}

        def requests() -> Iterator[tuple[int, Mapping[str, bytes]]]:
            ahead = dict(rider.sum.requests()) if rider else {}
            for place, body in self.sum.requests():
                node = handshake.node_ids.get(member := self.members[place])
                if node is not None and (only is None or member in only):
                    places[node] = place
                    self.download[place] += len(body) + len(opening.get("config", b""))
                    parts = {"body": body}
                    parts |= opening if node in handshake.lack_domain else with_no_domain
                    if rider:
                        parts["next"] = ahead.get(place, b"")
                        rider.download[place] += len(parts["next"])
                    yield node, parts

        def receive(node: int, body: bytes) -> None:
            ahead, body = wire.split(body, 2) if rider else (b"", body)
            try:
                self._receive(places[node], body)
            except OverClaimError:
                self._reasons[OVER_CLAIM] += 1
                return
            handshake.lack_domain.discard(node)
            if rider:
                with suppress(MalformedError):
                    rider._receive(places[node], ahead)

        size = self.sum.layout.packed_bytes if self.carries_data else 1
        timeout = handshake.options.timeout
        return Exchange(handshake.action, timeout, requests(), receive, size, self._reasons)

    def _receive(self, place: int, body: bytes) -> None:
        self.sum.receive(place, body)
        self.upload[place] += len(body)
