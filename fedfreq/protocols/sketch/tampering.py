"""What fake users put in a sketch, and the checks of a sketch's sum."""

from collections.abc import Iterator

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.domain import Domain
from fedfreq.privacy.noise import tail
from fedfreq.protocols.measurements import UP
from fedfreq.protocols.sketch.mechanism import CountSketch
from fedfreq.users import Users


def random_reports(
    sketch: CountSketch, fakes: int, domain: Domain, rng: np.random.Generator
) -> Ints:
    """Each fake user moves one random cell a row, with a random sign if the table has signs."""
    vector = fakes * _holder(sketch, np.zeros(1, np.int64), domain, rng)
    for row in sketch.table(vector):
        row[:] = np.bincount(rng.integers(sketch.width, size=fakes), minlength=sketch.width)
        if not sketch.dense:
            row -= 2 * rng.binomial(row, 0.5)
    return vector


def maximal_reports(
    sketch: CountSketch, fakes: int, targets: Ints, domain: Domain, rng: np.random.Generator
) -> Ints:
    """Each fake user holds every target at the highest value, whatever the contribution bound."""
    allowed = np.sort(targets)[: sketch.bound]
    vector = _holder(sketch, allowed, domain, rng)
    if sketch.rows:
        buckets, signs = sketch.places(domain, sketch.slots_per_item * targets + UP)
        for row, cells, moves in zip(sketch.table(vector), buckets, signs, strict=True):
            row[:] = np.sign(np.bincount(cells, moves, sketch.width))
    # Otherwise the extra items would count as users, and dilute the targets.
    vector[sketch.parts["padding"]][: len(targets) - len(allowed)] -= 1
    return fakes * vector


def _holder(sketch: CountSketch, items: Ints, domain: Domain, rng: np.random.Generator) -> Ints:
    """The vector of one honest user who holds these items, in rising order."""
    value = np.ones(len(items)) if sketch.values else None
    one = np.zeros(1, np.int64)
    user = Users(one.astype(np.uint64), np.array([0, len(items)]), items, one, value)
    return sketch.encode(user, domain, rng)


def violations(sketch: CountSketch, total: Ints, inflation: float, chance: float) -> Iterator[str]:
    """Before the noise, only a hashed table has cells below zero, and a user adds at most
    ``contributions`` to the sizes of a row's cells. With padding, they add exactly that.

    Each check allows for as much noise as it would meet with ``chance``, and assumes nothing else.
    """
    parts, limits = sketch.parts, sketch.noise_limits(inflation, chance)
    below = total < -limits
    below[parts["table"]] &= sketch.dense
    if below.any():
        yield "a count is far below zero"
    users, doubt = int(total[0]), int(limits[0])
    if sketch.dense:
        cells = np.concatenate([total[parts[name]] for name in ("table", "overflow", "padding")])
        noise = tail(sketch.table_variance, sketch.dispersion, inflation * len(cells), chance)
        mass = cells.sum(dtype=float)
        least, most = mass - noise, mass + noise
    else:
        sure = np.abs(total[parts["table"]].astype(float)) - limits[parts["table"]]
        least = sure.clip(0).reshape(sketch.rows, sketch.width).sum(axis=1).max(initial=0)
        most = np.inf
    if least > max(users + doubt, 0) * sketch.contributions:
        yield "the table holds more than its users can contribute"
    # A user in none of a breakdown's groups adds no padding.
    exact = len(total[parts["padding"]]) and not sketch.groups
    if exact and most < (users - doubt) * sketch.contributions:
        yield "the table holds less than its users must contribute"
