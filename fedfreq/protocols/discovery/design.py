"""From the options and the pilot's counters to each round's table, with a forecast for plans."""

import math
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fedfreq.errors import InputError
from fedfreq.protocols.base import PILOT, PILOT_SHARE, Ask, Proposal, Protocol, RoundSum, Setting
from fedfreq.protocols.bounding import MAX_BOUND, best_bound, candidates
from fedfreq.protocols.discovery.code import BLOCK
from fedfreq.protocols.discovery.mechanism import MOST_PATTERNS, TreeShape, TreeSketch
from fedfreq.protocols.sketch import pilot
from fedfreq.protocols.sketch.hashing import derive_salt
from fedfreq.protocols.workload import Workload

_MOST_LANE_CELLS = 4_000_000  # cells times patterns, which the search holds in memory

# Cells are at most 32 bits wide, so these keep a report under 500 kB.
_USUAL_CELLS, _LONGEST_REPORT = 100_000, 120_000
_LEAST_WIDTH = 2 * BLOCK
# The table gets so many cells for each pair, over the deviation of a count's noise. Strings that
# are not found then add little to that noise, and there is room for many long ones.
_CELLS_A_PAIR, _LEAST_SD = 10, 0.5
_HIGHEST_BOUND = 256  # past this, a user's own strings would fill their rows
_DEARER = 1.25  # how far a bound may raise the threshold over the least, to lose fewer holders
_FALLBACK_BOUND = 4  # for when the pilot failed
# A pilot's share of the budget and its counters' shares of that, with and without a histogram.
_CHOOSING = 0.08, {"sizes": 0.94, "users": 0.05, "flags": 0.01}
_COUNTING = 0.0125, {"users": 0.97, "flags": 0.03}
_USERS_SHARE = 0.01  # of a round's budget: the counts are far noisier than their divisor even so

# The forecast, for strings like words.
_THRESHOLD = 7.2  # deviations of a count
_MISSED, _SURELY_MISSED = 1.6, 2.0  # the largest string that is not found, over the threshold
_FORECAST_STEPS = 20


class TreeDesign:
    def __init__(self, kind: type[TreeSketch], setting: Setting) -> None:
        self.kind, self.setting, self.options = kind, setting, setting.options
        slotted = setting.domain.has_values or bool(setting.groups)
        self.shape = TreeShape.of(self.options.max_length, slotted)
        self.known_bound: int | None = 1 if setting.single_item else self.options.max_items
        self.known_width: int = (self.options.cells or 0) // self.shape.rows
        if self.options.cells and self.known_width < BLOCK:
            raise InputError(
                f"--cells must be at least {BLOCK * self.shape.rows:,} for this query's "
                f"{self.shape.rows} rows, which follow from --max-length"
            )
        most = min(MOST_PATTERNS, _MOST_LANE_CELLS // (self.options.cells or _USUAL_CELLS))
        rounds = 1 if self.options.hashes == "shared" else min(setting.cohorts, most)
        self.patterns = 1 << (rounds.bit_length() - 1)
        self._pilot_share, self._pilot_shares = _COUNTING if setting.single_item else _CHOOSING

    @property
    def wants_pilot(self) -> bool:
        return not (self.known_bound and self.known_width)

    def next_round(self, past: Sequence[RoundSum[TreeSketch]]) -> Ask[TreeSketch] | None:
        if not past and self.wants_pilot:
            return Ask(self._round(0, 1, 1, self._pilot_share, **self._pilot_shares), PILOT)
        cohort = past[-1].cohort + 1 if past else 0
        if cohort == self.setting.cohorts:
            return None
        if cohort:
            return Ask(
                replace(past[-1].protocol, phase=cohort % past[-1].protocol.patterns), cohort
            )
        if past and not past[0].failed:
            return Ask(self._sized(pilot.read(past[0]).workload(1, 0.5)), cohort)
        bound = self.known_bound or _FALLBACK_BOUND
        return Ask(self._table(self.known_width or self._widest, bound), cohort)

    def propose(self, workload: Workload, fits: Callable[[Protocol], bool]) -> Proposal | None:
        table = self._sized(workload)
        if cramped := not fits(table):
            widths = range(BLOCK, table.width)
            fitting = bisect(widths, False, key=lambda width: not fits(replace(table, width=width)))
            if self.known_width or not fitting:
                return None
            table = self._table(widths[fitting - 1], table.bound)
        threshold, top = self._threshold(table, workload), workload.holders().max(initial=0)
        lost = workload.lost(table.bound, workload.holders(table.bound)).max(initial=0)
        error, sure_error = (
            max(min(missed * threshold, top), lost, 2 * self._sd(table)) / workload.users
            for missed in (_MISSED, _SURELY_MISSED)
        )
        shape = f"{table.rows * table.width:,} cells, finds words from {threshold:,.0f} users"
        return Proposal(table, table.as_options(), shape, error, sure_error, cramped)

    def _sized(self, workload: Workload) -> TreeSketch:
        bound = self.known_bound or self._bound(workload)
        if self.known_width:
            return self._table(self.known_width, bound)
        sd = max(self._sd(self._table(self._widest, bound)), _LEAST_SD)
        cells = _CELLS_A_PAIR * workload.pairs(bound) / sd
        width = max(round(cells / self.shape.rows), _LEAST_WIDTH, bound)
        return self._table(min(width, self._widest), bound)

    @property
    def _widest(self) -> int:
        overflows = 0 if self.setting.single_item else self.setting.groups or 1
        room = _LONGEST_REPORT // self.shape.rows - overflows
        return max(min(_USUAL_CELLS // self.shape.rows, room), BLOCK)

    def _bound(self, workload: Workload) -> int:
        """That of least error in a count, as far as it does not hide many strings."""
        bounds = candidates(_HIGHEST_BOUND)
        # So many cells move that the noise is normal, and its variance goes with the bound.
        each = self._sd(self._table(self._widest, 1)) ** 2
        best = best_bound(MAX_BOUND, lambda bound: each * bound, workload.loss)
        signal = {k: workload.pairs(k) / math.sqrt(k if each else 1) for k in bounds if k <= best}
        return max(k for k in signal if _DEARER * signal[k] >= max(signal.values()))

    def _sd(self, table: TreeSketch) -> float:
        """Of the noise in a count over all rounds, if every row that is searched measured it."""
        variance = table.table_variance * self.setting.cohorts * self.setting.variance_inflation
        return math.sqrt(variance / table.code.rows)

    def _threshold(self, table: TreeSketch, workload: Workload) -> float:
        """In users before the bound. The strings that stay hidden are noise to the others."""
        apart = self.wants_pilot and not self.setting.pilot_asks_all
        asked = 1 - PILOT_SHARE * apart
        kept, threshold = asked * workload.holders(table.bound), math.inf
        cells = table.code.rows * table.width * self.patterns
        for _ in range(_FORECAST_STEPS):
            hidden = float(workload.items @ np.where(kept < threshold, kept**2 + kept, 0))
            threshold = _THRESHOLD * math.sqrt(self._sd(table) ** 2 + hidden / cells)
        return max(threshold, 1) / asked * workload.pairs() / max(workload.pairs(table.bound), 1)

    def _table(self, width: int, bound: int) -> TreeSketch:
        shares = {} if self.setting.groups else {"users": _USERS_SHARE}
        return self._round(self.shape.rows, width, bound, 1 - self._pilot_share, **shares)

    def _round(
        self, rows: int, width: int, bound: int, share: float, **shares: float
    ) -> TreeSketch:
        setting, options = self.setting, self.options
        protocol = self.kind(
            *(len(setting.domain), rows, width, bound),
            values=setting.domain.has_values,
            sizes=not setting.single_item,
            bucket_salt=derive_salt(setting.salt, "all"),
            share=share if setting.pilot_asks_all else 1.0,
            groups=setting.groups,
            max_length=options.max_length,
            prefix_rows=self.shape.prefix_rows * bool(rows),
            check_rows=self.shape.check_rows * bool(rows),
            patterns=self.patterns,
        )
        return protocol.noised(options.epsilon, options.delta, options.adjacency, **shares)
