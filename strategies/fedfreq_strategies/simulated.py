"""Runs a query on a simulated fleet, and holds its result against the truth."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from flwr.serverapp import Grid

from fedfreq.errors import InputError
from fedfreq.options import Options, discovering, normalised
from fedfreq.results.folder import SAVED_QUERY, SIMULATION, write_json
from fedfreq.results.result import Result
from fedfreq.simulation.datasets import Dataset, Listed, is_built_in
from fedfreq.simulation.evaluation import column_errors, errors
from fedfreq.simulation.model import Simulation
from fedfreq.simulation.truth import true_answer
from fedfreq.users import Users

from .collection import Progress
from .query import Query, Round, nodes_in
from .repeating import sized
from .saved import check_same_options, load_query
from .strategy import FedFreq


def options_for(data: Any, settings: Mapping[str, Any], out: Any) -> Options:
    """A user's own data gets discovery if it has no list, unless it resumes a run that had none."""
    given = normalised(settings)
    saved = out and given.get("resume") and (Path(out).expanduser() / SAVED_QUERY).exists()
    as_before = saved and load_query(Path(out).expanduser()).options.domain is None
    if not (as_before or is_built_in(data) or isinstance(data, Listed | Dataset)):
        given = discovering(given)
    return sized(Options.of(given))


def simulation_for(data: Any, options: Options, folder: Path | None) -> Simulation:
    """A new simulation, or that of the run saved in ``folder``. What rebuilds it is not private."""
    if folder is None:
        return Simulation(data, options)
    if not (folder / SAVED_QUERY).exists():
        simulation = Simulation(data, options)
        write_json(
            folder / SIMULATION,
            {"private": False, "key": simulation.key, "data": _digest(simulation)},
        )
        return simulation
    try:
        saved = json.loads((folder / SIMULATION).read_bytes())
        simulation, digest = Simulation(data, options, saved["key"]), saved["data"]
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"cannot resume a simulation without its {SIMULATION}: {error}") from error
    check_same_options(load_query(folder), simulation.options)
    if _digest(simulation) != digest:
        raise InputError("cannot resume: the data is not that of the saved run")
    return simulation


def _digest(simulation: Simulation) -> str:
    users, digest = simulation.dataset.users, xxhash.xxh3_64()
    for column in (users.start, users.item, users.value, users.count, users.group):
        if column is not None:
            digest.update(np.ascontiguousarray(column).data)
    digest.update("\0".join(users.names or ()).encode())
    return digest.hexdigest()


def about(simulation: Simulation) -> dict[str, Any]:
    return {
        "single_item": simulation.dataset.single_item,
        "public_domain": simulation.dataset.public_domain,
    }


def plan(simulation: Simulation) -> Query:
    """The query that the simulation's nodes would be asked, without greeting them."""
    nodes, round_of = simulation.population.nodes, simulation.population.round_of
    groups = dict(enumerate([-1] * nodes if round_of is None else round_of.tolist()))
    query = Query.plan(
        simulation.query,
        sized(simulation.options),
        simulation.dataset.domain,
        groups,
        about(simulation),
    )
    if simulation.poisoning and (first := query.next_round()):
        simulation.rehearse(first.config)
    return query


def collect(
    simulation: Simulation,
    grid: Grid,
    folder: Path | None,
    description: str = "",
    progress: Progress | None = None,
) -> Query:
    if simulation.poisoning:
        plan(simulation)
    strategy = FedFreq(simulation.dataset.domain, **simulation.options.as_json())
    known = {"query_id": simulation.query, "about": about(simulation), "simulation": description}
    return strategy.collect(
        grid, folder=folder, nodes=simulation.population.nodes, progress=progress, **known
    )


def counted_users(
    simulation: Simulation, rounds: Sequence[Round], fake: bool = False
) -> Iterator[Users]:
    """The honest users in the sums of ``rounds``, or else the fake ones, each once."""
    part = "rest" if {past.config.part for past in rounds} == {"rest"} else "all"
    return simulation.asked(part, nodes_in(rounds), fake=fake)


def add_truth(result: Result, simulation: Simulation, query: Query) -> None:
    counted = counted_users(simulation, query.counted(query.rounds))
    bound, levels = result.info.get("max_items"), query.options.levels
    result.truth = true_answer(counted, result.domain, result.estimate, bound, levels)
    result.info["simulation"] = {
        "private": False,
        "data": simulation.data if isinstance(simulation.data, str) else "a data frame",
        "users": result.truth.users,
        "pairs_left_out": result.truth.pairs_left_out,
        "read_as": simulation.dataset.account,
        "cleaning": asdict(simulation.dataset.cleaning),
        "outside_examples": dict(simulation.dataset.strays),
        "error": errors(result.estimate, result.truth) | column_errors(result.answer, result.truth),
    }
    if poisoning := simulation.poisoning:
        fakes = counted_users(simulation, query.counted(query.rounds), fake=True)
        result.info["simulation"] |= {
            "fake_users": sum(group.total for group in fakes),
            **poisoning.gains(result.estimate, result.truth),
        }
