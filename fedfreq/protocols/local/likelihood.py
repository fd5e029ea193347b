"""Each key's likelihood of (frequency, mean), on a grid that is fine wherever it is sharp."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.protocols.local.counts import KeyCounts, ratio

# Where a key's own edges lie, in standard errors from its unbiased estimate.
_OWN_EDGES = np.array([-7, -5, -4, *np.linspace(-3, 3, 11), 4, 5, 7])
_FINE_ENOUGH = 2  # cells are not cut where every standard error is this many cells wide
# Past _FEW_KEYS, keys share a posterior to save time: those whose counts agree to within _ALIKE
# standard errors, and whose numbers of trials agree to within 1 / _STEPS_PER_LOG relatively.
_FEW_KEYS, _ALIKE, _STEPS_PER_LOG = 500, 0.25, 5
_LOG_FLOOR = -60  # keeps clear of subnormal numbers, which are slow
# Guards against division by zero and the logarithm of zero.
_TINY, _MIN_FREQUENCY, _SMALL, _BELOW_ONE = 1e-300, 1e-12, 1e-6, 1 - 1e-16


@dataclass(frozen=True, eq=False)
class Axis:
    """One axis of each key's grid: the prior's cells, cut again around the key's estimate.

    edges: (keys, pieces + 1)
    cell:  (keys, pieces) the prior's cell that each piece lies in
    share: (keys, pieces) the part of that cell which it covers
    """

    edges: Floats
    cell: Ints
    share: Floats

    @classmethod
    def around(cls, cells: Floats, centre: Floats, error: Floats) -> Self:
        """Cut the cells, given by their edges, near each of the (keys,) centres."""
        own = centre.clip(cells[0], cells[-1])[:, None] + error[:, None] * _OWN_EDGES
        edges = np.hstack((np.tile(cells, (len(centre), 1)), own.clip(cells[0], cells[-1])))
        if (error > np.diff(cells).max(initial=0) * _FINE_ENOUGH).all():
            edges = edges[:, : len(cells)]
        edges.sort(axis=1)
        cell = np.searchsorted(cells[1:-1], edges[:, :-1], side="right")
        return cls(edges, cell, np.diff(edges) / np.diff(cells)[cell])

    @property
    def middles(self) -> Floats:
        return (self.edges[:, 1:] + self.edges[:, :-1]) / 2

    def mean(self, mass: Floats) -> Floats:
        """(keys,) the mean under the (keys, pieces) masses."""
        return np.asarray((mass * self.middles).sum(axis=1) / mass.sum(axis=1))

    def quantile(self, mass: Floats, level: float) -> Floats:
        """(keys,) a quantile, with each piece's mass spread evenly over it."""
        running = mass.cumsum(axis=1)
        target = level * running[:, -1]
        piece = (running < target[:, None]).sum(axis=1)
        key = np.arange(len(mass))
        excess = (running[key, piece] - target) / mass[key, piece]
        low, high = self.edges[key, piece], self.edges[key, piece + 1]
        return np.asarray(high - excess * (high - low))


@dataclass(frozen=True, eq=False)
class Likelihood:
    """``weight`` (keys, frequency pieces, mean pieces) is the likelihood in a piece, up to a
    factor for each key, times the piece's share of its cell."""

    frequency: Axis
    mean: Axis
    weight: Floats

    @classmethod
    def of(
        cls, passes: Sequence[KeyCounts], users: int, frequency_cells: Floats, mean_cells: Floats
    ) -> Self:
        first = passes[0]  # the only one that says who holds the key
        sharpness = _sharpness(first, users)
        error = first.frequency_sd() / np.sqrt(sharpness)
        frequency = Axis.around(frequency_cells, first.frequency(), error)
        mean = Axis.around(mean_cells, *_rough_mean(passes, error))
        f, m = frequency.middles, mean.middles

        shown = first.base + first.gain * f
        log = _binomial(first.present[:, None], first.trials[:, None], shown) * sharpness[:, None]
        log = log[:, :, None]
        for counts in passes if first.sign_gain else ():
            twice_shown = 2 * (counts.base + counts.gain * f) + _TINY
            plus = (counts.sign_gain * f / twice_shown)[:, :, None] * m[:, None, :]
            plus += (0.5 + counts.dummy[:, None] * (1 - f) / twice_shown)[:, :, None]
            log = log + _binomial(counts.plus[:, None, None], counts.present[:, None, None], plus)
        with np.errstate(divide="ignore"):
            log = log + np.log(frequency.share)[:, :, None] + np.log(mean.share)[:, None, :]
        log -= log.max(axis=(1, 2), keepdims=True)
        return cls(frequency, mean, np.exp(log.clip(_LOG_FLOOR, None, out=log), out=log))

    def places(self, mean_cells: int) -> Ints:
        """(keys, frequency pieces, mean pieces) each piece's cell in the flattened prior."""
        return self.frequency.cell[:, :, None] * mean_cells + self.mean.cell[:, None, :]


def alike(passes: Sequence[KeyCounts], users: int) -> tuple[list[KeyCounts], Ints]:
    """Merge keys with nearly the same counts: the groups' average counts, and each key's group."""
    keys = len(passes[0].trials)
    if keys <= _FEW_KEYS:
        return list(passes), np.arange(keys)
    first = passes[0]
    level = np.round(np.log1p(first.trials * _sharpness(first, users)) * _STEPS_PER_LOG)
    trials = np.exp(level / _STEPS_PER_LOG)
    scores = [level, _score(first.present, first.trials, trials) / _ALIKE]
    for counts in passes if first.sign_gain else ():
        scores.append(_score(counts.plus, counts.present, counts.present) / _ALIKE)
        if counts is not first:
            scores.append(np.log1p(counts.present) * _STEPS_PER_LOG)
            scores.append(counts.dummy * np.sqrt(trials) / _ALIKE)
    rounded = np.round(scores)
    order = np.lexsort(rounded[::-1])
    group = np.empty(keys, np.int64)
    group[order] = np.cumsum(np.diff(rounded[:, order], prepend=np.nan).any(axis=0)) - 1
    members = np.bincount(group)
    return [_mapped(counts, lambda a: np.bincount(group, a) / members) for counts in passes], group


def subset(passes: Sequence[KeyCounts], keys: Ints) -> list[KeyCounts]:
    return [_mapped(counts, lambda array: array[keys]) for counts in passes]


def _mapped(counts: KeyCounts, change: Callable[[Floats], Any]) -> KeyCounts:
    arrays = ("trials", "present", "plus", "dummy")
    return replace(counts, **{name: change(getattr(counts, name)) for name in arrays})


def _score(hits: Floats, trials: Floats, size: Floats) -> Floats:
    """A share on the arcsine scale, where the standard error from ``size`` trials is 1."""
    return np.asarray(np.sqrt(size) * np.arcsin(2 * ratio(hits, trials, 0.5).clip(0, 1) - 1))


def _binomial(hits: Floats, trials: Floats, chance: Floats) -> Floats:
    chance = chance.clip(_TINY, _BELOW_ONE)
    return np.asarray(hits * np.log(chance) + (trials - hits) * np.log(1 - chance))


def _sharpness(counts: KeyCounts, users: int) -> Floats:
    """(keys,) a binomial's variance over the true one: a finite-population correction.

    The target is the frequency among these users. If all of them report on a key, there is no
    sampling error, and only the randomiser adds noise.
    """
    shown = (counts.present + 0.5) / (counts.trials + 1)
    f = ((shown - counts.base) / counts.gain).clip(0, 1)
    sampling = counts.gain**2 * f * (1 - f) * counts.trials / users
    return np.asarray(1 / np.maximum(1 - sampling / (shown * (1 - shown)), _SMALL))


def _rough_mean(passes: Sequence[KeyCounts], frequency_error: Floats) -> tuple[Floats, Floats]:
    """(keys,) a weighted least-squares mean and its standard error, only to place the grid."""
    f = passes[0].frequency().clip(_MIN_FREQUENCY, 1)
    precision, weighted, dilution = np.full_like(f, _SMALL), np.zeros_like(f), np.zeros_like(f)
    for counts in passes:
        # Given that the key is shown, the expected sign is slope x mean + offset.
        shown = counts.base + counts.gain * f
        slope, offset = counts.sign_gain * f / shown, counts.dummy * (1 - f) / shown
        smoothed = (counts.plus - counts.minus) / (counts.present + 2)
        weight = counts.present / (1 - smoothed**2)
        precision += weight * slope**2
        weighted += weight * slope * (ratio(counts.plus - counts.minus, counts.present) - offset)
        dilution += weight * slope**2 * counts.base / shown
    mean = (weighted / precision).clip(-1, 1)
    # An error in the frequency carries over to the mean, the more so the more reports are false.
    carried = mean * dilution / precision * frequency_error / f
    return mean, np.sqrt(1 / precision + carried**2)
