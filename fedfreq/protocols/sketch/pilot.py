"""Reads a workload from the pilot's sum. Sizing needs no item's name, so nothing is decoded.

Frequent items stand out as large cells. The others show only in how the remaining cells are
spread, so many possible tails are weighed by how well each explains that spread. Where noise
hides the difference, hard tails stay plausible, and a cautious reader takes one of those.
"""

import math
from dataclasses import dataclass

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.protocols.base import PILOT_SHARE, RoundSum
from fedfreq.protocols.bounding import keep_chance
from fedfreq.protocols.sketch.counters import Counters
from fedfreq.protocols.sketch.mechanism import CountSketch
from fedfreq.protocols.workload import Workload

_TAILS, _LEVELS = 3000, 60  # candidate tails, and the rates in each; more are finer, and slower
_HEAVY = 5.0  # deviations that mark a heavy hitter
_FEW_CELLS = 30  # too few others to show how a tail is spread
_MIN_COUNT = 0.5  # an item that the pilot missed may still occur among the other users
_NORMAL_MAD = 0.6745  # the median absolute value of a standard normal
_MIN_TAIL = 0.02  # the share of the pairs left to the tail, even if the head seems to hold all
_RATE_MARGIN = 10  # the lowest rate is this factor below the tail's mean and a cell's deviation
_HEAD_LEVELS = 10  # per unit of log count, so heavy hitters within about 10% share a level
# Where the characteristic function is compared, in 1 / deviation: a normal's falls to 1% there.
_ANGLES = np.array([0.3, 0.6, 1.0, 1.5, 2.2, 3.1])
_RIDGE = 0.02  # on the covariance's diagonal, relatively, to allow for a rough model
# The prior over tails. A wider one covers more workloads, but spreads the candidates thinner.
_TOP_RANGE = 0.8  # a power law ends within this top share of the log rates
_PLATEAU_WIDTH = 0.2  # twice a plateau's variance in log rate
_MIX_SPAN = 3  # half the tails have no plateau, 1 / _MIX_SPAN have some, and the rest are all one
_HEAD_MISREAD = 0.05  # the chance that the head took more of the pairs than it seemed to
_MAX_MASS_ERROR = 0.9  # on the relative error in a tail's pairs, so that some remain
_TRIMS = 3  # rescaling a trimmed tail overfills the domain again, by less each time
_SKELLAM = 1e-9  # a dispersion that stands for 0
_ROUGH, _FINE = 0.05, 0.01  # the relative error in the pairs, with several a user and with one


@dataclass(frozen=True, eq=False)
class PilotFit:
    """Workloads that differ in their tails.

    items:  (workloads, levels) the ``Workload.items`` of each, at the levels ``share``
    weight: (workloads,) how likely each is
    sizes_seen: some bin of the histogram stands out from the noise, so ``part`` is no mere guess
    """

    users: float
    share: Floats
    items: Floats
    weight: Floats
    size: Floats
    part: Floats
    sizes_seen: bool

    def workload(self, error: float, caution: float) -> Workload:
        """The workload that is harder than the share ``caution`` of the likely ones.

        Hardness is that of the instance rule, for an ``error`` in the share of all pairs.
        """
        return self.workloads(error, np.array([caution]))[0]

    def workloads(self, error: float, cautions: Floats) -> list[Workload]:
        """That of each of the (n,) ``cautions``. One that is chosen twice is the same object."""
        order = np.argsort(self.items @ np.minimum(self.share, error) ** 2)
        chosen = order[np.searchsorted(self.weight[order].cumsum(), cautions)].tolist()
        made = {
            index: Workload.of(self.users, self.share, self.items[index], self.size, self.part)
            for index in set(chosen)
        }
        return [made[index] for index in chosen]


def read(pilot: RoundSum[CountSketch]) -> PilotFit:
    sketch, counters = pilot.protocol, Counters([pilot])
    users, histogram = max(counters.users, counters.users_sd), counters.histogram.denoised()
    seen = bool(histogram.users.any())
    size = histogram.typical
    part = histogram.users / max(users, histogram.users.sum()) if seen else np.eye(1, len(size))[0]
    pairs = max(users * float(part @ (size * keep_chance(size, sketch.bound))), 1)
    uncertainty = math.hypot(counters.users_sd / users, _ROUGH if sketch.sizes else _FINE)
    table = sketch.table(pilot.total).astype(float)
    noise = sketch.table_variance * pilot.variance_inflation
    if sketch.dense:
        deviation = max(math.sqrt(noise), 1.0)
    else:
        typical = float(np.median(np.abs(table))) if sketch.rows else 0.0
        deviation = max(typical / _NORMAL_MAD, math.sqrt(noise), 1.0)
    items: Floats
    if not sketch.rows:  # the table is not to be sized, so any items will do
        count, items, weight = (
            np.full(1, pairs / sketch.slots),
            np.full((1, 1), sketch.slots),
            np.ones(1),
        )
    elif sketch.dense and np.count_nonzero(table <= _HEAVY * deviation) < _FEW_CELLS:
        count, items, weight = table[0].clip(_MIN_COUNT), np.ones(table.shape), np.ones(1)
    else:
        count, items, weight = _fitted(pilot, deviation, pairs, uncertainty)
    halves = 2 if sketch.values else 1  # an item is taken to split evenly between two slots
    share = np.minimum(halves * count / pairs, 1)
    everyone = users if sketch.share < 1 else users / PILOT_SHARE
    return PilotFit(everyone, share, items / halves, weight, size, part, seen or not sketch.sizes)


def _fitted(
    pilot: RoundSum[CountSketch], deviation: float, pairs: float, uncertainty: float
) -> tuple[Floats, Floats, Floats]:
    """(levels,) counts, (workloads, levels) slots at each, and (workloads,) weights.

    ``deviation`` is that of a typical cell, and ``uncertainty`` the relative error in ``pairs``.
    """
    sketch = pilot.protocol
    rows, width, slots = sketch.rows, sketch.width, sketch.slots
    cells = np.abs(sketch.table(pilot.total).ravel().astype(float))
    rest, head = cells[cells <= _HEAVY * deviation], cells[cells > _HEAVY * deviation]
    # Heavy hitters that collide look like one, so estimate their number by linear counting.
    heads = len(head) if sketch.dense else -width * math.log1p(-len(head) / len(cells))
    each = heads / max(len(head), 1)
    left = max(pairs - each * head.sum(), _MIN_TAIL * pairs)
    rate = np.geomspace(min(left / slots, deviation) / _RATE_MARGIN, _HEAVY * deviation, _LEVELS)
    tails = _tails(rate, left, uncertainty * pairs / left, max(slots - heads, 1))

    # A cell has one slot or a Poisson number, so its characteristic function has a closed form.
    angle = np.minimum(_ANGLES / deviation, math.pi)
    fading, turning = np.outer(rate, 1 - np.cos(angle)), np.outer(rate, np.sin(angle))
    slot = tails @ (np.exp(-fading) * np.cos(turning) - 1)
    expected = 1 + slot / len(rest) if sketch.dense else np.exp(slot / width)
    spread = sketch.table_variance * (1 - np.cos(angle))
    dispersion = max(sketch.dispersion, _SKELLAM)
    expected *= np.exp(-pilot.variance_inflation / dispersion * np.log1p(dispersion * spread))
    waves = np.cos(np.outer(angle, rest))
    gap = expected - waves.mean(axis=1)
    # Rows repeat the same users, so they count as one.
    covariance = np.cov(waves) / (len(rest) / rows)
    covariance += np.diag(_RIDGE * np.diag(covariance) + 1 / len(rest) ** 2)
    weight = _normalised(-np.sum(gap * np.linalg.solve(covariance, gap.T).T, axis=1) / 2)

    level, members = np.unique(np.rint(_HEAD_LEVELS * np.log(head)), return_counts=True)
    items = np.hstack((tails, np.broadcast_to(each * members, (len(tails), len(level)))))
    return np.append(rate, np.exp(level / _HEAD_LEVELS)), items, weight


def _tails(rate: Floats, pairs: float, uncertainty: float, slots: float) -> Floats:
    """(tails, levels) slots at each rate: power laws that end anywhere, some with a plateau."""
    draw = np.random.default_rng(0).random((6, _TAILS, 1))
    log, ends = np.log(rate), np.log(rate[[0, -1]])
    top = ends[1] - draw[0] ** 2 * np.ptp(ends) * _TOP_RANGE
    # The pairs at each level, for Zipf exponents from 1/2 up.
    power = np.exp((2 * draw[1] - 1) * (log - top)) * (log <= top)
    plateau = np.exp(-((log - ends[0] - draw[2] * np.ptp(ends)) ** 2) / _PLATEAU_WIDTH)
    mix = np.clip(_MIX_SPAN * draw[3] - _MIX_SPAN / 2, 0, 1)
    error = min(2 * uncertainty, _MAX_MASS_ERROR) * (2 * draw[5] - 1)
    total = pairs * np.where(draw[4] < _HEAD_MISREAD, draw[5], 1 + error)
    mass = (1 - mix) * power / power.sum(1)[:, None] + mix * plateau / plateau.sum(1)[:, None]
    items = total * mass / rate
    # The domain has room for only so many: drop the rarest, and give their pairs to the others.
    for _ in range(_TRIMS):
        room = slots - (items[:, ::-1].cumsum(axis=1)[:, ::-1] - items)
        items = np.clip(room, 0, items)
        items *= total / (items @ rate)[:, None]
    return np.asarray(items)


def _normalised(log: Floats) -> Floats:
    weight = np.exp(log - log.max())
    return np.asarray(weight / weight.sum())
