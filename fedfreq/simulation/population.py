"""A simulation's users, spread over nodes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.options import MAX_NODES, MAX_ROUNDS
from fedfreq.simulation.datasets import Dataset
from fedfreq.simulation.sampling import deal, draw
from fedfreq.users import Users

DEFAULT_NODES = 100
ROUND_NODES = 3
MAX_ENTRIES = 100_000_000
_SPELL_OUT = 1 << 21  # Up to this many counted users, one entry each is the faster form.


@dataclass(frozen=True, eq=False)
class Part:
    """The users of some nodes. The i-th of ``span`` has ``users[edges[i]:edges[i + 1]]``."""

    span: range
    users: Users
    edges: Ints

    def users_at(self, node: int) -> Users:
        """A view of one node's users. Nodes keep their numbers in the whole population."""
        at = self.span.index(int(node))
        return self.users.between(self.edges[at], self.edges[at + 1])


@dataclass(frozen=True, eq=False)
class Population(Part):
    """All nodes. ``round_of`` (nodes,) numbers their rounds, if the data sets the rounds."""

    domain: Domain
    round_of: Ints | None = None

    @classmethod
    def split(
        cls, dataset: Dataset, nodes: int | None, rng: np.random.Generator, *, rounds: int = 1
    ) -> Self:
        """Spread the users over nodes. ``rounds`` only raises the default number of nodes.

        A node takes part in one round, so with both a node and a round column, a group that
        appears in several rounds is one node in each.
        """
        users, by_node, by_round = dataset.users, dataset.node_groups, dataset.round_groups
        if by_round and len(by_round.names) > MAX_ROUNDS:
            raise InputError(f"--round-column gives more than {MAX_ROUNDS:,} rounds")
        round_ = by_round.of if by_round else np.zeros(len(users), np.int64)
        if by_node:
            labels, node = np.unique(round_ << 32 | by_node.of, return_inverse=True)
            if len(labels) > MAX_NODES:
                raise InputError(f"--node-column gives more than {MAX_NODES:,} nodes")
            round_of, entries = labels >> 32, np.bincount(node)
            users = users.take(node.argsort(kind="stable"))
        else:
            totals = np.bincount(round_, users.count, minlength=1).astype(np.int64)
            least = ROUND_NODES * max(rounds, len(totals))
            shares = _shares(totals, nodes or max(min(users.total, DEFAULT_NODES), least))
            round_of = np.repeat(np.arange(len(totals)), shares)
            sizes = [_near_equal(*pair) for pair in zip(totals, shares, strict=True)]
            if dataset.in_random_order and not by_round:
                entries = sizes[0]
            else:
                users, entries = _dealt(users, round_, sizes, rng)
        edges = np.concatenate(([0], np.cumsum(entries)))
        return cls(
            range(len(entries)), users, edges, dataset.domain, round_of if by_round else None
        )

    @property
    def nodes(self) -> int:
        return len(self.span)

    @cached_property
    def node_sizes(self) -> Ints:
        """(nodes,) how many users each node has."""
        count = self.users.count
        before = self.edges if count is None else np.append(0, np.cumsum(count))[self.edges]
        return before[1:] - before[:-1]

    @property
    def largest_node(self) -> int:
        return int(self.node_sizes.max())

    def users_of(self, nodes: Ints) -> Users:
        """The users of ``nodes``, node after node."""
        nodes = np.asarray(nodes, np.int64)
        first, stop = self.edges[nodes], self.edges[nodes + 1]
        if len(nodes) and (first[1:] == stop[:-1]).all():
            return self.users.between(first[0], stop[-1])
        ends = np.cumsum(stop - first)
        return self.users.take(np.repeat(stop - ends, stop - first) + np.arange(ends[-1:].sum()))

    def divided(self, share: float, rng: np.random.Generator) -> tuple[Self, Self]:
        """Those left, and a ``share`` of the users: whole nodes at random, and part of one more."""
        order, sizes = rng.permutation(self.nodes), self.node_sizes
        before = np.empty_like(sizes)
        before[order] = sizes[order].cumsum() - sizes[order]
        wanted = (round(share * self.users.total) - before).clip(0, sizes)
        count = np.ones(len(self.users), np.int64) if self.users.count is None else self.users.count
        taken = count * np.repeat(wanted == sizes, np.diff(self.edges))
        for node in np.flatnonzero((wanted > 0) & (wanted < sizes)):
            own = slice(*self.edges[node : node + 2])
            taken[own] = draw(count[own], int(wanted[node]), rng)
        return self._with(count - taken), self._with(taken)

    def _with(self, count: Ints) -> Self:
        """The same nodes, with (entries,) so many users of each entry."""
        index = np.flatnonzero(count)
        users = self.users.take(index)
        users = users if users.count is None else replace(users, count=count[index])
        return replace(self, users=users, edges=index.searchsorted(self.edges))

    def part(self, nodes: range | slice) -> Part:
        """Some nodes alone: pickling the result takes no other node's data."""
        span = self.span[nodes] if isinstance(nodes, slice) else nodes
        index = np.arange(span.start, span.stop, span.step)
        edges = np.append(0, np.cumsum(self.edges[index + 1] - self.edges[index]))
        return Part(span, self.users_of(index), edges)


def _shares(totals: Ints, nodes: int) -> Ints:
    """(rounds,) each round's nodes: a few each, and the rest to even out the nodes' sizes."""
    if nodes < len(totals):
        raise InputError(f"--round-column gives {len(totals):,} rounds: --nodes cannot be fewer")
    least = min(ROUND_NODES, nodes // len(totals))
    wanted = np.maximum(totals * nodes / max(totals.sum(), 1) - least, 1e-9)
    cuts = np.rint(np.cumsum(wanted) / wanted.sum() * (nodes - least * len(totals)))
    return np.asarray(least + np.diff(cuts, prepend=0), np.int64)


def _near_equal(total: int, nodes: int) -> Ints:
    """(nodes,) sizes that add up to ``total``, with the larger ones evenly spaced."""
    return np.diff(np.arange(nodes + 1) * total // nodes).astype(np.int64)


def _dealt(
    users: Users, round_: Ints, sizes: list[Ints], rng: np.random.Generator
) -> tuple[Users, Ints]:
    """Deal each round's users into nodes of its ``sizes``; also give (nodes,) their entries."""
    count = users.count
    if count is None or users.total <= max(_SPELL_OUT, 4 * len(users)):
        rows = np.arange(len(users)) if count is None else np.repeat(np.arange(len(users)), count)
        # Who sits where in a simulation is no secret, and this generator shuffles faster.
        np.random.Generator(np.random.SFC64(rng.integers(1 << 63, size=4))).shuffle(rows)
        if len(sizes) > 1:
            rows = rows[round_[rows].astype(np.int16).argsort(kind="stable")]
        dealt, entries = replace(users, count=None).take(rows), np.concatenate(sizes)
    else:
        members = np.split(round_.argsort(kind="stable"), np.cumsum(np.bincount(round_))[:-1])
        rounds = list(zip(members, sizes, strict=True))
        if sum(np.minimum(count[rows], len(part)).sum() for rows, part in rounds) > MAX_ENTRIES:
            raise InputError("these users on so many nodes do not fit: lower --users or --nodes")
        hands = [hand for rows, part in rounds for hand in deal(rows, count[rows], part, rng)]
        entries = np.array([len(rows) for rows, _ in hands])
        rows, counts = map(np.concatenate, zip(*hands, strict=True))
        del hands
        dealt = replace(users, count=None).take(rows)
        del rows
        dealt = replace(dealt, count=counts.astype(np.int64))
    if count is not None:  # The users of one row are now apart, and each needs a key.
        dealt = replace(dealt, key=np.arange(len(dealt), dtype=np.uint64))
    return dealt, entries
