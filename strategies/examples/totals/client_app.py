"""Offers a vector of integers to the secure sum."""

from flwr.app import Context
from flwr.clientapp import ClientApp

from fedfreq.client_app import attach


def vector(context: Context) -> list[int]:
    """Made-up figures: beds, admissions, and the change in admissions since last week."""
    node = int(context.node_config["partition-id"])
    return [100 + 10 * node, 40 + node, 5 - 4 * node]


app = attach(ClientApp(), vector=vector)
