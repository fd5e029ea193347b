"""The local protocols' intervals on populations that are hard for them, and what they detect."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from fleets import told
from test_local_estimators import ask, covered, domain_of, read

from benchmarks.intervals import measure
from benchmarks.key_value import Sample, over_100_keys
from benchmarks.populations import POPULATIONS, Group, dataset, zipf
from fedfreq.protocols.base import RoundSum, Setting
from fedfreq.protocols.local.pckv import PCKV
from fedfreq.protocols.local.privkv import PrivKV
from fedfreq.protocols.local.privkvm import PrivKVM
from fedfreq.randomness import generator
from fedfreq.users import Users
from fedfreq_strategies.saved import load_query

PROTOCOLS = [PrivKV, PrivKVM, PCKV]


def sample(*groups):
    return Sample(dataset(list(groups), generator(0), values=True), 0)


def all_hold_the_first(size, value=0.6):
    return Users.one_item_each(np.zeros(size, np.int64), np.full(size, value))


def without_values(users, missing):
    return replace(users, value=np.where(missing, 0, users.value), missing=missing)


@pytest.mark.parametrize("name", [*list(POPULATIONS)[:8], "6,000 of 8,000 draw 30 rare items"])
def test_pckv_holds_the_truth_whoever_is_past_the_bound(name):
    wide, narrow = POPULATIONS[name], over_100_keys(POPULATIONS[name])
    cases = (narrow, 4, None), (narrow, 4, 1), (narrow, 1, 2), (wide, 1, None), (wide, 4, 4)
    found = [
        measure(groups, 2, True, protocol="pckv", nodes=3, epsilon=epsilon, max_items=bound)
        for groups, epsilon, bound in cases
    ]
    assert min(min(each["held"], each["mean_held"]) for each in found) >= 0.9
    assert max(each["error"] for each in found) < 2


@pytest.mark.parametrize("bound", [None, 1, 2, 4])
def test_pckv_is_not_merely_wide_where_the_bound_cuts_nothing(bound):
    trial, widths, errors = sample(Group(100_000, 1, zipf(100))), [], []
    keys = np.arange(20)
    for seed in range(5):
        users = trial.dataset.users
        found = read(ask(PCKV, users, domain_of(100), seed=seed, epsilon=4, max_items=bound))
        widths.append([(found.high - found.low)[keys], (found.mean_high - found.mean_low)[keys]])
        errors.append(trial.errors(found, keys))
    assert (np.mean(widths, axis=(0, 2)) < 8 * np.sqrt(np.mean(errors, axis=0))).all()


def test_the_intervals_allow_for_the_pilots_users():
    """Without noise, the users who told of no key are the only source of error."""
    trial = sample(Group(20_000, 1, zipf(100)))
    found = read(ask(PCKV, trial.dataset.users, domain_of(100), epsilon=math.inf))
    assert (found.users, found.facts["max_items"]) == (20_000, 1)
    assert covered(trial.frequency, found.low, found.high) >= 0.9


@pytest.mark.parametrize("epsilon", [0.15, 1])
def test_a_pilot_that_shows_little_keeps_the_bound_small(epsilon):
    users, domain = sample(Group(1400, 1), Group(600, 4)).dataset.users, domain_of(2000)
    runs = [ask(PCKV, users, domain, seed=seed, epsilon=epsilon) for seed in range(20)]
    assert {sums[-1].protocol.bound for sums in runs} <= {1, 2}


@pytest.mark.parametrize("cls", PROTOCOLS)
def test_intervals_reach_0_and_1(cls):
    users, domain = all_hold_the_first(4000), domain_of(2)
    runs = [read(ask(cls, users, domain, seed=seed)) for seed in range(100)]
    assert np.mean([found.low[1] == 0 for found in runs]) >= 0.95
    assert np.mean([found.high[0] == 1 for found in runs]) >= 0.95


@pytest.mark.parametrize("cls", PROTOCOLS)
def test_few_of_the_detected_keys_are_held_by_nobody(cls):
    users, false, empty = Users.one_item_each(np.arange(40_000) % 10, np.zeros(40_000)), [], []
    for seed in range(15):
        found = read(ask(cls, users, domain_of(60), seed=seed, epsilon=4))
        assert found.detected[:10].mean() >= 0.7
        false.append(found.detected[10:].sum() / found.detected.sum())
        empty.append(np.mean(found.low[10:] == 0))
    assert np.mean(false) <= 0.05
    assert np.mean(empty) >= 0.95


@pytest.mark.parametrize("cls", PROTOCOLS)
def test_rows_without_a_value_count_toward_the_frequency_alone(cls):
    users, held = without_values(all_hold_the_first(40_000), np.arange(40_000) % 4 == 0), []
    for seed in range(10):
        found = read(ask(cls, users, domain_of(2), seed=seed, epsilon=2))
        held.append([found.high[0] == 1, found.mean_low[0] <= 0.6 <= found.mean_high[0]])
        assert found.mean[0] == pytest.approx(0.6, abs=0.1)
        assert found.facts["missing_share"] == pytest.approx(0.25, abs=0.08)
        (warning,) = found.warnings
        assert "have no usable value" in warning
    assert np.mean(held, axis=0).min() >= 0.9


@pytest.mark.parametrize("cls", PROTOCOLS)
def test_the_missing_values_may_all_be_one_keys(cls):
    item = np.arange(40_000) % 4
    users = Users.one_item_each(item, np.full(len(item), -0.7))
    users = without_values(users, (item == 0) & (np.arange(len(item)) < 24_000))
    runs = [read(ask(cls, users, domain_of(4), seed=seed, epsilon=4)) for seed in range(40)]
    held = [(found.mean_low <= -0.7) & (found.mean_high >= -0.7) for found in runs]
    assert np.mean(held, axis=0).min() >= 0.9


@pytest.mark.parametrize("cls", PROTOCOLS)
def test_a_share_too_small_to_see_is_allowed_for_and_not_corrected(cls):
    users = without_values(all_hold_the_first(20_000, 0.9), np.arange(20_000) % 20 == 0)
    runs = [read(ask(cls, users, domain_of(1), seed=seed)) for seed in range(20)]
    assert np.mean([found.mean_low <= 0.9 <= found.mean_high for found in runs]) >= 0.9
    assert np.median([found.mean for found in runs]) == pytest.approx(0.9 * 0.95, abs=0.03)


@pytest.mark.parametrize("values", [True, False])
@pytest.mark.parametrize("cls", PROTOCOLS)
def test_rows_outside_the_domain_are_told_of(cls, values):
    users = replace(all_hold_the_first(40_000), outside=np.ones(40_000, np.int64))
    found = read(ask(cls, users, domain_of(2, values), epsilon=2), "mle")
    assert found.facts["outside_share"] == pytest.approx(0.5, abs=0.08)
    assert ("missing_share" in found.facts) == values
    (warning,) = found.warnings
    assert "outside the domain" in warning


@pytest.mark.parametrize("first", [PrivKV(3, 1, 1), PrivKVM(3, 1, 1), PCKV(3, 1.0, bound=2)])
def test_a_query_begun_without_the_side_question_goes_on_without_it(first):
    cls, domain = type(first), domain_of(3)
    total = first.encode(all_hold_the_first(500), domain, generator(0))
    setting = Setting(told(cls, **{"max_items": 2} if cls is PCKV else {}), domain, cohorts=2)
    assert cls.next_round(setting, [RoundSum(first, 0, total)]).protocol == first


def test_a_saved_privkvm_query_of_format_1_goes_on_with_its_next_pass(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "stored/format-1/privkvm", tmp_path / "run")
    last = load_query(folder).rounds[-1].config
    (folder / "rounds/round-00002.npz").unlink()
    assert load_query(folder).next_round().config.protocol == last.protocol


def test_a_saved_bound_that_was_never_measured_may_have_left_out_anything():
    query = load_query(Path(__file__).parent / "stored/format-1/pckv")
    found = read([past.sum for past in query.rounds])
    assert json.dumps(found.facts["pairs_left_out"]) == "[0.0, 1.0]"
