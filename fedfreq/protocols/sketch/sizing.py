"""Chooses the bound and the table for a workload, by the errors that `forecast` predicts."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedfreq.domain import MAX_ITEMS
from fedfreq.protocols.base import MAX_CELLS
from fedfreq.protocols.bounding import best_bound, overflow_weight
from fedfreq.protocols.sketch.forecast import EXACT, Forecast, Schedule, error_bound
from fedfreq.protocols.sketch.mechanism import CountSketch
from fedfreq.protocols.workload import Workload

SURE = 0.96  # a target is promised for 9 runs of 10; the rest is left for a wrong model
_USUALLY = 0.9  # rows are compared on the error that so many runs keep
_ANY_WIDTH = 3 * MAX_ITEMS
_PLANNED_LOSS = 0.4  # the part of a target that the loss may be, since one item can bear all of it
_UNSEEN_LOSS = 4.5  # deviations
_FEWEST_CELLS = 512  # fewer would save little beside the secure sum's keys and shares
_SHORTFALL = 1.2  # the decoder's error over the forecast, which takes the prior as known
_FREE_SHORTFALL = 1.08  # the same in _FREE_ROWS, where the forecast is closer
_LEARNING = 128  # the cells that learning the prior costs, which tells in a small table
_ROUNDS_MARGIN = 1.15  # the forecast takes an item's cell-mates to change from round to round
# On flat data the error falls off a cliff at some width, which a real decoder reaches later.
_CLIFF = 1.7
_CLIP_BIAS = 0.02  # the most that clipping may take from a count
_COLLISIONS = 0.35  # the variance that collisions may add, over that of the noise in seven rows
_LARGEST = 4  # the largest error among many items, in deviations
_UNNOTICED = 0.1  # an error this part of the top count's own sampling deviation
_DENSE_WORTH = 2, 4  # times the cells of a hashed table, under normal and under Laplace noise
_WIDTH_STEP = 1.03  # the search for a width stops within this ratio
_FEWER_ROWS = (5, 3)  # with one or two, items that share all their cells cannot be told apart
# In three rows the decoder now and then swaps items of like counts, which no forecast here covers.
_FEWEST_SURE_ROWS = 5
# With no noise and no clip, rows cost only time, and more make the largest errors rarer.
_FREE_ROWS = 11

Build = Callable[[int, int, int], CountSketch]
"""The noised sketch for (rows, width, bound), which is dense if that takes no more cells."""


def clip_width(companions: float) -> int:
    """The width at which the clip takes _CLIP_BIAS from a pair with so many companions."""
    return math.ceil(companions / (2 * _CLIP_BIAS))


@dataclass(frozen=True)
class Sizer:
    """With ``may_drop_rows``, a table may have fewer than ``rows``, which need less noise.

    In a breakdown, a cell bears only its group's part of the loss. ``group_share`` is the root mean
    square of the groups' shares of the users.
    """

    workload: Workload
    schedule: Schedule
    build: Build
    rows: int
    may_drop_rows: bool
    group_share: float = 1.0

    def largest(self, bound: int) -> CountSketch:
        """One cell an item."""
        return self.build(1, _ANY_WIDTH, bound)

    def best_bound(self, width: int | None = None) -> int:
        def variance(bound: int) -> float:
            sketch = self.build(self.rows, width, bound) if width else self.largest(bound)
            return self.schedule.noise(sketch) * sketch.slots_per_item

        def loss(bound: int) -> float:
            return self.group_share * self.workload.loss(bound)

        return best_bound(self.largest(1).domain_size, variance, loss)

    def best_rows(self, sketch: CountSketch) -> CountSketch:
        """The table of no more cells that has the least error."""
        if sketch.dense or not (self.may_drop_rows and sketch.table_variance):
            return sketch
        forecast, cells = Forecast(self.workload, self.schedule, sketch), sketch.rows * sketch.width
        others = (self.build(rows, cells // rows, sketch.bound) for rows in _FEWER_ROWS)
        return min(sketch, *others, key=lambda each: forecast.largest_error(each, _USUALLY))

    def ample(self, bound: int) -> CountSketch:
        """The sketch past which more cells buy little.

        Collisions then add _COLLISIONS to the variance of the noise, or so little that the largest
        error is a tenth of the top count's own sampling deviation.
        """
        dense = self.largest(bound)
        forecast = Forecast(self.workload, self.schedule, dense)
        # One cell an item has no collisions, and under Laplace noise much less of that too.
        cells = round(dense.slots / np.interp(dense.dispersion, (0, 1), _DENSE_WORTH))
        if not self._widths(bound, cells):
            return dense
        top = min(self.workload.holders(bound).max(initial=0), self.workload.users / 4)
        slack = max(top / (_LARGEST / _UNNOTICED) ** 2, 2 * EXACT)

        def enough(sketch: CountSketch) -> bool:
            settled = (
                forecast.variance(sketch) <= (1 + _COLLISIONS) * self.schedule.noise(sketch) + slack
            )
            return settled and forecast.largest_error(sketch, SURE) <= limit

        widest = self.build(self.rows, self._widths(bound, cells)[-1], bound)
        unmixed = replace(dense, table_variance=widest.table_variance / self.rows, dispersion=0.0)
        limit = 2 * (
            forecast.largest_error(unmixed, SURE)
            + _LARGEST * math.sqrt(slack) / self.workload.users
        )
        return self.best_rows(self._narrowest(bound, enough, cells) or dense)

    def for_target(
        self, bound: int, target: float, workloads: Sequence[Workload], *, hedged: bool = False
    ) -> tuple[CountSketch, float]:
        """The smallest sketch that meets the target, or else the most accurate one, and the least
        target that can be met. ``workloads`` are equally likely, and ``hedged`` says that the
        estimator will be told the target, which helps only without noise.
        """
        dense = self.largest(bound)
        repeats = Counter(workloads)
        distinct = {workload: Forecast(workload, self.schedule, dense) for workload in repeats}
        forecasts = [distinct[workload] for workload in workloads]
        one_round = self.schedule.rounds == 1
        hedged &= not dense.table_variance
        free = hedged and self.may_drop_rows and one_round and bound == 1

        def holds(sketch: CountSketch, margin: float, limit: float) -> bool:
            narrower = replace(sketch, width=round(sketch.width / margin - _LEARNING / sketch.rows))
            chances = [each.within(narrower, target * hedged)(limit) for each in distinct.values()]
            return bool(np.average(chances, weights=list(repeats.values())) >= SURE)

        def enough(sketch: CountSketch) -> bool:
            margin = 1 if one_round else _ROUNDS_MARGIN
            limit = target / (_FREE_SHORTFALL if free else _SHORTFALL)
            return holds(sketch, margin, limit) and holds(sketch, _CLIFF, 2 * target)

        reachable = _SHORTFALL * error_bound(forecasts, dense, SURE)
        # The loss can be more than the pilot saw, and yet too little for the rounds to show.
        bounded = dense.sizes and bound < dense.domain_size
        unseen = _UNSEEN_LOSS * overflow_weight(bound) * math.sqrt(self.schedule.noise(dense))
        loss = self.workload.loss(bound)
        loss = max(loss / _PLANNED_LOSS, loss + unseen * bounded)
        reachable = min(max(reachable, loss / self.workload.users), 1.0)
        if reachable > target:
            return dense, reachable
        # Where noise is what limits the accuracy, fewer rows may succeed in fewer cells.
        fewer = [_FEWEST_SURE_ROWS] if self.may_drop_rows and dense.table_variance else []
        found = dense
        for rows in (*fewer, _FREE_ROWS if free else self.rows):
            cells = found.rows * found.width - 1
            found = replace(self, rows=rows)._narrowest(bound, enough, cells) or found
        return found, reachable

    def _narrowest(
        self, bound: int, enough: Callable[[CountSketch], bool], cells: int
    ) -> CountSketch | None:
        widths = self._widths(bound, cells)
        if not widths or not enough(widest := self.build(self.rows, widths[-1], bound)):
            return None
        low, high = widths[0], widths[-1]
        while high > _WIDTH_STEP * low:
            width = round(math.sqrt(low * high))
            low, high = (low, width) if enough(replace(widest, width=width)) else (width, high)
        return self.build(self.rows, high, bound)

    def _widths(self, bound: int, cells: int) -> range:
        least = max(clip_width(self.workload.companions(bound)), _FEWEST_CELLS // self.rows)
        return range(least, min(cells, MAX_CELLS) // self.rows + 1)
