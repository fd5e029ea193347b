"""Ordinary Flower apps see on our grids what they would see on Flower's."""

import subprocess
import sys
from contextlib import ExitStack
from enum import StrEnum

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.common.constant import ErrorCode
from flwr.server import LegacyContext, ServerConfig, strategy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp.strategy import FedAvg

from fedfreq_simulations.grids.actors import RayGrid
from fedfreq_simulations.grids.local import LocalGrid

# Ray leaves its log files and child handles open.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture(params=["local", "ray"])
def grid_of(request):
    """On Ray, one actor has all four nodes, so that their messages share a batch."""
    if request.param == "local":
        yield lambda app, **options: LocalGrid(app, nodes=4, **options)
        return
    request.getfixturevalue("ray")
    with ExitStack() as stack:
        yield lambda app, **options: stack.enter_context(RayGrid(app, 4, workers=1, **options))


def serving(handler):
    app = ClientApp()
    app.train()(handler)
    return app


def ask(node, **values):
    return Message(RecordDict({"ask": ConfigRecord(values)}), node, "train")


def test_fedavg_with_a_client_that_updates_in_place(grid_of):
    def train(message, context):
        weights = message.content["arrays"]["w"]
        weights.data = Array(weights.numpy() + 1).data
        message.content["metrics"] = MetricRecord({"num-examples": 1})
        return Message(message.content, reply_to=message)

    initial = ArrayRecord({"w": Array(np.zeros(2))})
    result = FedAvg(fraction_evaluate=0).start(grid_of(serving(train)), initial, num_rounds=1)
    assert result.arrays["w"].numpy().tolist() == [1, 1]
    assert initial["w"].numpy().tolist() == [0, 0]


def test_flowers_secure_aggregation(grid_of):
    class Client(NumPyClient):
        def __init__(self, context):
            self.value = context.node_config["partition-id"]

        def fit(self, parameters, config):
            return [np.full(3, self.value, np.float32)], 1000, {}

    app = ClientApp(client_fn=lambda context: Client(context).to_client(), mods=[secaggplus_mod])
    initial = ndarrays_to_parameters([np.zeros(3)])
    fedavg = strategy.FedAvg(fraction_evaluate=0, min_fit_clients=4, initial_parameters=initial)
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(1), fedavg)
    DefaultWorkflow(SecAggPlusWorkflow(3, 2))(grid_of(app), context)
    (mean,) = context.state["parameters"].to_numpy_ndarrays()
    assert mean == pytest.approx([1.5] * 3, abs=1e-3)


def test_run_config_reaches_every_node_and_cannot_be_changed(grid_of):
    def train(message, context):
        context.run_config.update(message.content["ask"])
        return Message(RecordDict({"got": ConfigRecord(context.run_config)}), reply_to=message)

    grid = grid_of(serving(train), run_config={"lr": 0.1})
    nodes = grid.get_node_ids()
    assert grid.send_and_receive([ask(nodes[0], lr=5.0)])[0].has_error()
    replies = grid.send_and_receive(map(ask, nodes))
    assert [reply.content["got"] for reply in replies] == [{"lr": 0.1}] * 4
    assert grid.run.override_config == {"lr": 0.1}


@pytest.fixture
def grid(grid_of):
    """Each node adds the words that it is sent to its state, and replies with the state itself."""

    def train(message, context):
        words = message.content["ask"]["words"]
        context.state.setdefault("seen", ConfigRecord({"words": []}))["words"].extend(words)
        if "fail" in words:
            raise KeyError("no such word")
        words.clear()
        return Message(context.state, reply_to=message)

    return grid_of(serving(train))


def seen(replies):
    return ["".join(reply.content["seen"]["words"]) for reply in replies]


def test_messages_and_replies_are_copies_and_a_pull_is_a_list(grid):
    node, words = grid.get_node_ids()[0], ["a"]
    message = ask(node, words=words)
    ids = grid.push_messages([message, message, ask(999, words=words)])
    words[0] = "changed after the push"
    replies = grid.pull_messages(ids)
    assert isinstance(replies, list)
    assert seen(replies) == seen(replies) == ["a", "aa"]
    assert words == ["changed after the push"]
    assert [reply.metadata.reply_to_message_id for reply in replies] == ids
    assert len({"", *ids, *(reply.metadata.message_id for reply in replies)}) == 5
    with pytest.raises(ValueError, match="Invalid message"):
        grid.push_messages(replies)

    replies[1].content["seen"]["words"].clear()
    own = StrEnum("Own", ["b"])  # a class that an actor cannot import
    assert seen(grid.send_and_receive([ask(node, words=[own.b])])) == ["aab"]


def test_a_node_answers_in_order_and_a_failure_leaves_its_state_alone(grid):
    node = grid.get_node_ids()[0]
    ids = grid.push_messages([ask(node, words=["a"]), ask(node, words=["fail"])])
    assert seen(grid.send_and_receive([ask(node, words=["b"])])) == ["ab"]
    first, failed = grid.pull_messages(ids)
    assert seen([first]) == ["a"]
    assert failed.error.code == ErrorCode.CLIENT_APP_RAISED_EXCEPTION
    assert "no such word" in failed.error.reason


SESSION = """
import faulthandler, os, signal, sys
from contextlib import suppress
from pathlib import Path
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from fedfreq_simulations.grids.actors import RayGrid, ray_session

def process():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return handlers, sys.excepthook, faulthandler.is_enabled(), dict(os.environ)

app = ClientApp()

@app.train()
def train(message, context):
    Path("~/node").expanduser().write_text(os.environ["HOME"])
    return Message(RecordDict(), reply_to=message)

signal.signal(signal.SIGTERM, lambda *_: print("mine"))
before = process()
with suppress(ZeroDivisionError), ray_session(), RayGrid(app, 1) as grid:
    grid.send_and_receive([Message(RecordDict(), *grid.get_node_ids(), "train")])
    (Path.home() / "server").write_text(os.environ["HOME"])
    signal.raise_signal(signal.SIGTERM)
    1 / 0
assert process() == before
signal.raise_signal(signal.SIGTERM)
"""


def test_a_ray_session_keeps_the_home_folder_and_puts_the_process_back(tmp_path, monkeypatch):
    """In a new process, because Ray sets its exception hook when it is first imported."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # offline, whatever the session does
    monkeypatch.setenv("HOME", str(tmp_path))
    done = subprocess.run([sys.executable, "-c", SESSION], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["mine", "mine"]
    assert (tmp_path / "server").read_text() == (tmp_path / "node").read_text() == str(tmp_path)
