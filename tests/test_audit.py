import json
import math
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from fedfreq import configs
from fedfreq.errors import InputError
from fedfreq.protocols.registry import BUILT_IN, protocol_named
from fedfreq.protocols.sketch import mechanism
from fedfreq.summation.aggregators import Aggregator
from fedfreq_simulations import audit, cli
from fedfreq_simulations.auditing.bounds import lower_bound

QUICK = {"effort": 0.02, "seed": 0}


@pytest.fixture(autouse=True)
def leaky(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).with_name("outside"))


def beyond(result):
    """The cases that the trials alone refute."""
    return {case.name for case in result.cases if case.lower_bound > case.claimed_epsilon}


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
def test_no_built_in_protocol_is_refuted_and_the_audit_comes_near_its_claim(name):
    result = audit(name, epsilon=2, effort=0.04, seed=0)
    assert not result.refuted, result
    assert not result.skipped
    assert result.claimed_epsilon == pytest.approx(2, rel=1e-3)
    main = [case for case in result.cases if not case.pilot_only]
    if protocol_named(name).local:
        assert max(case.lower_bound for case in main) > 0.7 * 2
    else:  # the neighbours reach the declared sensitivity
        assert max(case.accounted_epsilon for case in main) > 0.97 * 2
        assert max(case.lower_bound for case in main) > 0.25 * 2
        assert {case.adjacency for case in result.cases} == {"add-remove", "replace"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sketch", {"rows": 2, "width": 2, "max_items": 2, "adjacency": "replace"}),
        ("sketch", {"trust_mode": "whole-noise", "adjacency": "add-remove"}),
        ("privkvm", {"variant": "adaptive"}),
        ("pckv", {"variant": "unary"}),
        ("olh", {"aggregation": "plain"}),
    ],
)
def test_nor_are_their_other_forms(name, options):
    result = audit(name, epsilon=2, effort=0.03, seed=0, **options)
    assert not result.refuted, result
    assert max(case.lower_bound for case in result.cases if not case.pilot_only) > 0.7 * 2


def test_the_claim_is_what_a_run_reports_and_not_what_was_allowed():
    cases = {case.name: case for case in audit("privkv", epsilon=4, budget="paper", **QUICK).cases}
    assert cases["one item"].claimed_epsilon == 4
    assert cases["one item, values"].claimed_epsilon == pytest.approx(2.566, abs=1e-3)
    assert 2.3 < cases["one item, values"].lower_bound < 2.566


def test_a_protocol_that_does_no_randomising_is_refuted():
    result = audit("leaky:Truthful", **QUICK)
    assert result.refuted
    assert result.lower_bound == result.worst.ceiling > 5
    assert "could not refute" in repr(audit("leaky:Truthful", epsilon=30, **QUICK))


def test_a_pilot_does_not_vouch_for_the_rounds_after_it():
    result = audit("cms", **QUICK)
    pilot = next(case for case in result.cases if case.pilot_only)
    idle = [replace(case, lower_bound=0) for case in result.cases if not case.pilot_only]
    assert pilot.lower_bound > 0.5
    assert replace(result, cases=[pilot, *idle]).lower_bound == 0
    assert replace(result, cases=[replace(pilot, lower_bound=2), *idle]).refuted


def test_a_sum_without_masks_is_not_passed_as_private():
    with pytest.raises(InputError, match="without masks"):
        audit("sketch", aggregation="plain", **QUICK)


def test_half_the_noise_is_caught():
    assert "one item" in beyond(audit("leaky:HalfNoise", adjacency="add-remove", **QUICK))


@pytest.mark.parametrize("fault", ["sampler", "shares"])
def test_so_is_half_the_noise_at_the_nodes(fault, monkeypatch):
    draw = configs.draw
    if fault == "sampler":
        monkeypatch.setattr(configs, "draw", lambda variance, *rest: draw(variance / 2, *rest))
    else:
        monkeypatch.setattr(Aggregator, "noise_shares", lambda self, cohort: 2 * cohort.honest)
    assert "one item" in beyond(audit(adjacency="add-remove", domain_size=4, **QUICK))


def test_a_bound_off_by_one_is_caught(monkeypatch):
    bounded = mechanism.bounded
    monkeypatch.setattr(mechanism, "bounded", lambda users, n, rng: bounded(users, n + 1, rng))
    options = {"adjacency": "add-remove", "domain_size": 30, **QUICK}
    assert "many items, bound of 1" in beyond(audit(**options))
    # One item in 13 is too little for trials to show, but the accountant prices what was moved.
    result = audit(max_items=12, **options)
    assert result.refuted
    assert not beyond(result)
    assert "cells that one user moved cost 1.0" in repr(result)


def test_a_local_bound_off_by_one_is_caught():
    assert beyond(audit("leaky:Bits", kept=2, effort=0.05, seed=0))


def test_a_wrong_probability_is_caught():
    assert "one item" in beyond(audit("leaky:RareNoise", effort=0.1, seed=0))


def test_pilots_and_later_passes_count():
    assert all("pilot" in name for name in beyond(audit("leaky:LoudPilot", **QUICK)) or [""])
    passes = audit("leaky:LoudPasses", effort=0.05, seed=0)
    assert (passes.refuted, passes.worst.rounds) == (True, 3)
    free = audit("leaky:FreePilot", adjacency="add-remove", domain_size=4, **QUICK)
    assert {case.rounds for case in free.cases if case.name in beyond(free)} == {2}


def test_noise_without_a_declared_sensitivity_is_run_in_every_trial():
    options = {"epsilon": 2, "adjacency": "add-remove", "domain_size": 4, "effort": 0.04, "seed": 0}
    true, false = (audit("leaky:Counts", spend=spend, **options) for spend in (1, 2))
    assert 1.5 < true.lower_bound < 2 < false.lower_bound
    assert true.worst.accounted_epsilon is None


@pytest.mark.parametrize(("name", "options"), [("Bits", {"spend": 0}), ("SharedCoin", {})])
def test_reports_that_say_nothing_give_no_bound(name, options):
    """Lucky trials must not pass for a leak, nor must coins that a batch of users shares."""
    result = audit(f"leaky:{name}", epsilon=0.001, **QUICK, **options)
    assert max(case.lower_bound for case in result.cases) == 0


@pytest.mark.parametrize(("true", "false", "delta"), [(0.73, 0.27, 0), (0.2, 0.01, 0.05)])
def test_the_bound_passes_the_truth_with_at_most_the_risk(true, false, delta):
    hits = np.arange(301)
    bounds = lower_bound(hits[:, None], hits, 300, delta, 0.1)
    chances = np.outer(stats.binom.pmf(hits, 300, true), stats.binom.pmf(hits, 300, false))
    assert 0 < chances[bounds > math.log((true - delta) / false)].sum() < 0.1
    least, most = (stats.binomtest(k, 300).proportion_ci(0.9) for k in (200, 30))
    assert bounds[200, 30] == pytest.approx(math.log((least.low - delta) / most.high))


def command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["fedfreq", "audit", "--effort", "0.02", *map(str, arguments)])
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit) as ended:
        cli.main()
    return ended.value.code or 0


def test_the_command_writes_its_verdict_once_and_exits_by_it(tmp_path, monkeypatch, capsys):
    for spend, status in ((1, 0), (2, 1)):
        out = tmp_path / str(spend)
        arguments = "--protocol", "leaky:Bits", "--set", f"spend={spend}", "--out", out
        assert command(monkeypatch, *arguments, "--epsilon", 1.5, "--seed", 0) == status
        written = json.loads((out / "audit.json").read_text())
        assert written["claimed_epsilon"] == 1.5
        assert written["refuted"] == (written["lower_bound"] > 1.5) == status
        assert ("Not refuted" in capsys.readouterr().out) != status
    assert command(monkeypatch, *arguments) == 2
    assert "holds an earlier audit" in capsys.readouterr().err
    assert json.loads((out / "audit.json").read_text()) == written


def test_the_recorded_seed_repeats_an_audit():
    first = audit(protocol_named("privkv"), effort=0.005).as_json()
    assert audit(first["protocol"], **first["settings"]).as_json() == first


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": "inf"}, "nothing to audit"),
        ({"nodes": 5}, "takes no --nodes"),
        ({"effort": 0}, "--effort must be"),
        ({"domain_size": 10**9}, "--domain-size must be"),
        ({"protocol": "privkv", "rows": 3}, "--rows is for"),
        ({"protocol": "privkv", "adjacency": "add-remove"}, "add-remove is for"),
    ],
)
def test_bad_input(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        audit(out=tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
