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

The signed sum (signed_node.py) signs the public keys, and unmasks in two stages:

confirm    for each peer, the secret that is wanted   its signature on that list
unmask     a threshold of identities, each with its   its own share, then one for each peer
           signature
"""

import hashlib
from collections.abc import Iterable
from functools import lru_cache

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256, SHA384
from cryptography.hazmat.primitives.kdf.concatkdf import ConcatKDFHash
from xxhash import xxh3_64_digest

from fedfreq.errors import MalformedError
from fedfreq.summation.cohort import Cohort
from fedfreq.summation.residues import Layout
from fedfreq.summation.shamir import SHARE_BYTES

STAGES = ("advertise", "share", "input", "unmask")
SIGNED_STAGES = ("advertise", "share", "input", "confirm", "unmask")
ADVERTISE, SHARE, INPUT, UNMASK = range(4)
CONFIRM = 3
# Which of a peer's secrets the server wants a share of: flags, one byte a peer.
NEITHER, SELF_SEED, RECOVERY_KEY = 0, 1, 2

CHECKSUM_BYTES = 8
FRAME_BYTES = 1 + CHECKSUM_BYTES
PUBLIC_KEY_BYTES = 32
SIGNATURE_BYTES = 64
SIGNED_BYTES = PUBLIC_KEY_BYTES + SIGNATURE_BYTES  # An identity, then its signature.
DIGEST_BYTES = 32
KEY_BYTES = 16
TAG_BYTES = 16
COMMITMENT_BYTES = 16
SEALED_BYTES = 2 * SHARE_BYTES + TAG_BYTES

_NONCE = bytes(12)  # Every key seals one message.
_SHA256, _SHA384 = SHA256(), SHA384()


@lru_cache(maxsize=16)
def digests(
    cohort: Cohort, layout: Layout, session: bytes, config: bytes = b""
) -> tuple[bytes, ...]:
    """For each stage, what ties its messages, states and keys to one round.

    Keys depend on the session alone, shares on the cohort too, and masks on everything. So a sum
    can be set up before its vectors are described.
    """
    keys = hashlib.sha256(b"fedfreq secure sum 3\n" + session).digest()
    shares = hashlib.sha256(keys + _numbers(cohort)).digest()
    masks = hashlib.sha256(shares + _numbers(layout) + config).digest()
    return keys, shares, masks, masks, masks


def _numbers(part: Cohort | Layout) -> bytes:
    """The form in which a plain sum lists reports has no bearing on masks."""
    numbers = (value for name, value in vars(part).items() if name not in ("named", "blocks"))
    return b" ".join(b"%d" % number for number in numbers) + b"\n"


def stage_of(message: bytes) -> int:
    return message[0] if message else 0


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


def join(*parts: bytes) -> bytes:
    """Each part behind its length, but for the last."""
    return b"".join([*(len(part).to_bytes(4) + part for part in parts[:-1]), parts[-1]])


def split(data: bytes, count: int) -> list[bytes]:
    """The ``count`` parts that were joined."""
    if count == 1:
        return [data]
    if len(data) < (end := 4 + int.from_bytes(data[:4])):
        raise MalformedError("a part of the message is cut short")
    return [data[4:end], *split(data[end:], count - 1)]


def exchange(private_key: X25519PrivateKey, public_key: bytes) -> bytes:
    try:
        return private_key.exchange(X25519PublicKey.from_public_bytes(public_key))
    except ValueError:
        raise MalformedError("a public key has the wrong length or a low order") from None


def pair_keys(agreed: bytes, digest: bytes, own: bytes, peer: bytes) -> bytes:
    """The pair seed, and the sealing keys from the lower public key to the higher and back.

    This is the one-step derivation of NIST SP 800-56C, which takes a single hash.
    """
    context = digest + own + peer if own < peer else digest + peer + own
    return ConcatKDFHash(_SHA384, 3 * KEY_BYTES, context).derive(agreed)


def mask_seed(seed: bytes, digest: bytes) -> bytes:
    """Masks cancel only between nodes that were told the same layout and configuration."""
    return ConcatKDFHash(_SHA256, KEY_BYTES, digest).derive(seed)


def key_statement(digest: bytes, public_key: bytes) -> bytes:
    return b"fedfreq key" + digest + public_key


def members_digest(digest: bytes, signed_keys: Iterable[bytes]) -> bytes:
    """Names a cohort's public keys with their identities, in whatever order they come."""
    members = sorted(entry[:-SIGNATURE_BYTES] for entry in signed_keys)
    return hashlib.sha256(digest + b"".join(members)).digest()


def list_statement(digest: bytes, members: bytes, wanted: Iterable[tuple[bytes, int]]) -> bytes:
    """For each identity: whether it survived, was masked with and dropped out, or neither."""
    listed = b"".join(identity + bytes([flag]) for identity, flag in sorted(wanted))
    return b"fedfreq list" + hashlib.sha256(digest + members + listed).digest()


def signer_of(signed: bytes, statement: bytes) -> bytes:
    """The identity in ``signed``, once its signature on the statement is verified."""
    identity, signature = signed[:PUBLIC_KEY_BYTES], signed[PUBLIC_KEY_BYTES:]
    try:
        Ed25519PublicKey.from_public_bytes(identity).verify(signature, statement)
    except (InvalidSignature, ValueError):
        raise MalformedError("a signature is forged, or is for another round or list") from None
    return identity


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
