"""From a query's sums to its result: the estimates, and what they cost and rest on."""

import inspect
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fedfreq.configs import HandshakeRequest, HandshakeResponse, field_values
from fedfreq.errors import RoundFailedError
from fedfreq.protocols.base import PILOT
from fedfreq.protocols.registry import estimator_named
from fedfreq.results.folder import FORMAT
from fedfreq.results.result import Result, versions
from fedfreq.summation import BREACH

from .query import Query, Round, nodes_in


def read(query: Query, estimator: str | None = None, cohort: int | None = None) -> Result:
    """Estimate for all the query's users, or for one cohort's. This spends nothing."""
    name = estimator or query.options.estimator
    rounds = [past for past in query.rounds if cohort in (None, past.cohort)]
    summed = [past for past in rounds if not past.failure]
    if all(past.cohort == PILOT for past in summed):
        raise RoundFailedError("no round released a sum: " + "; ".join(_failures(rounds)[:3]))
    reader, sums = estimator_named(query.protocol, name), [past.sum for past in summed]
    if cohort is not None and "only" in inspect.signature(reader).parameters:
        reader = partial(reader, only=cohort)  # type: ignore[call-arg]
        sums = [past.sum for past in query.rounds if not past.failure]
    estimate = reader(sums, query.domain)
    epsilon, delta = query.spent()
    forgone = _forgone(query, epsilon)
    nodes = len(nodes_in(summed))
    # A node that gave only its pilot's tenth of the users does not pass for counted.
    whole = [past for past in summed if past.config.part != "pilot"]
    asked = len(np.unique(np.concatenate([query.cohorts[past.cohort] for past in rounds])))
    handshake = HandshakeRequest.opening(query.id, query.options, query.domain)
    upload = sum(past.upload for past in summed) / nodes + HandshakeResponse.SIZE
    download = sum(past.download for past in summed) / nodes + len(handshake.as_bytes)
    info: dict[str, Any] = {
        "format": FORMAT,
        "status": "partial" if len(summed) < len(rounds) else "finished",
        "protocol": query.options.protocol,
        "estimator": name,
        "private": not forgone,
        "epsilon": epsilon if math.isfinite(epsilon) else None,
        "delta": delta if math.isfinite(epsilon) else None,
        "adjacency": query.adjacency,
        "trust": _trust(query),
        "users": round(estimate.users),
        "nodes": asked,
        "nodes_counted": len(nodes_in(whole)),
        "rounds": query.setting.cohorts,
        "pilot": PILOT in query.cohorts,
        "items": len(query.domain),
        "rows": None,
        "width": None,
        **summed[-1].config.protocol.facts(),
        **estimate.facts,
        "engine": None,
        "upload_bytes_per_node": round(upload),
        "download_bytes_per_node": round(download),
        "domain_bytes": len(query.domain.as_bytes),
        "seconds": None,
        "not_private_because": forgone,
        "warnings": [*_failures(rounds), *estimate.warnings],
        "query": query.id,
        "round_details": [_details(past) for past in rounds],
        "missing_node_ids": {past.name: past.missing for past in rounds if past.missing},
        "settings": query.options.as_json() | {"estimator": name},
        "versions": versions(),
    }
    return Result(query.domain, estimate, info)


def _failures(rounds: Sequence[Round]) -> list[str]:
    names: dict[str, list[str]] = {}
    for past in rounds:
        if past.failure:
            names.setdefault(past.failure, []).append(past.name)
    guessed = any(past.failure and past.cohort == PILOT for past in rounds)
    return [
        f"{', '.join(which).capitalize()} failed and counted nobody: {reason}"
        for reason, which in names.items()
    ] + ["Without the pilot, sizes and caps were guessed, and no target is assured."] * guessed


def _forgone(query: Query, epsilon: float) -> list[str]:
    """Each way in which the run falls short of its guarantee, in plain words."""
    options, needs_masks = query.options, not query.protocol.local
    weak = any(p.config.secure and p.config.cohort.breach > BREACH for p in query.rounds)
    reasons = {
        "No noise was added, so the sums can reveal single users.": math.isinf(epsilon),
        "The run is seeded: whoever knows the seed can remove the noise.": options.seed is not None,
        "Vectors were not masked, so the server saw each node's, with little or no noise.": (
            needs_masks and options.aggregation == "plain"
        ),
        "Nodes had too few neighbours to withstand the stated colluders.": needs_masks and weak,
        "The list of items was taken from the data, and reveals every item that anyone holds: "
        "give --domain.": not query.about.get("public_domain", True),
    }
    return [reason for reason, applies in reasons.items() if applies]


def _trust(query: Query) -> str:
    if query.protocol.local:
        return "local"
    exposed = query.central or query.options.aggregation == "plain"
    return "central" if exposed or math.isinf(query.options.epsilon) else "distributed"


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
