"""The ServerApp of `flwr run`: one query, set by the run config."""

import logging
import time
from dataclasses import replace
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedfreq.errors import InputError
from fedfreq.node.simulated import World
from fedfreq.options import Options, flag
from fedfreq.protocols.registry import protocol_named
from fedfreq.results.folder import claimed
from fedfreq.results.result import Result

from . import account, saved, simulated
from .exchange import wait_for_nodes
from .strategy import FedFreq, new_query_id

log = logging.getLogger("flwr")
app = ServerApp()

_SIMULATION_ONLY = ("users", "keys", "dropout", "node_column", "round_column")
_NODES_OWN = ("user", "item", "count", "delimiter")


@app.main()
def main(grid: Grid, context: Context) -> None:
    settings = dict(context.run_config)
    out, data = str(settings.pop("out", "")), str(settings.pop("data", ""))
    began = time.perf_counter()
    try:
        folder = Path(out) if out else Path.home() / "fedfreq-runs" / str(context.run_id)
        if not folder.is_absolute():
            raise InputError(f"out must be an absolute path on the server's machine, not {out!r}")
        log.info("fedfreq: results go to %s", folder)
        with claimed(folder, settings.get("resume") is True):
            options = Options.of(settings)
            query_id = saved.saved_id(folder) or new_query_id()
            # Flower gives this grid to simulations alone. Nodes do not rely on the server's word.
            simulating = type(grid).__name__ == "InMemoryGrid"
            result = (_simulate if simulating else _deploy)(grid, data, options, folder, query_id)
            result.finish("flower-simulation" if simulating else "flower", began, folder)
    except Exception as error:
        # `flwr run` exits 0 whatever happens here, so the log has to be plain about it.
        log.error("fedfreq: FAILED: %s", error)
        raise
    for line in [*str(result).splitlines(), f"fedfreq: FINISHED: results are in {folder}"]:
        log.info("%s", line)


def _simulate(grid: Grid, data: str, options: Options, folder: Path, query_id: str) -> Result:
    data = data or ("power-law" if protocol_named(options.protocol).local else "names")
    nodes = len(wait_for_nodes(grid, options.nodes, options.timeout))
    world = World(data, options if options.node_column else replace(options, nodes=nodes), query_id)
    if world.population.nodes != nodes:
        raise InputError(f"the data has {world.population.nodes} nodes: set num-supernodes to that")
    query = simulated.collect(world, grid, folder, world.describe())
    result = account.read(query)
    simulated.add_truth(result, world, query.rounds)
    return result


def _deploy(grid: Grid, data: str, options: Options, folder: Path, query_id: str) -> Result:
    if data or not options.domain:
        raise InputError("deployed nodes read their own data: give domain, and not data")
    for name in (*_SIMULATION_ONLY, *_NODES_OWN):
        if getattr(options, name):
            place = "each node's --node-config" if name in _NODES_OWN else "simulations"
            raise InputError(f"{flag(name)[2:]} belongs to {place}")
    strategy = FedFreq(options.domain, **options.as_json())
    strategy.summary()
    return account.read(strategy.collect(grid, folder, query_id))
