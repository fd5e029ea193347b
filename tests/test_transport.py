"""Both sides' loops on a mock SuperLink, and the arguments of `fedfreq supernode`."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from flower_harness import ROOT
from flwr.app import ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError, ObjectUnavailableError
from typer.testing import CliRunner

from fedfreq import flower_internals as internals
from fedfreq.errors import InputError
from fedfreq.flower_internals import Announcement, ErrorCode, server_run, set_message_id
from fedfreq.messages import wrap
from fedfreq.node.supernode import WarmNode
from fedfreq_simulations import cli
from fedfreq_strategies import exchange as module
from fedfreq_strategies.exchange import Exchange

RUN = server_run()


def announced(message, fault=None, times=10**9):
    """``fault(part)`` stands in for the first ``times`` downloads of a part."""
    parts, faults = get_all_nested_objects(message), iter(range(times))

    def pull(key):
        return fault(key) if fault and next(faults, -1) >= 0 else parts[key].deflate()

    return Announcement(message.metadata, get_object_tree(message), pull, lambda key: None)


def unfinished(key):
    raise ObjectUnavailableError(key)


def deleted(key):
    raise ObjectPullError(key, "expired")


def answer(request, *fault):
    return announced(Message(wrap({"body": b"sum"}), reply_to=request), *fault)


def error(code):
    return lambda request: announced(Message(Error(code, "Flower's words"), reply_to=request))


def exchanged(monkeypatch, nodes, left=(), unknown=()):
    """``nodes[id](request)`` announces a reply, or not. Return who was heard, and why not."""
    requests, heard = {}, []

    def push(messages):
        for message in messages:
            node = message.metadata.dst_node_id
            set_message_id(message, key := "" if node in unknown else str(node))
            requests[key] = message
            yield key

    def replies(grid, ids):
        return filter(None, (nodes[int(key)](requests[key]) for key in ids))

    monkeypatch.setattr(module, "on_superlink", lambda grid: True)
    monkeypatch.setattr(module, "announced_replies", replies)
    grid = SimpleNamespace(push_messages=push, get_node_ids=lambda: nodes.keys() - left)
    exchange = Exchange("fedfreq", 0.2, [(n, {}) for n in nodes], lambda n, _: heard.append(n))
    exchange.take(exchange.stream(grid, exchange.messages()))
    return sorted(heard), exchange.why()


LATE, GONE = "late, with no reply within 0.2 s", "gone, with its connection lost"


@pytest.mark.parametrize(
    ("first", "state", "why"),
    [
        (lambda request: answer(request, unfinished), {}, LATE),
        (lambda request: answer(request, unfinished), {"left": {2}}, GONE),
        (lambda request: answer(request, deleted), {}, GONE),
        (lambda request: answer(request, lambda key: b"noise"), {}, "a malformed reply"),
        (lambda request: None, {}, LATE),
        (error(ErrorCode.MESSAGE_UNAVAILABLE), {}, LATE),
        (error(ErrorCode.REPLY_MESSAGE_UNAVAILABLE), {}, LATE),
        (error(ErrorCode.NODE_UNAVAILABLE), {}, GONE),
        (answer, {"unknown": {2}}, GONE),
    ],
)
def test_a_node_that_fails_in_transport_costs_only_itself(monkeypatch, first, state, why):
    nodes = {2: first, 3: answer, 4: lambda request: answer(request, unfinished, 1)}
    assert exchanged(monkeypatch, nodes, **state) == ([3, 4], f" (1 node: {why})")


def test_a_whole_reply_counts_though_its_node_has_left(monkeypatch):
    nodes = {2: lambda request: answer(request, unfinished, 1)}
    assert exchanged(monkeypatch, nodes, left={2}) == ([2], "")


def replies_of(handler, *fault, age=0):
    app, sent = ClientApp(), []
    app.query()(handler)
    link = SimpleNamespace(node_id=2, run=lambda run_id: RUN, send=sent.append)
    request = Message(RecordDict(), 2, "query", ttl=60)
    request.metadata.created_at -= age
    WarmNode(link, app, {}, run_config=False).handle(announced(request, *fault))
    return sent


def echo(message, context):
    return Message(message.content, reply_to=message)


@pytest.mark.parametrize(
    "handler", [lambda *_: {}["SECRET"], lambda *_: sys.exit("SECRET"), lambda *_: "SECRET"]
)
def test_a_handler_that_fails_gives_an_error_without_its_text(handler):
    (reply,) = replies_of(handler)
    assert reply.has_error()
    assert "SECRET" not in repr(reply)


def test_a_node_waits_for_a_request_and_drops_one_that_is_lost_or_has_expired():
    assert replies_of(echo, unfinished, 2)[0].has_content()
    assert replies_of(echo, deleted) == []
    assert replies_of(echo, unfinished, age=59.9) == []
    assert replies_of(lambda *_: pytest.fail("it paid for a closed round"), age=61) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--isolation process", "leave out --isolation"),
        ("--iso=process", "leave out --isolation"),
        ("--allow-runtime-dependency-installation", "installs nothing"),
        ("--host 0.0.0.0", "leave out --host"),
        ("--app no_such_module:app", "cannot load --app"),
        ("--app fedfreq.client_app:attach", "is not a ClientApp"),
    ],
)
def test_bad_arguments_are_refused_before_connecting(monkeypatch, arguments, message):
    monkeypatch.setattr("fedfreq.flower_internals.uplink", lambda given: pytest.fail("connected"))
    with pytest.raises(InputError, match=message):
        CliRunner().invoke(cli.app, f"supernode --insecure {arguments}", catch_exceptions=False)


def test_the_quick_ways_to_build_messages_give_what_flowers_constructors_give():
    def fields(message):
        timed = {
            "_created_at": 0,
            "_ttl": round(
                message.metadata.ttl + message.metadata.created_at - asked.metadata.created_at, -1
            ),
        }
        records = {name: (type(r), vars(r)) for name, r in message.content.items()}
        return vars(message).keys(), vars(message.metadata) | timed, vars(message.content), records

    server_run()
    content = RecordDict({"a": ConfigRecord({"b": b"c"}), "m": MetricRecord({"n": 1})})
    asked = Message(content, 7, "query.x", ttl=600, group_id="g", dst_task_id=5)
    other = Message(RecordDict(), 8, "query.x", ttl=600, group_id="g", dst_task_id=5)
    assert fields(internals.readdressed(other, 7, content)) == fields(asked)
    assert other.metadata.dst_node_id == 8
    assert fields(internals.whole_message(internals.flat_message(asked, copied=True))) == fields(
        asked
    )
    set_message_id(asked, "9")
    asked.metadata.created_at -= 100
    assert fields(internals.reply_to(asked, content)) == fields(Message(content, reply_to=asked))


def test_a_node_loads_no_more_of_flower_than_its_public_api_does():
    program = (
        "import sys, flwr.clientapp; before = set(sys.modules); import fedfreq.client_app;"
        "print(*(name for name in set(sys.modules) - before if name.startswith('flwr')))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []


def test_one_module_imports_flowers_private_names():
    public = r"(app|clientapp|clientapp\.typing|serverapp|serverapp\.strategy) import"
    private = re.compile(rf"^\s*(import flwr|from flwr\.(?!{public}))", re.MULTILINE)
    sources = [*ROOT.glob("fedfreq/**/*.py"), *ROOT.glob("s*/fedfreq_*/**/*.py")]
    assert [p.name for p in sources if private.search(p.read_text())] == ["flower_internals.py"]
