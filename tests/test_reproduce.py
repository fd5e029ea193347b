import sys
from pathlib import Path

import pytest

from fedfreq.errors import InputError
from fedfreq_simulations import reproduce, write_report
from fedfreq_simulations.studies import scripts, shipped, words
from fedfreq_simulations.studies.store import Sweep
from fedfreq_simulations.studies.study import Study

DOCS = Path(__file__).parents[1] / "docs"
SQUARES = """
from fedfreq_simulations.studies.scripts import Script

RUNS = []

def rows(quick, inputs, progress):
    RUNS.append(inputs)
    return ({"x": x, "square": x * x} for x in range(3 if quick else 9))

def draw(figure, rows):
    figure.subplots().plot([row["square"] for row in rows])

STUDY = Script("Squares", "For x < 9.", rows, draw, {"more": "a file"})
"""


@pytest.mark.parametrize("name", shipped.shipped())
def test_each_study_has_a_smaller_form_and_shows_published_methods_beside_ours(name):
    full, quick = (Study.read(shipped.shipped()[name], quick) for quick in (False, True))
    assert len(quick.points) * quick.repeats < len(full.points) * full.repeats
    for study in (full, quick):
        shown = {p.settings["estimator"] for p in study.points if study.plots[0].shows(p.labels)}
        assert "bayes" in shown
        assert shown & {"median", "mle", "em"}


@pytest.mark.parametrize("name", [*shipped.shipped(), *scripts.script_names()])
def test_each_study_is_listed_and_described(name):
    assert any(line.startswith(f"{name} ") for line in shipped.listing())
    assert any(f"fedfreq reproduce {name} " in p.read_text("utf-8") for p in DOCS.glob("*.md"))


@pytest.fixture
def squares(tmp_path, monkeypatch):
    """The only script is `two-squares`, which counts its runs."""
    (tmp_path / "two_squares.py").write_text(SQUARES)
    monkeypatch.setattr(scripts, "__path__", [str(tmp_path)])
    scripts.script_named("two-squares")
    yield sys.modules[f"{scripts.__name__}.two_squares"].RUNS
    del sys.modules[f"{scripts.__name__}.two_squares"]


def test_a_script_saves_its_table_figure_and_report_and_overwrites_nothing(tmp_path, squares):
    out = tmp_path / "out"
    result = reproduce("two-squares", out, quick=True)["two-squares"]
    assert result.table.to_pydict() == {"x": [0, 1, 2], "square": [0, 1, 4]}
    assert "Squares" in repr(result)
    report = (out / "report.html").read_text()
    assert "x &lt; 9" in report
    (out / "figures" / "two-squares.png").unlink()
    assert write_report(out).read_text() == report
    assert (out / "figures" / "two-squares.png").exists()
    with pytest.raises(InputError, match="give --resume to keep it"):
        reproduce("two-squares", out, quick=True)
    with pytest.raises(InputError, match="earlier result: give another --out"):
        reproduce("two-squares", out, resume=True)
    with pytest.raises(InputError, match="holds another study"):
        reproduce("hashes", out, quick=True, resume=True)
    with pytest.raises(InputError, match="there is no file"):
        reproduce("two-squares", tmp_path / "new", inputs={"more": tmp_path / "absent"})
    reproduce("two-squares", out, quick=True, resume=True)
    assert squares == [{}]
    reproduce("two-squares", tmp_path / "new", inputs={"more": __file__})
    assert squares[1] == {"more": Path(__file__)}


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


def test_all_runs_what_it_has_data_for(tmp_path, monkeypatch, squares):
    for name, data in (("first", '"linear"'), ("second", '"theirs"')):
        (tmp_path / f"{name}.toml").write_text(
            f'[inputs]\ntheirs = "a table"\n[fixed]\ndata = {data}\nusers = 50\nprotocol = "privkv"'
        )
    monkeypatch.setattr(shipped, "FILES", tmp_path)
    results = reproduce("all", tmp_path / "out")
    assert results["first"].table["status"].to_pylist() == ["finished"]
    assert "--input theirs=FILE" in results["second"]
    assert {p.parent.name for p in tmp_path.glob("out/*/report.html")} == {"first", "two-squares"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # Ray, if chosen, leaves its log files open
def test_every_quick_study_runs_and_the_joint_decoder_beats_the_median(tmp_path):
    rows = [f"{user},{user % 7},{2 + user % 9}" for user in range(2000)]
    (tmp_path / "clothing.csv").write_text("\n".join(["user,key,value", *rows]))
    inputs = {"clothing": tmp_path / "clothing.csv"}
    results = reproduce("all", tmp_path / "out", quick=True, inputs=inputs)
    for result in results.values():
        swept = isinstance(result, Sweep)
        assert not result.failures if swept else result.table.num_rows
        figures = len(result.about["figures"]) if swept else 1
        assert len(list(result.folder.glob("figures/*.pdf"))) == figures
    errors = {}
    for row in results["hashes"].table.to_pylist():
        errors.setdefault(row["trial"], {})[row["estimator"]] = row["max_error"]
    assert all(error["bayes"] < error["median"] / 2 for error in errors.values())
