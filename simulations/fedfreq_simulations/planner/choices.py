"""The best that each protocol can do for a crowd, within the limits on cohorts and bytes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.configs import HandshakeResponse
from fedfreq.domain import Domain
from fedfreq.options import MAX_ROUNDS, Options
from fedfreq.protocols.base import Protocol, Setting
from fedfreq.protocols.local import privkv
from fedfreq.protocols.local.pckv import PCKV, VARIANTS
from fedfreq.protocols.sketch import planning
from fedfreq.protocols.sketch.forecast import Forecast, Schedule
from fedfreq.protocols.sketch.protocol import Sketch
from fedfreq.protocols.sketch.sizing import Sizer, bounds
from fedfreq.protocols.workload import Workload
from fedfreq.summation import traffic
from fedfreq_strategies import cohorts

_SMALLEST_COHORT = 3
_NARROWEST = 16
_WORTH = 0.95  # further rounds must cut the error to this share of what it was


@dataclass(frozen=True)
class Choice:
    """One way to run the query.

    trust:      "distributed", "central" or "local", as in a run's result
    max_error:  the largest error in any frequency, in a typical (median) run
    sure_error: the same, which 9 runs of 10 stay under
    options:    for `fedfreq_simulations.run`
    """

    protocol: str
    trust: str
    shape: str
    max_error: float
    sure_error: float
    upload_bytes: int
    options: dict[str, Any]


@dataclass(frozen=True)
class Problem:
    """``options`` holds the privacy settings, and `nodes` and `node_users` as resolved."""

    workload: Workload
    domain: Domain
    single_item: bool
    options: Options
    max_upload: float

    @property
    def nodes(self) -> int:
        return self.options.nodes or 1

    @property
    def fewest_rounds(self) -> int:
        limit = self.options.cohort_size or cohorts.LARGEST_COHORT
        return self.options.rounds or math.ceil(self.nodes / limit)

    def setting(self, rounds: int, **changes: Any) -> Setting:
        options = replace(self.options, rounds=rounds, **changes)
        cohort = cohorts.threat_model(math.ceil(self.nodes / rounds), options, local=False)
        inflation = cohorts.most_inflation(cohort, options.noise == "central")
        return Setting(options, self.domain, rounds, 0, inflation, self.single_item)

    def upload(self, protocol: Protocol, options: Options) -> int:
        size, users = math.ceil(self.nodes / (options.rounds or 1)), options.node_users or 1
        cohort = cohorts.threat_model(size, options, protocol.local)
        inflation = cohorts.most_inflation(cohort, options.noise == "central")
        layout = cohorts.layout_for(protocol, users * size, inflation)
        return (
            traffic(cohort, layout, options.aggregation == "secure", users).upload
            + HandshakeResponse.SIZE
        )


def best_sketch(problem: Problem, noise: str) -> Choice | None:
    """The fewest rounds, unless bytes are short: further rounds thin out the collisions."""
    best, rounds = None, problem.fewest_rounds
    while rounds <= min(problem.nodes // _SMALLEST_COHORT, MAX_ROUNDS):
        choice, cramped = _sketch(problem, problem.setting(rounds, noise=noise))
        if choice and best and choice.max_error > _WORTH * best.max_error:
            break
        best = choice or best
        if not cramped or problem.options.rounds:
            break
        rounds *= 2
    return best


def _sketch(problem: Problem, setting: Setting) -> tuple[Choice | None, bool]:
    """The sketch for these rounds, and whether the limit on bytes made it smaller."""
    options = setting.options
    sizer = planning.sizer_for(setting, problem.workload, None, 1.0)
    bound = planning.known_bound(setting) or sizer.best_bound()
    if options.target_error:
        sketch = sizer.for_target(bound, options.target_error, [problem.workload])[0]
    else:
        sketch = sizer.ample(bound)
    if cramped := problem.upload(sketch, options) > problem.max_upload:
        if not (width := _widest(problem, sizer, sketch, options)):
            return None, True
        if not planning.known_bound(setting):
            bound = min(bound, sizer.best_bound(width))
        sketch = sizer.build(sizer.rows, width, bound)
    exposed = options.noise == "central" or math.isinf(options.epsilon)
    chosen = {"noise": options.noise, "rounds": setting.cohorts, "max_items": bound}
    return Choice(
        "sketch",
        "central" if exposed else "distributed",
        "one cell an item" if sketch.dense else f"{sketch.rows} x {sketch.width:,}",
        *_errors(Forecast(problem.workload, sizer.schedule, sketch), sketch),
        problem.upload(sketch, options),
        chosen | {"rows": sketch.rows, "width": max(sketch.width, 2)},
    ), cramped


def _errors(forecast: Forecast, sketch: Sketch) -> tuple[float, float]:
    return forecast.largest_error(sketch), forecast.largest_error(sketch, 0.9)


def _widest(problem: Problem, sizer: Sizer, wanted: Sketch, options: Options) -> int:
    """The greatest width within the limit on bytes, or 0."""
    narrow = sizer.build(sizer.rows, _NARROWEST, wanted.bound)
    if narrow.dense or problem.upload(narrow, options) > problem.max_upload:
        return 0
    low, high = _NARROWEST, math.ceil(wanted.rows * wanted.width / sizer.rows)
    while high - low > 1:
        width = (low + high) // 2
        fits = problem.upload(replace(narrow, width=width), options) <= problem.max_upload
        low, high = (width, high) if fits else (low, width)
    return low


def best_local(problem: Problem) -> Iterator[Choice]:
    """PrivKV, and PCKV with its best variant and cap. Their reports need no masks."""
    keys, values, epsilon = len(problem.domain), problem.domain.has_values, problem.options.epsilon
    options = replace(problem.options, aggregation="plain", rounds=problem.fewest_rounds)
    users, trust = problem.workload.users, "local" if math.isfinite(epsilon) else "central"

    def choice(name: str, protocol: PCKV | privkv.PrivKV, trials: float) -> Choice:
        facts = {k: v for k, v in protocol.facts().items() if k != "budget"}
        chosen = {"protocol": name, "aggregation": "plain", "rounds": options.rounds, **facts}
        forecast = _LocalForecast(problem.workload, protocol, trials, facts.get("max_items", keys))
        errors = _errors(forecast, forecast.table)
        shape = facts.get("variant", "one key a user")
        return Choice(name, trust, shape, *errors, problem.upload(protocol, options), chosen)

    one_key = privkv.PrivKV(keys, *privkv.split(epsilon, "tight", values))
    if problem.upload(one_key, options) <= problem.max_upload:
        yield choice("privkv", one_key, users / keys)
    useful = [bound for bound in bounds(keys) if bound < 2 * problem.workload.size.max(initial=1)]
    found = []
    for bound in [min(options.max_items, keys)] if options.max_items else useful:
        variants = [PCKV(keys, epsilon, variant, bound, values) for variant in VARIANTS]
        if fitting := [p for p in variants if problem.upload(p, options) <= problem.max_upload]:
            found.append(choice("pckv", min(fitting, key=lambda p: p.variance(1)), users))
    if found:
        yield min(found, key=lambda each: each.max_error)


class _LocalForecast(Forecast):
    """A local protocol measures each key apart, like a direct table, through ``trials`` reports."""

    restores_losses = False

    def __init__(
        self, workload: Workload, protocol: PCKV | privkv.PrivKV, trials: float, bound: int
    ) -> None:
        keys = protocol.domain_size
        self.table = Sketch(keys, 1, keys, dense=True, table_variance=1.0)  # any noise will do
        super().__init__(workload, Schedule(), self.table, bound)
        counts = protocol.counts(np.zeros(protocol.length, np.int64))
        self._base, self._gain, self._trials = counts.base, counts.gain, trials

    def item_variance(self, sketch: Sketch, count: Floats) -> Floats:
        users = self.workload.users
        frequency = np.minimum(count / users, 1)
        shown = self._base + self._gain * frequency
        binomial = users**2 * shown * (1 - shown) / (self._trials * self._gain**2)
        # The error is against these very users, so their own scatter is no part of it.
        return np.asarray(binomial - count * (1 - frequency))
