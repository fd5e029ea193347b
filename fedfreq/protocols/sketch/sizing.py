"""Chooses the cap and the sketch for a crowd, by the errors that `forecast` predicts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedfreq.protocols.base import MAX_CELLS
from fedfreq.protocols.bounding import candidates
from fedfreq.protocols.sketch.forecast import EXACT, Forecast, Schedule, error_bound
from fedfreq.protocols.sketch.mechanism import CountSketch
from fedfreq.protocols.workload import Workload

SURE = 0.96  # a target is promised for 9 runs of 10; the rest is left for a wrong model
_FEWEST_CELLS = 512  # fewer would save little beside the secure sum's keys and shares
_SHORTFALL = 1.08  # the decoder's error over the forecast, which takes the prior as known
_ROUNDS_MARGIN = 1.15  # the forecast takes an item's cell-mates to change from round to round
# On flat data the error falls off a cliff at some width, which a real decoder reaches later.
_CLIFF = 1.7
_CLIP_BIAS = 0.02
_COLLISIONS = 0.25  # the variance that collisions may add, over that of the noise

Build = Callable[[int, int, int], CountSketch]
"""The noised sketch for (rows, width, cap), which is direct if that takes no more cells."""


def clip_width(companions: float) -> int:
    """The width at which the clip takes _CLIP_BIAS from a pair with so many companions."""
    return math.ceil(companions / (2 * _CLIP_BIAS))


@dataclass(frozen=True)
class Sizer:
    workload: Workload
    schedule: Schedule
    build: Build
    rows: int

    def largest(self, bound: int) -> CountSketch:
        """One cell an item. No domain has more slots than a sketch has room for."""
        return self.build(1, MAX_CELLS, bound)

    def best_bound(self, width: int | None = None) -> int:
        """The cap with the least error: noise grows as its root, while fewer items are lost."""
        unit = self.build(self.rows, width, 1) if width else self.largest(1)
        best, least, worse = 1, math.inf, 0
        for bound in candidates(unit.domain_size):
            sketch = replace(unit, bound=bound, table_variance=bound * unit.table_variance)
            forecast = Forecast(self.workload, self.schedule, sketch)
            error = forecast.largest_error(sketch)
            if error < 0.99 * least:
                best, least = bound, error
            elif forecast.lost_to_bound() < 0.1 * least and (worse := worse + 1) == 2:
                break
        return best

    def ample(self, bound: int) -> CountSketch:
        """The sketch past which more cells buy little.

        Collisions then add a quarter to the variance of the noise, or so little that the largest
        error is a tenth of the top count's own sampling deviation (and is 4 deviations).
        """
        dense = self.largest(bound)
        forecast = Forecast(self.workload, self.schedule, dense)
        top = min(self.workload.holders(bound).max(initial=0), self.workload.users / 4)
        slack = max(top / 40**2, 2 * EXACT)

        def enough(sketch: CountSketch) -> bool:
            settled = (
                forecast.variance(sketch) <= (1 + _COLLISIONS) * forecast.noise(sketch) + slack
            )
            return settled and forecast.largest_error(sketch, SURE) <= limit

        limit = 2 * forecast.largest_error(dense, SURE) + 8 * math.sqrt(slack) / self.workload.users
        # Within a factor of two, one cell an item is worth its bytes: it has no collisions at all.
        return self._narrowest(bound, enough, dense.slots // 2) or dense

    def for_target(
        self, bound: int, target: float, workloads: Sequence[Workload]
    ) -> tuple[CountSketch, float]:
        """The smallest sketch that meets the target, or else the most accurate one, and the least
        target that can be met. ``workloads`` are equally likely.
        """
        dense = self.largest(bound)
        forecasts = [Forecast(workload, self.schedule, dense) for workload in workloads]

        def holds(sketch: CountSketch, margin: float, limit: float) -> bool:
            narrower = replace(sketch, width=round(sketch.width / margin))
            return bool(
                np.mean([forecast.within(narrower)(limit) for forecast in forecasts]) >= SURE
            )

        def enough(sketch: CountSketch) -> bool:
            margin = 1 if self.schedule.rounds == 1 else _ROUNDS_MARGIN
            return holds(sketch, margin, target / _SHORTFALL) and holds(sketch, _CLIFF, 2 * target)

        reachable = min(_SHORTFALL * error_bound(forecasts, dense, SURE), 1.0)
        found = self._narrowest(bound, enough, dense.slots - 1) if reachable <= target else None
        return found or dense, reachable

    def _narrowest(
        self, bound: int, enough: Callable[[CountSketch], bool], cells: int
    ) -> CountSketch | None:
        low = max(clip_width(self.workload.companions(bound)), _FEWEST_CELLS // self.rows)
        high = cells // self.rows
        if low > high or not enough(widest := self.build(self.rows, high, bound)):
            return None
        while high > 1.03 * low:
            width = round(math.sqrt(low * high))
            low, high = (low, width) if enough(replace(widest, width=width)) else (width, high)
        return self.build(self.rows, high, bound)
