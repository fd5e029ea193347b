"""Runs a query on a simulated world, and holds its result against the truth."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from flwr.serverapp import Grid

from fedfreq.node.simulated import World
from fedfreq.results.evaluation import Truth, errors
from fedfreq.results.result import Result
from fedfreq.users import Users

from .query import Query, Round
from .strategy import FedFreq, Progress


def about(world: World) -> dict[str, Any]:
    dataset = world.dataset
    return {
        "single_item": dataset.single_item,
        "public_domain": dataset.public_domain,
        "data_digest": xxhash.xxh3_64_hexdigest(np.ascontiguousarray(dataset.users.item).data),
    }


def plan(world: World) -> Query:
    """The query that the world's nodes would be asked, without greeting them."""
    nodes, round_of = world.population.nodes, world.population.round_of
    groups = dict(enumerate([-1] * nodes if round_of is None else round_of.tolist()))
    return Query.plan(world.query, world.options, world.dataset.domain, groups, about(world))


def collect(
    world: World,
    grid: Grid,
    folder: Path | None,
    simulation: str = "",
    progress: Progress | None = None,
) -> Query:
    return FedFreq(world.dataset.domain, **world.options.as_json()).collect(
        grid,
        folder,
        world.query,
        about=about(world),
        nodes=world.population.nodes,
        simulation=simulation,
        progress=progress,
    )


def counted_users(world: World, rounds: Sequence[Round]) -> list[Users]:
    """Everyone in the sums of ``rounds``, each once."""
    nodes = {
        part: np.unique(np.concatenate([[], *(r.counted for r in rounds if r.terms.part == part)]))
        for part in ("all", "pilot", "rest")
    }
    both = np.intersect1d(nodes["pilot"], nodes["rest"])
    nodes = {part: np.setdiff1d(labels, both) for part, labels in nodes.items()}
    nodes["all"] = np.union1d(nodes["all"], both)
    return [
        users
        for part, labels in nodes.items()
        if len(labels)
        for users in world.asked(part, labels.astype(np.int64))
    ]


def add_truth(result: Result, world: World, rounds: Sequence[Round]) -> None:
    counted = counted_users(world, rounds)
    result.truth = Truth.of(counted, len(result.domain), result.info.get("max_items"))
    result.info["simulation"] = {
        "private": False,
        "data": world.data if isinstance(world.data, str) else "a data frame",
        "users": result.truth.users,
        "pairs_left_out": result.truth.pairs_left_out,
        "cleaning": asdict(world.dataset.cleaning),
        "error": errors(result.estimate, result.truth),
    }
