"""Discovery: the encoder's sensitivity, the search, its limits, and what the result says."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow
import pytest

from fedfreq.data.builtin import first_names
from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.privacy.noise import draw
from fedfreq.protocols.base import PILOT, RoundSum, Setting
from fedfreq.protocols.discovery import search
from fedfreq.protocols.discovery.code import lane_signs
from fedfreq.protocols.discovery.estimators import bayes, median
from fedfreq.protocols.discovery.protocol import Discovery
from fedfreq.protocols.discovery.residual import Residual
from fedfreq.protocols.workload import Workload
from fedfreq.users import Users
from fedfreq_simulations import shortcut
from fedfreq_simulations.studies.scripts.discovery.baselines import Baselines
from fedfreq_simulations.studies.scripts.discovery.trial import Attempt, Strings, found_at

ANY, VALUED = Domain.unlisted(), Domain.unlisted((-1, 1))
SCRIPTS = [
    "a",
    "привет",
    "你好世界",
    "مرحبا",
    "🙂🙃",
    "tab\tand\nline",
    "\0",
    "=1+1",
    "é" * 32,
    "x" * 64,
]


def setting(domain=ANY, epsilon=1.0, adjacency="add-remove", **given):
    own = {name: given.pop(name, option.default) for name, option in Discovery.options.items()}
    options = SimpleNamespace(epsilon=epsilon, delta=1e-6, adjacency=adjacency, **own)
    return Setting(options, domain, **given)


def table(**given):
    given = {"cells": 16_384, "single_item": "max_items" not in given} | given
    return Discovery.next_round(setting(**given), []).protocol


def holders(counts):
    item = np.repeat(np.arange(len(counts)), list(counts.values()))
    return replace(Users.one_item_each(item), names=list(counts))


def summed(protocol, users, cohort=0, seed=0):
    rng = np.random.default_rng([seed, cohort + 1])
    total = protocol.encode(users, VALUED if protocol.values else ANY, rng)
    if (variance := protocol.noise()) is not None:
        total = total + draw(variance, protocol.dispersion, 1, rng)
    return RoundSum(protocol, cohort, total)


def counts_of(estimate):
    return dict(zip(estimate.items, estimate.frequency * estimate.users, strict=True))


def names(users, seed=0):
    domain, births = first_names()
    return Strings(domain.items, births).drawn(users, seed)


def covered(result):
    estimate = result.estimate
    truth = result.truth.frequency[: len(estimate.frequency)]
    return np.mean((estimate.low <= truth + 1e-12) & (truth <= estimate.high + 1e-12))


def run(data, **options):
    return shortcut.run(data, **{"domain": "discover", "seed": 0, "cells": 24_000} | options)


@pytest.mark.parametrize("slotted", [False, True])
@pytest.mark.parametrize("bound", [1, 3, 200])
def test_a_user_never_moves_more_than_the_sensitivity(bound, slotted):
    """Strings that share long prefixes meet in the same cells, and a narrow table has more such."""
    domain, rng = VALUED if slotted else ANY, np.random.default_rng(0)
    protocol = table(domain=domain, max_items=bound, cells=11_264, groups=3 * slotted)
    text = [f"https://example.org/{n:03}" for n in range(300)] + [*SCRIPTS, "y" * 65, "\ud800", ""]
    variance, allowed = protocol.noise(), protocol.moves("add-remove")
    for size in (1, 2, 3, 4, 150, len(text)):
        item = np.sort(rng.choice(len(text), size, replace=False))
        value = rng.uniform(-1, 1, size) if slotted else None
        one = np.zeros(1, np.int64)
        user = Users(one.astype(np.uint64), np.array([0, size]), item, one, value, names=text)
        vector = protocol.encode(replace(user, group=one + 2), domain, rng)
        assert np.abs(vector).max() == 1
        for level in np.unique(variance):
            most = sum(moves.count for moves in allowed if moves.variance == level)
            assert np.count_nonzero(vector[variance == level]) <= most
    assert protocol.cost(1e-6, "add-remove").epsilon <= 1


@pytest.mark.parametrize("size", [1, 3])
def test_a_vector_is_the_sum_of_its_users_whatever_else_the_node_holds(size):
    protocol, rng = table(max_items=3), np.random.default_rng(0)
    text = [f"string {n}" for n in range(5000)]
    item = np.sort(rng.integers(1000, size=(6000, 1)) + 1000 * np.arange(size)).ravel()
    none = np.zeros(6000, np.int64)
    users = Users(none.astype(np.uint64), size * np.arange(6001), item, none, names=text)
    reordered = replace(users, item=4999 - item, names=text[::-1])
    parts = [reordered.between(first, first + 500) for first in range(0, 6000, 500)]
    whole = protocol.encode(users, ANY, rng)
    assert np.array_equal(whole, sum(protocol.encode(part, ANY, rng) for part in parts))
    assert not protocol.encode(users.between(0, 0), ANY, rng).any()


def test_places_never_change_since_saved_rounds_depend_on_them():
    protocol = replace(table(domain=VALUED, cohorts=4, groups=2), domain_size=2, phase=3)
    buckets, signs = protocol.places(Domain(("née", "https://example.org/a/long/path")))
    assert int(np.sum(buckets * signs * np.arange(buckets.size).reshape(buckets.shape))) == -2052814


@pytest.mark.parametrize(
    "fields",
    [
        {"domain_size": 2},  # the sensitivity would count fewer strings than a user keeps
        {"extended": False},
        {"max_length": 0},
        {"max_length": 97},
        {"max_length": 10**9},
        {"check_rows": 0, "prefix_rows": 128},
        {"prefix_rows": 200},
        {"values": True},
        {"width": 63},
        {"width": 50_000},
        {"patterns": 3},
        {"patterns": 2**40},
        {"phase": 1},
        {"phase": -1},
    ],
)
def test_a_node_refuses_an_unsound_round(fields):
    with pytest.raises(ValueError, match=r"bound|format|bytes|shape|patterns"):
        replace(table(max_items=3), **fields)


def test_signs_of_different_patterns_cancel_over_the_rounds():
    signs = np.array([lane_signs(8, phase) for phase in range(8)])
    assert np.array_equal(signs[:, ::2].T @ signs[:, ::2], 8 * np.eye(8))
    assert np.array_equal(signs[:, 1::2], -signs[:, ::2])


@pytest.mark.parametrize("estimator", [bayes, median])
def test_without_noise_any_text_is_found_and_counted_exactly(estimator):
    counts = {text: 1 + 7 * place**2 for place, text in enumerate(SCRIPTS)}
    exact, long = table(epsilon=math.inf), {"z" * 65: 30, "é" * 33: 20}
    estimate = estimator([summed(exact, holders(counts | long))], ANY)
    assert counts_of(estimate) == pytest.approx(counts)
    assert estimate.facts["too_long_share"] == pytest.approx(50 / estimate.users)
    assert estimate.facts["not_found_share"] == pytest.approx(50 / estimate.users, abs=1e-4)
    no_text = {"\ud800": 400, "": 100, "text": 50}
    assert estimator([summed(exact, holders(no_text))], ANY).items == ("text",)


def test_frequent_strings_unlike_the_rest_are_found_without_near_copies():
    rng, common = np.random.default_rng(0), names(20_000)
    odd = ["".join(map(chr, rng.integers(33, 127, 64))) for _ in range(3)]
    odd += ["".join(map(chr, rng.integers(0x4E00, 0x9000, 21))), "a" * 63 + "b", "a" * 63 + "c"]
    counts = dict(zip(common.text, common.count, strict=True)) | dict.fromkeys(odd, 800)
    counts |= dict(zip(SCRIPTS, 500 * 2 ** np.arange(10), strict=True))
    found = counts_of(bayes([summed(table(cells=40_000), holders(counts))], ANY))
    assert {*odd, *SCRIPTS} <= found.keys() <= counts.keys()


def test_the_longest_limit_finds_the_longest_strings():
    counts = {np.random.default_rng(n).bytes(128).hex(): 1000 + 300 * n for n in range(3)}
    protocol = table(max_length=256, cells=65_536)
    assert set(bayes([summed(protocol, holders(counts))], ANY).items) == counts.keys()


def test_strings_that_are_held_together_and_share_a_prefix_are_all_found():
    """The clip counts their prefix once, so taking the first out leaves nothing of it."""
    text = [f"https://example.org/catalogue/item/{n}" for n in range(3)]
    held = [[0], [0, 1], [0, 1, 2]]
    sizes = np.repeat([1, 2, 3], [9000, 1500, 400])
    item, none = np.concatenate([held[size - 1] for size in sizes]), np.zeros_like(sizes)
    users = Users(none.astype(np.uint64), np.append(0, sizes.cumsum()), item, none, names=text)
    assert bayes([summed(table(max_items=3), users)], ANY).items == tuple(text)


def test_rare_strings_with_one_prefix_give_no_false_ones():
    counts = {f"user{n:07}": 1 for n in range(30_000)} | {"user0000007": 200}
    assert bayes([summed(table(), holders(counts))], ANY).items == ("user0000007",)


def test_the_threshold_the_intervals_and_the_share_not_found_hold():
    trials = [Attempt.of(names(60_000, seed), seed=seed, cells=50_000) for seed in range(2)]
    assert found_at(trials) < 42
    assert trials[0].result.info["threshold"] == pytest.approx(found_at(trials), rel=0.15)
    assert np.mean(np.concatenate([t.truth for t in trials]) == 0) < 0.01
    for trial in trials:
        estimate, truth = trial.result.estimate, trial.truth / 60_000
        assert trial.found[trial.held.count >= 80].all()
        assert np.mean((estimate.low <= truth) & (truth <= estimate.high)) > 0.92
        assert estimate.facts["not_found_share"] == pytest.approx(1 - truth.sum(), abs=0.015)
    # The rarest third were picked for their noise, which must not stay in their estimates.
    errors = [(t.result.estimate.frequency * 60_000 - t.truth)[-100:] for t in trials]
    assert abs(np.mean(errors)) < 3


def test_noise_alone_lists_nothing_and_the_warning_says_what_would_help():
    for seed in range(6):
        estimate = bayes([summed(table(cells=8192), holders({"x" * 65: 2000}), seed=seed)], ANY)
        assert estimate.items == ()
    long, nothing = estimate.warnings
    assert "over 64 bytes" in long
    assert all(words in nothing for words in ("the noise", "--epsilon", "With a list"))
    assert (len(estimate.frequency), estimate.facts["not_found_share"]) == (0, 1)


def test_a_crowded_table_asks_for_more_cells():
    rng = np.random.default_rng(0)
    counts = {rng.bytes(32).hex(): 1000 for _ in range(200)}
    crowded, nothing = bayes([summed(table(), holders(counts))], ANY).warnings
    assert "--cells" in crowded
    assert "the crowding" in nothing


NONSENSE = {
    "constant": lambda rng, n: np.full(n, 1000),
    "huge": lambda rng, n: np.full(n, -(2**62)),
    "uniform": lambda rng, n: rng.integers(-(2**63), 2**63, n),
    "every scale": lambda rng, n: rng.choice([-1, 1], n) * 2 ** rng.uniform(0, 62, n),
    "sparse": lambda rng, n: (rng.random(n) < 0.1) * 2 ** rng.uniform(0, 62, n),
}


@pytest.mark.parametrize("kind", NONSENSE)
def test_nonsense_in_a_sum_cannot_make_the_search_run_away(kind):
    protocol = table(cells=8192, max_items=2)
    total = NONSENSE[kind](np.random.default_rng(0), protocol.length).astype(np.int64)
    left = Residual(protocol.code, {0: protocol.table(total).astype(float)}, 0)
    searched = search.Search(left, several=True)
    searched.run()
    assert searched.work < 1.2 * search.WORK * 8192
    assert bayes([RoundSum(protocol, 0, total)], ANY).items == ()


def test_decoding_is_repeatable():
    held = names(5000)
    sums = [summed(table(), holders(dict(zip(held.text, held.count, strict=True))))]
    first, second = bayes(sums, ANY), bayes(sums, ANY)
    assert first.items
    assert (counts_of(first), first.facts) == (counts_of(second), second.facts)


@pytest.mark.parametrize("hashes", ["hybrid", "shared"])
def test_rounds_add_up_around_a_failed_one_and_one_cohort_can_be_read(hashes):
    given, past = setting(cells=16_384, single_item=True, cohorts=5, hashes=hashes), []
    while ask := Discovery.next_round(given, past):
        users = holders(
            {"always": 300, "rising": 200 * ask.cohort, "last": 900 * (ask.cohort == 4)}
        )
        ended = summed(ask.protocol, users, ask.cohort)
        past.append(replace(ended, total=ended.total[:0]) if ask.cohort == 1 else ended)
    assert len({s.protocol.phase for s in past}) == (4 if hashes == "hybrid" else 1)
    sums = [s for s in past if not s.failed]
    whole = {"always": 1200, "rising": 1800, "last": 900}
    assert counts_of(bayes(sums, ANY)) == pytest.approx(whole, abs=70)
    assert counts_of(median(sums, ANY)) == pytest.approx(whole, abs=90)
    third = {"always": 300, "rising": 400, "last": 0}
    assert counts_of(bayes(sums, ANY, only=2)) == pytest.approx(third, abs=40)


def test_values_groups_and_several_strings_a_user():
    rng, held = np.random.default_rng(0), names(3000)
    user = np.repeat(np.arange(20_000), np.where(np.arange(20_000) % 50, 2, 30))
    item = rng.choice(len(held.text), len(user), p=held.count / held.count.sum())
    columns = {"user": user, "item": [held.text[i] for i in item], "site": (user % 4 > 0) * 1}
    data = pyarrow.table(columns | {"value": 1 + item % 3 + 2 * (user % 4 > 0)})
    result = run(data, value_range=(1, 5), by="site", groups="0,1", cells=40_000)
    estimate = result.estimate
    assert len(estimate.items) > 30
    assert len(estimate.frequency) == 2 * len(estimate.items)
    assert covered(result) > 0.92
    means = result.truth.mean[: len(estimate.mean)]
    assert np.mean((estimate.mean_low <= means) & (means <= estimate.mean_high)) > 0.92
    top = len(estimate.items) + np.arange(10)
    assert np.abs(estimate.mean - means)[top].mean() < 0.15


def test_nothing_found_keeps_the_shape_of_a_breakdown_with_values():
    data = pyarrow.table({"item": [*"abcdefghij"] * 4, "value": [1] * 40, "g": [0, 1] * 20})
    estimate = run(data, value_range=(1, 5), by="g", groups="0,1", nodes=4).estimate
    assert (estimate.items, len(estimate.mean), len(estimate.group_users)) == ((), 0, 2)


def designed(users, sizes=None, **given):
    """The first table after a pilot on so many users."""
    given = setting(single_item=sizes is None, pilot_asks_all=True, **given)
    ask, size = Discovery.next_round(given, []), np.resize(sizes or [1], users)
    item = np.concatenate([np.arange(n) for n in size]) if sizes else np.zeros(users, np.int64)
    none = np.zeros(users, np.int64)
    text = [str(n) for n in range(size.max())]
    held = Users(none.astype(np.uint64), np.append(0, size.cumsum()), item, none, names=text)
    past = [summed(ask.protocol, replace(held, group=none), ask.cohort)]
    assert ask.cohort == PILOT
    main = Discovery.next_round(given, past).protocol
    assert sum(p.cost(1e-6, "add-remove").epsilon for p in (ask.protocol, main)) <= 1
    return main


def test_the_pilot_sizes_the_table_and_chooses_the_bound():
    small, large = designed(2000), designed(300_000)
    assert small.length < 20_000 < 90_000 < large.length
    for protocol in (large, designed(50_000, [2], groups=300)):
        assert protocol.length * protocol.layout(None, 1.2).bits / 8 < 490_000
    assert designed(20_000, [1]).bound == 1
    assert 6 <= designed(20_000, [5, 6]).bound <= 8
    assert designed(20_000, [1] * 99 + [200]).bound <= 3  # more would hide the others' strings


def test_options_that_fix_the_table_need_no_pilot():
    first = designed(20_000, [3])
    again = setting(**first.as_options())
    assert not Discovery.wants_pilot(again)
    assert Discovery.next_round(again, []).protocol.as_options() == first.as_options()


def test_a_failed_pilot_leaves_a_usual_table():
    given = setting()
    pilot = Discovery.next_round(given, []).protocol
    after = Discovery.next_round(given, [RoundSum(pilot, PILOT, np.zeros(0, np.int64))])
    assert (after.cohort, after.protocol.bound, after.protocol.rows) == (0, 4, 128)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cells": 8000}, "--cells must be at least 8,192"),
        ({"hashes": "fresh"}, "hybrid or shared"),
        ({"max_length": 257}, "--max-length must be"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        run("names", **options)


def test_a_plan_forecasts_the_threshold_and_keeps_to_its_bytes():
    held = names(60_000)
    workload = Workload.of(60_000, held.count / 60_000, np.ones(len(held.text)), *np.ones((2, 1)))
    given = setting(single_item=True, pilot_asks_all=True, variance_inflation=1.18)
    roomy, tight, none = (
        Discovery.propose(given, workload, lambda p, most=most: p.length <= most)
        for most in (math.inf, 20_000, 5000)
    )
    assert (roomy.cramped, tight.cramped, none) == (False, True, None)
    assert 19_000 < tight.protocol.length <= 20_000
    trial = Attempt.of(held, seed=0, **tight.options)
    missed = held.count[~trial.found].max() / 60_000
    assert roomy.max_error < tight.max_error == pytest.approx(missed, rel=0.3)


def test_the_baselines_chances_are_those_of_their_rules():
    held, rng = Strings(["ab", "ac"], np.array([500, 500])), np.random.default_rng(0)
    baselines = Baselines(held, 1, 1e-6)
    # Three levels: "a" has both strings' voters, and the other two have one string's.
    votes = rng.binomial([[1000], [500], [500]], -math.expm1(-1 / 3) / 10, (3, 20_000))
    assert baselines.triehh(3, 1).chance(500) == pytest.approx(
        (votes >= 10).all(0).mean(), abs=0.01
    )
    assert baselines.triehh(2, 1).found_at() == math.inf
    curator = baselines.curator()
    assert (curator.chance(1), round(curator.found_at())) == (pytest.approx(1e-6), 14)
    # One group, and 256 candidates: only the cut against false strings matters.
    single = Baselines(Strings(["a"], np.array([10_000])), 1, 1e-6).prefix_extension(1, 1, 64)
    flip = 1 / (1 + math.e)
    unheld = (rng.binomial(10_000, flip, (4000, 256)) - 10_000 * flip) / (0.5 - flip)
    assert single.found_at() == pytest.approx(np.quantile(unheld.max(axis=1), 0.95), rel=0.03)
