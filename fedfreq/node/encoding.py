"""Keeps a server from choosing a round whose encoding fails for some data only."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from fedfreq.configs import HandshakeRequest, RoundConfig
from fedfreq.domain import Domain
from fedfreq.errors import MalformedError
from fedfreq.node.timing import BATCH_ENTRIES
from fedfreq.protocols.bounding import MAX_BOUND
from fedfreq.randomness import generator
from fedfreq.statistic import statistic_of
from fedfreq.statistic.total import LEVELS
from fedfreq.users import Users


def rehearse(handshake: HandshakeRequest, config: RoundConfig, domain: Domain) -> None:
    """Refuse, from public facts alone, a round that some users could not answer.

    The encoder is run on made-up users, which also fills every cache that real ones would.
    """
    protocol, layout = config.protocol, config.layout
    if handshake.values != domain.has_values:
        raise MalformedError("the query and its domain disagree on whether there are values")
    if handshake.by != (domain.breakdown.column if domain.breakdown else ""):
        raise MalformedError("the query and its domain disagree on the breakdown")
    if protocol.discovers == domain.listed or (domain.pooled and len(domain) > 1):
        raise MalformedError("the round's protocol does not suit its domain")
    if layout.one_hot > protocol.one_hot or layout.counted > protocol.local:
        raise MalformedError("the layout promises what the protocol does not")
    try:
        _ = statistic_of(domain).counted(domain).fingerprints
        for sizes in ([1], [0, 1, min(len(domain), MAX_BOUND + 1)]):
            config.unnoised(_made_up(sizes, domain), domain, generator(0))
    except Exception as error:
        raise MalformedError("the round's parameters do not suit its domain") from error


def in_batches(users: Users, copies: int) -> Iterator[Users]:
    """Batches of about BATCH_ENTRIES, so that no bound or sketch multiplies a table in memory."""
    for batch in users.batches():
        block = np.minimum(batch.sizes, MAX_BOUND).cumsum() * copies // BATCH_ENTRIES
        edges = [0, *(np.flatnonzero(np.diff(block)) + 1).tolist(), len(batch)]
        yield from (batch.between(first, stop) for first, stop in pairwise(edges))


def _made_up(sizes: list[int], domain: Domain) -> Users:
    """Users of these sizes, with items outside the domain, and clipped and missing values.

    They are in the last group. Where rows count, one more user has enough for the highest tier.
    """
    items = [np.arange(size) for size in sizes]
    if statistic_of(domain).tiers > 1:
        items.append(np.zeros(LEVELS[-1], np.int64))
    item, count = np.concatenate(items), len(items)
    users = Users(
        np.arange(count, dtype=np.uint64),
        np.cumsum([0, *map(len, items)]),
        item,
        np.arange(count),
        names=None if domain.listed else [str(n) + "é" * (n % 99) for n in range(max(sizes))],
        group=np.full(count, domain.groups - 1) if domain.groups else None,
    )
    if not domain.has_values:
        return users
    kind = np.arange(len(item)) % 3
    return replace(users, value=kind.astype(float) - 1, clipped=kind == 2, missing=kind == 1)
