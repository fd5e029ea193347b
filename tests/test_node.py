"""What a deployed node refuses, pays and keeps to itself."""

import json
import logging
import multiprocessing
import os
import signal
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pandas
import pyarrow
import pytest
from fleets import CODES, DeployedGrid, entries, hospitals, in_mode, stage, true_frequencies
from flwr.app import Message
from flwr.clientapp import ClientApp

from fedfreq.client_app import attach
from fedfreq.errors import InputError, RefusedError, RoundFailedError
from fedfreq.messages import unwrap, wrap
from fedfreq.privacy.ledger import Entry, Ledger, Limits, ledger_path, spent
from fedfreq.privacy.policy import Policy
from fedfreq.protocols.base import Cost
from fedfreq.summation import MODES
from fedfreq_strategies import FedFreq, secure_sum

ROOMY = Limits(Cost(100, 1), Cost(100, 1))


def ask(grid, **options):
    bound = {} if options.get("protocol", "").startswith("privkv") else {"max_items": 2}
    return FedFreq(CODES, **{"nodes": len(grid.contexts), **bound, **options}).start(grid)


def rewriting(change):
    """A server that edits a round's terms on their way to the nodes."""

    def tamper(node, request, answer):
        parts = unwrap(request)
        if "config" in parts:
            terms = json.loads(parts["config"])
            change(terms)
            request.content = wrap(parts | {"config": json.dumps(terms).encode()})
        return [answer()]

    return tamper


def test_default_nodes_answer_a_default_query_and_record_it(tmp_path):
    result = ask(DeployedGrid(hospitals(tmp_path, patients=2000)))
    assert result.info["private"] is True
    assert np.abs(result.estimate.frequency - true_frequencies()).max() < 0.02
    (entry,) = entries(tmp_path)
    assert (entry.epsilon, entry.delta) == (result.info["epsilon"], 1e-6)
    assert entry.replace_epsilon > 1.3


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"seed": 1}, "allow-seeded"),
        ({"protocol": "privkv"}, "allow-local"),
        ({"adjacency": "replace"}, "allow-replace"),
        ({"epsilon": "inf"}, "allow-noiseless"),
        ({"noise": "central"}, "allow-central"),
        ({"aggregation": "plain"}, "allow-unmasked"),
        ({"protocol": "privkv", "epsilon": "inf"}, "allow-noiseless"),
        ({"protocol": "privkv", "seed": 1}, "allow-seeded"),
    ],
)
def test_weaker_queries_need_the_nodes_leave(tmp_path, options, key):
    local = {"allow_local": "protocol" in options and key != "allow-local"}
    with pytest.raises(RoundFailedError, match=key):
        ask(DeployedGrid(hospitals(tmp_path, **local)), **options)
    assert entries(tmp_path) == []
    willing = hospitals(tmp_path, **local | {key.replace("-", "_"): True})
    assert ask(DeployedGrid(willing), **options).info["nodes"] == 4


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({}, {"epsilon": 10}, "max-epsilon is 2"),
        ({}, {"delta": 1e-3}, "max-delta"),
        ({"min_cohort": 5}, {}, "min-cohort is 5"),
        ({"max_cohort": 3}, {}, "max-cohort 3"),
        ({"allow_local": False}, {"protocol": "privkv"}, "allow-local"),
        ({"allow_unmasked": True}, {"colluders": 0}, "raise --colluders"),
        ({}, {"colluders": 0}, "raise --colluders"),
        ({}, {"neighbours": 2}, "leave --neighbours unset"),
        ({}, {"table": "labs"}, "no labs-data"),
        ({}, {"protocol": "fedfreq.protocols.sketch.protocol:Sketch"}, "allow-protocols"),
        ({"allow_local": True}, {"protocol": "privkvm", "epsilon": 3}, "max-epsilon is 2"),
    ],
)
def test_limits_are_enforced_before_anything_is_paid(tmp_path, config, options, message):
    with pytest.raises(RoundFailedError, match=message):
        ask(grid := DeployedGrid(hospitals(tmp_path, trust_server=True, **config)), **options)
    assert {stage(request) for request, _ in grid.log} == {-1}
    assert entries(tmp_path) == []


def test_plain_local_reports_are_always_fine_and_all_passes_are_paid(tmp_path):
    result = ask(
        DeployedGrid(hospitals(tmp_path, 1, allow_local=True)),
        protocol="privkvm",
        aggregation="plain",
        value_range=(0, 9),
    )
    assert result.info["private"] is True
    assert spent(entries(tmp_path)).epsilon == pytest.approx(result.info["epsilon"])
    assert result.info["epsilon"] <= 1
    assert len(entries(tmp_path)) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda terms: terms["parameters"].update(table_variance=1.0), "over budget"),
        (lambda terms: terms["parameters"].update(bound=20), "over budget"),
        *(
            (
                lambda terms, bad={f"{cells}_variance": v}: terms["parameters"].update(bad),
                "noiseless",
            )
            for cells in ("table", "users", "flags", "sizes")
            for v in (0, -1, 1e16)
        ),
        (lambda terms: terms["parameters"].update(bound=2.5), "not a valid"),
        (lambda terms: terms["parameters"].update(users_variance=float("nan")), "not a valid"),
        (lambda terms: terms.update(name="os:system"), "allow-protocols"),
        (lambda terms: terms.update(part="some"), "not a valid"),
    ],
)
def test_a_node_prices_the_round_itself(tmp_path, change, message):
    with pytest.raises(RoundFailedError, match=message):
        ask(DeployedGrid(hospitals(tmp_path), tamper=rewriting(change)))
    assert entries(tmp_path) == []


def test_a_server_that_understates_its_query_is_stopped_at_the_limit(tmp_path):
    def tamper(node, request, answer):
        if handshake := unwrap(request).get("handshake"):
            request.content = wrap(
                {"handshake": json.dumps(json.loads(handshake) | {"epsilon": 0.1}).encode()}
            )
        return [answer()]

    grid = DeployedGrid(hospitals(tmp_path, allow_local=True), tamper=tamper)
    result = ask(grid, protocol="privkvm", epsilon=3, passes=8, value_range=(0, 9))
    assert "max-epsilon is 2" in result.info["warnings"][0]
    assert len(entries(tmp_path)) > 1
    assert spent(entries(tmp_path)).epsilon <= 2


@pytest.mark.parametrize("layout", ["ids", "rows", "counts"])
def test_the_pilot_and_the_rest_share_no_user_even_if_rows_are_reordered(tmp_path, layout):
    def rows(context):
        user = np.random.default_rng().permutation(3000)
        extra = {"ids": {"user": user}, "rows": {}, "counts": {"count": 1 + user % 7}}[layout]
        return {"item": [CODES[u % 20] for u in user], **extra}

    app = attach(ClientApp(), rows, **({} if layout == "ids" else {"user": "none"}))
    grid = DeployedGrid(hospitals(tmp_path, 3, allow_noiseless=True), app)
    unheld = [f"unheld{i}" for i in range(50_000)]  # so many that a pilot has to size the sketch
    query = FedFreq([*CODES, *unheld], nodes=3, epsilon="inf", sizing_rule="two-phase").collect(
        grid
    )
    pilot, rest = (past.total[0] for past in query.rounds)
    assert pilot > 0
    assert pilot + rest == 3 * sum(1 + u % 7 * (layout == "counts") for u in range(3000))


@pytest.mark.parametrize("item", ["code3", "other", "", "a\rb\rc"])
def test_the_count_of_users_does_not_depend_on_what_they_hold(tmp_path, item):
    configs = hospitals(tmp_path, 1, allow_local=True)
    with (tmp_path / "node0.csv").open("a", newline="") as file:
        file.write(f"px,{item},1\n")
    assert ask(DeployedGrid(configs), protocol="privkv", aggregation="plain").info["users"] == 501


@pytest.mark.parametrize(
    "table",
    [
        pandas.DataFrame([]),
        pandas.DataFrame({"user": [1], "item": pandas.array(["\ud800"], "string[python]")}),
        pyarrow.table({"user": [1], "item": pyarrow.array([b"\xff"]).view("string")}),
    ],
)
def test_an_empty_frame_or_broken_text_does_not_stop_a_node(tmp_path, table):
    grid = DeployedGrid(hospitals(tmp_path), attach(ClientApp(), lambda context: table))
    assert ask(grid).info["nodes_counted"] == 4


def test_the_budget_lasts_across_runs_and_tables(tmp_path):
    configs = [c | {"labs-data": c["data"]} for c in hospitals(tmp_path, total_epsilon=2.5)]
    ask(DeployedGrid(configs))
    ask(DeployedGrid(configs), table="labs")
    with pytest.raises(RoundFailedError, match=r"4 nodes: over budget.*total-epsilon is 2\.5"):
        ask(DeployedGrid(configs))
    assert len(entries(tmp_path)) == 2


def test_the_ledger_is_written_before_the_vector_leaves(tmp_path):
    paid = []

    def watch(node, request, answer):
        reply = answer()
        if node == 0:
            paid.append((stage(request), len(entries(tmp_path))))
        return [reply]

    ask(DeployedGrid(in_mode("roster", tmp_path), tamper=watch))
    assert paid == [(-1, 0), (1, 0), (2, 1), (3, 1), (4, 1)]


@pytest.mark.parametrize(
    ("mode", "options"),
    [*((mode, {}) for mode in MODES), (None, {"protocol": "privkv", "aggregation": "plain"})],
)
@pytest.mark.parametrize("restarted", [False, True])
def test_replayed_messages_never_get_a_second_answer(tmp_path, mode, options, restarted):
    configs = in_mode(mode, tmp_path, allow_local=True)
    ask(first := DeployedGrid(configs), **options)
    grid = DeployedGrid(configs) if restarted else first
    for request, _ in list(first.log):
        again = Message(request.content, request.metadata.dst_node_id, "query.fedfreq")
        (reply,) = grid.send_and_receive([again])
        assert reply.has_error() != ("handshake" in unwrap(request))
    assert len(entries(tmp_path)) == 1


def test_errors_stay_on_the_node(tmp_path, caplog):
    def rows(context):
        raise KeyError("patient 4711 in /srv/ward.csv")

    grid = DeployedGrid(hospitals(tmp_path), attach(ClientApp(), rows))
    with caplog.at_level(logging.ERROR), pytest.raises(RoundFailedError) as failure:
        ask(grid)
    assert "4711" in caplog.text
    assert "4711" not in repr(grid.log) + str(failure.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("item\ncode1\n", "no user column"),
        ("userId,item\n1,code1\n", "node's log"),
        (None, "no data"),
    ],
)
def test_a_node_without_data_or_users_refuses(tmp_path, content, message):
    configs = hospitals(tmp_path, partition_id=0, num_partitions=4)
    if content is None:
        del configs[0]["data"]
    else:
        (tmp_path / "node0.csv").write_text(content)
    grid = DeployedGrid(configs)
    with pytest.raises(RoundFailedError, match=f"only 3 of 4.*{message}"):
        ask(grid)
    assert str(tmp_path) not in repr(grid.log)
    assert entries(tmp_path, 1) == []


def test_a_node_without_values_refuses_before_the_others_pay(tmp_path):
    configs = hospitals(tmp_path)
    configs[0]["value"] = "none"
    with pytest.raises(RoundFailedError, match="no value column"):
        ask(DeployedGrid(configs), value_range=(0, 9))
    assert entries(tmp_path, 1) == []


@pytest.mark.parametrize("mode", MODES)
def test_replies_look_the_same_whatever_a_node_holds(tmp_path, mode):
    configs = in_mode(mode, tmp_path)
    (tmp_path / "node0.csv").write_text("user,item\n")
    (tmp_path / "node1.csv").write_text("user,item\n" + "".join(f"1,x{i}\n" for i in range(999)))
    ask(grid := DeployedGrid(configs))
    lengths = np.reshape([len(unwrap(reply)["body"]) for _, reply in grid.log], (-1, 4))
    assert (lengths == lengths[:, :1]).all()


def test_a_misspelt_or_mistyped_limit_is_not_ignored():
    assert Policy.of({"max-epsilon": 1, "max-depth": 3, "max-epochs": 3}).max_epsilon == 1
    for config in (
        {"max-epsilom": 1},
        {"allow-seeded": "false"},
        {"total-epsilon": "1"},
        {"max-eps": 1},
        {"min-cohort-size": 9},
    ):
        with pytest.raises(InputError, match="node config"):
            Policy.of(config)
    with pytest.raises(InputError, match="absolute"):
        ledger_path({"ledger": "here.sqlite"})


def entry(query, index=0, part="all", epsilon=1.0):
    return Entry(query, 0, index, part, "add-remove", epsilon, 2 * epsilon, 1e-6)


def test_totals():
    pilot, rest = entry("a", 0, "pilot"), entry("a", 1, "rest", 0.5)
    assert spent([pilot, rest]) == Cost(1, 1e-6)
    assert spent([pilot, rest, entry("a", 2, "rest", 0.75)]).epsilon == 1.25
    assert spent([pilot, entry("b", 1, "rest")]).epsilon == 2
    assert spent([pilot, replace(rest, source="labs")]).epsilon == 1.5
    local = replace(entry("c"), adjacency="replace", replace_epsilon=1.0)
    assert spent([pilot, rest, local]).epsilon == 3


def charge_until_refused(path, name):
    for index in range(20):
        try:
            Ledger(path).charge(entry(name, index), replace(ROOMY, total=Cost(25, 1)))
        except RefusedError:
            return


def die_inside_a_transaction(path):
    with Ledger(path)._locked() as db:
        db.execute("DELETE FROM entry")
        db.execute("PRAGMA cache_spill = 1")
        os.kill(os.getpid(), signal.SIGKILL)


def test_the_ledger_survives_races_and_crashes(tmp_path):
    path, spawn = tmp_path / "ledger", multiprocessing.get_context("spawn")
    racers = [spawn.Process(target=charge_until_refused, args=(path, name)) for name in "abc"]
    for group in (racers, [spawn.Process(target=die_inside_a_transaction, args=(path,))]):
        for process in group:
            process.start()
        for process in group:
            process.join()
        assert len(Ledger(path).entries()) == 25
    assert [process.exitcode for process in racers] == [0, 0, 0]


def test_a_damaged_or_newer_ledger_is_never_taken_for_an_empty_one(tmp_path):
    (tmp_path / "damaged").write_bytes(b"x" * 4096)
    Ledger(tmp_path / "newer").entries()
    with closing(sqlite3.connect(tmp_path / "newer")) as db:
        db.execute("PRAGMA user_version = 99")
    for name in ("damaged", "newer"):
        with pytest.raises(InputError, match="ledger"):
            Ledger(tmp_path / name).charge(entry("a"), ROOMY)


@pytest.mark.parametrize("mode", ["roster", "trust-server"])
def test_the_secure_sum_alone(tmp_path, mode):
    app = attach(ClientApp(), vector=lambda context: [context.node_id, -5, 0])
    grid = DeployedGrid(in_mode(mode, tmp_path), app)
    assert secure_sum(grid, 3, bound=5, nodes=4).total.tolist() == [14, -20, 0]
    with pytest.raises(RoundFailedError, match="4 of the nodes' vectors"):
        secure_sum(grid, 3, bound=4, nodes=4)
