"""Empirical Bayes: a prior learned from many noisy measurements, and their posteriors."""

import math
from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.protocols.tails import MISS, NORMAL, Tails

Z95 = 1.959964
EM_STEPS = 50  # enough for a prior that is learned from its first guess

# Small counts are point masses. Larger ones lie on a geometric grid, each with a deviation of
# _WIDTH grid steps, so that neighbours overlap. A finer grid is sharper, and slower.
_EXACT_COUNTS, _GROWTH, _WIDTH = 10, 1.2, 0.55
_SCALES = np.geomspace(1e-2, 1e2, 200)  # tried for the first guess, relative to the mean count
_MEAN_SLACK = 0.01  # relative; the mean count is never held exactly
_MEANS, _MEAN_SD = 41, 0.03  # the grid over [-1, 1], whose neighbours overlap too
_PSEUDO_COUNTS, _PSEUDO_MEANS = 2, 12  # the first guess's weight in EM; more is steadier but biased
_FEW = 30.0  # a component that explains fewer measurements shares its weight with its neighbours
_MAX_TILT = 0.3  # on a weight's logarithm in one step, since Newton's method can overshoot
_OVERLAP = 0.5  # a posterior counts as normal with this share of its variance within components
# Bins per octave of variance, per standard deviation of a measurement near 0, and per unit of its
# logarithm far from 0. More bins are more exact, and slower.
_BINS_PER_OCTAVE, _BINS_PER_SD, _BINS_PER_LOG = 6, 3, 48
_LOG_FLOOR, _TINY = -80, 1e-12  # guard against underflow and division by zero


@dataclass(frozen=True, eq=False)
class Prior:
    """A Gaussian mixture, in order of centre. All arrays are (components,).

    A component of variance 0 is a point mass. ``pseudo_counts`` are added to the weights in each
    EM step. Learning keeps the mean within ``mean_range``, as far as the measurements allow.
    """

    centre: Floats
    variance: Floats
    weight: Floats
    pseudo_counts: Floats
    mean_range: tuple[float, float] = (-math.inf, math.inf)

    @classmethod
    def over_counts(cls, average: float, most: float, uncertainty: float = 0.0) -> Self:
        """Counts up to ``most``, with a count^-2 tail and a mean of about ``average``."""
        steps = np.ceil(np.log(max(most / _EXACT_COUNTS, 1)) / np.log(_GROWTH))
        centre = np.append(
            np.arange(min(_EXACT_COUNTS, most + 1)), _EXACT_COUNTS * _GROWTH ** np.arange(steps + 1)
        )
        gap = np.gradient(centre)
        variance = np.where(centre < _EXACT_COUNTS, 0, (_WIDTH * gap) ** 2)
        edges = np.concatenate(([0], (centre[1:] + centre[:-1]) / 2, centre[-1:]))
        # Lomax distributions of many scales; take the one whose mean is nearest.
        typical = max(average, uncertainty / 2)
        weights = -np.diff(1 / (1 + edges / (typical * _SCALES[:, None])))
        weights /= weights.sum(axis=1, keepdims=True)
        guess = weights[np.abs(weights @ centre - typical).argmin()]
        low, high = (1 - _MEAN_SLACK) * average, (1 + _MEAN_SLACK) * average
        mean_range = (low - uncertainty, high + uncertainty)
        return cls(centre, variance, guess, _PSEUDO_COUNTS * guess, mean_range)

    @classmethod
    def over_means(cls) -> Self:
        """Uniform over [-1, 1]."""
        centre, guess = np.linspace(-1, 1, _MEANS), np.full(_MEANS, 1 / _MEANS)
        return cls(centre, np.full(_MEANS, _MEAN_SD**2), guess, _PSEUDO_MEANS * guess)

    def of_share(self, share: float) -> Self:
        """A first guess at the counts among a share of the users, who may be unlike the rest."""
        low, high = self.mean_range
        uncertainty = math.sqrt(share) * (high - low) / 2
        return self.over_counts(share * (low + high) / 2, self.centre[-1], uncertainty)

    @property
    def mean(self) -> float:
        return float(self.weight @ self.centre)

    @property
    def median(self) -> float:
        return float(self.centre[np.searchsorted(self.weight.cumsum(), 0.5)])


class Observations:
    """Measurements with errors of known variance and ``tails``, of any one shape, under a prior.

    A posterior depends on the measurement and its variance only, so close pairs are put in one bin
    and the sums over the prior's components are taken once a bin.
    """

    def __init__(
        self, measured: Floats, variance: Floats, prior: Prior, tails: Tails = NORMAL
    ) -> None:
        self.measured, self.variance, self.prior, self.tails = measured, variance, prior, tails
        self._bin, self._size = _bins(measured, variance)
        self._measured = np.bincount(self._bin.ravel(), measured.ravel()) / self._size
        self._variance = np.bincount(self._bin.ravel(), variance.ravel()) / self._size
        # Axes: the tails' normal parts, bins, and the prior's components.
        scales, weights = (nodes[:, None, None] for nodes in tails.mixture)
        gap, noise = self._measured[:, None] - prior.centre, scales * self._variance[:, None]
        precision = 1 / (noise + prior.variance)
        log = np.log(precision) - gap**2 * precision
        log -= log.max(axis=(0, 2), keepdims=True)
        likelihood, gain = (
            weights * np.exp(np.maximum(log / 2, _LOG_FLOOR)),
            prior.variance * precision,
        )
        self._likelihood, self._centre, self._within = (
            likelihood[0],
            gain[0] * gap,
            (gain * noise)[0],
        )
        if len(scales) > 1:
            self._likelihood = likelihood.sum(axis=0)
            likelihood /= self._likelihood
            self._centre = (likelihood * gain).sum(axis=0) * gap
            self._within = (likelihood * (gain * noise + (gain * gap - self._centre) ** 2)).sum(
                axis=0
            )
        self._centre += prior.centre

    def at(self, index: Ints) -> Self:
        """The observations at ``index``, under the same prior."""
        return type(self)(self.measured[index], self.variance[index], self.prior, self.tails)

    def learned(self, steps: int) -> Self:
        """The same observations, under the prior after ``steps`` of smoothed EM."""
        weight, centre = self.prior.weight, self.prior.centre
        # To correct the mean, move only components that the noise confuses with the median.
        noise = np.exp(np.average(np.log(self._variance), weights=self._size))
        free = np.exp(-((centre - self.prior.median) ** 2) / (4 * noise))
        low, high = self.prior.mean_range
        weighted = self._likelihood * self._components()[1]
        for _ in range(steps):
            each = self._size / (self._likelihood @ weight)
            mean = float(each @ weighted @ weight) / self.measured.size
            weight = _smoothed(weight * (each @ self._likelihood)) + self.prior.pseudo_counts
            gap = min(max(mean, low), high) - mean
            weight = _tilted(weight / weight.sum(), centre, free, gap)
        learned = copy(self)
        learned.prior = replace(self.prior, weight=weight)
        return learned

    def moments(self) -> tuple[Floats, Floats]:
        """The posterior means and variances."""
        mean, variance = _mixed(*self._components())
        # Tweedie's formula: the mean's slope in the measurement is the ratio of the two variances.
        slope = variance / self._variance
        slopes = slope[self._bin]
        means = (mean - slope * self._measured)[self._bin] + slopes * self.measured
        return means, slopes * self.variance

    def interval(self) -> tuple[Floats, Floats]:
        """The ends of 95% intervals.

        They span both the posterior's, which allows for an item's having been picked for its high
        estimate, and the measurement's own, which holds for an item that the prior does not expect.

        Where the components' posteriors overlap, the whole is close to normal. Where they stand
        apart, an end lies in the component at which the weights add up to its level.
        """
        share, centre, within = self._components()
        means, variances = self.moments()
        _, spread = _mixed(share, centre, within)
        overlap = (np.einsum("bk,bk->b", share, within) > _OVERLAP * spread)[self._bin]
        below = share.cumsum(axis=1)
        bins = np.arange(len(share))
        ends = []
        for side, level in ((-1, MISS), (1, 1 - MISS)):
            k = (below >= level).argmax(axis=1)
            end = centre[bins, k] + side * np.sqrt(within[bins, k])
            ends.append(np.where(overlap, means + side * Z95 * np.sqrt(variances), end[self._bin]))
        error = self.tails.score(MISS) * np.sqrt(self.variance)
        low, high = (
            np.minimum(ends[0], self.measured - error),
            np.maximum(ends[1], self.measured + error),
        )
        return np.minimum(low, means), np.maximum(high, means)

    def _components(self) -> tuple[Floats, Floats, Floats]:
        """(bins, components) each component's posterior weight, mean and variance."""
        share = self._likelihood * self.prior.weight
        share /= share.sum(axis=1, keepdims=True)
        return share, self._centre, self._within


def _mixed(share: Floats, centre: Floats, within: Floats) -> tuple[Floats, Floats]:
    """(bins,) the means and variances of (bins, components) mixtures."""
    mean = np.einsum("bk,bk->b", share, centre)
    return mean, np.einsum("bk,bk->b", share, within + (centre - mean[:, None]) ** 2)


def _bins(measured: Floats, variance: Floats) -> tuple[Ints, Ints]:
    """The bin of each (measurement, variance) pair, and the (bins,) sizes."""
    variance32 = variance.astype(np.float32)
    level = np.rint(_BINS_PER_OCTAVE * np.log2(variance32)).astype(np.int64)
    score = measured.astype(np.float32) / (_BINS_PER_LOG / _BINS_PER_SD * np.sqrt(variance32))
    step = np.rint(np.copysign(_BINS_PER_LOG * np.log1p(np.abs(score)), score)).astype(np.int64)
    level -= level.min()
    step -= step.min()
    key = step * (level.max() + 1) + level
    sizes = np.bincount(key.ravel())
    used = sizes > 0
    return (used.cumsum() - 1)[key], sizes[used]


def _smoothed(explained: Floats) -> Floats:
    """Smooth EM's expected counts with a (1, 2, 1) / 4 kernel, which fades as they grow."""
    flow = np.diff(explained) / 4 / (1 + (explained[1:] + explained[:-1]) / _FEW)
    return explained + np.diff(flow, prepend=0, append=0)


def _tilted(weight: Floats, centre: Floats, free: Floats, gap: float) -> Floats:
    """Move weight among the components that are ``free``, toward a mean that is ``gap`` higher.

    It is one bounded Newton step of exponential tilting.
    """
    movable = weight * free
    offset = centre - np.average(centre, weights=movable)
    curvature = max(float(movable @ offset**2), _TINY)
    tilt = np.exp(np.clip(gap * offset / curvature, -_MAX_TILT, _MAX_TILT))
    return np.asarray(weight + movable * (tilt / np.average(tilt, weights=movable) - 1))
