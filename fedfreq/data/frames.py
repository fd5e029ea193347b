"""The cells of tables whose columns are already apart: Parquet, JSON Lines, frames and dicts."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedfreq.data.arrow import Column, plain_ascii, whole
from fedfreq.data.cells import Cells, guarded_text
from fedfreq.data.columns import Locate, fold
from fedfreq.errors import InputError
from fedfreq.spelling import item_text

_TEXT = pa.string(), pa.large_string(), pa.string_view()


def read_parquet(source: bytes | Path, locate: Locate) -> Cells:
    """A file's content, or a folder of parts. Folders named `column=value` add that column."""
    if isinstance(source, bytes):
        from pyarrow.parquet import ParquetFile

        file = ParquetFile(pa.BufferReader(source))
        header, read = file.schema_arrow.names, file.read
    else:
        parts = _parts(source)
        header, read = parts.schema.names, parts.to_table
    found = locate(header)
    table = read([header[at] for at in set(found.values())])
    chosen = {part: _restored(table.select([header[at]])) for part, at in found.items()}
    return _cells(chosen, header, found, "Parquet")


def _parts(folder: Path) -> Any:
    """Keys in folders' names stay text, and a column is as wide as any part has it.

    One gap turns a part's whole numbers into floats, which cannot hold the other parts' long ids.
    """
    from pyarrow import dataset

    found = dataset.dataset(folder.absolute(), format="parquet", partitioning="hive")
    if not (schemas := [part.physical_schema for part in found.get_fragments()]):
        raise InputError("the folder holds no Parquet files")
    own = pa.unify_schemas(schemas, promote_options="permissive")
    whole_in_some = {f.name for schema in schemas for f in schema if pa.types.is_integer(f.type)}
    own = pa.schema(
        f.with_type(pa.string()) if f.name in whole_in_some and pa.types.is_floating(f.type) else f
        for f in own
    )
    keys = pa.schema((name, pa.string()) for name in found.schema.names if name not in own.names)
    partitioning = dataset.partitioning(keys, flavor="hive")
    return dataset.dataset(
        folder.absolute(), pa.unify_schemas([own, keys]), "parquet", partitioning=partitioning
    )


def _restored(table: Any) -> Column:
    """A table's one column. Parquet holds pandas' periods and intervals as bare numbers."""
    field = table.schema.field(0)
    if not (field.metadata or {}).get(b"ARROW:extension:name", b"").startswith(b"pandas."):
        return table[0]
    try:
        import_module("pandas.core.arrays.arrow.extension_types")  # tells Arrow of them
    except ImportError:
        raise InputError(f"reading the column {field.name!r} needs pandas: install it") from None
    kind = pa.ipc.read_schema(table.schema.serialize()).field(0).type
    return pa.ExtensionArray.from_storage(kind, whole(table[0]))


def read_json_lines(text: bytes, locate: Locate, names: Sequence[str]) -> Cells:
    """Line by line, since a reader that infers a column's type lets one row decide for all.

    A node gives the ``names`` of the columns, so that no row's keys decide what there is.
    """
    records, wrong = {}, []
    for number, line in enumerate(text.split(b"\n"), 1):
        try:
            if line.strip():
                records[number] = {fold(key): cell for key, cell in json.loads(line).items()}
        except (AttributeError, RecursionError, ValueError):
            wrong.append(number)
    header = list(names or dict.fromkeys(chain.from_iterable(records.values())))
    if not header:
        raise InputError("no line is a JSON object: save the table with one object on each line")
    found = locate(header)
    chosen = {
        part: _column([row.get(header[at]) for row in records.values()])
        for part, at in found.items()
    }
    cells = _cells(chosen, header, found, "JSON Lines")
    faults = [f"line {number:,} is not a JSON object" for number in wrong[:1]]
    return replace(cells, row=np.array(list(records), np.int64), faults=faults, dropped=len(wrong))


def read_frame(frame: Any, locate: Locate, names: Sequence[str]) -> Cells:
    """A frame that was built from no records has no columns either, and gets those ``names``."""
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
    named = named or [(name, []) for name in names]
    header = [str(name) for name, _ in named]
    found = locate(header)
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
        if str(column.type).startswith("extension<pandas."):
            chosen[part] = _column(column.to_pandas())
        elif "binary" in str(column.type) or isinstance(column.type, pa.BaseExtensionType):
            chosen[part] = _column(list(map(guarded_text, column)))
        elif column.type in _TEXT and not plain_ascii(column):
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
    if getattr(dtype, "kind", "O") in "biufmM" or getattr(dtype, "storage", "") == "pyarrow":
        return pa.array(values)
    if hasattr(values, "cat") and hasattr(values, "iloc"):
        codes = values.cat.codes.to_numpy()
        return _column(values.cat.categories).take(pa.array(codes, mask=codes < 0))
    # Cell by cell, since a type guessed for the column would let one cell decide for all.
    texts = [item_text(cell).encode(errors="backslashreplace") for cell in values]
    return pa.array(texts, pa.large_string())
