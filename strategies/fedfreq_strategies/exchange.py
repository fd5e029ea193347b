"""One exchange of requests and replies, and its passage over any Grid."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from fedfreq.errors import MalformedError, RoundFailedError
from fedfreq.flower_internals import Announcement, announced_replies, on_superlink, readdressed
from fedfreq.messages import GONE, LATE, explain, unwrap, wrap
from fedfreq.results.text import printable

if TYPE_CHECKING:
    from fedfreq.flower_internals import HttpGrid

_PUSHED, _PULLED, _PULLED_BYTES = 256, 2048, 32 << 20  # the most in one call
_SETTLE = 3.0  # seconds without a new node before a fleet of unknown size counts as complete
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25  # seconds between polls
_MALFORMED = "a malformed reply"
_T = TypeVar("_T")

log = logging.getLogger("flwr")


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
        sent: list[Message] = []
        for node, parts in self.requests:
            if sent:
                sent.append(readdressed(sent[0], node, wrap(parts)))
            else:
                sent.append(Message(wrap(parts), node, kind, ttl=self.timeout))
        self._unanswered = len(sent)
        return sent

    def take(self, replies: Iterable[Message]) -> None:
        """Pass on each reply as it arrives, unless it is an error or is malformed."""
        before = self.reasons.copy()
        for reply in replies:
            if reply.has_error():
                self._lose(printable(explain(reply.error), 200))
                continue
            try:
                self.receive(reply.metadata.src_node_id, unwrap(reply)["body"])
                self._unanswered -= 1
            except (KeyError, MalformedError):
                self._lose(_MALFORMED)
        self._lose(LATE, self._unanswered)
        if any(why.startswith((LATE, GONE)) for why in self.reasons - before):
            log.warning("fedfreq: not every node answered%s", _tail(self.reasons - before))

    def stream(self, grid: Grid, messages: Iterable[Message]) -> Iterator[Message]:
        """Send the messages, and yield each one's reply. Only a few replies are held at a time."""
        unsent = deque(_batches(messages, _PUSHED))
        waiting: dict[str, bool] = {}
        asked = sum(map(len, unsent))
        while unsent:
            waiting |= dict.fromkeys(filter(None, grid.push_messages(unsent.popleft())), True)
        self._lose(GONE, asked - len(waiting))  # Flower takes no message for a node that has left
        deadline, pause = time.monotonic() + self.timeout, _FIRST_PAUSE
        uploading: dict[str, Announcement] = {}
        while True:
            last = time.monotonic() > deadline
            if on_superlink(grid):
                yield from self._download(grid, waiting, uploading)
            else:
                yield from self._pull(grid, waiting)
            if last or not (waiting or uploading):
                return
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _pull(self, grid: Grid, waiting: dict[str, bool]) -> Iterator[Message]:
        for ids in _batches(waiting, min(_PULLED, max(2, _PULLED_BYTES // self.reply_bytes))):
            for reply in grid.pull_messages(ids):
                if waiting.pop(reply.metadata.reply_to_message_id, False):
                    yield reply

    def _download(
        self, grid: "HttpGrid", waiting: dict[str, bool], uploading: dict[str, Announcement]
    ) -> Iterator[Message]:
        """Yield the replies that are whole.

        On a SuperLink `pull_messages` would wait minutes for a node that died while uploading, and
        the other replies would expire meanwhile.
        """
        connected = set(grid.get_node_ids()) if uploading else set()
        left = {
            key for key, sent in uploading.items() if sent.metadata.src_node_id not in connected
        }
        for ids in _batches(waiting, _PULLED):
            for sent in announced_replies(grid, ids):
                if waiting.pop(key := sent.metadata.reply_to_message_id, False):
                    uploading[key] = sent
        for key in list(uploading):
            sent = uploading.pop(key)
            try:
                reply = sent.download()
            except (EOFError, MalformedError) as error:
                self._lose(GONE if isinstance(error, EOFError) else _MALFORMED)
                continue
            if reply is not None:
                yield reply
            elif key in left:
                self._lose(GONE)
            else:
                uploading[key] = sent

    def _lose(self, why: str, nodes: int = 1) -> None:
        if nodes > 0:
            self._unanswered -= nodes
            self.reasons[f"{why} within {self.timeout:g} s" if why == LATE else why] += nodes

    def why(self) -> str:
        """The commonest reasons, as a tail for a message."""
        return _tail(self.reasons)


def _tail(reasons: Counter[str]) -> str:
    counts = [f"{n} node{'s' * (n > 1)}: {why}" for why, n in reasons.most_common(3)]
    return f" ({'; '.join(counts)})" if counts else ""


def _batches(things: Iterable[_T], size: int) -> list[list[_T]]:
    listed = list(things)
    return [listed[first : first + size] for first in range(0, len(listed), size)]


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
