"""Adds up each item's levels: its rows, and the sum of their values.

Each level that is added brings its noise, times the level. So an item's sum stops at the highest
level that the counters or its own cells show to be in use: that is the bound on a user's rows.
Intervals rest on the plain measurements up to there. The estimate also uses a prior (levels.py).
"""

from dataclasses import replace

import numpy as np

from fedfreq.arrays import TINY, Bools, Floats, Ints
from fedfreq.domain import Domain
from fedfreq.protocols.histogram import Histogram
from fedfreq.protocols.losses import ONE_SIDED
from fedfreq.protocols.measurements import DOWN, UP, Measured, Stratum
from fedfreq.protocols.sketch.prior import Z95
from fedfreq.protocols.tails import MISS, ranked
from fedfreq.statistic.answer import Answer
from fedfreq.statistic.levels import likely_counts
from fedfreq.statistic.parts import likely_part

_FALSE_LEVELS = 0.001  # cells of a whole query that stand out by noise alone
# Scores that Laplace noise passes at some level in about one run of 500.
_ALONE, _TOGETHER, _BESIDE = 6.5, 5.5, 2.2
_LENIENT = 0.7  # of the usual threshold, for intervals: noise passes it in one run of 20
_USUAL = 4  # the lowest levels, which show how popular an item is
_NEXT = 1.5  # deviations that suffice for the level above one that is in use
_DRAWS = 3.0  # the variance of a loss from the users' coins, over the loss (see losses.py)


def totals(measured: Measured, domain: Domain, levels: Ints, cells: int) -> Answer:
    """Only the first of an item's ``cells`` can be in use: those of the ``levels``."""
    shape = len(measured.strata), len(domain), cells, -1
    slots, noise = (
        x.reshape(shape)[:, :, : len(levels)] for x in (measured.count, measured.variance)
    )
    count, variance = slots.sum(axis=-1), noise.sum(axis=-1)
    common, possible = (_common_top(measured, count, variance, doubt) for doubt in (1, _LENIENT))
    used = _levels_in_use(measured, count, variance, common, 1)
    wider = _levels_in_use(measured, count, variance, possible, _LENIENT)
    slots, noise = slots * used[..., None], noise * used[..., None]
    estimate = measured.estimate(slots.sum(axis=2), noise.sum(axis=2))

    users = estimate.users if estimate.group_users is None else estimate.group_users[:, None]
    holders = estimate.frequency.reshape(shape[:2]) * users / measured.scale
    top, likely = np.flatnonzero(used.any(axis=(0, 1))).max() + 1, np.zeros(count.shape)
    seen, unsure = (x[..., :top].reshape(-1, top) for x in (count, variance))
    likely.reshape(len(seen), -1)[:, :top] = likely_counts(
        seen, unsure, holders.ravel(), measured.tails
    )
    likely *= used
    weight, z = levels * used, max(float(measured.tails.score(MISS)), Z95)
    held_sd = np.sqrt((variance * used).sum(axis=-1))
    most_held = (count * used).sum(axis=-1) + z * held_sd
    lost = np.stack(
        [
            _lost_rows(*each, levels, possible)
            for each in zip(measured.strata, most_held, levels * wider, strict=True)
        ]
    )
    # The bound's model says how many holders came back; they get the item's usual level.
    kept = likely.sum(axis=-1).clip(1)
    restored = np.stack(
        [
            stratum.losses.estimate(held, sd) / held if stratum.losses else np.ones(len(held))
            for stratum, held, sd in zip(measured.strata, kept, held_sd, strict=True)
        ]
    )
    # Levels that barely stand out may be noise, so their rows count only as possibly lost.
    doubted = levels * (wider & ~used)
    lost += ((count * doubted).sum(-1) + z * np.sqrt((variance * doubted**2).sum(-1))).clip(0)
    # The variance of a level that was rounded is at most a quarter of its wider gap squared.
    gaps = np.diff(levels, prepend=0, append=levels[-1])
    rounding = (likely * (np.maximum(gaps[1:], gaps[:-1]) // 2) ** 2).sum(axis=-1)
    unseen = likely * weight**2 * (1 - 1 / measured.scale)  # from a pilot that cannot be read

    def columns(
        name: str, guess: Floats, row_value: Floats, scatter: Floats | float = 0.0
    ) -> dict[str, Floats]:
        """``row_value`` is (items, slots), and ``scatter`` the variance from rounding values."""
        value = row_value[:, None]
        plain = (slots * value).sum(axis=-1) @ levels
        largest = np.abs(row_value).max(axis=-1)
        further = scatter + (rounding + unseen.sum(axis=-1)) * largest**2
        error = np.sqrt(z**2 * (noise * value**2).sum(axis=-1) @ levels**2 + Z95**2 * further)
        guess = guess.clip(plain - error, plain + error)
        stepped = plain - (error > 0) * largest / 2  # half of a whole step belongs to the noise
        # Around both, since the items that people look at were picked for their high measurements.
        each = zip(np.minimum(plain, guess) - error, stepped, error / z, strict=True)
        low = np.stack([ranked(*group, measured.tails) for group in each])
        low += lost * row_value.min(axis=-1).clip(max=0)
        high = np.maximum(plain, guess) + error + lost * row_value.max(axis=-1).clip(0)
        ends = np.stack([(guess * restored).clip(low, high), low, high])
        ends = np.where(row_value.min(axis=-1) < 0, ends, ends.clip(0))
        ends = np.where(row_value.max(axis=-1) > 0, ends, ends.clip(max=0)) * measured.scale
        return dict(zip((name, f"{name}_low", f"{name}_high"), ends.reshape(3, -1), strict=True))

    found = columns("total", likely @ levels, np.ones((len(domain), slots.shape[-1])))
    if domain.ranges is not None:
        low, high = domain.ranges.T
        up, down = slots[..., UP], slots[..., DOWN]
        signal = noise[..., UP] + noise[..., DOWN]
        valued = likely - likely_part(slots[..., -1], noise[..., -1], likely).clip(0, likely)
        contrast, rows = likely_part(up - down, signal, valued), valued @ levels
        # Clipped as a whole: cell by cell, noise would only raise values near the range's low end.
        guess = (high + low) / 2 * rows + (high - low) / 2 * (contrast @ levels).clip(-rows, rows)
        contrast = contrast.clip(-valued, valued)
        # Each value was rounded to an end of its range, or drawn from among rows with none.
        ends = np.stack([high, low, 0 * low], axis=1)
        parts = np.stack([valued + contrast, valued - contrast, 2 * (likely - valued)], -1) / 2
        first, second = ((parts * ends[:, None] ** power).sum(axis=-1) for power in (1, 2))
        scatter = (second - first**2 / likely.clip(TINY)).clip(0) @ levels**2
        found |= columns("sum", guess, ends, scatter)
    hidden = round(_LENIENT * _ALONE * measured.tiers.sd) * (len(levels) > 1)
    facts = {**estimate.facts, "max_rows": int(levels[common]), "hidden_heavy_users": hidden}
    return Answer(replace(estimate, facts=facts), found)


def _common_top(measured: Measured, count: Floats, variance: Floats, doubt: float) -> int:
    """The highest level that stands out among the users, their losses, or all the cells."""
    losses = [(stratum.by_tier.users, stratum.by_tier.sd) for stratum in measured.strata]
    readings = [
        *losses,
        (sum(users for users, _ in losses), losses[0][1] * len(losses) ** 0.5),
        (measured.tiers.users, measured.tiers.sd),
        (count.sum(axis=(0, 1)), float(np.sqrt(variance.sum(axis=(0, 1)).max()))),
        _like_the_others(measured.tiers, count, variance),
    ]
    scores = np.array(
        [np.asarray(users)[: count.shape[-1]] / (sd + TINY) for users, sd in readings]
    )
    # Rounding spreads users over two levels in a row, so those are also read together.
    together = np.pad(scores[:, 1:] + scores[:, :-1], ((0, 0), (1, 0))) / np.sqrt(2)
    seen = (scores > doubt * _ALONE) | ((together > doubt * _TOGETHER) & (scores > _BESIDE))
    return int(np.flatnonzero(seen.any(axis=0)).max(initial=0))


def _like_the_others(tiers: Histogram, count: Floats, variance: Floats) -> tuple[Floats, float]:
    """(levels,) the users at each level and their noise, if heavy users hold the popular items.

    Those items' cells then count them too, and often more sharply than the tiers do.
    """
    held = count[..., :_USUAL].sum(axis=-1) - Z95 * np.sqrt(variance[..., :_USUAL].sum(axis=-1))
    share = (held.clip(0) / max(held.clip(0).sum(), TINY))[..., None]
    weight, own = share / (variance + TINY), 1 / (tiers.sd**2 + TINY)
    precision = (weight * share).sum(axis=(0, 1)) + own
    users = ((weight * count).sum(axis=(0, 1)) + own * tiers.users[: len(precision)]) / precision
    return users, float(precision.min() ** -0.5) * bool(tiers.sd)


def _levels_in_use(
    measured: Measured, count: Floats, variance: Floats, common: int, doubt: float
) -> Bools:
    """(groups, items, levels) the common ones, and those that an item's own cells add."""
    sd = np.sqrt(variance)
    used = count > doubt * measured.tails.score(_FALSE_LEVELS / count.size) * sd + 0.5
    used[..., : common + 1] = True
    for level in range(1, count.shape[-1]):
        near = used[..., level - 1] & (count[..., level - 1] > _NEXT * sd[..., level - 1])
        used[..., level] |= near & (count[..., level] > _NEXT * sd[..., level] + 0.5)
    return np.asarray(used)


def _lost_rows(
    stratum: Stratum, most_held: Floats, weight: Ints, levels: Ints, common: int
) -> Floats:
    """(items,) the most rows that the bound on a user's items took: at each user's top level."""
    if not stratum.losses:
        return np.zeros(len(most_held))
    loss, levels = stratum.by_tier.users[: common + 1], levels[: common + 1]
    error = np.sqrt((stratum.by_tier.sd**2 + _DRAWS * loss.clip(0)) @ levels**2)
    by_holders = stratum.losses.most_lost(most_held) * weight.max(axis=-1)
    return np.asarray(np.minimum(max(loss @ levels + ONE_SIDED * error, 0), by_holders))
