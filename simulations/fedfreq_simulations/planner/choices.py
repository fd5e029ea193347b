"""The best that each protocol can do for a crowd, within the limits on cohorts and bytes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.domain import Domain
from fedfreq.options import MAX_ROUNDS, Options
from fedfreq.protocols.base import Protocol, Setting
from fedfreq.protocols.local import privkv
from fedfreq.protocols.local.pckv import PCKV, VARIANTS
from fedfreq.protocols.sketch import planning
from fedfreq.protocols.sketch.crowd import Crowd
from fedfreq.protocols.sketch.forecast import Forecast, Schedule
from fedfreq.protocols.sketch.protocol import Sketch
from fedfreq.protocols.sketch.sizing import Sizer, caps
from fedfreq.summation import traffic
from fedfreq.terms import Welcome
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
class Job:
    """``options`` holds the privacy settings, and `nodes` and `node_users` as resolved."""

    crowd: Crowd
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
        excess = cohorts.most_excess(cohort, options.noise == "central")
        return Setting(options, self.domain, rounds, 0, excess, self.single_item)

    def upload(self, protocol: Protocol, options: Options) -> int:
        size, users = math.ceil(self.nodes / (options.rounds or 1)), options.node_users or 1
        cohort = cohorts.threat_model(size, options, protocol.local)
        excess = cohorts.most_excess(cohort, options.noise == "central")
        layout = cohorts.layout_for(protocol, users * size, excess)
        return traffic(cohort, layout, options.aggregation == "secure", users).upload + Welcome.SIZE


def best_sketch(job: Job, noise: str) -> Choice | None:
    """The fewest rounds, unless bytes are short: further rounds thin out the collisions."""
    best, rounds = None, job.fewest_rounds
    while rounds <= min(job.nodes // _SMALLEST_COHORT, MAX_ROUNDS):
        choice, cramped = _sketch(job, job.setting(rounds, noise=noise))
        if choice and best and choice.max_error > _WORTH * best.max_error:
            break
        best = choice or best
        if not cramped or job.options.rounds:
            break
        rounds *= 2
    return best


def _sketch(job: Job, setting: Setting) -> tuple[Choice | None, bool]:
    """The sketch for these rounds, and whether the limit on bytes made it smaller."""
    options = setting.options
    sizer = planning.sizer_for(setting, job.crowd, None, 1.0)
    cap = planning.known_cap(setting) or sizer.best_cap()
    if options.target_error:
        sketch = sizer.for_target(cap, options.target_error, [job.crowd])[0]
    else:
        sketch = sizer.ample(cap)
    if cramped := job.upload(sketch, options) > job.max_upload:
        if not (width := _widest(job, sizer, sketch, options)):
            return None, True
        if not planning.known_cap(setting):
            cap = min(cap, sizer.best_cap(width))
        sketch = sizer.build(sizer.rows, width, cap)
    exposed = options.noise == "central" or math.isinf(options.epsilon)
    chosen = {"noise": options.noise, "rounds": setting.cohorts, "max_items": cap}
    return Choice(
        "sketch",
        "central" if exposed else "distributed",
        "one cell an item" if sketch.direct else f"{sketch.rows} x {sketch.width:,}",
        *_errors(Forecast(job.crowd, sizer.schedule, sketch), sketch),
        job.upload(sketch, options),
        chosen | {"rows": sketch.rows, "width": max(sketch.width, 2)},
    ), cramped


def _errors(forecast: Forecast, sketch: Sketch) -> tuple[float, float]:
    return forecast.largest_error(sketch), forecast.largest_error(sketch, 0.9)


def _widest(job: Job, sizer: Sizer, wanted: Sketch, options: Options) -> int:
    """The greatest width within the limit on bytes, or 0."""
    narrow = sizer.build(sizer.rows, _NARROWEST, wanted.cap)
    if narrow.direct or job.upload(narrow, options) > job.max_upload:
        return 0
    low, high = _NARROWEST, math.ceil(wanted.rows * wanted.width / sizer.rows)
    while high - low > 1:
        width = (low + high) // 2
        fits = job.upload(replace(narrow, width=width), options) <= job.max_upload
        low, high = (width, high) if fits else (low, width)
    return low


def best_local(job: Job) -> Iterator[Choice]:
    """PrivKV, and PCKV with its best variant and cap. Their reports need no masks."""
    keys, values, epsilon = len(job.domain), job.domain.has_values, job.options.epsilon
    options = replace(job.options, aggregation="plain", rounds=job.fewest_rounds)
    users, trust = job.crowd.users, "local" if math.isfinite(epsilon) else "central"

    def choice(name: str, protocol: PCKV | privkv.PrivKV, trials: float) -> Choice:
        facts = {k: v for k, v in protocol.facts().items() if k != "budget"}
        chosen = {"protocol": name, "aggregation": "plain", "rounds": options.rounds, **facts}
        forecast = _LocalForecast(job.crowd, protocol, trials, facts.get("max_items", keys))
        errors = _errors(forecast, forecast.table)
        shape = facts.get("variant", "one key a user")
        return Choice(name, trust, shape, *errors, job.upload(protocol, options), chosen)

    one_key = privkv.PrivKV(keys, *privkv.split(epsilon, "tight", values))
    if job.upload(one_key, options) <= job.max_upload:
        yield choice("privkv", one_key, users / keys)
    useful = [cap for cap in caps(keys) if cap < 2 * job.crowd.size.max(initial=1)]
    found = []
    for cap in [min(options.max_items, keys)] if options.max_items else useful:
        variants = [PCKV(keys, epsilon, variant, cap, values) for variant in VARIANTS]
        if fitting := [p for p in variants if job.upload(p, options) <= job.max_upload]:
            found.append(choice("pckv", min(fitting, key=lambda p: p.variance(1)), users))
    if found:
        yield min(found, key=lambda each: each.max_error)


class _LocalForecast(Forecast):
    """A local protocol measures each key apart, like a direct table, through ``trials`` reports."""

    restores_cap = False

    def __init__(
        self, crowd: Crowd, protocol: PCKV | privkv.PrivKV, trials: float, cap: int
    ) -> None:
        keys = protocol.domain_size
        self.table = Sketch(keys, 1, keys, direct=True, table_variance=1.0)  # any noise will do
        super().__init__(crowd, Schedule(), self.table, cap)
        counts = protocol.counts(np.zeros(protocol.length, np.int64))
        self._base, self._gain, self._trials = counts.base, counts.gain, trials

    def item_variance(self, sketch: Sketch, count: Floats) -> Floats:
        users = self.crowd.users
        frequency = np.minimum(count / users, 1)
        shown = self._base + self._gain * frequency
        binomial = users**2 * shown * (1 - shown) / (self._trials * self._gain**2)
        # The error is against these very users, so their own scatter is no part of it.
        return np.asarray(binomial - count * (1 - frequency))
