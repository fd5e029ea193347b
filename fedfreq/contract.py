"""Holds a protocol to the rules that the rest of fedfreq relies on."""

import json
from dataclasses import replace
from itertools import product
from types import SimpleNamespace
from typing import Any

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.configs import build, field_values
from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.option import flag
from fedfreq.protocols.base import PILOT, Protocol, RoundSum, Setting
from fedfreq.protocols.registry import protocol_named
from fedfreq.randomness import generator
from fedfreq.users import Users

_ITEMS, _USERS, _COHORTS = 30, 600, 2
_ALONE = 40  # users who are also encoded one by one
_MOST_ROUNDS = 1000


def check_protocol(
    protocol: type[Protocol] | str, *, epsilon: float = 1.0, delta: float = 1e-6, **options: Any
) -> None:
    """Run small queries, and raise InputError naming the first rule that the protocol breaks.

    ``options`` are the protocol's own. This does not prove that its ``cost`` is true.
    """
    kind = protocol_named(protocol) if isinstance(protocol, str) else protocol
    for name in options.keys() - kind.options.keys():
        raise InputError(f"{kind.__name__} declares no {flag(name)}")
    own = {name: option.checked(name, options.get(name)) for name, option in kind.options.items()}
    told = SimpleNamespace(epsilon=epsilon, delta=delta, **kind.settle(own, None))
    told.adjacency = "replace" if kind.local else "add-remove"
    for values, single_item in product((False, True), repeat=2):
        listed = Domain.of(range(_ITEMS), span := (-1, 1) if values else None)
        domain = Domain.unlisted(span) if kind.discovers else listed
        setting = Setting(told, domain, _COHORTS, single_item=single_item)
        asks_all = values and kind.wants_pilot(setting) and kind.splits_budget(setting)
        setting = replace(setting, pilot_asks_all=asks_all)
        users = replace(_users(values, single_item), names=listed.items if kind.discovers else None)
        _query(kind, setting, users, failing=0)
        sums = _query(kind, setting, users)
        for name, estimator in kind.estimators().items():
            estimator = estimator() if isinstance(estimator, type) else estimator
            estimate = estimator(sums, domain)
            named = estimate.items is not None
            _require(named == kind.discovers, kind, "an estimate names the items it discovers")
            frequency, items = estimate.frequency, estimate.items if named else listed.items
            sound = np.shape(frequency) == (len(items or ()),) and np.isfinite(frequency).all()
            _require(sound, kind, f"the estimator {name} gives a finite frequency for each item")


def _query(
    kind: type[Protocol], setting: Setting, users: Users, failing: int | None = None
) -> list[RoundSum[Any]]:
    """Run a query to its end, with the round ``failing`` lost."""
    past: list[RoundSum[Any]] = []
    cohorts = [*range(_COHORTS), *[PILOT] * kind.wants_pilot(setting)]
    spent = dict.fromkeys(cohorts, 0.0)
    while (ask := kind.next_round(setting, past)) is not None:
        _require(len(past) < _MOST_ROUNDS, kind, "a query ends")
        _require(ask.cohort in cohorts, kind, "a round asks one of the setting's cohorts")
        sent = _through_json(kind, ask.protocol)
        saved = [replace(s, protocol=_through_json(kind, s.protocol)) for s in past]
        again = kind.next_round(replace(setting), saved)
        _require(again == ask, kind, "next_round depends on its arguments alone")
        options = setting.options
        spent[ask.cohort] += sent.cost(options.delta, options.adjacency).epsilon
        shared = spent[PILOT] if setting.pilot_asks_all and ask.cohort != PILOT else 0
        _require(
            shared + spent[ask.cohort] <= options.epsilon, kind, "a user spends at most epsilon"
        )
        total = _checked_vector(sent, users, setting.domain)
        past.append(RoundSum(sent, ask.cohort, total[:0] if len(past) == failing else total))
    _require(past, kind, "a query has a round")
    return past[setting.pilot_asks_all :]  # such a pilot only steers, and no estimator reads it


def _checked_vector(protocol: Protocol, users: Users, domain: Domain) -> Ints:
    kind, noise = type(protocol), protocol.noise()
    total, again = (protocol.encode(users, domain, generator(0)) for _ in range(2))
    shaped = np.shape(total) == (protocol.length,) and np.asarray(total).dtype.kind == "i"
    _require(shaped, kind, "encode gives `length` integers")
    _require(np.array_equal(total, again), kind, "encode draws from the given rng alone")
    _require(total[0] == len(users), kind, "cell 0 counts the users")
    _require(
        noise is None or noise.shape == total.shape, kind, "noise has a variance for each cell"
    )
    nobody = protocol.encode(users.between(0, 0), domain, generator(0))
    _require(np.array_equal(nobody, 0 * total), kind, "a node without users sends zeros")
    for user in range(_ALONE):
        alone = protocol.encode(users.between(user, user + 1), domain, generator(user))
        _require(np.abs(alone).max() <= 1, kind, "one user moves any cell by at most 1")
        if protocol.one_hot:
            _require(
                alone.min() >= 0 and alone.sum() == 2, kind, "a one-hot report raises one cell"
            )
    return total


def _through_json(kind: type[Protocol], protocol: Protocol) -> Protocol:
    try:
        copy = build(kind, json.loads(json.dumps(field_values(protocol))))
        same = copy == protocol
    except (TypeError, ValueError):
        same = False
    _require(same, kind, "its fields come back from JSON as they were")
    return copy


def _users(values: bool, single_item: bool) -> Users:
    """From users who hold nothing to users who hold every item, with values up to both ends."""
    rng = np.random.default_rng(0)
    sizes = np.arange(_USERS) % ((1 if single_item else _ITEMS) + 1)
    item = np.concatenate([np.sort(rng.permutation(_ITEMS)[:size]) for size in sizes])
    value = rng.uniform(-2, 2, len(item)).clip(-1, 1) if values else None
    clipped = None if value is None else np.abs(value) == 1
    key, outside = np.arange(_USERS, dtype=np.uint64), (sizes == 0).astype(np.int64)
    return Users(key, np.append(0, sizes.cumsum()), item, outside, value, clipped)


def _require(holds: object, kind: type[Protocol], rule: str) -> None:
    if not holds:
        raise InputError(f"{kind.__name__} breaks the rule that {rule}")
