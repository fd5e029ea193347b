"""The server's side of the secure sum: it relays keys and shares, adds, and removes the masks."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import combinations, islice
from typing import ClassVar

from fedfreq.errors import MalformedError, RoundFailedError
from fedfreq.randomness import generator
from fedfreq.summation import wire
from fedfreq.summation.base import BRING_BACK, Sum
from fedfreq.summation.cohort import Cohort, most_masked_dropouts
from fedfreq.summation.residues import Layout, Residues
from fedfreq.summation.shamir import NO_SHARE, SHARE_BYTES, rebuild
from fedfreq.summation.wire import COMMITMENT_BYTES, SEALED_BYTES

_FIELD = 2**255 - 19
# The u-coordinates of all points of order 2, 4 or 8 on Curve25519 and on its twist.
_LOW_ORDER = {
    0,
    1,
    _FIELD - 1,
    0x00B8495F16056286FDB1329CEB8D09DA6AC49FF1FAE35616AEB8413B7C7AEBE0,
    0x57119FD0DD4E22D8868E1C58C45C44045BEF839C55B1D0B1248C50A3BC959C5F,
}


class SecureSum(Sum):
    """Learns the sum of the included nodes' vectors and nothing else about them."""

    stages: ClassVar[tuple[str, ...]] = wire.STAGES
    input_stage = wire.INPUT
    most_dropouts = staticmethod(most_masked_dropouts)

    def __init__(self, cohort: Cohort, layout: Layout, session: bytes) -> None:
        if not cohort.neighbours:
            raise ValueError("a secure sum needs a cohort with neighbours")
        super().__init__(cohort, layout, session)
        self._keys: dict[int, bytes] = {}
        self._known_keys: set[bytes] = set()
        self._peers: dict[int, list[int]] = {}  # Sorted, and only those that advertised.
        self._dealt: dict[int, bytes] = {}  # Replies to the share stage.
        self._survivors: set[int] = set()
        self._revealed: dict[int, bytes] = {}  # Replies to the unmask stage.

    def _request(self, position: int) -> bytes:
        return wire.frame(self._digests[self.stage], self.stage, self._body(position))

    def _body(self, position: int) -> bytes:
        peers = self._peers.get(position, [])
        if self.stage == wire.ADVERTISE:
            return b""
        if self.stage == wire.SHARE:
            return b"".join([self._keys[peer] for peer in peers])
        if self.stage == wire.INPUT:
            sealed = [self._sealed(peer, position) for peer in peers if peer in self._dealt]
            return bytes([peer in self._dealt for peer in peers]) + b"".join(sealed)
        return bytes(map(self._wanted, peers))

    def _accept(self, position: int, data: bytes) -> None:
        stage, body = wire.unframe(self._digests[self.stage], data)
        if stage != self.stage:
            raise MalformedError(f"the reply is not for the {self.stages[self.stage]} stage")
        self._take(position, body)

    def _take(self, position: int, body: bytes) -> None:
        if (stage := self.stage) == wire.ADVERTISE:
            # A low-order or copied key would make the node's neighbours fail, so stop it here.
            if len(body) != wire.PUBLIC_KEY_BYTES or _has_low_order(body):
                raise MalformedError("a public key has the wrong length or a low order")
            if body in self._known_keys:
                raise MalformedError("another node has advertised this public key")
            self._known_keys.add(body)
            self._keys[position] = body
        elif stage == wire.SHARE:
            wire.expect_length(body, wire.share_reply_bytes(len(self._peers[position])))
            self._dealt[position] = body
        elif stage == wire.INPUT:
            self._sum.add(Residues.unpack(self.layout, body))
        else:
            wire.expect_length(body, (1 + len(self._peers[position])) * SHARE_BYTES)
            self._revealed[position] = body

    def _close(self) -> None:
        if self.stage == wire.ADVERTISE:
            self._peers = {
                position: sorted(self._answered.intersection(neighbours))
                for position, neighbours in draw_graph(self.cohort)
                if position in self._answered
            }
        elif self.stage == wire.INPUT:
            self._survivors = self._answered
        elif self.stage == len(self.stages) - 1:
            # Every secret first, so that a failure leaves the sum as it was.
            for seed, sign in list(self._leftover_masks()):
                self._sum.add_mask(wire.mask_seed(seed, self._digests[wire.INPUT]), -sign)
            self._dealt.clear()
            self._revealed.clear()

    def _slot(self, node: int, peer: int) -> int:
        """Where ``peer`` stands in the lists of ``node``."""
        return bisect_left(self._peers[node], peer)

    def _sealed(self, sender: int, recipient: int) -> bytes:
        start = 2 * COMMITMENT_BYTES + self._slot(sender, recipient) * SEALED_BYTES
        return self._dealt[sender][start : start + SEALED_BYTES]

    def _wanted(self, node: int) -> int:
        """After the input stage: the secret of ``node`` to ask for."""
        if node in self._survivors:
            return wire.SELF_SEED
        return wire.RECOVERY_KEY if node in self._dealt else wire.NEITHER

    def _leftover_masks(self) -> Iterator[tuple[bytes, int]]:
        """The seed and sign of each mask in the sum that no other mask cancels."""
        for node, dealt in self._dealt.items():
            peers = self._peers[node]
            if node in self._survivors:
                yield self._secret(node, dealt[:COMMITMENT_BYTES]), 1
            elif not self._survivors.isdisjoint(peers):
                recovery_key = self._secret(node, dealt[COMMITMENT_BYTES : 2 * COMMITMENT_BYTES])
                escrow = dealt[2 * COMMITMENT_BYTES + len(peers) * SEALED_BYTES :]
                if (seeds := wire.unseal(recovery_key, escrow)) is None:
                    raise _faulty(node)
                for peer, seed in zip(peers, wire.pieces(seeds, wire.KEY_BYTES), strict=True):
                    if peer in self._survivors:
                        yield seed, 1 if self._keys[peer] < self._keys[node] else -1

    def _secret(self, node: int, commitment: bytes) -> bytes:
        """Rebuild the secret that was asked for. One share more gets round a wrong one."""
        threshold = self.cohort.threshold
        shares = list(islice(self._shares(node), threshold + 1))
        if len(shares) < threshold:
            raise RoundFailedError(
                f"only {len(shares)} shares of node {node}'s secret came back in the unmask stage "
                f"and {threshold} are needed, so nothing was released: "
                + "raise --max-dropout, or " * (not self.cohort.complete)
                + BRING_BACK
            )
        for chosen in combinations(shares, threshold):
            if wire.commit(secret := rebuild(dict(chosen))) == commitment:
                return secret
        raise _faulty(node)

    def _shares(self, node: int) -> Iterator[tuple[int, bytes]]:
        """The revealed shares of a node's secret, with each holder's index in the deal."""
        for index, holder in enumerate([node, *self._peers[node]]):
            if holder in self._revealed:
                start = 0 if holder == node else (1 + self._slot(holder, node)) * SHARE_BYTES
                if (share := self._revealed[holder][start : start + SHARE_BYTES]) != NO_SHARE:
                    yield index, share


def draw_graph(cohort: Cohort) -> Iterator[tuple[int, list[int]]]:
    """Each position with its neighbours: the nearest on a ring in a fresh random order."""
    ring: list[int] = generator().permutation(cohort.size).tolist()
    before = cohort.neighbours // 2
    after = cohort.neighbours - before
    unrolled = ring * 3
    for place, position in enumerate(ring, cohort.size):
        yield position, unrolled[place - before : place] + unrolled[place + 1 : place + 1 + after]


def _has_low_order(key: bytes) -> bool:
    """Whether an exchange with this key would fail. X25519 ignores the top bit."""
    return int.from_bytes(key, "little") % 2**255 % _FIELD in _LOW_ORDER


def _faulty(node: int) -> RoundFailedError:
    return RoundFailedError(
        f"the masks of node {node} cannot be rebuilt in the unmask stage, so nothing was released: "
        "it or its peers sent wrong shares; run again without the faulty nodes"
    )
