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


def read_parquet(path: Path) -> pyarrow.Table:
    try:
        return parquet.ParquetFile(path).read()
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error


def read_further(folder: Path) -> dict[str, pyarrow.Table]:
    paths = {name: folder / f"{name}.parquet" for name in FURTHER}
    return {name: read_parquet(path) for name, path in paths.items() if path.exists()}


def read_result(folder: Path) -> tuple[pyarrow.Table, dict[str, Any]]:
    """The estimates, with the truth's columns if there are any, and run.json."""
    try:
        info = json.loads((folder / RUN).read_bytes())
        if info["format"] not in (1, FORMAT):
            raise ValueError(f"format {info['format']} needs a newer fedfreq")
        if not (folder / ESTIMATES).exists():
            raise ValueError(f"the run's status is {info['status']}")
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder} holds no result that can be read: {error}") from error
    table = read_parquet(folder / ESTIMATES)
    if (folder / TRUTH).exists():
        if len(truth := read_parquet(folder / TRUTH)) != len(table):
            raise InputError(f"{folder / TRUTH} belongs to another run")
        for name in truth.column_names[len(keys_of(truth)) :]:
            table = table.append_column(name, truth[name])
    return table, info
