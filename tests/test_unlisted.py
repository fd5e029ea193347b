"""A run with no list of items, from the file to the report."""

import csv
import json
import shutil

import numpy as np
import pandas
import pytest
from fleets import DeployedGrid, entries
from flwr.clientapp import ClientApp

from fedfreq import attach
from fedfreq.errors import InputError
from fedfreq_simulations import compare, run
from fedfreq_strategies import FedFreq, decode

FREQUENT = ["weather", "=1+1", "<b>名前</b>", "\x1b[31mred", "caf\u00e9"]
SECRET = "one person's secret"
QUICK = {"nodes": 4, "max_length": 24}


def queries(each=600, rare=1000):
    """Half of those who want a café save its accent apart. A tenth of all strings are too long."""
    items = [*np.repeat(FREQUENT, each), *(f"rare {n}" for n in range(rare)), SECRET]
    items[4 * each : 4 * each + each // 2] = ["cafe\u0301"] * (each // 2)
    items += ["x" * 70] * (len(items) // 9)
    return pandas.DataFrame({"user": range(len(items)), "item": items})


def test_a_file_alone_gives_a_private_answer_that_names_no_rare_string(fedfreq, tmp_path):
    queries().to_csv(tmp_path / "queries.csv", index=False)
    status, out, _ = fedfreq("run queries.csv --nodes 5 --out out")
    info = json.loads((tmp_path / "out/run.json").read_text())
    assert (status, info["private"], info["protocol"]) == (0, True, "discovery")
    assert info["epsilon"] <= 1
    assert info["upload_bytes_per_node"] < 500_000
    assert 10 < info["threshold"] < 600
    assert info["not_found_share"] == pytest.approx(1 - 3000 / 4445, abs=0.1)
    table = pandas.read_parquet(tmp_path / "out/estimates.parquet")
    assert sorted(table["item"]) == sorted(FREQUENT)
    assert np.allclose(table["count"], 600, atol=60)
    assert "\x1b" not in out
    assert "<b>" not in (tmp_path / "out/report.html").read_text()
    with (tmp_path / "out/estimates.csv").open(encoding="utf-8-sig") as file:
        assert "'=1+1" in [row["item"] for row in csv.DictReader(file)]
    written = b"".join(path.read_bytes() for path in tmp_path.glob("out/**/*.*") if path.is_file())
    assert SECRET.encode() not in written + out.encode()
    assert b"rare " not in written
    assert set(decode(tmp_path / "out", estimator="median").estimate.items) == set(FREQUENT)


def test_with_nothing_to_find_there_is_still_a_result_and_a_report(fedfreq, tmp_path):
    queries(each=2, rare=300).to_csv(tmp_path / "queries.csv", index=False)
    status, out, _ = fedfreq("run queries.csv --nodes 4 --seed 1 --out out")
    assert status == 0
    assert "--domain" in out
    assert len(pandas.read_parquet(tmp_path / "out/estimates.parquet")) == 0
    assert "0 items" in (tmp_path / "out/report.html").read_text()
    assert fedfreq("decode out")[0] == 0


def test_values_and_groups_are_counted_for_the_strings_that_are_found():
    frame = queries(each=2000).assign(side=lambda rows: np.where(rows["user"] % 4, "left", "right"))
    frame["value"] = np.where(frame["side"] == "left", 1, 5)
    options = {"by": "side", "groups": "left,right", "value_range": (1, 5), "seed": 0}
    result = run(frame, **options, **QUICK)
    table = result.table(with_truth=True).to_pandas()
    assert len(table) == 2 * len(FREQUENT)
    assert np.allclose(table["count"], table["group"].map({"left": 1500, "right": 500}), atol=90)
    assert np.allclose(table["frequency"], table["true_frequency"], atol=0.02)
    assert np.allclose(table["mean"], table["true_mean"], atol=0.5)


def test_a_stopped_run_goes_on_and_another_takes_its_sizes(tmp_path):
    options = QUICK | {"nodes": 8, "rounds": 2, "seed": 3}
    whole = run(queries(), tmp_path / "a", **options)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    max((tmp_path / "b/rounds").glob("round-*")).unlink()
    assert run(queries(), tmp_path / "b", resume=True, **options).table() == whole.table()
    with pytest.raises(InputError, match="not that of the saved run"):
        run(
            queries().replace(SECRET, "one person's secrets"),
            tmp_path / "b",
            resume=True,
            **options,
        )

    later = run(queries().replace("weather", "whether"), like=tmp_path / "a", nodes=4, seed=4)
    assert (later.info["pilot"], later.info["cells"]) == (False, whole.info["cells"])
    changes = compare(whole, later).table.to_pandas().set_index("item")
    assert changes["low"]["whether"] > 0 > changes["high"]["weather"]
    assert changes["low"]["whether"] < 600 / 4445 < changes["high"]["whether"]


@pytest.mark.parametrize(
    ("options", "protocol", "private"),
    [
        ({"domain": "data"}, "sketch", False),
        ({"epsilon": "inf"}, "sketch", False),
        ({"protocol": "pckv"}, "pckv", False),
        ({"protocol": "sketch", "cells": 9000}, "discovery", True),
        ({"item": "none"}, "sketch", True),
    ],
)
def test_what_a_run_without_a_list_uses(options, protocol, private):
    info = run(queries(20, 20), nodes=4, **options).info
    assert (info["protocol"], info["private"]) == (protocol, private)


@pytest.mark.parametrize(
    "options",
    [
        {"width": 100},
        {"target_error": 0.01},
        {"statistic": "total"},
        {"protocol": "pckv", "domain": "discover"},
    ],
)
def test_what_needs_a_list_says_how_to_give_one(options):
    with pytest.raises(InputError, match="give --domain FILE, or --domain data"):
        run(queries(20, 20), **options)


def test_a_run_that_took_its_list_from_the_data_resumes_as_it_began(tmp_path):
    first = run(queries(20, 20), tmp_path, domain="data", nodes=4)
    saved = json.loads((path := tmp_path / "rounds/query.json").read_text())
    path.write_text(json.dumps(saved | {"options": saved["options"] | {"domain": None}}))
    assert run(queries(20, 20), tmp_path, resume=True, nodes=4).table() == first.table()


def test_deployed_nodes_discover_with_no_config_but_their_rows(tmp_path):
    frame = queries(each=1500)
    app = attach(ClientApp(), lambda context: frame[context.node_config["part"] :: 3])
    configs = [{"part": n, "ledger": str(tmp_path / f"node{n}.sqlite")} for n in range(3)]
    result = FedFreq(nodes=3).start(grid := DeployedGrid(configs, app))
    assert set(result.estimate.items) == set(FREQUENT)
    assert result.info["too_long_share"] == pytest.approx(0.1, abs=0.08)
    assert sum(entry.epsilon for entry in entries(tmp_path)) <= 1
    sent = b"".join(bytes(reply.content["fedfreq"]["body"]) for _, reply in grid.log)
    assert b"weather" not in sent
