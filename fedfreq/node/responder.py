"""A node's answer to each request. It may be a new process each time, so all state is bytes."""

import hashlib
from collections.abc import Callable, Mapping, MutableMapping
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from fedfreq.arrays import Ints
from fedfreq.configs import (
    HandshakeRequest,
    HandshakeResponse,
    RoundConfig,
    SumConfig,
    VectorConfig,
)
from fedfreq.domain import Domain
from fedfreq.errors import MalformedError, RefusedError
from fedfreq.node.site import Site
from fedfreq.randomness import generator

State = MutableMapping[str, Any]
S = TypeVar("S", bound=SumConfig)

_handshake = lru_cache(maxsize=4)(HandshakeRequest.from_bytes)
_domain = lru_cache(maxsize=1)(Domain.from_bytes)


def answer_query(request: Mapping[str, bytes], state: State, site: Site) -> bytes:
    if "handshake" in request:
        handshake = _handshake(request["handshake"])
        state["label"] = site.greet(handshake)
        state["handshake"] = request["handshake"]
        known = (site.domain and site.domain.digest, state.get("digest"))
        return HandshakeResponse(state["label"], site.group, handshake.domain in known).as_bytes
    if "handshake" not in state:
        raise RefusedError("no query is open")
    handshake = _handshake(state["handshake"])
    if "domain" in request:
        if hashlib.sha256(request["domain"]).hexdigest() != handshake.domain:
            raise MalformedError("the domain does not match its digest")
        state["domain"], state["digest"] = request["domain"], handshake.domain

    def vector(config: RoundConfig) -> Ints:
        if site.domain and site.domain.digest == handshake.domain:
            domain = site.domain
        elif state.get("digest") == handshake.domain:
            domain = _domain(state["domain"])
        else:
            raise RefusedError("the domain was never sent")
        protocol = config.protocol
        shape = (config.query, protocol.domain_size, protocol.length)
        if shape != (handshake.query, len(domain), config.layout.length):
            raise MalformedError("the round does not belong to the open query")
        rng = generator(config.seed, "node", state["label"], config.index)
        return site.vector(handshake, config, domain, rng)

    return _step(RoundConfig, request, state, site, vector, handshake)


def answer_vector_sum(
    request: Mapping[str, bytes], state: State, site: Site, own: Callable[[], ArrayLike]
) -> bytes:
    """Cell 0 counts the nodes whose vector does not fit: refusing would single them out."""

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

    return _step(VectorConfig, request, state, site, vector)


def _step(
    kind: type[S],
    request: Mapping[str, bytes],
    state: State,
    site: Site,
    vector: Callable[[S], Ints],
    handshake: HandshakeRequest | None = None,
) -> bytes:
    """Advance the open summation by one stage, or open a new one."""
    described = request.get("config") or state.get("config")
    if not described or "body" not in request:
        raise RefusedError("no round is open")
    config, session = _parse(kind, described)  # type: ignore[arg-type]
    if "config" in request:
        if session in (opened := state.get("opened", [])):
            raise RefusedError("this round was opened before")
        site.admit(config, handshake.table if handshake else "")
        if handshake and isinstance(config, RoundConfig):
            site.foresee(handshake, config)
        state.update(opened=[*opened, session], config=described, sum=b"", stage=0, ticket=0)
    if site.drops_out(config, stage := state["stage"]):
        raise RefusedError("simulated dropout")
    kept, body = config.aggregator.reply(
        state["sum"], request["body"], config.cohort, config.layout, session, lambda: vector(config)
    )
    # Flower saves the state only after the reply has left, and may lose it.
    binding = stage >= config.aggregator.server.input_stage
    state["ticket"] = site.record(session, stage, state["ticket"], binding)
    state["sum"], state["stage"] = kept, stage + 1
    return bytes(body)


@lru_cache(maxsize=4)
def _parse(kind: type[S], described: bytes) -> tuple[S, bytes]:
    return kind.from_bytes(described), hashlib.sha256(described).digest()
