"""A `client_fn` app whose model is the mean basket size. fedfreq counts what is in the baskets."""

import numpy as np
from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import NDArrays, Scalar
from numpy.typing import NDArray

from fedfreq.client_app import fedfreq_mod  # fedfreq

SHARES = {"bread": 0.6, "milk": 0.4, "tea": 0.1}
SHOPPERS = 5000


def load(context: Context) -> NDArray[np.bool_]:
    """(shoppers, products) who bought what."""
    rng = np.random.default_rng(int(context.node_config["partition-id"]))
    return rng.random((SHOPPERS, len(SHARES))) < list(SHARES.values())


class Shop(NumPyClient):
    def __init__(self, baskets: NDArray[np.bool_]) -> None:
        self.baskets = baskets

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        return [self.baskets.sum(axis=1).mean(keepdims=True)], SHOPPERS, {}


def client_fn(context: Context) -> Client:
    return Shop(load(context)).to_client()


def rows(context: Context) -> dict[str, object]:  # fedfreq
    shopper, product = np.nonzero(load(context))  # fedfreq
    return {"user": shopper, "item": np.array(list(SHARES))[product]}  # fedfreq


app = ClientApp(client_fn=client_fn, mods=[fedfreq_mod(rows)])  # fedfreq
