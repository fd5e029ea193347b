"""Federated averaging, after a private histogram of the labels."""

import numpy as np
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from fedfreq_strategies import FedFreq  # fedfreq

CLASSES = 4
ROUNDS = 3

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    histogram = FedFreq(range(CLASSES), max_items=1).start(grid)  # fedfreq
    print(histogram)  # fedfreq

    weights = ArrayRecord([np.zeros((CLASSES, CLASSES))])
    trained = FedAvg().start(grid, weights, num_rounds=ROUNDS)
    print(f"Accuracy: {trained.evaluate_metrics_clientapp[ROUNDS]['accuracy']:.3f}")
