import math
from functools import reduce

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy import stats
from test_noise import masses as family_masses

from fedfreq.errors import InputError
from fedfreq.privacy.accounting import (
    MAX_VARIANCE,
    Moves,
    best_dispersion,
    calibrate,
    epsilon_spent,
)
from fedfreq.randomness import generator


def masses(variance):
    reach = int(9 * math.sqrt(variance)) + 12
    support = np.arange(-reach, reach + 1)
    return support, stats.skellam.pmf(support, variance / 2, variance / 2)


def reference(parts, delta):
    """Google's accountant, on SciPy's mass function. It rounds every loss up by at most 1e-5."""
    total = pld.identity(value_discretization_interval=1e-5)
    for variance, shift, count in parts:
        support, mass = masses(variance)
        logs = np.log(mass).tolist()
        pair = [dict(zip((support + s).tolist(), logs, strict=True)) for s in (0, shift)]
        one = pld.from_two_probability_mass_functions(*pair, value_discretization_interval=1e-5)
        total = total.compose(one.self_compose(count)) if count else total
    return total.get_epsilon_for_delta(delta)


def optimistic(parts, dispersion, delta, interval):
    """Google's accountant, with every loss rounded down: a lower bound on epsilon."""
    total = pld.identity(interval, pessimistic_estimate=False)
    for variance, shift, count in (part for part in parts if part[2]):
        support, mass = family_masses(variance, dispersion)
        support, logs = support[mass > 1e-25], np.log(mass[mass > 1e-25]).tolist()
        pair = [dict(zip((support + s).tolist(), logs, strict=True)) for s in (0, shift)]
        one = pld.from_two_probability_mass_functions(*pair, False, interval)
        total = total.compose(one.self_compose(count))
    return total.get_epsilon_for_delta(delta)


@pytest.mark.parametrize(
    "release",
    [[(88.5, 5)], [(6600, 5)], [(6.25, 5)], [(1.0, 1)], [(400, 20), (2000, 1), (5000, 2)]],
)
def test_agrees_with_an_independent_accountant(release):
    ours = epsilon_spent(tuple(Moves(*moves) for moves in release), 1e-6)
    theirs = reference([(variance, 1, count) for variance, count in release], 1e-6)
    assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("variance", [0.3, 4.0, 50.0])
def test_delta_holds_by_direct_enumeration(variance):
    epsilon = epsilon_spent((Moves(variance, 3),), 1e-5)
    mass = np.pad(masses(variance)[1], 1)
    p, q = (np.einsum("i,j,k", m, m, m) for m in (mass, np.roll(mass, 1)))
    assert 0.98e-5 < np.maximum(p - math.exp(epsilon) * q, 0).sum() <= 1e-5


def test_stacking_covers_every_mix_of_single_and_double_moves():
    ours = epsilon_spent((Moves(60.0, 8, may_stack=True),), 1e-6)
    mixes = [reference([(60, 2, twos), (60, 1, 8 - 2 * twos)], 1e-6) for twos in range(5)]
    assert ours == pytest.approx(max(mixes), rel=1e-3)


@pytest.mark.parametrize("target", [0.01, 0.1, 1, 4, 20])
def test_calibration_inverts_accounting(target):
    variance = calibrate(lambda scale: (Moves(scale, 5),), target, 1e-6)
    assert 0.999 * target < epsilon_spent((Moves(variance, 5),), 1e-6) <= target


@pytest.mark.parametrize("variance", [0.0, -1.0, math.nan, math.inf])
def test_no_real_noise_costs_everything(variance):
    assert epsilon_spent((Moves(100.0, 1), Moves(variance, 1)), 1e-6) == math.inf


def test_a_guarantee_out_of_reach_is_an_error():
    with pytest.raises(InputError, match="raise --epsilon"):
        calibrate(lambda scale: (Moves(scale, 200_000),), 0.001, 1e-9)


@pytest.mark.parametrize("dispersion", [0, 0.05, 0.4, 0.95, 1])
@pytest.mark.parametrize(
    "release",
    [
        [(2.0, 1, False)],
        [(0.3, 8, True)],
        [(150.0, 12, False)],
        [(400.0, 21, True)],
        [(30.0, 3, False), (3000.0, 1, False), (9000.0, 2, False)],
    ],
)
def test_the_family_lies_just_above_an_optimistic_accountant(release, dispersion):
    ours = epsilon_spent(tuple(Moves(*moves, dispersion) for moves in release), 1e-6)
    parts = []
    for variance, count, stack in release:
        parts += [(variance, 2, stack * count // 2), (variance, 1, count % 2 if stack else count)]
    theirs = optimistic(parts, dispersion, 1e-6, 2e-4)
    assert theirs <= ours <= 1.01 * theirs


@pytest.mark.parametrize("dispersion", [0.3, 1])
def test_thousands_of_cells_lie_just_above_an_optimistic_accountant(dispersion):
    ours = epsilon_spent((Moves(4000.0, 2000, dispersion=dispersion),), 1e-6)
    theirs = optimistic([(4000.0, 1, 2000)], dispersion, 1e-6, 1e-5)
    assert theirs <= ours <= 1.01 * theirs


@pytest.mark.parametrize("dispersion", [0, 0.3, 1])
@pytest.mark.parametrize("variance", [0.3, 20.0])
def test_no_mix_of_moves_is_worse_than_stacking_every_pair(variance, dispersion):
    ours = epsilon_spent((Moves(variance, 7, True, dispersion),), 1e-4)
    for twos in range(4):
        mix = [(variance, 2, twos), (variance, 1, 7 - 2 * twos)]
        assert optimistic(mix, dispersion, 1e-4, 1e-3) <= ours


@pytest.mark.parametrize("dispersion", [0.05, 0.5, 0.999, 1])
@pytest.mark.parametrize(
    ("variance", "shifts"),
    [(0.001, (1, 1)), (3.0, (1, 1)), (3.0, (2, 1)), (2e4, (1,)), (2e4, (2,))],
)
def test_the_family_by_direct_enumeration(variance, shifts, dispersion):
    epsilon = epsilon_spent((Moves(variance, sum(shifts), 2 in shifts, dispersion),), 1e-5)
    mass = np.pad(family_masses(variance, dispersion)[1], 2)
    p = reduce(np.outer, [mass] * len(shifts))
    q = reduce(np.outer, [np.roll(mass, shift) for shift in shifts])
    at, below = (np.maximum(p - math.exp(e) * q, 0).sum() for e in (epsilon, 0.998 * epsilon))
    assert at <= 1e-5 < below


@pytest.mark.parametrize("dispersion", [0, 0.5, 0.999])
def test_wide_noise_is_priced_as_its_continuous_limit(dispersion):
    """Epsilon and delta both fall as the deviation grows."""
    wide, narrow = (
        scale * epsilon_spent((Moves(scale**2, 10, dispersion=dispersion),), 1e-4 / scale)
        for scale in (1e5, 1e3)
    )
    assert wide == pytest.approx(narrow, rel=2e-3)


@pytest.mark.parametrize("may_stack", [False, True])
@pytest.mark.parametrize("delta", [0, 1e-6])
@pytest.mark.parametrize(("pure", "count"), [(1e-6, 1), (0.1, 7), (1, 30), (7, 4096)])
def test_laplace_never_costs_more_than_its_pure_epsilons(pure, count, delta, may_stack):
    variance = 0.5 / math.sinh(pure / 2) ** 2
    spent = epsilon_spent((Moves(variance, count, may_stack, 1),), delta)
    assert spent <= count * pure * (1 + 1e-12)
    assert delta or spent == pytest.approx(count * pure, rel=1e-12)


@pytest.mark.parametrize(
    "moves",
    [
        *(Moves(9.0, 1, dispersion=d) for d in (-0.1, 1.001, math.nan, math.inf)),
        *(Moves(v, 1, dispersion=1) for v in (0.0, math.nan, 2 * MAX_VARIANCE)),
        Moves(2e11, 1, dispersion=0.5),
        Moves(1e11, 10**12),
        Moves(9.0, -1, dispersion=1),
    ],
)
def test_what_cannot_be_priced_costs_everything(moves):
    assert epsilon_spent((Moves(9.0, 1, dispersion=1), moves), 1e-6) == math.inf


@pytest.mark.parametrize("delta", [-1e-12, math.nan])
def test_no_epsilon_meets_an_impossible_delta(delta):
    assert epsilon_spent((Moves(9.0, 1, dispersion=1),), delta) == math.inf


@pytest.mark.parametrize("dispersion", [0, 0.1, 0.7, 1])
@pytest.mark.parametrize(("target", "count"), [(1e-3, 1), (1, 3), (4, 1000), (50, 7)])
def test_calibration_converges_across_the_family(target, count, dispersion):
    def release(scale):
        return Moves(scale, count, False, dispersion), Moves(300 * scale, 2, False, dispersion)

    assert (
        0.9999 * target <= epsilon_spent(release(calibrate(release, target, 1e-6)), 1e-6) <= target
    )


def deviation(count, target, delta, dispersion, may_stack=False):
    return calibrate(lambda v: (Moves(v, count, may_stack, dispersion),), target, delta) ** 0.5


def test_laplace_reaches_a_tiny_epsilon():
    assert best_dispersion(1, 1e-6, 1e-12) == 1
    assert deviation(1, 1e-6, 1e-12, 1) == pytest.approx(2**0.5 * 1e6, rel=1e-3)


def test_a_huge_epsilon_gets_the_least_noise_that_can_be_priced():
    assert epsilon_spent((Moves(deviation(1, 50, 1e-6, 1) ** 2, 1, dispersion=1),), 1e-6) < 22


@pytest.mark.parametrize(
    ("count", "target", "delta", "may_stack"),
    [
        (1, 1, 1e-6, False),
        (7, 1, 1e-6, False),
        (10, 4, 1e-6, False),
        (32, 1, 1e-10, False),
        (80, 4, 1e-6, False),
        (16, 50, 1e-6, False),
        (20, 1, 1e-6, True),
        (1, 0.01, 0.01, False),
    ],
)
def test_the_best_dispersion_matches_a_full_search(count, target, delta, may_stack):
    least = min(deviation(count, target, delta, d, may_stack) for d in np.linspace(0, 1, 26))
    best = best_dispersion(count, target, delta, may_stack)
    assert deviation(count, target, delta, best, may_stack) <= 1.005 * least


def test_unseeded_generators_never_repeat_and_seeded_ones_follow_their_labels():
    assert len({generator().integers(2**63) for _ in range(100)}) == 100
    draws = [generator(1, "node", label).integers(2**63) for label in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]
