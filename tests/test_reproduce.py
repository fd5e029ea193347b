from pathlib import Path

import pytest

from fedfreq.errors import InputError
from fedfreq_simulations import reproduce
from fedfreq_simulations.studies import shipped, words
from fedfreq_simulations.studies.study import Study

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("name", shipped.shipped())
def test_each_study_has_a_smaller_form_and_shows_published_methods_beside_ours(name):
    full, quick = (Study.read(shipped.shipped()[name], quick) for quick in (False, True))
    assert len(quick.points) * quick.repeats < len(full.points) * full.repeats
    for study in (full, quick):
        shown = {p.settings["estimator"] for p in study.points if study.plots[0].shows(p.labels)}
        assert "bayes" in shown
        assert shown & {"median", "mle", "em"}
    assert any(line.startswith(f"{name} ") for line in shipped.listing())
    assert f"fedfreq reproduce {name} " in (DOCS / "studies.md").read_text("utf-8")


def test_the_words():
    web = words.web_words()
    assert (len(web["item"]), web["item"][0]) == (150_868, "the")
    assert {"nan", "null"} <= set(web["item"])
    counts = words.drifting_words()["count"].reshape(words.DRIFT_ROUNDS, -1)
    shares = counts / counts.sum(axis=1, keepdims=True)
    moved = abs(shares - shares[0]).sum(axis=1) / 2
    assert 0.1 < moved[1] < moved[-1]


def test_missing_data_is_named_before_anything_runs(tmp_path):
    with pytest.raises(InputError, match="choose all, bands"):
        reproduce("band", tmp_path)
    with pytest.raises(InputError, match=r"--input movielens=FILE.*--input clothing=FILE"):
        reproduce("ratings", tmp_path)
    with pytest.raises(InputError, match="input called 'movie'"):
        reproduce("all", tmp_path, inputs={"movie": "ratings.csv"})
    with pytest.raises(InputError, match="there is no file"):
        reproduce("ratings", tmp_path, inputs={"clothing": tmp_path / "absent.csv"})
    assert not list(tmp_path.iterdir())


def test_all_runs_what_it_has_data_for(tmp_path, monkeypatch):
    for name, data in (("first", '"linear"'), ("second", '"theirs"')):
        (tmp_path / f"{name}.toml").write_text(
            f'[inputs]\ntheirs = "a table"\n[fixed]\ndata = {data}\nusers = 50\nprotocol = "privkv"'
        )
    monkeypatch.setattr(shipped, "FILES", tmp_path)
    results = reproduce("all", tmp_path / "out")
    assert results["first"].table["status"].to_pylist() == ["finished"]
    assert "--input theirs=FILE" in results["second"]
    assert [path.parent.name for path in tmp_path.glob("out/*/report.html")] == ["first"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # Ray, if chosen, leaves its log files open
def test_every_quick_study_runs_and_the_joint_decoder_beats_the_median(tmp_path):
    rows = [f"{user},{user % 7},{2 + user % 9}" for user in range(2000)]
    (tmp_path / "clothing.csv").write_text("\n".join(["user,key,value", *rows]))
    inputs = {"clothing": tmp_path / "clothing.csv"}
    results = reproduce("all", tmp_path / "out", quick=True, inputs=inputs)
    for result in results.values():
        assert not result.failures
        assert len(list(result.folder.glob("figures/*.pdf"))) == len(result.about["figures"])
    errors = {}
    for row in results["hashes"].table.to_pylist():
        errors.setdefault(row["trial"], {})[row["estimator"]] = row["max_error"]
    assert all(error["bayes"] < error["median"] / 2 for error in errors.values())
