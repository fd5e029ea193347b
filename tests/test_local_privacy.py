"""Each randomiser against its output distribution, written out from the papers' formulas."""

import functools
import itertools
import json
import math
from dataclasses import asdict, replace

import numpy as np
import pytest
from fleets import told
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.protocols.base import RoundSum, Setting
from fedfreq.protocols.local.pckv import PCKV
from fedfreq.protocols.local.privkv import PrivKV
from fedfreq.protocols.local.privkvm import PrivKVM
from fedfreq.randomness import generator
from fedfreq.users import Users

KEYS = 3
DOMAIN = Domain.of(range(KEYS), (-1, 1))
# Every user with extreme values. Any other user's distribution is a mixture of theirs.
EVERYONE = [
    {key: value for key, value in enumerate(values) if value is not None}
    for values in itertools.product((None, -1, 1), repeat=KEYS)
]
SOME = [{}, {1: 0.5}, {0: -1, 2: 0.2}, {0: 1, 1: -0.6, 2: 0}]


def truth_chance(epsilon):
    return 1 / (1 + math.exp(-epsilon))


def privkv_distribution(protocol, pairs):
    p1, p2 = truth_chance(protocol.key_epsilon), truth_chance(protocol.value_epsilon)
    distribution = np.zeros((3, KEYS))
    for key in range(KEYS):
        shown = p1 if key in pairs else 1 - p1
        up = (1 + pairs.get(key, protocol.dummy_values[key])) / 2
        plus = up * p2 + (1 - up) * (1 - p2)
        distribution[:, key] = 1 - shown, shown * plus, shown * (1 - plus)
    return (
        distribution
        if protocol.value_epsilon
        else np.array([distribution[0], distribution[1] + distribution[2]])
    ).ravel() / KEYS


def drawn(protocol, pairs):
    """The (key, sign, chance) of padding and sampling. After the keys: overflow, dummies."""
    size, bound = len(pairs), protocol.bound
    overflow = 0
    if protocol.overflow and size > bound:
        overflow = (size - bound) / ((1 + 1 / bound) * size - 1) / bound
        yield KEYS, 1, overflow
    for key, value in pairs.items():
        for sign in (1, -1):
            yield key, sign, (1 - overflow) * (1 + sign * value) / 2 / max(size, bound)
    for dummy, sign in itertools.product(range(bound), (1, -1)):
        yield protocol.keys + dummy, sign, max(1 - size / bound, 0) / bound / 2


def response_distribution(protocol, pairs):
    keys = protocol.keys
    padded, x = keys + protocol.bound, protocol.bound * math.expm1(protocol.epsilon)
    a, p = (x + 2) / (x + 2 * padded), (x + 1) / (x + 2)
    if not protocol.values:
        a = (x + 1) / (x + padded)
    distribution = np.zeros((2, padded))
    for key, sign, chance in drawn(protocol, pairs):
        outputs = np.full((2, padded), (1 - a) / (padded - 1) / 2)
        outputs[:, key] = [a * p, a * (1 - p)][::sign]
        distribution += chance * outputs
    real = distribution[:, :keys].ravel() if protocol.values else distribution[:, :keys].sum(axis=0)
    return np.append(real, distribution[:, keys:].sum())


def unary_distribution(protocol, pairs):
    """Over whole reports, each slot being nothing, +1 or (with values) -1."""
    p = truth_chance(protocol.epsilon)
    b = 2 / (math.exp(protocol.epsilon) + 3) if protocol.values else 1 - p
    distribution = 0
    for key, sign, chance in drawn(protocol, pairs):
        own = [0.5, *[p / 2, (1 - p) / 2][::sign]] if protocol.values else [0.5, 0.5]
        other = [1 - b, b / 2, b / 2] if protocol.values else [1 - b, b]
        slots = [own if slot == key else other for slot in range(protocol.keys)]
        distribution = distribution + chance * functools.reduce(np.kron, slots)
    return distribution


def side_distribution(protocol, rows):
    """``rows`` has a letter for each of a user's rows: sound, outside or missing its value."""
    answers = {"s": 3 if "m" in rows else 0, "o": 1, "m": 2}
    odds = np.ones((len(rows or "s"), 4))
    for index, row in enumerate(rows or "s"):
        odds[index, answers[row]] = math.exp(spent(protocol))
    return odds.mean(axis=0) / odds[0].sum()


def sizes_distribution(protocol, pairs):
    odds = np.ones(4)  # for 0, 1, 2 and 3 pairs
    odds[len(pairs)] = math.exp(protocol.epsilon)
    return odds / odds.sum()


def distribution(protocol, pairs):
    if isinstance(protocol, PrivKV):
        return privkv_distribution(protocol, pairs)
    distributions = {
        "response": response_distribution,
        "unary": unary_distribution,
        "sizes": sizes_distribution,
    }
    return distributions[protocol.variant](protocol, pairs)


def largest_loss(protocol):
    distributions = np.array([distribution(protocol, pairs) for pairs in EVERYONE])
    assert distributions.sum(axis=1) == pytest.approx(1)
    return np.log(distributions.max(axis=0) / distributions.min(axis=0)).max()


def spent(protocol):
    return protocol.cost(1e-6, "replace").epsilon


def copies(pairs, count):
    one = Users(
        np.zeros(1, np.uint64),
        np.array([0, len(pairs)]),
        np.array(list(pairs), np.int64),
        np.zeros(1, np.int64),
        np.array(list(pairs.values()), float),
    )
    return one.take(np.zeros(count, np.int64))


def first_round(cls, domain=DOMAIN, **options):
    return cls.next_round(Setting(told(cls, **options), domain), []).protocol


def assert_follows(seen, chances):
    assert chisquare(seen, chances * seen.sum()).pvalue > 1e-4


@pytest.mark.parametrize("epsilon", [0.001, 0.5, 1, 4, 10])
@pytest.mark.parametrize("domain", [DOMAIN, Domain.of(range(KEYS))], ids=["values", "keys"])
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (PrivKV, {}),
        (PrivKVM, {"variant": "virtual"}),
        (PrivKVM, {"passes": 1}),
        (PCKV, {}),  # its pilot
        *[(PCKV, {"variant": v, "max_items": c}) for v in ("unary", "response") for c in (1, 2, 3)],
    ],
)
def test_tight_budgets_spend_exactly_epsilon(cls, options, domain, epsilon):
    protocol = first_round(cls, domain, epsilon=epsilon, **options)
    assert spent(protocol) == epsilon
    loss = largest_loss(protocol)
    if options.get("variant") == "unary" and not domain.has_values and protocol.bound > 1:
        assert loss < epsilon  # the worst case takes twice the bound in keys
    else:
        assert loss == pytest.approx(epsilon, rel=1e-8)


@pytest.mark.parametrize(("nominal", "true"), [(1, 0.72), (2, 1.38), (4, 2.57)])
def test_the_papers_budget_reports_what_it_spends(nominal, true):
    protocol = first_round(PrivKV, epsilon=nominal, budget="paper")
    assert protocol.key_epsilon == protocol.value_epsilon == nominal / 2
    assert spent(protocol) == pytest.approx(true, abs=0.005)


@given(st.floats(0, 8), st.floats(0, 8), st.tuples(*[st.floats(-1, 1)] * KEYS))
def test_cost_is_the_true_loss_for_any_fields(key_epsilon, value_epsilon, dummy_values):
    protocol = PrivKVM(KEYS, key_epsilon, value_epsilon, dummy_means=dummy_values)
    assert spent(protocol) == pytest.approx(largest_loss(protocol), abs=1e-9)


def test_dummy_values_away_from_zero_cost_more():
    tight = first_round(PrivKV, epsilon=1)
    skewed = PrivKVM(KEYS, tight.key_epsilon, tight.value_epsilon, dummy_means=(0, -1, 0))
    assert spent(skewed) == pytest.approx(tight.key_epsilon + 1)


@pytest.mark.parametrize("variant", ["real", "adaptive", "virtual"])
@pytest.mark.parametrize("budget", ["tight", "paper"])
@pytest.mark.parametrize("passes", [1, 2, 3, 7, 100])
@pytest.mark.parametrize("epsilon", [0.001, 0.3, 1, 50])
def test_privkvm_keeps_all_its_passes_within_epsilon(variant, budget, passes, epsilon):
    options = told(PrivKVM, epsilon=epsilon, variant=variant, budget=budget, passes=passes)
    past = []
    while ask := PrivKVM.next_round(Setting(options, DOMAIN), past):
        # The means swing from end to end, so the adaptive form never settles.
        total = np.repeat([300, 0, *[100, 0][:: (-1) ** len(past)]], [1, KEYS, KEYS, KEYS])
        past.append(RoundSum(ask.protocol, 0, total))
    costs = [spent(ended.protocol) for ended in past]
    assert len(costs) == (1 if variant == "virtual" else passes)
    assert max(sum(costs), sum(reversed(costs)), math.fsum(costs)) <= epsilon
    if budget == "tight":
        assert sum(costs) == pytest.approx(epsilon, rel=1e-9)


@pytest.mark.parametrize("pairs", SOME)
@pytest.mark.parametrize(
    "protocol",
    [
        PrivKV(KEYS, 0.62, 1.0),
        PrivKV(KEYS, 1.0, 0.0),
        PrivKVM(KEYS, 0.0, 2.0, dummy_means=(0.8, -1.0, 0.3)),
        PCKV(KEYS, 1.0, "sizes"),
        *[
            PCKV(KEYS, 1.5, "response", bound, values, overflow=overflow)
            for bound in (1, 2)
            for overflow in (True, False)
            for values in (True, False)
        ],
    ],
    ids=repr,
)
def test_one_hot_samplers_follow_their_distributions(protocol, pairs):
    total = protocol.encode(copies(pairs, 100_000), DOMAIN, generator(1, repr(protocol)))
    assert protocol.one_hot
    assert (len(total), total[0], total[1:].sum()) == (protocol.length, 100_000, 100_000)
    assert_follows(total[1:], distribution(protocol, pairs))


@pytest.mark.parametrize("values", [True, False])
@pytest.mark.parametrize(
    ("pairs", "overflow"), [(SOME[1], False), (SOME[3], False), (SOME[3], True)]
)
def test_unary_reports_follow_their_joint_distribution(pairs, overflow, values):
    protocol, rng = PCKV(KEYS, 1.5, "unary", 2, values, overflow=overflow), generator(2)
    user, states, keys = copies(pairs, 1), protocol.signs + 1, protocol.keys
    reports = np.array([protocol.encode(user, DOMAIN, rng)[1:] for _ in range(6000)])
    blocks = reports.reshape(len(reports), -1, keys)
    assert blocks.sum(axis=1).max() == 1
    slots = np.arange(1, states) @ blocks
    seen = np.bincount(np.ravel_multi_index(slots.T, [states] * keys), minlength=states**keys)
    assert_follows(seen, distribution(protocol, pairs))


ASKING_ASIDE = [
    PrivKV(KEYS, 0.5, 0.5, side_share=0.3),
    PrivKVM(KEYS, 1.0, 0.3, side_share=0.3),
    PCKV(KEYS, 1.5, "response", 1, overflow=True, side_share=0.3),
]


def with_rows(rows, count):
    """The pairs of a user who has these rows, and so many copies of the user."""
    inside = rows.replace("o", "")
    pairs = {key: 0.5 * (row == "s") for key, row in enumerate(inside)}
    missing = np.tile(np.array([row == "m" for row in inside], bool), count)
    outside = np.full(count, rows.count("o"))
    return pairs, replace(copies(pairs, count), missing=missing, outside=outside)


@pytest.mark.parametrize("protocol", ASKING_ASIDE, ids=repr)
def test_the_side_question_takes_the_place_of_a_key_at_the_same_loss(protocol):
    chances = []
    for rows in ("", "s", "o", "m", "sm", "som", "ssmoo"):
        pairs, users = with_rows(rows, 50_000)
        chances.append(
            np.append(0.7 * distribution(protocol, pairs), 0.3 * side_distribution(protocol, rows))
        )
        total = protocol.encode(users, DOMAIN, generator(4, rows))
        assert total[1:].sum() == 50_000
        assert_follows(total[1:], chances[-1])
    loss = np.log(np.max(chances, axis=0) / np.min(chances, axis=0)).max()
    assert loss == pytest.approx(largest_loss(protocol))


def test_a_unary_user_answers_the_side_question_or_about_keys_and_never_both():
    protocol, rng = PCKV(KEYS, 1.5, "unary", 1, overflow=True, side_share=0.3), generator(5)
    pairs, user = with_rows("som", 1)
    reports = np.array([protocol.encode(user, DOMAIN, rng)[1:] for _ in range(3000)])
    keys, answers = reports[:, :-4], reports[:, -4:]
    aside = answers.any(axis=1)
    assert not keys[aside].any()
    chances = np.append(0.3 * side_distribution(protocol, "som"), 0.7)
    assert_follows(np.append(answers.sum(axis=0), np.sum(~aside)), chances)
    overflow = distribution(protocol, pairs).reshape(-1, 3).sum(axis=0)
    assert_follows(np.bincount(keys[~aside][:, KEYS :: KEYS + 1] @ [1, 2]), overflow)


def test_a_unary_sum_is_distributed_as_the_sum_of_its_reports():
    protocol, rng, pairs = PCKV(KEYS, 1.5, "unary", 2), generator(3), {0: 0.5}
    users = copies(pairs, 2)
    sums = np.array([protocol.encode(users, DOMAIN, rng)[1:] for _ in range(8000)])
    joint = distribution(protocol, pairs).reshape(3, 3, 3)
    for key, others in ((0, (1, 2)), (1, (0, 2))):
        none, plus, minus = joint.sum(axis=others)
        both = np.convolve(*[[none, plus, 0, minus]] * 2)  # of plus + 3 minus
        seen = np.bincount(sums[:, key] + 3 * sums[:, KEYS + key], minlength=7)
        assert not seen[both == 0].any()
        assert_follows(seen[both > 0], both[both > 0])


@pytest.mark.parametrize(
    "build",
    [
        lambda: PrivKV(0, 1, 1),
        lambda: PrivKV(3, -1, 1),
        lambda: PrivKV(3, 1, math.nan),
        lambda: PrivKVM(3, 1, 1, dummy_means=(0, 0)),
        lambda: PrivKVM(3, 1, 1, dummy_means=(0, 0, 1.5)),
        lambda: PrivKVM(3, 1, 1, dummy_means=(0, 0, math.nan)),
        lambda: PrivKV(3, 1, 1, side_share=1),
        lambda: PrivKV(3, 1, 1, side_share=math.nan),
        lambda: PCKV(3, math.nan),
        lambda: PCKV(3, -1),
        lambda: PCKV(3, 1, "other"),
        lambda: PCKV(3, 1, bound=0),
        lambda: PCKV(3, 1, bound=1.5),
        lambda: PCKV(3, 1, bound=4),
    ],
)
def test_fields_that_would_falsify_the_cost_are_refused(build):
    with pytest.raises(ValueError, match=r"\w"):
        build()


@pytest.mark.parametrize("cls", [PrivKV, PrivKVM, PCKV])
def test_no_noise_costs_infinity_and_travels_as_json(cls):
    protocol = first_round(cls, epsilon=math.inf, **{"max_items": 1} if cls is PCKV else {})
    assert spent(protocol) == math.inf
    fields = json.loads(json.dumps(asdict(protocol)))
    assert cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}) == protocol


@pytest.mark.parametrize(
    ("cls", "variant"), [(PrivKV, "real"), (PrivKVM, "unary"), (PCKV, "virtual")]
)
def test_another_protocols_variant_is_an_error(cls, variant):
    with pytest.raises(InputError, match=f"--variant (is for|must be .* not '{variant}')"):
        first_round(cls, variant=variant)
