import gc
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from fedfreq.errors import InputError
from fedfreq.options import Options
from fedfreq.protocols.base import Estimate
from fedfreq.results.folder import locked
from fedfreq.simulation.evaluation import Truth, error_profile, errors
from fedfreq_simulations import run, sweep
from fedfreq_simulations.grids.actors import ray_session
from fedfreq_simulations.studies import engines, sweeping
from fedfreq_simulations.studies.columns import COLUMNS
from fedfreq_simulations.studies.study import Study
from fedfreq_simulations.studies.trial import trials

ITEMS = ["a"] * 150 + ["b"] * 90 + [f"c{i}" for i in range(60)]
SMALL = {"data": "items.csv", "nodes": 6, "rows": 3, "width": 16}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A folder with a small table. Drawing is the report tests' matter, and is slow."""
    (tmp_path / "items.csv").write_text("\n".join(["item", *ITEMS]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sweeping, "write_report", lambda folder: None)


def rows_of(result):
    """What must be repeatable: everything but time."""
    return [
        {name: value for name, value in row.items() if "seconds" not in name}
        for row in result.table.to_pylist()
    ]


def test_rows_span_axes_cases_and_repeats_with_their_settings():
    study = {
        "repeats": 2,
        "seed": 7,
        "fixed": {"data": "items.csv", "nodes": 6},
        "axes": {"epsilon": [1, math.inf]},
        "cases": [
            {"name": "narrow", "rows": 3, "width": [8, 1000], "estimator": "median"},
            {"name": "local", "protocol": "privkv", "estimator": "mle"},
        ],
    }
    result = sweep(study, "out")
    rows = result.table.to_pylist()
    assert set(result.table.column_names) == {*COLUMNS, "case"}
    assert [(r["case"], r["asked_width"], r["epsilon"], r["seed"]) for r in rows] == [
        (case, width, epsilon, seed)
        for seed in (7, 8)
        for case, width in (("narrow", 8), ("narrow", 1000), ("local", None))
        for epsilon in (1, math.inf)
    ]
    narrow, noiseless, wide, _, local = rows[:5]
    assert (narrow["trust"], narrow["adjacency"]) == ("distributed", "add-remove")
    assert (local["trust"], local["adjacency"]) == ("local", "replace")
    assert 0.99 < narrow["epsilon_spent"] <= 1
    assert noiseless["epsilon_spent"] is None
    assert narrow["max_error"] != rows[6]["max_error"]
    # The 62 items fit one cell each, which the table and the summary must not hide.
    assert (wide["rows"], wide["width"], wide["one_cell_an_item"]) == (1, 62, True)
    assert {"rows", "width"} <= set(result.summary()[0])
    json.loads(Path("out/study.json").read_text(), parse_constant=pytest.fail)


def test_estimators_on_one_axis_read_the_same_sums():
    names = ["sweep_parts:checksum", "sweep_parts:checksum_again"]
    table = sweep({"repeats": 2, "fixed": SMALL, "axes": {"estimator": names}}, "out").table
    first, second, third, fourth = table["max_error"].to_pylist()
    assert first == second != third == fourth
    assert table["trial"].to_pylist() == [0, 0, 1, 1]


def test_cases_that_differ_only_in_the_estimator_size_their_own_queries():
    cases = [{"estimator": "median"}, {"estimator": "bayes"}]
    first, second = trials(Study.read({"fixed": SMALL, "cases": cases}))
    assert (first.settings["estimator"], second.settings["estimator"]) == ("median", "bayes")


def test_a_masked_trial_is_the_run_of_its_seed_and_skipping_masks_keeps_the_costs():
    study = {"seed": 5, "fixed": SMALL | {"estimator": "median"}, "axes": {"masks": [True, False]}}
    masked, skipped = sweep(study, "out").table.to_pylist()
    info = run(**SMALL, domain="data", estimator="median", seed=5).info
    assert masked["max_error"] == info["simulation"]["error"]["max_error"]
    assert skipped["upload_bytes_per_node"] == info["upload_bytes_per_node"]
    neighbours = info["round_details"][0]["cohort"]["neighbours"]
    assert skipped["key_exchanges_per_node"] == neighbours > 0
    assert skipped["mask_bytes_per_node"] == masked["mask_bytes_per_node"] > 0


def test_own_protocol_frames_and_kept_estimates():
    study = {
        "keep-estimates": True,
        "fixed": {"data": "mine", "nodes": 3, "epsilon": "inf"},
        "axes": {"protocol": ["sweep_parts:Histogram", "sketch"]},
    }
    result = sweep(study, "out", inputs={"mine": {"item": ITEMS}})
    assert result.table["max_error"].to_pylist() == [0, 0]
    estimates = result.estimates().to_pylist()
    assert len(estimates) == 2 * 62
    top = {name: estimates[0][name] for name in ("point", "item", "frequency", "true_frequency")}
    assert top == {"point": 0, "item": "a", "frequency": 0.5, "true_frequency": 0.5}


def test_oracle_sizing_uses_the_published_rules():
    fixed = {"data": "items.csv", "nodes": 3, "rows": 1, "target-error": 0.1, "epsilon": "inf"}
    axes = {"sizing": ["worst-case", "instance"], "estimator": ["median"]}
    table = sweep({"fixed": fixed, "axes": axes}, "out").table
    assert table["width"].to_pylist() == [2 * 20, math.ceil(2 * (2 + 60 / 30**2))]
    assert table["threshold"].to_pylist() == [0.1, 0.1]


def test_failures_are_rows_and_only_they_run_again():
    cases = [
        {"name": "some", "estimator": ["median", "sweep_parts:broken"]},
        {"name": "nobody", "dropout": 1},
        {"name": "fine", "estimator": "median"},
    ]
    result = sweep({"fixed": SMALL, "cases": cases}, "out")
    assert result.table["status"].to_pylist() == ["finished", "failed", "failed", "finished"]
    assert "ZeroDivisionError: on purpose" in result.failures[0]
    assert "first at nobody: no round released a sum" in result.failures[1]
    before = [path.stat().st_ino for path in sorted(Path("out/trials").iterdir())]
    sweep({"fixed": SMALL, "cases": cases}, "out", resume=True)
    after = [path.stat().st_ino for path in sorted(Path("out/trials").iterdir())]
    assert [old == new for old, new in zip(before, after, strict=True)] == [False, False, True]


def test_a_killed_sweep_resumes_to_the_same_table(tmp_path, monkeypatch):
    Path("study.toml").write_text(
        'repeats = 4\n[fixed]\ndata = "items.csv"\nnodes = 3\nusers = 100\nepsilon = inf\n'
        'protocol = "sweep_parts:Histogram"\nestimator = "sweep_parts:fatal_on_third_call"'
    )
    calls = tmp_path / "calls"
    calls.write_text("")
    monkeypatch.setenv("CALLS", str(calls))
    command = [sys.executable, "-m", "fedfreq_simulations.cli", "sweep", "study.toml"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "TMPDIR": str(tmp_path)}
    killed = subprocess.run([*command, "--out", "out", "--engine", "local"], env=environment)
    assert killed.returncode == 9
    resumed = sweep("study.toml", "out", resume=True)
    assert len(calls.read_text()) == 3 + 2
    assert rows_of(resumed) == rows_of(sweep("study.toml", "whole"))


def test_a_folder_keeps_its_study():
    study = {"fixed": SMALL | {"estimator": "median"}}
    sweep(study, "out")
    kept = Path("out/results.parquet").read_bytes()
    with pytest.raises(InputError, match="give --resume"):
        sweep(study, "out")
    with pytest.raises(InputError, match="another study"):
        sweep(study | {"seed": 1}, "out", resume=True)
    with locked(Path("out")), pytest.raises(InputError, match="another run is writing"):
        sweep(study, "out", resume=True)
    assert sweep(study | {"title": "New"}, "out", resume=True).about["title"] == "New"
    Path("items.csv").write_text("\n".join(["item", *ITEMS, "d"]))
    with pytest.raises(InputError, match="other data"):
        sweep(study, "out", resume=True)
    assert Path("out/results.parquet").read_bytes() == kept
    run(**SMALL, domain="data", estimator="median", out="ran")
    with pytest.raises(InputError, match=r"already holds run\.json"):
        sweep(study, "ran")


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"format": 2}, "format 1, not 2"),
        ({"repeat": 2}, "no key 'repeat'"),
        ({"repeats": 0}, "starts at 1"),
        ({"repeats": True}, "whole number"),
        ({"axes": {"epsilom": [1]}}, "did you mean 'epsilon'"),
        ({"axes": {"epsilon": [1, -1]}}, "at epsilon -1: --epsilon must be"),
        ({"axes": {"epsilon": 1}}, r"a list goes in \[axes\]"),
        ({"axes": {"epsilon": []}}, "one or more values"),
        ({"axes": {"epsilon": [1, 1]}}, "its own name"),
        ({"axes": {"epsilon": [1, 1.0]}}, "twice"),
        ({"axes": {"width": [8]}}, "in one place"),
        ({"axes": {"seed": [1, 2]}}, "seed is no setting"),
        ({"axes": {"estimator": ["median", "em"]}}, "'em' is no estimator"),
        ({"axes": {"protocol": ["nowhere:Nothing"]}}, "cannot load"),
        ({"axes": {"epsilon": [1]}, "cases": [{"epsilon": 2}]}, "epsilon is an axis"),
        ({"axes": {"kind": [{"name": "x", "delta": 1e-5}], "delta": [1e-6]}}, "delta is"),
        ({"axes": {"rounds": [{"name": "x"}]}}, "no setting or column"),
        ({"axes": {"users": range(1, 1001), "rounds": range(1, 1001)}}, "at most 100,000"),
        ({"cases": [{}, {"data": "absent.csv"}]}, "there is no file"),
        ({"cases": [{}, {"item": "word"}]}, "at case 2: .*word"),
        ({"cases": [{}, {"users": 301}]}, "the data has 300"),
        ({"cases": [{"sizing": "instance"}]}, "needs a target-error"),
        ({"cases": [{"data": "mine"}], "inputs": {"mine": "a table"}}, "--input mine=FILE"),
        ({"figures": [{"x": "width", "y": "eror"}]}, "'eror', which is no column"),
        ({"figures": [{"x": "width", "y": "bias", "panels": "rows"}]}, "no axis"),
        ({"figures": [{"x": "item", "y": "frequency"}]}, "keep-estimates"),
    ],
)
def test_a_faulty_study_is_refused_before_anything_runs(part, message):
    with pytest.raises(InputError, match=message):
        sweep({"fixed": SMALL} | part, "out")
    assert not Path("out").exists()


def test_a_file_has_a_quick_form_and_paths_from_its_own_folder(tmp_path, monkeypatch):
    Path("study.toml").write_text(
        'repeats = 9\n[fixed]\ndata = "items.csv"\nnodes = 3\nestimator = "median"\nrows = 1\n'
        "[axes]\nwidth = [4, 8]\nepsilon = [1, 2]\n[quick]\nrepeats = 1\naxes.width = [6]"
    )
    monkeypatch.chdir(tmp_path.parent)
    table = sweep(tmp_path / "study.toml", tmp_path / "out", quick=True).table
    assert table.select(["width", "epsilon"]).to_pydict() == {"width": [6, 6], "epsilon": [1, 2]}
    (tmp_path / "study.toml").write_text("[fixed")
    with pytest.raises(InputError, match=r"study\.toml: Expected"):
        sweep(tmp_path / "study.toml", tmp_path / "other")


def test_a_small_study_does_not_start_ray(monkeypatch):
    monkeypatch.setattr(engines, "ray_session", pytest.fail)
    assert not sweep({"repeats": 3, "fixed": SMALL | {"estimator": "median"}}, "out").failures


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # Ray leaves its log files open
def test_ray_gives_the_same_table_sends_files_and_survives_a_dead_worker(monkeypatch):
    study = {"repeats": 2, "fixed": SMALL, "axes": {"estimator": ["median", "bayes"]}}
    expected = rows_of(sweep(study, "here", engine="local"))
    with ray_session():
        for workers in (1, 2):
            assert rows_of(sweep(study, f"ray{workers}", workers=workers)) == expected

        cases = [{"estimator": "sweep_parts:fatal"}, {"estimator": "sweep_parts:checksum"}]
        monkeypatch.setattr(sys, "path", [*sys.path, str(Path(__file__).parent)])
        result = sweep({"fixed": SMALL, "cases": cases}, "dead", engine="ray")
        assert result.table["status"].to_pylist() == ["failed", "finished"]

        # A cluster's workers cannot see the file, as here once it is gone.
        path = Path("items.csv").absolute()
        cluster = Options(ray_address="auto", workers=1)
        ended = engines.outcomes(trials(Study.read(study)), {"items.csv": path}, cluster)
        next(ended)
        path.unlink()
        ((_, outcome),) = ended
        assert [row["max_error"] for row in outcome.rows] == [r["max_error"] for r in expected[2:]]
    gc.collect()


def test_error_profile_by_hand():
    truth = Truth(10, np.array([0.5, 0.1, 0.3, 0.0]), np.array([0.0, 0.0, 0.0, np.nan]))
    estimate = Estimate(10, np.array([0.6, 0.4, 0.1, 0.0]), mean=np.array([1.0, 0.5, 0.0, 1.0]))
    found = error_profile(estimate, truth, threshold=0.1)
    assert found["items_over_threshold"] == 2
    assert found["bias"] == pytest.approx(0.05)
    bands = [f"{band}_mse_{{}}" for band in ("common", "middle", "rare")]
    assert [found[band.format("frequency")] for band in bands] == pytest.approx([0.01, 0.04, 0.09])
    assert [found[band.format("mean")] for band in bands] == [1, 0, 0.25]
    exact = errors(Estimate(10, np.array([0.1 + 0.2])), Truth(10, np.array([0.3]), None))
    assert exact["max_error"] == exact["mse_frequency"] == 0


def test_a_study_has_its_own_metrics():
    study = {
        "keep-estimates": True,
        "fixed": SMALL,
        "axes": {"estimator": ["median", "bayes"]},
        "metrics": {"l1-error": "sweep_parts:l1_error", "items": lambda result: len(result.domain)},
        "figures": [{"x": "epsilon", "y": "l1-error"}],
    }
    result = sweep(study, "out")
    estimates = result.estimates().to_pandas()
    gaps = (estimates["frequency"] - estimates["true_frequency"]).abs()
    assert result.table["l1_error"].to_pylist() == pytest.approx(
        gaps.groupby(estimates["point"]).sum().tolist()
    )
    assert result.table["items"].to_pylist() == [62, 62]
    assert result.summary()[0][-2:] == ["l1 error", "items"]
    with pytest.raises(InputError, match="another study"):
        sweep(study | {"metrics": {"l1-error": "builtins:id"}}, "out", resume=True)


@pytest.mark.parametrize(
    ("metrics", "said"),
    [
        ({"bias": "sweep_parts:l1_error"}, "needs a name that is no column"),
        ({"mine": "sweep_parts:absent"}, "cannot load the metric"),
        ({"mine": 3}, "must be a function"),
    ],
)
def test_a_bad_metric_stops_the_study(metrics, said):
    with pytest.raises(InputError, match=said):
        Study.read({"fixed": SMALL, "metrics": metrics})


def test_a_metric_counts_the_strings_that_discovery_missed(tmp_path):
    (tmp_path / "words.csv").write_text(
        "item\n" + "common\n" * 900 + "\n".join(map(str, range(100)))
    )
    fixed = {"data": str(tmp_path / "words.csv"), "domain": "discover", "nodes": 4}
    result = sweep({"fixed": fixed, "metrics": {"l1": "sweep_parts:l1_error"}}, "out")
    assert 0.1 <= result.table["l1"][0].as_py() < 0.2


def test_a_metric_that_raises_is_named():
    result = sweep({"fixed": SMALL, "metrics": {"mine": lambda result: 1 / 0}}, "out")
    assert "the metric mine raised ZeroDivisionError" in result.failures[0]


def test_a_metric_that_gives_no_number_fails_its_row():
    result = sweep({"fixed": SMALL, "metrics": {"mine": lambda result: [1, 2]}}, "out")
    assert "must return one number" in result.failures[0]


def test_users_a_node_grow_the_population_with_the_rounds():
    fixed = {"data": "linear", "keys": 3, "protocol": "privkv", "estimator": "mle"}
    cases = [{"cohort-size": 4, "rounds": [1, 3]}, {"users": 100}]
    study = {"fixed": fixed, "cases": cases, "axes": {"users-per-node": [1, 30]}}
    table = sweep(study, "out").table.to_pydict()
    assert table["nodes"] == [4, 4, 12, 12, 100, 4]
    assert table["users_counted"] == [4, 120, 12, 360, 100, 100]
    with pytest.raises(InputError, match="leave users unset"):
        Study.read({"fixed": fixed | {"users-per-node": 2, "nodes": 5, "users": 7}})
    with pytest.raises(InputError, match="users-per-node must be a whole number"):
        Study.read({"fixed": fixed | {"users-per-node": 0}})


def test_an_attack_is_an_axis_and_its_gains_are_columns():
    fixed = {"data": "items.csv", "nodes": 6, "epsilon": "inf", "attack": "maximal"}
    study = {"fixed": fixed | {"targets": "c1,c2"}, "axes": {"attackers": [0, 0.5]}}
    table = sweep(study, "out").table.to_pydict()
    assert table["gain_frequency"] == pytest.approx([0, 1], abs=0.01)
    assert (table["fake_users"], table["tampered"]) == ([0, 150], [0, 1])
    with pytest.raises(InputError, match="the target 'z' is not in the domain"):
        sweep(study | {"fixed": fixed | {"targets": "z"}}, "other")


def test_a_fact_does_not_replace_the_setting_of_its_name():
    fixed = {"data": "items.csv", "domain": "data", "protocol": "sweep_parts:Thresholded"}
    (row,) = sweep({"fixed": fixed | {"epsilon": "inf", "threshold": 0.5}}, "out").table.to_pylist()
    assert (row["threshold"], row["protocol_threshold"]) == (0.5, 42)


def test_a_study_asks_breakdowns_and_other_statistics():
    Path("study").mkdir()
    rows = [f"{user},{'ab'[user % 2]},{user % 5},{'xyz'[user % 3]}" for user in range(600)]
    Path("study/rows.csv").write_text("\n".join(["user,item,value,region", *rows]))
    Path("study/regions.txt").write_text("x\ny\nz")
    Path("study/study.toml").write_text("""
        keep-estimates = true
        fixed = { data = "rows.csv", value-range = [0, 4], nodes = 6, epsilon = 20, by = "region" }
        cases = [{ groups = "regions.txt" }, { groups = ["x", "y"] }]
        axes.statistic = ["frequency", "total", "distribution"]
    """)
    result = sweep("study/study.toml", "out")
    assert not result.failures
    table = result.table.to_pydict()
    assert set(table) == {*COLUMNS, "case"}
    assert [error is not None for error in table["rmse_total"]] == [False, True, False] * 2
    assert [error is not None for error in table["rmse_quantiles"]] == [False, False, True] * 2
    assert (
        result.estimates()["point"].value_counts().field("counts").to_pylist() == [6] * 3 + [4] * 3
    )


def test_a_study_discovers_its_items():
    fixed = {"data": "items.csv", "nodes": 6, "epsilon": 20, "cells": 8192, "max-length": 4}
    study = {"fixed": fixed, "axes": {"domain": ["discover", "data"]}}
    found, listed = sweep(study, "out").table.to_pylist()
    assert (found["protocol"], listed["protocol"]) == ("discovery", "sketch")
    assert (found["threshold"], listed["protocol_threshold"]) == (0.001, None)
    assert 1 < found["protocol_threshold"] < 90
    assert found["asked_cells"] == 8192
    assert found["max_error"] < 0.05


def test_a_folder_of_parts_is_data_and_its_content_identifies_the_study():
    Path("parts").mkdir()
    for name, items in (("0", ITEMS), ("1", ["a"] * 100)):
        parquet.write_table(pyarrow.table({"item": items}), f"parts/{name}.parquet")
    study = {"fixed": SMALL | {"data": "parts"}}
    assert sweep(study, "out").table["users"].to_pylist() == [400]
    Path("parts/1.parquet").unlink()
    with pytest.raises(InputError, match="other data"):
        sweep(study, "out", resume=True)
