"""The observer of a round in which noise in the sum hides the user."""

import math
from collections import Counter
from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import sparse

from fedfreq.arrays import TINY, Floats, Ints
from fedfreq.privacy.accounting import Moves, epsilon_spent
from fedfreq.privacy.noise import tail
from fedfreq_simulations.auditing.observers import Game, Observer

_COIN_TRIES = 3
_NEAR_GAUSSIAN = 0.15  # a dispersion
_RAREST_NOISE, _ROUNDING = 1e-9, 1e-15  # scores stay level before computed masses are mere rounding
_WIDEST_DEVIATION = 200  # of noise whose masses are all computed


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
