"""The observer of a round in which the encoder's own coins hide the user."""

import math
from functools import cached_property

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.errors import InputError
from fedfreq.protocols.binomial import implausible
from fedfreq_simulations.auditing.bounds import BATCH
from fedfreq_simulations.auditing.observers import Game, Observer

# What a trial costs, in draws of one cell's noise. Only the number of trials depends on these.
_CALL, _CELL, _INDEX = 600, 0.2, 15
# The users whose mean vector ranks the candidates, and fits a pair's weights.
_RANKING_USERS, _FITTING_USERS, _FEWEST_USERS = 10_000, 100_000, 1000
_EASY_CELLS = 1000  # whatever the effort, one-hot reports get those users for every so many cells
_BLOCK_USERS = 2000  # enough to find the few cells that differ among a block's hundreds
_MOST_PAIRS, _MOST_BITS = 400_000, 50_000_000  # in one call of the encoder
_UNEVEN = 1e-6  # the chance that evenly picked blocks are taken for uneven ones
_NEAR_LAPLACE = 0.5  # a dispersion


class ReportObserver(Observer):
    """Runs the encoder afresh in every trial. Its weights come from the mean of each cell."""

    def distances(self) -> Floats:
        found = [self._mean(user, _RANKING_USERS) for user in range(len(self.users))]
        means, counts = np.array([mean for mean, _ in found]), np.array([[n] for _, n in found])
        cells = means.any(axis=0)
        means, floor = means[:, cells], 1 / counts.min() + np.sqrt(self.variance[cells])
        signs = (1, -1) if means.min(initial=0) < 0 else (1,)
        sizes = np.hstack([(sign * means).clip(0) + floor for sign in signs])
        logs, errors = np.log(sizes), 1 / (sizes * counts)
        rows = []
        for size, log, error in zip(sizes, logs, errors, strict=True):
            sharpest = (np.abs(log - logs) - 3 * np.sqrt(error + errors)).max(axis=1)
            rows.append((sharpest, ((size - sizes) * (log - logs)).sum(axis=1)))
        return np.array(rows).swapaxes(0, 1)

    def game(self, first: int, second: int) -> Game:
        protocol, blocks = self.config.protocol, self._blocks
        (one, count), (other, others) = (self._mean(u, _FITTING_USERS) for u in (first, second))
        means, count = np.array([one, other]), min(count, others)
        weights, work = self._weights(means, count), 2 * (_CALL + _CELL * protocol.length)
        scores = self._one_by_one
        if protocol.local and protocol.noise() is None:
            if protocol.one_hot:
                scores, work = self._indexed, _INDEX + work / BATCH / 10
            elif blocks >= 2 * BATCH:
                picked = means[:, 1:].reshape(2, blocks, -1)[:, :, 0] * count
                if not implausible(picked, count, 1 / blocks, 1 / blocks, _UNEVEN):
                    scores, work = self._in_blocks, work / BATCH

        def play(trials: int) -> Floats:
            return np.array([scores(user, weights, trials) for user in (first, second)])

        return Game(play, work, batched=scores != self._one_by_one)

    def _weights(self, means: Floats, count: int) -> Floats:
        """(length,) from the (2, length) mean vectors of ``count`` users each."""
        gap, size = means[0] - means[1], np.abs(means).mean(axis=0) + 1 / count
        if self.variance.any() or means.min() < 0 or means.max() > 1:
            return np.asarray(gap / (self.variance + size))
        logs = np.log(means + 1 / count)
        if self.config.protocol.one_hot:
            return np.asarray(logs[0] - logs[1])
        # Here a cell that stays at 0 also tells something, and errors in the weights add up.
        logs -= np.log(1 - means + 1 / count)
        chance = size * self._blocks
        error = np.sqrt(2 * size * (1 - chance).clip(0) / count)
        clear = np.abs(gap) > (math.sqrt(2 * math.log(len(gap))) - 0.5) * error
        return np.where(clear, logs[0] - logs[1], 0)

    def _one_by_one(self, user: int, weights: Floats, trials: int) -> Floats:
        alone, cells = self.copies(user, 1), np.flatnonzero(weights)
        if not (variance := self.variance[cells]).any():
            return np.array([self.encode(alone) @ weights for _ in range(trials)])
        vectors = [self.encode(alone)[cells] for _ in range(trials)]
        releases = self.noise(variance, trials).T + vectors
        if self.config.protocol.noise_dispersion > _NEAR_LAPLACE:
            releases = releases.clip(-1, 1)  # beyond a user's reach, such noise tells no more
        return np.asarray(releases @ weights[cells])

    def _indexed(self, user: int, weights: Floats, trials: int) -> Floats:
        """A sum of one-hot reports lists every one of them, so one call gives a BATCH of trials."""
        users, batches = self.copies(user, BATCH), []
        for _ in range(trials // BATCH):
            counts = self.encode(users)[1:]
            if counts.min() < 0 or counts.sum() != BATCH:
                name = type(self.config.protocol).__name__
                raise InputError(f"{name} breaks the rule that a one-hot report raises one cell")
            batches.append(weights[1:].repeat(counts))
        return self.rng.permuted(batches, axis=1).ravel()

    def _in_blocks(self, user: int, weights: Floats, trials: int) -> Floats:
        """A block with one user shows their report. Users who share a block score 0.

        Blocks are picked evenly, so which reports are lost does not depend on the data.
        """
        users, scores = self.copies(user, BATCH), np.zeros((trials // BATCH, BATCH))
        weights = weights[1:].reshape(self._blocks, -1)
        for batch in scores:
            table = self.encode(users)[1:].reshape(weights.shape)
            alone = np.flatnonzero(table[:, 0] == 1)
            batch[: len(alone)] = (table[alone] * weights[alone]).sum(axis=1)
        return self.rng.permuted(scores, axis=1).ravel()

    def _mean(self, user: int, count: int) -> tuple[Floats, int]:
        """The user's (length,) mean vector, and of how many: about ``count`` x effort."""
        protocol, rows = self.config.protocol, max(len(self.copies(user, 1).item), 1)
        most = _MOST_PAIRS // rows
        if protocol.one_hot:
            count = max(round(count * self.effort), count * protocol.length // _EASY_CELLS)
        else:
            count, most = round(count * self.effort), min(most, _MOST_BITS // protocol.length)
        count = max(min(count, most), _FEWEST_USERS)
        if self._blocks > 1:
            count = _BLOCK_USERS * self._blocks
        if (user, count) not in self._sums:
            step = max(_MOST_PAIRS // rows, _FEWEST_USERS)
            sizes = (min(step, count - done) for done in range(0, count, step))
            self._sums[user, count] = np.sum([self.encode(self.copies(user, n)) for n in sizes], 0)
        return self._sums[user, count] / count, count

    @cached_property
    def _sums(self) -> dict[tuple[int, int], Ints]:
        return {}

    @property
    def _blocks(self) -> int:
        """Of cells, where a report fills only one of them."""
        return max(self.config.layout.blocks, 1)
