import math

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy import stats

from fedfreq.errors import InputError
from fedfreq.privacy.accounting import Moves, calibrate, epsilon_spent
from fedfreq.privacy.noise import skellam, tail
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


@pytest.mark.parametrize("variance", [0.2, 1.9, 30.0])
def test_the_sampler_is_skellam(variance):
    wanted = np.repeat([variance, 3 * variance], 50_000)
    noise = skellam(wanted, generator(1))
    for drawn, v in ((noise[:50_000], variance), (noise[50_000:], 3 * variance)):
        reach = math.ceil(2.5 * math.sqrt(v))
        seen = np.bincount(drawn.clip(-reach, reach) + reach)
        law = np.diff([0, *stats.skellam.cdf(np.arange(-reach, reach), v / 2, v / 2), 1])
        assert stats.chisquare(seen, law * len(drawn)).pvalue > 1e-3


@pytest.mark.parametrize("variance", [0.05, 3.0, 9000.0])
def test_the_tail_bound_holds(variance):
    bound = tail(variance, 1e-9)
    assert 2 * stats.skellam.cdf(-bound - 1, variance / 2, variance / 2) <= 1e-9


def test_unseeded_generators_never_repeat_and_seeded_ones_follow_their_labels():
    assert len({generator().integers(2**63) for _ in range(100)}) == 100
    draws = [generator(1, "node", label).integers(2**63) for label in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]
