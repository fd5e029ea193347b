"""The error that joint decoding will make, worked out before any sum exists.

Belief propagation on a random graph leaves each slot with one measurement: its count plus a
nearly normal error. That error's variance is the noise plus what the other slots in its cells
leave unexplained, which in turn depends on the variance. The decoder settles at the largest fixed
point of this loop (state evolution; Donoho, Maleki and Montanari 2009). Counts are in users.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import gammaln, ndtr

from fedfreq.arrays import Floats
from fedfreq.protocols.sketch.protocol import Sketch
from fedfreq.protocols.workload import Workload

EXACT = 0.02  # under this variance a whole count is read without error

_WHOLE = 12  # counts below this are modelled one by one
_GROWTH = 1.2
_LOSS_UNCERTAINTY = (
    0.4  # the relative error in reckoning an item's loss from the users' sizes alone
)
_SCORES = np.linspace(-6, 6, 37)
_CHANCES = np.exp(-(_SCORES**2) / 2) / np.exp(-(_SCORES**2) / 2).sum()


@dataclass(frozen=True)
class Schedule:
    """How the users are asked.

    variance_inflation: a round's noise variance over the accounted one
    shared:       all rounds have the same hashes, so their tables add up to one
    pilot:        the pilot's sketch, which takes ``pilot_share`` of the users
    """

    rounds: int = 1
    variance_inflation: float = 1.0
    shared: bool = False
    pilot: Sketch | None = None
    pilot_share: float = 0.0
    pilot_inflation: float = 1.0


class Forecast:
    """Errors of sketches that have the slots of ``sketch``, and its cap unless one is given."""

    restores_losses = True
    """The estimator adds back what it reckons that the cap took."""

    def __init__(
        self, workload: Workload, schedule: Schedule, sketch: Sketch, bound: int = 0
    ) -> None:
        self.workload, self.schedule, self.bound = workload, schedule, bound or sketch.bound
        self._asked = 1 - schedule.pilot_share
        self._halves = 2 if sketch.values else 1
        kept = self._asked * workload.holders(self.bound)
        self._items = _Distribution.of(kept, workload.items, sketch.domain_size)
        self._slots = _Distribution.of(
            kept / self._halves, workload.items * self._halves, sketch.slots
        )

    def noise(self, sketch: Sketch) -> float:
        """The variance of a slot's measurement if nothing collided."""
        rounds, inflation = self.schedule.rounds, self.schedule.variance_inflation
        return rounds * inflation * sketch.table_variance / sketch.rows

    def variance(self, sketch: Sketch) -> float:
        """The variance of a slot's measurement when the decoder has settled."""
        if sketch.dense:
            return self.noise(sketch)
        cells, (grid, unexplained) = sketch.rows * sketch.width, self._unexplained
        clipped = (
            self.workload.pairs(self.bound)
            * self.workload.companions(self.bound)
            / (2 * sketch.width)
        )
        floor = max(self.noise(sketch) + clipped / cells, EXACT)
        # A slot answers each cell with what its other cells say.
        readings = sketch.rows * (1 if self.schedule.shared else self.schedule.rounds)
        others = math.log(readings / max(readings - 1, 0.1))
        variance = math.exp(grid[-1])
        for _ in range(200):
            before = variance
            left = math.exp(np.interp(math.log(variance) + others, grid, unexplained))
            variance = floor + left / cells
            if abs(before - variance) < 1e-3 * variance:
                break
        return variance

    def item_variance(self, sketch: Sketch, count: Floats) -> Floats:
        """The variance in measuring an item that has each of the (counts,)."""
        return np.full(len(count), self._halves * self.variance(sketch))

    def within(self, sketch: Sketch) -> Callable[[float], float]:
        """The chance that every frequency is right to within a bound, as a function of that."""
        distribution, lost = self._items, self._lost
        variance = np.maximum(self.item_variance(sketch, distribution.count), 1e-3)
        error = distribution.errors(variance) / self._asked
        further = self._further_variance(sketch)
        if self.restores_losses:  # scaling a count up scales its error, and rests on a model
            scale = 1 + lost * self._asked / np.maximum(distribution.count, 1)
            error, further = (
                error * scale[:, None],
                further * scale**2 + (_LOSS_UNCERTAINTY * lost) ** 2,
            )
        else:
            error = error - lost[:, None]
        # Each score stands for those around it, so smooth over the step to the nearer neighbour.
        steps = np.pad(np.abs(np.diff(error)), ((0, 0), (1, 1)), "edge")
        step = np.minimum(steps[:, 1:], steps[:, :-1])
        error, spread = np.abs(error), np.sqrt(further[:, None] + step**2 / 6 + 1e-4)
        # Nothing tells apart two slots that have the same cells and signs.
        twins = 0.0 if sketch.dense else sketch.slots * (2.0 * sketch.width) ** -sketch.rows

        def chance(limit: float) -> float:
            # Without noise, a count that is within a half is rounded to the truth.
            limit = max(limit * self.workload.users, 0 if sketch.table_variance else 0.5)
            passes = (ndtr((error - limit) / spread) + ndtr((-error - limit) / spread)) @ _CHANCES
            passes += twins * (distribution.count > 2 * limit)
            return math.exp(distribution.items @ np.log1p(-np.minimum(passes, 1 - 1e-9)))

        return chance

    def largest_error(self, sketch: Sketch, chance: float = 0.5) -> float:
        return error_bound([self], sketch, chance)

    def lost_to_bound(self) -> float:
        """The most that the cap takes from any frequency."""
        lost = self.workload.holders() - self.workload.holders(self.bound)
        return float(lost.max(initial=0)) / self.workload.users

    @cached_property
    def _lost(self) -> Floats:
        """(counts,) the holders that an item of each count has lost to the cap."""
        kept = self.workload.holders(self.bound)
        lost = np.append(0, self.workload.holders() - kept)
        return np.asarray(np.interp(self._items.count / self._asked, np.append(0, kept), lost))

    def _further_variance(self, sketch: Sketch) -> Floats:
        """(counts,) from the noise in the number of users, the pilot's users, and the clip."""
        workload, schedule, pilot = self.workload, self.schedule, self.schedule.pilot
        count = self._items.count / self._asked
        frequency = np.minimum(count / workload.users, 1)
        users_variance = schedule.rounds * schedule.variance_inflation * sketch.users_variance
        # The others speak for the pilot's users, unless its sum is of the same thing as theirs.
        unseen = count * np.maximum(1 - frequency, 0.05) * schedule.pilot_share / self._asked
        if pilot and pilot.bound == self.bound:
            users_variance += schedule.pilot_inflation * pilot.users_variance
            cell = schedule.pilot_inflation * pilot.table_variance
            if not pilot.dense:
                cell += schedule.pilot_share * workload.pairs(self.bound) / pilot.width
            reading = self._halves * cell / pilot.rows
            unseen = unseen * reading / np.maximum(unseen + reading, 1e-9)
        else:
            users_variance /= self._asked**2
        variance = unseen + frequency**2 * users_variance
        if not sketch.dense and (clip := workload.companions(self.bound) / (2 * sketch.width)):
            # The decoder undoes the clip's average bias. An item's own may be half as much again.
            variance += (count * clip / 2) ** 2
        return np.asarray(variance)

    @cached_property
    def _unexplained(self) -> tuple[Floats, Floats]:
        """Logarithms of rising variances, and of the slots' summed squared errors under each."""
        distribution, tables = self._slots, 1 if self.schedule.shared else self.schedule.rounds
        top = math.log(float(distribution.items @ distribution.count**2) + 2)
        grid = np.linspace(math.log(EXACT), top, 30)
        left = []
        for variance in np.exp(grid):
            whole = distribution.items @ distribution.errors(variance) ** 2 @ _CHANCES
            # How a count scatters over the rounds is a further unknown in each table.
            scatter = distribution.items @ (
                distribution.count * variance / (distribution.count + variance)
            )
            left.append(whole / tables + scatter * (1 - 1 / tables))
        return grid, np.log(np.maximum(left, 1e-12))


def error_bound(forecasts: Sequence[Forecast], sketch: Sketch, chance: float) -> float:
    """The error that no frequency passes, with that chance, if the crowds are equally likely."""
    chances = [forecast.within(sketch) for forecast in forecasts]
    if np.mean([within(0) for within in chances]) >= chance:
        return 0.0
    low, high = 1e-3 / forecasts[0].workload.users, 1.0
    while high > 1.003 * low:
        limit = math.sqrt(low * high)
        holds = np.mean([within(limit) for within in chances]) >= chance
        low, high = (low, limit) if holds else (limit, high)
    return high


@dataclass(frozen=True, eq=False)
class _Distribution:
    """(counts,) the counts that occur, how many items have each, and its blur in the prior."""

    count: Floats
    items: Floats
    blur: Floats

    @classmethod
    def of(cls, expected: Floats, items: Floats, domain_size: int) -> "_Distribution":
        """From (levels,) expected counts, about which real ones scatter as Poisson numbers."""
        whole, small = np.arange(4.0 * _WHOLE), expected < _WHOLE
        rate = np.maximum(expected[small, None], 1e-12)
        poisson = items[small] @ np.exp(whole * np.log(rate) - rate - gammaln(whole + 1))
        poisson[0] = max(domain_size - poisson[1:].sum() - items[~small].sum(), 1e-3)
        count, items = np.append(whole, expected[~small]), np.append(poisson, items[~small])
        steps = np.log(np.maximum(count / _WHOLE, 1)) / math.log(_GROWTH)
        level = np.rint(np.minimum(count, _WHOLE) + steps).astype(np.int64)
        merged = np.bincount(level, items).astype(float)
        used = merged > 1e-4
        count = np.bincount(level, items * count)[used] / merged[used]
        return cls(count, merged[used], np.where(count < _WHOLE - 0.5, 0, (0.11 * count) ** 2))

    def errors(self, variance: float | Floats) -> Floats:
        """(counts, scores) the posterior mean's error, when the measurement's is that score.

        ``variance`` is the measurement's: one for all, or (counts,).
        """
        measured = self.count[:, None] + np.outer(np.sqrt(variance), _SCORES)
        gap, total = measured[..., None] - self.count, variance + self.blur
        log = np.log(self.items / np.sqrt(total)) - gap**2 / (2 * total)
        weight = np.exp(np.maximum(log - log.max(axis=-1, keepdims=True), -50))
        pull = (weight * gap) @ (variance / total) / weight.sum(axis=-1)
        return np.asarray(measured - pull - self.count[:, None])
