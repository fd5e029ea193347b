"""Chooses the cap and the sketch for a crowd, by the errors that `forecast` predicts."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fedfreq.options import MAX_CAP, MAX_CELLS
from fedfreq.protocols.sketch.crowd import Crowd
from fedfreq.protocols.sketch.forecast import EXACT, Forecast, Schedule
from fedfreq.protocols.sketch.protocol import Sketch
from fedfreq.protocols.sketch.tallies import SIZE_TOPS

SURE = 0.97  # a target is promised for 9 runs of 10; the rest is left for a misread pilot
_NARROWEST = 64
_CLIP_BIAS = 0.02
_COLLISIONS = 0.25  # the variance that collisions may add, over that of the noise

Build = Callable[[int, int, int], Sketch]
"""The noised sketch for (rows, width, cap), which is direct if that takes no more cells."""


@dataclass(frozen=True)
class Sizer:
    crowd: Crowd
    schedule: Schedule
    build: Build
    rows: int

    def largest(self, cap: int) -> Sketch:
        """One cell an item. No domain has more slots than a sketch has room for."""
        return self.build(1, MAX_CELLS, cap)

    def best_cap(self, width: int | None = None) -> int:
        """The cap with the least error: noise grows as its root, while fewer items are lost."""
        unit = self.build(self.rows, width, 1) if width else self.largest(1)
        best, least, worse = 1, math.inf, 0
        for cap in np.unique(np.minimum(SIZE_TOPS, min(unit.domain_size, MAX_CAP))).tolist():
            sketch = replace(unit, cap=cap, table_variance=cap * unit.table_variance)
            forecast = Forecast(self.crowd, self.schedule, sketch)
            error = forecast.largest_error(sketch)
            if error < 0.99 * least:
                best, least = cap, error
            elif forecast.lost_to_cap() < 0.1 * least and (worse := worse + 1) == 2:
                break
        return best

    def ample(self, cap: int) -> Sketch:
        """The sketch past which more cells buy little.

        Collisions then add a quarter to the variance of the noise, or so little that the largest
        error is a tenth of the top count's own sampling deviation (and is 4 deviations).
        """
        direct = self.largest(cap)
        forecast = Forecast(self.crowd, self.schedule, direct)
        top = min(self.crowd.holders(cap).max(initial=0), self.crowd.users / 4)
        slack = max(top / 40**2, 2 * EXACT)

        def enough(sketch: Sketch) -> bool:
            settled = (
                forecast.variance(sketch) <= (1 + _COLLISIONS) * forecast.noise(sketch) + slack
            )
            return settled and forecast.largest_error(sketch, SURE) <= bound

        bound = 2 * forecast.largest_error(direct, SURE) + 8 * math.sqrt(slack) / self.crowd.users
        # Within a factor of two, one cell an item is worth its bytes: it has no collisions at all.
        return self._narrowest(cap, enough, direct.slots // 2) or direct

    def for_target(self, cap: int, target: float) -> Sketch:
        """The smallest sketch that meets the target, or else the most accurate one."""
        direct = self.largest(cap)
        forecast = Forecast(self.crowd, self.schedule, direct)

        def enough(sketch: Sketch) -> bool:
            return forecast.largest_error(sketch, SURE) <= target

        return self._narrowest(cap, enough, direct.slots - 1) or direct

    def _narrowest(self, cap: int, enough: Callable[[Sketch], bool], cells: int) -> Sketch | None:
        low = max(math.ceil(self.crowd.companions(cap) / (2 * _CLIP_BIAS)), _NARROWEST)
        high = cells // self.rows
        if low > high or not enough(widest := self.build(self.rows, high, cap)):
            return None
        while high > 1.03 * low:
            width = round(math.sqrt(low * high))
            low, high = (low, width) if enough(replace(widest, width=width)) else (width, high)
        return self.build(self.rows, high, cap)
