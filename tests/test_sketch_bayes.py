import math
from dataclasses import replace

import numpy as np
import pytest

from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.privacy.noise import draw as noise_draw
from fedfreq.protocols.base import PILOT, RoundSum
from fedfreq.protocols.sketch.bayes import bayes, decode
from fedfreq.protocols.sketch.median import median
from fedfreq.protocols.sketch.pooling import Measurements, Parts
from fedfreq.protocols.sketch.prior import Observations, Prior
from fedfreq.protocols.sketch.protocol import Sketch
from fedfreq.users import Users

ITEMS = 10_000
DOMAIN = Domain.of(range(ITEMS))
RANK = np.arange(1.0, ITEMS + 1)
SHAPES = {
    "zipf": 1 / RANK,
    "steep": RANK**-2,
    "uniform": np.ones(ITEMS),
    "flat": 1.0 * (RANK <= 60),
    "single": 1.0 * (RANK == 1),
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def draw(rng, users, weights=SHAPES["zipf"]):
    return Users.one_item_each(rng.choice(len(weights), users, p=weights / weights.sum()))


def holding(rng, sizes, weights):
    """Users who each draw ``sizes`` times."""
    owner = np.repeat(np.arange(len(sizes)), sizes)
    pairs = np.unique(owner * len(weights) + draw(rng, len(owner), weights).item)
    start = np.searchsorted(pairs // len(weights), np.arange(len(sizes) + 1))
    return Users(np.arange(len(sizes), dtype=np.uint64), start, pairs % len(weights), 0 * sizes)


def dense(domain, **fields):
    slots = len(domain) * (1 + 2 * domain.has_values)
    return Sketch(len(domain), 1, slots, dense=True, values=domain.has_values, **fields)


def summed(rng, sketch, users, cohort=0, epsilon=math.inf, domain=DOMAIN):
    sketch = sketch.noised(epsilon, 1e-6, "add-remove")
    total = sketch.encode(users, domain, rng)
    if (noise := sketch.noise()) is not None:
        total += noise_draw(noise, sketch.dispersion, 1, rng)
    return RoundSum(sketch, cohort, total)


def truth(*groups, items=ITEMS):
    return sum(np.bincount(g.item, minlength=items) for g in groups) / sum(map(len, groups))


def largest(estimate, true):
    return np.abs(estimate.frequency - true).max()


def coverage(estimate, true):
    top = np.argsort(-estimate.frequency)[:200]
    return ((estimate.low - 1e-12 <= true) & (true <= estimate.high + 1e-12))[top].mean()


def test_binned_posteriors_match_the_exact_sum(rng):
    prior = Prior.over_counts(3, 10_000)
    variance = rng.uniform(1, 50, 20_000)
    k = rng.choice(len(prior.weight), len(variance), p=prior.weight)
    measured = rng.normal(prior.centre[k], np.sqrt(prior.variance[k] + variance))
    total, gap = variance[:, None] + prior.variance, measured[:, None] - prior.centre
    weight = prior.weight * np.exp(-(gap**2) / (2 * total)) / np.sqrt(total)
    exact = np.average(prior.centre + gap * prior.variance / total, axis=1, weights=weight)
    mean, _ = Observations(measured, variance, prior).moments()
    assert (np.abs(mean - exact) / np.sqrt(variance)).max() < 0.2


def test_the_prior_is_learned_from_noisy_counts(rng):
    counts = np.repeat([0, 40], [4000, 1000])
    noisy = counts + rng.normal(0, 8, len(counts))
    prior = Observations(noisy, np.full(5000, 64.0), Prior.over_counts(8, 40_000)).learned(50).prior
    assert prior.weight[(prior.centre > 25) & (prior.centre < 55)].sum() == pytest.approx(0.2, 0.1)


def test_pooling_rounds_is_generalised_least_squares(rng):
    share, noise, scatter = np.array([0.1, 0.3, 0.6]), np.array([90.0, 4, 25]), 50.0
    measured = rng.normal(100 * share, 5)
    split = scatter * (np.diag(share) - np.outer(share, share))
    weights = np.linalg.solve(split + np.diag(noise), share)
    parts = Parts.of(share, scatter, Measurements(1 / noise, measured / noise))
    expected = weights @ measured / (weights @ share), 1 / (weights @ share)
    assert parts.whole().measurement() == pytest.approx(expected)
    own, _ = parts.given(parts.whole(), *expected, scatter)
    rest = split @ np.linalg.solve(split + np.diag(noise), measured - share * expected[0])
    assert own == pytest.approx(share * expected[0] + rest)


@pytest.mark.parametrize(("hashes", "gain"), [("shared", 5), ("fresh", 5), ("hybrid", 7)])
def test_far_better_than_the_median_over_unequal_cohorts(rng, hashes, gain):
    cohorts = [draw(rng, users) for users in (2000, 6000, 12_000)]
    sums = [
        summed(rng, Sketch(ITEMS, 5, 300, bucket_salt=bucket, sign_salt=sign), users, cohort)
        for cohort, users in enumerate(cohorts)
        for bucket, sign in [(cohort * (hashes == "fresh"), cohort * (hashes != "shared"))]
    ]
    estimate, true = bayes(sums, DOMAIN), truth(*cohorts)
    assert largest(estimate, true) < largest(median(sums, DOMAIN), true) / gain
    assert coverage(estimate, true) >= 0.9
    assert estimate.frequency.sum() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("epsilon", [math.inf, 1, 0.01])
@pytest.mark.parametrize("shape", SHAPES)
def test_sound_on_any_shape(rng, shape, epsilon):
    users = draw(rng, 20_000, SHAPES[shape])
    sums = [summed(rng, Sketch(ITEMS, 5, 300), users, epsilon=epsilon)]
    estimate, true = bayes(sums, DOMAIN), truth(users)
    assert largest(estimate, true) <= 1.1 * largest(median(sums, DOMAIN), true)
    assert coverage(estimate, true) >= 0.9


@pytest.mark.parametrize("sketch", [dense(DOMAIN), Sketch(ITEMS, 7, 1200)])
def test_exact_without_noise_given_room(rng, sketch):
    users = draw(rng, 15_000)
    estimate = bayes([summed(rng, sketch, users)], DOMAIN)
    for column in (estimate.frequency, estimate.low, estimate.high):
        assert column == pytest.approx(truth(users), abs=1e-12)


@pytest.mark.parametrize("salt", range(4))
def test_equal_counts_that_cancel_in_a_cell_are_found(rng, salt):
    users = Users.one_item_each(np.repeat(np.arange(30), 500))
    sums = [summed(rng, Sketch(ITEMS, 5, 500, bucket_salt=salt), users)]
    assert largest(bayes(sums, DOMAIN), truth(users)) < 1e-12


def test_hundreds_of_millions_of_users(rng):
    counts = rng.multinomial(350_000_000, RANK**-1.5 / np.sum(RANK**-1.5))
    sketch = Sketch(ITEMS, 5, 500)
    table = [np.bincount(b, s * counts, 500) for b, s in zip(*sketch.places(DOMAIN), strict=True)]
    sums = [RoundSum(sketch, 0, np.concatenate([[counts.sum(), 0, 0], *table]).astype(np.int64))]
    estimate, true = bayes(sums, DOMAIN), counts / counts.sum()
    assert largest(estimate, true) < largest(median(sums, DOMAIN), true) / 50
    assert coverage(estimate, true) >= 0.9


@pytest.mark.parametrize("epsilon", [math.inf, 0.01])
@pytest.mark.parametrize("items", [1, 3, 500])
@pytest.mark.parametrize("users", [0, 10])
def test_tiny_inputs_give_ordered_finite_answers(rng, users, items, epsilon):
    domain = Domain.of(range(items), (0, 1))
    batch = Users.one_item_each(np.zeros(users, np.int64), np.ones(users))
    for sketch in (dense(domain), Sketch(items, 1, 2, 2, values=True, sizes=True)):
        sums = [
            summed(rng, replace(sketch, sign_salt=c), batch, c, epsilon, domain) for c in (0, 1)
        ]
        e = bayes(sums, domain)
        assert ((e.low >= 0) & (e.low <= e.frequency) & (e.frequency <= e.high)).all()
        assert ((e.mean_low <= e.mean) & (e.mean <= e.mean_high) & (e.high <= 1)).all()


def test_a_table_far_too_small_does_not_invent_users(rng):
    users = draw(rng, 100_000, 1.0 * (RANK <= 30))
    estimate = bayes([summed(rng, Sketch(ITEMS, 2, 60), users, epsilon=1)], DOMAIN)
    assert estimate.frequency.sum() < 1.3


def test_the_order_of_the_domain_changes_nothing(rng):
    sums = [summed(rng, Sketch(ITEMS, 5, 200, sign_salt=c), draw(rng, 5000), c, 1) for c in (0, 1)]
    order = rng.permutation(ITEMS)
    one, other = bayes(sums, DOMAIN), bayes(sums, Domain.of(order))
    assert other.frequency == pytest.approx(one.frequency[order], rel=1e-9)
    assert other.high == pytest.approx(one.high[order], rel=1e-9)


@pytest.mark.parametrize("shape", ["zipf", "single"])
def test_rounds_with_nothing_in_common(rng, shape):
    cohorts = [draw(rng, 20_000, np.roll(SHAPES[shape], 1000 * c)) for c in range(6)]
    sums = [summed(rng, Sketch(ITEMS, 7, 200, sign_salt=c), u, c) for c, u in enumerate(cohorts)]
    estimate, true = bayes(sums, DOMAIN), truth(*cohorts)
    assert largest(estimate, true) <= largest(median(sums, DOMAIN), true) / 4 + 1e-12
    assert coverage(estimate, true) >= 0.9
    assert largest(bayes(sums, DOMAIN, only=2), truth(cohorts[2])) < 0.003


def test_other_rounds_help_to_read_one(rng):
    cohorts = [draw(rng, 20_000) for _ in range(5)]
    sums = [summed(rng, Sketch(ITEMS, 5, 150, sign_salt=c), u, c) for c, u in enumerate(cohorts)]
    helped, true = bayes(sums, DOMAIN, only=3), truth(cohorts[3])
    assert largest(helped, true) < 0.7 * largest(bayes(sums[3:4], DOMAIN), true)
    assert helped.users == 20_000
    assert coverage(helped, true) >= 0.9
    with pytest.raises(InputError, match="cohort 9 has no sum"):
        bayes(sums, DOMAIN, only=9)


def test_noise_in_many_small_cohorts_does_not_bias_the_counts(rng):
    domain, weights = Domain.of(range(200)), 1.0 * (np.arange(200) < 2)
    cohorts = [draw(rng, 40, weights) for _ in range(60)]
    sums = [
        summed(rng, Sketch(200, 5, 30, sign_salt=c), u, c, 1, domain) for c, u in enumerate(cohorts)
    ]
    assert decode(sums, domain).measured[:2].sum() == pytest.approx(2400, abs=150)


@pytest.mark.parametrize("epsilon", [math.inf, 1])
def test_a_pilot_counts_and_one_with_another_bound_is_extrapolated(rng, epsilon):
    first, rest = draw(rng, 20_000), draw(rng, 180_000)
    main, true = summed(rng, dense(DOMAIN), rest, 0, epsilon), truth(first, rest)
    errors = []
    for bound in (1, 2):
        pilot = summed(rng, Sketch(ITEMS, 2, 1024, bound), first, PILOT, epsilon)
        estimate = bayes([pilot, main], DOMAIN)
        assert estimate.users == pytest.approx(200_000, abs=150)
        assert coverage(estimate, true) >= 0.9
        errors.append(np.mean((estimate.frequency - true)[:50] ** 2))
    assert errors[0] < errors[1]


def test_users_outside_the_domain_stay_in_the_denominator(rng):
    inside = draw(rng, 5000)
    start = np.append(inside.start, np.full(15_000, 5000))
    outside = np.repeat([0, 1], [5000, 15_000])
    users = Users(np.arange(20_000, dtype=np.uint64), start, inside.item, outside)
    estimate = bayes([summed(rng, Sketch(ITEMS, 5, 300), users, epsilon=1)], DOMAIN)
    assert estimate.frequency.sum() == pytest.approx(0.25, abs=0.02)
    assert coverage(estimate, truth(users)) >= 0.9


def test_a_small_dense_table_sharpens_the_number_of_users(rng):
    domain, users = Domain.of(["yes", "no"]), draw(rng, 1000, np.array([0.7, 0.3]))
    true = truth(users, items=2)
    runs = [[summed(rng, dense(domain), users, 0, 1, domain)] for _ in range(60)]
    ours = [bayes(sums, domain) for sums in runs]
    counted = np.mean([abs(sums[0].total[0] - 1000) for sums in runs])
    assert np.mean([abs(each.users - 1000) for each in ours]) < min(3, counted / 10)
    assert np.mean([coverage(each, true) for each in ours]) >= 0.9


@pytest.mark.parametrize("width", [None, 300])
def test_means_borrow_from_other_items(rng, width):
    domain = Domain.of(range(2000), (-1, 1))
    item = draw(rng, 60_000, SHAPES["zipf"][:2000]).item
    value = np.clip(rng.normal(0.5, 0.1, 2000)[item] + rng.normal(0, 0.3, len(item)), -1, 1)
    sketch = Sketch(2000, 7, width, values=True) if width else dense(domain)
    sums = [summed(rng, sketch, Users.one_item_each(item, value), 0, 1, domain)]
    true = np.bincount(item, value)[:200] / np.bincount(item)[:200]
    estimate = bayes(sums, domain)
    errors = (estimate.mean[:200] - true) ** 2
    assert errors.mean() < np.mean((median(sums, domain).mean[:200] - true) ** 2) / 2
    assert errors[:30].mean() < true[:30].var() / 2
    assert np.mean((estimate.mean_low[:200] <= true) & (true <= estimate.mean_high[:200])) >= 0.9


@pytest.mark.parametrize("bound", [1, 4, 16])
@pytest.mark.parametrize(("least", "gain"), [(0, 1), (40, 3)])
def test_the_bound_is_corrected_as_far_as_the_sizes_prove_a_loss(rng, bound, least, gain):
    """Where there are small users, the frequent items may be theirs alone."""
    users = holding(rng, least + rng.geometric(1 / 20, 5000), SHAPES["zipf"])
    sums = [summed(rng, dense(DOMAIN, bound=bound, sizes=True), users)]
    estimate, true = bayes(sums, DOMAIN), truth(users)
    assert largest(estimate, true) <= largest(median(sums, DOMAIN), true) / gain
    assert coverage(estimate, true) >= 0.9


def test_a_bound_that_cuts_nobody_is_not_corrected(rng):
    item = (np.arange(5) + 5 * rng.integers(100, size=(1000, 1))).ravel()
    users = Users(np.arange(1000, dtype=np.uint64), 5 * np.arange(1001), item, np.zeros(1000, int))
    estimate = bayes([summed(rng, dense(DOMAIN, bound=5, sizes=True), users)], DOMAIN)
    assert estimate.frequency == pytest.approx(truth(users), abs=1e-12)


def test_sizes_hidden_by_noise_leave_the_intervals_open(rng):
    users = holding(rng, np.full(80, 300), SHAPES["zipf"])
    estimate = bayes([summed(rng, dense(DOMAIN, bound=4, sizes=True), users, epsilon=1)], DOMAIN)
    assert (estimate.high >= truth(users)).all()


def test_the_clip_is_undone(rng):
    domain = Domain.of(range(1000))
    users = holding(rng, np.full(3000, 60), RANK[:1000] ** -0.7)
    sums = [summed(rng, Sketch(1000, 7, 140, 64, sizes=True), users, domain=domain)]
    estimate, true = bayes(sums, domain), truth(users, items=1000)
    ours, theirs = (np.sum((e.frequency - true)[:20]) for e in (estimate, median(sums, domain)))
    assert abs(ours) < -theirs / 3
    assert coverage(estimate, true) >= 0.9
