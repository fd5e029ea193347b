"""Every name that fedfreq takes from outside Flower's public API.

These may change in any minor release, so pyproject.toml allows only the releases that were tested.
A node imports this for every message, so what `import flwr` has not loaded is imported when used.
"""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeGuard

from flwr.app import Array, ConfigRecord, Message, Metadata, RecordDict, UserConfig
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.common.serde import message_from_proto
from flwr.proto.message_pb2 import ObjectTree
from flwr.serverapp import Grid
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.run import Run, RunNotRunningException
from flwr.supercore.task_identity import TaskIdentity

from fedfreq.errors import MalformedError

if TYPE_CHECKING:
    from flwr.superlink.grid.http_grid import HttpGrid
    from flwr.supernode.cli.flower_supernode import SuperNodeLifespanConfig as NodeArguments

__all__ = ["ErrorCode", "HttpGrid", "NodeArguments", "Run", "RunNotRunningException"]
_new = object.__new__
_CONFIG_RECORD, _RECORD_DICT = vars(ConfigRecord()), vars(RecordDict())

Flat = dict[str, Any]
"""A RecordDict's records by name, with a plain dict in place of each ConfigRecord."""
FlatMessage = tuple[dict[str, Any], Flat | None, object]
"""Metadata, content and error in built-in types, which copy and pickle several times faster."""


def server_run() -> Run:
    """Messages cannot be built without an identity. It is process-wide, so keep any there is."""
    for name, value in (("run_id", 1), ("node_id", SUPERLINK_NODE_ID), ("task_id", 1)):
        if getattr(TaskIdentity, f"_{name}") is None:
            setattr(TaskIdentity, name, value)
    return Run.create_empty(TaskIdentity.run_id)


def set_message_id(message: Message, key: str) -> None:
    message.metadata.__dict__["_message_id"] = key


# Flower's constructors check every key and value, which takes longer than most of a node's answers.
# The next functions build the same objects from parts that are known to be valid.


def flat_records(records: RecordDict) -> Flat:
    return {
        name: record.__dict__["_data"] if type(record) is ConfigRecord else record
        for name, record in records.__dict__["_data"].items()
    }


def record_dict(flat: Flat) -> RecordDict:
    """The inverse of `flat_records`. It takes over ``flat``, and copies nothing."""
    for name, values in flat.items():
        if type(values) is dict:
            flat[name] = record = _new(ConfigRecord)
            record.__dict__ = {**_CONFIG_RECORD, "_data": values}
    records = _new(RecordDict)
    records.__dict__ = {**_RECORD_DICT, "_data": flat}
    return records


def config_values(records: RecordDict, name: str) -> dict[str, Any] | None:
    """The dict inside the ConfigRecord of that name, if there is one. Writes go unchecked."""
    record = records.__dict__["_data"].get(name)
    return record.__dict__["_data"] if isinstance(record, ConfigRecord) else None


def _message(fields: dict[str, Any], content: RecordDict | None, error: object = None) -> Message:
    message, metadata = _new(Message), _new(Metadata)
    metadata.__dict__ = fields
    message.__dict__ = {"_metadata": metadata, "_content": content, "_error": error}
    return message


def readdressed(message: Message, node_id: int, content: RecordDict) -> Message:
    """A request like ``message``, with other content for another node."""
    return _message({**message.metadata.__dict__, "_dst_node_id": node_id}, content)


def reply_to(message: Message, content: RecordDict) -> Message:
    """The same as ``Message(content, reply_to=message)``."""
    asked, now = message.metadata.__dict__, time.time()
    fields = {
        **asked,
        "_message_id": "",
        "_reply_to_message_id": asked["_message_id"],
        "_src_node_id": asked["_dst_node_id"],
        "_dst_node_id": asked["_src_node_id"],
        "_src_task_id": asked["_dst_task_id"],
        "_dst_task_id": asked["_src_task_id"],
        "_created_at": now,
        "_ttl": asked["_created_at"] + asked["_ttl"] - now,
        "_delivered_at": "",
    }
    return _message(fields, content)


def flat_message(message: Message, *, copied: bool) -> FlatMessage:
    """Unless it is ``copied``, it shares its values and its metadata with the message."""
    fields = message.__dict__
    metadata, content = fields["_metadata"].__dict__, fields["_content"]
    flat = None if content is None else flat_records(content)
    if copied:
        metadata, flat = metadata.copy(), flat and copy_flat(flat)
    return metadata, flat, fields["_error"]


def whole_message(flat: FlatMessage) -> Message:
    """The inverse of `flat_message`. It takes over ``flat``."""
    metadata, records, error = flat
    return _message(metadata, None if records is None else record_dict(records), error)


def copy_flat(flat: Flat) -> Flat:
    """A deep copy, in which immutable values are shared."""
    copied = flat.copy()
    for key, value in flat.items():
        if type(value) is dict:
            copied[key] = copy_flat(value)
        elif isinstance(value, (bytes, str, int, float)):
            pass
        elif isinstance(value, (list, Array)):
            copied[key] = copy(value)
        else:
            copied[key] = record = _new(type(value))
            record.__dict__ = {**value.__dict__, "_data": copy_flat(value.__dict__["_data"])}
    return copied


@dataclass
class Announcement:
    """A message that the SuperLink has announced. Its sender may still be uploading it."""

    metadata: Metadata
    _tree: ObjectTree
    _pull: Callable[[str], bytes]
    _confirm: Callable[[str], None]
    _parts: dict[str, bytes] = field(default_factory=dict)

    def download(self) -> Message | None:
        """The message, or None if a part is yet to come. Raise EOFError if it never will."""
        from flwr.supercore.inflatable import inflatable_utils as transfer

        try:
            # The small parts come first, so an unfinished message takes little memory.
            for part in reversed(list(objects.iterate_object_tree(self._tree))):
                if part.object_id not in self._parts:
                    self._parts[part.object_id] = self._pull(part.object_id)
        except transfer.ObjectUnavailableError:
            return None
        except transfer.ObjectPullError as error:
            raise EOFError("the SuperLink no longer has the message") from error
        self._confirm(self._tree.object_id)
        try:
            message = transfer.inflate_object_from_contents(self._tree.object_id, self._parts)
        except Exception:
            message = None
        if not isinstance(message, Message):
            raise MalformedError("not a Flower message")
        message.__dict__["_metadata"] = self.metadata  # the SuperLink checked only this copy
        return message


def is_simulation_grid(grid: Grid) -> bool:
    """Flower gives this grid to simulations alone."""
    return type(grid).__name__ == "InMemoryGrid"


def simulation_actor_loaded() -> bool:
    """Whether this process has loaded the Ray actor of Flower's simulation runtime."""
    return "flwr.simulation.ray_transport.ray_actor" in sys.modules


def on_superlink(grid: Grid) -> TypeGuard["HttpGrid"]:
    module = sys.modules.get("flwr.superlink.grid.http_grid")
    return module is not None and isinstance(grid, module.HttpGrid)


def announced_replies(grid: "HttpGrid", ids: Sequence[str]) -> list[Announcement]:
    """The first half of `pull_messages`. From now on these replies outlive their requests' TTL."""
    from flwr.proto.runtime_pb2 import PullAppMessagesRequest
    from flwr.supercore.inflatable import inflatable_protobuf_utils as calls

    client, where = grid._runtime_client, (grid.node, grid.run.run_id)
    pull = calls.make_pull_object_fn_protobuf(client.PullObject, *where)
    confirm = calls.make_confirm_message_received_fn_protobuf(client.ConfirmMessageReceived, *where)
    found = client.PullMessages(PullAppMessagesRequest(message_ids=ids))
    return [
        Announcement(message_from_proto(header).metadata, tree, pull, confirm)
        for header, tree in zip(found.messages_list, found.message_object_trees, strict=True)
    ]


def node_arguments(arguments: Sequence[str]) -> "NodeArguments":
    """Parse as `flower-supernode` does, and load the keys and certificates. Bad usage exits."""
    from flwr.supernode.cli.flower_supernode import _parse_supernode_lifespan_config

    own, sys.argv = sys.argv, ["fedfreq supernode", *arguments]
    try:
        return _parse_supernode_lifespan_config()
    finally:
        sys.argv = own


@dataclass
class Uplink:
    """A node's connection to the SuperLink's Fleet API."""

    node_id: int
    _receive: Callable[[], tuple[Message, ObjectTree] | None]
    _send: Callable[[Message, ObjectTree, float], tuple[set[str], str]]
    _get_run: Callable[[int], Run]
    _get_bundle: Callable[[str, int], Any]
    _pull: Callable[[int, str], bytes]
    _push: Callable[[int, str, str, bytes], None]
    _confirm: Callable[[int, str], None]

    def receive(self) -> Announcement | None:
        if (found := self._receive()) is None:
            return None
        metadata, tree = found[0].metadata, found[1]
        run = metadata.run_id
        TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = run, self.node_id, 1
        return Announcement(metadata, tree, partial(self._pull, run), partial(self._confirm, run))

    def run(self, run_id: int) -> Run:
        return self._get_run(run_id)

    def run_config(self, run: Run) -> UserConfig:
        """The defaults are in the bundle's pyproject.toml, which is read in memory, as data."""
        from flwr.common.config import get_fused_config_from_fab

        return get_fused_config_from_fab(self._get_bundle(run.fab_hash, run.run_id).content, run)

    def send(self, reply: Message) -> None:
        with objects.no_object_id_recompute():
            set_message_id(reply, reply.object_id)
            # The last argument is the app's running time, which the server has no need to know.
            wanted, session = self._send(reply, objects.get_object_tree(reply), 0.0)
            for key, part in objects.get_all_nested_objects(reply).items():
                if key in wanted:
                    self._push(reply.metadata.run_id, session, key, part.deflate())


@contextmanager
def uplink(given: "NodeArguments") -> Iterator[Uplink]:
    """Join, send heartbeats, and leave at the end. Flower logs and swallows a block's exception."""
    from flwr.supercore.grpc_health import run_health_server_grpc_no_tls
    from flwr.supernode.start_client_internal import _init_connection

    with ExitStack() as stack:
        if given.health_server_address:
            stack.callback(run_health_server_grpc_no_tls(given.health_server_address).stop, None)
        security = given.insecure, given.root_certificates, given.authentication_keys
        patience = given.max_retries, given.max_wait_time
        connection = _init_connection(given.server_address, *security, *patience)
        yield Uplink(*stack.enter_context(connection))
