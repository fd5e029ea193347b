import itertools
import math

import numpy as np
import pytest
from scipy import stats
from scipy.sparse.csgraph import connected_components

from fedfreq.errors import InputError, RefusedError
from fedfreq.summation import BREACH, Cohort, check_cohort
from fedfreq.summation.secure_server import draw_graph


@pytest.mark.parametrize(
    "expected",
    [
        Cohort(3, 1, 0, 2, 3),
        Cohort(4, 1, 1, 3, 3),
        Cohort(20, 1, 5, 19, 11),
        Cohort(100, 5, 13, 16, 6),
        Cohort(500, 25, 50, 32, 17),
        Cohort(1000, 50, 100, 36, 19),
        Cohort(10_000, 500, 1000, 42, 22),
    ],
)
def test_default_cohorts(expected):
    assert Cohort.derive(expected.size) == expected


def test_shares_round_up_but_float_error_does_not():
    assert 0.07 * 100 > 7
    assert Cohort.derive(100, colluders=0.07).colluders == 7
    assert Cohort.derive(101, colluders=0.07).colluders == 8
    assert Cohort.derive(100, colluders=1e-11).colluders == 1
    assert Cohort.derive(100, max_dropout=0).dropouts == 0


@pytest.mark.parametrize(("colluders", "dropout"), [(0.05, 0.1), (0, 0), (0, 0.45), (0.3, 0.2)])
def test_derived_cohorts_meet_both_bounds(colluders, dropout):
    for size in [*range(3, 60), 99, 250, 3001]:
        cohort = Cohort.derive(size, colluders, dropout)
        n, c, d, k, t = vars(cohort).values()
        check_cohort(cohort, size, colluders)
        assert cohort.honest >= 2
        assert cohort.complete or size > 40
        if cohort.complete:
            assert max(c, n / 2) < t <= n - d
        else:
            assert n * stats.hypergeom.sf(k - t, n - 1, d, k) <= 2**-20
        at_limit = cohort.honest == 2 or d == (n - 1) // 2
        assert at_limit or (stats.binom.sf(d, n, dropout / 2) < 1e-3 and d >= dropout * n - 1e-9)


@pytest.mark.parametrize(("size", "neighbours"), [(500, 20), (500, 32), (10_000, 42), (100, 14)])
def test_breach_agrees_with_scipy(size, neighbours):
    cohort = Cohort.derive(size, neighbours=neighbours)
    n, c, d, k, t = vars(cohort).values()
    exposed = (n - c) * stats.hypergeom.sf(t - 1, n - 1, c, k)
    split = math.comb(n, 2) * stats.hypergeom.pmf(k, n, c + d, k)
    assert cohort.breach == pytest.approx(exposed + split, rel=1e-5, abs=0)


@pytest.mark.parametrize(
    "cohort",
    [
        Cohort(12, 0, 4, 4, 2),
        Cohort(12, 3, 0, 4, 3),
        Cohort(12, 3, 1, 4, 3),
        Cohort(13, 4, 2, 6, 4),
    ],
)
def test_breach_bounds_the_chance_over_every_placement(cohort):
    graph = np.zeros((cohort.size, cohort.size), bool)
    for position, neighbours in draw_graph(cohort):
        graph[position, neighbours] = True
    everyone, outcomes = set(range(cohort.size)), []
    for bad in itertools.combinations(everyone, cohort.colluders + cohort.dropouts):
        honest = sorted(everyone.difference(bad))
        split = connected_components(graph[np.ix_(honest, honest)])[0] > 1
        for corrupt in itertools.combinations(bad, cohort.colluders):
            known = np.delete(graph[:, corrupt].sum(axis=1), corrupt) if corrupt else [0]
            outcomes.append(split or max(known) >= cohort.threshold)
    assert 0 < np.mean(outcomes) <= cohort.breach < 4 * np.mean(outcomes)


@pytest.mark.parametrize("size", [3, 4, 41, 500])
def test_graph_is_regular_and_symmetric(size):
    cohort = Cohort.derive(size)
    edges = {(node, peer) for node, peers in draw_graph(cohort) for peer in peers if peer != node}
    assert len(edges) == size * cohort.neighbours
    assert edges == {(peer, node) for node, peer in edges}


def test_graph_is_drawn_afresh():
    assert dict(draw_graph(Cohort.derive(100))) != dict(draw_graph(Cohort.derive(100)))


def test_unsound_thresholds_are_certain_breaches():
    assert Cohort(10, 1, 2, 9, 6).breach == 0
    assert Cohort(10, 1, 2, 9, 5).breach == 1
    assert Cohort(10, 6, 2, 9, 6).breach == 1
    assert Cohort.unmasked(10, 2).breach == 1


def test_given_neighbours_are_made_even_or_complete():
    assert Cohort.derive(100, neighbours=7).neighbours == 8
    assert Cohort.derive(100, neighbours=5000).neighbours == 99
    assert Cohort.derive(500, neighbours=2).breach > BREACH


@pytest.mark.parametrize(
    "numbers",
    [
        (10, 5, 4, 9, 6),
        (10, -1, 1, 9, 6),
        (10.0, 1, 1, 9, 6),
        (10, True, 1, 9, 6),
        (10, 1, 1, 10, 6),
        (10, 1, 1, 5, 3),
        (10, 1, 1, 4, 6),
        (10, 1, 1, 9, 10),
        (10, 1, 1, 9, 0),
        (10, 0, 0, 0, 1),
        (0, 0, 0, 0, 0),
        (10**12, 0, 0, 4, 2),
        (10**5, 0, 0, 10**4, 2),
    ],
)
def test_inconsistent_cohorts_cannot_be_built(numbers):
    with pytest.raises(ValueError, match="Cohort"):
        Cohort(*numbers)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2,), "needs 2 honest nodes"),
        ((1, 0), "needs 2 honest nodes"),
        ((100, 0.6, 0.45), "together under 1"),
        ((100, math.nan), "--colluders"),
        ((10_000, 0.45, 0.45), "at most 1,000 neighbours"),
        ((2_000_000,), "raise --rounds"),
    ],
)
def test_impossible_cohorts_get_a_clear_error(arguments, message):
    with pytest.raises(InputError, match=message):
        Cohort.derive(*arguments)


@pytest.mark.parametrize(
    ("cohort", "message"),
    [
        (Cohort.derive(9), "floor of 10"),
        (Cohort.derive(100, colluders=0.04), "4 colluders"),
        (Cohort.derive(500, neighbours=20), "risk a breach"),
        (Cohort(10, 1, 2, 9, 2), "risk a breach"),
    ],
)
def test_a_node_refuses_a_cohort_under_its_floors(cohort, message):
    with pytest.raises(RefusedError, match=message):
        check_cohort(cohort, min_size=10, min_colluders_share=0.05)
