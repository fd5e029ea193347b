"""A strategy of Flower's older kind. `server_fn` never sees the grid, so a workflow runs it."""

import numpy as np
from flwr.app import Context
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import Grid, ServerApp

from fedfreq_strategies import FedFreq  # fedfreq

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    print(FedFreq(["bread", "milk", "tea"], max_items=3).start(grid))  # fedfreq

    strategy = FedAvg(fraction_evaluate=0, initial_parameters=ndarrays_to_parameters([np.zeros(1)]))
    legacy = LegacyContext(context, ServerConfig(num_rounds=1), strategy)
    DefaultWorkflow()(grid, legacy)
    (model,) = legacy.state.array_records["parameters"].to_numpy_ndarrays()
    print(f"Mean basket: {model[0]:.3f}")
