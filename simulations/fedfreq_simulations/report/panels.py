"""Rows of a table drawn with their intervals, and figures of one small panel for each item."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

from fedfreq.arrays import Floats
from fedfreq.results.views import Row, ends, percent
from fedfreq_simulations.report.drawing import COLOURS, drawable, number, save, styled

_ACROSS, _WIDTH = 4, 2.5  # panels, and the inches of each
_STAGGER = 0.08  # of a panel's height, between the labels of neighbouring quantiles
_GREY = "#999999"
_SKEWED = 10  # bars that grow so many times wider get a logarithmic axis
_FEW_DECADES = 200  # the widest ratio that has room for three ticks a decade
_MOST_GROUPS, _MOST_HISTOGRAMS, _TICKS = 24, 16, 5


def labels(texts: Iterable[str]) -> list[str]:
    return [drawable(text, 24, f"(row {at} of the table)") for at, text in enumerate(texts, 1)]


def intervals(axes: Axes, rows: Sequence[Row], side: str) -> bool:
    """Draw a column, from the top down, with what is not detected in grey. Are there intervals?"""
    value, low, high, true = (
        np.array([row.get(name) for row in rows], float)
        for name in (side, *ends(side), f"true_{side}")
    )
    place, doubted = np.arange(len(rows)), np.array([row.get("detected") is False for row in rows])
    for which, colour, label in (
        (~doubted, COLOURS[0], "estimate"),
        (doubted, _GREY, "not detected"),
    ):
        if which.any():
            axes.hlines(
                place[which], low[which], high[which], color=colour, linewidth=5, alpha=0.35
            )
            axes.plot(value[which], place[which], "o", color=colour, markersize=4, label=label)
    if np.isfinite(true).any():
        axes.plot(
            true, place, "|", color=COLOURS[1], markersize=9, markeredgewidth=1.5, label="truth"
        )
    if side == "change":
        axes.axvline(0, color="black", linewidth=0.8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    return bool(np.isfinite(low).any())


def by_item(rows: Sequence[Row], items: Sequence[str], side: str, folder: Path) -> bytes:
    """Each item has an axis of its own, with its groups, if any, one above the other."""
    each = [[row for row in rows if row["item"] == item][:_MOST_GROUPS] for item in items]
    with styled():
        figure, panels = _grid(len(items), 0.7 + 0.2 * len(each[0]))
        for at, (axes, own, title) in enumerate(zip(panels, each, labels(items), strict=True)):
            intervals(axes, own, side)
            named = "group" in own[0] and at % _ACROSS == 0
            axes.set_yticks(range(len(own) * named), labels(row["group"] for row in own if named))
            axes.set_title(title, y=1)
            axes.xaxis.set_major_locator(MaxNLocator(3))
            axes.xaxis.set_major_formatter(FuncFormatter(number))
        truth = "; the tick is the truth" * (f"true_{side}" in rows[0])
        figure.supxlabel(f"{side}, with 95% intervals{truth}", fontsize=9)
        return save(figure, folder, f"{side}-by-item")


def histograms(
    bars: Sequence[Row], quantiles: Sequence[Row], items: Sequence[str], folder: Path
) -> bytes:
    """A bar's area is its share, so a wider bar is no higher for that."""
    each: dict[tuple[str, str], list[Row]] = {}
    for bar in sorted(bars, key=lambda bar: items.index(bar["item"])):
        each.setdefault((bar["item"], bar.get("group", "")), []).append(bar)
    keys = list(each)[:_MOST_HISTOGRAMS]
    with styled():
        figure, panels = _grid(len(keys), 2.0 if len(keys) > 1 else 3.5)
        titles = labels(", ".join(filter(None, key)) for key in keys)
        for axes, key, title in zip(panels, keys, titles, strict=True):
            marks = [row for row in quantiles if (row["item"], row.get("group", "")) == key]
            _histogram(axes, each[key], marks)
            axes.set_title(title, y=1.16)
        figure.supylabel("share of the holders, for a bar of the usual width", fontsize=9)
        return save(figure, folder, "histograms")


def _places(edges: Floats) -> tuple[Floats, bool]:
    """(bars + 1,) where the edges are drawn, and whether that is by their logarithms.

    The outer bars reach to the ends of the range, so they are drawn as wide as their neighbours.
    """
    inner = edges[1:-1]
    if len(inner) < 2:
        return np.append(edges[:-1], edges[-2] + (edges[-2] - edges[0] or 1)), False
    widths = np.diff(inner)
    skewed = bool(inner[0] > 0 and widths[-1] >= _SKEWED * widths[0])
    inner = np.log(inner) if skewed else inner
    first = max(2 * inner[0] - inner[1], -np.inf if skewed else edges[0])
    return np.array([first, *inner, 2 * inner[-1] - inner[-2]]), skewed


def _histogram(axes: Axes, bars: Sequence[Row], quantiles: Sequence[Row]) -> None:
    place, skewed = _places(np.array([*(bar["from"] for bar in bars), bars[-1]["to"]]))
    widths, middles = np.diff(place), (place[1:] + place[:-1]) / 2
    share, low, high = (
        np.array([bar[name] for bar in bars]) * np.median(widths) / widths
        for name in ("share", "low", "high")
    )
    if skewed:
        axes.set_xscale("log")
        axes.minorticks_off()
        narrow = place[-1] - place[0] < math.log(_FEW_DECADES)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if narrow else (1,)))
        place, middles = np.exp(place), np.exp(middles)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(_TICKS))
    axes.stairs(share, place, fill=True, color=COLOURS[0], alpha=0.45)
    axes.vlines(middles, low, high, color=COLOURS[0], linewidth=1)
    for step, row in enumerate(row for row in quantiles if row["value"] is not None):
        at = float(np.clip(row["value"], place[0], place[-1]))
        axes.axvline(at, color=COLOURS[1], linewidth=0.9)
        axes.text(
            at,
            1 + _STAGGER * (step % 2),
            percent(row["quantile"]),
            color=COLOURS[1],
            size=7,
            ha="center",
            va="bottom",
            transform=axes.get_xaxis_transform(),
        )
    axes.xaxis.set_major_formatter(FuncFormatter(number))
    axes.set_ylim(0, min(max(high), 2 * max(share)) * 1.05)
    axes.grid(visible=False)


def _grid(panels: int, height: float) -> tuple[Figure, list[Axes]]:
    across, down = min(panels, _ACROSS), math.ceil(panels / _ACROSS)
    figure = Figure((max(across * _WIDTH + 0.8, 7), down * height + 0.3), layout="constrained")
    return figure, [figure.add_subplot(down, across, at + 1) for at in range(panels)]
