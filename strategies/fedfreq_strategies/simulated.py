"""Runs a query on a simulated world, and holds its result against the truth."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from flwr.serverapp import Grid

from fedfreq.errors import InputError
from fedfreq.node.simulated import World
from fedfreq.options import Options
from fedfreq.results.evaluation import Truth, errors
from fedfreq.results.folder import SAVED_QUERY, WORLD, write_json
from fedfreq.results.result import Result
from fedfreq.terms import PARTS
from fedfreq.users import Users

from .query import Query, Round, nodes_in
from .saved import check_same_options, load_query
from .strategy import FedFreq, Progress


def world_for(data: Any, options: Options, folder: Path | None) -> World:
    """A new world, or that of the run saved in ``folder``. What rebuilds it is not private."""
    if folder is None:
        return World(data, options)
    if not (folder / SAVED_QUERY).exists():
        world = World(data, options)
        write_json(folder / WORLD, {"private": False, "key": world.key, "data": _digest(world)})
        return world
    try:
        saved = json.loads((folder / WORLD).read_bytes())
        world, digest = World(data, options, saved["key"]), saved["data"]
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"cannot resume a simulation without its {WORLD}: {error}") from error
    check_same_options(load_query(folder), world.options)
    if _digest(world) != digest:
        raise InputError("cannot resume: the data is not that of the saved run")
    return world


def _digest(world: World) -> str:
    users, digest = world.dataset.users, xxhash.xxh3_64()
    for column in (users.start, users.item, users.value, users.count):
        if column is not None:
            digest.update(np.ascontiguousarray(column).data)
    return digest.hexdigest()


def about(world: World) -> dict[str, Any]:
    return {"single_item": world.dataset.single_item, "public_domain": world.dataset.public_domain}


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
        query_id=world.query,
        about=about(world),
        nodes=world.population.nodes,
        simulation=simulation,
        progress=progress,
    )


def counted_users(world: World, rounds: Sequence[Round]) -> list[Users]:
    """Everyone in the sums of ``rounds``, each once."""
    nodes = {part: nodes_in(past for past in rounds if past.terms.part == part) for part in PARTS}
    both = np.intersect1d(nodes["pilot"], nodes["rest"])
    nodes = {part: np.setdiff1d(labels, both) for part, labels in nodes.items()}
    nodes["all"] = np.union1d(nodes["all"], both)
    return [
        users
        for part, labels in nodes.items()
        if len(labels)
        for users in world.asked(part, labels)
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
