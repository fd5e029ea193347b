"""The ServerApp of `flwr run`: one query, set by the run config."""

import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedfreq.data import builtin
from fedfreq.domain import DISCOVER, FROM_DATA
from fedfreq.errors import FedfreqError, InputError
from fedfreq.flower_internals import is_simulation_grid
from fedfreq.option import flag
from fedfreq.results.folder import RUN, claimed
from fedfreq.results.result import Result

from . import account, simulated
from .exchange import wait_for_nodes
from .strategy import FedFreq

log = logging.getLogger("flwr")
app = ServerApp()

_SIMULATION_ONLY = (
    "users",
    "keys",
    "dropout",
    "node_column",
    "round_column",
    "attack",
    "attackers",
    "targets",
)
_NODES_OWN = ("user", "item", "count", "delimiter")
_TWO_NODES = (
    "Two nodes cannot withstand a colluder, so this run assumes none, and deployed nodes would "
    "refuse it. Add --federation-config num-supernodes=4."
)


@app.main()
def main(grid: Grid, context: Context) -> None:
    """`flwr run` exits 0 whatever happens, so the log ends with FINISHED or FAILED."""
    settings = (
        dict.fromkeys(("out", "data", "domain", "like", "colluders", "resume"), "")
        | context.run_config
    )
    try:
        folder = _folder(str(settings.pop("out")), settings["resume"] is True, context.run_id)
        log.info("fedfreq: results go to %s", folder)
        result = _query(grid, settings, folder)
    except Exception as error:
        log.error("fedfreq: FAILED: %s", error, exc_info=not isinstance(error, FedfreqError))
        # Flower marks the run as failed only if this raises, and prints the traceback last.
        raise FedfreqError(f"fedfreq: FAILED: {error}") from None
    for line in [*str(result).splitlines(), f"fedfreq: FINISHED: results are in {folder}"]:
        log.info("%s", line)


def _folder(out: str, resume: bool, run_id: int) -> Path:
    folder = _absolute("out", out or f"~/fedfreq-runs/{run_id}")
    if resume and not (folder / RUN).exists():  # starting afresh would ask every user again
        raise InputError(f"there is no run to resume in {folder}: give the run's own out")
    return folder


def _absolute(name: str, given: str) -> Path:
    """A relative path would start wherever the SuperLink did, and might find another file."""
    path = Path(given).expanduser()
    if not path.is_absolute():
        raise InputError(f"{name} must be an absolute path on the server's machine, not {given!r}")
    return path


def _query(grid: Grid, settings: dict[str, Any], folder: Path) -> Result:
    began = time.perf_counter()
    simulating = is_simulation_grid(grid)  # nodes do not rely on the server's word
    with claimed(folder, settings["resume"] is True):
        for name in ("data", "domain", "like"):
            if settings[name] not in ("", DISCOVER, FROM_DATA, *builtin.NAMES):
                settings[name] = str(_absolute(name, str(settings[name])))
        result = (_simulate if simulating else _deploy)(grid, settings, folder)
        result.finish("flower-simulation" if simulating else "flower", began, folder)
    return result.checked()


def _simulate(grid: Grid, settings: dict[str, Any], folder: Path) -> Result:
    data = settings.pop("data")
    options = simulated.options_for(data or "names", settings, folder)
    data = data or ("power-law" if options.local else "names")
    nodes = len(wait_for_nodes(grid, None, options.timeout))
    if options.nodes not in (None, nodes):
        raise InputError(
            f"Flower has {nodes} nodes: add --federation-config num-supernodes={options.nodes}"
        )
    if not options.node_column:
        options = replace(options, nodes=nodes)
    # Two nodes are Flower's default, which an app cannot change.
    if pair := nodes == 2 and settings["colluders"] == "" and options.aggregator.hides_vectors:
        options = replace(options, colluders=0)
    simulation = simulated.simulation_for(data, options, folder)
    if (held := simulation.population.nodes) != nodes:
        raise InputError(
            f"the data has {held} nodes: add --federation-config num-supernodes={held}"
        )
    query = simulated.collect(simulation, grid, folder, simulation.describe())
    result = account.read(query)
    simulated.add_truth(result, simulation, query)
    if pair and not options.local:
        result.info["warnings"].append(_TWO_NODES)
    return result


def _deploy(grid: Grid, settings: dict[str, Any], folder: Path) -> Result:
    if settings.pop("data"):
        raise InputError("deployed nodes read their own data: leave data unset")
    strategy = FedFreq(**settings)
    options = strategy.options
    for name in (*_SIMULATION_ONLY, *_NODES_OWN):
        if getattr(options, name) and not (name == "item" and options.pooled):
            place = "each node's --node-config" if name in _NODES_OWN else "simulations"
            raise InputError(f"{flag(name)[2:]} belongs to {place}")
    if options.value not in (None, "none"):
        raise InputError("value belongs to each node's --node-config; here it can only be 'none'")
    strategy.summary()
    return account.read(strategy.collect(grid, folder=folder))
