"""In-process fleets of deployed nodes, with their real policies and ledgers."""

from pathlib import Path
from unittest.mock import patch

import numpy as np
from flwr.app import Context, RecordDict

from fedfreq import client_app
from fedfreq.flower_internals import flat_message, whole_message
from fedfreq.messages import unwrap
from fedfreq.options import Options
from fedfreq.privacy.ledger import Ledger
from fedfreq.privacy.roster import roster_line
from fedfreq.summation.wire import INPUT
from fedfreq_simulations.grids.base import SimulatedGrid

CODES = [f"code{i}" for i in range(20)]


class DeployedGrid(SimulatedGrid):
    """``tamper(node, request, answer)`` returns the replies that reach the server."""

    def __init__(self, configs, app=client_app.app, tamper=None):
        super().__init__(len(configs))
        self.app, self.log, self.waits = app, [], []
        self.tamper = tamper or (lambda node, request, answer: [answer()])
        self.contexts = {
            node_id: Context(1, node_id, dict(config), RecordDict(), {})
            for node_id, config in zip(self.get_node_ids(), configs, strict=True)
        }

    def _call(self, message, context):
        """Nodes note how long they would wait, and do not."""
        with patch("fedfreq.node.timing.sleep", self.waits.append):
            return self.app(message, context)

    def _answer(self, due):
        for _, flat in due:
            message = whole_message(flat)
            context = self.contexts[message.metadata.dst_node_id]
            node = list(self.contexts).index(context.node_id)
            for reply in self.tamper(node, message, lambda m=message, c=context: self._call(m, c)):
                self.log.append((message, reply))
                yield flat_message(reply, copied=False)


def hospitals(folder, count=4, patients=500, **config):
    """Node configs. Patient p has code p % 20, and code0 as well."""
    configs = []
    for node in range(count):
        path = folder / f"node{node}.csv"
        rows = [f"p{p},code{code},{p % 10}\n" for p in range(patients) for code in {p % 20, 0}]
        path.write_text("user,item,value\n" + "".join(rows))
        own = {key.replace("_", "-"): value for key, value in config.items()}
        configs.append({"data": str(path), "ledger": str(folder / f"node{node}.sqlite"), **own})
    return configs


def enrolled(configs):
    """The same nodes, each with a signing key and a roster of them all."""
    roster = Path(configs[0]["ledger"]).with_name("roster.txt")
    keys = (
        Ledger(Path(c["ledger"])).initialise(f"n{n}").public_key() for n, c in enumerate(configs)
    )
    lines = (roster_line(f"n{n}", key.public_bytes_raw()) for n, key in enumerate(keys))
    roster.write_text("\n".join(lines))
    return [config | {"roster": str(roster)} for config in configs]


def in_mode(mode, folder, count=4, **config):
    """Hospitals whose best trust mode is ``mode``."""
    configs = hospitals(folder, count, **config, trust_server=mode == "trust-server")
    return enrolled(configs) if mode == "roster" else configs


def entries(folder, node=0):
    return Ledger(folder / f"node{node}.sqlite").entries()


def stage(request):
    """The stage that a request asks for. A plain sum has only INPUT, and a handshake is -1."""
    body = unwrap(request).get("body")
    return -1 if body is None else body[0] if body else INPUT


def true_frequencies():
    return np.array([1] + [1 / 20] * 19)


def told(protocol, **options):
    """The options as one of fedfreq's own protocols is given them."""
    return Options.of({"protocol": protocol.__name__.lower(), **options}).for_protocol()
