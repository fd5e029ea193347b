"""Draws a sweep's figure: means over the repeats, in a band from the least to the greatest."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from fedfreq.arrays import Floats
from fedfreq_simulations.report.drawing import COLOURS, drawable, log_ticks, number, save, styled
from fedfreq_simulations.report.lines import Line, is_number
from fedfreq_simulations.studies.columns import MEASURES, words
from fedfreq_simulations.studies.points import shown
from fedfreq_simulations.studies.study import Plot

MAX_PANELS, MAX_LINES = 6, 24
_DASHES = ("--", ":", "-.")
_MARKERS = "os^vD"
_TICKED = 5
_TICK_GAP = 0.12  # of the axis; closer labels would run into each other
_LOG_FROM = 8  # an axis whose values span this ratio is logarithmic


def curves_figure(plot: Plot, panels: dict[str, dict[str, Line]], folder: Path, name: str) -> bytes:
    cells = [(y, title) for y in plot.y for title in panels]
    across = len(panels) if len(panels) > 1 else len(cells) if len(cells) < 4 else 2
    down = -(-len(cells) // across)
    styles = _styles({name: line for lines in panels.values() for name, line in lines.items()})
    width = max(3.5 * across, 8.0)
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
    """fedfreq's own estimator is solid, and the others are broken.

    Where several methods are each read by the same estimators, a method keeps one colour.
    """
    methods = list(dict.fromkeys(line.method for line in lines.values()))
    estimators = list(dict.fromkeys(["bayes", *(line.estimator for line in lines.values())]))
    paired = 1 < len(methods) < len(lines) and len(lines) % len(methods) == 0
    styles = {}
    for place, name in enumerate(sorted(lines, key=lambda name: lines[name].estimator != "bayes")):
        kind = estimators.index(lines[name].estimator)
        lap, colour = divmod(methods.index(lines[name].method) if paired else place, len(COLOURS))
        styles[name] = {
            "color": COLOURS[colour],
            "linestyle": _DASHES[(kind - 1) % len(_DASHES)] if kind else "-",
            "marker": _MARKERS[(kind + 3 * lap) % len(_MARKERS)],
            "linewidth": 1.3 if kind else 1.8,
        }
    return styles


def _panel(
    axes: Axes, plot: Plot, y: str, lines: dict[str, Line], styles: dict[str, dict[str, Any]]
) -> dict[str, Any]:
    """Draw one panel, and return its legend."""
    places = list(dict.fromkeys(x for line in lines.values() for x, _ in line.marks))
    numeric = all(map(is_number, places))
    position = {x: x if numeric else at for at, x in enumerate(places)}
    reference = plot.reference if plot.reference and y == plot.y[0] else f"constant_{y}"
    legend, heights = {}, []
    guides: list[Floats] = []
    for name, line in lines.items():
        if not (series := _series(line, y, position)).size:
            continue
        at, middle, low, high = series
        style: dict[str, Any] = styles[name] | {"markersize": 0 if plot.per_item else 3.5}
        legend[name] = axes.plot(at, middle, **style)[0]
        if not plot.per_item:
            axes.fill_between(at, low, high, color=style["color"], alpha=0.12, linewidth=0)
        heights += middle.tolist()
        guide = _series(line, reference, position)[:2]
        # Lines on the same data have the same reference, but for who happened to be counted.
        if guide.size and not any(
            guide.shape == old.shape and np.allclose(guide[1], old[1], 0.2, 0) for old in guides
        ):
            guides.append(guide)
    for at, level in guides:
        mark = "_" * (len(at) < 2)
        legend[words(reference)] = axes.plot(at, level, "k", linewidth=0.9, marker=mark)[0]
        heights += level.tolist()
    axes.set(xlabel=drawable(words(plot.x)), ylabel=words(y))
    if numeric:
        _scale_x(axes, places, linear=plot.per_item, given=plot.x not in MEASURES)
    else:
        slant = 30 * (sum(len(shown(x)) for x in places) > 30)
        axes.set_xticks(
            range(len(places)), [drawable(shown(x), 24) for x in places], rotation=slant
        )
    _scale_y(axes, heights, counts=y == "items_over_threshold")
    return legend


def _series(line: Line, column: str, position: dict[Any, float]) -> Floats:
    """(4, marks): the place, and the mean, least and greatest of the repeats."""
    marks = [
        (position[x], np.mean(values), min(values), max(values))
        for x, rows in line.marks
        if (values := [row[column] for row in rows if is_number(row.get(column))])
    ]
    return np.array(sorted(marks), float).reshape(-1, 4).T


def _scale_x(axes: Axes, places: list[float], linear: bool, given: bool) -> None:
    if logarithmic := not linear and _spans_decades(places):
        axes.set_xscale("log")
        log_ticks(axes.xaxis, places)
    else:
        axes.locator_params("x", nbins=5)
    gaps = np.diff(np.sort(np.log(places) if logarithmic else places))
    if given and len(places) <= _TICKED and (gaps >= _TICK_GAP * gaps.sum()).all():
        axes.set_xticks(places)
    axes.xaxis.set_major_formatter(
        FuncFormatter(_short if max(places, default=0) >= 1e4 else number)
    )


def _short(value: float, _position: object) -> str:
    """Long numbers would run into each other along the x axis."""
    unit, letter = (1e6, "M") if value >= 1e6 else (1e3, "k") if value >= 1e3 else (1, "")
    return number(value / unit) + letter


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
        axes.set_ylim(0, 1.5 * axes.dataLim.y1)
    elif heights and min(heights) >= 0:
        axes.set_ylim(0, max(axes.get_ylim()[1], 1.08 * max(heights)))
    axes.yaxis.set_major_formatter(FuncFormatter(number))


def _spans_decades(values: list[float]) -> bool:
    return bool(values) and 0 < _LOG_FROM * min(values) <= max(values)
