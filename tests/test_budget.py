"""Composition: the divergences, the guarantee that they give, and how many queries fit."""

import math
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache

import numpy as np
import pytest
from dp_accounting.pld.privacy_loss_distribution import from_two_probability_mass_functions
from dp_accounting.rdp.rdp_privacy_accountant import compute_epsilon
from fleets import CODES, DeployedGrid, hospitals
from scipy import stats
from scipy.special import ive, logsumexp

from fedfreq.errors import RefusedError, RoundFailedError
from fedfreq.privacy import budget, renyi
from fedfreq.privacy.accounting import Moves
from fedfreq.privacy.budget import Entry, check, check_promise, composed, dearest_rest, repeats
from fedfreq.privacy.noise import odds
from fedfreq.privacy.policy import Policy
from fedfreq.protocols.base import Cost
from fedfreq.protocols.sketch.protocol import Sketch
from fedfreq_strategies import FedFreq

LIMITS = Policy().limits
REACH = 400


def log_masses(variance, dispersion):
    """Of the outcomes from -REACH to REACH, by SciPy and not by the accountant's recurrence."""
    outcomes = np.abs(np.arange(-REACH, REACH + 1))
    if not dispersion:
        return np.log(ive(outcomes, variance))
    side = stats.nbinom.logpmf(
        range(4 * REACH), 1 / dispersion, 1 / (1 + odds(variance, dispersion))
    )
    return np.array([logsumexp(side[k:] + side[: len(side) - k]) for k in outcomes])


@pytest.mark.parametrize("dispersion", [0, 0.12, 0.56, 1])
@pytest.mark.parametrize(("count", "stack"), [(1, False), (5, True)])
def test_divergences_are_those_of_the_mass_function_or_just_above(dispersion, count, stack):
    m = log_masses(200, dispersion)
    found = renyi.of_moves((Moves(200, count, stack, dispersion),))
    for a, ours in zip(renyi.ORDERS, found, strict=True):
        one, two = (logsumexp(a * m[s:] + (1 - a) * m[:-s]) / (a - 1) for s in (1, 2))
        exact = one + 2 * two * stack
        assert exact <= ours <= exact * 1.001


def with_delta(delta):
    """Limits whose delta is large enough, beside their epsilon, to spare the filters' share."""
    return Policy(total_delta=delta, total_epsilon=delta).limits


def test_wide_noise_pure_rounds_and_the_conversion():
    for a, ours in zip(renyi.ORDERS, renyi.of_moves((Moves(1e8, 1000),)), strict=True):
        assert 1 <= ours / (a * 1000 / 2e8) < 1.001
    assert renyi.of_moves((Moves(0, 1),)) == (math.inf,) * 3
    p = np.array([math.e, 1]) / (math.e + 1)
    for a, ours in zip(renyi.ORDERS, renyi.of_pure(1), strict=True):
        assert 1 <= ours / (math.log(p**a @ p[::-1] ** (1 - a)) / (a - 1)) < 1.001
        assert renyi.to_epsilon(2, a, 1e-6) == pytest.approx(compute_epsilon([a], [2], 1e-6)[0])
    assert math.fsum([budget._ADDITION, *budget._FILTERS, budget._FAILURES]) <= 1


@cache
def sketch(bound, epsilon=1.0, delta=1e-6, adjacency="add-remove"):
    protocol = Sketch(20, 1, 20, bound, True, sizes=True).noised(epsilon, delta, adjacency)
    own, other = (protocol.cost(delta, a).epsilon for a in (adjacency, "replace"))
    known = (renyi.of_moves(protocol.moves(a)) for a in (adjacency, "replace"))
    return replace(Entry("", 0, 0, "all", adjacency, own, other, delta, "", "", "", *known), **NOW)


NOW = {"time": datetime.now(UTC).isoformat()}


def opaque(epsilon, delta=0.0, adjacency="add-remove"):
    return Entry("", 0, 0, "all", adjacency, epsilon, epsilon, delta)


def admitted(rounds, limits=LIMITS):
    """The rounds that are answered before the first refusal, each a query of its own."""
    past = []
    for number, entry in enumerate(rounds):
        try:
            check(past, entry := replace(entry, query=str(number)), limits)
        except RefusedError:
            break
        past.append(entry)
    return past


@pytest.mark.parametrize("dispersion", [0, 0.3, 1])
def test_what_is_admitted_is_private_by_dp_accounting(dispersion):
    divergences = renyi.of_moves((Moves(200, 16, False, dispersion),))
    count = len(admitted([replace(opaque(2, 1e-6), divergences=divergences)] * 99))
    masses = log_masses(200, dispersion)
    pair = [dict(enumerate(masses, shift)) for shift in (0, 1)]
    exact = from_two_probability_mass_functions(*pair).self_compose(16 * count)
    assert 6 < exact.get_epsilon_for_delta(1e-4) <= 8


@pytest.mark.parametrize(("epsilon", "delta"), [(1.0, 1e-6), (0.8, 1e-5), (2.0, 1e-5), (0.1, 1e-5)])
def test_no_kind_of_query_fits_less_often_than_by_addition(epsilon, delta):
    added = min(int(8 / epsilon), round(1e-4 / delta))
    kinds = [opaque(epsilon, delta), opaque(epsilon)]
    for adjacency in ("add-remove", "replace"):
        sketches = [sketch(bound, epsilon, delta, adjacency) for bound in (1, 2, 16)]
        for entry in sketches:
            assert np.less(renyi.least(epsilon, delta), entry.divergences).all()
        for rounds in (*([kind] for kind in kinds + sketches), sketches, kinds + sketches):
            if len(rounds) < 5 or added < 10:
                assert len(admitted((rounds * added)[:added])) == added


def test_rounds_of_unknown_noise_are_only_added():
    assert len(admitted([opaque(1)] * 20)) == 8
    assert len(admitted([opaque(0.1, 1e-5)] * 20)) == 10
    assert len(admitted([sketch(16), opaque(1, 1e-6), *[sketch(16)] * 20])) == 8
    assert len(admitted([sketch(16), *[opaque(0.1, 1e-5)] * 20])) == 10
    assert 20 < len(admitted([opaque(1, 1e-6), *[sketch(16)] * 99])) < 35


def test_one_round_under_replacement_reprices_the_others():
    past = admitted([sketch(16)] * 99)
    assert len(past) == 1 + repeats(past[:1], LIMITS) >= 30
    assert len(admitted([*past[:25], opaque(0.01, 0, "replace")])) == 25


def test_a_pilot_and_its_rest_cost_the_dearer_in_every_total():
    whole = admitted([sketch(16)] * 30)
    parts = [replace(e, part=part) for e in whole for part in ("pilot", "rest")]
    assert (
        composed(parts, with_delta(1e-4))
        == composed(whole, with_delta(1e-4))
        < composed(whole * 2, with_delta(1e-4))
    )


def test_breaches_of_the_secure_sum_are_paid_for():
    rounds = [replace(sketch(16), query=str(n), divergences=(0.0,) * 3) for n in range(20)]
    assert composed(rounds[:5], with_delta(1e-8)) < 8
    assert composed(rounds, with_delta(1e-8)) == math.inf


def test_a_promise_of_unknown_noise_may_use_the_whole_delta():
    hoped = replace(opaque(0.8, 1e-5), divergences=renyi.least(0.8, 1e-5))
    check_promise(admitted([opaque(0.8, 1e-5)] * 9), hoped, LIMITS)


def test_every_period_of_budget_days_keeps_to_the_total():
    start, limits, past = datetime(2030, 1, 1, tzinfo=UTC), Policy(budget_days=30).limits, []
    for day in range(70):
        entry = replace(opaque(1), query=str(day), time=(start + timedelta(day)).isoformat())
        if len(admitted([*past, entry], limits)) > len(past):
            past.append(entry)
    assert [int(e.query) for e in past] == [*range(8), *range(31, 39), *range(62, 70)]
    assert len(admitted(past)) == 8


def test_the_opening_rounds_do_not_begin_again_when_older_ones_expire():
    """Or else the server could choose, by when it asks, how a period's delta is split."""
    old = replace(sketch(16), time=(datetime.now(UTC) - timedelta(31)).isoformat())
    past = admitted([old, *[opaque(0.1, 1e-5)] * 20], Policy(budget_days=30).limits)
    assert len(past) == 1 + 9


@pytest.mark.parametrize(("epsilon", "delta"), [(0.1, 1e-5), (0.92, 9.2e-7), (2, 1e-9), (6, 1e-5)])
@pytest.mark.parametrize("adjacency", ["add-remove", "replace"])
def test_no_sketch_costs_more_than_the_dearest_rest(epsilon, delta, adjacency):
    pilot = replace(sketch(1, adjacency=adjacency), part="pilot")
    rest = dearest_rest(pilot, Cost(epsilon, delta))
    for rows, bound in [(1, 1), (1, 2), (1, 4), (1, 16), (2, 1), (3, 1), (3, 3), (7, 4096)]:
        shape = Sketch(5000, rows, 5000, bound, rows == 1, sizes=bound > 1)
        protocol = shape.noised(epsilon, delta, adjacency)
        assert protocol.cost(delta, "replace").epsilon <= rest.replace_epsilon
        for each, most in ((adjacency, rest.divergences), ("replace", rest.replace_divergences)):
            assert np.less_equal(renyi.of_moves(protocol.moves(each)), most).all()


@pytest.mark.parametrize(
    ("epsilon", "delta", "added"), [(1, 1e-6, 8), (0.8, 1e-5, 10), (2, 1e-5, 4)]
)
@pytest.mark.parametrize("bound", [1, 2, 16])
def test_room_for_the_dearest_rest_loses_nothing_against_addition(epsilon, delta, added, bound):
    pilot, rest = (sketch(k, s * epsilon, s * delta) for k, s in ((1, 0.08), (bound, 0.92)))
    past = []
    for query in map(str, range(added)):
        past.append(first := replace(pilot, query=query))
        check(past, dearest_rest(first, Cost(epsilon, delta)), LIMITS)
        past.append(replace(rest, query=query, round=1))


@pytest.mark.parametrize("options", [{"max_items": 1}, {"max_items": 16}, {}])
@pytest.mark.parametrize("queries", [1, 2])
def test_a_total_of_exactly_so_many_default_queries_admits_them(tmp_path, queries, options):
    configs = hospitals(tmp_path, 1, 50, total_epsilon=float(queries), total_delta=queries * 1e-6)
    for _ in range(queries):
        FedFreq(CODES, nodes=1, **options).start(DeployedGrid(configs))
    with pytest.raises(RoundFailedError, match="over budget"):
        FedFreq(CODES, nodes=1, **options).start(DeployedGrid(configs))
