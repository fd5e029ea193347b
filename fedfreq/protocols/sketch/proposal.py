"""The sketch that `fedfreq plan` proposes for a workload, within a limit on bytes."""

import math
from bisect import bisect
from collections.abc import Callable
from dataclasses import replace

from fedfreq.protocols.base import Proposal, Protocol
from fedfreq.protocols.sketch.design import Design
from fedfreq.protocols.sketch.forecast import Forecast
from fedfreq.protocols.workload import Workload

_NARROWEST = 16


def propose(
    design: Design, workload: Workload, fits: Callable[[Protocol], bool]
) -> Proposal | None:
    options, sizer = design.options, design.sizer(workload)
    bound = design.known_bound or sizer.best_bound(options.width)
    if options.width:
        sketch = sizer.build(sizer.rows, options.width, bound)
    elif options.target_error:
        sketch = sizer.for_target(bound, options.target_error, [workload])[0]
    else:
        sketch = sizer.ample(bound)
    if cramped := not fits(sketch):
        narrow = sizer.build(sizer.rows, _NARROWEST, bound)
        if options.width or narrow.dense or not fits(narrow):
            return None
        widths = range(_NARROWEST + 1, math.ceil(sketch.rows * sketch.width / sizer.rows))
        width = _NARROWEST + bisect(widths, False, key=lambda w: not fits(replace(narrow, width=w)))
        bound = design.known_bound or min(bound, sizer.best_bound(width))
        sketch = sizer.best_rows(sizer.build(sizer.rows, width, bound))
    forecast = Forecast(workload, sizer.schedule, sketch)
    return Proposal(
        sketch,
        {
            "max_items": bound,
            "rows": sketch.rows,
            "width": max(sketch.width, 2),
            "target_error": None,
        },
        "one cell an item" if sketch.dense else f"{sketch.rows} x {sketch.width:,}",
        forecast.largest_error(sketch),
        forecast.largest_error(sketch, 0.9),
        cramped,
    )
