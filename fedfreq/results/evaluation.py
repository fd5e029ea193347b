"""The truth that only a simulation knows, and an estimate's error against it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.protocols.base import Estimate
from fedfreq.users import Users

TOP = 50
COVERED = 200


@dataclass(frozen=True, eq=False)
class Truth:
    """Uncapped (items,) frequencies, and scaled means that are NaN where nobody holds the item."""

    users: int
    frequency: Floats
    mean: Floats | None
    pairs_left_out: float = 0.0

    @classmethod
    def of(cls, groups: Iterable[Users], items: int, cap: int | None = None) -> Self:
        users, over, has_values = 0, 0.0, False
        holders, values = np.zeros((2, items))
        for group in groups:
            users += group.total
            count = 1 if group.count is None else group.count
            weight = None if group.count is None else group.count[group.owner]
            holders += np.bincount(group.item, weight, items)
            if cap:
                over += float((np.maximum(group.sizes - cap, 0) * count).sum())
            if group.value is not None:
                has_values = True
                weighted = group.value if weight is None else group.value * weight
                values += np.bincount(group.item, weighted, items)
        mean = np.divide(values, holders, out=np.full(items, np.nan), where=holders > 0)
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
    top, claimed = ranking(truth.frequency)[:TOP], ranking(estimate.frequency)
    found: dict[str, float | None] = {
        "max_error": float(np.abs(estimate.frequency - truth.frequency).max()),
        # An item that ties with the last of the true top belongs to it as much.
        "top_recall": float(np.mean(truth.frequency[claimed[:TOP]] >= truth.frequency[top[-1]])),
    }
    sides = {
        "frequency": (truth.frequency, estimate.frequency, estimate.low, estimate.high),
        "mean": (truth.mean, estimate.mean, estimate.mean_low, estimate.mean_high),
    }
    for name, (true, guess, low, high) in sides.items():
        if true is None or guess is None or not np.isfinite(true).any():
            continue
        known = np.isfinite(true)
        for scope, which in (("", np.flatnonzero(known)), ("top_", top[known[top]])):
            found[f"{scope}mse_{name}"] = float(np.mean((guess[which] - true[which]) ** 2))
            found[f"constant_{scope}mse_{name}"] = float(np.var(true[which]))
        ranked = claimed[known[claimed]][:COVERED]
        found[f"coverage_{name}"] = None
        if low is not None and high is not None:
            held = (low[ranked] <= true[ranked] + 1e-12) & (true[ranked] <= high[ranked] + 1e-12)
            found[f"coverage_{name}"] = float(held.mean())
    return found
