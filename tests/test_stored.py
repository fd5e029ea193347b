"""Files that a release wrote must open whole in every later one. Never write these again."""

import shutil
from pathlib import Path

import pytest

from fedfreq.privacy.budget import composed
from fedfreq.privacy.ledger import Ledger, spent
from fedfreq.results.files import read_further, read_result
from fedfreq.results.views import ends
from fedfreq_simulations import run, sweep, write_report
from fedfreq_simulations.studies.store import Sweep
from fedfreq_strategies import decode


@pytest.fixture
def stored(tmp_path, request):
    folder = Path(__file__).parent / f"stored/format-{getattr(request, 'param', 1)}"
    return shutil.copytree(folder, tmp_path / "stored")


@pytest.mark.parametrize("stored", [1, 2], indirect=True)
@pytest.mark.parametrize("name", ["direct", "hashed", "privkvm", "pckv"])
def test_a_run_opens_and_its_sums_still_mean_the_same(stored, name):
    table, info = read_result(stored / name)
    again = decode(stored / name)
    assert again.info["epsilon"] == pytest.approx(info["epsilon"], rel=1e-3)
    assert again.info["users"] == pytest.approx(info["users"], rel=1e-3)
    now = dict(zip(again.domain.items, again.estimate.frequency, strict=True))
    for row in table.to_pylist():  # a better estimator may move within the old intervals
        assert row["low"] - 1e-9 <= now[row["item"]] <= row["high"] + 1e-9
    assert "code0" in write_report(stored / name).read_text("utf-8")


@pytest.mark.parametrize("stored", [2], indirect=True)
@pytest.mark.parametrize("name", ["discovery", "total", "distribution", "oracle"])
def test_each_further_kind_of_run_means_the_same(stored, name):
    before = {"estimates": read_result(stored / name)[0], **read_further(stored / name)}
    now = decode(stored / name).tables()
    assert before.keys() == now.keys()
    for table in before.keys() - {"histogram"}:
        keys = [key for key in ("group", "item", "quantile") if key in before[table].column_names]
        both = (
            before[table].to_pandas().merge(now[table].to_pandas(), on=keys, suffixes=("", "_now"))
        )
        assert len(both) == len(before[table]) > 0
        for side in {"frequency", "total", "sum", "sd", "value"} & set(both):
            low, high = (both[end] for end in ends(side))
            assert (both[f"{side}_now"].between(low - 1e-9, high + 1e-9) | both[side].isna()).all()
    assert "code0" in write_report(stored / name).read_text("utf-8")


@pytest.mark.parametrize("stored", [2], indirect=True)
def test_a_comparison_opens(stored):
    assert "code1" in write_report(stored / "comparison").read_text("utf-8")


def test_a_ledger_keeps_every_entry(stored):
    entries = Ledger(stored / "ledger.sqlite").entries()
    assert len(entries) == 7
    assert spent(entries).epsilon == pytest.approx(5.505, abs=1e-3)


@pytest.mark.parametrize("stored", [2], indirect=True)
def test_a_ledger_keeps_its_divergences_and_limits(stored):
    ledger = Ledger(stored / "ledger.sqlite")
    entries = ledger.entries()
    assert [len(entry.divergences) for entry in entries] == [3] * 3 + [0] * 4  # sketch, then local
    assert ledger.limits().total.epsilon == 20
    assert composed(entries, ledger.limits()) == pytest.approx(5.7205, abs=1e-3)


def test_a_sweep_opens(stored):
    assert Sweep.read(stored / "sweep").table["epsilon"].to_pylist() == [1, 4]
    assert "<table" in write_report(stored / "sweep").read_text("utf-8")


def test_a_sweep_is_still_known_as_its_study(stored):
    study = {"fixed": {"data": "linear", "users": 2000, "keys": 5}, "axes": {"epsilon": [1, 4]}}
    before = Sweep.read(stored / "sweep").table
    after = sweep(study, stored / "sweep", resume=True).table
    assert after.select(before.column_names) == before


def test_an_unfinished_run_goes_on_in_its_old_form(stored):
    options = {"users": 6000, "keys": 5, "nodes": 9, "rounds": 3, "seed": 1}
    info = run("linear", stored / "unfinished", resume=True, **options).info
    assert (info["status"], info["simulation"]["users"]) == ("finished", 6000)
    assert (info["noise_dispersion"], info["epsilon"]) == (0, pytest.approx(1, rel=1e-3))
    assert info["simulation"]["error"]["max_error"] < 0.03
