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
    FURTHER,
    RUN,
    TRUTH,
    replacing,
    write_json,
)


def write_result(
    tables: Mapping[str, pyarrow.Table], info: Mapping[str, Any], folder: Path
) -> None:
    """The truth is not private, so its columns go to a file of their own. run.json goes last."""
    for name, table in reversed(list(tables.items())):
        if true := [column for column in table.column_names if column.startswith("true_")]:
            with replacing(folder / TRUTH) as draft:
                parquet.write_table(table.select([*keys_of(table), *true]), draft)
        write_table(table.drop_columns(true), folder / f"{name}.parquet")
    write_json(folder / RUN, info)


def write_table(table: pyarrow.Table, path: Path) -> None:
    """As Parquet, and beside it as CSV for spreadsheets."""
    inert = table
    for at, key in enumerate(keys_of(table)):
        # A leading apostrophe keeps a spreadsheet from running an item as a formula.
        text = compute.replace_substring_regex(table[key], r"^(\s*[=+\-@]|[\t\r])", r"'\1")
        inert = inert.set_column(at, key, text)
    with replacing(path.with_suffix(".csv")) as draft, draft.open("wb") as file:
        file.write("".encode("utf-8-sig"))
        csv.write_csv(inert, file)
    with replacing(path) as draft:
        parquet.write_table(table, draft)


def keys_of(table: pyarrow.Table) -> list[str]:
    return [name for name in ("group", "item") if name in table.column_names]


def read_further(folder: Path) -> dict[str, pyarrow.Table]:
    paths = {name: folder / f"{name}.parquet" for name in FURTHER}
    try:
        return {k: parquet.ParquetFile(path).read() for k, path in paths.items() if path.exists()}
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} holds a table that cannot be read: {error}") from error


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
            for name in truth.column_names[len(keys_of(truth)) :]:
                table = table.append_column(name, truth[name])
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder} holds no result that can be read: {error}") from error
    return table, info
