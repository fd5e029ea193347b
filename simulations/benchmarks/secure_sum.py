"""CPU time of a whole secure sum, nodes and server together, beside Flower's SecAgg+.

Both run in this process with no network, and both results are checked.
"""

import logging
import time
from collections.abc import Iterable
from functools import partial
from typing import cast

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import NDArrays, Scalar, ndarrays_to_parameters
from flwr.compat.common.recorddict_compat import parameters_to_arrayrecord
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

from fedfreq.arrays import Ints
from fedfreq.summation import Cohort, Layout, SecureSum, secure_reply

CELLS = 10_000
# Nodes take turns among these, so that 10,000 nodes need no more input than 100.
VECTORS: Ints = np.random.default_rng(0).integers(-7, 8, (100, CELLS))


def _vector(position: int) -> Ints:
    return cast(Ints, VECTORS[position % len(VECTORS)])


def fedfreq_seconds(cohort: Cohort) -> float:
    layout = Layout(CELLS, bits=32)  # Flower's modulus.
    start = time.process_time()
    server = SecureSum(cohort, layout, b"benchmark")
    states = [b""] * cohort.size
    while not server.done:
        for position, request in server.requests():
            states[position], reply = secure_reply(
                states[position], request, cohort, layout, b"benchmark", partial(_vector, position)
            )
            server.receive(position, reply)
        server.advance()
    seconds = time.process_time() - start
    np.testing.assert_array_equal(server.total, sum(map(_vector, range(cohort.size))))
    return seconds


class _FlowerClient(NumPyClient):
    def __init__(self, position: int) -> None:
        self.position = position

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        # The full weight, at which SecAgg+ rounds least.
        return [_vector(self.position).astype(np.float32)], 1000, {}


class _DirectGrid:
    """The one Grid method that the workflow uses, as direct calls of the ClientApp."""

    def __init__(self, nodes: Iterable[int]) -> None:
        self.app = ClientApp(
            client_fn=lambda context: _FlowerClient(context.node_id).to_client(),
            mods=[secaggplus_mod],
        )
        self.contexts = {node: Context(1, node, {}, RecordDict(), {}) for node in nodes}

    def send_and_receive(self, messages: list[Message], timeout: float | None) -> list[Message]:
        for message in messages:
            # The workflow sends one record to all nodes, and the mod changes it.
            message.content = RecordDict(dict(message.content))
            for name, record in list(message.content.config_records.items()):
                message.content[name] = ConfigRecord(dict(record))
        return [self.app(each, self.contexts[each.metadata.dst_node_id]) for each in messages]


def flower_seconds(cohort: Cohort) -> float:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1
    nodes = range(len(VECTORS), len(VECTORS) + cohort.size)  # Flower keeps the lowest ids.
    grid = cast(Grid, _DirectGrid(nodes))
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}))
    for node in nodes:
        context.client_manager.register(GridClientProxy(node, grid, run_id=1))
    context.state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: 1})
    no_model = ndarrays_to_parameters([np.zeros(1)])
    context.state[MAIN_PARAMS_RECORD] = parameters_to_arrayrecord(no_model, keep_input=True)
    workflow = SecAggPlusWorkflow(cohort.neighbours + 1, cohort.threshold)
    start = time.process_time()
    workflow(grid, context)
    seconds = time.process_time() - start
    (mean,) = context.state.array_records[MAIN_PARAMS_RECORD].to_numpy_ndarrays()
    np.testing.assert_allclose(mean * cohort.size, sum(map(_vector, nodes)), atol=0.1)
    return seconds


def measure() -> list[tuple[str, float, float, str]]:
    """Rows of (work, ours, peer, unit)."""
    small, usual, large = (
        Cohort.derive(100, neighbours=20),
        Cohort.derive(500),
        Cohort.derive(10**4),
    )
    return [
        (
            "Secure sum, 100 nodes x 10,000 values, 20 neighbours, beside Flower's SecAgg+",
            1000 * fedfreq_seconds(small) / small.size,
            1000 * flower_seconds(small) / small.size,
            "CPU ms a node",
        ),
        (
            "Secure sum, 10,000 nodes x 10,000 values, default security, beside our own 500 nodes",
            1000 * fedfreq_seconds(large) / large.size,
            1000 * fedfreq_seconds(usual) / usual.size,
            "CPU ms a node",
        ),
    ]
