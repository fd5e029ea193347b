"""The truth that only a simulation knows, and an estimate's error against it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.protocols.base import Estimate
from fedfreq.statistic import Answer
from fedfreq.users import Users

TOP = 50
COVERED = 200


@dataclass(frozen=True, eq=False)
class Truth:
    """(items,) frequencies before any bound, and scaled means: NaN for an item without values.

    The arrays follow the estimate's. After those come the items that a discovery did not find.
    ``columns`` has the truth of a statistic's further columns.
    """

    users: int
    frequency: Floats
    mean: Floats | None
    pairs_left_out: float = 0.0
    columns: Mapping[str, Floats] = field(default_factory=dict)

    @classmethod
    def of(cls, groups: Iterable[Users], items: int, bound: int | None = None) -> Self:
        users, over, has_values = 0, 0.0, False
        holders, valued, values = np.zeros((3, items))
        for group in groups:
            users += group.total
            count = 1 if group.count is None else group.count
            weight = None if group.count is None else group.count[group.owner]
            holders += np.bincount(group.item, weight, items)
            if bound:
                over += float((np.maximum(group.sizes - bound, 0) * count).sum())
            if group.value is not None:
                has_values = True
                weighted = group.value if weight is None else group.value * weight
                known = np.ones(len(group.item)) if group.missing is None else ~group.missing
                valued += np.bincount(
                    group.item, known if weight is None else known * weight, items
                )
                values += np.bincount(group.item, weighted, items)
        mean = np.divide(values, valued, out=np.full(items, np.nan), where=valued > 0)
        left_out = over / max(float(holders.sum()), 1)
        return cls(users, holders / max(users, 1), mean if has_values else None, left_out)


def ranking(frequency: Floats) -> Ints:
    return np.argsort(-frequency, kind="stable")


def errors(estimate: Estimate, truth: Truth) -> dict[str, float | None]:
    """Means are compared scaled to [-1, 1], over the items that someone holds.

    `top` is over the TOP most frequent items in truth, `constant` is what the best single guess for
    all those items would score, and coverage is over the COVERED items that the estimate ranks
    highest.
    """
    listed, estimate = ranking(estimate.frequency), padded(estimate, truth)
    top, claimed = ranking(truth.frequency)[:TOP], ranking(estimate.frequency)
    found: dict[str, float | None] = {
        "max_error": float(np.abs(_error(estimate.frequency, truth.frequency)).max()),
        # An item that ties with the last of the true top belongs to it as much.
        "top_recall": float(np.mean(truth.frequency[claimed[:TOP]] >= truth.frequency[top[-1]])),
    }
    sides = {
        "frequency": (truth.frequency, estimate.frequency, estimate.low, estimate.high),
        "mean": (truth.mean, estimate.mean, estimate.mean_low, estimate.mean_high),
    }
    for name, (true, guess, low, high) in sides.items():
        if true is None or guess is None or not (known := np.isfinite(true - guess)).any():
            continue
        for scope, which in (("", np.flatnonzero(known)), ("top_", top[known[top]])):
            if not len(which):
                continue
            found[f"{scope}mse_{name}"] = float(np.mean(_error(guess[which], true[which]) ** 2))
            found[f"constant_{scope}mse_{name}"] = float(np.var(true[which]))
        ranked = listed[known[listed]][:COVERED]
        found[f"coverage_{name}"] = None
        if low is not None and high is not None:
            found[f"coverage_{name}"] = _held(true[ranked], low[ranked], high[ranked])
    return found


def column_errors(answer: Answer, truth: Truth) -> dict[str, float | None]:
    """For a statistic's further columns, over the COVERED items that the estimate ranks highest."""
    ranked, found = ranking(answer.estimate.frequency)[:COVERED], {}
    for name, true in truth.columns.items():
        if name in answer.tables:
            ends = [
                answer.tables[name][end].reshape(true.shape) for end in ("value", "low", "high")
            ]
        else:
            ends = [answer.columns[name + end] for end in ("", "_low", "_high")]
        guess, low, high, true = (x[ranked].ravel() for x in (*ends, true))
        error, known = (guess - true)[np.isfinite(guess - true)], np.isfinite(true)
        found[f"rmse_{name}"] = float(np.sqrt(np.mean(error**2))) if len(error) else None
        found[f"coverage_{name}"] = _held(true[known], low[known], high[known])
    return found


def _held(true: Floats, low: Floats, high: Floats) -> float | None:
    slack = 1e-9 * np.maximum(np.abs(true), 1)  # for rounding
    return float(np.mean((low <= true + slack) & (true <= high + slack))) if len(true) else None


def padded(estimate: Estimate, truth: Truth) -> Estimate:
    """An item that was not found counts as an estimate of 0, with no mean."""
    more = 0, len(truth.frequency) - len(estimate.frequency)
    mean = None if estimate.mean is None else np.pad(estimate.mean, more, constant_values=np.nan)
    return replace(estimate, frequency=np.pad(estimate.frequency, more), mean=mean)


def error_profile(estimate: Estimate, truth: Truth, threshold: float) -> dict[str, float]:
    """Where the error lies: its tail over all items, and its MSE in three bands.

    The bands are equal thirds, by true frequency, of the items that someone holds.
    """
    estimate = padded(estimate, truth)
    error = _error(estimate.frequency, truth.frequency)
    q99, q999 = np.quantile(np.abs(error), (0.99, 0.999)).tolist()
    found = {
        "error_q99": q99,
        "error_q999": q999,
        # Counts are whole, so an error is often the threshold exactly; rounding must not decide.
        "items_over_threshold": float(np.count_nonzero(np.abs(error) > threshold * (1 + 1e-9))),
        "bias": float(error.mean()),
    }
    sides = {"frequency": error}
    if estimate.mean is not None and truth.mean is not None:
        sides["mean"] = _error(estimate.mean, truth.mean)
    held = ranking(truth.frequency)[: np.count_nonzero(truth.frequency)]
    for band, items in zip(("common", "middle", "rare"), np.array_split(held, 3), strict=True):
        for name, side in sides.items() if len(items) else ():
            if len(known := side[items][np.isfinite(side[items])]):
                found[f"{band}_mse_{name}"] = float(np.mean(known**2))
    return found


def _error(guess: Floats, true: Floats) -> Floats:
    """An exact answer scores 0, whatever the rounding of its division by the users."""
    error = guess - true
    return np.where(np.abs(error) < 1e-15, 0.0, error)
