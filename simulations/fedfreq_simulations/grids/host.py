"""Runs a ClientApp for many simulated nodes, and keeps each node's state."""

import pkgutil
from collections.abc import Iterable

from flwr.app import Error, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from fedfreq.node.hosting import HostedContext
from fedfreq.simulation.model import Shard

APP = "fedfreq.client_app:app"
FIRST_ID = 2  # node 0's id; Flower keeps 1 for the SuperLink


class NodeHost:
    """Without a fleet, the app brings its own data and finds its node by `partition-id`."""

    def __init__(self, app: ClientApp | str, nodes: int, shard: Shard | None = None) -> None:
        self.app = pkgutil.resolve_name(app) if isinstance(app, str) else app
        self.nodes = nodes
        self.shard = shard
        self.states: dict[int, RecordDict] = {}

    def answer(self, message: Message) -> Message:
        metadata = message.metadata
        node_id = metadata.dst_node_id
        if node_id not in self.states:
            self.states[node_id] = RecordDict()
        node = node_id - FIRST_ID
        config: UserConfig = {"partition-id": node, "num-partitions": self.nodes}
        context = HostedContext(metadata.run_id, node_id, config, self.states[node_id], {}, 0)
        context.site = self.shard.site(node) if self.shard else None
        try:
            reply: Message = self.app(message, context)
        except Exception as error:
            reply = Message(
                Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, repr(error)), reply_to=message
            )
        return reply

    def answer_all(self, messages: Iterable[Message]) -> list[Message]:
        return [self.answer(message) for message in messages]
