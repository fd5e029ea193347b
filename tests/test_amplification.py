"""The central epsilon of local reports under masks."""

import math

import numpy as np
import pytest
from scipy import stats

from fedfreq.privacy.amplification import amplified_epsilon
from fedfreq.privacy.guarantee import Guarantee
from fedfreq_simulations import shortcut

PETS = {"item": ["cat"] * 15_000 + ["dog"] * 5000}


def info(data=PETS, **options):
    return shortcut.run(data, **{"protocol": "oue", "nodes": 20, "epsilon": 2} | options).info


def hockey_stick(first, second, epsilon):
    return (first - math.exp(epsilon) * second).clip(0).sum()


def test_the_reference_figure():
    """apple/ml-shuffling-amplification brackets it so."""
    assert 0.168 < amplified_epsilon(4.0, 100_000, 1e-6) < 0.173


@pytest.mark.parametrize(("local", "users", "delta"), [(1.0, 60, 1e-3), (2.0, 300, 1e-6)])
def test_it_is_the_epsilon_of_the_clones(local, users, delta):
    clones, side = np.ogrid[:users, : users + 1]
    weight, own = stats.binom.pmf(clones, users - 1, math.exp(-local)), 1 / (1 + math.exp(-local))
    joined, apart = (weight * stats.binom.pmf(side - step, clones, 0.5) for step in (1, 0))
    pair = own * joined + (1 - own) * apart, (1 - own) * joined + own * apart
    found = amplified_epsilon(local, users, delta)
    assert hockey_stick(*pair, found) <= delta < hockey_stick(*pair, 0.999 * found)


@pytest.mark.parametrize("ones", [0, 1, 500, 1999])
def test_a_sum_of_randomised_responses_keeps_it(ones):
    users, flip = 2000, 1 / (1 + math.exp(2))
    counts = np.arange(users)
    others = np.convolve(
        stats.binom.pmf(counts, ones, 1 - flip), stats.binom.pmf(counts, users - 1 - ones, flip)
    )
    yes, no = np.convolve(others, [flip, 1 - flip]), np.convolve(others, [1 - flip, flip])
    found = amplified_epsilon(2.0, users, 1e-6)
    assert max(hockey_stick(yes, no, found), hockey_stick(no, yes, found)) <= 1e-6


def test_only_the_honest_nodes_of_one_round_count():
    assert info()["amplified_users"] == 19_000
    assert info(colluders=0.3)["amplified_users"] == 14_000
    assert info(node_users=5000)["amplified_users"] == 15_000
    found = info(rounds=2)
    assert (found["epsilon"], found["delta"], found["amplified_users"]) == (2, 0, 9000)
    assert found["amplified_epsilon"] == amplified_epsilon(2.0, 9000, 1e-6)
    words = Guarantee.from_json(found).terms()["Amplified"]
    assert words == found["guarantee"]["amplified"]
    assert "at least 9,000 users" in words


@pytest.mark.parametrize(
    "options",
    [
        {"aggregation": "plain"},
        {"trust_mode": "whole-noise"},
        {"protocol": "sketch", "domain": "data"},
        {"epsilon": "inf"},
        {"nodes": 100, "neighbours": 2},
        {"node_users": 20_000},
    ],
)
def test_nothing_is_claimed_without_sound_masks_and_other_users(options):
    found = info(**options)
    assert found["amplified_epsilon"] is None
    assert "amplified" not in found["guarantee"]


@pytest.mark.parametrize("protocol", ["privkv", "pckv"])
def test_key_value_protocols_are_amplified_and_a_pilot_counts_as_a_round(protocol):
    found = info("linear", protocol=protocol, users=20_000, keys=10)
    assert found["amplified_users"] < (2500 if found["pilot"] else 20_000)
    expected = amplified_epsilon(2.0, found["amplified_users"], 1e-6)
    assert found["amplified_epsilon"] == pytest.approx(expected, rel=1e-4)


def test_passes_over_the_same_users_add_up():
    found = info("linear", protocol="privkvm", users=20_000, keys=10)
    passes = len(found["round_details"])
    assert passes > 1
    assert found["amplified_epsilon"] > amplified_epsilon(2 / passes, 19_000, 1e-6 / passes) * 2
