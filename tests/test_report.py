import json
import os
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from itertools import pairwise

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure

from fedfreq.errors import InputError
from fedfreq_simulations import run, sweep, write_report
from fedfreq_simulations.cli import main
from fedfreq_simulations.report.drawing import drawable
from fedfreq_simulations.report.lines import panels
from fedfreq_simulations.report.panels import _histogram
from fedfreq_simulations.studies.study import Plot

AWKWARD = [
    "<script>document.title='ran'</script>",
    '"><img src=x onerror=alert(1)>',
    r"$\frac{$ & $x^$",
    "東京",
    "שלום",
    "नमस्ते 🙂",
    "_under  score",
    "bell\x07\x1b[31m\u202e",
]
SHOWN = [*AWKWARD[:-1], r"bell\x07\x1b[31m\u202e"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)

    def says(self, words):
        return any(words in text for text in self.texts)


def read(folder):
    return Page((folder / "report.html").read_text("utf-8"))


def command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["fedfreq", *map(str, arguments)])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code or 0


@pytest.fixture(scope="module")
def awkward_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    items = [item for rank, item in enumerate(AWKWARD) for _ in range(400 - 40 * rank)]
    data = {"item": items, "value": [len(item) % 5 for item in items]}
    run(data, folder, nodes=4, value_range=(0, 5), seed=1)
    with matplotlib.rc_context({"text.usetex": True}):  # a user's own settings stay out of it
        write_report(folder)
        assert matplotlib.rcParams["text.usetex"]
    return folder


@pytest.fixture(scope="module")
def small_sweep(tmp_path_factory):
    study = {
        "title": AWKWARD[0],
        "repeats": 2,
        "keep-estimates": True,
        "fixed": {"data": "linear", "keys": 5, "users": 2000, "nodes": 3, "protocol": "privkv"},
        "axes": {"epsilon": [1, 4, "inf"]},
        "cases": [
            {"name": AWKWARD[2] + AWKWARD[3], "estimator": ["mle", "em"]},
            {"name": "_lost", "estimator": "mle", "dropout": 1},
        ],
        "figures": [
            {"title": AWKWARD[2], "x": "epsilon", "y": "mse_mean"},
            {"x": "item", "y": "mean", "reference": "true_mean", "where": {"epsilon": 4}},
            {"x": "epsilon", "y": "bias", "where": {"case": "_lost"}},
        ],
    }
    return sweep(study, tmp_path_factory.mktemp("sweep"))


def test_item_names_stay_text_in_one_offline_file(awkward_run):
    page = read(awkward_run)
    assert set(SHOWN) <= set(page.texts)
    assert "script" not in page.tags
    assert [link[:22] for link in page.links] == ["data:image/png;base64,"]
    assert (awkward_run / "figures/estimates.png").read_bytes().startswith(b"\x89PNG")
    assert (awkward_run / "figures/estimates.pdf").read_bytes().startswith(b"%PDF")


def test_a_figure_spells_out_what_its_font_lacks():
    assert drawable("é東\n$") == r"é\u6771\n$"
    assert len(drawable("東" * 99, 24)) == 24
    assert [drawable(name, otherwise="row 1") for name in ("é", "é東")] == ["é", "row 1"]


def test_a_run_says_what_was_released_and_who_was_trusted(awkward_run):
    page = read(awkward_run)
    assert page.says("Not private. The run is seeded")
    assert page.says("The server saw only the sum of each round's vectors")
    assert page.says("epsilon 1, delta 1e-06 for adding or removing one user (nominal)")
    assert page.says("Up to 1 of 4 may collude.")
    assert page.says("shows a simulation's truth")


def test_run_decode_and_report_commands_write_the_page(tmp_path, monkeypatch):
    first, second = tmp_path / "run", tmp_path / "decoded"
    options = [
        "--users",
        "500",
        "--keys",
        "5",
        "--nodes",
        "3",
        "--protocol",
        "privkv",
        "--aggregation",
        "plain",
    ]
    assert command(monkeypatch, "run", "linear", *options, "--out", first) == 0
    assert read(first).says("The server saw each node's vector")
    assert read(first).says("Only each user's own node")
    assert command(monkeypatch, "decode", first, "--estimator", "mle", "--out", second) == 0
    written = (second / "report.html").read_bytes()
    assert not read(second).says("truth")
    (second / "report.html").unlink()
    assert command(monkeypatch, "report", second) == 0
    assert (second / "report.html").read_bytes() == written


def test_local_reports_without_noise_are_not_called_randomised(tmp_path):
    run("linear", tmp_path, users=50, keys=3, nodes=3, protocol="privkv", epsilon="inf")
    write_report(tmp_path)
    assert read(tmp_path).says("Everyone who sees")
    assert not read(tmp_path).says("randomised")


def test_a_folder_without_a_result_is_refused(tmp_path, awkward_run, small_sweep):
    with pytest.raises(InputError, match="no run and no sweep"):
        write_report(tmp_path)
    shutil.copy(small_sweep.folder / "study.json", tmp_path)
    with pytest.raises(InputError, match="unfinished"):
        write_report(tmp_path)
    shutil.copy(awkward_run / "estimates.parquet", tmp_path)
    (tmp_path / "run.json").write_text(json.dumps({"format": 1}))
    with pytest.raises(InputError, match="damaged"):
        write_report(tmp_path)


def test_a_sweep_shows_its_figures_guarantees_and_failures(small_sweep):
    page = read(small_sweep.folder)
    assert AWKWARD[0] in page.texts
    assert "script" not in page.tags
    assert len(page.links) == 2
    assert page.says("No trial finished for the figure")
    assert page.says("Promised epsilon 1 to 4; spent 1 to 4 with delta 0, for replacing one user")
    assert page.says("6 failed, first at _lost, epsilon 1")
    names = {path.name for path in (small_sweep.folder / "figures").iterdir()}
    assert names == {f"figure-{n}.{kind}" for n in (1, 2) for kind in ("png", "pdf")}


def test_lines_keep_every_other_axis_apart(small_sweep):
    (lines,) = panels(small_sweep, Plot("epsilon", ["bias"])).values()
    assert [line.estimator for line in lines.values()] == ["mle", "em"]
    for line in lines.values():
        marks = [(x, [(row["epsilon"], row["repeat"]) for row in rows]) for x, rows in line.marks]
        assert marks == [(x, [(float(x), 0), (float(x), 1)]) for x in (1, 4, "inf")]

    by_item = panels(small_sweep, Plot("item", ["mean"], panels="epsilon"))
    assert list(by_item) == ["epsilon 1", "epsilon 4", "no noise"]
    marks = next(iter(by_item["no noise"].values())).marks
    truth = {item: row["true_frequency"] for item, (row,) in marks}
    assert truth == pytest.approx({key: key / 5 for key in range(1, 6)}, abs=0.03)


def test_the_sweep_command_draws_figures_unasked_and_fails_if_a_trial_does(tmp_path, monkeypatch):
    study = tmp_path / "study.toml"
    study.write_text(
        '[fixed]\ndata = "linear"\nkeys = 3\nusers = 99\nnodes = 3\nprotocol = "privkv"\n'
        'estimator = "mle"\n[axes]\ndropout = [0, 1]'
    )
    assert command(monkeypatch, "sweep", study, "--out", tmp_path / "out") == 1
    assert len(read(tmp_path / "out").links) == 1
    assert command(monkeypatch, "sweep", study, "--out", tmp_path / "x", "--input", "typo") == 2


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_shows_the_pages_and_runs_nothing_in_them(awkward_run, small_sweep, tmp_path):
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--enable-logging=stderr",
        "--dump-dom",
    ]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    for folder, texts, images in ((awkward_run, SHOWN, 1), (small_sweep.folder, AWKWARD[:1], 2)):
        address = (folder / "report.html").as_uri()
        shown = subprocess.run(
            ["chromium", *flags, address], capture_output=True, check=True, timeout=120
        )
        page = Page(shown.stdout.decode())
        assert set(texts) <= set(page.texts)
        assert "script" not in page.tags
        assert page.tags.count("img") == images
        assert b"Content Security Policy" not in shown.stderr  # nothing was blocked


@pytest.mark.parametrize("edges", [[0, 10, 20, 30, 50, 70, 90], [0, 1, 2, 5, 10, 50, 100]])
def test_a_histograms_areas_are_its_shares_however_wide_its_bars(edges):
    shares = [0.05, 0.1, 0.2, 0.3, 0.25, 0.1]
    bars = [
        {"from": start, "to": stop, "share": share, "low": share, "high": share}
        for (start, stop), share in zip(pairwise(edges), shares, strict=True)
    ]
    _histogram(axes := Figure().add_subplot(), bars, [])
    heights, places, _ = axes.patches[0].get_data()
    areas = heights * np.diff(axes.xaxis.get_transform().transform(places))
    assert areas / areas.sum() == pytest.approx(shares)
    assert places[1:-1] == pytest.approx(edges[1:-1])
