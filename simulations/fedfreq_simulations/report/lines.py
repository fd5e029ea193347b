"""From a sweep's table to the lines of a figure."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fedfreq_simulations.studies.columns import ITEM_COLUMNS
from fedfreq_simulations.studies.points import describe
from fedfreq_simulations.studies.store import Sweep, mean
from fedfreq_simulations.studies.study import Plot

MAX_ITEMS = 500
Rows = list[dict[str, Any]]


@dataclass
class Line:
    """Each mark is a place on the x axis, with the rows of its repeats."""

    method: str
    estimator: str
    marks: list[tuple[Any, Rows]] = field(default_factory=list)


def panels(sweep: Sweep, plot: Plot) -> dict[str, dict[str, Line]]:
    """The lines of each panel, by the panel's title and the line's name."""
    points = sweep.about["points"]
    groups = {at: rows for at, rows in sweep.by_point.items() if plot.shows(points[at])}
    settled = {axis for axis, kept in plot.where.items() if len(kept) == 1} - {"case"}
    hidden = {plot.along or plot.x, plot.panels, *settled}
    items = _items(sweep) if plot.per_item and groups else {}
    found: dict[str, dict[str, Line]] = {}
    for point, rows in groups.items():
        labels = points[point]
        title = describe({axis: at for axis, at in labels.items() if axis == plot.panels})
        apart = {axis: at for axis, at in labels.items() if axis not in hidden}
        estimator = apart.pop("estimator", "")
        name = ", ".join(filter(None, (describe(apart), estimator)))
        line = Line(describe(apart), rows[0]["estimator"])
        line = found.setdefault(title, {}).setdefault(name, line)
        if plot.per_item:
            line.marks += _item_marks(items[point], plot.x)
        elif (x := labels[plot.x] if plot.x in labels else mean(rows, plot.x)) is not None:
            line.marks.append((x, rows))
    return found


def default_plots(sweep: Sweep) -> Iterator[Plot]:
    """Error and bytes along each axis of numbers, and error against bytes if both vary."""
    axes: dict[str, list[Any]] = {}
    for labels in sweep.about["points"]:
        for axis, at in labels.items():
            axes.setdefault(axis, []).append(at)
    numeric = [axis for axis, places in axes.items() if any(map(is_number, places))]
    has_means = sweep.table["mse_mean"].null_count < len(sweep.table)
    scores = ["max_error", "mse_frequency", *["mse_mean"] * has_means]
    for axis in numeric or list(axes)[:1] or ["epsilon"]:
        yield Plot(axis, [*scores, "upload_bytes_per_node"])
        if sweep.own_measures:
            yield Plot(axis, sweep.own_measures)
    if numeric and len(sweep.table["upload_bytes_per_node"].drop_null().unique()) > 1:
        yield Plot("upload_bytes_per_node", ["max_error"], along=numeric[0])


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _items(sweep: Sweep) -> dict[int, Rows]:
    """Each point's most frequent items, in their true order, averaged over the repeats."""
    estimates = sweep.estimates()
    names = [name for name in ITEM_COLUMNS[1:] if name in estimates.column_names]
    keys = [name for name in ("point", "group", "item") if name in estimates.column_names]
    grouped = estimates.group_by(keys, use_threads=False)
    means = grouped.aggregate([(name, "mean") for name in names])
    means = means.rename_columns({f"{name}_mean": name for name in names})
    means = means.sort_by([("point", "ascending"), ("true_frequency", "descending")])
    items, first = {}, 0
    for run in means["point"].value_counts().to_pylist():
        items[run["values"]] = means.slice(first, min(run["counts"], MAX_ITEMS)).to_pylist()
        first += run["counts"]
    return items


def _item_marks(rows: Rows, x: str) -> list[tuple[Any, Rows]]:
    """Against `item`, items 1, 2, 3, ... keep their numbers, and others go by their true rank."""
    if x != "item":
        return [(row[x], [row]) for row in rows if row.get(x) is not None]
    numbered = {row["item"] for row in rows} == set(map(str, range(1, len(rows) + 1)))
    return [(int(row["item"]) if numbered else rank, [row]) for rank, row in enumerate(rows, 1)]
