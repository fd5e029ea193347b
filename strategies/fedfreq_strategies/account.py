"""From a query's sums to its result: the estimates, and what they cost and rest on."""

import inspect
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fedfreq.configs import HandshakeRequest, HandshakeResponse, field_values
from fedfreq.domain import FREQUENCY
from fedfreq.errors import RoundFailedError
from fedfreq.protocols.base import PILOT
from fedfreq.protocols.registry import estimator_named
from fedfreq.results.folder import FORMAT
from fedfreq.results.result import Result, versions
from fedfreq.statistic import statistic_of

from . import tampering
from .query import Query, Round, nodes_in

_MOST_RANGES = 100


def read(query: Query, estimator: str | None = None, cohort: int | None = None) -> Result:
    """Estimate for all the query's users, or for one cohort's. This spends nothing."""
    protocol = query.options.protocol_class
    name = estimator or query.options.estimator or protocol.default_estimator()
    rounds = [past for past in query.rounds if cohort in (None, past.cohort)]
    summed = [past for past in rounds if not past.failure]
    if all(past.cohort == PILOT for past in summed):
        raise RoundFailedError("no round released a sum: " + "; ".join(_failures(rounds)[:3]))
    if estimator and query.domain.statistic != FREQUENCY:
        query.options.changed(estimator=estimator)  # refuses all but its own
    statistic = statistic_of(query.domain)

    def reading(reader: Any) -> Any:
        sums = [past.sum for past in query.counted(rounds)]
        takes, own = inspect.signature(reader).parameters, query.options.own
        if cohort is None and "target_error" in takes:
            reader = partial(reader, target_error=own.get("target_error"))
        if cohort is not None and "only" in takes:
            reader = partial(reader, only=cohort)
            sums = [past.sum for past in query.counted(query.rounds)]
        return reader(sums, statistic.counted(query.domain))

    tampered = tampering.review(query, rounds)
    with tampering.explaining(tampered):
        answer = statistic.answer(
            lambda: reading(estimator_named(protocol, name)),
            lambda: reading(protocol.measure),
            query.domain,
            bool(query.about.get("single_item")),
            query.options.levels,
        )
    estimate, ranges = answer.estimate, query.domain.ranges
    distinct = np.unique([] if ranges is None else ranges @ [1, 1j])  # far faster than by rows
    missed = cohort is None and protocol.broken_promise(query.setting, estimate)
    nodes = len(nodes_in(summed))
    asked = len(np.unique(np.concatenate([query.cohorts[past.cohort] for past in rounds])))
    handshake = HandshakeRequest.opening(query.id, query.options, query.domain)
    upload = sum(past.upload for past in summed) / nodes + HandshakeResponse.SIZE
    download = sum(past.download for past in summed) / nodes + len(handshake.as_bytes)
    info: dict[str, Any] = {
        "format": FORMAT,
        "status": "partial" if len(summed) < len(rounds) else "finished",
        "protocol": query.options.protocol,
        "estimator": name,
        **query.guarantee().as_json(),
        "users": round(estimate.users),
        "nodes": asked,
        "nodes_counted": len(nodes_in(query.counted(rounds))),
        "rounds": query.setting.cohorts,
        "pilot": PILOT in query.cohorts,
        "statistic": query.domain.statistic,
        "items": len(query.domain.items if estimate.items is None else estimate.items),
        "one_range": len(distinct) <= 1,
        "ranges": [[each.real, each.imag] for each in distinct[:_MOST_RANGES].tolist()],
        "rows": None,
        "width": None,
        **summed[-1].config.protocol.facts(),
        **estimate.facts,
        "engine": None,
        "upload_bytes_per_node": round(upload),
        "download_bytes_per_node": round(download),
        "domain_bytes": len(query.domain.as_bytes),
        "seconds": None,
        "warnings": [
            *tampered,
            *query.warnings,
            *_failures(rounds),
            *estimate.warnings,
            *filter(None, [missed]),
        ],
        "tampered": bool(tampered),
        "target_missed": missed or None,
        "query": query.id,
        "round_details": [_details(past) for past in rounds],
        "missing_node_ids": {past.name: past.missing for past in rounds if past.missing},
        "settings": query.options.as_json() | {"estimator": name},
        "versions": versions(),
    }
    if info.get("max_items"):
        info["max_items"] = math.ceil(info["max_items"] / statistic.copies)
    return Result(query.domain, answer, info)


def _failures(rounds: Sequence[Round]) -> list[str]:
    names: dict[str, list[str]] = {}
    for past in rounds:
        if past.failure:
            names.setdefault(past.failure, []).append(past.name)
    guessed = any(past.failure and past.cohort == PILOT for past in rounds)
    return [
        f"{', '.join(which).capitalize()} failed and counted nobody: {reason}"
        for reason, which in names.items()
    ] + [
        "Without the pilot, the table and the bound were guessed, and no target is assured."
    ] * guessed


def _details(past: Round) -> dict[str, Any]:
    config = past.config
    return {
        "name": past.name,
        "failure": past.failure or None,
        "nodes_counted": len(past.counted),
        "cohort": field_values(config.cohort),
        "cells": config.layout.length,
        "bits": config.layout.bits,
        **config.protocol.facts(),
    }
