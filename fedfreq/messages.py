"""How fedfreq's bytes sit in Flower messages.

A request holds named byte strings: ``handshake``; or ``body``, with ``config`` at a sum's first
stage and ``domain`` if the node lacks it. A reply holds ``body``, or is an error.
"""

from collections.abc import Mapping

from flwr.app import ConfigRecord, Message, RecordDict

from fedfreq.errors import MalformedError

QUERY = "fedfreq"
VECTOR_SUM = "fedfreq_sum"
REFUSED = 1000  # error code; Flower's own are small numbers


def wrap(parts: Mapping[str, bytes]) -> RecordDict:
    return RecordDict({QUERY: ConfigRecord(dict(parts))})


def unwrap(message: Message) -> dict[str, bytes]:
    record = message.content.get(QUERY)
    if not isinstance(record, ConfigRecord):
        raise MalformedError("the message holds no fedfreq record")
    return {name: value for name, value in record.items() if isinstance(value, bytes)}
