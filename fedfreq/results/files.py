"""Writes a result's files, and reads them back."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import compute, csv, parquet

from fedfreq.errors import InputError
from fedfreq.results.folder import (
    ESTIMATES,
    FORMAT,
    RUN,
    SPREADSHEET,
    TRUTH,
    replacing,
    write_json,
)


def write_result(table: pyarrow.Table, info: Mapping[str, Any], folder: Path) -> None:
    """The truth is not private, so its columns go to a file of their own. run.json goes last."""
    true = [name for name in table.column_names if name.startswith("true_")]
    estimates = table.drop_columns(true)
    if true:
        with replacing(folder / TRUTH) as draft:
            parquet.write_table(table.select(["item", *true]), draft)
    # A leading apostrophe keeps a spreadsheet from running an item as a formula.
    inert = compute.replace_substring_regex(table["item"], r"^(\s*[=+\-@]|[\t\r])", r"'\1")
    with replacing(folder / SPREADSHEET) as draft, draft.open("wb") as file:
        file.write("".encode("utf-8-sig"))
        csv.write_csv(estimates.set_column(0, "item", inert), file)
    with replacing(folder / ESTIMATES) as draft:
        parquet.write_table(estimates, draft)
    write_json(folder / RUN, info)


def read_result(folder: Path) -> tuple[pyarrow.Table, dict[str, Any]]:
    """The estimates, with the truth's columns if there are any, and run.json."""
    try:
        info = json.loads((folder / RUN).read_bytes())
        if info["format"] not in (1, FORMAT):
            raise ValueError(f"format {info['format']} needs a newer fedfreq")
        if not (folder / ESTIMATES).exists():
            raise ValueError(f"the run's status is {info['status']}")
        table = parquet.ParquetFile(folder / ESTIMATES).read()
        if (folder / TRUTH).exists():
            truth = parquet.ParquetFile(folder / TRUTH).read()
            for name in truth.column_names[1:]:
                table = table.append_column(name, truth[name])
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder} holds no result that can be read: {error}") from error
    return table, info
