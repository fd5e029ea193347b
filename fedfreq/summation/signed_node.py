"""A node's side of the signed sum, which holds against a server that lies.

It is the variant of Bonawitz et al. (2017) for an active server: the secure sum on the complete
graph, with signed keys, and a round of signatures before any share is given. Of a cohort's n
members up to c collude, and t > (n + c) / 2. Why the server learns only a sum of n - D members:

1. A peer's key counts only under the signature of a distinct identity on the roster. The cohort
   and its list of keys salt every pair's secrets, so nodes that were told different lists can
   neither open each other's shares nor cancel each other's masks. Take those with the same list.
2. Each signs one statement: the configuration, whom it masked with, and who of those survived. It
   gives shares only as its statement says, and only once t survivors have signed the same. Two
   statements cannot both have t signers, so all shares follow one. Under it the server gets the
   self seeds of the survivors and the pair seeds of the dropouts, and c < t shares of the rest.
3. An honest signer has masked with every survivor. Any other honest survivor has masked with at
   least n - D >= t members, and so with an honest signer. These masks stay sealed, and cancel only
   in the sum of all the honest survivors, each under the same configuration. Those are at least
   n - D - c, which is the number of shares that makes the whole noise.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedfreq.arrays import Ints
from fedfreq.errors import MalformedError, RefusedError
from fedfreq.summation import wire
from fedfreq.summation.cohort import Cohort, quorum
from fedfreq.summation.residues import Layout
from fedfreq.summation.secure_node import SecureNode
from fedfreq.summation.wire import DIGEST_BYTES, PUBLIC_KEY_BYTES, SIGNED_BYTES


@dataclass(frozen=True)
class Signer:
    """A node's signing key, and the identities (Ed25519 public keys) on its roster."""

    key: Ed25519PrivateKey
    roster: Collection[bytes]

    @property
    def identity(self) -> bytes:
        return self.key.public_key().public_bytes_raw()

    def sign(self, statement: bytes) -> bytes:
        return self.identity + self.key.sign(statement)


def signed_reply(
    state: bytes,
    request: bytes,
    cohort: Cohort,
    layout: Layout,
    session: bytes,
    vector: Callable[[], Ints],
    config: bytes = b"",
    *,
    signer: Signer,
) -> tuple[bytes, bytes]:
    """Answer one stage of a SignedSum. The other arguments are those of ``secure_reply``."""
    return SignedNode(cohort, layout, session, vector, config, signer).reply(state, request)


@dataclass
class SignedNode(SecureNode):
    """Keeps what it has verified in front of the secure sum's own secrets."""

    stages = wire.SIGNED_STAGES

    signer: Signer

    def _answer(self, stage: int, kept: bytes, body: bytes, digest: bytes) -> tuple[bytes, bytes]:
        known, kept = wire.split(kept, 2) if kept else (b"", b"")
        if stage == wire.ADVERTISE:
            kept, key = super()._answer(stage, kept, body, digest)
            known = reply = key + self.signer.sign(wire.key_statement(digest, key))
        elif stage == wire.SHARE:
            peers = wire.pieces(body, PUBLIC_KEY_BYTES + SIGNED_BYTES)
            members = wire.members_digest(digest, [known, *peers])
            known = members + b"".join(self._identities(peers))
            keys = b"".join(peer[:PUBLIC_KEY_BYTES] for peer in peers)
            kept, reply = super()._answer(stage, kept, keys, members)
        elif stage == wire.INPUT:
            kept, reply = super()._answer(stage, kept, body, digest)
        elif stage == wire.CONFIRM:
            # This checks the list against whom the node masked with. The shares stay here for now.
            _, kept = super()._answer(wire.UNMASK, kept, body, digest)
            peers = wire.pieces(known[DIGEST_BYTES:], PUBLIC_KEY_BYTES)
            wanted = [(self.signer.identity, wire.SELF_SEED), *zip(peers, body, strict=True)]
            statement = wire.list_statement(digest, known[:DIGEST_BYTES], wanted)
            survivors = b"".join(identity for identity, flag in wanted if flag == wire.SELF_SEED)
            known, reply = wire.join(statement, survivors), self.signer.sign(statement)
        else:
            self._require_quorum(body, *wire.split(known, 2))
            return b"", kept
        return wire.join(known, kept), reply

    def _identities(self, peers: list[bytes]) -> list[bytes]:
        """Who signed each peer's key for this session, in a cohort that a quorum can bind."""
        cohort = self.cohort
        if not cohort.complete or cohort.threshold < quorum(cohort.size, cohort.colluders):
            raise RefusedError("a signed sum masks all pairs, with a threshold above (n + c) / 2")
        if cohort.size > len(self.signer.roster):
            raise RefusedError(f"a cohort of {cohort.size} is larger than this node's roster")
        digest = wire.digests(cohort, self.layout, self.session)[wire.ADVERTISE]
        identities = [
            wire.signer_of(
                peer[PUBLIC_KEY_BYTES:], wire.key_statement(digest, peer[:PUBLIC_KEY_BYTES])
            )
            for peer in peers
        ]
        if not set(identities) <= set(self.signer.roster):
            raise RefusedError("a peer is not on this node's roster")
        if len({self.signer.identity, *identities}) <= len(identities):
            raise MalformedError("a member of the roster is listed twice")
        return identities

    def _require_quorum(self, body: bytes, statement: bytes, survivors: bytes) -> None:
        signers = {wire.signer_of(signed, statement) for signed in wire.pieces(body, SIGNED_BYTES)}
        signers.intersection_update(wire.pieces(survivors, PUBLIC_KEY_BYTES))
        if len(signers) < self.cohort.threshold:
            raise RefusedError(
                f"{len(signers)} survivors signed this node's list, of {self.cohort.threshold} "
                "needed"
            )
