"""A SuperNode that answers every run with one installed ClientApp, in its own process.

It talks to the SuperLink's Fleet API itself. So there is no SuperExec to install a bundle, and no
Runtime API through which another process could take the node's messages.
"""

import logging
import time
from collections.abc import Callable
from functools import lru_cache
from typing import NoReturn

from flwr.app import Context, Error, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp

from fedfreq.flower_internals import Announcement, ErrorCode, RunNotRunningException, Uplink

log = logging.getLogger("flwr")

_FAILED = "the node's app could not answer; its operator will find the cause in the node's log"
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0  # seconds between polls
_KEPT_RUNS = 64  # the state of older runs is forgotten


class WarmNode:
    """Only with ``run_config`` is a run's bundle downloaded, for the defaults of its config."""

    def __init__(
        self, link: Uplink, app: ClientApp, node_config: UserConfig, *, run_config: bool
    ) -> None:
        self.link, self.app = link, app
        # As on Flower's SuperNode, the runs of a series share their state.
        state_of: Callable[[int], RecordDict] = lru_cache(_KEPT_RUNS)(lambda series: RecordDict())

        @lru_cache(_KEPT_RUNS)
        def context_of(run_id: int) -> Context:
            run = link.run(run_id)
            config, state = link.run_config(run) if run_config else {}, state_of(run.series_id)
            return Context(run_id, link.node_id, dict(node_config), state, config, run.series_id)

        self._context_of = context_of

    def serve(self) -> NoReturn:
        """Answer messages one at a time. Only the loss of the SuperLink raises."""
        log.info("SuperNode ID: %s", self.link.node_id)
        active = time.monotonic()
        while True:
            try:
                if request := self.link.receive():
                    self.handle(request)
                    active = time.monotonic()
                    continue
            except RunNotRunningException:
                log.info("The run has ended, so its message is dropped")
            _pause(active)

    def handle(self, request: Announcement) -> None:
        metadata, began = request.metadata, time.monotonic()
        log.info("Receiving: %r message of run %s", metadata.message_type, metadata.run_id)
        expiry = metadata.created_at + metadata.ttl
        try:
            while (message := request.download()) is None and time.time() < expiry:
                _pause(began)
            if message is None or time.time() >= expiry:  # the SuperLink would drop the reply
                log.warning("By this machine's clock the message has expired, so it is dropped")
                return
            self.link.send(self._answer(message))
            log.info("Sent successfully")
        except Exception:
            log.exception("The message could not be received, or its reply could not be sent")

    def _answer(self, message: Message) -> Message:
        try:
            reply = self.app(message, self._context_of(message.metadata.run_id))
            if not isinstance(reply, Message):
                raise TypeError(f"the handler returned {type(reply).__name__}, not a Message")
        except (Exception, SystemExit):
            log.exception("The ClientApp could not answer")  # the text may quote the data
            return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, _FAILED), reply_to=message)
        return reply


def _pause(since: float) -> None:
    """A query's messages follow each other closely, so waiting adds at most a quarter to a gap."""
    time.sleep(min(max((time.monotonic() - since) / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE))
