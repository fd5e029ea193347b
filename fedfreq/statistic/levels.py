"""Estimates each item's count at each level, by empirical Bayes.

A count is expected in proportion to the item's holders, or to its counts at the levels below. Its
prior is a mixture around that, with some weight on counts that have nothing to do with it. The
weights are learned from all items, so a cell that is high by noise alone is drawn back.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedfreq.arrays import TINY, Floats, Ints
from fedfreq.protocols.tails import Tails

# The parts of the prior: multiples of the expected count, each with its relative scatter.
_CENTRED = (1, 0), (1, 0.15), (1, 0.4)
_OFF_CENTRE = (0, 0), (1 / 8, 0.35), (1 / 4, 0.35), (1 / 2, 0.25), (2, 0.25), (4, 0.35), (8, 0.35)
_UNRELATED = 0.4  # the scatter of the further parts, which are a factor of 2 apart
# In items: what each centred part is granted, and what each other one must earn. One that does not
# keeps a little, so that a cell which plainly needs it still finds it.
_BELIEF, _LITTLE = 0.5, 1e-3
_FITS, _STEPS = 3, 40  # passes of weighted least squares, and of EM
# Under noise the multiples look alike, and EM leaves their weights near where they began. So a
# multiple above 1 begins with this power of it as its weight, lest it inflate every rare item.
_DOUBT = -4
_SAMPLE = 1000  # the weights are learned from so many of the highest cells, and as many others


def likely_counts(count: Floats, variance: Floats, holders: Floats, tails: Tails) -> Floats:
    """Posterior means of the (items, levels) counts, given about so many (items,) ``holders``."""
    if not variance.any():
        return count
    likely = np.zeros(count.shape)
    for at in range(count.shape[1]):
        level = _Level(count[:, at].copy(), variance[:, at].copy(), tails)
        bases = [holders, likely[:, at - 1], likely.sum(axis=1)][: 1 + at]
        _, expected, weights = max(map(level.fitted, bases), key=lambda fit: fit[0])
        likely[:, at] = level.posterior(expected, weights)
    return likely


@dataclass(frozen=True, eq=False)
class _Level:
    """The (items,) measurements of one level, and the variances of their noise."""

    measured: Floats
    noise: Floats
    tails: Tails

    def fitted(self, base: Floats) -> tuple[float, Floats, Floats]:
        """The log likelihood, the (items,) counts in proportion to ``base``, and the weights."""
        expected = self.measured.clip(0)
        for _ in range(_FITS):
            weight = base / (self.noise + expected)
            expected = base * max(weight @ self.measured / max(weight @ base, TINY), 0)
        sample, copies = _sample(self.measured)
        chances = np.stack([chance for chance, _ in self._parts(expected, sample)])
        first = [max(multiple, 1) ** _DOUBT for multiple, _ in _CENTRED + _OFF_CENTRE]
        weights = np.pad(first, (0, len(chances) - len(first)), constant_values=1)
        centred = np.arange(len(chances)) < len(_CENTRED)
        for _ in range(_STEPS):
            items = weights * (chances @ (copies / (weights @ chances)))
            items = np.maximum(items + np.where(centred, _BELIEF, -_BELIEF), _LITTLE * items + TINY)
            weights = items / items.sum()
        fit = copies @ np.log(weights @ chances) + _BELIEF * np.log(weights[centred]).sum()
        return float(fit), expected, weights

    def posterior(self, expected: Floats, weights: Floats) -> Floats:
        total, mean = np.zeros((2, len(expected)))
        for weight, (chance, own) in zip(weights, self._parts(expected), strict=True):
            total += weight * chance
            mean += weight * chance * own
        return np.asarray((mean / total).clip(0))

    def _parts(
        self, expected: Floats, at: Ints | slice = slice(None)
    ) -> Iterator[tuple[Floats, Floats]]:
        """For each part of the prior: the measurements' likelihoods, and the posterior means."""
        measured, noise, expected = self.measured[at], self.noise[at], expected[at]

        def part(mean: Floats, scatter: Floats | float) -> tuple[Floats, Floats]:
            variance, error = noise + mean + scatter**2, measured - mean
            sd = np.sqrt(variance)
            return self.tails.density(error / sd) / sd, measured - error * noise / variance

        for multiple, scatter in _CENTRED + _OFF_CENTRE:
            yield part(multiple * expected, multiple * scatter * expected)
        unrelated, highest = 2 * np.sqrt(self.noise.min()) + 1, self.measured.max()
        while unrelated < 2 * highest:
            yield part(expected + unrelated, _UNRELATED * unrelated)
            unrelated *= 2


def _sample(measured: Floats) -> tuple[Ints, Floats]:
    """Some cells, and how many each stands for."""
    order = np.argsort(-measured)
    highest, rest = order[:_SAMPLE], order[_SAMPLE:]
    step = len(rest) // _SAMPLE + 1
    others = rest[step // 2 :: step]
    return np.append(highest, others), np.repeat([1.0, step], [len(highest), len(others)])
