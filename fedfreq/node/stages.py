"""A node's part in a summation: its keys at the handshake, and then one stage a request."""

import hashlib
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, NoReturn, TypeVar

from fedfreq.arrays import Ints
from fedfreq.configs import NO_COHORT, NO_LAYOUT, Offer, Opening, SetUp, SumConfig
from fedfreq.errors import MalformedError, RefusedError
from fedfreq.node.site import Site
from fedfreq.summation import Layout, wire

State = MutableMapping[str, Any]
S = TypeVar("S", bound=SumConfig)

_TICKET_BYTES = 8


def first_keys(opening: Opening, offer: Offer, state: State, site: Site) -> tuple[bytes, ...]:
    """For each aggregation on offer, the reply to the first round's advertise stage, or nothing."""
    keys = dict.fromkeys(offer.aggregations, b"")
    for name in keys if opening.first_round is not None else ():
        set_up = SetUp(opening.query, NO_COHORT, name, opening.first_round or 0)
        keys[name] = _set_up(set_up, _advertise(set_up), state, site)
    return tuple(keys.values())


def step(
    kind: type[S],
    request: Mapping[str, bytes],
    state: State,
    site: Site,
    admit: Callable[[S], None],
    vector: Callable[[S], Ints],
) -> bytes:
    """Advance the open summation by one stage, or open a new one."""
    described = request.get("config") or state.get("config")
    if not described or "body" not in request:
        raise RefusedError("no round is open")
    config, name = _parse(kind, described)  # type: ignore[arg-type]
    if "config" in request:
        if name in (opened := state.get("opened", [])):
            raise RefusedError("this round was opened before")
        admit(config)
        state.update(opened=[*opened, name], config=described)
    terms = config.layout, lambda: vector(config), described
    body = _stage(config.set_up, request["body"], state, site, *terms)
    if "next" not in request:
        return body
    following = replace(config.set_up, index=config.set_up.index + 1)
    return wire.join(_set_up(following, request["next"], state, site), body)


def _set_up(set_up: SetUp, request: bytes, state: State, site: Site) -> bytes:
    """A stage that needs no vector, and rides on another exchange. Its failure spoils only it."""
    if wire.stage_of(request) < set_up.aggregator.server.input_stage:
        with suppress(MalformedError, RefusedError):
            return _stage(set_up, request, state, site, NO_LAYOUT, _no_vector, b"")
    return b""


def _stage(
    set_up: SetUp,
    request: bytes,
    state: State,
    site: Site,
    layout: Layout,
    vector: Callable[[], Ints],
    config: bytes,
) -> bytes:
    """What is saved for a session is its ticket, and then the aggregator's state."""
    aggregator, session, stage = set_up.aggregator, set_up.session, wire.stage_of(request)
    if site.drops_out(set_up, stage):
        raise RefusedError("simulated dropout")
    slot, ticket, kept = session.decode(), 0, b""
    early = stage < aggregator.server.input_stage
    if stage or not early:  # new keys may replace those of a set-up that was given up
        saved = state.get(slot)
        ticket, kept = site.recall(session) if saved is None else _unpacked(saved)
    kept, body = aggregator.replier(site.signer)(
        kept, request, set_up.cohort, layout, session, vector, config
    )
    # Flower saves the state only after the reply has left, and may lose it.
    ticket = site.record(session, stage, ticket, not early, kept if early else b"")
    state[slot] = ticket.to_bytes(_TICKET_BYTES) + kept
    return body


def _unpacked(saved: bytes) -> tuple[int, bytes]:
    return int.from_bytes(saved[:_TICKET_BYTES]), saved[_TICKET_BYTES:]


def _no_vector() -> NoReturn:
    raise RefusedError("no round is open")


@lru_cache(maxsize=4)
def _advertise(set_up: SetUp) -> bytes:
    digest = wire.digests(NO_COHORT, NO_LAYOUT, set_up.session)[wire.ADVERTISE]
    return wire.frame(digest, wire.ADVERTISE, b"")


@lru_cache(maxsize=4)
def _parse(kind: type[S], described: bytes) -> tuple[S, bytes]:
    return kind.from_bytes(described), hashlib.sha256(described).digest()
