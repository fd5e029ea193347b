"""A node's side of the secure sum (Bonawitz et al. 2017), as a function of its saved state.

The vector leaves under a self mask and one pair mask for each peer. Two secrets are shared among
the peers: the self mask's seed, and a recovery key that seals the pair masks' seeds. The server
gets the first if the vector is in the sum and the second if it is not, never both.

Bonawitz et al. share a second private key where we share the recovery key. Either one reveals
the node's pair seeds and nothing else: our private key is never shared, and a pair's seed and its
two sealing keys are independent outputs of a key derivation. So one exchange does the work of two.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import ClassVar

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedfreq.arrays import Ints
from fedfreq.errors import MalformedError, RefusedError
from fedfreq.summation import wire
from fedfreq.summation.cohort import Cohort
from fedfreq.summation.residues import Layout, Residues
from fedfreq.summation.shamir import NO_SHARE, SHARE_BYTES, deal
from fedfreq.summation.wire import KEY_BYTES

# What a node keeps for each peer after the share stage: whether it adds (1) or subtracts (0) their
# mask, the mask's seed, and the key that opens the peer's shares.
_LINK_BYTES = 1 + 2 * KEY_BYTES
# And after the input stage: whether it masked with the peer, and its shares of the two secrets.
_HELD_BYTES = 1 + 2 * SHARE_BYTES


def secure_reply(
    state: bytes,
    request: bytes,
    cohort: Cohort,
    layout: Layout,
    session: bytes,
    vector: Callable[[], Ints],
    config: bytes = b"",
) -> tuple[bytes, bytes]:
    """Answer one stage of a SecureSum: the node's new state and its reply.

    ``state`` is empty at first. It is secret, and must replace the old one before the reply is
    sent: that is what keeps a node from answering a stage twice. ``vector`` gives the input, of
    shape (length,), and is called once, after the input stage's request has passed every check.
    ``cohort`` counts from the share stage on, and ``layout`` and ``config`` from the input stage.
    """
    return SecureNode(cohort, layout, session, vector, config).reply(state, request)


@dataclass
class SecureNode:
    stages: ClassVar[tuple[str, ...]] = wire.STAGES

    cohort: Cohort
    layout: Layout
    session: bytes
    vector: Callable[[], Ints]
    config: bytes

    def reply(self, state: bytes, request: bytes) -> tuple[bytes, bytes]:
        """A state is the digest of the stage last answered, the stage now due, and the secrets."""
        digests = wire.digests(self.cohort, self.layout, self.session, self.config)
        due = state[wire.DIGEST_BYTES] if state else wire.ADVERTISE
        if (stage := wire.stage_of(request)) >= len(self.stages):
            raise MalformedError(f"there is no stage {stage}")
        _, body = wire.unframe(digests[stage], request)
        if stage > wire.ADVERTISE and not self.cohort.neighbours:
            raise RefusedError("a secure sum needs a cohort with neighbours")
        if stage != due:
            fault = "was already answered" if stage < due else "came out of order"
            raise RefusedError(f"the {self.stages[stage]} stage {fault}")
        if state and not state.startswith(digests[stage - 1]):
            raise RefusedError("the round's terms differ from those of its earlier stages")
        kept, reply = self._answer(stage, state[wire.DIGEST_BYTES + 1 :], body, digests[stage])
        return digests[stage] + bytes([stage + 1]) + kept, wire.frame(digests[stage], stage, reply)

    def _answer(self, stage: int, kept: bytes, body: bytes, digest: bytes) -> tuple[bytes, bytes]:
        """The secrets to keep, and the body of the reply."""
        if stage == wire.ADVERTISE:
            return _advertise(body)
        if stage == wire.SHARE:
            return _share(kept, body, self.cohort, digest)
        if stage == wire.INPUT:
            return _mask(kept, body, self.cohort, self.layout, self.vector, digest)
        return b"", _unmask(kept, body, self.cohort)


def _advertise(body: bytes) -> tuple[bytes, bytes]:
    wire.expect_length(body, 0)
    private = secrets.token_bytes(32)
    return private, X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def _share(kept: bytes, body: bytes, cohort: Cohort, digest: bytes) -> tuple[bytes, bytes]:
    private_key = X25519PrivateKey.from_private_bytes(kept)
    own = private_key.public_key().public_bytes_raw()
    peers = wire.pieces(body, wire.PUBLIC_KEY_BYTES)
    if len(peers) > cohort.neighbours or len({own, *peers}) <= len(peers):
        raise MalformedError(f"a node has at most {cohort.neighbours} peers, with distinct keys")
    _require_peers(len(peers), cohort)

    self_seed, (own_share, *seed_shares) = deal(1 + len(peers), cohort.threshold)
    # A node that needs recovering is gone, so it has no use for a share of its own.
    recovery_key, (_, *key_shares) = deal(1 + len(peers), cohort.threshold)
    # Each kind of operation has a loop of its own, which keeps its code in the processor's cache.
    agreed = [wire.exchange(private_key, peer) for peer in peers]
    derived = [
        wire.pair_keys(secret, digest, own, peer)
        for peer, secret in zip(peers, agreed, strict=True)
    ]
    pair_seeds = [keys[:KEY_BYTES] for keys in derived]
    links, sealed = [], []
    for peer, keys, seed_share, key_share in zip(
        peers, derived, seed_shares, key_shares, strict=True
    ):
        upward, downward = keys[KEY_BYTES:-KEY_BYTES], keys[-KEY_BYTES:]
        adds, sending, receiving = (
            (b"\1", upward, downward) if own < peer else (b"\0", downward, upward)
        )
        links.append(adds + keys[:KEY_BYTES] + receiving)
        sealed.append(wire.seal(sending, seed_share + key_share))
    commitments = wire.commit(self_seed) + wire.commit(recovery_key)
    escrow = wire.seal(recovery_key, b"".join(pair_seeds))
    return b"".join([own_share, self_seed, *links]), b"".join([commitments, *sealed, escrow])


def _mask(
    kept: bytes,
    body: bytes,
    cohort: Cohort,
    layout: Layout,
    vector: Callable[[], Ints],
    digest: bytes,
) -> tuple[bytes, bytes]:
    own_share, self_seed = kept[:SHARE_BYTES], kept[SHARE_BYTES : 2 * SHARE_BYTES]
    links = wire.pieces(kept[2 * SHARE_BYTES :], _LINK_BYTES)
    present = body[: len(links)]
    if not set(present) <= {0, 1}:
        raise MalformedError("a peer is either present (1) or absent (0)")
    wire.expect_length(body, len(links) + sum(present) * wire.SEALED_BYTES)
    _require_peers(sum(present), cohort)

    masked = Residues.of(layout, vector())
    masks = [(self_seed, 1)]
    masks += [(link[1:-KEY_BYTES], 1 if link[0] else -1) for link in compress(links, present)]
    for seed, sign in [(wire.mask_seed(seed, digest), sign) for seed, sign in masks]:
        masked.add_mask(seed, sign)
    sealed = iter(wire.pieces(body[len(links) :], wire.SEALED_BYTES))
    held = [own_share]
    for link, is_present in zip(links, present, strict=True):
        # Shares that do not open are the peer's fault, and its other holders can stand in.
        shares = wire.unseal(link[-KEY_BYTES:], next(sealed)) if is_present else None
        held.append((b"\1" if is_present else b"\0") + (shares or 2 * NO_SHARE))
    return b"".join(held), masked.pack()


def _unmask(kept: bytes, body: bytes, cohort: Cohort) -> bytes:
    held = wire.pieces(kept[SHARE_BYTES:], _HELD_BYTES)
    wire.expect_length(body, len(held))
    shares = [kept[:SHARE_BYTES]]
    for entry, wanted in zip(held, body, strict=True):
        if wanted == wire.SELF_SEED | wire.RECOVERY_KEY:
            raise RefusedError("a node never gives both kinds of share for one peer")
        if wanted not in ((wire.SELF_SEED, wire.RECOVERY_KEY) if entry[0] else (wire.NEITHER,)):
            raise MalformedError("one kind of share is due for each peer that shared, and no other")
        shares.append(entry[1:-SHARE_BYTES] if wanted == wire.SELF_SEED else entry[-SHARE_BYTES:])
    _require_peers(body.count(wire.SELF_SEED), cohort)
    return b"".join(shares)


def _require_peers(peers: int, cohort: Cohort) -> None:
    """Enough peers for the threshold, and no more missing than the whole round may lose."""
    needed = max(cohort.threshold - 1, cohort.neighbours - cohort.dropouts, 1)
    if peers < needed:
        raise RefusedError(f"too few peers are left: {peers}, where this node needs {needed}")
