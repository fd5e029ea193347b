"""The report of a comparison."""

import json
from pathlib import Path

from matplotlib.figure import Figure
from pyarrow import parquet

from fedfreq.errors import InputError
from fedfreq.results import text
from fedfreq.results.changes import Comparison
from fedfreq.results.files import keys_of
from fedfreq.results.folder import CHANGES, COMPARISON
from fedfreq_simulations.report import page
from fedfreq_simulations.report.drawing import save, styled
from fedfreq_simulations.report.panels import intervals, labels

_DRAWN, _LISTED, _LONGEST = 20, 50, 300


def comparison_page(folder: Path) -> str:
    try:
        info = json.loads((folder / COMPARISON).read_bytes())
        comparison = Comparison(parquet.ParquetFile(folder / CHANGES).read(), None, info)
        above, tables = text.warnings(info), comparison.shown(_LISTED, _LONGEST)
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder} holds no comparison that can be read: {error}") from error
    figures = [page.image(_figure(comparison, folder), "The largest changes")] if tables else []
    parts = [*page.warnings(above), page.tag("p", comparison.summary()), *figures]
    return page.page(f"Changes in {info['of']}", [*parts, *page.titled(tables)])


def _figure(comparison: Comparison, folder: Path) -> bytes:
    top, keys = comparison.table.slice(0, _DRAWN).to_pylist(), keys_of(comparison.table)
    with styled():
        figure = Figure((7, 1 + 0.22 * len(top)), layout="constrained")
        axes = figure.add_subplot()
        intervals(axes, [row | {"detected": row["changed"]} for row in top], "change")
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_yticks(range(len(top)), labels(", ".join(map(row.get, keys)) for row in top))
        axes.set_xlabel(f"change in {comparison.info['of']}, with 95% intervals")
        return save(figure, folder, "changes")
