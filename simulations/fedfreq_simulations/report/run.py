"""The report of one run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedfreq.errors import InputError
from fedfreq.results import text
from fedfreq.results.files import read_result
from fedfreq_simulations.report import page
from fedfreq_simulations.report.estimates import estimates_figure

LISTED = 50


def run_page(folder: Path) -> str:
    table, info = read_result(folder)
    try:
        above, account = text.warnings(info), text.account(info)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"the run.json in {folder} is damaged: {error!r}") from error
    top = table.slice(0, LISTED).to_pylist()
    listed = text.cells(top)
    for cells, row in zip(listed[1:], top, strict=True):
        cells[0] = text.printable(row["item"], 300)
    if "true_frequency" in table.column_names:
        above.append("This page shows a simulation's truth, which is not private.")
    settings = [[name, str(value)] for name, value in info["settings"].items() if value is not None]
    settings += [[f"{name} version", version] for name, version in info["versions"].items()]
    return page.page(
        f"Estimates for {len(table):,} items from about {info['users']:,} users",
        [
            *page.warnings(above),
            page.image(estimates_figure(table, folder), "The estimates of the most frequent items"),
            page.tag("h2", "What was released"),
            page.terms(account.items()),
            page.tag("h2", f"The {len(top)} most frequent items"),
            page.table(listed),
            page.folded("Rounds", page.table(_rounds(info))),
            page.folded("Settings", page.table([["setting", "value"], *settings])),
        ],
    )


def _rounds(info: Mapping[str, Any]) -> list[list[str]]:
    table = [["round", "nodes asked", "counted", "neighbours", "cells", "bits", "failure"]]
    for details in info["round_details"]:
        cohort = details["cohort"]
        sizes = cohort["size"], details["nodes_counted"], cohort["neighbours"], details["cells"]
        numbers = [f"{size:,}" for size in (*sizes, details["bits"])]
        table.append([details["name"], *numbers, details["failure"] or ""])
    return table
