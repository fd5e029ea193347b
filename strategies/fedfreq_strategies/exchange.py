"""One exchange of requests and replies, and its passage over any Grid."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from flwr.app import Message
from flwr.serverapp import Grid

from fedfreq.errors import MalformedError, RoundFailedError
from fedfreq.messages import explain, unwrap, wrap
from fedfreq.results.text import printable

_PUSHED, _PULLED, _PULLED_BYTES = 256, 2048, 32 << 20  # the most in one call
_SETTLE = 3.0  # seconds without a new node before a fleet of unknown size counts as complete
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25  # seconds between polls


@dataclass
class Exchange:
    """A request for each node, and what to do with the body of each reply.

    ``reasons`` counts why nodes did not answer, for the error if too few are left.
    """

    action: str
    timeout: float
    requests: Iterable[tuple[int, Mapping[str, bytes]]]
    receive: Callable[[int, bytes], None]
    reply_bytes: int = 1
    reasons: Counter[str] = field(default_factory=Counter)
    _unanswered: int = 0

    def messages(self) -> list[Message]:
        # A request expires with its stage, so a slow node does not pay for a closed round.
        kind = f"query.{self.action}"
        sent = [Message(wrap(parts), node, kind, ttl=self.timeout) for node, parts in self.requests]
        self._unanswered = len(sent)
        return sent

    def take(self, replies: Iterable[Message]) -> None:
        """Pass on each reply as it arrives, unless it is an error or is malformed."""
        for reply in replies:
            self._unanswered -= 1
            if reply.has_error():
                self.reasons[printable(explain(reply.error), 200)] += 1
                continue
            try:
                self.receive(reply.metadata.src_node_id, unwrap(reply)["body"])
            except (KeyError, MalformedError):
                self.reasons["a malformed reply"] += 1
        if self._unanswered > 0:
            self.reasons[f"no reply within {self.timeout:g} s"] += self._unanswered

    def stream(self, grid: Grid, messages: Iterable[Message]) -> Iterator[Message]:
        """Send the messages, and yield each one's reply. Only a few replies are held at a time."""
        unsent = list(messages)
        waiting: dict[str, bool] = {}
        while unsent:
            waiting |= dict.fromkeys(grid.push_messages(unsent[:_PUSHED]), True)
            del unsent[:_PUSHED]
        deadline, pause = time.monotonic() + self.timeout, _FIRST_PAUSE
        at_once = min(_PULLED, max(2, _PULLED_BYTES // self.reply_bytes))
        while True:
            ids = list(waiting)
            for first in range(0, len(ids), at_once):
                for reply in grid.pull_messages(ids[first : first + at_once]):
                    if waiting.pop(reply.metadata.reply_to_message_id, False):
                        yield reply
            if not waiting or time.monotonic() > deadline:
                return
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def why(self) -> str:
        """The commonest reasons, as a tail for a message."""
        counts = [f"{n} node{'s' * (n > 1)}: {why}" for why, n in self.reasons.most_common(3)]
        return f" ({'; '.join(counts)})" if counts else ""


def wait_for_nodes(grid: Grid, wanted: int | None, timeout: float) -> list[int]:
    """The connected nodes, once there are ``wanted`` or, without that, once no more arrive."""
    deadline = time.monotonic() + timeout
    nodes: list[int] = []
    changed = time.monotonic()
    while True:
        if len(now := list(grid.get_node_ids())) != len(nodes):
            changed = time.monotonic()
        nodes = now
        late = time.monotonic() > deadline
        if len(nodes) >= (wanted or 1) and (wanted or late or time.monotonic() > changed + _SETTLE):
            return sorted(nodes)
        if late:
            raise RoundFailedError(
                f"{len(nodes)} of {wanted or 'the'} nodes connected within {timeout:g} s"
            )
        time.sleep(0.1)
