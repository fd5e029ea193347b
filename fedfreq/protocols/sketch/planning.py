"""From the options and the pilot's sum to each round's sketch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from fedfreq.errors import InputError
from fedfreq.options import MAX_CAP, MAX_CELLS
from fedfreq.protocols.base import PILOT, PILOT_SHARE, Ask, RoundSum, Setting
from fedfreq.protocols.sketch import pilot, published
from fedfreq.protocols.sketch.crowd import Crowd
from fedfreq.protocols.sketch.forecast import Forecast, Schedule
from fedfreq.protocols.sketch.hashing import derive_salt
from fedfreq.protocols.sketch.median import median
from fedfreq.protocols.sketch.protocol import Sketch
from fedfreq.protocols.sketch.sizing import SURE, Sizer

DEFAULT_ROWS = 5
SMALL_DOMAIN = 4096  # up to this many slots, a pilot would cost more than it could save
FALLBACK_CAP, FALLBACK_CELLS = 8, 30_000

_PILOT_ROWS = 2  # few rows show the spread of the counts best; the later rounds name the items
_PILOT_CELLS, _MOST_PILOT_CELLS = 2000, 100_000


def wants_pilot(setting: Setting) -> bool:
    options = setting.options
    if known_cap(setting) is None or options.target_error:
        return True
    return not options.width and _slots(setting) > SMALL_DOMAIN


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
    return Ask(_salted(sketch, setting, cohort), cohort)


def known_cap(setting: Setting) -> int | None:
    """The cap, unless a pilot has to choose it. Without noise, a high one costs nothing."""
    if setting.single_item:
        return 1
    if setting.options.max_items or math.isfinite(setting.options.epsilon):
        return setting.options.max_items
    return min(len(setting.domain), MAX_CAP)


def rows_for(setting: Setting) -> int:
    options = setting.options
    rows = published.ROWS if options.estimator == "median" else DEFAULT_ROWS
    return options.rows or min(rows, MAX_CELLS // (options.width or 1))


def sketch_for(
    setting: Setting, cohort: int, rows: int, width: int, cap: int, sizes_share: float = 0.02
) -> Sketch:
    """The noised sketch of one round: direct when that is no larger than rows x width."""
    options, domain = setting.options, setting.domain
    direct = _slots(setting) <= rows * width
    sketch = Sketch(
        domain_size=len(domain),
        rows=1 if direct else rows,
        width=_slots(setting) if direct else width,
        cap=cap,
        direct=direct,
        values=domain.has_values,
        sizes=not setting.single_item,
    )
    sketch = sketch.noised(options.epsilon, options.delta, options.adjacency, sizes_share)
    return _salted(sketch, setting, cohort)


def pilot_sketch(setting: Setting) -> Sketch:
    """A pilot that has to choose the cap uses 1, and spends half its budget on the sizes."""
    options, cap = setting.options, known_cap(setting)
    cells = _PILOT_CELLS
    if options.target_error:  # its sum is one of the rounds, so it has to be fine enough too
        cells = min(max(round(2 / options.target_error), cells), _MOST_PILOT_CELLS)
    elif options.width:
        cells = min(cells, rows_for(setting) * options.width)
    rows, width = _PILOT_ROWS, cells // _PILOT_ROWS
    if options.estimator == "median":
        rows, width = published.PILOT_ROWS, published.PILOT_WIDTH
    return sketch_for(setting, PILOT, rows, width, cap or 1, 0.1 if cap else 0.5)


def sizer_for(setting: Setting, crowd: Crowd, first: Sketch | None, excess: float) -> Sizer:
    """For the rounds after the pilot ``first``, which has ``excess`` times its accounted noise."""
    shared, share = setting.options.hashes == "shared", PILOT_SHARE if first else 0.0
    schedule = Schedule(setting.cohorts, setting.noise_excess, shared, first, share, excess)
    return Sizer(crowd, schedule, partial(sketch_for, setting, 0), rows_for(setting))


def _after_pilot(setting: Setting, first: RoundSum[Sketch]) -> Sketch:
    options, target = setting.options, setting.options.target_error
    reading = pilot.read(first)
    sizer = sizer_for(setting, reading.crowd(1, 0.5), first.protocol, first.noise_excess)
    cap = known_cap(setting) or sizer.best_cap(options.width)
    if options.width:
        return sizer.build(sizer.rows, options.width, cap)

    best = sizer.largest(cap)
    forecast = Forecast(sizer.crowd, sizer.schedule, best)
    if target and (reachable := forecast.largest_error(best, SURE)) > target:
        raise InputError(_unreachable(setting, forecast, target, reachable))
    error = target or max(forecast.largest_error(best), 1 / reading.users)
    if options.estimator == "median":
        shares = median([first], setting.domain).frequency
        shares *= sizer.crowd.pairs(cap) / max(sizer.crowd.pairs(first.protocol.cap), 1e-9)
        width = published.two_phase_width(shares, error, len(setting.domain))
        return sizer.build(sizer.rows, width, cap)
    # Slots below about half the largest error stay hidden among the others.
    hidden = error / 2 * reading.users / max(sizer.crowd.pairs(cap), 1)
    sizer = replace(sizer, crowd=reading.crowd(hidden, 0.9 if target else 0.7))
    return sizer.for_target(cap, target) if target else sizer.ample(cap)


def _without_pilot(setting: Setting) -> Sketch:
    """The size that was given, or one that suits most data, since nothing is known of this."""
    options, rows = setting.options, rows_for(setting)
    cap = known_cap(setting) or min(FALLBACK_CAP, len(setting.domain))
    width = options.width or FALLBACK_CELLS // rows
    if options.target_error:
        width = min(cap, FALLBACK_CAP) * published.worst_case_width(options.target_error, math.inf)
    return sketch_for(setting, 0, rows, width, cap)


def _unreachable(setting: Setting, forecast: Forecast, target: float, reachable: float) -> str:
    helps = ["more users"]
    if math.isfinite(setting.options.epsilon):
        helps += ["a larger --epsilon"] + ["fewer --rounds"] * (setting.cohorts > 1)
    if setting.options.max_items and forecast.lost_to_cap() > reachable / 3:
        helps = ["a larger --max-items"]
    elif forecast.cap > 1 and not known_cap(setting):
        helps.append(f"--max-items {forecast.cap}, under which the pilot's users count too")
    step = 10 ** (math.floor(math.log10(reachable)) - 1)
    offer = f"{math.ceil(reachable / step) * step:.2g}"
    return (
        f"--target-error {target:g} is out of reach: about {forecast.crowd.users:,.0f} users allow "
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
