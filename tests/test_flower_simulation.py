"""`flwr run` on Flower's own simulation runtime: the root app and the examples."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flower_harness import EXAMPLES, Federation, run_json

import fedfreq_simulations
from examples import hospitals

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def flower(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("simulation")) as federation:
        federation.start_link("--simulation")
        yield federation


def estimates(out):
    return pd.read_parquet(out / "estimates.parquet")


def assert_same_as_our_grid(out, data, **options):
    ours = fedfreq_simulations.run(data, out.with_name("ours"), engine="local", **options)
    pd.testing.assert_frame_equal(estimates(out), estimates(out.with_name("ours")))
    theirs = run_json(out)
    for name in ("epsilon", "users", "nodes_counted", "round_details", "upload_bytes_per_node"):
        assert theirs[name] == run_json(out.with_name("ours"))[name], name
    return ours.info


def test_no_settings_at_all_give_a_private_answer(flower):
    log = flower.run()
    folder = re.search(r"FINISHED: results are in (\S+)", log)
    assert folder, log
    out = Path(folder[1])
    info, table = run_json(out), estimates(out)
    assert (info["status"], info["engine"]) == ("finished", "flower-simulation")
    assert (info["private"], info["trust"], info["nodes_counted"]) == (True, "distributed", 2)
    assert 0.9 < info["epsilon"] <= 1
    assert info["simulation"]["error"]["max_error"] < table.frequency[0] / 5
    assert all(item in log for item in table.item[:10])
    assert "Two nodes cannot withstand a colluder" in log
    assert flower.last_status() == "finished:completed"


@pytest.mark.parametrize("protocol", ["privkv", "privkvm", "pckv"])
def test_each_local_protocol_runs_on_its_defaults(flower, tmp_path, protocol):
    out = tmp_path / "out"
    log = flower.run(protocol=protocol, seed=1, out=out)
    assert "FINISHED" in log, log
    info = assert_same_as_our_grid(
        out, "power-law", protocol=protocol, seed=1, nodes=2, colluders=0
    )
    error = info["simulation"]["error"]
    assert error["mse_frequency"] < error["constant_mse_frequency"]


def test_a_file_over_rounds_with_a_pilot_and_dropouts_matches_our_grid(flower, tmp_path):
    hospitals.generate(tmp_path, hospitals=1, patients=20_000)
    data, out = str(tmp_path / "hospital-1" / "diagnoses.csv"), tmp_path / "out"
    options = {"user": "patient", "item": "code", "domain": str(tmp_path / "codes.txt")}
    options |= {"rounds": 2, "dropout": 0.15, "max_dropout": 0.3, "seed": 1}
    log = flower.run(supernodes=14, data=data, out=out, **options)
    assert "FINISHED" in log, log
    info = assert_same_as_our_grid(out, data, nodes=14, **options)
    assert (info["status"], info["pilot"], info["rounds"]) == ("finished", True, 2)
    assert all(r["nodes_counted"] < r["cohort"]["size"] for r in info["round_details"])


def test_a_failure_shows_in_the_log_on_disk_and_in_the_list_of_runs(flower, tmp_path):
    log = flower.run(data="patients.csv", out=tmp_path)
    assert "FAILED: data must be an absolute path" in log
    assert "FINISHED" not in log
    assert run_json(tmp_path)["status"] == "failed"
    assert "patients.csv" in run_json(tmp_path)["error"]
    assert not (tmp_path / "estimates.parquet").exists()
    assert flower.last_status() == "finished:failed"


def frequencies(log, items):
    return [float(re.search(rf"^{item} +(\d\.\d+) ", log, re.MULTILINE)[1]) for item in items]


def test_a_decorator_app_counts_its_labels_and_trains(flower):
    log = flower.run(EXAMPLES / "fedavg", supernodes=4)
    assert "The server saw only the sum of each round's vectors" in log, log
    assert np.allclose(frequencies(log, range(4)), [0.5, 0.3, 0.15, 0.05], atol=0.015)
    assert float(re.search(r"Accuracy: (\S+)", log)[1]) > 0.9


def test_a_client_fn_app_answers_through_the_mod_and_trains(flower):
    log = flower.run(EXAMPLES / "legacy", supernodes=4)
    assert "The server saw only the sum of each round's vectors" in log, log
    buyers = 1 - 0.4 * 0.6 * 0.9  # a shopper who bought nothing has no row
    expected = np.array([0.6, 0.4, 0.1]) / buyers
    assert np.allclose(frequencies(log, ["bread", "milk", "tea"]), expected, atol=0.015)
    assert float(re.search(r"Mean basket: (\S+)", log)[1]) == pytest.approx(1.1, abs=0.02)


def test_the_secure_sum_alone_is_exact(flower):
    assert "Total of 4 nodes: [460, 166, -4]" in flower.run(EXAMPLES / "totals", supernodes=4)


@pytest.mark.parametrize(
    "options", [{}, {"domain": "data", "statistic": "total", "by": "user", "edges": "0,1000,9000"}]
)
def test_a_file_without_a_list_gives_what_our_grid_does(flower, tmp_path, options):
    user = np.arange(6000) % 3000
    pd.DataFrame({"user": user, "item": user % 4}).to_csv(data := tmp_path / "a.csv", index=False)
    log = flower.run(data=data, seed=1, out=tmp_path / "out", **options)
    assert "FINISHED" in log, log
    info = assert_same_as_our_grid(tmp_path / "out", data, seed=1, nodes=2, colluders=0, **options)
    assert (info["protocol"], info["items"]) == ("sketch" if options else "discovery", 4)
