"""A protocol owns its options, and one from outside fedfreq works everywhere with no other edit."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas
import pytest
from flower_harness import Federation, run_json
from outside.thinning import Thinned

from fedfreq import Ask, Cost, InputError, Option, check_protocol
from fedfreq.options import Options
from fedfreq_simulations import plan, run, sweep

NAME = "thinning:Thinned"
STUDY = f"""
[fixed]
data = "pets.csv"
nodes = 3
target-error = 0.2
[axes]
protocol = ["{NAME}", "sketch"]
speaking-share = [0.02, 1]
"""


@pytest.fixture
def home(tmp_path):
    shutil.copy(Path(__file__).parent / "outside/thinning.py", tmp_path)
    (tmp_path / "pets.csv").write_text("item,count\ncat,15000\ndog,5000\n")
    return tmp_path


def fedfreq(folder, *words):
    command = [Path(sys.executable).with_name("fedfreq"), *words]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_is_planned_and_run_from_the_command_line(home):
    own = ["--protocol", NAME, "--set", "speaking-share=0.5", "--epsilon", "2", "--nodes", "4"]
    planned = fedfreq(home, "plan", "pets.csv", *own)
    assert "simulated" in planned
    fedfreq(home, *planned.split("Recommended: 1. fedfreq ")[1].splitlines()[0].split())
    info = run_json(home / "DIR")
    assert (info["estimator"], info["share_used"], info["trust"]) == ("inverse", 0.5, "local")
    assert info["simulation"]["error"]["max_error"] < 0.03
    assert "read by inverse" in fedfreq(home, "decode", "DIR")


def test_its_simulated_plan_holds_against_runs(home, monkeypatch):
    monkeypatch.syspath_prepend(home)
    few, everyone = (
        plan(users=20_000, domain_size=5, nodes=4, protocol=NAME, speaking_share=share).best
        for share in (0.04, 1)
    )
    assert few.max_error / everyone.max_error == pytest.approx(5, rel=0.5)
    assert few.options["speaking_share"] == 0.04


def test_it_is_swept_on_its_option_from_beside_the_study(home):
    (home / "study.toml").write_text(STUDY)
    (elsewhere := home / "elsewhere").mkdir()
    fedfreq(elsewhere, "sweep", home / "study.toml", "--out", "out", "--engine", "local")
    rows = pandas.read_parquet(elsewhere / "out/results.parquet")
    own, sketch = rows[rows.protocol == NAME], rows[rows.protocol == "sketch"]
    assert own.speaking_share.tolist() == own.share_used.tolist() == [0.02, 1]
    assert own.target_error.isna().all()
    assert sketch.speaking_share.isna().all()
    assert sketch.target_error.tolist() == [0.2, 0.2]


@pytest.mark.slow
def test_it_runs_under_flwr_run(home, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(home))
    with Federation(home) as flower:
        flower.start_link("--simulation")
        settings = {"protocol": NAME, "set": "speaking-share=0.5", "epsilon": 2}
        log = flower.run(supernodes=3, data=home / "pets.csv", out=home / "out", **settings)
    assert "FINISHED" in log, log
    assert run_json(home / "out")["share_used"] == 0.5
    assert run_json(home / "out")["simulation"]["error"]["max_error"] < 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"protocol": "pckv", "target_error": 1e-6},
            "--target-error is for --protocol sketch, not",
        ),
        (
            {"protocol": "privkv", "max_items": 2},
            "is for --protocol sketch.* pckv.* cms, not privkv",
        ),
        ({"budget": "tight"}, "--budget is for --protocol privkv or privkvm, not sketch"),
        ({"protocol": "pckv", "noise": "central"}, "--noise central is for --protocol sketch"),
        ({"protocol": "pckv", "adjacency": "add-remove"}, "add-remove is for --protocol sketch"),
        ({"protocol": "pckv", "variant": "real"}, "--variant must be auto or response or unary"),
        ({"set": "speaking-share=1"}, "there is no option 'speaking-share'"),
        ({"set": "rows"}, "--set takes NAME=VALUE"),
        ({"protocol": "outside.thinning:Thinned", "set": "speaking-share=2"}, "from 0.01 to 1"),
        ({"protocol": "outside.thinning:Thinned", "speaking": 1}, "mean 'speaking-share'"),
        ({"protocol": "test_extending:Clashing"}, "'rounds', which is fedfreq's own"),
    ],
)
def test_an_option_that_does_not_apply_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        run("linear", **options)


def test_a_study_refuses_an_option_that_applies_at_no_point(tmp_path):
    study = {"fixed": {"data": "linear", "rows": 3}, "axes": {"protocol": ["pckv", "privkv"]}}
    with pytest.raises(InputError, match="--rows is for --protocol sketch"):
        sweep(study, tmp_path)


def test_a_protocol_is_told_only_its_own_options_and_the_budget():
    told = vars(Options.of({"protocol": "privkv", "nodes": 5}).for_protocol())
    assert told == {"epsilon": 1, "delta": 1e-6, "adjacency": "replace", "budget": "tight"}


def test_the_sizing_rule_and_not_the_estimator_decides_what_is_collected(tmp_path):
    options = {"users": 3000, "nodes": 3, "seed": 1, "target_error": 0.05}
    run("names", tmp_path / "a", estimator="median", **options)
    run("names", tmp_path / "b", sizing_rule="two-phase", **options)
    a, b = (json.loads((tmp_path / name / "run.json").read_text()) for name in "ab")
    assert a["round_details"] == b["round_details"]
    assert (a["estimator"], b["estimator"], b["rows"]) == ("median", "bayes", 5)


@pytest.mark.parametrize(
    ("protocol", "options"),
    [
        ("sketch", {}),
        ("sketch", {"max_items": 6, "rows": 3, "width": 5}),
        ("sketch", {"sizing_rule": "two-phase", "epsilon": float("inf")}),
        ("privkv", {"budget": "paper"}),
        ("privkvm", {}),
        ("privkvm", {"variant": "adaptive"}),
        ("pckv", {}),
        ("pckv", {"variant": "unary", "max_items": 3}),
        (Thinned, {"speaking_share": 0.5}),
    ],
)
def test_every_protocol_keeps_the_contract(protocol, options):
    check_protocol(protocol, **options)


class Clashing(Thinned):
    options: ClassVar = {"rounds": Option(int)}


class Unbounded(Thinned):
    def encode(self, users, domain, rng):
        return np.append(len(users), np.bincount(users.item % 2, minlength=self.length - 1))


class OwnCoins(Thinned):
    def encode(self, users, domain, rng):
        return super().encode(users, domain, np.random.default_rng())


class Forgetful(Thinned):
    @classmethod
    def next_round(cls, setting, past):
        this = cls(len(setting.domain), 1.0, np.random.default_rng().random())
        return None if past else Ask(this, 0)


class Dear(Thinned):
    def cost(self, delta, adjacency):
        return Cost(2 * self.epsilon)


@dataclass(frozen=True)
class Unsaveable(Thinned):
    keys: frozenset = frozenset()


@pytest.mark.parametrize(
    ("protocol", "rule"),
    [
        (Unbounded, "moves any cell by at most 1"),
        (OwnCoins, "from the given rng alone"),
        (Forgetful, "depends on its arguments alone"),
        (Dear, "spends at most epsilon"),
        (Unsaveable, "come back from JSON"),
    ],
)
def test_check_protocol_names_the_broken_rule(protocol, rule):
    with pytest.raises(InputError, match=rule):
        check_protocol(protocol)
