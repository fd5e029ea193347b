"""Draws a sweep's figure: means over the repeats, in a band from the least to the greatest."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from fedfreq_simulations.report.drawing import COLOURS, drawable, log_ticks, number, save, styled
from fedfreq_simulations.report.lines import Line, is_number
from fedfreq_simulations.studies.columns import MEASURES, words
from fedfreq_simulations.studies.points import shown
from fedfreq_simulations.studies.store import mean
from fedfreq_simulations.studies.study import Plot

MAX_PANELS, MAX_LINES = 6, 24
_DASHES = ("--", ":", "-.")
_MARKERS = "s^vD"
_LOG_FROM = 8  # an axis whose values span this ratio is logarithmic


def curves_figure(plot: Plot, panels: dict[str, dict[str, Line]], folder: Path, name: str) -> bytes:
    cells = [(y, title) for y in plot.y for title in panels]
    across = len(panels) if len(panels) > 1 else len(cells) if len(cells) < 4 else 2
    down = -(-len(cells) // across)
    styles = _styles({name: line for lines in panels.values() for name, line in lines.items()})
    width = max(3.5 * across, 6.5)
    with styled():
        figure = Figure((width, 2.7 * down + 0.9 + 0.04 * len(styles)), layout="constrained")
        legend: dict[str, Any] = {}
        for place, (y, title) in enumerate(cells, 1):
            axes = figure.add_subplot(down, across, place)
            legend |= _panel(axes, plot, y, panels[title], styles)
            axes.set_title(drawable(title, 45))
        if plot.title:
            figure.suptitle(textwrap.fill(drawable(plot.title, 200), int(width * 12)))
        if names := sorted(filter(None, legend), key=lambda name: name not in styles):
            fit = max(1, int(width / (0.7 + 0.07 * max(map(len, names)))))
            handles, labels = [legend[name] for name in names], list(map(drawable, names))
            figure.legend(handles, labels, loc="outside lower center", ncols=fit, handlelength=3)
        return save(figure, folder, name)


def _styles(lines: dict[str, Line]) -> dict[str, dict[str, Any]]:
    """A colour for each method. fedfreq's own estimator is solid, and the others are broken."""
    methods = list(dict.fromkeys(line.method for line in lines.values()))
    others = list(
        dict.fromkeys(line.estimator for line in lines.values() if line.estimator != "bayes")
    )
    styles = {}
    for name, line in lines.items():
        other = -1 if line.estimator == "bayes" else others.index(line.estimator)
        colour = methods.index(line.method) if len(methods) > 1 else other + 1
        styles[name] = {
            "color": COLOURS[colour % len(COLOURS)],
            "linestyle": "-" if other < 0 else _DASHES[other % len(_DASHES)],
            "marker": "o"
            if other < 0
            else _MARKERS[(other + colour // len(COLOURS)) % len(_MARKERS)],
            "linewidth": 1.8 if other < 0 else 1.3,
        }
    return styles


def _panel(
    axes: Axes, plot: Plot, y: str, lines: dict[str, Line], styles: dict[str, dict[str, Any]]
) -> dict[str, Any]:
    """Draw one panel, and return its legend."""
    places = list(dict.fromkeys(x for line in lines.values() for x, _ in line.marks))
    numeric = all(map(is_number, places))
    position = {x: x if numeric else at for at, x in enumerate(places)}
    reference = plot.reference if y == plot.y[0] else ""
    reference = reference or (f"constant_{y}" if f"constant_{y}" in MEASURES else "")
    legend, heights = {}, []
    guide: dict[float, list[dict[str, Any]]] = {}
    for name, line in lines.items():
        marks = []
        for x, rows in line.marks:
            if values := [row[y] for row in rows if is_number(row.get(y))]:
                marks.append((position[x], np.mean(values), min(values), max(values)))
                guide.setdefault(position[x], []).extend(rows)
        if not marks:
            continue
        at, middle, low, high = np.array(sorted(marks)).T
        style: dict[str, Any] = styles[name] | {"markersize": 0 if plot.per_item else 3.5}
        legend[name] = axes.plot(at, middle, **style)[0]
        if not plot.per_item:
            axes.fill_between(at, low, high, color=style["color"], alpha=0.12, linewidth=0)
        heights += middle.tolist()
    guides = [(x, level) for x, rows in guide.items() if is_number(level := mean(rows, reference))]
    if guides:
        at, level = np.array(sorted(guides)).T
        legend[words(reference)] = axes.plot(
            at, level, "k", linewidth=0.9, marker="_" * (len(at) < 2)
        )[0]
        heights += level.tolist()
    axes.set(xlabel=drawable(words(plot.x)), ylabel=words(y))
    axes.yaxis.set_major_formatter(FuncFormatter(number))
    if not numeric:
        axes.set_xticks(range(len(places)), [drawable(shown(x), 18) for x in places])
    else:
        _scale_x(axes, places, linear=plot.x == "item")
    _scale_y(axes, heights, counts=y == "items_over_threshold")
    return legend


def _scale_x(axes: Axes, places: list[float], linear: bool) -> None:
    axes.xaxis.set_major_formatter(FuncFormatter(number))
    if not linear and _spans_decades(places):
        axes.set_xscale("log")
        log_ticks(axes.xaxis, places)
    else:
        axes.locator_params("x", nbins=5)


def _scale_y(axes: Axes, heights: list[float], counts: bool) -> None:
    positive = [height for height in heights if height > 0]
    if _spans_decades(heights):
        axes.set_yscale("log")
        log_ticks(axes.yaxis, heights)
    elif positive and min(heights) == 0 and (counts or _spans_decades(positive)):
        # A logarithmic axis would hide the exact answers.
        axes.set_yscale(
            "symlog", linthresh=1 if counts else 10 ** np.floor(np.log10(min(positive)))
        )
        axes.yaxis.set_major_formatter(FuncFormatter(number))
        axes.set_ylim(0, 2 * max(positive))
    elif heights and min(heights) >= 0:
        axes.set_ylim(0, max(axes.get_ylim()[1], 1.08 * max(heights)))


def _spans_decades(values: list[float]) -> bool:
    return bool(values) and 0 < _LOG_FROM * min(values) <= max(values)
