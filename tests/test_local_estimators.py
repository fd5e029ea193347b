"""The local protocols from their rounds to their estimates."""

import math
from dataclasses import replace

import numpy as np
import pytest
from fleets import told

from fedfreq.data import builtin
from fedfreq.domain import Domain
from fedfreq.errors import RoundFailedError
from fedfreq.protocols.base import PILOT, RoundSum, Setting
from fedfreq.protocols.local import likelihood, pckv, privkv
from fedfreq.protocols.local.pckv import PCKV
from fedfreq.protocols.local.privkv import PrivKV, em_step, em_table
from fedfreq.protocols.local.privkvm import PrivKVM
from fedfreq.randomness import generator
from fedfreq.users import Users

FREQUENCY, MEAN = np.array([0.05, 0.3, 0.6, 0.9]), np.array([0.8, -0.5, 0.6, 0.0])
FORMS = [
    (PrivKV, {}),
    *[(PrivKVM, {"variant": variant}) for variant in ("real", "virtual", "adaptive")],
    *[(PCKV, {"variant": variant, "max_items": 4}) for variant in ("unary", "response")],
]


def domain_of(keys, values=True):
    return Domain.of(range(keys), (-1, 1) if values else None)


def ask(cls, users, domain, cohorts=1, fails=(), single_item=False, seed=0, **options):
    """The sums of a whole query. The rounds numbered in ``fails`` fail."""
    setting = Setting(told(cls, **options), domain, cohorts, single_item=single_item)
    pilot = len(users) // 10 if cls.wants_pilot(setting) else 0
    edges = [0, *np.linspace(pilot, len(users), cohorts + 1).astype(int)]
    past, rng = [], generator(seed)
    while asked := cls.next_round(setting, past):
        cohort = users.between(edges[asked.cohort + 1], edges[asked.cohort + 2])
        total = asked.protocol.encode(cohort, domain, rng)
        past.append(
            RoundSum(asked.protocol, asked.cohort, total[: 0 if len(past) in fails else None])
        )
    return past


def read(sums, estimator="bayes"):
    protocol = sums[0].protocol
    ended = [one for one in sums if not one.failed]
    return protocol.estimators()[estimator](ended, domain_of(protocol.domain_size))


def privkv_sums(frequency, mean, users, rng=None, **options):
    """The sum of any number of reports about keys: drawn, or without ``rng`` its expectation."""
    domain = domain_of(len(frequency))
    protocol = PrivKV.next_round(Setting(told(PrivKV, **options), domain), []).protocol
    states = np.stack((1 + mean, 1 - mean)) * frequency / 2, np.tile(1 - frequency, (2, 1)) / 2
    protocol = replace(protocol, side_share=0.0)
    plus, minus, absent = em_table(protocol).T @ np.vstack(states)
    chances = np.concatenate((absent, plus, minus)) / len(frequency)
    total = rng.multinomial(users, chances) if rng else np.rint(users * chances)
    return [RoundSum(protocol, 0, np.append(users, total).astype(np.int64))]


def covered(truth, low, high):
    return np.mean((low <= truth) & (truth <= high))


@pytest.fixture(scope="module")
def users():
    return builtin.synthetic_users(FREQUENCY, MEAN, 200_000, generator(0))


@pytest.mark.parametrize("epsilon", [4, math.inf])
@pytest.mark.parametrize(("cls", "options"), FORMS)
def test_every_form_finds_the_truth_and_counts_users_once(users, cls, options, epsilon):
    sums = ask(cls, users, domain_of(4), cohorts=3, epsilon=epsilon, **options)
    for name in cls.estimators():
        estimate = read(sums, name)
        assert estimate.users == len(users)
        assert estimate.frequency == pytest.approx(FREQUENCY, abs=0.02)
        assert estimate.mean[2:] == pytest.approx(MEAN[2:], abs=0.08)
        assert not estimate.warnings
    assert read(sums).mean == pytest.approx(MEAN, abs=0.15)


@pytest.mark.parametrize(("cls", "options"), FORMS)
def test_data_without_values_gives_frequencies_in_one_pass(users, cls, options):
    bare = replace(users, value=None, clipped=None)
    sums = ask(cls, bare, domain_of(4, values=False), epsilon=3, **options)
    assert len(sums) == 1
    for name in cls.estimators():
        estimate = read(sums, name)
        assert estimate.frequency == pytest.approx(FREQUENCY, abs=0.02)
        assert estimate.mean is estimate.mean_low is None


@pytest.mark.parametrize("size", [0, 1, 30])
@pytest.mark.parametrize("keys", [1, 4])
@pytest.mark.parametrize("epsilon", [0.001, 50, math.inf])
@pytest.mark.parametrize("cls", [PrivKV, PrivKVM, PCKV])
def test_next_to_no_data_still_gives_numbers_in_range(cls, epsilon, keys, size):
    few = Users.one_item_each(np.zeros(size, np.int64), np.ones(size))
    sums = ask(cls, few, domain_of(keys), epsilon=epsilon)
    for name in cls.estimators():
        estimate = read(sums, name)
        assert covered(estimate.frequency, 0, 1) == covered(estimate.mean, -1, 1) == 1
    estimate = read(sums)
    assert covered(estimate.frequency, estimate.low, estimate.high) == 1
    assert covered(estimate.mean, estimate.mean_low, estimate.mean_high) == 1


def test_privkv_finds_each_users_key_among_any_number_of_pairs():
    rng = generator(1)
    mixed = builtin.synthetic_users(rng.random(9) ** 2, None, 500, rng)
    assert mixed.sizes.min() == 0
    key = rng.integers(9, size=500)
    holders, pairs = privkv._find(mixed, key)
    assert pairs.tolist() == np.flatnonzero(mixed.item == key[mixed.owner]).tolist()
    assert holders.tolist() == mixed.owner[pairs].tolist()


def test_bayes_converges_where_the_published_estimators_do_not():
    sums = privkv_sums(FREQUENCY, MEAN, 10**12, epsilon=2, budget="paper")
    estimate = read(sums)
    assert estimate.frequency == pytest.approx(FREQUENCY, abs=1e-6)
    assert estimate.mean == pytest.approx(MEAN, abs=1e-4)
    assert (estimate.mean_high - estimate.mean_low).max() < 1e-3
    assert read(sums, "mle").mean[0] == pytest.approx(0.10, abs=0.005)
    assert read(sums, "em").mean[0] == pytest.approx(0.24, abs=0.01)


def test_bayes_resolves_tiny_frequencies():
    frequency = np.geomspace(1e-7, 0.1, 7)
    estimate = read(privkv_sums(frequency, np.zeros(7), 10**11, epsilon=20))
    assert estimate.frequency == pytest.approx(frequency, rel=0.02)


def test_bayes_beats_em_at_the_same_promise():
    frequency, mean = builtin.shape("power-law")
    errors, rng = [], generator(2)
    for budget, name in (("tight", "bayes"), ("paper", "em")):
        runs = [privkv_sums(frequency, mean, 100_000, rng, budget=budget) for _ in range(10)]
        found = [read(sums, name) for sums in runs]
        errors.append(
            np.mean(
                [[e.frequency - frequency, e.mean - mean] for e in found] ** np.array(2), (0, 2)
            )
        )
    assert (errors[1] / errors[0] > [1.6, 6]).all()


@pytest.mark.parametrize(("keys", "size"), [(4, 3000), (100, 100_000), (100, 10**9), (3000, 10**8)])
def test_intervals_hold_the_truth_and_are_no_wider_than_needed(keys, size):
    rng, shares = generator(3), []
    for _ in range(min(400 // keys + 1, 60)):
        frequency, mean = rng.beta(0.5, 1, keys), rng.beta(2, 1, keys) * 2 - 1
        found = read(privkv_sums(frequency, mean, size, rng, epsilon=2))
        shares.append(
            (
                covered(frequency, found.low, found.high),
                covered(mean, found.mean_low, found.mean_high),
            )
        )
        error = math.sqrt(privkv.frequency_variance(size, keys, 2))
        assert np.mean(found.high - found.low) < 5.5 * error
    assert np.mean(shares, axis=0).min() > 0.92


def test_intervals_reach_the_ends():
    frequency, mean = np.tile([0, 1, 0.5], 30), np.tile([0, -1, 1], 30)
    found = read(privkv_sums(frequency, mean, 10**8, generator(4), epsilon=2))
    assert covered(frequency, found.low, found.high) > 0.92
    assert covered(mean, found.mean_low, found.mean_high) > 0.92


@pytest.mark.parametrize("cls", [PrivKVM, PCKV])
def test_merging_alike_keys_barely_moves_an_estimate(cls, monkeypatch):
    rng = generator(5)
    item = rng.zipf(1.3, 300_000) % 600
    single = Users.one_item_each(item, np.cos(item))
    sums = ask(cls, single, domain_of(600), single_item=True, epsilon=4)
    merged = read(sums)
    monkeypatch.setattr(likelihood, "_FEW_KEYS", 600)
    apart = read(sums)
    assert (abs(merged.frequency - apart.frequency) < 0.1 * (apart.high - apart.low)).all()
    assert (abs(merged.mean - apart.mean) < 0.1 * (apart.mean_high - apart.mean_low)).all()


def test_without_noise_pckv_counts_exactly():
    item = generator(6).zipf(1.5, 5000) % 800
    single = Users.one_item_each(item)
    sums = ask(PCKV, single, domain_of(800, values=False), single_item=True, epsilon=math.inf)
    assert read(sums).frequency * 5000 == pytest.approx(np.bincount(item, minlength=800), abs=0.01)


def test_em_never_lowers_the_likelihood():
    table = em_table(PrivKV(1, 0.5, 0.5))
    shares, states = generator(7).dirichlet(np.ones(3), 200), np.full((200, 4), 0.25)
    fits = []
    for _ in range(300):
        fits.append((shares * np.log(states @ table)).sum(axis=1))
        states = em_step(states, shares, table)
    assert np.diff(fits, axis=0).min() > -1e-12
    assert (fits[-1] > fits[0]).all()
    assert states.sum(axis=1) == pytest.approx(1)


def test_pckv_mle_is_the_papers_linear_system():
    protocol, total = PCKV(2, 1.0, "unary", 2), np.array([10_000, 2100, 1760, 1900, 1990])
    a, b, p = 0.5, 2 / (math.e + 3), math.e / (math.e + 1)
    counts = total[1:].reshape(2, 2)
    frequency = 2 * (counts.sum(axis=0) / 10_000 - b) / (a - b)
    system = np.array([[p, 1 - p], [1 - p, p]]) * a - b / 2
    drew = 10_000 * frequency / 2
    plus, minus = np.linalg.solve(system, counts - 10_000 * b / 2).clip(1, drew)
    estimate = read([RoundSum(protocol, 0, total)], "mle")
    assert estimate.frequency == pytest.approx(frequency)
    assert estimate.mean == pytest.approx((plus - minus) / drew)


def test_privkvms_passes_take_the_dummy_values_out_of_the_mean(users):
    def error(**options):
        sums = ask(PrivKVM, users, domain_of(4), budget="paper", **options)
        return abs(read(sums, "mle").mean[1] - MEAN[1])

    assert error(epsilon=2, passes=1) > 0.2
    assert error(epsilon=2, passes=6, variant="virtual") < 0.06
    # The same first pass as above, so what is left is the work of the later ones.
    first = ask(PrivKVM, users, domain_of(4), budget="paper", epsilon=2, passes=1)
    setting, rng = Setting(told(PrivKVM, epsilon=50, passes=8), domain_of(4)), generator(8)
    while asked := PrivKVM.next_round(setting, first):
        first.append(RoundSum(asked.protocol, 0, asked.protocol.encode(users, domain_of(4), rng)))
    assert abs(read(first, "mle").mean[1] - MEAN[1]) < 0.06


def test_the_adaptive_form_stops_once_the_means_settle(users):
    sums = ask(PrivKVM, users, domain_of(4), epsilon=20, variant="adaptive", passes=10)
    assert len(sums) == read(sums).facts["passes"] == 2


def test_privkvm_goes_pass_by_pass_past_failed_rounds(users):
    sums = ask(PrivKVM, users, domain_of(4), cohorts=2, fails={1, 2, 3}, epsilon=4)
    assert [(s.protocol.index, s.cohort) for s in sums] == [divmod(i, 2) for i in range(6)]
    assert sums[4].protocol.dummy_means == sums[2].protocol.dummy_means
    assert read(sums).users == len(users)
    assert read(sums).frequency == pytest.approx(FREQUENCY, abs=0.02)
    assert len(ask(PrivKVM, users, domain_of(4), cohorts=2, fails={0, 1})) == 2
    with pytest.raises(RoundFailedError, match="who holds the items"):
        read(sums[4:])


@pytest.mark.parametrize(
    ("keys", "bound", "variant"), [(5, 1, "response"), (500, 1, "unary"), (100, 64, "response")]
)
def test_pckv_takes_the_variant_of_lower_variance(keys, bound, variant):
    setting = Setting(told(PCKV, max_items=bound), domain_of(keys))
    assert not PCKV.wants_pilot(setting)
    assert PCKV.next_round(setting, []).protocol.facts() == {"variant": variant, "max_items": bound}


@pytest.mark.parametrize(
    ("cls", "keys", "predicted"),
    [
        (PrivKV, 200, privkv.frequency_variance(50_000, 200, 2)),
        (PCKV, 200, pckv.frequency_variance(50_000, 200, 2, cap=2)),
        (PCKV, 20, pckv.frequency_variance(50_000, 20, 2, cap=2)),
    ],
)
def test_predicted_variances_are_the_real_ones(cls, keys, predicted):
    nothing = builtin.synthetic_users(np.zeros(keys), np.zeros(keys), 50_000, generator(9))
    runs = [
        ask(
            cls,
            nothing,
            domain_of(keys),
            seed=seed,
            epsilon=2,
            **{"max_items": 2} if cls is PCKV else {},
        )[0]
        for seed in range(2000 // keys)
    ]
    noise = [run.protocol.counts(run.total).frequency() for run in runs]
    assert np.mean(np.square(noise)) == pytest.approx(predicted, rel=0.1)


def test_the_pilot_finds_a_bound_that_keeps_the_pairs():
    frequency = np.full(200, 0.06)
    dozen = builtin.synthetic_users(frequency, frequency, 100_000, generator(10))
    sums = ask(PCKV, dozen, domain_of(200), cohorts=2, epsilon=3)
    assert [s.cohort for s in sums] == [PILOT, 0, 1]
    estimate = read(sums)
    assert estimate.users == 100_000
    bound, (low, high) = estimate.facts["max_items"], estimate.facts["pairs_left_out"]
    assert bound in (16, 24, 32)
    assert low <= 1 - np.minimum(dozen.sizes, bound).sum() / dozen.sizes.sum() <= high
    assert low < 0.05
    assert estimate.frequency.mean() == pytest.approx(0.06, rel=0.1)
    without_pilot = read(ask(PCKV, dozen, domain_of(200), fails={0}))
    assert without_pilot.facts["max_items"] == 4
    assert without_pilot.facts["pairs_left_out"][0] > 0.05


def test_a_bound_that_bites_is_measured_and_allowed_for():
    frequency = np.append(np.full(5, 0.3), np.full(1995, 0.001))
    some = builtin.synthetic_users(frequency, frequency, 30_000, generator(11))
    sums = ask(PCKV, some, domain_of(2000), epsilon=1.5)
    found, published = read(sums), read(sums, "mle")
    lost = 1 - np.minimum(some.sizes, found.facts["max_items"]).sum() / some.sizes.sum()
    assert lost > 0.15
    low, high = found.facts["pairs_left_out"]
    assert 0.05 < low <= lost <= high
    assert covered(0.3, found.low[:5], found.high[:5]) == 1
    # The sums cannot tell who lost what, so the estimate goes only part of the way.
    sd = sums[-1].protocol.counts(sums[-1].total).frequency_sd()[:5].mean()
    assert published.frequency[:5].mean() + sd < found.frequency[:5].mean() < 0.3
    assert published.facts["pairs_left_out"] == found.facts["pairs_left_out"]


def test_a_given_bound_is_measured_without_a_pilot(users):
    estimate = read(ask(PCKV, users, domain_of(4), max_items=1))
    low, high = estimate.facts["pairs_left_out"]
    assert 0.3 < low <= 1 - np.count_nonzero(users.sizes) / users.sizes.sum() <= high
    assert covered(FREQUENCY, estimate.low, estimate.high) == 1
    assert not estimate.warnings


@pytest.mark.parametrize("estimator", ["bayes", "mle", "em"])
@pytest.mark.parametrize("epsilon", [1, 4, 8, math.inf])
def test_too_few_reports_are_called_useless(estimator, epsilon):
    frequency = 0.02 / np.sqrt(np.arange(1, 2001))
    sums = privkv_sums(frequency, frequency, 36_000, generator(12), epsilon=epsilon)
    (warning,) = read(sums, estimator).warnings
    for words in ("say almost nothing", "18 reports", "--protocol sketch", "--protocol pckv"):
        assert words in warning


@pytest.mark.parametrize("frequency", [np.full(100, 0.5), np.append(0.5, np.zeros(99))])
def test_alike_keys_or_one_clear_key_are_not_called_useless(frequency):
    assert not read(privkv_sums(frequency, frequency, 100_000, generator(13))).warnings
