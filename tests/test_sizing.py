"""The pilot, and the size and bound that follow from it."""

import math
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.options import Options
from fedfreq.privacy.noise import draw as noise
from fedfreq.protocols.base import PILOT, RoundSum, Setting
from fedfreq.protocols.sketch import design, pilot, published
from fedfreq.protocols.sketch.bayes import bayes
from fedfreq.protocols.sketch.forecast import Forecast, Schedule
from fedfreq.protocols.sketch.protocol import Sketch
from fedfreq.protocols.workload import Workload
from fedfreq.users import Users

ITEMS = 8000
RANK = np.arange(1.0, ITEMS + 1)
LONG = np.arange(1.0, 40_001)  # too many items for one cell each
SHAPES = {
    "zipf": 1 / RANK,
    "flat": RANK**-0.4,
    "steep": RANK**-2,
    "even": 1.0 * (RANK <= 200),
    "single": 1.0 * (RANK == 1),
}


@cache
def domain(items=ITEMS, values=False):
    return Domain.of(range(items), (0, 1) if values else None)


def setting(items=ITEMS, values=False, single=True, cohorts=1, salt=0, everyone=False, **options):
    return Setting(
        Options.of(options).for_protocol(),
        domain(items, values),
        cohorts,
        salt,
        1.2,
        single,
        everyone,
    )


def draw(weights, sizes, rng):
    owner = np.repeat(np.arange(len(sizes)), sizes)
    items = rng.choice(len(weights), len(owner), p=weights / weights.sum())
    owner, item = np.divmod(np.unique(owner * len(weights) + items), len(weights))
    start = np.searchsorted(owner, np.arange(len(sizes) + 1))
    key, outside = np.arange(len(sizes), dtype=np.uint64), np.zeros(len(sizes), np.int64)
    return Users(
        key, start, item, outside, rng.uniform(-1, 1, len(item)), np.zeros(len(item), bool)
    )


def ask(setting, users, rng, past=(), stop=math.inf):
    """Run the rounds that follow ``past``, with a tenth of the users as the pilot, or all."""
    past, first = (
        list(past),
        len(users) // 10 * Sketch.wants_pilot(setting) * (not setting.pilot_asks_all),
    )
    edges = np.linspace(first, len(users), setting.cohorts + 1).astype(int)
    while len(past) < stop and (step := Sketch.next_round(setting, past)):
        span = (
            (0, first or len(users))
            if step.cohort == PILOT
            else edges[step.cohort : step.cohort + 2]
        )
        total = step.protocol.encode(users.between(*span), setting.domain, rng)
        if (variance := step.protocol.noise()) is not None:
            total = total + noise(
                variance, step.protocol.dispersion, setting.variance_inflation, rng
            )
        past.append(RoundSum(step.protocol, step.cohort, total, setting.variance_inflation))
    return past


def query(weights, sizes, seed=0, **options):
    """The sums, and the largest error."""
    rng = np.random.default_rng(seed)
    users = draw(weights, sizes, rng)
    given = setting(len(weights), salt=seed, **options)
    sums = ask(given, users, rng)
    truth = np.bincount(users.item, minlength=len(weights)) / len(users)
    found = bayes(sums[given.pilot_asks_all :], given.domain, None, given.options.target_error)
    return sums, np.abs(found.frequency - truth).max()


def one_each(users):
    return np.ones(users, int)


def cells(sums):
    return sums[-1].protocol.rows * sums[-1].protocol.width


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({"items": 20_000}, True),
        ({"items": 20_000, "rows": 3}, True),
        ({}, False),
        ({"epsilon": "inf"}, True),
        ({"width": 100}, False),
        ({"width": 100, "single": False}, True),
        ({"width": 100, "single": False, "max_items": 3}, False),
        ({"items": 300}, False),
        ({"items": 300, "target_error": 0.01}, True),
        ({"items": 300, "single": False}, True),
        ({"items": 300, "single": False, "max_items": 3}, False),
        ({"single": False, "epsilon": "inf"}, False),
    ],
)
def test_a_pilot_runs_only_when_something_is_open(given, wanted):
    assert Sketch.wants_pilot(setting(**given)) == wanted
    assert Sketch.next_round(setting(**given), []).cohort == (PILOT if wanted else 0)


def test_given_sizes_are_kept():
    sketch = Sketch.next_round(setting(width=100), []).protocol
    assert (sketch.rows, sketch.width) == (design.Design.default_rows, 100)
    assert Sketch.next_round(setting(width=100, estimator="median"), []).protocol.rows == 5
    assert Sketch.next_round(setting(items=300), []).protocol.dense
    assert query(LONG**-2, one_each(5000), rows=4)[0][-1].protocol.rows == 4


@pytest.mark.parametrize(
    ("hashes", "buckets", "signs"), [("shared", 1, 1), ("hybrid", 1, 4), ("fresh", 4, 4)]
)
def test_later_rounds_copy_the_first(hashes, buckets, signs, monkeypatch):
    rng, given = np.random.default_rng(0), setting(len(LONG), cohorts=4, hashes=hashes)
    users = draw(SHAPES["zipf"], one_each(5000), rng)
    past = ask(given, users, rng, stop=2)
    assert Sketch.next_round(given, past[:1]).protocol == past[1].protocol
    monkeypatch.delattr(pilot, "read")
    main = [s.protocol for s in ask(given, users, rng, past)[1:]]
    assert len({replace(p, bucket_salt=0, sign_salt=0) for p in main}) == 1
    assert len({p.bucket_salt for p in main}) == buckets
    assert len({p.sign_salt for p in main}) == signs


@pytest.mark.parametrize("adjacency", ["add-remove", "replace"])
def test_every_round_stays_within_the_budget(adjacency):
    sizes = np.full(20_000, 3)
    sums, _ = query(SHAPES["zipf"], sizes, single=False, values=True, adjacency=adjacency)
    assert [s.cohort for s in sums] == [PILOT, 0]
    for s in sums:
        assert 0.99 < s.protocol.cost(1e-6, adjacency).epsilon <= 1


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        *((shape, {"epsilon": "inf", "target_error": 0.002}) for shape in SHAPES),
        ("zipf", {"target_error": 0.005, "everyone": True}),
        ("even", {"epsilon": "inf", "target_error": 0.002, "everyone": True}),
        ("flat", {"target_error": 0.005, "cohorts": 2}),
    ],
)
def test_a_target_is_met_by_a_small_sketch(shape, options):
    runs = [query(SHAPES[shape], one_each(10_000), seed, **options) for seed in range(5)]
    assert sum(error <= options["target_error"] for _, error in runs) >= 4
    assert max(cells(sums) for sums, _ in runs) < ITEMS / 2


def test_a_target_of_one_count_among_many_like_counts_gets_rows_that_tell_them_apart():
    sums, error = query(1.0 * (LONG <= 2000), one_each(150_000), cohorts=3, target_error=0.0005)
    assert sums[-1].protocol.rows >= 5
    assert error <= 0.0005


def test_hedging_lowers_the_largest_error_at_little_cost_in_the_others():
    errors = []
    for seed in range(6):
        rng, sketch = np.random.default_rng(seed), Sketch(len(LONG), 11, 150, bucket_salt=seed)
        users, listed = draw(1 / LONG, one_each(10_000), rng), domain(len(LONG))
        sums = [RoundSum(sketch, 0, sketch.encode(users, listed, rng))]
        plain, hedged, loose = (bayes(sums, listed, None, t) for t in (None, 0.0012, 0.1))
        assert np.array_equal(loose.frequency, plain.frequency)
        assert (hedged.low <= hedged.frequency).all()
        assert (hedged.frequency <= hedged.high).all()
        truth = np.bincount(users.item, minlength=len(LONG)) / len(users)
        errors.append([plain.frequency - truth, hedged.frequency - truth])
    largest, squared = np.abs(errors).max(axis=2).mean(axis=0), np.square(errors).mean(axis=(0, 2))
    assert largest[1] < 0.96 * largest[0]
    assert squared[1] < 1.2 * squared[0]


def test_only_estimates_that_will_be_hedged_are_sized_for_it():
    rng = np.random.default_rng(0)
    given = setting(len(LONG), everyone=True, epsilon="inf", target_error=0.001)
    past = ask(given, draw(1 / LONG, one_each(15_000), rng), rng, stop=1)
    hedged, plain = (
        Sketch.next_round(replace(given, measured=measured), past).protocol
        for measured in (False, True)
    )
    assert (hedged.rows, plain.rows) == (11, 7)
    assert hedged.length < 0.9 * plain.length


def test_a_breakdown_weighs_only_a_groups_part_of_the_loss():
    size = np.arange(1.0, 60)
    workload = Workload.of(20_000, np.full(1, 1 / 300), np.full(1, 300), size, 0.25 * 0.8**size)
    sizer = design.Design(Sketch, setting(300, single=False)).sizer(workload)
    assert replace(sizer, group_share=0.1).best_bound() < sizer.best_bound()


def test_easy_data_gets_a_smaller_sketch():
    easy, hard = (
        cells(query(SHAPES[shape], one_each(10_000), epsilon="inf", target_error=0.001)[0])
        for shape in ("steep", "zipf")
    )
    assert 3 * easy < hard


def test_an_unreachable_target_is_refused_after_the_pilot_and_its_offer_holds():
    rng, strict = np.random.default_rng(0), setting(target_error=0.0005)
    users = draw(SHAPES["zipf"], one_each(10_000), rng)
    past = ask(strict, users, rng, stop=1)
    with pytest.raises(InputError, match=r"out of reach.*larger --epsilon") as refusal:
        Sketch.next_round(strict, past)
    offer = float(re.search(r"--resume --target-error ([\d.]+)", str(refusal.value))[1])
    sums = ask(setting(target_error=offer), users, rng, past)
    truth = np.bincount(users.item, minlength=ITEMS) / len(users)
    assert offer / 3 < np.abs(bayes(sums, domain()).frequency - truth).max() <= offer


def test_a_bound_that_rules_out_the_target_is_named():
    with pytest.raises(InputError, match="larger --max-items"):
        query(1 / RANK[:50], np.full(50_000, 8), single=False, max_items=2, target_error=0.005)


def test_nothing_is_promised_when_the_noise_hides_the_sizes():
    sizes = np.random.default_rng(0).geometric(0.01, 300)
    with pytest.raises(InputError, match="too few users"):
        query(SHAPES["zipf"], sizes, single=False, target_error=0.3)


def test_the_default_size_is_nearly_as_good_as_a_far_wider_table():
    runs = [query(LONG**-1.3, one_each(10_000), seed, everyone=True) for seed in range(5)]
    wide = [query(LONG**-1.3, one_each(10_000), seed, rows=3, width=13_000)[1] for seed in range(5)]
    # Collisions may add 35% to the noise of seven rows, which is 7 / 3 of the noise of three.
    assert np.mean([error for _, error in runs]) < math.sqrt(1.35 * 7 / 3) * np.mean(wide)
    assert max(cells(sums) for sums, _ in runs) <= 4000


def test_laplace_noise_gets_few_rows_and_no_noise_many():
    rows = [query(1 / LONG, one_each(10_000), epsilon=e)[0][-1].protocol.rows for e in (1, "inf")]
    assert rows == [3, 7]


def test_users_of_one_item_get_a_bound_of_one_and_their_pilot_counts():
    sums, _ = query(SHAPES["zipf"], one_each(10_000), single=False)
    assert [s.protocol.bound for s in sums] == [1, 1]


@pytest.mark.parametrize(("items", "values"), [(300, False), (20, True)])
def test_hospitals_need_no_options(items, values):
    sizes = 1 + np.random.default_rng(0).poisson(4, 100_000)
    sums, error = query(1 / RANK[:items], sizes, single=False, values=values)
    assert 8 <= sums[-1].protocol.bound <= 20
    assert error < 0.002


def test_the_bound_rises_with_the_budget():
    sizes = np.random.default_rng(0).geometric(0.2, 5000)
    low, high = (
        query(1 / RANK[:300], sizes, single=False, epsilon=epsilon)[0][-1].protocol.bound
        for epsilon in (0.3, 20)
    )
    assert low < high


def test_without_noise_nothing_is_lost():
    sizes = np.append(one_each(500), 3000)
    assert query(SHAPES["flat"], sizes, single=False, epsilon="inf")[1] < 1e-9


def test_without_noise_any_target_is_met_on_a_small_domain():
    assert query(1 / RANK[:500], one_each(2000), epsilon="inf", target_error=1e-9)[1] < 1e-9


def test_the_width_keeps_the_clip_small():
    sums, _ = query(SHAPES["zipf"], np.full(3000, 30), single=False, max_items=30, target_error=0.2)
    assert not sums[-1].protocol.dense
    assert 24 / (2 * sums[-1].protocol.width) < 0.02  # after repeats, a user holds about 25


def test_noise_that_hides_the_head_does_not_shrink_the_sketch():
    """Each of these items has 10 users in the pilot, under noise of deviation 7."""
    weights = 1.0 * (RANK <= 100)
    runs = [query(weights, one_each(10_000), seed, target_error=0.005) for seed in range(5)]
    assert all(error <= 0.005 for _, error in runs)


@pytest.mark.parametrize("epsilon", [0.01, 1, 50, "inf"])
@pytest.mark.parametrize("sizes", [[0] * 20, [1], [2] * 12])
@pytest.mark.parametrize("items", [1, 40_000])
def test_almost_no_users(epsilon, sizes, items):
    rng, given = np.random.default_rng(0), setting(items, True, False, epsilon=epsilon)
    sums = ask(given, draw(np.ones(items), np.array(sizes), rng), rng)
    assert sums[-1].cohort == 0
    assert cells(sums) < 10_000


def test_a_failed_pilot_leaves_a_bound_whose_loss_is_reported():
    rng, given = np.random.default_rng(0), setting(single=False)
    failed = RoundSum(Sketch.next_round(given, []).protocol, PILOT, np.zeros(0, np.int64))
    sums = ask(given, draw(SHAPES["flat"], np.full(3000, 16), rng), rng, [failed])
    assert sums[1].protocol.bound == design.FALLBACK_BOUND
    low, high = bayes(sums[1:], domain()).facts["pairs_left_out"]
    assert 0.3 < low < 0.5 < high


@pytest.mark.parametrize("shape", ["zipf", "flat", "steep"])
@pytest.mark.parametrize(("epsilon", "rounds"), [("inf", 1), (1, 3)])
def test_the_forecast_agrees_with_the_decoder(shape, epsilon, rounds):
    share, options = SHAPES[shape] / SHAPES[shape].sum(), {"epsilon": epsilon, "width": 40}
    runs = [query(share, one_each(20_000), seed, cohorts=rounds, **options) for seed in range(3)]
    workload = Workload.of(20_000, share, np.ones(ITEMS), np.ones(1), np.ones(1))
    sketch = runs[0][0][0].protocol
    predicted = Forecast(workload, Schedule(rounds, 1.2), sketch).largest_error(sketch)
    assert 1 / 1.5 < np.median([error for _, error in runs]) / predicted < 1.5


def test_the_median_is_sized_by_the_published_rule():
    rng = np.random.default_rng(0)
    given = setting(estimator="median", epsilon="inf", target_error=0.002)
    first, main = (s.protocol for s in ask(given, draw(SHAPES["zipf"], one_each(50_000), rng), rng))
    assert (first.rows, first.width, main.rows) == (8, 200, 5)
    ideal = published.instance_width(SHAPES["zipf"] / SHAPES["zipf"].sum(), 0.002)
    assert ideal / 2 < main.width < 2 * ideal


def test_the_published_rules():
    assert published.worst_case_width(0.01, 1000) == 400
    assert published.worst_case_width(0.01, 50) == 100
    assert published.instance_width([0.5, 0.1, 0.05, 0.05, 0.0], 0.1) == 5
    distribution = 0.2 * RANK**-1.3
    assert published.fit_power_law([0, *distribution[:20][::-1]]) == pytest.approx((0.2, 1.3))
    assert published.two_phase_width(distribution[:50], 0.001, ITEMS) == published.instance_width(
        distribution, 0.001
    )
    assert published.two_phase_width([1, 0, 0], 0.001, ITEMS) == 2
    with pytest.raises(InputError, match="above 0"):
        published.instance_width(distribution, 0)
