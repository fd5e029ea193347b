"""The best attack on one user's rounds: which neighbours, which test, and how it fares."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.configs import RoundConfig
from fedfreq_simulations.auditing.bounds import BATCH, Threshold, design_effect, lower_bound
from fedfreq_simulations.auditing.neighbours import Candidate, candidates, few_candidates
from fedfreq_simulations.auditing.observers import Game, Observer
from fedfreq_simulations.auditing.reports import ReportObserver
from fedfreq_simulations.auditing.scenarios import Exposure
from fedfreq_simulations.auditing.sums import NoiseObserver

_LONG = 5000  # cells
_SHORTLIST = 2  # pairs by each measure of distance
_LEAST_TRIAL_WORK = 10  # sorting and counting a trial's scores
_CHUNK_WORK = 2_000_000  # bounds the memory
_MOST_TUNING_TRIALS = 4_000_000  # their scores are all held at once


@dataclass(frozen=True)
class Verdict:
    """A test's positives on fresh trials, of which ``effect`` count as one independent trial."""

    trials: int
    true: int
    false: int
    effect: float
    delta: float

    def bound(self, risk: float) -> float:
        true, false, trials = (n / self.effect for n in (self.true, self.false, self.trials))
        return float(lower_bound(true, false, trials, self.delta, risk))


@dataclass(frozen=True, eq=False)
class Distinguisher:
    """Two neighbours, a game for each round that asks them, and a test on the sum of the scores."""

    exposure: Exposure
    pair: tuple[Candidate | None, Candidate | None]
    games: list[Game]
    test: Threshold = Threshold(0.0, False, 0.0)  # noqa: RUF009 (frozen)

    @classmethod
    def chosen(
        cls, exposure: Exposure, work: float, effort: float, rng: np.random.Generator
    ) -> Self:
        """Rank all pairs of candidates roughly, and spend ``work`` on trials of the leading few."""
        rounds, domain = exposure.rounds, exposure.domain
        bound = max(config.protocol.facts().get("max_items") or 1 for config in rounds)
        adding = exposure.adjacency == "add-remove"
        # Many long reports are needed to learn one user's mean vector.
        long = any(
            each.protocol.local and not each.protocol.one_hot and each.protocol.length > _LONG
            for each in rounds
        )
        people = few_candidates(domain) if long else candidates(domain, bound, rng)
        users = [*people, *[None] * adding]
        observers = [_observer_for(config)(config, domain, users, rng, effort) for config in rounds]
        distances = np.sum([observer.distances() for observer in observers], axis=0)
        firsts, seconds = np.triu_indices(len(users), 1)
        if adding:
            firsts, seconds = firsts[seconds == len(users) - 1], seconds[seconds == len(users) - 1]
        # Where both measures are one and the same, it is exact enough to decide alone.
        kept = 1 if np.array_equal(*distances) else _SHORTLIST
        leading = np.unique(np.argsort(-distances[:, firsts, seconds], kind="stable")[:, :kept])
        found = (
            cls(exposure, (users[a], users[b]), [observer.game(a, b) for observer in observers])
            for a, b in zip(firsts[leading], seconds[leading], strict=True)
        )
        return max(
            (each.tuned(work / len(leading)) for each in found), key=lambda each: each.test.promise
        )

    def tuned(self, work: float) -> Self:
        scores = np.hstack(list(self._scores(min(work, _MOST_TUNING_TRIALS * self._work))))
        return replace(self, test=Threshold.best(scores, self.exposure.claim.delta))

    def scored(self, work: float) -> Verdict:
        positives = np.hstack([self.test.positives(scores) for scores in self._scores(work)])
        effect = design_effect(positives) if any(game.batched for game in self.games) else 1.0
        true, false = map(int, positives.sum(axis=1))
        return Verdict(positives.shape[1] * BATCH, true, false, effect, self.exposure.claim.delta)

    @property
    def accounted(self) -> float | None:
        """The accountant's epsilon for the cells in which these neighbours were seen to differ."""
        known = [game.epsilon for game in self.games if game.epsilon is not None]
        return sum(known) if len(known) == len(self.games) else None

    @property
    def neighbours(self) -> list[str]:
        """In words, with the one whom the test points to first."""
        said = [user.described(self.exposure.domain) if user else "no user" for user in self.pair]
        return said[::-1] if self.test.swapped else said

    @property
    def _work(self) -> float:
        return max(sum(game.work for game in self.games), _LEAST_TRIAL_WORK)

    def _scores(self, work: float) -> Iterator[Floats]:
        """(2, trials) scores of fresh trials, a whole number of batches at a time."""
        batches, step = (max(round(w / self._work / BATCH), 1) for w in (work, _CHUNK_WORK))
        for done in range(0, batches, step):
            trials = min(step, batches - done) * BATCH
            yield np.sum([game.play(trials) for game in self.games], axis=0)


def _observer_for(config: RoundConfig) -> type[Observer]:
    protocol = config.protocol
    by_noise = protocol.noise() is not None and protocol.moves(config.adjacency)
    return NoiseObserver if by_noise else ReportObserver
