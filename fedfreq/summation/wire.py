"""The secure sum's messages, and the cryptography that both sides share.

A message is its stage (1 byte), a body and a checksum (8 bytes). A node knows its peers only by
their order in the list of keys, and every later list follows that order.

=========  =========================================  ==========================================
Stage      Request                                    Reply
=========  =========================================  ==========================================
advertise  nothing                                    public key
share      each peer's public key                     two commitments, a sealed pair of shares
                                                      for each peer, the sealed pair seeds
input      1 or 0 for each peer: whether it shared;   masked vector
           the sealed shares of those that did
unmask     for each peer, the secret that is wanted   its own share, then one for each peer
=========  =========================================  ==========================================
"""

import hashlib
from functools import lru_cache

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from xxhash import xxh3_64_digest

from fedfreq.errors import MalformedError
from fedfreq.summation.cohort import Cohort
from fedfreq.summation.residues import Layout
from fedfreq.summation.shamir import SHARE_BYTES

STAGES = ("advertise", "share", "input", "unmask")
ADVERTISE, SHARE, INPUT, UNMASK = range(4)
# Which of a peer's secrets the server wants a share of: flags, one byte a peer.
NEITHER, SELF_SEED, RECOVERY_KEY = 0, 1, 2

CHECKSUM_BYTES = 8
FRAME_BYTES = 1 + CHECKSUM_BYTES
PUBLIC_KEY_BYTES = 32
KEY_BYTES = 16
TAG_BYTES = 16
COMMITMENT_BYTES = 16
SEALED_BYTES = 2 * SHARE_BYTES + TAG_BYTES

_NONCE = bytes(12)  # Every key seals one message.


@lru_cache(maxsize=16)
def round_digest(cohort: Cohort, layout: Layout, session: bytes) -> bytes:
    """What ties states, messages and keys to one round."""
    numbers = " ".join(f"{number:d}" for part in (cohort, layout) for number in vars(part).values())
    return hashlib.sha256(f"fedfreq secure sum 1: {numbers}\n".encode() + session).digest()


def frame(digest: bytes, stage: int, body: bytes) -> bytes:
    """The checksum stops damaged and stray messages, which masks would hide; it stops no liar."""
    content = bytes([stage]) + body
    return content + xxh3_64_digest(content, int.from_bytes(digest[:8]))


def unframe(digest: bytes, message: bytes) -> tuple[int, bytes]:
    """A message's stage and body."""
    content, checksum = message[:-CHECKSUM_BYTES], message[-CHECKSUM_BYTES:]
    if not content or checksum != xxh3_64_digest(content, int.from_bytes(digest[:8])):
        raise MalformedError("the message is damaged or belongs to another round")
    return content[0], content[1:]


def share_reply_bytes(peers: int) -> int:
    return 2 * COMMITMENT_BYTES + peers * (SEALED_BYTES + KEY_BYTES) + TAG_BYTES


def expect_length(body: bytes, length: int) -> None:
    if len(body) != length:
        raise MalformedError(f"the message must hold {length} bytes, not {len(body)}")


def pieces(data: bytes, size: int) -> list[bytes]:
    if len(data) % size:
        raise MalformedError(f"{len(data)} bytes do not divide into pieces of {size}")
    return [data[start : start + size] for start in range(0, len(data), size)]


def exchange(private_key: X25519PrivateKey, public_key: bytes) -> bytes:
    try:
        return private_key.exchange(X25519PublicKey.from_public_bytes(public_key))
    except ValueError:
        raise MalformedError("a public key has the wrong length or a low order") from None


def commit(secret: bytes) -> bytes:
    """Lets the server check a rebuilt secret. Hiding, because the secret is a random key."""
    return hashlib.sha256(b"fedfreq commitment" + secret).digest()[:COMMITMENT_BYTES]


def seal(key: bytes, content: bytes) -> bytes:
    return AESGCM(key).encrypt(_NONCE, content, None)


def unseal(key: bytes, sealed: bytes) -> bytes | None:
    try:
        return AESGCM(key).decrypt(_NONCE, sealed, None)
    except InvalidTag:
        return None
