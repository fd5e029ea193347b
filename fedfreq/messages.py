"""How fedfreq's bytes sit in Flower messages, and how two releases recognise each other.

A request holds named byte strings: ``version``, and one of ``handshake``, ``opening`` and ``body``.
The first of a round adds ``config``, and ``domain`` if the node lacks it. ``next`` is a request for
the next round's set-up. A reply holds ``body``, or is an error. After ``next`` the body is two
replies joined, the next round's first.

Releases of one WIRE_VERSION work together. Otherwise the node refuses every request, before it
reads anything else. In all releases a refusal's code is _REFUSAL plus the node's wire version.
"""

from collections.abc import Mapping

from flwr.app import Error, Message, RecordDict

from fedfreq.errors import MalformedError, RefusedError
from fedfreq.flower_internals import ErrorCode, config_values, record_dict

QUERY = "fedfreq"
VECTOR_SUM = "fedfreq_sum"
WIRE_VERSION = 3  # raise it when any message, or the meaning of any vector, changes
NO_QUERY = "no query is open, as after a restart"
_REFUSAL = 999  # Flower's own error codes are small numbers


def wrap(parts: Mapping[str, bytes]) -> RecordDict:
    return record_dict({QUERY: {"version": b"%d" % WIRE_VERSION, **parts}})


def unwrap(message: Message) -> dict[str, bytes]:
    if (record := config_values(message.content, QUERY)) is None:
        raise MalformedError("the message holds no fedfreq record")
    return {name: value for name, value in record.items() if isinstance(value, bytes)}


def check_version(request: Mapping[str, bytes]) -> None:
    """At a node. The first release, 0.1.0, sends no version."""
    if (server := int(request.get("version", b"1"))) != WIRE_VERSION:
        raise RefusedError(_upgrade(server, WIRE_VERSION))


def refusal(reason: str) -> Error:
    return Error(_REFUSAL + WIRE_VERSION, reason)


LATE, GONE = "late, with no reply", "gone, with its connection lost"


def explain(error: Error) -> str:
    """At the server: why a node did not answer."""
    if error.code in (ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE):
        return LATE
    if error.code == ErrorCode.NODE_UNAVAILABLE:
        return GONE
    if (node := error.code - _REFUSAL) < 1:
        return f"Flower error {error.code}, {error.reason or ''}"
    return (error.reason or "") if node == WIRE_VERSION else _upgrade(WIRE_VERSION, node)


def _upgrade(server: int, node: int) -> str:
    older = "server" if server < node else "node"
    return (
        f"upgrade fedfreq on the {older}: the server's messages are of version {server}, "
        f"and the node's of version {node}"
    )
