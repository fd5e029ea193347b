"""`--like` and `fedfreq compare`."""

import numpy as np
import pytest
from fleets import CODES, DeployedGrid, entries, hospitals
from pyarrow import parquet

from benchmarks.questions import BY, LATENCY, TOTAL, population, truth
from fedfreq.errors import InputError
from fedfreq_simulations import compare, run
from fedfreq_strategies import FedFreq, decode

QUICK = {"nodes": 4, "domain": range(60), "value_range": (0, 60_000)}


def week(seed, users=8000):
    rng = np.random.default_rng(seed)
    return population(rng, rng.geometric(0.4, users), 60)


@pytest.mark.parametrize("question", [{}, {"rows": 3, "width": 50}, TOTAL, LATENCY])
def test_like_skips_the_pilot_and_keeps_the_sizes(tmp_path, question):
    first = run(week(0), tmp_path / "a", **QUICK | question).info
    same = {name: value for name, value in question.items() if name not in ("rows", "width")}
    second = run(week(1), tmp_path / "b", like=tmp_path / "a", **QUICK | same).info
    assert (first["pilot"], second["pilot"]) == (True, False)
    assert all(first[name] == second[name] for name in ("max_items", "rows", "width"))
    assert run(week(1), tmp_path / "b", like=tmp_path / "a", resume=True, **QUICK | same)


def test_like_serves_a_deployment_and_refuses_another_kind_of_run(tmp_path):
    configs = hospitals(tmp_path, 3, trust_server=True)
    FedFreq(CODES, nodes=3).start(DeployedGrid(configs), tmp_path / "a")
    FedFreq(CODES, nodes=3, like=tmp_path / "a").start(DeployedGrid(configs))
    assert [entry.round for entry in entries(tmp_path)] == [0, 1, 0]
    with pytest.raises(InputError, match="of the same kind"):
        FedFreq(CODES, like=tmp_path / "a", statistic="total")


@pytest.mark.parametrize(
    ("question", "side"), [({}, "frequency"), (BY, "frequency"), (TOTAL, "total")]
)
def test_a_change_is_within_its_interval(question, side):
    old, new = week(0), week(1)
    new.loc[new["item"] == 1, "item"] = 59
    results = (run(frame, seed=n, **QUICK, **question) for n, frame in enumerate((old, new)))
    table = compare(*results).table.to_pandas()
    true = truth(new, question)[side].sub(truth(old, question)[side], fill_value=0)
    rows = table.set_index(true.index.names).assign(true=true).fillna({"true": 0})
    assert rows.eval("low <= true <= high").mean() >= 0.9
    assert set(table["item"][:2]) <= {"1", "59"}
    assert table["changed"][:2].all()


def test_the_command_writes_changes_and_a_report(fedfreq, tmp_path):
    for name, factor in (("a", 1), ("b", 2)):
        frame = week(factor).assign(value=lambda rows, f=factor: rows["value"] * f)
        run(frame, tmp_path / name, item="none", nodes=4, seed=factor, **LATENCY)
    status, out, _ = fedfreq("compare a b --out c")
    assert status == 0
    assert "Not private" in out
    columns = parquet.read_table(tmp_path / "c/changes.parquet").column_names
    assert columns[:4] == ["item", "change", "low", "high"]
    median = parquet.read_table(tmp_path / "c/quantile_changes.parquet").to_pylist()[0]
    assert 0 < median["low"] < median["change"] == pytest.approx(median["old"], rel=0.1)
    assert median["changed"]
    for shown in (out, (tmp_path / "c/report.html").read_text()):
        assert "Changed quantiles" in shown
        assert "in frequency" not in shown
    assert "<img" in (tmp_path / "c/report.html").read_text()
    for taken in ("a", "c"):
        assert fedfreq(f"compare a b --out {taken}")[0] == 2


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (TOTAL, "--statistic"),
        (BY, "--by"),
        ({"domain": range(30, 90)}, "different lists"),
        ({"estimator": "median"}, "needs intervals"),
    ],
)
def test_runs_that_cannot_be_compared_are_refused(other, words):
    frame = week(0, 500)
    with pytest.raises(InputError, match=words):
        compare(run(frame, **QUICK), run(frame, **QUICK | other))


def test_a_run_is_not_compared_with_itself_but_its_rounds_can_be(tmp_path):
    run(week(0), tmp_path, **QUICK | {"nodes": 8, "rounds": 2})
    with pytest.raises(InputError, match="same sums"):
        compare(tmp_path, decode(tmp_path))
    assert len(compare(decode(tmp_path, round=1), decode(tmp_path, round=2)).table) == 60


def test_a_changed_mean_is_shown_as_changed_though_the_frequency_is_not():
    frame = week(0).assign(item=0, value=2)
    options = {"nodes": 4, "domain": [0], "value_range": (0, 10), "seed": 1}
    changes = compare(run(frame, **options), run(frame.assign(value=8), **options | {"seed": 2}))
    assert [changes.table[name][0].as_py() for name in ("changed", "mean_changed")] == [False, True]
    shown = repr(changes)
    assert "Changed mean:" in shown
    assert "0 of 1 in frequency, 1 of 1 in mean" in shown


def test_a_median_that_leaps_a_gap_is_within_its_interval():
    users = np.arange(2000)
    scatter = np.random.default_rng(0).normal(0, 2, len(users))
    old, new = (np.where(users < low, 20, 800) + scatter for low in (1002, 998))
    options = LATENCY | {"domain": [0], "value_range": (0, 1000), "quantiles": [0.5], "nodes": 3}

    def asked(values, seed):
        return run({"user": users, "item": 0 * users, "value": values}, seed=seed, **options)

    rows = [compare(asked(old, s), asked(new, 99 + s)).quantiles.to_pylist()[0] for s in range(20)]
    assert sum(row["low"] <= np.median(new) - np.median(old) <= row["high"] for row in rows) >= 18


def test_values_that_were_clipped_to_other_ranges_are_not_compared():
    frame, narrow = week(0, 500), {"value_range": (0, 100)}
    comparison = compare(run(frame, **QUICK), run(frame, **QUICK | narrow))
    assert "mean_change" not in comparison.table.column_names
    assert "value ranges differ" in repr(comparison)
    with pytest.raises(InputError, match="value ranges"):
        compare(run(frame, **QUICK | LATENCY), run(frame, **QUICK | LATENCY | narrow))


def test_a_string_that_one_run_could_not_find_has_not_changed():
    rows = {"item": ["short", "a rather longer string"] * 2000}
    runs = (run(rows, nodes=4, max_length=length, seed=length) for length in (32, 8))
    comparison = compare(*runs)
    assert comparison.table["item"].to_pylist() == ["short"]
    assert "--max-length excludes" in repr(comparison)


def test_a_comparison_keeps_the_mark_of_tampering():
    frame, options = week(0), QUICK | {"value": "none", "value_range": None, "max_items": 1}
    attack = {"attack": "maximal", "attackers": 0.2, "targets": "1,2,3,4,5,6"}
    comparison = compare(run(frame, **options), run(frame, **options | attack))
    assert comparison.info["tampered"]
    assert "In the new run: These results were tampered with" in repr(comparison)


def test_a_list_may_grow_a_little():
    frame = week(0, 500)
    comparison = compare(run(frame, **QUICK), run(frame, **QUICK | {"domain": range(65)}))
    assert len(comparison.table) == 60
    assert "5 rows are left out" in repr(comparison)
