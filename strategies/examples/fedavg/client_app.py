"""Trains a softmax classifier on made-up points. The marked lines are all that fedfreq adds."""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from numpy.typing import NDArray

from fedfreq.client_app import attach  # fedfreq

SHARES = (0.5, 0.3, 0.15, 0.05)
PEOPLE = 5000

app = ClientApp()


def load(context: Context) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """(people, features) points and (people,) labels: one example for each person."""
    rng = np.random.default_rng(int(context.node_config["partition-id"]))
    labels = rng.choice(len(SHARES), PEOPLE, p=SHARES)
    return 3 * np.eye(len(SHARES))[labels] + rng.normal(size=(PEOPLE, len(SHARES))), labels


@app.train()
def train(message: Message, context: Context) -> Message:
    points, labels = load(context)
    (weights,) = message.content.array_records["arrays"].to_numpy_ndarrays()
    for _ in range(10):
        odds = np.exp(points @ weights)
        residual = odds / odds.sum(axis=1, keepdims=True) - np.eye(len(SHARES))[labels]
        weights = weights - 0.5 * points.T @ residual / PEOPLE
    metrics = MetricRecord({"num-examples": PEOPLE})
    content = RecordDict({"arrays": ArrayRecord([weights]), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    points, labels = load(context)
    (weights,) = message.content.array_records["arrays"].to_numpy_ndarrays()
    accuracy = float(np.mean((points @ weights).argmax(axis=1) == labels))
    metrics = MetricRecord({"num-examples": PEOPLE, "accuracy": accuracy})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def rows(context: Context) -> dict[str, object]:  # fedfreq
    return {"user": np.arange(PEOPLE), "item": load(context)[1]}  # fedfreq


attach(app, rows)  # fedfreq
