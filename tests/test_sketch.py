from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedfreq.data.cleaning import to_users
from fedfreq.data.tables import read_table
from fedfreq.domain import Domain
from fedfreq.node.pilot import users_in
from fedfreq.privacy.accounting import epsilon_spent
from fedfreq.protocols.base import RoundSum
from fedfreq.protocols.bounding import bounded, keep_chance, overflow_weight
from fedfreq.protocols.sketch import counters
from fedfreq.protocols.sketch.median import median_counts
from fedfreq.protocols.sketch.protocol import Sketch
from fedfreq.randomness import generator
from fedfreq.users import Users
from fedfreq_simulations import shortcut

DOMAIN = Domain.of(range(3000), (-1, 1))


def holding(*lists, value=1.0, outside=0):
    item = np.concatenate([np.sort(items) for items in lists]).astype(np.int64)
    start = np.cumsum([0, *map(len, lists)])
    key, strays = np.arange(len(lists), dtype=np.uint64), np.full(len(lists), outside)
    return Users(key, start, item, strays, np.full(len(item), value), np.ones(len(item), bool))


FORMS = st.fixed_dictionaries(
    {name: st.booleans() for name in ("values", "sizes", "extended")}
    | {"rows": st.sampled_from(["dense", 0, 1, 3])}
)


def formed(width, bound, rows, **form):
    """Any form that a server can ask for."""
    sketch = Sketch(3000, 1, width, bound, **form)
    return replace(
        sketch, **{"dense": True, "width": sketch.slots} if rows == "dense" else {"rows": rows}
    )


def flagged(items, seed):
    """One user, with rows that are outside the domain, clipped and without a value."""
    user = holding(list(items), outside=seed % 3 * 20)
    missing = np.arange(len(items)) % 3 < seed % 4
    return replace(user, clipped=~missing, missing=missing)


def test_hashes_are_pinned():
    """Saved rounds and nodes on other machines depend on these exact values."""
    sketch = Sketch(3, rows=2, width=1000, bucket_salt=7, sign_salt=8)
    buckets, signs = sketch.places(Domain.of(["Mary", "007", "名前"]))
    assert buckets.tolist() == [[468, 654, 484], [168, 96, 708]]
    assert signs.tolist() == [[-1, 1, -1], [-1, -1, 1]]


def test_rows_signs_and_salts_are_independent():
    domain = Domain.of(range(40_000))
    sketch = Sketch(len(domain), rows=2, width=6)
    (first, second), (sign, other_sign) = sketch.places(domain)
    salted = replace(sketch, bucket_salt=1).places(domain)[0][0]
    joint = ((first * 6 + second) * 6 + salted) * 4 + (sign > 0) * 2 + (other_sign > 0)
    assert stats.chisquare(np.bincount(joint, minlength=864)).pvalue > 1e-3


@given(
    items=st.sets(st.integers(0, 2999), max_size=300),
    bound=st.integers(1, 40),
    width=st.integers(1, 30),
    form=FORMS,
    seed=st.integers(0, 99),
)
@settings(max_examples=150)
def test_one_user_stays_within_the_accounted_moves(items, bound, width, form, seed):
    sketch = formed(width, bound, **form).noised(1, 1e-6, "add-remove")
    vector = sketch.encode(flagged(items, seed), DOMAIN, generator(seed))
    assert np.abs(vector).max() == 1
    allowed = {}
    for moves in sketch.moves("add-remove"):
        allowed[moves.variance] = allowed.get(moves.variance, 0) + moves.count
    for variance in set(sketch.noise()):
        assert np.abs(vector[sketch.noise() == variance]).sum() <= allowed[variance]


@given(
    items=st.lists(st.sets(st.integers(0, 2999), max_size=30), min_size=2, max_size=2),
    bound=st.integers(1, 9),
    form=FORMS,
    seed=st.integers(0, 99),
)
@settings(max_examples=100)
def test_replacing_a_user_stays_within_the_accounted_moves(items, bound, form, seed):
    sketch = formed(20, bound, **form).noised(1, 1e-6, "replace")
    one, other = (
        sketch.encode(flagged(held, seed + n), DOMAIN, generator(seed + n))
        for n, held in enumerate(items)
    )
    moves = {moves.variance: moves for moves in sketch.moves("replace")}
    assert len(moves) == len(sketch.moves("replace"))
    for variance in set(sketch.noise()):
        moved, allowed = np.abs(one - other)[sketch.noise() == variance], moves.get(variance)
        assert moved.sum() <= (allowed.count if allowed else 0)
        assert moved.max() <= (2 if allowed and allowed.may_stack else 1)


def test_delta_also_pays_for_an_unlucky_graph():
    sketch = Sketch(3000, 5, 100).noised(1, 1e-10, "add-remove")
    noise_alone = epsilon_spent(sketch.moves("add-remove"), 1e-10 - 2**-40)
    assert sketch.cost(1e-10, "add-remove").epsilon == noise_alone <= 1


def test_a_user_whose_items_all_collide_moves_one_cell_by_one():
    sketch = Sketch(3000, rows=1, width=10, bound=8)
    (buckets,), (signs,) = sketch.places(DOMAIN)
    colliding = np.flatnonzero((buckets == 4) & (signs == 1))[:8]
    vector = sketch.encode(holding(colliding), DOMAIN, generator(0))
    assert sketch.table(vector).tolist() == [[0, 0, 0, 0, 1, 0, 0, 0, 0, 0]]


def test_a_vector_is_the_sum_of_its_users_vectors():
    lists = [generator(n).choice(3000, n % 7, replace=False) for n in range(500)]
    for bound, held in ((6, lists), (1, [items[:1] for items in lists])):
        sketch = Sketch(3000, rows=3, width=5, bound=bound, sizes=True, values=True)
        each = [sketch.encode(holding(items), DOMAIN, generator(0)) for items in held]
        assert (sketch.encode(holding(*held), DOMAIN, generator(0)) == sum(each)).all()


def test_the_bound_keeps_each_item_equally_often():
    kept = holding(*[range(10)] * 5000, [3]).capped(3, generator(0))
    assert kept.sizes.tolist() == [3] * 5000 + [1]
    assert stats.chisquare(np.bincount(kept.item[:-1])).pvalue > 1e-3


def test_values_round_without_bias():
    sketch = Sketch(3000, 1, 9000, dense=True, values=True)
    users = Users.one_item_each(np.full(40_000, 7), np.full(40_000, 0.3))
    up, down = sketch.table(sketch.encode(users, DOMAIN, generator(0)))[0, 21:23]
    assert up + down == 40_000
    assert (up - down) / 40_000 == pytest.approx(0.3, abs=0.015)


def test_replacing_a_user_costs_about_double():
    sketch = Sketch(3000, 5, 100).noised(1, 1e-6, "add-remove")
    assert 0.999 < sketch.cost(1e-6, "add-remove").epsilon <= 1
    # Twice the table's share of 92.8%, the flag once, and nothing for the number of users.
    assert sketch.cost(1e-6, "replace").epsilon == pytest.approx(2 * 0.928 + 0.012, abs=0.01)


def test_hybrid_hashes_are_as_good_as_fresh_and_beat_shared_by_root_m():
    def rms(hashes):
        result = shortcut.run(
            "names", users=160_000, rounds=16, rows=5, width=200, hashes=hashes,
            epsilon="inf", estimator="median", seed=1,
        )  # fmt: skip
        return result.info["simulation"]["error"]["mse_frequency"] ** 0.5

    hybrid = rms("hybrid")
    assert 0.7 < hybrid / rms("fresh") < 1.5
    assert 0.7 < hybrid / (rms("shared") / 4) < 1.5


def test_the_three_published_estimators():
    domain, rng = Domain.of(range(50)), generator(0)
    for salts in ([(0, 0), (0, 0)], [(0, 0), (0, 1)], [(0, 0), (1, 1)]):
        sums, readings = [], []
        for cohort, (buckets, signs) in enumerate(salts):
            sketch = Sketch(50, 3, 4, bucket_salt=buckets, sign_salt=signs)
            total = sketch.encode(Users.one_item_each(rng.integers(50, size=99)), domain, rng)
            h, s = sketch.places(domain)
            readings.append([s[row] * sketch.table(total)[row, h[row]] for row in range(3)])
            sums.append(RoundSum(sketch, cohort, total))
        fresh = salts[1][0] == 1
        expected = np.median(readings, 1).sum(0) if fresh else np.median(np.sum(readings, 0), 0)
        assert (median_counts(sums, domain) == expected).all()


def test_a_wrong_code_list_or_range_and_missing_values_are_noticed():
    rows = {"item": ["a", "b", "c", "d"] * 5000, "value": [1, 50, None, 1] * 5000}
    domain = Domain.of("abc", (0, 10))
    sketch = Sketch(3, 1, 9, dense=True, values=True).noised(1, 1e-6, "add-remove")
    total = sketch.encode(to_users(read_table(rows), domain)[0], domain, generator(0))
    found = counters.Counters([RoundSum(sketch, 0, total)])
    assert found.facts() == dict.fromkeys(("outside_share", "clipped_share", "missing_share"), 0.25)
    for text, words in zip(
        found.warnings(), ("the list", "the range", "no usable value"), strict=True
    ):
        assert text.startswith("About 25%")
        assert words in text


@pytest.mark.parametrize(("size", "bound"), [(4, 2), (5, 2), (5, 5), (5, 6), (100, 7)])
def test_the_share_past_the_bound_is_exact_or_a_range_that_holds_it(size, bound):
    sketch = Sketch(3000, 1, 3000, bound, dense=True, sizes=True)
    total = sketch.encode(holding(*[range(size)] * 5000), DOMAIN, generator(0))
    found = counters.Counters([RoundSum(sketch, 0, total)]).bound_facts()["pairs_left_out"]
    low, high = np.broadcast_to(found, 2)
    assert low - 1e-12 <= max(1 - bound / size, 0) <= high + 1e-12 < low + 0.08


@pytest.mark.parametrize("bound", [1, 2, 9])
def test_overflows_measure_what_an_item_that_all_hold_loses(bound):
    sizes = np.tile([1, 2, 3, 10, 40], 8000)
    kept, overflow = bounded(holding(*map(range, sizes)), bound, generator(0))
    assert (kept.sizes + overflow == np.minimum(sizes, bound)).all()
    expected = np.sum(1 - keep_chance(sizes, bound))
    assert len(sizes) - np.count_nonzero(kept.item == 0) == pytest.approx(expected, rel=0.03)
    assert overflow_weight(bound) * overflow.sum() == pytest.approx(expected, rel=0.03)


def test_no_noise_on_the_count_means_no_noise_at_all_and_costs_infinity():
    sketch = replace(Sketch(3000, 5, 100).noised(1, 1e-6, "replace"), users_variance=0.0)
    assert (sketch.noise(), sketch.cost(1e-6, "replace").epsilon) == (None, np.inf)


def test_the_pilot_coin_splits_users_and_ignores_who_else_is_there():
    users, key = Users.one_item_each(np.arange(20_000)), bytes(range(32))
    pilot, rest = (users_in(part, users, key).item for part in ("pilot", "rest"))
    assert sorted([*pilot, *rest]) == list(range(20_000))
    assert len(pilot) == pytest.approx(2000, abs=170)
    fewer = users_in("pilot", users.take(np.arange(1, 20_000, 2)), key).item
    assert fewer.tolist() == [user for user in pilot if user % 2]
    counted = replace(users, count=np.full(20_000, 30))
    assert (sum(users_in(part, counted, key).count for part in ("pilot", "rest")) == 30).all()


@pytest.mark.parametrize("most", [2, 12, 13, 40])
@pytest.mark.parametrize("items", [50, 50_000])
def test_a_table_is_the_sum_of_each_users_own_clipped_table(most, items):
    rng, domain, sketch = generator(0), Domain.of(range(items)), Sketch(items, 3, 5, most)
    held = [np.sort(rng.choice(items, n, replace=False)) for n in (most, 0, 1, most - 1, most) * 9]
    expected = np.zeros((3, 5))
    for own in held:
        places = zip(*sketch.places(domain, own), strict=True)
        expected += [np.sign(np.bincount(buckets, signs, 5)) for buckets, signs in places]
    start, nobody = np.cumsum([0, *map(len, held)]), np.zeros(len(held), np.int64)
    users = Users(nobody.astype(np.uint64), start, np.concatenate(held), nobody)
    assert (sketch.table(sketch.encode(users, domain, rng)) == expected).all()
