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

from fedfreq.arrays import TINY, Floats
from fedfreq.privacy.noise import fourth_cumulant
from fedfreq.protocols.accuracy import CHANCES, CountDistribution, least_limit
from fedfreq.protocols.bounding import overflow_weight
from fedfreq.protocols.losses import TOP, Losses
from fedfreq.protocols.sketch.hedging import shifts
from fedfreq.protocols.sketch.mechanism import CountSketch
from fedfreq.protocols.tails import Tails
from fedfreq.protocols.workload import Workload

EXACT = 0.02  # under this variance a whole count is read without error

_STEPS, _SETTLED = 200, 1e-3  # the search for the fixed point, and its relative tolerance
_VARIANCES = 30  # the grid on which the unexplained variance is tabulated
_USUAL_KURTOSIS = 0.25  # that of collisions in seven rows
_ONE_READING = 0.1  # a slot with one cell has no other; this keeps its variance finite
_UNLIKE = 0.05  # even an item that nearly all hold may be rarer among the pilot's users


@dataclass(frozen=True)
class Schedule:
    """How the users are asked.

    variance_inflation: a round's noise variance over the accounted one
    shared:             all rounds have the same hashes, so their tables add up to one
    pilot:              the sketch of a pilot that takes ``pilot_share`` of the users
    """

    rounds: int = 1
    variance_inflation: float = 1.0
    shared: bool = False
    pilot: CountSketch | None = None
    pilot_share: float = 0.0
    pilot_inflation: float = 1.0

    def noise(self, sketch: CountSketch) -> float:
        """The variance of a slot's measurement if nothing collided."""
        return self.rounds * self.variance_inflation * sketch.table_variance / sketch.rows


class Forecast:
    """Errors of sketches that have the slots of ``sketch``, and its bound."""

    def __init__(self, workload: Workload, schedule: Schedule, sketch: CountSketch) -> None:
        self.workload, self.schedule, self.bound = workload, schedule, sketch.bound
        self._asked = 1 - schedule.pilot_share
        self._halves = 2 if sketch.values else 1
        kept = self._asked * workload.holders(self.bound)
        self._items = CountDistribution.of(kept, workload.items, sketch.blocks * sketch.domain_size)
        self._slots = CountDistribution.of(
            kept / self._halves, workload.items * self._halves, sketch.slots
        )

    def variance(self, sketch: CountSketch) -> float:
        """The variance of a slot's measurement when the decoder has settled."""
        if sketch.dense:
            return self.schedule.noise(sketch)
        cells, (grid, unexplained) = sketch.rows * sketch.width, self._unexplained
        pairs = self.workload.pairs(self.bound)
        clipped = pairs * self.workload.companions(self.bound) / (2 * sketch.width)
        floor = max(self.schedule.noise(sketch) + clipped / cells, EXACT)
        # A slot answers each cell with what its other cells say.
        readings = sketch.rows * (1 if self.schedule.shared else self.schedule.rounds)
        others = math.log(readings / max(readings - 1, _ONE_READING))
        variance = math.exp(grid[-1])
        for _ in range(_STEPS):
            before = variance
            left = math.exp(np.interp(math.log(variance) + others, grid, unexplained))
            variance = floor + left / cells
            if abs(before - variance) < _SETTLED * variance:
                break
        return variance

    def within(self, sketch: CountSketch, target: float | None = None) -> Callable[[float], float]:
        """The chance that every frequency is right to within a limit, as a function of that.

        The estimates are hedged for the ``target``, if there is one.
        """
        items, users = self._items, self.workload.users
        step, schedule = sketch.slots_per_item, self.schedule
        variance, copies = (
            step * self.variance(sketch),
            schedule.rounds * schedule.variance_inflation,
        )
        cumulant = step * copies * fourth_cumulant(sketch.table_variance, sketch.dispersion)
        collided = max(variance - step * schedule.noise(sketch), 0)
        # The sizing's margins allow for the tails of a table with many rows.
        cumulant = cumulant / sketch.rows**3 + collided**2 * max(
            sketch.collision_kurtosis - _USUAL_KURTOSIS, 0
        )
        tails = Tails(cumulant / max(variance, EXACT) ** 2)
        count = items.count / self._asked
        error = items.errors(variance, tails)
        if target:
            prior, limit = (items.count, items.blur, items.items), target * users * self._asked
            error += shifts(items.measured(variance, tails), variance, *prior, limit)
        kept = (count[:, None] + error / self._asked).clip(0)
        if losses := self._losses(sketch):
            kept = losses.estimate(kept, math.sqrt(variance), items.highest(TOP) / self._asked)
        error = kept - (count + self.workload.lost(self.bound, count))[:, None]
        further = self._further_variance(sketch)
        chance = items.all_within(error, further, sketch.twins)
        # Without noise, a count that is within a half is rounded to the truth.
        return lambda limit: chance(max(limit * users, 0 if sketch.table_variance else 0.5))

    def largest_error(self, sketch: CountSketch, chance: float = 0.5) -> float:
        return error_bound([self], sketch, chance)

    def _losses(self, sketch: CountSketch) -> Losses | None:
        if not sketch.sizes or self.bound >= sketch.domain_size:
            return None
        loss_sd = overflow_weight(self.bound) * math.sqrt(self.schedule.noise(sketch))
        bin_sd = math.sqrt(
            self.schedule.rounds * self.schedule.variance_inflation * sketch.sizes_variance
        )
        return self.workload.losses(self.bound, sketch.domain_size, loss_sd, bin_sd)

    def _further_variance(self, sketch: CountSketch) -> Floats:
        """(counts,) from the noise in the number of users, the pilot's users, and the clip."""
        workload, schedule, pilot = self.workload, self.schedule, self.schedule.pilot
        count = self._items.count / self._asked
        frequency = np.minimum(count / workload.users, 1)
        users_variance = schedule.rounds * schedule.variance_inflation * sketch.count_variance
        # The pilot's users are extrapolated from the others, unless its sum counts the same thing.
        unseen = count * np.maximum(1 - frequency, _UNLIKE) * schedule.pilot_share / self._asked
        if pilot and pilot.bound == self.bound:
            users_variance += schedule.pilot_inflation * pilot.count_variance
            cell = schedule.pilot_inflation * pilot.table_variance
            if not pilot.dense:
                cell += schedule.pilot_share * workload.pairs(self.bound) / pilot.width
            reading = self._halves * cell / pilot.rows
            unseen = unseen * reading / np.maximum(unseen + reading, TINY)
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
        slots, tables = self._slots, 1 if self.schedule.shared else self.schedule.rounds
        top = math.log(float(slots.items @ slots.count**2) + 2)
        grid = np.linspace(math.log(EXACT), top, _VARIANCES)
        left = []
        for variance in np.exp(grid):
            whole = slots.items @ slots.errors(variance) ** 2 @ CHANCES
            # How a count scatters over the rounds is a further unknown in each table.
            scatter = slots.items @ (slots.count * variance / (slots.count + variance))
            left.append(whole / tables + scatter * (1 - 1 / tables))
        return grid, np.log(np.maximum(left, TINY))


def error_bound(forecasts: Sequence[Forecast], sketch: CountSketch, chance: float) -> float:
    """The error that no frequency passes, with that chance, if the workloads are equally likely."""
    chances = [forecast.within(sketch) for forecast in forecasts]
    users = forecasts[0].workload.users
    return least_limit(lambda limit: np.mean([each(limit) for each in chances]), chance, users)
