import json
import math
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
from scipy import stats

from benchmarks import poisoning as bench
from benchmarks.poisoning import ATTACKS, KEY_VALUE, collected, one_pair_each
from fedfreq.errors import InputError, RoundFailedError
from fedfreq.options import Options
from fedfreq.protocols.binomial import implausible
from fedfreq.protocols.registry import BUILT_IN, protocol_named
from fedfreq.simulation.model import Simulation
from fedfreq_simulations import run, shortcut
from fedfreq_strategies import decode, tampering

ENGINES = pytest.mark.parametrize("engine", [shortcut.run, run], ids=["shortcut", "messages"])
LISTED = [name for name in BUILT_IN if not protocol_named(name).discovers]
SMALL = {"nodes": 10, "seed": 1, "attackers": 0.1, "targets": "1,2"}


def own(name):
    return f"{__name__}:{name}"


def all_for_the_target(protocol, users, domain, rng, targets):
    return protocol.maximal_reports(len(users), targets[:1], domain, rng)


def a_crowd(protocol, users, domain, rng, targets):
    return protocol.maximal_reports(3 * len(users), targets, domain, rng)


def a_multitude(protocol, users, domain, rng, targets):
    return protocol.maximal_reports(100 * len(users), targets, domain, rng)


def negated(protocol, users, domain, rng, targets):
    return -20 * protocol.encode(users, domain, rng)


def too_short(protocol, users, domain, rng, targets):
    return np.zeros(2, int)


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("protocol", ["grr", "oue", "sketch"])
def test_the_reference_gains(protocol, attack):
    given = {"protocol": protocol, "attack": attack, "attackers": 0.1, "epsilon": 2}
    found, _ = bench.measured_gains(200_000, 2, False, **given)
    assert found[:, 0].mean() == pytest.approx(
        bench.reference_gain(protocol, attack, 0.1, 2), abs=0.006
    )


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("name", KEY_VALUE)
def test_the_derived_gains_of_key_value_data(name, attack):
    given = KEY_VALUE[name] | {"attack": attack, "attackers": 0.04, "epsilon": 6}
    found, passes = bench.measured_gains(400_000, 1, True, **given)
    frequency, mean = bench.key_value_gains(passes, attack, 0.04)
    assert found[0, 0] == pytest.approx(frequency, abs=0.008)
    assert found[0, 1] == pytest.approx(mean, abs=0.08)


@pytest.mark.parametrize("protocol", LISTED)
@pytest.mark.parametrize("attack", ATTACKS)
def test_fake_reports_are_well_formed_so_no_screen_turns_them_away(protocol, attack):
    data = one_pair_each(40, True)
    given = SMALL | {"attackers": 0.5, "nodes": 40, "targets": "1,2,3,4", "attack": attack}
    info = run(data, protocol=protocol, aggregation="plain", **given).info
    assert (info["nodes_counted"], info["simulation"]["fake_users"]) == (info["nodes"], 20)


@ENGINES
@pytest.mark.parametrize("attack", ["maximal", own("all_for_the_target")])
def test_both_engines_send_the_attack_and_score_it_against_the_honest_users(engine, attack):
    given = SMALL | {"attackers": 0.25, "targets": "1", "attack": attack, "epsilon": "inf"}
    result = engine(one_pair_each(1000, True, np.array([1.0, 0.0])), **given)
    assert result.estimate.frequency == pytest.approx([0.75, 0.25])
    assert result.truth.frequency.tolist() == [1, 0]
    simulated = result.info["simulation"]
    assert (simulated["users"], simulated["fake_users"]) == (750, 250)
    assert simulated["gain_frequency"] == pytest.approx(0.25)
    assert simulated["gain_mean"] == pytest.approx(1, abs=0.02)
    assert "250 fake users gained 0.25 in frequency" in repr(result)


@pytest.mark.parametrize("users", [1000, 10**7], ids=["spelled out", "counted"])
def test_fake_users_fill_whole_nodes_and_part_of_one(users):
    given = Options.of(SMALL | {"attack": "input", "attackers": 0.25})
    simulation = Simulation(one_pair_each(users, False, np.full(10, 0.1)), given)
    fakes = simulation.fakes.node_sizes
    assert sorted(fakes / (users / 10)) == [0] * 7 + [0.5, 1, 1]
    shard = simulation.shard(range(1, 10, 2))
    for node in range(1, 10, 2):
        assert shard.holdings.users_at(node).total + fakes[node] == users / 10
        assert shard.site(node).fakes.total == fakes[node]


def test_a_pilot_and_the_rest_share_the_fake_users():
    given = SMALL | {"attack": "input", "protocol": "pckv", "users": 3000, "keys": 5}
    for engine in (shortcut.run, run):
        info = engine("linear", **given).info
        assert (info["pilot"], info["users"], info["simulation"]["fake_users"]) == (True, 3000, 300)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"attack": None}, "needs all three"),
        ({"targets": None}, "needs all three"),
        ({"attack": "best"}, "choose random, input, maximal or module:Name"),
        ({"attack": "nowhere:attack"}, "cannot load"),
        ({"attack": "math:pi"}, "not a function"),
        ({"attack": own("too_short")}, r"must return \d+ integers"),
        ({"targets": "1,eleven"}, "'eleven' is not in the domain"),
        ({"protocol": "sweep_parts:Histogram"}, "Histogram does not define the reports"),
    ],
)
def test_an_attack_that_cannot_run_is_refused_and_not_taken_for_dropouts(given, said):
    with pytest.raises(InputError, match=said):
        run("linear", users=100, keys=5, **SMALL | {"attack": "maximal"} | given)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"statistic": "total"}, "cannot be simulated with --by or --statistic"),
        ({"by": "region", "groups": "x,y"}, "cannot be simulated with --by or --statistic"),
        ({"domain": "discover"}, "needs a list of items"),
    ],
)
def test_an_attack_is_on_frequencies_and_means_of_listed_items(given, said):
    rows = {"item": ["1", "2"] * 50, "region": ["x"] * 100, "user": list(range(100))}
    with pytest.raises(InputError, match=said):
        run(rows, **SMALL | {"attack": "input", "domain": "data"} | given)


def test_a_target_may_hold_a_comma():
    rows = {"item": ["a", "b, c"] * 50}
    given = SMALL | {"attack": "maximal", "targets": '"b, c", a', "epsilon": "inf"}
    assert shortcut.run(rows, **given).info["simulation"]["gain_frequency"] == pytest.approx(0.1)


@pytest.mark.parametrize(("trials", "share"), [(5, 0.5), (40, 0.01), (3000, 0.3), (10**7, 1e-6)])
def test_the_binomial_test_keeps_its_level_and_is_not_far_under_it(trials, share):
    hits = np.arange(min(trials, 1200) + 1)
    fails = np.array([implausible(count, trials, share, share, 0.1) for count in hits])
    assert 0.001 < stats.binom.pmf(hits[fails], trials, share).sum() <= 0.1


def test_honest_runs_are_not_marked_even_by_far_looser_checks():
    """Each check may fail with its chance, which at 1% a few hundred runs can hold it to."""
    loose = []
    questions = (each for seed in range(12) for each in bench.honest_questions(seed))
    for _, query in chain(bench.honest_runs(0), bench.honest_runs(1), questions):
        assert tampering.review(query, query.rounds) == []
        for ended in (past.sum for past in query.rounds if not past.failure):
            found = ended.protocol.violations(ended.total, ended.variance_inflation, 0.01)
            loose.append(any(found))
    assert len(loose) > 300
    assert np.mean(loose) < 0.02


def moved(protocol, total, change):
    """``change`` maps a cell, or the first of a sketch's part, to what is added to it."""
    total = total.copy()
    for cell, amount in change.items():
        total[protocol.parts[cell].start if isinstance(cell, str) else cell] += amount
    return total


@pytest.mark.parametrize(
    ("options", "change", "said"),
    [
        ({}, {0: -30_000}, "the number of users is below zero"),
        ({}, {"table": 30_000}, "a cell is larger than the number of users"),
        ({}, {"table": 500, "padding": -500}, "a count is far below zero"),
        ({}, {"table": 3000}, "the table holds more than its users can contribute"),
        ({}, {0: 3000}, "the table holds less than its users must contribute"),
        ({"rows": 2, "width": 10}, dict.fromkeys(range(3, 13), 4000), "the table holds more"),
        ({"protocol": "privkv"}, {1: 1}, "the reports do not add up"),
        ({"protocol": "privkv"}, {1: -2000, 2: 2000}, "a count is below zero"),
        ({"protocol": "privkv"}, {1: 400, 0: 400}, "the keys were not drawn at random"),
        ({"protocol": "privkv"}, {10: -1100, 20: 550, 30: 550}, "a key is shown more or less"),
        ({"protocol": "privkv"}, {20: 300, 30: -300}, "a key's signs agree"),
        (KEY_VALUE["pckv, unary"], {10: -1500}, "a key is shown more or less"),
        (KEY_VALUE["pckv, unary"], dict.fromkeys(range(1, 11), 300), "more or fewer keys"),
    ],
)
def test_each_check_sees_what_it_is_for(options, change, said):
    _, query = collected(one_pair_each(20_000, True), seed=1, node_users=10**4, **options)
    (past,) = query.rounds
    assert tampering.review(query, [past]) == []
    spoiled = replace(past, total=moved(past.config.protocol, past.total, change))
    assert said in tampering.review(query, [spoiled])[0]


def test_an_attack_too_thin_for_any_round_shows_in_all_together():
    given = {"attack": "maximal", "attackers": 0.01, "targets": "5", "protocol": "privkv"}
    info = shortcut.run(one_pair_each(50_000, True), nodes=5000, rounds=50, seed=1, **given).info
    assert "over all rounds, the keys were not drawn at random" in info["warnings"][0]


@ENGINES
@pytest.mark.parametrize("attack", ["a_crowd", "a_multitude"])
def test_under_masks_too_many_users_mark_the_result(engine, attack):
    given = SMALL | {"attack": own(attack), "rounds": 2, "nodes": 18, "attackers": 1 / 18}
    info = engine(one_pair_each(9000, False), **given | {"targets": "1"}).info
    assert info["tampered"]
    assert "more users than --node-users allows" in info["warnings"][0]


@ENGINES
@pytest.mark.parametrize("protocol", ["sketch", "privkv"])
def test_in_plain_mode_a_node_that_claims_too_many_is_left_out(engine, protocol):
    given = SMALL | {"attack": own("a_crowd"), "aggregation": "plain", "protocol": protocol}
    info = engine(one_pair_each(10_000, True, np.full(10, 0.1)), **given).info
    assert (info["nodes_counted"], info["simulation"]["fake_users"]) == (9, 0)
    assert not info["tampered"]
    assert "Round 1 left out 1 node that claimed more than the 1,000 users" in info["warnings"][0]


def test_in_plain_mode_a_large_cell_is_a_claim_too(tmp_path):
    given = SMALL | {"attack": "benchmarks.poisoning:stuffing", "aggregation": "plain"}
    run(one_pair_each(1000, False), tmp_path, **given | {"node_users": 1000})
    assert "left out 1 node" in decode(tmp_path).info["warnings"][0]


@ENGINES
def test_in_plain_mode_a_bound_that_is_too_low_is_named(engine):
    with pytest.raises(RoundFailedError, match="raise --node-users"):
        engine("linear", users=900, keys=5, nodes=3, node_users=5, aggregation="plain", seed=1)


def test_a_spoiled_pilot_does_not_size_the_rounds():
    given = SMALL | {"attack": own("negated"), "users": 20_000, "keys": 5, "rounds": 2}
    info = shortcut.run("linear", **given).info
    assert info["tampered"]
    assert "its sum was not used" in info["round_details"][0]["failure"]
    assert info["max_items"] == 5


def test_a_saved_run_is_marked_and_its_robust_reading_is_sound(tmp_path):
    given = SMALL | {"attack": "benchmarks.poisoning:stuffing", "attackers": 1 / 18}
    data = one_pair_each(18_000, False)
    usual = run(data, tmp_path, **given | {"nodes": 18, "rounds": 6})
    assert json.loads((tmp_path / "run.json").read_text())["tampered"] is True
    assert repr(usual).count("Warning: These results were tampered with") == 1
    assert usual.info["simulation"]["error"]["max_error"] > 0.1
    robust = decode(tmp_path, estimator="robust")
    (spoiled,) = robust.info["rounds_left_out"]
    assert robust.estimate.frequency == pytest.approx(bench.FREQUENCY, abs=0.015)
    assert robust.estimate.low is not None
    marks = [decode(tmp_path, round=n).info["tampered"] for n in range(1, 7)]
    assert marks == [n == spoiled for n in range(1, 7)]


@pytest.mark.parametrize("protocol", ["sketch", "privkvm", "pckv", "oue"])
def test_the_robust_reading_survives_spoiled_rounds_that_pass_every_check(protocol):
    given = {"protocol": protocol, "epsilon": 4, "nodes": 36, "rounds": 12, "seed": 2}
    given |= {"attack": "input", "attackers": 3 / 36, "targets": "9"}
    simulation, query = collected(one_pair_each(180_000, True), **given)
    usual, robust = (shortcut.read(simulation, query, name).info for name in (None, "robust"))
    assert not usual["tampered"]
    assert usual["simulation"]["gain_frequency"] > 0.06
    assert abs(robust["simulation"]["gain_frequency"]) < 0.015
    fakes = simulation.fakes.node_sizes
    assert robust["rounds_left_out"] == [c + 1 for c in range(12) if fakes[query.cohorts[c]].any()]


def test_the_robust_reading_of_honest_rounds_is_the_default_one():
    simulation, query = collected(one_pair_each(50_000, True), rounds=10, protocol="pckv", seed=1)
    usual, robust = (shortcut.read(simulation, query, name) for name in (None, "robust"))
    assert robust.table() == usual.table()
    assert (robust.info["rounds_left_out"], robust.info["warnings"]) == ([], [])


@pytest.mark.parametrize("question", [{"by": "region", "groups": "0,1"}, {"domain": "discover"}])
def test_the_robust_reading_serves_breakdowns_and_discovery(question):
    user = np.arange(6000)
    rows = {"user": user, "region": user % 2, "item": np.where(user % 3, "no", "yes")}
    given = {"epsilon": 20, "nodes": 18, "rounds": 6, "seed": 1, "max_items": 1}
    given |= {"max_length": 4, "cells": 8192} if "domain" in question else {}
    simulation, query = collected(rows, **given, **question)
    past = query.rounds[-1]
    query.rounds[-1] = replace(past, total=moved(past.config.protocol, past.total, {"table": 2000}))
    info = shortcut.read(simulation, query, "robust").info
    assert info["tampered"]
    assert 6 in info["rounds_left_out"]
    assert info["simulation"]["error"]["max_error"] < 0.03


def test_the_robust_reading_says_what_it_cannot_do():
    data = one_pair_each(5000, False)
    said = shortcut.run(data, estimator="robust", rounds=2, seed=1).info["warnings"]
    assert "5 rounds that pass" in said[0]
    with pytest.raises(RoundFailedError, match="every round was tampered with"):
        shortcut.run(data, estimator="robust", attack=own("negated"), **SMALL)


def test_enforced_sampling_leaves_a_fake_user_one_answer():
    given = {"protocol": "privkv", "epsilon": 1, "attackers": 0.2}
    attack = "fedfreq_simulations.studies.attacks:enforced_sampling"
    found, _ = bench.measured_gains(1_000_000, 1, False, attack=attack, **given)
    each = math.e / (math.e - 1) - bench.FREQUENCY[list(bench.TARGETS)]
    assert found[0, 0] == pytest.approx(0.2 * each.sum(), abs=0.015)
