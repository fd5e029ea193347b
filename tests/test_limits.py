"""The stated limits fit in memory, and a query past one is refused before any node is asked."""

import tracemalloc

import numpy as np
import pytest

from fedfreq.data import builtin
from fedfreq.domain import MAX_ITEMS, Domain
from fedfreq.errors import InputError
from fedfreq.options import Options
from fedfreq.protocols.base import MAX_CELLS, RoundSum
from fedfreq.protocols.sketch import memory
from fedfreq.protocols.sketch.bayes import bayes
from fedfreq.protocols.sketch.median import median
from fedfreq.protocols.sketch.protocol import Sketch
from fedfreq.simulation.datasets import load_dataset
from fedfreq.users import Users
from fedfreq_strategies.query import Query

DOMAIN = Domain.of(range(20_000))


def rounds(count, rows, width):
    rng = np.random.default_rng(0)
    sketches = [Sketch(len(DOMAIN), rows, width, sign_salt=n) for n in range(count)]
    users = [Users.one_item_each(rng.zipf(1.3, 2000) % len(DOMAIN)) for _ in sketches]
    return [RoundSum(s, n, s.encode(users[n], DOMAIN, rng)) for n, s in enumerate(sketches)]


def first_round(items, **options):
    """The domain is a stand-in that has only a length."""
    given = Options.of({"aggregation": "plain", "noise": "central"} | options)
    nodes = dict.fromkeys(range(3 * (given.rounds or 1)), -1)
    return Query.plan("0" * 32, given, Domain(("",) * items), nodes, {}).next_round()


@pytest.mark.parametrize("estimator", [bayes, median])
def test_blocks_do_not_change_an_estimate(estimator, monkeypatch):
    sums = rounds(2, 5, 100)
    whole = estimator(sums, DOMAIN).frequency
    monkeypatch.setattr(memory, "_BLOCK_EDGES", 15_001)
    assert 4000 * np.abs(estimator(sums, DOMAIN).frequency - whole).max() < 0.1


@pytest.mark.parametrize(("estimator", "most"), [(bayes, 9), (median, 1)])
def test_an_edge_takes_few_bytes(estimator, most, monkeypatch):
    monkeypatch.setattr(memory, "_BLOCK_EDGES", 10_000)
    monkeypatch.setattr(memory, "_STRONG_EDGES", 10_000)
    sums, _ = rounds(1, 64, 20), DOMAIN.fingerprints
    tracemalloc.start()
    estimator(sums, DOMAIN)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < most * 64 * len(DOMAIN)


@pytest.mark.parametrize(
    ("sketch", "tables"),
    [
        (Sketch(MAX_ITEMS, 7, MAX_CELLS // 7, values=True), 1),
        (Sketch(MAX_ITEMS, 1, 3 * MAX_ITEMS, dense=True, values=True), 1),
        (Sketch(MAX_ITEMS, 5, 1000), 40),
        (Sketch(150_000, 5, 1000), 1333),
    ],
)
def test_the_stated_limits_are_allowed(sketch, tables):
    assert memory.decoding_bytes(sketch, tables, tables) <= memory.MAX_BYTES


@pytest.mark.parametrize("pilot", [{}, {"max_items": 1}])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rounds": 200, "width": 1000}, "items x rows x rounds is at most 1,000,000,000"),
        ({"rounds": 50, "width": 100_000}, r"would need about \d+\.\d GB"),
        ({"rounds": 500, "rows": 1, "width": 10**6}, "rounds x cells is at most 400,000,000"),
        ({"rounds": 900, "width": 100_000, "estimator": "median"}, "rounds x cells"),
    ],
)
def test_a_query_that_cannot_fit_is_refused_before_its_first_round(options, words, pilot):
    with pytest.raises(InputError, match=words):
        first_round(10**6, **options, **pilot)


def test_a_table_that_a_pilot_will_size_is_refused_before_the_pilot():
    with pytest.raises(InputError, match="--hashes shared"):
        first_round(10**6, rounds=200)
    assert first_round(10**6, rounds=200, hashes="shared").name == "the pilot"


def test_a_local_protocol_keeps_no_more_than_the_sketch():
    with pytest.raises(InputError, match="rounds x cells"):
        first_round(10**6, rounds=500, protocol="privkv", noise=None)


def test_privkvm_counts_its_dummy_means_toward_the_limit():
    domain, nodes = Domain(("",) * 10**6, np.zeros((1, 2))), dict.fromkeys(range(3), -1)

    def plan(**more):
        given = Options.of({"protocol": "privkvm", "aggregation": "plain"} | more)
        return Query.plan("0" * 32, given, domain, nodes, {}).next_round()

    assert plan(passes=18)
    assert plan(passes=19, variant="virtual")
    with pytest.raises(InputError, match="keys x passes"):
        plan(passes=19)


def test_one_round_of_a_huge_dense_table_is_read_without_the_others(monkeypatch):
    sketch, rng = Sketch(len(DOMAIN), 1, len(DOMAIN), dense=True), np.random.default_rng(0)
    held = [rng.zipf(1.3, 2000) % len(DOMAIN) for _ in range(3)]
    vectors = (sketch.encode(Users.one_item_each(items), DOMAIN, rng) for items in held)
    sums = [RoundSum(sketch, cohort, vector) for cohort, vector in enumerate(vectors)]
    monkeypatch.setattr("fedfreq.protocols.sketch.decoding.MOST_HELPED", len(DOMAIN) - 1)
    monkeypatch.setattr("fedfreq.protocols.sketch.propagation._Beliefs", None)
    counts = 2000 * bayes(sums, DOMAIN, only=1).frequency
    assert counts == pytest.approx(np.bincount(held[1], minlength=len(DOMAIN)))


def test_saved_rounds_that_cannot_fit_are_not_decoded(monkeypatch):
    monkeypatch.setattr(memory, "MAX_EDGES", 5 * len(DOMAIN))
    with pytest.raises(InputError, match="--estimator median"):
        bayes(rounds(4, 5, 100), DOMAIN)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"users": builtin.MAX_SYNTHETIC_USERS + 1, "keys": 1}, "at most 50,000,000 users"),
        ({"users": 5_000_001}, "users times keys is at most 500,000,000"),
        ({"users": 400_001, "statistic": "total"}, "users times keys is at most 40,000,000"),
    ],
)
def test_a_synthetic_set_past_a_limit_is_not_drawn(options, words):
    with pytest.raises(InputError, match=words):
        load_dataset("linear", Options.of(options), np.random.default_rng(0))
