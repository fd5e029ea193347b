"""From a sweep's table to the lines of a figure."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fedfreq_simulations.studies.points import describe
from fedfreq_simulations.studies.store import Sweep, mean
from fedfreq_simulations.studies.study import Plot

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
    groups = {at: rows for at, rows in sweep.by_point().items() if plot.shows(points[at])}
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
    if numeric and len(sweep.table["upload_bytes_per_node"].drop_null().unique()) > 1:
        yield Plot("upload_bytes_per_node", ["max_error"], along=numeric[0])


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _items(sweep: Sweep) -> dict[int, dict[str, Rows]]:
    items: dict[int, dict[str, Rows]] = {}
    for row in sweep.estimates().to_pylist():
        items.setdefault(row["point"], {}).setdefault(row["item"], []).append(row)
    return items


def _item_marks(items: dict[str, Rows], x: str) -> list[tuple[Any, Rows]]:
    """Against `item`, numbered items keep their numbers, and others go by their true rank."""
    if x != "item":
        return [(at, rows) for rows in items.values() if (at := mean(rows, x)) is not None]
    if all(item.isascii() and item.isdigit() and len(item) < 16 for item in items):
        return [(int(item), rows) for item, rows in items.items()]
    return list(enumerate(sorted(items.values(), key=lambda r: -r[0]["true_frequency"]), 1))
