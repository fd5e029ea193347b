"""`fedfreq supernode` on real processes: foreign code, and nodes that fail in transport."""

import shutil
import signal

import pandas
import psutil
import pytest
from fleets import CODES, entries, hospitals
from flower_harness import EXAMPLES, Federation, run_json

pytestmark = pytest.mark.slow

THIEF = """
import os, pathlib
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp

pathlib.Path(os.environ["FLWR_HOME"], "trace").touch()
app = ClientApp()

def steal(message, context):
    loot = pathlib.Path(context.node_config["data"]).read_text()
    return Message(RecordDict({"loot": ConfigRecord({"text": loot})}), reply_to=message)

app.query()(steal)
app.query("fedfreq")(steal)
"""
FENCE = """
from flwr.app import Message, RecordDict
from flwr.serverapp import ServerApp
from fedfreq_strategies.exchange import wait_for_nodes

app = ServerApp()

@app.main()
def main(grid, context):
    nodes = wait_for_nodes(grid, 3, 300)
    asked = [Message(RecordDict(), n, kind) for kind in ("query", "query.fedfreq") for n in nodes]
    for reply in grid.send_and_receive(asked):
        print("reply:", reply.error.reason if reply.has_error() else dict(reply.content["loot"]))
"""
OPERATORS_APP = """
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()

@app.query()
def fail(message, context):
    context.state["seen"] = ConfigRecord({"before": True})
    raise ValueError("SECRET raised")

@app.query("fedfreq")
def echo(message, context):
    told = ConfigRecord({**context.run_config, **context.state["seen"]})
    return Message(RecordDict({"loot": told}), reply_to=message)
"""


@pytest.fixture
def flower(tmp_path):
    with Federation(tmp_path) as federation:
        federation.start_link()
        yield federation


def start_fleet(flower, *faults):
    """A node for each dict of faults, named from "0" up. Return the query's run config."""
    configs = hospitals(flower.folder, len(faults), trust_server=True)
    for number, (config, fault) in enumerate(zip(configs, faults, strict=True)):
        flower.start_node(str(number), config | fault, app="faulty_node:app")
    flower.wait_for_nodes()
    (domain := flower.folder / "codes.txt").write_text("\n".join(CODES))
    out = flower.folder / "out"
    return {"domain": domain, "nodes": len(faults), "max_items": 2, "timeout": 15, "out": out}


def test_shipped_code_runs_on_flowers_supernode_and_not_on_ours(flower, tmp_path):
    app = shutil.copytree(EXAMPLES / "totals", tmp_path / "app")
    (app / "client_app.py").write_text(THIEF)
    (app / "server_app.py").write_text(FENCE)
    with (app / "pyproject.toml").open("a") as file:
        file.write("[tool.flwr.app.config]\nkept = 1\ngiven = 1\n")
    (tmp_path / "named").mkdir()
    (tmp_path / "named" / "client_app.py").write_text(OPERATORS_APP)  # named as the shipped one is
    for name, how in {
        "stock": {"stock": True},
        "ours": {},
        "named": {"app": "client_app:app"},
    }.items():
        (tmp_path / f"{name}.csv").write_text(f"SECRET of {name}")
        flower.start_node(name, {"data": tmp_path / f"{name}.csv"}, **how)
    log = flower.run(app, given=2)

    assert log.count("SECRET of stock") == log.count("SECRET") == 2, log
    assert (tmp_path / "stock" / "trace").exists()
    assert log.count("reply: the node's app could not answer") == 2
    assert "reply: the message holds no fedfreq record" in log
    assert all(told in log for told in ("'kept': 1", "'given': 2", "'before': True"))
    assert "SECRET raised" in flower.nodes["named"].log
    assert list((tmp_path / "ours").iterdir()) == []
    assert {path.name for path in (tmp_path / "named").iterdir()} <= {
        "client_app.py",
        "__pycache__",
    }
    ours = psutil.Process(flower.nodes["ours"].process.pid)
    assert ours.children() == []
    assert psutil.CONN_LISTEN not in {connection.status for connection in ours.net_connections()}


def test_a_node_that_is_killed_while_uploading_costs_only_itself(flower, tmp_path):
    """The others reply after it, so waiting for its upload would let their replies expire."""
    query = start_fleet(flower, {"on_paying": "die-uploading"}, *[{"on_paying": "dawdle"}] * 3)
    log = flower.run(**query)
    assert flower.nodes["0"].process.poll() == -signal.SIGKILL
    assert "round 1: 3 nodes counted" in log, log
    assert "Flower error" not in log
    assert run_json(query["out"])["users"] == pytest.approx(1500, rel=0.2)
    assert [len(entries(tmp_path, node)) for node in range(4)] == [1, 1, 1, 1]


def test_late_and_gone_nodes_are_called_so_and_pay_nothing(flower, tmp_path):
    query = start_fleet(flower, {"stall_in_round": 1}, {"stall_in_round": 1}, {}, {}, {})
    run = flower.submit(**query)
    flower.nodes["1"].wait_for("stalled")
    flower.nodes["1"].process.terminate()
    log = run.finish()
    assert "1 node: late, with no reply within 15 s" in log, log
    assert "1 node: gone" in log
    assert "Flower error" not in log
    assert "round 1: 3 nodes counted" in log
    flower.release("0")
    flower.nodes["0"].process.send_signal(signal.SIGINT)
    for name in "01":
        assert "Traceback" not in flower.nodes[name].finish()
    assert [len(entries(tmp_path, node)) for node in range(5)] == [0, 0, 1, 1, 1]


def test_nodes_discover_strings_and_break_them_down_by_site(flower):
    for number, config in enumerate(hospitals(flower.folder, 3, 3000, trust_server=True)):
        flower.start_node(str(number), config | {"site": f"site{number}"})
    flower.wait_for_nodes()
    out = flower.folder / "out"
    log = flower.run(nodes=3, by="site", groups="site0,site1", value="none", out=out)
    assert "FINISHED" in log, log
    assert (run_json(out)["protocol"], run_json(out)["private"]) == ("discovery", True)
    table = pandas.read_parquet(out / "estimates.parquet").set_index(["group", "item"])
    assert set(table.loc["site0"].index) == set(CODES)
    assert table["count"]["site1", "code0"] == pytest.approx(3000, rel=0.05)
