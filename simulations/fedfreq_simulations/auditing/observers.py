"""What the server sees of one user in one round, and the score by which it tells two apart.

The observer knows every other user's vector, so all that hides this one is their own coins and the
noise of the fewest honest nodes. Scores are log likelihood ratios, or near them, so rounds add up.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.configs import RoundConfig
from fedfreq.domain import Domain
from fedfreq.users import Users
from fedfreq_simulations.auditing.neighbours import Candidate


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
        noise = self.config.noise(variance.repeat(trials), self.rng, nodes * added)
        return noise.reshape(-1, trials)
