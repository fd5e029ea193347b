"""The sketch's intervals on populations made to break them, and its error beside a curator's."""

import numpy as np
import pytest
from fleets import DeployedGrid, hospitals

from benchmarks import curator
from benchmarks.intervals import measure
from benchmarks.populations import POPULATIONS, Group, dataset, zipf
from fedfreq.errors import InputError, TargetMissedError
from fedfreq.options import Options
from fedfreq.protocols.bounding import TOPS
from fedfreq.protocols.histogram import Histogram
from fedfreq.protocols.tails import Tails, detected, ranked
from fedfreq.results import text
from fedfreq.simulation.model import Simulation
from fedfreq_simulations import run, shortcut
from fedfreq_strategies import FedFreq, decode

HEAVY = POPULATIONS["150 of 15,000 draw 100"]


@pytest.mark.parametrize("max_items", [None, 2])
@pytest.mark.parametrize("name", POPULATIONS)
def test_intervals_hold_and_the_estimate_is_never_far_worse_than_the_median(name, max_items):
    groups = POPULATIONS[name]
    found = measure(groups, 4 if len(groups[0].weights) > 20 else 20, True, max_items=max_items)
    assert min(found["held"], found["mean_held"]) >= 0.9
    assert found["unheld"] >= 0.95
    assert found["error"] <= 2
    assert found["width"] <= 8


@pytest.mark.parametrize("name", ["250 of 5,000 draw 50 rare items", "1,000 with one item"])
def test_the_same_without_values(name):
    found = measure(POPULATIONS[name], 10, False, max_items=4)
    assert (found["held"] >= 0.9, found["range_held"] >= 0.9) == (True, True)
    assert found["error"] <= 2


def test_items_that_the_prior_does_not_expect_keep_their_intervals():
    found = measure(
        [Group(600, 1, 1.0 * (np.arange(2000) < 20))], 10, False, max_items=2, epsilon=0.3
    )
    assert found["held"] >= 0.9
    assert found["error"] <= 2


@pytest.mark.parametrize(
    ("case", "target"), [*zip(curator.CASES.values(), (1.25, 1.5, 1.5, 1.3), strict=True)]
)
def test_close_to_a_trusted_curator(case, target):
    data = dataset([case[0]], np.random.default_rng(0))
    truth = np.bincount(data.users.item)
    top = np.argsort(-truth)[:50]
    runs = [shortcut.run(data, nodes=100, seed=seed, **case[1]).estimate for seed in range(40)]
    errors = [(each.frequency * each.users - truth)[top] for each in runs]
    assert curator.rms(errors) / curator.curator(data.users, top)[0] <= target


@pytest.mark.parametrize(
    ("options", "items", "holders"),
    [
        ({}, 300, 60),
        ({"statistic": "total"}, 300, 60),
        ({"protocol": "pgr", "epsilon": 6}, 300, 200),
        ({"protocol": "pckv", "epsilon": 4}, 50, 1000),
    ],
)
def test_the_highest_of_many_equal_items_keep_their_intervals(options, items, holders):
    users = np.arange(items * holders)
    rows = {"user": users, "item": users % items}
    low, true = ("total_low", holders) if "statistic" in options else ("low", 1 / items)
    results = (run(rows, domain=range(items), nodes=3, seed=s, **options) for s in range(20))
    assert np.mean([result.to_pandas()[low][:5] <= true + 1e-9 for result in results]) >= 0.9


def test_an_item_without_rivals_keeps_its_lower_end():
    measured = np.array([100.0, 50, 20, 20, 20, 19, 19, 19, 0])
    low = (measured - 1.96).clip(0)
    lowered = ranked(low, measured, np.ones(9))
    assert lowered[[0, 1, 5, 8]].tolist() == low[[0, 1, 5, 8]].tolist()
    assert lowered[2] == pytest.approx(20 - 2.154, abs=0.01)  # a chance of 2.5% x 5/8


def test_means_hold_for_items_that_heavy_tailed_noise_lifted():
    groups = [Group(3000, 1, np.ones(2000), rating=5)]
    assert measure(groups, 10, True, max_items=1)["mean_held"] >= 0.97


def test_without_noise_a_dense_table_with_values_is_exact():
    data = dataset([Group(500, 3, zipf(50))], np.random.default_rng(0), values=True)
    result = shortcut.run(data, epsilon="inf")
    for column in (result.estimate.frequency, result.estimate.low, result.estimate.high):
        assert column == pytest.approx(result.truth.frequency, abs=1e-12)


@pytest.mark.parametrize(("max_items", "buckets"), [(1, 1), (3, 4)])
def test_rounds_share_buckets_only_where_no_user_is_clipped(max_items, buckets):
    given = Options.of({"rounds": 4, "max_items": max_items, "width": 20})
    data = dataset([Group(500, 3)], np.random.default_rng(0))
    rounds = shortcut.collect(Simulation(data, given)).rounds
    assert len({past.config.protocol.bucket_salt for past in rounds}) == buckets


def test_a_bound_that_cuts_nobody_leaves_an_even_interval():
    data = dataset([Group(20_000, 5, zipf(50))], np.random.default_rng(0))
    found = shortcut.run(data, max_items=5, seed=0).estimate
    assert (found.high - found.frequency)[0] < 1.5 * (found.frequency - found.low)[0] < 0.003


def test_the_chosen_bound_is_steady_on_few_users():
    data = dataset(
        [Group(2000, lambda rng, n: rng.zipf(2.2, n).clip(1, 400))], np.random.default_rng(0)
    )
    for epsilon, allowed in ((0.15, {1, 2, 3}), (1, {2, 3, 4, 6, 8})):
        runs = [shortcut.run(data, epsilon=epsilon, nodes=10, seed=seed) for seed in range(20)]
        assert {each.info["max_items"] for each in runs} <= allowed


def test_a_target_that_heavy_users_rule_out_is_refused_and_the_sums_are_kept(tmp_path):
    for seed in range(3):
        with pytest.raises(InputError, match=r"--target-error 0\.005") as refusal:
            run(
                dataset(HEAVY, np.random.default_rng(seed)),
                tmp_path / str(seed),
                target_error=0.005,
                nodes=3,
                seed=seed,
            )
        if isinstance(refusal.value, TargetMissedError):
            again = decode(tmp_path / str(seed))
            assert again.table() == refusal.value.result.table()
            assert "is not assured" in str(again)


def test_a_target_on_a_small_domain_is_met():
    data = dataset([Group(15_000, 1)], np.random.default_rng(0))
    runs = [shortcut.run(data, target_error=0.002, seed=seed).info for seed in range(4)]
    assert max(info["simulation"]["error"]["max_error"] for info in runs) <= 0.002


def test_a_simulation_warns_only_of_what_a_deployment_would_see():
    info = shortcut.run(dataset(HEAVY, np.random.default_rng(0)), max_items=1, seed=0).info
    assert info["simulation"]["pairs_left_out"] > 0.3
    assert text.warnings(info) == text.warnings(
        {k: v for k, v in info.items() if k != "simulation"}
    )


@pytest.mark.parametrize("width", [None, 5])
def test_values_that_one_node_cannot_read_still_count(tmp_path, width):
    configs = hospitals(tmp_path)
    for node, value in enumerate(("4", "4", "4", "4 mg")):
        rows = "".join(f"{user},a,{value}\n" for user in range(5000))
        (tmp_path / f"node{node}.csv").write_text("user,item,value\n" + rows)
    items = ["a", *map(str, range(30))]
    strategy = FedFreq(items, value_range=(0, 5), nodes=4, max_items=1, width=width)
    result = strategy.start(DeployedGrid(configs))
    first = result.table(1).to_pylist()[0]
    assert (first["item"], first["detected"]) == ("a", True)
    assert (first["frequency"], first["mean"]) == (
        pytest.approx(1, abs=0.02),
        pytest.approx(4, abs=0.08),
    )
    assert result.info["missing_share"] == pytest.approx(0.25, abs=0.1)
    assert "no usable value" in str(result)


@pytest.mark.parametrize("options", [{}, {"rows": 3, "width": 200}, {"rows": 1, "width": 900}])
def test_few_of_the_detected_items_are_held_by_nobody(options):
    found = measure([Group(10_000, 1, zipf(8000, stop=200))], 12, False, max_items=1, **options)
    assert found["false"] <= 0.05
    result = shortcut.run(
        dataset([Group(10_000, 1, zipf(8000, stop=200))], np.random.default_rng(0)), seed=0
    )
    assert result.estimate.detected[:50].all()


def test_the_step_up_rule():
    assert detected(np.array([0.02, 0.9, 0.001, 0.014])).tolist() == [True, False, True, True]
    assert not detected(np.array([0.02, 0.5])).any()


def test_tails_follow_the_laplace_distribution():
    score = np.array([0.5, 2, 5, 9])
    assert Tails(3).above(score) == pytest.approx(np.exp(-score * 2**0.5) / 2, rel=0.15)
    assert Tails().score(0.025) == pytest.approx(1.96, abs=1e-3)


def test_noise_in_a_histogram_is_rarely_taken_for_large_users_and_real_ones_are_seen():
    noise = np.random.default_rng(0).laplace(0, 2**-0.5, (1000, len(TOPS)))
    seen = [Histogram(TOPS, each + 100 * (TOPS == 1), 1).denoised().users for each in noise]
    assert np.mean([users[3:].any() for users in seen]) < 0.005
    spread = [Histogram(TOPS, each + 4 * (np.abs(TOPS - 40) < 25), 1).denoised() for each in noise]
    assert np.mean([each.users[3:].any() for each in spread]) > 0.9
