"""The report of one run."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow

from fedfreq.errors import InputError
from fedfreq.results import text, views
from fedfreq.results.files import read_further, read_result
from fedfreq_simulations.report import page, panels
from fedfreq_simulations.report.estimates import estimates_figure

LISTED, _LONGEST = 50, 300
_PANELS = 12


def run_page(folder: Path) -> str:
    table, info = read_result(folder)
    try:
        above, account = text.warnings(info), text.account(info)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"the run.json in {folder} is damaged: {error!r}") from error
    tables = {"estimates": table, **read_further(folder)}
    if "true_frequency" in table.column_names:
        above.append("This page shows a simulation's truth, which is not private.")
    settings = [[name, str(value)] for name, value in info["settings"].items() if value is not None]
    settings += [[f"{name} version", version] for name, version in info["versions"].items()]
    return page.page(
        f"Estimates for {info['items']:,} items from about {info['users']:,} users",
        [
            *page.warnings(above),
            *_figures(tables, info, folder),
            page.tag("h2", "What was released"),
            page.terms(account.items()),
            page.tag("h2", f"The {min(info['items'], LISTED)} most frequent items"),
            *page.titled(views.of_run(tables, LISTED, _LONGEST)),
            page.folded("Rounds", page.table(_rounds(info))),
            page.folded("Settings", page.table([["setting", "value"], *settings])),
        ],
    )


def _figures(
    tables: Mapping[str, pyarrow.Table], info: Mapping[str, Any], folder: Path
) -> Iterator[page.Html]:
    """Items share an axis only where they have the same unit, and there are no groups."""
    table = tables["estimates"]
    items = views.top_items(table, _PANELS)
    if not (rows := views.rows_of(table, items)):
        return
    sides = [side for side in views.sides(rows[0]) if any(row[side] is not None for row in rows)]
    shared = [] if "group" in rows[0] else sides[: None if info.get("one_range") else 1]
    if "histogram" in tables and (bars := views.rows_of(tables["histogram"], items)):
        png = panels.histograms(bars, views.rows_of(tables["quantiles"], items), items, folder)
        yield page.image(png, "Histograms, with their quantiles")
    if shared:
        png = estimates_figure(table, shared, folder)
        yield page.image(png, "The estimates of the most frequent items")
    for side in sides[len(shared) :]:
        yield page.image(panels.by_item(rows, items, side, folder), f"Each item's {side}")


def _rounds(info: Mapping[str, Any]) -> list[list[str]]:
    table = [["round", "nodes asked", "counted", "neighbours", "cells", "bits", "failure"]]
    for details in info["round_details"]:
        cohort = details["cohort"]
        sizes = cohort["size"], details["nodes_counted"], cohort["neighbours"], details["cells"]
        numbers = [f"{size:,}" for size in (*sizes, details["bits"])]
        table.append([details["name"], *numbers, details["failure"] or ""])
    return table
