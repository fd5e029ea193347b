"""What one round costs a node, by formula."""

from dataclasses import dataclass

from fedfreq.summation import wire
from fedfreq.summation.cohort import Cohort
from fedfreq.summation.plain import reply_bytes
from fedfreq.summation.residues import Layout
from fedfreq.summation.shamir import SHARE_BYTES


@dataclass(frozen=True)
class Traffic:
    """Bytes that a node sends and receives, its X25519 exchanges, and bytes of mask it expands."""

    upload: int
    download: int
    key_exchanges: int
    mask_bytes: int


def traffic(cohort: Cohort, layout: Layout, secure: bool, users_per_node: int = 1) -> Traffic:
    """One node's costs in a round without dropouts."""
    if not secure:
        return Traffic(reply_bytes(layout, users_per_node), 0, 0, 0)
    peers = cohort.neighbours
    frames = len(wire.STAGES) * wire.FRAME_BYTES
    shares = wire.share_reply_bytes(peers) + (1 + peers) * SHARE_BYTES
    return Traffic(
        upload=frames + wire.PUBLIC_KEY_BYTES + shares + layout.packed_bytes,
        download=frames + peers * (wire.PUBLIC_KEY_BYTES + 1 + wire.SEALED_BYTES + 1),
        key_exchanges=peers,
        mask_bytes=(1 + peers) * layout.mask_bytes,
    )
