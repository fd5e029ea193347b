"""A node's answer to each request. It may be a new process each time, so all state is bytes."""

import hashlib
from collections.abc import Callable, Mapping, MutableMapping
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from fedfreq.arrays import Ints
from fedfreq.domain import Domain
from fedfreq.errors import MalformedError, RefusedError
from fedfreq.node.site import Site
from fedfreq.randomness import generator
from fedfreq.summation import plain_reply, secure_reply
from fedfreq.terms import Hello, RoundTerms, SumTerms, VectorTerms, Welcome

State = MutableMapping[str, Any]
S = TypeVar("S", bound=SumTerms)

_hello = lru_cache(maxsize=4)(Hello.from_bytes)
_domain = lru_cache(maxsize=1)(Domain.from_bytes)


def answer_query(request: Mapping[str, bytes], state: State, site: Site) -> bytes:
    if "hello" in request:
        hello = _hello(request["hello"])
        state["label"] = site.greet(hello)
        state["hello"] = request["hello"]
        known = (site.domain and site.domain.digest, state.get("digest"))
        return Welcome(state["label"], site.group, hello.domain in known).as_bytes
    if "hello" not in state:
        raise RefusedError("no query is open")
    hello = _hello(state["hello"])
    if "domain" in request:
        if hashlib.sha256(request["domain"]).hexdigest() != hello.domain:
            raise MalformedError("the domain does not match its digest")
        state["domain"], state["digest"] = request["domain"], hello.domain

    def vector(terms: RoundTerms) -> Ints:
        if site.domain and site.domain.digest == hello.domain:
            domain = site.domain
        elif state.get("digest") == hello.domain:
            domain = _domain(state["domain"])
        else:
            raise RefusedError("the domain was never sent")
        protocol = terms.protocol
        shape = (terms.query, protocol.domain_size, protocol.length)
        if shape != (hello.query, len(domain), terms.layout.length):
            raise MalformedError("the round does not belong to the open query")
        rng = generator(terms.seed, "node", state["label"], terms.index)
        return terms.encode([site.release(hello, terms, domain)], domain, rng)

    return _step(RoundTerms, request, state, site, vector, hello.table)


def answer_vector_sum(
    request: Mapping[str, bytes], state: State, site: Site, own: Callable[[], ArrayLike]
) -> bytes:
    """Cell 0 counts the nodes whose vector does not fit: refusing would single them out."""

    def vector(terms: VectorTerms) -> Ints:
        if not terms.secure:
            raise RefusedError("this node sums its vectors under masks only")
        entries = np.asarray(own())
        fits = entries.dtype.kind in "biu" and entries.shape == (terms.layout.length - 1,)
        cells = np.zeros(terms.layout.length, np.int64)
        if fits and -terms.bound <= int(entries.min()) and int(entries.max()) <= terms.bound:
            cells[1:] = entries
        else:
            cells[0] = 1
        return cells

    return _step(VectorTerms, request, state, site, vector)


def _step(
    kind: type[S],
    request: Mapping[str, bytes],
    state: State,
    site: Site,
    vector: Callable[[S], Ints],
    table: str = "",
) -> bytes:
    """Advance the open summation by one stage, or open a new one."""
    described = request.get("terms") or state.get("terms")
    if not described or "body" not in request:
        raise RefusedError("no round is open")
    terms, session = _parse(kind, described)  # type: ignore[arg-type]
    if "terms" in request:
        if session in (opened := state.get("opened", [])):
            raise RefusedError("this round was opened before")
        site.admit(terms, table)
        state.update(opened=[*opened, session], terms=described, sum=b"", stage=0)
    if site.drops_out(terms, state["stage"]):
        raise RefusedError("simulated dropout")
    reply = secure_reply if terms.secure else plain_reply
    state["sum"], body = reply(
        state["sum"], request["body"], terms.cohort, terms.layout, session, lambda: vector(terms)
    )
    state["stage"] += 1
    return body


@lru_cache(maxsize=4)
def _parse(kind: type[S], described: bytes) -> tuple[S, bytes]:
    return kind.from_bytes(described), hashlib.sha256(described).digest()
