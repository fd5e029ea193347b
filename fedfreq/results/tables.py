"""An answer as Arrow tables, in the user's words and units."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow

from fedfreq.arrays import Floats, Ints
from fedfreq.data.arrow import from_numpy, from_texts
from fedfreq.domain import Domain
from fedfreq.statistic import Answer

_MEANS = ("mean", "mean_low", "mean_high")


def estimates(
    domain: Domain, answer: Answer, top: int | None, truth: Mapping[str, Floats | None]
) -> pyarrow.Table:
    """``top`` limits each group's rows."""
    estimate, rows = answer.estimate, _ranked(domain, answer)[:, :top].ravel()
    group, item = np.divmod(rows, max(len(_items(domain, answer)), 1))
    users = estimate.users if estimate.group_users is None else estimate.group_users[group]

    def column(name: str, values: Floats | None) -> Any:
        chosen = np.full(len(rows), np.nan) if values is None else values[rows]
        return _numbers(domain.unscale(chosen, item) if name in _MEANS else chosen)

    table = _keys(domain, answer, rows)
    table |= {name: column(name, getattr(estimate, name)) for name in ("frequency", "low", "high")}
    table["count"] = _numbers(estimate.frequency[rows] * users)
    if domain.groups:
        table["group_users"] = _numbers(np.asarray(users))
    if domain.has_values:
        table |= {name: column(name, getattr(estimate, name)) for name in _MEANS}
    table |= {name: column(name, values) for name, values in answer.columns.items()}
    table["detected"] = (
        pyarrow.nulls(len(rows), pyarrow.bool_())
        if estimate.detected is None
        else from_numpy(estimate.detected[rows])
    )
    return pyarrow.table(table | {f"true_{k}": column(k, true) for k, true in truth.items()})


def further(domain: Domain, answer: Answer, name: str) -> pyarrow.Table:
    """One of the answer's further tables, in the order of the estimates."""
    columns = dict(answer.tables[name])
    rows = columns.pop("row")
    order = np.argsort(np.argsort(_ranked(domain, answer).ravel())[rows], kind="stable")
    numbers = {name: _numbers(values[order]) for name, values in columns.items()}
    return pyarrow.table(_keys(domain, answer, rows[order]) | numbers)


def _items(domain: Domain, answer: Answer) -> tuple[str, ...]:
    return domain.items if answer.estimate.items is None else answer.estimate.items


def _ranked(domain: Domain, answer: Answer) -> Ints:
    """(groups, items) positions in the estimate, with each group's highest first."""
    score = answer.columns.get("total", answer.estimate.frequency)
    shape = domain.groups or 1, len(_items(domain, answer))
    order = np.argsort(-score.reshape(shape), axis=1, kind="stable")
    return np.asarray(order + shape[1] * np.arange(shape[0])[:, None])


def _keys(domain: Domain, answer: Answer, rows: Ints) -> dict[str, Any]:
    items = _items(domain, answer)
    group, item = np.divmod(rows, max(len(items), 1))
    named = {"group": (domain.breakdown.names, group)} if domain.breakdown else {}
    return {
        key: from_texts([names[at] for at in index.tolist()])
        for key, (names, index) in (named | {"item": (items, item)}).items()
    }


def _numbers(values: Floats) -> Any:
    return from_numpy(np.asarray(values, float))
