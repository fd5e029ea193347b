"""A node's answer to each request. It may be a new process each time, so all state is bytes."""

import hashlib
import secrets
from collections.abc import Callable, Mapping
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from fedfreq.arrays import Ints
from fedfreq.configs import (
    HandshakeRequest,
    HandshakeResponse,
    Opening,
    RoundConfig,
    VectorConfig,
)
from fedfreq.domain import Domain
from fedfreq.errors import MalformedError, RefusedError
from fedfreq.messages import NO_QUERY
from fedfreq.node.site import Site
from fedfreq.node.stages import State, first_keys, step
from fedfreq.randomness import generator
from fedfreq.statistic import statistic_of

_handshake = lru_cache(maxsize=4)(HandshakeRequest.from_bytes)
_domain = lru_cache(maxsize=1)(Domain.from_bytes)


def answer_query(request: Mapping[str, bytes], state: State, site: Site) -> bytes:
    if "handshake" in request:
        handshake = _handshake(request["handshake"])
        offer = site.offer(handshake)
        state["label"] = site.greet(handshake)
        state["handshake"] = request["handshake"]
        known = (site.domain and site.domain.digest, state.get("digest"))
        keys = first_keys(handshake, offer, state, site)
        who = state["label"], site.group, handshake.domain in known
        return HandshakeResponse(*who, offer, keys).answering(handshake)
    if "handshake" not in state:
        raise RefusedError(NO_QUERY)
    handshake = _handshake(state["handshake"])
    if "domain" in request:
        if hashlib.sha256(request["domain"]).hexdigest() != handshake.domain:
            raise MalformedError("the domain does not match its digest")
        state["domain"], state["digest"] = request["domain"], handshake.domain

    def admit(config: RoundConfig) -> None:
        site.admit(config, handshake.source)
        site.foresee(handshake, config)

    def vector(config: RoundConfig) -> Ints:
        if site.domain and site.domain.digest == handshake.domain:
            domain = site.domain
        elif state.get("digest") == handshake.domain:
            domain = _domain(state["domain"])
        else:
            raise RefusedError("the domain was never sent")
        protocol, statistic = config.protocol, statistic_of(domain)
        statistic.check(domain)
        shape = (config.query, protocol.domain_size, protocol.length)
        if shape != (handshake.query, len(statistic.counted(domain)), config.layout.length):
            raise MalformedError("the round does not belong to the open query")
        rng = generator(config.seed, "node", state["label"], config.index)
        return site.vector(handshake, config, domain, rng)

    return step(RoundConfig, request, state, site, admit, vector)


def answer_vector_sum(
    request: Mapping[str, bytes], state: State, site: Site, own: Callable[[], ArrayLike]
) -> bytes:
    """Cell 0 counts the nodes whose vector does not fit: refusing would single them out."""
    if Opening.PART in request:
        offer = site.offer(opening := Opening.from_bytes(request[Opening.PART]))
        keys = first_keys(opening, offer, state, site)
        return HandshakeResponse(secrets.randbits(56), -1, True, offer, keys).answering(opening)

    def vector(config: VectorConfig) -> Ints:
        if not config.aggregator.hides_vectors:
            raise RefusedError("this node sums its vectors under masks only")
        cells = np.zeros(config.layout.length, np.int64)
        with site.padded(len(cells)):
            entries = np.asarray(own())
            fits = entries.dtype.kind in "biu" and entries.shape == (len(cells) - 1,)
            if fits and -config.bound <= int(entries.min()) and int(entries.max()) <= config.bound:
                cells[1:] = entries
            else:
                cells[0] = 1
        return cells

    return step(VectorConfig, request, state, site, lambda config: site.admit(config, ""), vector)
