"""A server that tells each node its own story, and then strips every mask that it can."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from unittest.mock import patch

from fedfreq.errors import MalformedError, RefusedError
from fedfreq.summation import Cohort, Layout, Signer, secure_reply, signed_reply, wire
from fedfreq.summation.residues import Residues
from fedfreq.summation.shamir import NO_SHARE, SHARE_BYTES


@dataclass(frozen=True)
class Terms:
    cohort: Cohort
    layout: Layout
    session: bytes
    config: bytes = b""

    def frame(self, stage, body):
        return wire.frame(wire.digests(*vars(self).values())[stage], stage, body)

    def advertise(self, signer):
        """The body of a fresh advertisement, signed if there is a signer."""
        arguments = b"", self.frame(0, b""), self.cohort, self.layout, self.session, None
        reply = signed_reply(*arguments, signer=signer) if signer else secure_reply(*arguments)
        return reply[1][1 : -wire.CHECKSUM_BYTES]


@dataclass(frozen=True)
class Story:
    """A node is told of ``members``, that ``absent`` never shared, and that ``dropped`` left."""

    terms: Terms
    members: frozenset
    absent: frozenset = frozenset()
    dropped: frozenset = frozenset()


class Liar:
    """``ask(node, terms, request)`` reaches an honest node, and returns its reply or raises.

    ``puppets`` maps the nodes that the server plays to their Signer, or to None in an unsigned sum.
    The server is credited with their shares and pair seeds, and they sign whatever it likes.
    """

    def __init__(self, ask, stories, puppets, signed):
        self.ask, self.stories, self.puppets, self.signed = ask, stories, puppets, signed
        self.replies, self.refusals = defaultdict(dict), {}
        self.masks, self.pair_seeds, self.statements = defaultdict(list), {}, {}

    def peers(self, node):
        members = self.stories[node].members
        return [peer for peer in sorted(members - {node}) if peer in self.replies[wire.ADVERTISE]]

    def present(self, node):
        return [peer for peer in self.peers(node) if peer not in self.stories[node].absent]

    def body(self, node, stage):
        story, peers = self.stories[node], self.peers(node)
        if stage == wire.ADVERTISE:
            return b""
        if stage == wire.SHARE:
            return b"".join(self.replies[wire.ADVERTISE][peer] for peer in peers)
        if stage == wire.INPUT:
            sealed = [self._sealed(peer, node) for peer in self.present(node)]
            return bytes(peer not in story.absent for peer in peers) + b"".join(sealed)
        if stage == wire.CONFIRM:
            return bytes(self._wanted(node, peer) for peer in peers)
        statement, signatures = self.statements[node], self.replies[wire.CONFIRM]
        alike = [signatures[peer] for peer in signatures if self.statements[peer] == statement]
        return b"".join([*alike, *(puppet.sign(statement) for puppet in self.puppets.values())])

    def run(self, until=5):
        terms = next(iter(self.stories.values())).terms
        for node, signer in self.puppets.items():
            self.replies[wire.ADVERTISE][node] = terms.advertise(signer)
        for stage in range(min(until, 4 + self.signed)):
            for node in self.stories.keys() - self.refusals.keys():
                with suppress(MalformedError, RefusedError):
                    self.send(node, stage, self.body(node, stage))
        return self

    def send(self, node, stage, body):
        """The spies note which seeds the node used. `opened` decides which the server may know."""
        terms, mask_seed, seal, sign = (
            self.stories[node].terms,
            wire.mask_seed,
            wire.seal,
            Signer.sign,
        )

        def spy_mask(seed, digest):
            self.masks[node].append((seed, mask_seed(seed, digest)))
            return self.masks[node][-1][1]

        def spy_seal(key, content):
            self.pair_seeds[node] = wire.pieces(content, wire.KEY_BYTES)  # sealed last
            return seal(key, content)

        def spy_sign(signer, statement):
            self.statements[node] = statement
            return sign(signer, statement)

        with (
            patch.multiple(wire, mask_seed=spy_mask, seal=spy_seal),
            patch.object(Signer, "sign", spy_sign),
        ):
            try:
                reply = self.ask(node, terms, terms.frame(stage, body))
            except (MalformedError, RefusedError) as error:
                self.refusals[node] = str(error)
                raise
        self.replies[stage][node] = reply[1 : -wire.CHECKSUM_BYTES]

    def opened(self):
        """Each least set of honest nodes whose sum the server can read, with that sum."""
        recovered = [node for node in self.pair_seeds if self._knows(node, wire.RECOVERY_KEY)]
        known = {seed for node in recovered for seed in self.pair_seeds[node]}
        groups = []  # of nodes, with the masks on their sum that the server cannot strip
        for node in self.replies[wire.INPUT]:
            (_, own), *pairs = self.masks[node]
            nodes, hidden = {node}, set() if self._knows(node, wire.SELF_SEED) else {own}
            for peer, (seed, mask) in zip(self.present(node), pairs, strict=True):
                hidden |= set() if peer in self.puppets or seed in known else {mask}
            for other in [group for group in groups if group[1] & hidden]:
                groups.remove(other)
                nodes, hidden = nodes | other[0], hidden ^ other[1]
            groups.append((nodes, hidden))
        return {frozenset(nodes): self._stripped(nodes) for nodes, hidden in groups if not hidden}

    def _stripped(self, nodes):
        layout = self.stories[min(nodes)].terms.layout
        total, keys = Residues(layout), self.replies[wire.ADVERTISE]
        uses = Counter(mask for node in nodes for _, mask in self.masks[node])
        for node in nodes:
            total.add(Residues.unpack(layout, self.replies[wire.INPUT][node]))
            signs = [1, *(1 if keys[node] < keys[peer] else -1 for peer in self.present(node))]
            for (_, mask), sign in zip(self.masks[node], signs, strict=True):
                if uses[mask] == 1:
                    total.add_mask(mask, -sign)
        return total.signed()

    def _knows(self, node, secret):
        shares = len(self.puppets.keys() & self.peers(node))
        for holder, reply in self.replies[3 + self.signed].items():
            if holder == node:
                shares += secret == wire.SELF_SEED
            elif node in self.peers(holder) and self._wanted(holder, node) == secret:
                slot = 1 + self.peers(holder).index(node)
                shares += wire.pieces(reply, SHARE_BYTES)[slot] != NO_SHARE
        return shares >= self.stories[node].terms.cohort.threshold

    def _wanted(self, node, peer):
        story = self.stories[node]
        if peer in story.absent:
            return wire.NEITHER
        return wire.RECOVERY_KEY if peer in story.dropped else wire.SELF_SEED

    def _sealed(self, sender, recipient):
        if sender not in self.replies[wire.SHARE] or recipient not in self.peers(sender):
            return bytes(wire.SEALED_BYTES)
        sealed = self.replies[wire.SHARE][sender][2 * wire.COMMITMENT_BYTES :]
        return sealed[self.peers(sender).index(recipient) * wire.SEALED_BYTES :][
            : wire.SEALED_BYTES
        ]


def isolating(terms, puppets):
    """Stories that single out node 0: it masks with few, and the rest hear that those have left."""
    size, dropouts = terms.cohort.size, terms.cohort.dropouts
    everyone = frozenset(range(size))
    honest = sorted(everyone - set(puppets))
    unheard, partners = frozenset(honest[1 : 1 + dropouts]), frozenset(honest[1 + dropouts :])
    stories = {node: Story(terms, everyone, dropped=partners - {node}) for node in honest}
    return stories | {0: Story(terms, everyone, absent=unheard)}
