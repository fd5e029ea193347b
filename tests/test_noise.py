import math

import numpy as np
import pytest
from scipy import stats

from fedfreq.privacy.accounting import MAX_VARIANCE
from fedfreq.privacy.noise import draw, fourth_cumulant, skellam, tail
from fedfreq.randomness import generator


def side(variance, dispersion, share=1):
    """SciPy's law of one of the two terms. Its p is the chance to stop: v / 2 = r (1 - p) / p^2."""
    if not dispersion:
        return stats.poisson(share * variance / 2)
    return stats.nbinom(share / dispersion, 2 / (1 + math.sqrt(1 + 2 * variance * dispersion)))


def masses(variance, dispersion, share=1):
    """The support and the mass function, by direct convolution, exact far into the tails."""
    half = side(variance, dispersion, share).pmf(np.arange(60 + variance + 60 * variance**0.5))
    half = half[half > 1e-40]
    return np.arange(1 - len(half), len(half)), np.convolve(half, half[::-1])


def fit(drawn, variance, dispersion, share=1):
    """The chi-square p-value, over bins that end at quantiles from far in one tail to the other."""
    support, mass = masses(variance, dispersion, share)
    cdf = np.cumsum(mass)
    levels = np.geomspace(20 / len(drawn), 0.5, 15)
    lower = support[np.searchsorted(cdf, levels)]
    edges = np.unique([*lower, *(-lower - 1)])
    seen = np.bincount(np.searchsorted(edges, drawn), minlength=len(edges) + 1)
    law = np.diff([0, *cdf[edges - support[0]], 1])
    return stats.chisquare(seen, law * len(drawn)).pvalue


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
    bound = tail(variance, 0, 1, 1e-9)
    assert 2 * stats.skellam.cdf(-bound - 1, variance / 2, variance / 2) <= 1e-9


@pytest.mark.parametrize("variance", [0.3, 40.0])
def test_dispersion_zero_draws_skellam_bit_for_bit(variance):
    wanted = np.repeat([9 * variance, variance], [3, 1000])
    assert np.array_equal(draw(wanted, 0, 0.3, generator(1)), skellam(wanted * 0.3, generator(1)))


@pytest.mark.parametrize("dispersion", [0.02, 0.4, 1])
@pytest.mark.parametrize(("variance", "share"), [(0.2, 1), (30, 1), (30, 3), (900, 0.01)])
def test_a_share_follows_its_law_in_common_and_wider_cells(variance, dispersion, share):
    noise = draw(np.repeat([5.0 * variance, variance], 100_000), dispersion, share, generator(2))
    assert fit(noise[:100_000], 5 * variance, dispersion, share) > 1e-3
    assert fit(noise[100_000:], variance, dispersion, share) > 1e-3


@pytest.mark.parametrize("dispersion", [0.1, 1])
def test_many_tiny_shares_add_up_to_the_whole(dispersion):
    rng, variance = generator(3), np.repeat([800.0, 8.0], [3000, 20_000])
    total = sum(draw(variance, dispersion, 1 / 2000, rng) for _ in range(2000))
    assert fit(total[:3000], 800, dispersion) > 1e-3
    assert fit(total[3000:], 8, dispersion) > 1e-3


@pytest.mark.parametrize("variance", [1e6, MAX_VARIANCE])
def test_tiny_shares_of_wide_noise_add_up_to_laplace(variance):
    rng, wanted = generator(4), np.repeat([variance, variance / 4], 3000)
    total = sum(draw(wanted, 1, 1 / 1000, rng) for _ in range(1000))
    for scaled in np.split(total / np.sqrt(wanted / 2), 2):
        assert stats.kstest(scaled, "laplace").pvalue > 1e-3


@pytest.mark.parametrize("dispersion", [5e-324, 1e-25, 1e-9])
@pytest.mark.parametrize("variance", [0.5, 30.0])
def test_a_tiny_dispersion_is_skellam(variance, dispersion):
    assert fit(draw(np.full(100_000, variance), dispersion, 1, generator(5)), variance, 0) > 1e-3


@pytest.mark.parametrize("dispersion", [0, 5e-324, 1e-12, 0.3, 1])
@pytest.mark.parametrize("share", [1e-6, 3])
def test_extreme_variances_stay_within_their_tail(dispersion, share):
    for variance in (0.0, 1e-9, MAX_VARIANCE):
        noise = draw(np.full(1000, variance), dispersion, share, generator(6))
        assert np.abs(noise).max() <= tail(variance, dispersion, share, 1e-9)


@pytest.mark.parametrize("dispersion", [1e-4, 0.1, 0.6, 1])
@pytest.mark.parametrize("variance", [0.001, 2.0, 900.0])
@pytest.mark.parametrize("share", [0.01, 1, 3])
def test_the_tail_bound_is_valid_and_close(variance, dispersion, share):
    support, mass = masses(variance, dispersion, share)
    exact = -support[np.searchsorted(2 * np.cumsum(mass), 1e-16, "right")]
    assert exact <= tail(variance, dispersion, share, 1e-16) <= 1.4 * exact + 1


@pytest.mark.parametrize("dispersion", [0, 0.3, 1])
def test_the_fourth_cumulant_scales_with_the_share(dispersion):
    support, mass = masses(7.0, dispersion, 1.5)
    assert mass @ support**2 == pytest.approx(1.5 * 7)
    exact = mass @ support**4 - 3 * (1.5 * 7) ** 2
    assert exact == pytest.approx(1.5 * fourth_cumulant(7.0, dispersion))
