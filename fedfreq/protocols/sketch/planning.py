"""From the options and the pilot's sum to each round's sketch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fedfreq.errors import InputError
from fedfreq.options import MAX_BOUND, MAX_CELLS
from fedfreq.protocols.base import PILOT, PILOT_SHARE, Ask, RoundSum, Setting
from fedfreq.protocols.sketch import pilot, published
from fedfreq.protocols.sketch.forecast import Forecast, Schedule
from fedfreq.protocols.sketch.hashing import derive_salt
from fedfreq.protocols.sketch.median import median
from fedfreq.protocols.sketch.protocol import Sketch
from fedfreq.protocols.sketch.sizing import Sizer, clip_width
from fedfreq.protocols.workload import Workload

DEFAULT_ROWS = 7  # at equal cells and epsilon, more rows gain little and cost time and clipping
FALLBACK_BOUND, FALLBACK_CELLS = 8, 30_000  # for when the pilot failed
MAX_EDGES = 1_000_000_000  # about 7 GB
_EXACT_SLOTS = 30_000  # without noise, a domain up to this size is counted exactly

_PILOT_ROWS = 2  # few rows show the spread of the counts best; the later rounds name the items
_PILOT_CELLS, _MOST_PILOT_CELLS = 2048, 100_000
_NOISELESS_PILOT_BOUND = 64
_WORKLOADS = 32  # how many readings of the pilot a target is checked against


def wants_pilot(setting: Setting) -> bool:
    options = setting.options
    if options.target_error or known_bound(setting) is None:
        return True
    # A pilot cannot repay itself on a domain that is hardly larger than its own sketch.
    return not options.width and _slots(setting) > 2 * _pilot_cells(setting)


def next_round(setting: Setting, past: Sequence[RoundSum[Sketch]]) -> Ask[Sketch] | None:
    if not past and wants_pilot(setting):
        return Ask(pilot_sketch(setting), PILOT)
    cohort = past[-1].cohort + 1 if past else 0
    if cohort == setting.cohorts:
        return None
    if cohort:
        sketch = past[-1].protocol
    elif past and not past[0].failed:
        sketch = _after_pilot(setting, past[0])
    else:
        sketch = _without_pilot(setting)
    if not cohort:
        _check_decodable(sketch, setting)
    return Ask(_salted(sketch, setting, cohort), cohort)


def known_bound(setting: Setting) -> int | None:
    """The cap, unless a pilot has to choose it."""
    options = setting.options
    if setting.single_item:
        return 1
    if options.max_items or math.isfinite(options.epsilon):
        return options.max_items
    # Without noise a high cap costs nothing, unless it is a narrow pilot that has to bear it.
    return _highest_bound(setting) if options.width or _slots(setting) <= _EXACT_SLOTS else None


def rows_for(setting: Setting) -> int:
    options = setting.options
    rows = published.ROWS if options.estimator == "median" else DEFAULT_ROWS
    return options.rows or min(rows, MAX_CELLS // (options.width or 1))


def sketch_for(
    setting: Setting, cohort: int, rows: int, width: int, bound: int, sizes_share: float = 0.02
) -> Sketch:
    """The noised sketch of one round: direct when that is no larger than rows x width."""
    options, domain = setting.options, setting.domain
    dense = _slots(setting) <= rows * width
    sketch = Sketch(
        domain_size=len(domain),
        rows=1 if dense else rows,
        width=_slots(setting) if dense else width,
        bound=bound,
        dense=dense,
        values=domain.has_values,
        sizes=not setting.single_item,
    )
    sketch = sketch.noised(options.epsilon, options.delta, options.adjacency, sizes_share)
    return _salted(sketch, setting, cohort)


def pilot_sketch(setting: Setting) -> Sketch:
    """A pilot that has to choose the cap spends half of its budget on the users' sizes."""
    rows, width = _PILOT_ROWS, _pilot_cells(setting) // _PILOT_ROWS
    if setting.options.estimator == "median":
        rows, width = published.PILOT_ROWS, published.PILOT_WIDTH
    sizes_share = 0.1 if known_bound(setting) else 0.5
    return sketch_for(setting, PILOT, rows, width, _pilot_bound(setting), sizes_share)


def sizer_for(
    setting: Setting, workload: Workload, first: Sketch | None, inflation: float
) -> Sizer:
    """For the rounds after the pilot ``first``, whose noise has that variance ``inflation``."""
    shared, share = setting.options.hashes == "shared", PILOT_SHARE if first else 0.0
    schedule = Schedule(
        setting.cohorts, setting.variance_inflation, shared, first, share, inflation
    )
    return Sizer(workload, schedule, partial(sketch_for, setting, 0), rows_for(setting))


def _bound_for(setting: Setting, sizer: Sizer) -> int:
    if bound := known_bound(setting):
        return bound
    if math.isfinite(setting.options.epsilon):
        return sizer.best_bound(setting.options.width)
    # Keep the pilot's cap, so that its sum counts, if nobody in it came near that.
    near = sizer.workload.part[sizer.workload.size > _NOISELESS_PILOT_BOUND / 2].any()
    return _highest_bound(setting) if near else _pilot_bound(setting)


def _pilot_bound(setting: Setting) -> int:
    unknown = 1 if math.isfinite(setting.options.epsilon) else _NOISELESS_PILOT_BOUND
    return known_bound(setting) or unknown


def _highest_bound(setting: Setting) -> int:
    return min(len(setting.domain), MAX_BOUND)


def _pilot_cells(setting: Setting) -> int:
    """The pilot's sum may be one of the rounds, so it must suit the cap and the target too."""
    options = setting.options
    if options.width:
        return min(_PILOT_CELLS, max(rows_for(setting) * options.width, 256))
    fine = min(round(2 / (options.target_error or 1)), _MOST_PILOT_CELLS)
    return max(_PILOT_CELLS, fine, _PILOT_ROWS * clip_width(_pilot_bound(setting) - 1))


def _after_pilot(setting: Setting, first: RoundSum[Sketch]) -> Sketch:
    options, target = setting.options, setting.options.target_error
    fit = pilot.read(first)
    if target and not (known_bound(setting) or fit.sizes_seen):
        raise InputError(
            f"--target-error {target:g} is out of reach: the pilot has too few users to show how "
            "many items each holds. Only it has been asked, so go on with --resume and no target, "
            "or start a new run with more users or a larger --epsilon"
        )
    sizer = sizer_for(setting, fit.workload(1, 0.5), first.protocol, first.variance_inflation)
    bound = _bound_for(setting, sizer)
    if options.width:
        return sizer.build(sizer.rows, options.width, bound)

    # Slots well below the largest error stay hidden among the others.
    per_pair = fit.users / max(sizer.workload.pairs(bound), 1)
    best = sizer.largest(bound)
    forecast = Forecast(sizer.workload, sizer.schedule, best)
    error = target or max(forecast.largest_error(best), 1 / fit.users)
    if target:
        cautions = (np.arange(_WORKLOADS) + 0.5) / _WORKLOADS
        workloads = [fit.workload(1, caution) for caution in cautions]
        sketch, reachable = sizer.for_target(bound, target, workloads)
        if reachable > target:
            raise InputError(_unreachable(setting, forecast, target, reachable))
    else:
        sketch = replace(sizer, workload=fit.workload(error * per_pair, 0.8)).ample(bound)
    if options.estimator != "median":
        return sketch
    shares = median([first], setting.domain).frequency
    shares *= sizer.workload.pairs(bound) / max(sizer.workload.pairs(first.protocol.bound), 1e-9)
    # Where noise hides the head, the fitted law is flat and asks for more than any data needs.
    worst = published.worst_case_width(error, fit.users) / min(per_pair, 1)
    width = min(published.two_phase_width(shares, error, len(shares)), math.ceil(worst))
    return sizer.build(sizer.rows, width, bound)


def _without_pilot(setting: Setting) -> Sketch:
    """The size that was given, or one that suits most data, since nothing is known of this."""
    options, rows = setting.options, rows_for(setting)
    guess = FALLBACK_BOUND if math.isfinite(options.epsilon) else MAX_BOUND
    bound = known_bound(setting) or min(guess, len(setting.domain))
    if options.width or not wants_pilot(setting):
        return sketch_for(setting, 0, rows, options.width or MAX_CELLS, bound)
    width = max(FALLBACK_CELLS // rows, clip_width(bound - 1))
    if options.target_error:
        width = min(bound, FALLBACK_BOUND) * published.worst_case_width(
            options.target_error, math.inf
        )
    # These rounds then measure the sizes well enough for the result to say what the cap left out.
    return sketch_for(setting, 0, rows, width, bound, 0.02 if known_bound(setting) else 0.2)


def _check_decodable(sketch: Sketch, setting: Setting) -> None:
    """The joint decoder holds every slot's place in every row of every distinct table."""
    options = setting.options
    tables = 1 if sketch.dense or options.hashes == "shared" else setting.cohorts
    if options.estimator == "bayes" and sketch.slots * sketch.rows * tables > MAX_EDGES:
        raise InputError(
            f"items x rows x rounds is at most {MAX_EDGES:,} for the joint decoder: lower --rounds "
            "or --rows, or give --hashes shared or --estimator median"
        )


def _unreachable(setting: Setting, forecast: Forecast, target: float, reachable: float) -> str:
    helps = ["more users", "a larger --epsilon"] + ["fewer --rounds"] * (setting.cohorts > 1)
    if setting.options.max_items and forecast.lost_to_bound() > reachable / 3:
        helps = ["a larger --max-items"]
    elif math.isinf(setting.options.epsilon):
        helps = [f"--rows 1 --width {max(_slots(setting), 2)} and no target, which is exact"]
    elif forecast.bound > 1 and not known_bound(setting):
        helps.append(f"--max-items {forecast.bound}, under which the pilot's users count too")
    step = 10 ** (math.floor(math.log10(reachable)) - 1)
    offer = f"{math.ceil(reachable / step) * step:.2g}"
    return (
        f"--target-error {target:g} is out of reach: about {forecast.workload.users:,.0f} users "
        "allow "
        f"{offer} at best. Only the pilot has been asked, so go on with --resume --target-error "
        f"{offer}, or start a new run with {' or '.join(helps)}"
    )


def _salted(sketch: Sketch, setting: Setting, cohort: int) -> Sketch:
    hashes = "fresh" if cohort == PILOT else setting.options.hashes
    return replace(
        sketch,
        bucket_salt=derive_salt(setting.salt, cohort if hashes == "fresh" else "all"),
        sign_salt=derive_salt(setting.salt, "all" if hashes == "shared" else cohort),
    )


def _slots(setting: Setting) -> int:
    return len(setting.domain) * (2 if setting.domain.has_values else 1)
