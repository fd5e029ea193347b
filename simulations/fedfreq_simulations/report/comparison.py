"""The report of a comparison."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from fedfreq.errors import InputError
from fedfreq.results import text, views
from fedfreq.results.change_views import Changes
from fedfreq.results.changes import Comparison
from fedfreq.results.files import keys_of, read_parquet
from fedfreq.results.folder import CHANGES, COMPARISON, QUANTILE_CHANGES
from fedfreq_simulations.report import page
from fedfreq_simulations.report.drawing import save, styled
from fedfreq_simulations.report.panels import by_item, intervals, labels

_DRAWN, _PANELS, _LISTED, _LONGEST = 20, 8, 50, 300


def comparison_page(folder: Path) -> str:
    try:
        info = json.loads((folder / COMPARISON).read_bytes())
        quantiles = read_parquet(folder / QUANTILE_CHANGES) if "sd" in info["others"] else None
        comparison = Comparison(read_parquet(folder / CHANGES), quantiles, info)
        above, tables = text.warnings(info), comparison.shown(_LISTED, _LONGEST)
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder} holds no comparison that can be read: {error}") from error
    main = comparison.parts()[0]
    draw = _figure if quantiles is None else _quantile_figure
    figures = [page.image(draw(main, folder), "The largest changes")] if main.top(1) else []
    parts = [*page.warnings(above), page.tag("p", comparison.summary()), *figures]
    return page.page(f"Changes in {main.name}", [*parts, *page.titled(tables)])


def _quantile_figure(changes: Changes, folder: Path) -> bytes:
    """Items may have different units, so each has its own axis."""
    items = list(dict.fromkeys(row["item"] for row in changes.top(_LISTED)))[:_PANELS]
    rows = [
        {**row, "group": f"{row.get('group', '')} {views.percent(row['quantile'])}"}
        | {"detected": bool(row["low"] and row["low"] * row["high"] > 0)}
        for row in views.rows_of(changes.table, items)
    ]
    return by_item(rows, items, "change", folder)


def _figure(changes: Changes, folder: Path) -> bytes:
    top, keys = changes.top(_DRAWN), keys_of(changes.table)
    with styled():
        figure = Figure((7, 1 + 0.22 * len(top)), layout="constrained")
        axes = figure.add_subplot()
        intervals(axes, [{**row, "detected": row["changed"]} for row in top], "change")
        axes.set_yticks(range(len(top)), labels(", ".join(row[key] for key in keys) for row in top))
        axes.set_xlabel(f"change in {changes.name}, with 95% intervals")
        return save(figure, folder, "changes")
