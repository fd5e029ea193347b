"""Runs a ClientApp for many simulated nodes, and keeps each node's state."""

import gc
import pickle
import pkgutil
from contextlib import suppress

from flwr.app import Error, Message, UserConfig
from flwr.clientapp import ClientApp

from fedfreq.flower_internals import (
    ErrorCode,
    Flat,
    FlatMessage,
    copy_flat,
    flat_message,
    flat_records,
    record_dict,
    whole_message,
)
from fedfreq.node.hosting import HostedContext
from fedfreq.simulation.model import Shard
from fedfreq_simulations.grids.base import FIRST_ID, LOG

APP = "fedfreq.client_app:app"


def pack(messages: list[FlatMessage]) -> bytes:
    """Ray's pickler is slow, and needed only for a class that cannot be imported."""
    with suppress(pickle.PicklingError, AttributeError):
        if b"__main__" not in (batch := pickle.dumps(messages)):
            return batch
    from ray import cloudpickle

    return bytes(cloudpickle.dumps(messages))  # type: ignore[no-untyped-call]


class NodeHost:
    """Without a shard, the app brings its own data and finds its node by `partition-id`."""

    def __init__(
        self, app: ClientApp | str, nodes: int, shard: Shard | None, run_config: UserConfig
    ) -> None:
        self.app: ClientApp = pkgutil.resolve_name(app) if isinstance(app, str) else app
        self.nodes = nodes
        self.shard = shard
        self.run_config = run_config
        self.states: dict[int, Flat] = {}
        self.node_configs: dict[int, UserConfig] = {}  # those that an app has changed

    def answer(self, flat: FlatMessage) -> FlatMessage:
        """The app works on a copy of its context, which is saved only if it does not raise."""
        message = whole_message(flat)
        metadata = message.metadata
        run_id, node_id = metadata.run_id, metadata.dst_node_id
        node = node_id - FIRST_ID
        first: UserConfig = {"partition-id": node, "num-partitions": self.nodes}
        saved = self.states.get(node_id, {})
        if self.shard:  # fedfreq's own app, which never raises, and keeps only bytes
            state, site = record_dict(saved), self.shard.site(node)
            answer = self.app(message, HostedContext(run_id, node_id, first, state, {}, 0, site))
            self.states[node_id] = flat_records(state)
            return flat_message(answer, copied=False)
        config, state = dict(self.node_configs.get(node_id, first)), record_dict(copy_flat(saved))
        context = HostedContext(run_id, node_id, config, state, dict(self.run_config), 0)
        try:
            reply = flat_message(self.app(message, context), copied=True)
            if context.run_config != self.run_config:
                raise ValueError("context.run_config cannot be modified")
            if (kept := flat_records(context.state)) or saved:
                self.states[node_id] = copy_flat(kept)
            if context.node_config != first or node_id in self.node_configs:
                self.node_configs[node_id] = context.node_config
        except Exception as error:
            LOG.exception("The ClientApp of node %s raised an exception", node_id)
            failure = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, f"{type(error)}:<'{error}'>")
            return flat_message(Message(failure, reply_to=message), copied=False)
        return reply

    def answer_all(self, batch: bytes) -> bytes:
        """On an actor. Its collector would scan every imported object again and again."""
        if not gc.get_freeze_count():
            gc.freeze()
        return pack([self.answer(message) for message in pickle.loads(batch)])
