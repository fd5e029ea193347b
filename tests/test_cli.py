"""The command line and the files that it writes."""

import csv
import json
import subprocess
import sys

import pandas
import pytest
from fleets import CODES, DeployedGrid, hospitals
from pyarrow import parquet

from fedfreq.results.folder import locked
from fedfreq_simulations import run
from fedfreq_strategies import FedFreq

ODD = ["=1+1", "@SUM(A1)", "-2", "007", "NA", "<b>x</b>", "名前", 'a,"b"', "\x1b[31mred"]


def test_the_main_job_in_small(fedfreq, tmp_path):
    status, out, err = fedfreq("run names --users 30000 --nodes 60 --rounds 2 --out out")
    assert status == 0
    assert "round 2" in err
    assert out.split()[:5] == ["item", "frequency", "95%", "interval", "truth"]
    assert {"James", "John", "Robert"} <= set(out.split())
    info = json.loads((tmp_path / "out/run.json").read_text())
    assert f"a node sent {info['upload_bytes_per_node']:,} bytes" in out
    assert "epsilon 1, delta 1e-06" in out
    expected = {"status": "finished", "protocol": "sketch", "private": True, "delta": 1e-6}
    expected |= {"adjacency": "add-remove", "nodes": 60, "rounds": 2, "engine": "local"}
    assert {name: info[name] for name in expected} == expected
    assert 0.999 < info["epsilon"] <= 1
    assert info["users"] == pytest.approx(30_000, abs=400)
    assert min(info[name] for name in ("rows", "width", "download_bytes_per_node", "seconds")) > 0
    assert info["simulation"]["private"] is False
    assert info["simulation"]["error"]["max_error"] < 0.01

    table = parquet.read_table(tmp_path / "out/estimates.parquet").to_pandas()
    assert list(table) == ["item", "frequency", "low", "high", "count", "detected"]
    assert len(table) == 97_310
    assert table.frequency.is_monotonic_decreasing
    assert (tmp_path / "out/report.html").exists()


def test_own_file_with_values_in_the_users_units(fedfreq, tmp_path):
    rows = [f"{user},glucose,{90 + user % 21}\n{user},creatinine,1.5\n" for user in range(20_000)]
    (tmp_path / "labs.csv").write_text("user,item,value\n0,glucose,\n" + "".join(rows))
    (tmp_path / "tests.csv").write_text("item,low,high\nglucose,0,400\ncreatinine,0,5\nurea,0,9\n")
    status, out, _ = fedfreq("run labs.csv --domain tests.csv --nodes 5 --out out")
    assert status == 0
    assert "1 with no usable value" in out
    assert "best constant guess" in out
    table = pandas.read_parquet(tmp_path / "out/estimates.parquet").set_index("item")
    assert table["mean"].glucose == pytest.approx(100, abs=7)
    assert table["mean"].creatinine == pytest.approx(1.5, abs=0.1)
    assert table.frequency.urea < 0.01


@pytest.mark.parametrize(
    ("option", "words", "epsilon"),
    [
        ("--seed 1", "whoever knows the seed", 1),
        ("--epsilon inf", "No noise was added", None),
        ("--aggregation plain", "not masked", 1),
        ("--neighbours 2", "too few neighbours", 1),
        ("--domain data", "taken from the data", 1),
    ],
)
def test_a_run_that_gives_something_up_says_so_first(fedfreq, tmp_path, option, words, epsilon):
    (tmp_path / "a.csv").write_text("item\n" + "x\n" * 2000)
    (tmp_path / "list.txt").write_text("x\ny\n")
    out = fedfreq(f"run a.csv --domain list.txt --nodes 9 --out out {option}")[1]
    assert out.startswith("Not private.")
    assert words in out.splitlines()[0]
    info = json.loads((tmp_path / "out/run.json").read_text())
    assert info["private"] is False
    assert info["epsilon"] == (epsilon and pytest.approx(epsilon, rel=1e-3))


@pytest.mark.parametrize("protocol", ["sketch", "pckv"])
def test_a_cap_that_drops_much_is_announced_above_the_results(protocol):
    rows = {"user": [user for user in range(3000) for _ in range(4)], "item": list("abcd") * 3000}
    shown = str(result := run(rows, protocol=protocol, max_items=1, nodes=3, seed=1))
    low, high = result.info["pairs_left_out"]
    assert 0.3 < low <= 0.75 <= high
    assert 0 < shown.index(f"left out {low:.0%}") < shown.index("95% interval")
    assert "left out" not in str(run(rows, protocol=protocol, max_items=4, nodes=3))


@pytest.mark.parametrize(("users", "hopeless"), [(150, True), (15_000, False)])
def test_a_sketch_that_noise_drowns_says_so(users, hopeless):
    assert ("say almost nothing" in str(run("names", users=users, nodes=3, seed=1))) == hopeless


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("names --epsilon 0", "--epsilon must be"),
        ("names --epsilon nan", "--epsilon must be"),
        ("names --epsilon much", "--epsilon"),
        ("names --delta 1", "--delta must be"),
        ("names --nodes 5 --rounds 6", "6 rounds need more than 5 nodes"),
        ("names --nodes 2", "2 honest nodes"),
        ("names --nodes 30 --rounds 2 --cohort-size 5", "cannot ask 30 nodes"),
        ("names --rows 60 --width 9000000", "at most 10,000,000 cells"),
        ("names --rounds 2000 --width 100", "lower --rounds"),
        ("names --users 900000000", "the data has"),
        ("names --protocol rappor", "choose sketch, discovery, privkv"),
        ("names --estimator em", "choose bayes, median"),
        ("names --width 10 --target-error 0.1", "not both"),
        ("names --epsilom 1", "--epsilon"),
        ("missing.csv", "no file"),
        ("empty.csv", "empty"),
        ("userid.csv", "--user"),
        ("userid.csv --user id", "'id'"),
        ("negative.csv", "count"),
        ("valued.csv", "--value-range"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_the_folder_usable(fedfreq, tmp_path, line, words):
    files = {"empty": "", "userid": "userId,item\n1,a\n", "negative": "item,count\na,-1\n"}
    for name, text in (files | {"valued": "user,item,value\n1,a,3\n"}).items():
        (tmp_path / f"{name}.csv").write_text(text)
    status, out, err = fedfreq(f"run {line} --out out")
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert words in err
    assert run({"item": ["a"] * 9}, tmp_path / "out").info["status"] == "finished"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_nothing_earlier_is_overwritten(fedfreq, tmp_path):
    run({"item": ["a"] * 9}, tmp_path / "ours")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/run.json").write_text('{"my": "notes"}')
    (tmp_path / "theirs/.lock").touch()
    (tmp_path / "sweep").mkdir()
    (tmp_path / "sweep/study.json").write_text("{}")
    (tmp_path / "sweep/.lock").touch()
    (tmp_path / "file").write_text("text")
    before = contents(tmp_path)
    for line in (
        "ours",
        "ours --resume",
        "theirs",
        "theirs --resume",
        "sweep",
        "file",
        "file/below",
    ):
        assert fedfreq(f"run names --out {line}")[0] == 2
    assert fedfreq("decode ours --out ours")[0] == 2
    assert contents(tmp_path) == before


def test_two_runs_cannot_share_a_folder(fedfreq, tmp_path):
    with locked(tmp_path / "out"):
        assert "another run is writing" in fedfreq("run names --out out")[2]


def test_items_stay_text_everywhere(tmp_path):
    result = run(pandas.DataFrame({"item": ODD * 5}), tmp_path, epsilon="inf", estimator="median")
    table = parquet.read_table(tmp_path / "estimates.parquet")
    assert sorted(table["item"].to_pylist()) == sorted(ODD)
    assert table["low"].null_count == len(ODD)
    with (tmp_path / "estimates.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = {row["item"] for row in csv.DictReader(file)}
    assert cells == {"'=1+1", "'@SUM(A1)", "'-2", *ODD[3:]}
    assert "\x1b" not in str(result)
    assert "<td>&lt;b&gt;x&lt;/b&gt;</td>" in result._repr_html_()
    assert result.to_pandas()["count"].tolist() == pytest.approx([5] * len(ODD))


def test_decode_check_and_ledger(fedfreq, tmp_path):
    FedFreq(CODES, nodes=4, max_items=2).start(DeployedGrid(hospitals(tmp_path)), tmp_path / "run")
    assert "read by median" in fedfreq("decode run --estimator median --out again")[1]
    assert json.loads((tmp_path / "again/run.json").read_text())["estimator"] == "median"
    (tmp_path / "list.txt").write_text("code0\n")
    assert "500 of 975 rows" in fedfreq("check node0.csv --domain list.txt")[1]
    assert "Total: epsilon 1.000, delta 1e-06 (add-remove)" in fedfreq("ledger node0.sqlite")[1]
    assert fedfreq("ledger nowhere")[0] == 2


def test_help_loads_no_heavy_library():
    program = "import sys, fedfreq_simulations.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    assert b"typer" in loaded.split()
    assert not {b"numpy", b"flwr", b"ray", b"matplotlib"} & set(loaded.split())
