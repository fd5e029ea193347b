"""The server's side of the signed sum: it relays the signatures as well.

It verifies them only so that a faulty node counts as a dropout. Privacy rests on the nodes' checks.
"""

from functools import cached_property

from fedfreq.errors import MalformedError
from fedfreq.summation import wire
from fedfreq.summation.cohort import Cohort, most_signed_dropouts
from fedfreq.summation.residues import Layout
from fedfreq.summation.secure_server import SecureSum
from fedfreq.summation.wire import PUBLIC_KEY_BYTES


class SignedSum(SecureSum):
    """A SecureSum among nodes that verify each other, in a cohort from ``Cohort.on_roster``."""

    stages = wire.SIGNED_STAGES
    most_dropouts = staticmethod(most_signed_dropouts)

    def __init__(self, cohort: Cohort, layout: Layout, session: bytes) -> None:
        super().__init__(cohort, layout, session)
        self._signed_keys: dict[int, bytes] = {}
        self._identities: dict[int, bytes] = {}
        self._confirmations: list[bytes] = []

    def _body(self, position: int) -> bytes:
        if self.stage == wire.SHARE:
            return b"".join([self._signed_keys[peer] for peer in self._peers[position]])
        if self.stage > wire.CONFIRM:
            return b"".join(self._confirmations[: self.cohort.threshold])
        return super()._body(position)

    def _take(self, position: int, body: bytes) -> None:
        if self.stage == wire.ADVERTISE:
            key, signed = body[:PUBLIC_KEY_BYTES], body[PUBLIC_KEY_BYTES:]
            identity = wire.signer_of(signed, wire.key_statement(self._digests[self.stage], key))
            if identity in self._identities.values():
                raise MalformedError("another node has signed with this identity")
            super()._take(position, key)
            self._signed_keys[position], self._identities[position] = body, identity
        elif self.stage == wire.CONFIRM:
            if wire.signer_of(body, self._statement) != self._identities[position]:
                raise MalformedError("the signature is another node's")
            self._confirmations.append(body)
        else:
            super()._take(position, body)

    def _needed(self) -> int:
        return self.cohort.threshold if self.stage == wire.CONFIRM else super()._needed()

    @cached_property
    def _statement(self) -> bytes:
        members = wire.members_digest(self._digests[wire.SHARE], self._signed_keys.values())
        wanted = [(identity, self._wanted(node)) for node, identity in self._identities.items()]
        return wire.list_statement(self._digests[wire.CONFIRM], members, wanted)
