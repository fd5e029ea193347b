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
    copy_message,
    copy_records,
    flat_message,
    flat_records,
    record_dict,
    whole_message,
)
from fedfreq.node.hosting import HostedContext
from fedfreq.simulation.model import Shard
from fedfreq_simulations.grids.base import FIRST_ID, LOG

APP = "fedfreq.client_app:app"
_YOUNG_OBJECTS = 10_000  # between two passes of the garbage collector; more than a batch makes


def pack(messages: list[Message]) -> bytes:
    """Ray's pickler is slow, and needed only for a class that cannot be imported."""
    flat = [flat_message(message) for message in messages]
    with suppress(pickle.PicklingError, AttributeError):
        if b"__main__" not in (batch := pickle.dumps(flat)):
            return batch
    from ray import cloudpickle

    return bytes(cloudpickle.dumps(flat))  # type: ignore[no-untyped-call]


def unpack(batch: bytes) -> list[Message]:
    return [whole_message(*flat) for flat in pickle.loads(batch)]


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

    def answer(self, message: Message) -> Message:
        """The app works on a copy of its context, which is saved only if it does not raise."""
        metadata = message.metadata
        node_id = metadata.dst_node_id
        node = node_id - FIRST_ID
        first: UserConfig = {"partition-id": node, "num-partitions": self.nodes}
        state = record_dict(dict(self.states.get(node_id, ())))
        if self.shard:  # fedfreq's own app, which never raises, and keeps only bytes
            site = self.shard.site(node)
            reply = self.app(
                message, HostedContext(metadata.run_id, node_id, first, state, {}, 0, site)
            )
            self.states[node_id] = flat_records(state)
            return reply
        config = dict(self.node_configs.get(node_id, first))
        context = HostedContext(
            metadata.run_id, node_id, config, copy_records(state), dict(self.run_config), 0
        )
        try:
            reply = copy_message(self.app(message, context))
            if context.run_config != self.run_config:
                raise ValueError("context.run_config cannot be modified")
            if context.state or state:
                self.states[node_id] = flat_records(copy_records(context.state))
            if context.node_config != first or node_id in self.node_configs:
                self.node_configs[node_id] = context.node_config
        except Exception as error:
            LOG.exception("The ClientApp of node %s raised an exception", node_id)
            reason = f"{type(error)}:<'{error}'>"
            return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
        return reply

    def answer_all(self, batch: bytes) -> bytes:
        """On an actor. A batch's objects go with it, so the collector need not scan them first."""
        gc.set_threshold(_YOUNG_OBJECTS)
        return pack([self.answer(message) for message in unpack(batch)])
