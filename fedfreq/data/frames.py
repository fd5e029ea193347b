"""The cells of tables whose columns are already apart: Parquet, data frames and dicts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from fedfreq.data.arrow import Column
from fedfreq.data.cells import Cells
from fedfreq.data.columns import Columns, fold
from fedfreq.errors import InputError


def read_parquet(data: bytes, columns: Columns) -> Cells:
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(pa.BufferReader(data))
    header = file.schema_arrow.names
    found = columns.locate(header)
    table = file.read([header[at] for at in set(found.values())])
    return _cells({part: table[header[at]] for part, at in found.items()}, header, found, "Parquet")


def read_frame(frame: Any, columns: Columns, *, lenient: bool) -> Cells:
    if isinstance(frame, Mapping) or hasattr(frame, "iloc"):
        named = list(frame.items()) if getattr(frame, "ndim", 2) == 2 else [(frame.name, frame)]
        # A pandas index with a name is a column too, and may well be the users.
        index = getattr(frame, "index", None)
        levels = [name for name in getattr(index, "names", ()) if name and name not in frame]
        named += [(name, frame.index.get_level_values(name)) for name in levels]
    elif hasattr(frame, "__arrow_c_stream__"):
        table = pa.table(frame)
        named = list(zip(table.column_names, table.columns, strict=True))
    else:
        raise InputError(
            f"data is a path, a data frame or a dict of columns, not {type(frame).__name__}"
        )
    if lenient and not named:  # A frame built from no records has no columns either.
        unset = [part for part in ("user", "item", "value") if getattr(columns, part) is None]
        by = [fold(columns.by.column)] if columns.by else []
        named = [(name, []) for name in dict.fromkeys((*columns.given.values(), *unset, *by))]
    header = [str(name) for name, _ in named]
    found = columns.locate(header)
    chosen = {part: _column(named[at][1]) for part, at in found.items()}
    return _cells(chosen, header, found, "a data frame")


def _cells(chosen: dict[str, Column], header: list[str], found: dict[str, int], kind: str) -> Cells:
    if len({len(column) for column in chosen.values()}) > 1:
        raise InputError("the columns differ in length")
    for part, column in chosen.items():
        if pa.types.is_dictionary(column.type):
            kind_of_cell = column.type.value_type
            if pa.types.is_string_view(kind_of_cell):  # From polars; Arrow cannot decode these.
                kind_of_cell = pa.large_string()
                column = column.cast(pa.dictionary(column.type.index_type, kind_of_cell))
            column = chosen[part] = column.cast(kind_of_cell)
        if "binary" in str(column.type) or isinstance(column.type, pa.BaseExtensionType):
            chosen[part] = _column(column.to_pylist())
        elif "string" in str(column.type):
            try:
                column.validate(full=True)
            except pa.ArrowInvalid:  # One cell that is not UTF-8 must not stop a node.
                chosen[part] = _column(column.cast(pa.large_binary()).to_pylist())
    names = {part: header[at] for part, at in found.items()}
    return Cells(chosen, np.arange(1, len(next(iter(chosen.values()))) + 1), kind, names)


def _column(values: Any) -> Column:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str) or not hasattr(values, "__len__"):
        raise InputError(f"a column is a list or an array, not {type(values).__name__}")
    dtype = getattr(values, "dtype", None)
    if getattr(dtype, "kind", "O") in "biuf" or getattr(dtype, "storage", "") == "pyarrow":
        return pa.array(values)
    if hasattr(values, "cat") and hasattr(values, "iloc"):
        codes = values.cat.codes.to_numpy()
        return _column(values.cat.categories).take(pa.array(codes, mask=codes < 0))
    # Cell by cell, since a type guessed for the column would let one cell decide for all.
    gaps = np.asarray(values.isna()) if hasattr(values, "isna") else np.zeros(len(values), bool)
    return pa.array([_text(cell) for cell in values], pa.large_string(), mask=gaps)


def _text(cell: object) -> bytes | None:
    if isinstance(cell, float | np.floating):
        cell = None if np.isnan(cell) else int(cell) if cell.is_integer() else cell
    elif isinstance(cell, bool | np.bool_):
        cell = str(cell).lower()
    elif isinstance(cell, bytes):
        cell = cell.decode(errors="backslashreplace")
    return None if cell is None else str(cell).encode(errors="backslashreplace")
