"""Our Ray grid beside Flower's simulation runtime, on the same apps.

Each measurement is a process of its own, so that start-up is paid in full and nothing is shared.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedfreq import client_app
from fedfreq_simulations import run
from fedfreq_simulations.grids.actors import RayGrid, ray_session
from fedfreq_simulations.offline import offline
from fedfreq_strategies import server_app
from fedfreq_strategies.exchange import wait_for_nodes

WHOLE_RUN = {"users": 30_000, "nodes": 1000, "rows": 5, "width": 2000, "timeout": 3600}

echo = ClientApp()


@echo.query()
def _echo(message: Message, context: Context) -> Message:
    return Message(message.content, reply_to=message)


def _message_rate(grid: Grid, nodes: int) -> float:
    """Round trips a second, of 100 bytes to every node, once the workers are warm."""

    def exchange(node_ids: list[int]) -> None:
        contents = [RecordDict({"r": ConfigRecord({"b": os.urandom(100)})}) for _ in node_ids]
        messages = [Message(c, node, "query") for c, node in zip(contents, node_ids, strict=True)]
        assert sum(reply.has_content() for reply in grid.send_and_receive(messages)) == len(
            messages
        )

    node_ids = wait_for_nodes(grid, nodes, 600)
    exchange(node_ids[:: nodes // 20])
    began = time.perf_counter()
    exchange(node_ids)
    return nodes / (time.perf_counter() - began)


def _on_flower(main: Callable[[Grid, Context], None], client: ClientApp, nodes: int) -> None:
    """With one actor a core at normal priority, as ours has."""
    with offline():
        os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
        from flwr.simulation import run_simulation

        app = ServerApp()
        app.main()(main)
        resources: dict[str, int | float] = {"num_cpus": 1, "num_gpus": 0}
        run_simulation(app, client, nodes, backend_config={"client_resources": dict(resources)})


def messages_on_flower(nodes: int, folder: str) -> float:
    rates: list[float] = []
    _on_flower(lambda grid, _: rates.append(_message_rate(grid, nodes)), echo, nodes)
    return rates[0]


def messages_on_ours(nodes: int, folder: str) -> float:
    with ray_session(), RayGrid(echo, nodes) as grid:
        return _message_rate(grid, nodes)


def whole_run_on_flower(nodes: int, folder: str) -> float:
    def main(grid: Grid, context: Context) -> None:
        context.run_config = {**WHOLE_RUN, "data": "names", "out": folder}
        server_app.main(grid, context)

    _on_flower(main, client_app.app, nodes)
    return float(json.loads(Path(folder, "run.json").read_bytes())["nodes_counted"])


def whole_run_on_ours(nodes: int, folder: str) -> float:
    return float(run("names", folder, engine="ray", **WHOLE_RUN).info["nodes_counted"])  # type: ignore[arg-type]


def whole_run_by_default(nodes: int, folder: str) -> float:
    return float(run("names", folder, **WHOLE_RUN).info["nodes_counted"])  # type: ignore[arg-type]


def _alone(work: Callable[[int, str], float], nodes: int) -> tuple[float, float]:
    """What the work returns, and the seconds that its whole process took."""
    with tempfile.TemporaryDirectory() as folder:
        call = f"{work.__name__}({nodes}, {folder!r})"
        program = f"from benchmarks.runtimes import *; print({call})"
        began = time.perf_counter()
        done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
        return float(done.stdout.split()[-1]), time.perf_counter() - began


def measure() -> Iterator[tuple[str, float, float, str]]:
    """Rows of (work, ours, peer, unit)."""
    nodes = WHOLE_RUN["nodes"]
    counted, flower = _alone(whole_run_on_flower, nodes)
    for engine, work in (("on Ray", whole_run_on_ours), ("by default", whole_run_by_default)):
        also_counted, ours = _alone(work, nodes)
        assert counted == also_counted == nodes
        yield (
            f"A secure run of {nodes:,} nodes {engine}, beside Flower's runtime",
            ours,
            flower,
            "s",
        )
    for nodes in (1000, 5000):
        ours, flower = (_alone(work, nodes)[0] for work in (messages_on_ours, messages_on_flower))
        yield (
            f"Messages, {nodes:,} nodes on Ray, beside Flower's runtime",
            ours,
            flower,
            "messages/s",
        )
