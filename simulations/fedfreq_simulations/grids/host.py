"""Runs a ClientApp for many simulated nodes, and keeps each node's state."""

import pickle
import pkgutil
from contextlib import suppress

from flwr.app import Error, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp

from fedfreq.flower_internals import ErrorCode, copy_message, copy_records
from fedfreq.node.hosting import HostedContext
from fedfreq.simulation.model import Shard
from fedfreq_simulations.grids.base import FIRST_ID, LOG

APP = "fedfreq.client_app:app"
_EMPTY = RecordDict()


def pack(messages: list[Message]) -> bytes:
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
        self.saved: dict[int, tuple[UserConfig, RecordDict]] = {}

    def answer(self, message: Message) -> Message:
        """The app works on a copy of its context, which is saved only if it does not raise."""
        metadata = message.metadata
        node_id = metadata.dst_node_id
        node = node_id - FIRST_ID
        first: UserConfig = {"partition-id": node, "num-partitions": self.nodes}
        config, state = self.saved.get(node_id, (first, _EMPTY))
        if self.shard:  # fedfreq's own app, which never raises, and keeps only bytes
            if state is _EMPTY:
                self.saved[node_id] = first, (state := RecordDict())
            context = HostedContext(metadata.run_id, node_id, first, state, {}, 0)
            context.site = self.shard.site(node)
            return self.app(message, context)
        context = HostedContext(
            metadata.run_id, node_id, dict(config), copy_records(state), dict(self.run_config), 0
        )
        try:
            reply = copy_message(self.app(message, context))
            if context.run_config != self.run_config:
                raise ValueError("context.run_config cannot be modified")
            if context.state or context.node_config != first or node_id in self.saved:
                self.saved[node_id] = context.node_config, copy_records(context.state)
        except Exception as error:
            LOG.exception("The ClientApp of node %s raised an exception", node_id)
            reason = f"{type(error)}:<'{error}'>"
            return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
        return reply

    def answer_all(self, batch: bytes) -> bytes:
        return pack([self.answer(message) for message in pickle.loads(batch)])
