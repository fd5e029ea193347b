"""A run's figure: the top items with their intervals, and every estimate against the truth."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from fedfreq_simulations.report.drawing import COLOURS, number, save, styled
from fedfreq_simulations.report.panels import intervals, labels

DRAWN = 15
SCATTERED = 500
_PANEL, _GAP, _HEIGHT = 3.3, 0.3, 3.9  # inches; placing panels by hand saves a pass of drawing


def estimates_figure(table: pyarrow.Table, sides: Sequence[str], folder: Path) -> bytes:
    """One panel for each of the columns ``sides``, on which all items have the same scale."""
    top = table.slice(0, DRAWN).to_pylist()
    names = labels(row["item"] for row in top)
    has_truth = "true_frequency" in table.column_names
    margin = 0.3 + 0.1 * max(map(len, names))
    lefts = [margin + at * (_PANEL + _GAP) for at in range(len(sides))]
    lefts += [lefts[-1] + _PANEL + 1.0] * has_truth
    width = lefts[-1] + _PANEL + _GAP
    with styled():
        figure = Figure((width, _HEIGHT))
        panels = [figure.add_axes((left / width, 0.13, _PANEL / width, 0.78)) for left in lefts]
        for axes, side in zip(panels, sides, strict=False):
            shown = intervals(axes, top, side)
            axes.set(xlabel=side, yticks=[])
            axes.set_title(f"Top items: {side}{', with 95% intervals' * shown}", y=1)
        panels[0].set_yticks(range(len(top)), names)
        if len(panels[0].get_legend_handles_labels()[0]) > 1:
            panels[0].legend(loc="lower right")
        if has_truth:
            _against_truth(panels[-1], table)
        for axes in panels:
            axes.xaxis.set_major_locator(MaxNLocator(4))
            axes.xaxis.set_major_formatter(FuncFormatter(number))
        return save(figure, folder, "estimates")


def _against_truth(axes: Axes, table: pyarrow.Table) -> None:
    """Items high in either ranking, and the worst estimates: the rest crowd round zero."""
    estimate, true = (
        np.concatenate([np.from_dlpack(chunk) for chunk in table[name].chunks], dtype=float)
        for name in ("frequency", "true_frequency")
    )
    shown = np.arange(min(SCATTERED, len(true)))
    for size in (true, np.abs(np.subtract(estimate, true))):
        shown = np.union1d(shown, np.flatnonzero(size > np.sort(size)[-SCATTERED:][0]))
    axes.axline((0, 0), slope=1, color="#999999", linewidth=0.8)
    axes.plot(true[shown], estimate[shown], ".", color=COLOURS[0], markersize=4, alpha=0.6)
    axes.set(xlabel="true frequency", ylabel="estimate")
    axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.yaxis.set_major_formatter(FuncFormatter(number))
    axes.set_title("Estimate against truth", y=1)
