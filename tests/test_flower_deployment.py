"""A real SuperLink and SuperNodes on loopback, with the hospitals of the deployment guide."""

import shutil

import numpy as np
import pandas as pd
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from fleets import enrolled
from flower_harness import ROOT, Federation, recording_relay, run_json

from examples import hospitals
from fedfreq.privacy.ledger import Ledger, spent
from fedfreq_strategies import decode
from fedfreq_strategies.saved import load_query

pytestmark = pytest.mark.slow

NAMES = [f"hospital-{number}" for number in range(1, 5)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hospitals")
    hospitals.generate(folder)
    return folder


@pytest.fixture
def flower(tmp_path):
    with Federation(tmp_path) as federation:
        federation.start_link("--database", tmp_path / "link.db")
        yield federation


def start_hospitals(flower, data, fault=None, **policy):
    """The first hospital has the ``fault``, in the terms of faulty_node.py. All have a roster."""
    for name in NAMES:
        flower.ledger(name).parent.mkdir(exist_ok=True)
    policy["roster"] = enrolled([{"ledger": flower.ledger(name)} for name in NAMES])[0]["roster"]
    for name in NAMES:
        tables = {"data": data / name / "diagnoses.csv", "user": "patient", "item": "code"}
        tables |= {"labs-data": data / name / "results.csv", "labs-user": "patient"}
        tables |= {"labs-item": "test", "labs-value": "result"}
        own = fault if fault and name == NAMES[0] else {}
        flower.start_node(name, tables | policy | own, app="faulty_node:app")
    flower.wait_for_nodes()


def rows(data, table, names=NAMES):
    return pd.concat([pd.read_csv(data / name / table) for name in names])


def estimates(out):
    return pd.read_parquet(out / "estimates.parquet").set_index("item")


def ledgers(flower):
    return [Ledger(flower.ledger(name)).entries() for name in NAMES]


def assert_good_counts(out, diagnoses, nodes):
    """The counts are close, and the cells of codes that nobody has hold the noise that is due."""
    info, table = run_json(out), estimates(out)
    assert (info["status"], info["private"], info["trust"]) == ("finished", True, "distributed")
    assert 0.95 < info["epsilon"] <= 1
    assert (info["trust_mode"], info["nodes_counted"]) == ("roster", nodes)
    assert info["users"] == pytest.approx(diagnoses.patient.nunique(), rel=0.01)
    true = diagnoses.groupby("code").patient.nunique().reindex(table.index, fill_value=0)
    top = true.nlargest(20).index
    assert np.allclose(table["count"][top], true[top], rtol=0.1)
    assert np.sqrt(np.mean((table["count"] - true) ** 2)) < 60

    query = load_query(out)
    sketch, total = query.rounds[-1].config.protocol, query.rounds[-1].total
    assert sketch.dense
    noise = sketch.table(total)[0, true[list(query.domain.items)].to_numpy() == 0]
    # Of four nodes one may collude and one drop out, so each adds half of the accounted variance.
    # With 700 cells, a miss of 30% is over five standard errors.
    assert len(noise) > 700
    assert np.mean(noise**2.0) == pytest.approx(nodes / 2 * sketch.table_variance, rel=0.3)


def test_four_hospitals_count_diagnoses_and_refuse_a_run_past_their_budget(flower, data, tmp_path):
    start_hospitals(flower, data, total_epsilon=1.5)
    query = {"domain": data / "codes.txt", "nodes": 4}

    (tmp_path / "file").touch()
    log = flower.run(out=tmp_path / "file" / "out", **query)
    assert "FAILED: cannot write to" in log, log
    assert not any("Receiving" in node.log for node in flower.nodes.values())

    log = flower.run(out=tmp_path / "first", **query)
    assert f"FINISHED: results are in {tmp_path / 'first'}" in log, log
    assert_good_counts(tmp_path / "first", rows(data, "diagnoses.csv"), nodes=4)
    paid = ledgers(flower)
    assert all(0.95 < spent(entries).epsilon <= 1 for entries in paid)

    log = flower.run(out=tmp_path / "second", **query)
    assert "FAILED" in log, log
    assert "4 nodes: over budget" in log, log
    assert run_json(tmp_path / "second")["status"] == "failed"
    assert ledgers(flower) == paid


def test_a_round_survives_a_node_that_is_killed_in_it(flower, data, tmp_path):
    # It has sent its key and shared its secrets by then, so the others mask with it.
    start_hospitals(flower, data, {"on_paying": "die"})
    out = tmp_path / "out"
    run = flower.submit(domain=data / "codes.txt", nodes=4, max_items=12, timeout=20, out=out)
    assert "round 1: 3 nodes counted" in run.finish(), run.log
    assert "at 3 of 4 nodes" in run.log
    assert_good_counts(out, rows(data, "diagnoses.csv", NAMES[1:]), nodes=3)
    assert [len(entries) for entries in ledgers(flower)] == [0, 1, 1, 1]


def test_a_node_that_is_restarted_after_the_pilot_is_in_the_round(flower, data, tmp_path):
    start_hospitals(flower, data, {"stall_in_round": 2})
    run = flower.submit(domain=data / "codes.txt", nodes=4, timeout=30, out=tmp_path / "out")
    flower.nodes[NAMES[0]].wait_for("stalled")
    flower.restart_node(NAMES[0])
    assert "round 1: 4 nodes counted" in run.finish(), run.log
    assert_good_counts(tmp_path / "out", rows(data, "diagnoses.csv"), nodes=4)
    assert [len(entries) for entries in ledgers(flower)] == [2] * 4


def test_a_killed_server_resumes_the_lab_means_and_asks_nobody_twice(flower, data, tmp_path):
    start_hospitals(flower, data, stall_in_round=2, lose_stalled=True)
    out = tmp_path / "out"
    query = {"table": "labs", "domain": data / "labs.csv", "nodes": 4, "out": out}
    run = flower.submit(**query)
    run.wait_for("the pilot: 4 nodes counted")
    for node in flower.nodes.values():
        node.wait_for("stalled")
    flower.link.kill()
    run.kill()
    for name in NAMES:
        flower.release(name)
    assert run_json(out)["status"] == "running"
    before = ledgers(flower)

    flower.start_link("--database", tmp_path / "link.db")
    log = flower.run(resume=True, **query)
    assert "FINISHED" in log, log
    assert "the pilot:" not in log
    for earlier, entries in zip(before, ledgers(flower), strict=True):
        # The pilot asks every user, for a part of the budget.
        assert [entry.part for entry in entries] == ["all", "all"]
        assert entries[:1] == earlier
        assert spent(entries).epsilon <= 1

    results, table = rows(data, "results.csv"), estimates(out)
    for test, (low, high, *_) in hospitals.LABS.items():
        values = results.result[results.test == test].clip(low, high)
        # A value is rounded to an end of its range, so half the range bounds its deviation.
        error = (high - low) / 2 / np.sqrt(len(values))
        assert table["mean"][test] == pytest.approx(values.mean(), abs=6 * error)
        assert table["count"][test] == pytest.approx(len(values), rel=0.03)
    assert np.allclose(decode(out).to_pandas()["mean"], table["mean"])


def test_nodes_without_usable_data_refuse_and_keep_the_details(flower, tmp_path):
    (tmp_path / "items.csv").write_text("item\nMary\nJames\n")
    (tmp_path / "unnamed.csv").write_text("SECRET_id,item\n1,Mary\n1,James\n")
    partition = {"partition-id": 0, "num-partitions": 4}
    with recording_relay(flower.port) as (port, sent):
        flower.start_node("empty", partition, link_port=port)
        for name in ("items", "unnamed", "SECRET_missing"):
            flower.start_node(name, partition | {"data": tmp_path / f"{name}.csv"}, link_port=port)
        flower.wait_for_nodes()
        log = flower.run(domain="names", nodes=4, out=tmp_path / "out")
    assert "FAILED: only 0 of 4 nodes accepted" in log, log
    assert "1 node: this node has no data" in log
    assert "1 node: this node's table has no user column" in log
    assert "2 nodes: the node could not answer" in log
    assert "SECRET_id" in flower.nodes["unnamed"].log
    assert "SECRET_missing.csv" in flower.nodes["SECRET_missing"].log
    traffic = b"".join(sent).decode("latin-1")
    assert "this node has no data" in traffic
    assert "SECRET" not in traffic + log + flower.link.log
    assert str(tmp_path) not in traffic
    assert not any(Ledger(flower.ledger(name)).entries() for name in flower.nodes)


TALKATIVE_APP = """
import logging
from flwr.clientapp import ClientApp
from fedfreq.client_app import attach

def rows(context):
    print("SECRET printed")
    logging.getLogger("flwr").warning("SECRET logged")
    if context.node_config.get("broken"):
        raise ValueError("SECRET raised")
    return {"user": ["SECRET user 1", "SECRET user 2"], "item": ["a", "SECRET item"]}

def show_state(message, context, call_next):
    reply = call_next(message, context)
    for slot, state in context.state["fedfreq"].items():
        if '"secure"' in slot:
            print("state:", state.hex())
    return reply

app = attach(ClientApp(mods=[show_state]), rows)
"""


def test_no_log_exception_or_state_leaves_a_node(flower, tmp_path):
    app = tmp_path / "app"
    shutil.copytree(ROOT / "strategies" / "examples" / "totals", app)
    (app / "client_app.py").write_text(TALKATIVE_APP)
    (app / "server_app.py").write_text(
        "from flwr.serverapp import ServerApp\n"
        "from fedfreq_strategies import FedFreq\n"
        "app = ServerApp()\n"
        "query = FedFreq(['a', 'b'], max_items=1, nodes=4, max_dropout=0.25)\n"
        "app.main()(lambda grid, context: print(query.start(grid)))\n"
    )
    with recording_relay(flower.port) as (port, sent):
        for number in range(4):
            config = {"broken": number == 3, "trust-server": True}
            flower.start_node(f"node-{number}", config, port, stock=True)
        flower.wait_for_nodes()
        log = flower.run(app)
    assert "round 1: 3 nodes counted" in log, log
    own = flower.nodes["node-3"].log
    assert all(f"SECRET {how}" in own for how in ("printed", "logged", "raised"))
    traffic = b"".join(sent)
    assert "SECRET" not in traffic.decode("latin-1") + log + flower.link.log
    for number in range(3):
        lines = flower.nodes[f"node-{number}"].log.splitlines()
        states = [bytes.fromhex(line[7:]) for line in lines if line.startswith("state: ")]
        private_key, pair_secrets = states[0][-32:], states[1][-32:]
        public_key = X25519PrivateKey.from_private_bytes(private_key).public_key()
        assert public_key.public_bytes_raw() in traffic  # so the relay would show a secret too
        assert private_key not in traffic
        assert pair_secrets not in traffic
