"""From the options and the pilot's sum to each round's sketch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fedfreq.arrays import TINY
from fedfreq.errors import InputError
from fedfreq.protocols.base import MAX_CELLS, PILOT, PILOT_SHARE, Ask, RoundSum, Setting
from fedfreq.protocols.bounding import MAX_BOUND
from fedfreq.protocols.limits import check_kept
from fedfreq.protocols.sketch import pilot, published
from fedfreq.protocols.sketch.counters import Counters
from fedfreq.protocols.sketch.forecast import Forecast, Schedule
from fedfreq.protocols.sketch.hashing import derive_salt
from fedfreq.protocols.sketch.mechanism import CountSketch
from fedfreq.protocols.sketch.median import median
from fedfreq.protocols.sketch.memory import check_decodable
from fedfreq.protocols.sketch.sizing import Sizer, clip_width
from fedfreq.protocols.workload import Workload

FALLBACK_BOUND, FALLBACK_CELLS = 8, 30_000  # for when the pilot failed
_DENSE_SLOTS = 16_384  # up to here, the least noise is worth one cell an item: some 40 kB
_EXACT_SLOTS = 30_000  # without noise, a domain up to this size is counted exactly

_PILOT_ROWS = 2  # few rows show the spread of the counts best; the later rounds name the items
_FEWEST_PILOT_CELLS, _PILOT_CELLS, _MOST_PILOT_CELLS = 256, 2048, 100_000  # 2048 is some 4 kB
_NOISELESS_PILOT_BOUND = 64  # covers most users, and needs no wider pilot
_BUDGET_SHARE = 0.08  # of a pilot that asks everyone: the rounds' noise rises by as much
# A pilot's shares for its counters. With a table, the histogram takes half if it chooses the bound.
_COUNTERS_ONLY = {"sizes": 0.94, "users": 0.05, "flags": 0.01}
_CHOOSING, _CHECKING = 0.45, 0.2
_RARE, _RARE_USERS_SHARE = 0.03, 0.02  # a top frequency, and the share that the users then get
_TYPICAL, _CAUTIOUS = 0.5, 0.8  # which of the workloads that fit the pilot to size for
_WORKLOADS = 32  # how many readings of the pilot a target is checked against


class Design:
    """Sizes the sketch by the forecast of the joint decoder's error."""

    default_rows = 7  # the most that are tried: more gain little, and cost time and clipping
    splits_budget = True

    def __init__(self, kind: type[CountSketch], setting: Setting) -> None:
        self.kind, self.setting, self.options = kind, setting, setting.options
        self.noised = math.isfinite(self.options.epsilon)
        items = len(setting.domain) * (setting.groups or 1)
        self.slots = items * (3 if setting.domain.has_values else 1)
        self.size = items * (1 + setting.domain.has_values)  # the slots in most use
        self.highest_bound = min(len(setting.domain), MAX_BOUND)
        widest = MAX_CELLS // (self.options.width or 1)
        self.rows: int = self.options.rows or min(self.default_rows, widest)

    @property
    def known_bound(self) -> int | None:
        """The contribution bound, unless a pilot has to choose it."""
        given: int | None = 1 if self.setting.single_item else self.options.max_items
        # Without noise a high bound costs nothing, unless it is a narrow pilot that has to bear it.
        free = not self.noised and (self.options.width or self.size <= _EXACT_SLOTS)
        return given or (self.highest_bound if free else None)

    @property
    def wants_pilot(self) -> bool:
        if self.options.target_error or self.known_bound is None:
            return True
        return self._needs_table

    @property
    def _needs_table(self) -> bool:
        # A pilot's table cannot repay itself on a domain that is hardly larger.
        dense = max(2 * self._pilot_cells, _DENSE_SLOTS * self.noised)
        return not self.options.width and self.size > dense

    def next_round(self, past: Sequence[RoundSum[CountSketch]]) -> Ask[CountSketch] | None:
        if not past and self.wants_pilot:
            self._check_fits(self._smallest())
            return Ask(self._pilot(), PILOT)
        cohort = past[-1].cohort + 1 if past else 0
        if cohort == self.setting.cohorts:
            return None
        if cohort:
            return Ask(self._salted(past[-1].protocol, cohort), cohort)
        sketch = self._after_pilot(past[0]) if past and not past[0].failed else self._unseen()
        self._check_fits(sketch)
        return Ask(self._salted(sketch, cohort), cohort)

    def sketch(
        self, cohort: int, rows: int, width: int, bound: int, **shares: float
    ) -> CountSketch:
        """The noised sketch of one round: dense when that is no larger than rows x width."""
        options, sketch = self.options, self._unnoised(rows, width, bound)
        if self.setting.pilot_asks_all:
            sketch = replace(sketch, share=_BUDGET_SHARE if cohort == PILOT else 1 - _BUDGET_SHARE)
        sketch = sketch.noised(options.epsilon, options.delta, options.adjacency, **shares)
        return self._salted(sketch, cohort)

    def _unnoised(self, rows: int, width: int, bound: int) -> CountSketch:
        domain = self.setting.domain
        dense = self.slots <= rows * width or (rows == 1 and self.size <= width)
        shape = (1, self.slots) if dense else (rows, width)
        return self.kind(
            len(domain),
            *shape,
            bound,
            dense,
            domain.has_values,
            not self.setting.single_item,
            groups=self.setting.groups,
            tiers=self.setting.tiers if rows else 1,
        )

    def sizer(self, workload: Workload, first: RoundSum[CountSketch] | None = None) -> Sizer:
        """For the rounds after the pilot ``first``."""
        setting, options = self.setting, self.options
        schedule = Schedule(setting.cohorts, setting.variance_inflation, options.hashes == "shared")
        if first and not setting.pilot_asks_all:
            apart = replace(schedule, pilot=first.protocol, pilot_share=PILOT_SHARE)
            schedule = replace(apart, pilot_inflation=first.variance_inflation)
        # Noise in the number of users moves a frequency in proportion, so rare items can bear more.
        rare = (
            first
            and first.protocol.rows
            and workload.holders().max(initial=0) < _RARE * workload.users
        )
        build = (
            partial(self.sketch, 0, users=_RARE_USERS_SHARE) if rare else partial(self.sketch, 0)
        )
        groups = np.array([group.users for group in Counters([first]).by_group()] if first else [1])
        group_share = math.sqrt(np.mean((groups / groups.sum()) ** 2))
        return Sizer(workload, schedule, build, self.rows, not options.rows, group_share)

    def _pilot(self) -> CountSketch:
        if self.setting.pilot_asks_all and not (self._needs_table or self.options.target_error):
            return self.sketch(PILOT, 0, 1, 1, **_COUNTERS_ONLY)
        sizes = _CHECKING if self.known_bound and not self.options.target_error else _CHOOSING
        return self.sketch(PILOT, *self._pilot_shape, self._pilot_bound, sizes=sizes)

    def _bound(self, sizer: Sizer) -> int:
        if self.known_bound or self.noised:
            return self.known_bound or sizer.best_bound(self.options.width)
        # Keep the pilot's bound, so that its sum counts, if nobody in it came near that.
        near = sizer.workload.part[sizer.workload.size > _NOISELESS_PILOT_BOUND / 2].any()
        return self.highest_bound if near else self._pilot_bound

    @property
    def _pilot_bound(self) -> int:
        return self.known_bound or (1 if self.noised else _NOISELESS_PILOT_BOUND)

    @property
    def _pilot_cells(self) -> int:
        """The pilot's sum may be one of the rounds, so it must suit the bound and the target."""
        if self.options.width:
            return int(min(_PILOT_CELLS, max(self.rows * self.options.width, _FEWEST_PILOT_CELLS)))
        fine: int = min(round(2 / (self.options.target_error or 1)), _MOST_PILOT_CELLS)
        return max(_PILOT_CELLS, fine, _PILOT_ROWS * clip_width(self._pilot_bound - 1))

    @property
    def _pilot_shape(self) -> tuple[int, int]:
        return _PILOT_ROWS, self._pilot_cells // _PILOT_ROWS

    def _after_pilot(self, first: RoundSum[CountSketch]) -> CountSketch:
        options, target, fit = self.options, self.options.target_error, pilot.read(first)
        if target and not (self.known_bound or fit.sizes_seen):
            raise InputError(
                f"--target-error {target:g} is out of reach: the pilot has too few users to show "
                "how many items each holds. Only it has been asked, so go on with --resume and no "
                "target, or start a new run with more users or a larger --epsilon"
            )
        sizer = self.sizer(fit.workload(1, _TYPICAL), first)
        bound = self._bound(sizer)
        if options.width:
            return sizer.build(sizer.rows, options.width, bound)
        if not (self._needs_table or target):
            return sizer.largest(bound)

        # Slots well below the largest error stay hidden among the others.
        per_pair = fit.users / max(sizer.workload.pairs(bound), 1)
        best = sizer.largest(bound)
        forecast = Forecast(sizer.workload, sizer.schedule, best)
        error = target or max(forecast.largest_error(best), 1 / fit.users)
        if target:
            cautions = (np.arange(_WORKLOADS) + 0.5) / _WORKLOADS
            workloads = fit.workloads(1, cautions)
            hedged = not (self.setting.groups or self.setting.measured)
            sketch, reachable = sizer.for_target(bound, target, workloads, hedged=hedged)
            if reachable > target:
                raise InputError(self._unreachable(forecast, reachable))
        else:
            sketch = replace(sizer, workload=fit.workload(error * per_pair, _CAUTIOUS)).ample(bound)
        return self._final(sketch, sizer, first, error)

    def _final(
        self, sketch: CountSketch, sizer: Sizer, first: RoundSum[CountSketch], error: float
    ) -> CountSketch:
        """The sketch to use, given the one that the forecast chose for that largest ``error``."""
        return sketch

    def _unseen(self) -> CountSketch:
        """The size that was given, or one that suits most data, since nothing is known of this."""
        options, guess = self.options, FALLBACK_BOUND if self.noised else MAX_BOUND
        bound = self.known_bound or min(guess, self.highest_bound)
        if options.width or not self.wants_pilot:
            return self.sketch(0, self.rows, options.width or self.slots, bound)
        width = max(FALLBACK_CELLS // self.rows, clip_width(bound - 1))
        if target := options.target_error:
            width = min(bound, FALLBACK_BOUND) * published.worst_case_width(target, math.inf)
        return self.sketch(0, self.rows, width, bound)

    def _smallest(self) -> CountSketch:
        """The narrowest table that the pilot can lead to, with all the rows that it may have."""
        if self._needs_table or self.options.target_error or self.options.width:
            return self._unnoised(self.rows, self.options.width or 1, 1)
        return self._unnoised(1, self.slots, 1)

    def _check_fits(self, sketch: CountSketch) -> None:
        check_kept(self.setting.cohorts, sketch.length)
        self._check_decodable(sketch)

    def _check_decodable(self, sketch: CountSketch) -> None:
        """The joint decoder holds every slot's place in every row of every distinct table."""
        tables = 1 if sketch.dense or self.options.hashes == "shared" else self.setting.cohorts
        check_decodable(sketch, self.setting.cohorts, tables)

    def _unreachable(self, forecast: Forecast, reachable: float) -> str:
        options = self.options
        helps = ["more users", "a larger --epsilon"] + ["fewer --rounds"] * (
            self.setting.cohorts > 1
        )
        if (
            options.max_items
            and forecast.workload.loss(forecast.bound) > reachable * forecast.workload.users / 3
        ):
            helps = ["a larger --max-items"]
        elif not self.noised:
            helps = [f"--rows 1 --width {max(self.slots, 2)} and no target, which is exact"]
        elif forecast.schedule.pilot and forecast.bound > 1 and not self.known_bound:
            helps.append(f"--max-items {forecast.bound}, under which the pilot's users count too")
        step = 10 ** (math.floor(math.log10(reachable)) - 1)
        offer = f"{math.ceil(reachable / step) * step:.2g}"
        return (
            f"--target-error {options.target_error:g} is out of reach: about "
            f"{forecast.workload.users:,.0f} users allow {offer} at best. Only the pilot has been "
            f"asked, so go on with --resume --target-error {offer}, or start a new run with "
            + " or ".join(helps)
        )

    def _salted(self, sketch: CountSketch, cohort: int) -> CountSketch:
        # Where items that are held together share a bucket, the clip would err alike in each round.
        usual = "hybrid" if sketch.bound == 1 else "fresh"
        hashes, salt = (
            "fresh" if cohort == PILOT else self.options.hashes or usual,
            self.setting.salt,
        )
        return replace(
            sketch,
            bucket_salt=derive_salt(salt, cohort if hashes == "fresh" else "all"),
            sign_salt=derive_salt(salt, "all" if hashes == "shared" else cohort),
        )


class TwoPhaseDesign(Design):
    """The published rule, for the published median."""

    default_rows, splits_budget = published.ROWS, False
    _pilot_shape = published.PILOT_ROWS, published.PILOT_WIDTH

    def _final(
        self, sketch: CountSketch, sizer: Sizer, first: RoundSum[CountSketch], error: float
    ) -> CountSketch:
        workload, shares = sizer.workload, median([first], self.setting.domain).frequency
        pairs = workload.pairs(sketch.bound)
        shares *= pairs / max(workload.pairs(first.protocol.bound), TINY)
        # Where noise hides the head, the fitted power law is flat, and asks for too much.
        worst = published.worst_case_width(error, workload.users) * max(pairs / workload.users, 1)
        width = min(published.two_phase_width(shares, error, len(shares)), math.ceil(worst))
        return sizer.build(sizer.rows, width, sketch.bound)

    def _check_decodable(self, sketch: CountSketch) -> None:
        """The median reads one table at a time."""


DESIGNS = {"forecast": Design, "two-phase": TwoPhaseDesign}
