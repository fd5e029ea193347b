"""fedfreq's ClientApp with a fault, for `fedfreq supernode --app faulty_node:app`.

The node's config says which. ``stall-in-round=N`` holds up the first request of the N-th round
until `Federation.release`, and ``lose-stalled`` then drops it. ``on-paying`` is what happens
when the node is asked for its vector.
"""

import os
import signal
import time
from itertools import count
from pathlib import Path
from unittest.mock import patch

from flwr.clientapp import ClientApp
from flwr.supernode.fleet_http_client import FleetHttpClient

from fedfreq.client_app import attach
from fedfreq.messages import unwrap
from fedfreq.privacy.ledger import Ledger

rounds, charge = count(1), Ledger.charge


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


ON_PAYING = {
    "": lambda: None,
    "die": die,
    "die-uploading": lambda: setattr(FleetHttpClient, "PushObject", die),
    "dawdle": lambda: time.sleep(3),
}


def faults(message, context, call_next):
    def pay(*arguments, **named):
        ON_PAYING[context.node_config.get("on-paying", "")]()
        return charge(*arguments, **named)

    if "config" in unwrap(message) and next(rounds) == context.node_config.get("stall-in-round"):
        print("stalled")
        while not Path("released").exists():
            time.sleep(0.05)
        if context.node_config.get("lose-stalled"):
            raise ConnectionError
    with patch.object(Ledger, "charge", pay):
        return call_next(message, context)


app = attach(ClientApp(mods=[faults]))
