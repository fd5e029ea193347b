"""The part of a Grid that both engines share. Flower's private names are used here alone."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from itertools import count

from flwr.app import Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedfreq_simulations.grids.host import FIRST_ID


class SimulatedGrid(Grid):
    """A node runs when its reply is pulled, so replies never pile up ahead of the server."""

    def __init__(self, nodes: int) -> None:
        # Messages cannot be built without an identity. It is process-wide, so keep any there is.
        for name, value in (("run_id", 1), ("node_id", SUPERLINK_NODE_ID), ("task_id", 1)):
            if getattr(TaskIdentity, f"_{name}") is None:
                setattr(TaskIdentity, name, value)
        self._run = Run.create_empty(TaskIdentity.run_id)
        self._node_ids = range(FIRST_ID, FIRST_ID + nodes)
        self._message_ids = map(str, count())
        self._unanswered: dict[str, Message] = {}

    @abstractmethod
    def _answer(self, messages: list[Message]) -> Iterator[Message]:
        """Yield the reply to each message; a node gets its own messages in order."""

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return self._node_ids

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        pushed = []
        for message in messages:
            if message.metadata.dst_node_id in self._node_ids:
                pushed.append(message_id := next(self._message_ids))
                message.metadata.__dict__["_message_id"] = message_id
                self._unanswered[message_id] = message
        return pushed

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        unanswered = self._unanswered
        return self._answer([unanswered.pop(key) for key in message_ids if key in unanswered])

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return list(self.pull_messages(self.push_messages(messages)))
