"""The Python call behind `fedfreq run`: one query on simulated Flower nodes."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flwr.serverapp import Grid

from fedfreq.protocols.registry import estimator_named
from fedfreq.results.folder import claimed
from fedfreq.results.result import Result
from fedfreq.simulation.datasets import Listed
from fedfreq.simulation.model import Simulation
from fedfreq_simulations.grids.actors import RayGrid
from fedfreq_simulations.grids.host import APP
from fedfreq_simulations.grids.local import LocalGrid
from fedfreq_simulations.grids.session import ray_installed, ray_session
from fedfreq_strategies import account, simulated
from fedfreq_strategies.collection import Progress

_RAY_REPAYS = 2000  # masked nodes; fewer are done in-process before Ray has started
_MOST_COPIED = 60_000_000  # users and their pairs; handing more to the actors could pass 8 GB


def run(
    data: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    progress: Progress = lambda doing, done: None,
    **options: Any,
) -> Result:
    """Simulate a query on ``data``: a file, a data frame or the name of a built-in set.

    The keyword arguments are the options of `fedfreq run`, with underscores; ``domain`` may
    also be a sequence of items. With ``out``, the
    rounds and the result are saved in that folder.
    """
    began = time.perf_counter()
    if not isinstance(options.get("domain"), str | os.PathLike | None):
        data = Listed(data, options.pop("domain"))
    given = simulated.options_for(data, options, out)
    estimator_named(given.protocol_class, given.estimator)
    with claimed(out, given.resume) as folder:
        progress("reading the data", 0)
        simulation = simulated.simulation_for(data, given, folder)
        simulated.plan(simulation).next_round()  # impossible settings fail before Ray starts
        engine = _engine(simulation)
        progress(f"starting {simulation.population.nodes:,} nodes", 0)
        with _grid(engine, simulation) as grid:
            query = simulated.collect(simulation, grid, folder, progress=progress)
        progress("estimating", 1)
        result = account.read(query)
        simulated.add_truth(result, simulation, query)
        result.finish(engine, began, folder)
    return result.checked()


def _engine(simulation: Simulation) -> str:
    options = simulation.options
    if options.engine != "auto":
        return options.engine
    masked = simulation.population.nodes if options.aggregator.hides_vectors else 0
    users = simulation.population.users
    fits = len(users) + len(users.item) <= _MOST_COPIED
    repays = masked >= _RAY_REPAYS and (os.cpu_count() or 1) > 1 and fits
    wanted = (repays or options.workers) and ray_installed()
    return "ray" if wanted or options.ray_address else "local"


@contextmanager
def _grid(engine: str, simulation: Simulation) -> Iterator[Grid]:
    options, nodes = simulation.options, simulation.population.nodes
    if engine == "local":
        yield LocalGrid(APP, nodes, simulation)
        return
    with ray_session(options.ray_address), RayGrid(APP, nodes, simulation, options.workers) as grid:
        yield grid
