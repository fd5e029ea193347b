"""The part of a Grid that both engines share."""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import count

from flwr.app import Message, RecordDict, UserConfig
from flwr.serverapp import Grid

from fedfreq.flower_internals import (
    FlatMessage,
    Run,
    flat_message,
    server_run,
    set_message_id,
    whole_message,
)

FIRST_ID = 2  # node 0's id; Flower keeps 1 for the SuperLink
LOG = logging.getLogger("flwr")


class SimulatedGrid(Grid):
    """A node runs when a reply of its own is pulled, so replies never pile up ahead of the server.

    ``own`` is for fedfreq's own simulations, whose nodes change no message and whose Strategy reads
    a reply once. Then nothing is copied, and a pull yields each reply as it is made and keeps none.
    """

    def __init__(
        self, nodes: int, run_config: UserConfig | None = None, *, own: bool = False
    ) -> None:
        self._run = server_run()
        self._run.override_config = dict(run_config or {})
        self._own = own
        self._node_ids = range(FIRST_ID, FIRST_ID + nodes)
        self._message_ids = map(str, count())
        self._inboxes: dict[int, list[FlatMessage]] = {}
        self._unpulled: dict[str, int] = {}  # the node that each message went to
        self._early: dict[str, Message] = {}  # replies made before they were asked for

    @abstractmethod
    def _answer(self, due: list[tuple[int, FlatMessage]]) -> Iterator[FlatMessage]:
        """Yield the reply to each (node id, message); a node gets its own messages in order."""

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return deepcopy(self._run)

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
        return list(self._node_ids)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        pushed = []
        for message in messages:
            metadata = message.metadata
            set_message_id(message, key := next(self._message_ids))
            if metadata.reply_to_message_id or metadata.ttl <= 0:
                raise ValueError(f"Invalid message: {message}")
            if (node := metadata.dst_node_id) in self._node_ids:
                self._inboxes.setdefault(node, []).append(
                    flat_message(message, copied=not self._own)
                )
                self._unpulled[key] = node
                pushed.append(key)
            else:
                LOG.error("Invalid destination node ID for Message: %s", node)
        return pushed

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        replies = self._pull(message_ids)
        return replies if self._own else list(replies)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return list(self._pull(self.push_messages(messages)))

    def _pull(self, message_ids: Iterable[str]) -> Iterator[Message]:
        """A node answers all that it was sent, in order, whichever reply is asked for."""
        asked = {key: node for key in message_ids if (node := self._unpulled.pop(key, None))}
        yield from (self._early.pop(key) for key in asked if key in self._early)
        due = [
            (node, message) for node in asked.values() for message in self._inboxes.pop(node, ())
        ]
        for reply in map(whole_message, self._answer(due)):
            set_message_id(reply, next(self._message_ids))
            if (key := reply.metadata.reply_to_message_id) in self._unpulled:
                self._early[key] = reply
            else:
                yield reply
