"""The cells of delimited text. Each row is read, is blank, or is counted as dropped.

Arrow parses the text. What is written here keeps rows apart, which no parser promises: on a node,
one user's stray quote or extra cell must neither stop the reading nor change another user's row.
"""

import io
import re
from itertools import islice
from statistics import mode
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from fedfreq.arrays import Bools, Ints
from fedfreq.data.arrow import Column, blank, like, select, to_bools
from fedfreq.data.cells import Cells
from fedfreq.data.columns import Columns, Locate
from fedfreq.data.files import in_lines, is_utf8, likely_encoding, plain_text
from fedfreq.data.layout import TextLayout, find_layout, one_byte, requoted, split, well_quoted
from fedfreq.errors import InputError

_HEAD_LINES = 100  # Searched for the header, which may follow a title and notes.
_MAX_PADDING = 100  # Columns past the header's on the fast path, where each costs memory.
_MAX_ROW_BYTES = 1 << 30  # A row must fit in one of Arrow's blocks, whose size has 32 bits.


def read_delimited(data: bytes, columns: Columns, locate: Locate, *, lenient: bool) -> Cells:
    """The cells of the columns that ``locate`` picks from the header, without outer spaces."""
    faults: list[str] = []
    guess = not (columns.encoding or lenient or is_utf8(data))
    data = plain_text(
        data, faults, encoding := likely_encoding(data) if guess else columns.encoding
    )
    if lenient and b"\r" in data:  # Only a header may say that a lone CR ends a row.
        data = data.replace(b"\r\n", b"\n")
        if columns.numbers or b"\r" not in data[: data.find(b"\n")]:
            data = data.replace(b"\r", b" ")
    data = in_lines(data)
    if faults and not lenient:
        raise InputError(faults[0])
    lines = [line.decode() for line in islice(io.BytesIO(data), _HEAD_LINES)]
    try:
        layout = find_layout(lines, columns, lenient=lenient)
        found = locate(layout.names)
    except InputError as error:
        raise type(error)("; ".join([*faults, str(error)])) from None

    delimiter, mark = layout.delimiter, one_byte(layout.delimiter)
    data = data[len("".join(lines[: layout.skip]).encode()) :]
    if mark != delimiter:
        data = data.replace(delimiter.encode(), mark.encode())
    if not well_quoted(data, mark.encode()):
        data = requoted(data, mark.encode())
    # The usual width only says which rows take the fast path, not how any row is read.
    usual = mode(len(split(line, delimiter)) for line in lines[layout.skip :])
    rows = _Rows(layout, found, lenient)
    size = len(layout.names)
    chosen, row = rows.read(data, min(max(usual, size), size + _MAX_PADDING))
    if mark != delimiter:
        chosen = {part: pc.replace_substring(chosen[part], mark, delimiter) for part in chosen}

    account = f"{encoding + ' ' if encoding else ''}text separated by {delimiter!r}, "
    account += f"header on line {layout.skip + 1}" if layout.headed else "no header"
    header = {part: layout.names[at] for part, at in found.items()}
    faults += [rows.fault()] if rows.wrong else []
    cells = Cells(chosen, row + layout.skip, account, header, delimiter, faults, len(rows.wrong))
    if b'"' in data:
        rows_within = f"(?s){re.escape(delimiter)}.*\n|\n.*{re.escape(delimiter)}"
        for part, column in chosen.items():
            if to_bools(pc.match_substring(column, "\n")).any():
                swallowed = like(column, rows_within)
                cells.fault(part, swallowed, "runs over several rows: remove its stray quotes")
    return cells


class _Rows:
    """Sorts rows into data, blanks and ``wrong`` ones, which have too few or too many cells."""

    def __init__(self, layout: TextLayout, found: dict[str, int], lenient: bool) -> None:
        self.layout, self.found, self.lenient = layout, found, lenient
        # A node cannot learn a width from a header that is not there, nor from a user's row.
        self.open_ended = lenient and not layout.headed
        self.aside: list[int] = []
        self.mended: dict[int, list[str]] = {}
        self.wrong: list[int] = []

    def read(self, data: bytes, width: int) -> tuple[dict[str, Column], Ints]:
        """Each part's cells, and (rows,) their numbers in ``data``."""
        table = self._parse(data, width)
        row = np.delete(np.arange(len(table) + len(self.aside) + 1), [0, *self.aside])
        columns, size = table.columns, len(self.layout.names)
        keep = ~_each_blank(columns, len(row))
        if self.layout.headed:
            keep &= (row > 1) & ~self._repeat_header(columns, len(row))
        if not self.open_ended:
            overfull = keep & ~_each_blank(columns[size:], len(row))
            self.wrong += row[overfull].tolist()
            keep &= ~overfull
        chosen = {
            part: pc.utf8_trim_whitespace(select(columns[at], keep))
            for part, at in self.found.items()
        }
        row = row[keep]
        if self.mended:
            row = np.append(row, list(self.mended))
            for part, extra in zip(chosen, zip(*self.mended.values(), strict=True), strict=True):
                chunks = [*chosen[part].chunks, pa.array(extra, pa.large_string())]
                chosen[part] = pa.chunked_array(chunks).take(row.argsort())
            row.sort()
        return chosen, row

    def fault(self) -> str:
        more = f" and {len(self.wrong) - 1:,} more" if len(self.wrong) > 1 else ""
        return (
            f"row {min(self.wrong) + self.layout.skip:,}{more}: the number of cells is not "
            f"{len(self.layout.names)}: mend or remove the row, put quotes round cells that hold "
            f"{self.layout.delimiter!r}, or give the right --delimiter"
        )

    def _parse(self, data: bytes, width: int) -> Any:
        names, block = list(map(str, range(width))), min(len(data) + 1, _MAX_ROW_BYTES)
        try:
            return csv.read_csv(
                pa.BufferReader(data),
                # Only a single thread tells the handler which row it has.
                csv.ReadOptions(use_threads=False, block_size=block, column_names=names),
                csv.ParseOptions(
                    delimiter=one_byte(self.layout.delimiter),
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=self._set_aside,
                ),
                csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
            )
        except pa.ArrowInvalid:
            if self.wrong and not self.lenient:
                raise InputError(self.fault()) from None
            raise

    def _set_aside(self, row: Any) -> str:
        """Judge a row of unusual width, by the rules that ``read`` applies to the others."""
        self.aside.append(row.number)
        cells, size = split(row.text, one_byte(self.layout.delimiter)), len(self.layout.names)
        header = row.number == 1 or (size > 1 and cells[:size] == self.layout.names)
        if not any(cells) or (header and self.layout.headed):
            return "skip"
        if len(cells) >= size and (self.open_ended or not any(cells[size:])):
            self.mended[row.number] = [cells[at] for at in self.found.values()]
            return "skip"
        self.wrong.append(row.number)
        return "skip" if self.lenient else "error"

    def _repeat_header(self, columns: list[Column], rows: int) -> Bools:
        """Files that were joined repeat their header. A lone name could be an item."""
        same = np.full(rows, len(self.layout.names) > 1)
        for name, column in zip(self.layout.names, columns, strict=False):
            cells = pc.utf8_trim_whitespace(select(column, same))
            matches = to_bools(pc.starts_with(cells, name))
            rest = pc.utf8_slice_codeunits(select(cells, matches), len(name))
            matches[matches.copy()] = blank(rest)
            same[same.copy()] = matches
        return same


def _each_blank(columns: list[Column], rows: int) -> Bools:
    """(rows,) whether all of a row's cells in ``columns`` are blank."""
    result = np.ones(rows, bool)
    for column in columns:
        result[result.copy()] = blank(pc.utf8_trim_whitespace(select(column, result)))
    return result
