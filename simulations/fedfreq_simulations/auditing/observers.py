"""What the server sees of one user in one round, and the score by which it tells two apart.

The observer knows every other user's vector, so all that hides this one is their own coins and the
noise of the fewest honest nodes. Scores are log likelihood ratios, or near them, so rounds add up.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from fedfreq.arrays import TINY, Floats, Ints
from fedfreq.configs import RoundConfig
from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.privacy.accounting import Moves, epsilon_spent
from fedfreq.privacy.noise import tail
from fedfreq.users import Users
from fedfreq_simulations.auditing.bounds import BATCH
from fedfreq_simulations.auditing.neighbours import Candidate

# What a trial costs, in draws of one cell's noise. Only the number of trials depends on these.
_CALL, _CELL, _INDEX = 600, 0.2, 4
_RANKING_USERS, _FITTING_USERS, _FEWEST_USERS = 10_000, 100_000, 1000
_MOST_PAIRS = 400_000  # in one such batch of users
_COIN_TRIES = 3
_NEAR_GAUSSIAN, _NEAR_LAPLACE = 0.15, 0.5  # dispersions
_RAREST_NOISE, _ROUNDING = 1e-9, 1e-15  # scores stay level before computed masses are mere rounding
_WIDEST_DEVIATION = 200  # of noise whose masses are all computed


@dataclass(frozen=True)
class Game:
    """``play`` gives (2, trials) scores for two neighbours, and takes ``work`` for each trial.

    batched: trials share a call of the encoder
    epsilon: what the accountant charges for these very neighbours, where that is known
    """

    play: Callable[[int], Floats]
    work: float
    batched: bool = False
    epsilon: float | None = None


@dataclass(eq=False)
class Observer(ABC):
    """Among the ``users``, None stands for a user who is not there."""

    config: RoundConfig
    domain: Domain
    users: Sequence[Candidate | None]
    rng: np.random.Generator
    effort: float

    @abstractmethod
    def distances(self) -> Floats:
        """(2, users, users) two rough measures of how well each pair can be told apart."""

    @abstractmethod
    def game(self, first: int, second: int) -> Game: ...

    @cached_property
    def variance(self) -> Floats:
        variance = self.config.protocol.noise()
        return np.zeros(self.config.protocol.length) if variance is None else variance

    def copies(self, user: int, count: int) -> Users:
        candidate = self.users[user]
        return (candidate or Candidate(())).copies(count if candidate else 0, self.domain)

    def encode(self, users: Users) -> Ints:
        return self.config.unnoised(users, self.domain, self.rng)

    def noise(self, variance: Floats, trials: int, added: int = 1) -> Ints:
        """(cells, trials) the honest nodes' noise in cells with the (cells,) variances.

        Shares add up, so ``added`` times the nodes give the total noise of so many like cells.
        """
        nodes = 1 if self.config.aggregator.whole_noise else self.config.cohort.honest
        return self.config.noise(variance.repeat(trials), self.rng, nodes * added).reshape(
            -1, trials
        )


def observer_for(config: RoundConfig) -> type[Observer]:
    protocol = config.protocol
    by_noise = protocol.noise() is not None and protocol.moves(config.adjacency)
    return NoiseObserver if by_noise else ReportObserver


class ReportObserver(Observer):
    """Runs the encoder afresh in every trial. Its weights come from the mean of each cell."""

    def distances(self) -> Floats:
        found = [self._mean(user, _RANKING_USERS) for user in range(len(self.users))]
        means, counts = np.array([mean for mean, _ in found]), np.array([[n] for _, n in found])
        cells = means.any(axis=0)
        means, floor = means[:, cells], 1 / counts.min() + np.sqrt(self.variance[cells])
        sizes = np.hstack((means.clip(0) + floor, (-means).clip(0) + floor))
        logs, errors = np.log(sizes), 1 / (sizes * counts)
        rows = []
        for size, log, error in zip(sizes, logs, errors, strict=True):
            sharpest = (np.abs(log - logs) - 3 * np.sqrt(error + errors)).max(axis=1)
            rows.append((sharpest, ((size - sizes) * (log - logs)).sum(axis=1)))
        return np.array(rows).swapaxes(0, 1)

    def game(self, first: int, second: int) -> Game:
        protocol, weights = self.config.protocol, self._weights(first, second)
        batched = protocol.local and protocol.one_hot and protocol.noise() is None
        scores = self._indexed if batched else self._one_by_one

        def play(trials: int) -> Floats:
            return np.array([scores(user, weights, trials) for user in (first, second)])

        return Game(play, _INDEX if batched else 2 * (_CALL + _CELL * protocol.length), batched)

    def _weights(self, first: int, second: int) -> Floats:
        (one, count), (other, others) = (
            self._mean(user, _FITTING_USERS) for user in (first, second)
        )
        both, floor = np.array([one, other]), 1 / min(count, others)
        if self.variance.any() or both.min() < 0 or both.max() > 1:
            return np.asarray((one - other) / (self.variance + np.abs(both).mean(axis=0) + floor))
        logs = np.log(both + floor)
        if not self.config.protocol.one_hot:  # a cell that stays at 0 also tells something
            logs -= np.log(1 - both + floor)
        return np.asarray(logs[0] - logs[1])

    def _one_by_one(self, user: int, weights: Floats, trials: int) -> Floats:
        alone, cells = self.copies(user, 1), np.flatnonzero(weights)
        if not (variance := self.variance[cells]).any():
            return np.array([self.encode(alone) @ weights for _ in range(trials)])
        releases = self.noise(variance, trials).T + [
            self.encode(alone)[cells] for _ in range(trials)
        ]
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

    def _mean(self, user: int, count: int) -> tuple[Floats, int]:
        """The user's (length,) mean vector, and of how many."""
        most = _MOST_PAIRS // max(len(self.copies(user, 1).item), 1)
        count = max(min(round(count * self.effort), most), _FEWEST_USERS)
        return self.encode(self.copies(user, count)) / count, count


class NoiseObserver(Observer):
    """For a cost that follows from the sensitivity alone, and so holds for any encoder's coins.

    It takes the two real encodings that lie furthest apart, and draws fresh noise in every trial.
    Cells in which they agree say nothing, and are left out.
    """

    def distances(self) -> Floats:
        return np.array([self._gaps.max(axis=(1, 3))] * 2)

    def game(self, first: int, second: int) -> Game:
        variance, gaps = self.variance, self._gaps[first, :, second]
        one, other = np.unravel_index(gaps.argmax(), gaps.shape)
        vectors = self._encodings[[first * _COIN_TRIES + one, second * _COIN_TRIES + other]]
        shift = np.subtract(*vectors.toarray())
        # The noise is symmetric, so the direction of a move does not matter.
        cells = np.flatnonzero(shift)
        moved = Counter(zip(variance[cells].tolist(), np.abs(shift[cells]).tolist(), strict=True))
        dispersion = self.config.protocol.noise_dispersion
        # Under nearly Gaussian noise the best test adds like cells up, and one draw gives that sum.
        pooling = dispersion <= _NEAR_GAUSSIAN
        parts = []
        for (cell, step), count in moved.items():
            added, draws = (count, 1) if pooling else (1, count)
            loss = _loss(cell * added, step * added, dispersion / added)
            parts.append((np.full(draws, cell), added, step * added, loss))

        def play(trials: int) -> Floats:
            scores = np.zeros((2, trials))
            for variances, added, step, loss in parts:
                noise = self.noise(variances, trials, added)
                scores += loss(noise + step).sum(axis=0), loss(noise).sum(axis=0)
            return scores

        # A move by more than 2 breaks the contract, and costs at least what a move by 2 does.
        release = (
            Moves(cell, n * min(step, 2), step > 1, dispersion) for (cell, step), n in moved.items()
        )
        epsilon = epsilon_spent(tuple(release), self.config.cost(self.config.adjacency).delta)
        return Game(play, len(moved) if pooling else len(cells), epsilon=epsilon)

    @cached_property
    def _encodings(self) -> sparse.csr_array:
        """(users x tries, length) each user's vector under several throws of their coins."""
        alone = (self.copies(user, 1) for user in range(len(self.users)))
        vectors = (self.encode(users) for users in alone for _ in range(_COIN_TRIES))
        moved = [(cells := np.flatnonzero(vector), vector[cells]) for vector in vectors]
        starts = np.cumsum([0, *(len(cells) for cells, _ in moved)])
        places, entries = np.hstack(moved)
        return sparse.csr_array((entries, places, starts), (len(moved), len(self.variance)))

    @cached_property
    def _gaps(self) -> Floats:
        """(users, tries, users, tries) distances in deviations: L2 for Skellam, L1 for Laplace."""
        power = 2 - self.config.protocol.noise_dispersion
        scaled = self._encodings.astype(float)
        deviations = np.sqrt(np.maximum(self.variance[scaled.indices], TINY))
        scaled.data = np.sign(scaled.data) * np.abs(scaled.data / deviations) ** (power / 2)
        signed, shared = ((rows @ rows.T).toarray() for rows in (scaled, abs(scaled)))
        # Two moves of one cell cancel if they agree, and make a move by 2 if they are opposed.
        own, opposed = shared.diagonal(), (shared - signed) / 2
        gaps = own + own[:, None] - 2 * shared + 2**power * opposed
        return np.asarray(gaps.clip(0).reshape((len(self.users), _COIN_TRIES) * 2) ** (1 / power))


def _loss(variance: float, step: int, dispersion: float) -> Callable[[Ints], Floats]:
    """log m(k - step) - log m(k) at the outcomes k, for the declared noise's mass function m."""
    # Wide noise has the shape of narrower noise on a coarser grid.
    stride = max(int(math.sqrt(variance) / _WIDEST_DEVIATION), 1)
    variance /= stride**2
    reach = tail(variance, dispersion, 1, _RAREST_NOISE) + step
    points = 1 << math.ceil(math.log2(4 * reach))
    spread = variance * 2 * np.sin(np.arange(points // 2 + 1) * math.pi / points) ** 2
    # The logarithm of the characteristic function, which noise.py gives as a generating function.
    log = -np.log1p(spread * dispersion) / dispersion if dispersion else -spread
    mass = np.log(np.maximum(np.fft.irfft(np.exp(log)), _ROUNDING))
    outcomes = np.arange(-reach, reach + 1)
    table = (mass[outcomes - step] - mass[outcomes]) / stride
    return lambda k: table.take((k // stride if stride > 1 else k) + reach, mode="clip")
