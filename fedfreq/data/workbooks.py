"""The cells of a spreadsheet's one sheet that has the wanted columns."""

import csv
import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fedfreq.data.cells import Cells
from fedfreq.data.columns import Columns, Locate
from fedfreq.data.delimited import read_delimited
from fedfreq.errors import InputError, quoted
from fedfreq.spelling import item_text


def read_workbook(data: bytes, columns: Columns, locate: Locate, *, lenient: bool) -> Cells:
    """Each sheet is read as the CSV file that it would be, with its titles and blank rows."""
    from python_calamine import CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        opened = (
            book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names
        )
        sheets = {sheet.name: list(_rows(sheet)) for sheet in opened}
    except (KeyboardInterrupt, MemoryError, SystemExit):
        raise
    except BaseException as error:  # the library may panic
        raise InputError(f"cannot read the workbook: {error}") from None
    columns, found, errors = replace(columns, delimiter=",", encoding="utf-8"), {}, []
    for name, rows in sheets.items():
        csv.writer(text := io.StringIO()).writerows(map(item_text, row or ()) for row in rows)
        try:
            found[name] = read_delimited(text.getvalue().encode(), columns, locate, lenient=lenient)
        except InputError as error:
            errors += [error] if rows else []
    if len(found) > 1:
        raise InputError(f"the sheets {quoted(list(found))} could each be the table: keep one")
    for name, cells in found.items():
        lost = [number for number, row in enumerate(sheets[name], 1) if row is None]
        cells.faults += [f"row {at:,} has a date or a duration far out of range" for at in lost[:1]]
        return replace(
            cells, account=f"the sheet {quoted(name)}", dropped=cells.dropped + len(lost)
        )
    raise errors[0] if errors else InputError("the workbook is empty")


def _rows(sheet: Any) -> Iterator[list[object] | None]:
    """One by one, with None for a row that cannot be read, so that it costs no other row."""
    if not sheet.start:
        return
    rows, margin = sheet.iter_rows(), [""] * sheet.start[1]
    for _ in range(sheet.end[0] + 1):
        try:
            row = margin + next(rows)
        except (KeyboardInterrupt, MemoryError, SystemExit):
            raise
        except BaseException:  # the library panics at a date that is far out of range
            row = None
        yield row
