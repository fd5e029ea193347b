"""A table's cells before they are given a meaning, and their reading as text or as numbers.

A cell is read by rules that look at no other cell, so one user's rows cannot change how another's
are read. What the rest of a column suggests can only raise a fault.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedfreq.arrays import Bools, Floats, Ints

Column = Any  # A pyarrow array, whole or in chunks.

_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_NO_NUMBER = r"(?i)^(|na|#?n/a|null|none|\\n|[-.?]|[+-]?(nan|inf|infinity))$"
_GROUP_MARK = r"[ '\x{a0}\x{202f}\x{2019}]"


@dataclass
class Cells:
    """``columns`` maps each part to its cells, and ``row`` (rows,) numbers them as the file does.

    ``faults`` says what a strict reading rejects, and ``dropped`` counts the rows lost to it.
    """

    columns: dict[str, Column]
    row: Ints
    account: str
    delimiter: str | None = None
    faults: list[str] = field(default_factory=list)
    dropped: int = 0
    header: dict[str, str] = field(default_factory=dict)

    def text(self, part: str) -> Column:
        """The column as text, with "" for a missing cell."""
        cells = self.columns[part]
        if pa.types.is_floating(cells.type):
            # One gap turns a frame's whole numbers into floats; 7.0 must still be the id 7.
            cells = cells.cast(pa.float64())
            whole = pc.and_(pc.equal(pc.floor(cells), cells), pc.less(pc.abs(cells), 2.0**63))
            digits = cells.cast(pa.int64(), safe=False).cast(pa.string())
            rest = pc.if_else(pc.is_nan(cells), None, cells).cast(pa.string())
            cells = pc.if_else(whole, digits, rest)
        cells = cells.cast(pa.large_string())
        return cells.fill_null("") if cells.null_count else cells

    def numbers(self, part: str) -> Floats:
        """(rows,) the column as numbers, with NaN for a cell that is missing or at fault."""
        kind = self.columns[part].type
        if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
            return to_floats(self.columns[part])
        codes, spellings = encoded(self.text(part))
        numbers, unreadable, ambiguous = _parse(spellings, self.delimiter, whole=part == "count")
        self.fault(part, unreadable[codes], "is not a number")
        self.fault(
            part,
            ambiguous[codes],
            "may have a decimal mark or a thousands mark: save numbers with no thousands marks, "
            "and with decimal points between commas or decimal commas between semicolons",
        )
        return numbers[codes]

    def fault(self, part: str, wrong: Bools, complaint: str) -> None:
        """Record a fault if any of the (rows,) cells is ``wrong``."""
        if len(rows := np.flatnonzero(wrong)):
            cell = self.columns[part][rows[0]].as_py()
            shown = "" if cell in (None, "") else f" {str(cell)[:40]!r}"
            more = f" and {len(rows) - 1:,} more" if len(rows) > 1 else ""
            name = part.removesuffix("_column")
            self.faults.append(f"row {self.row[rows[0]]:,}{more}: the {name}{shown} {complaint}")


def encoded(text: Column) -> tuple[Ints, Column]:
    """Each cell's code, and the distinct cells in order of appearance."""
    codes = pc.dictionary_encode(text)
    if isinstance(codes, pa.ChunkedArray):
        codes = codes.combine_chunks()
    return to_ints(codes.indices), codes.dictionary


def to_ints(cells: Column) -> Ints:
    return np.asarray(cells.cast(pa.int64()))


def to_floats(cells: Column) -> Floats:
    return np.asarray(cells.cast(pa.float64(), safe=False))


def to_bools(cells: Column) -> Bools:
    return np.asarray(cells)


def _parse(text: Column, delimiter: str | None, *, whole: bool) -> tuple[Floats, Bools, Bools]:
    """The numbers, which cells are unreadable, and which could be read in two ways."""
    text = pc.utf8_trim_whitespace(text)
    numbers = _floats(text)
    ambiguous = np.zeros(len(text), bool)
    if delimiter != ";" and not np.isnan(numbers).any():
        return numbers, ambiguous, ambiguous

    def like(pattern: str) -> Bools:
        return to_bools(pc.match_substring_regex(text, pattern))

    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    readings = []
    for decimal, thousands in (".,", ",."):
        mark = f"([{thousands}]|{_GROUP_MARK})"
        grouped = like(rf"^[+-]?[1-9]\d?\d?({mark}\d\d\d)+([{decimal}]\d*)?$")
        bare = pc.replace_substring(pc.replace_substring_regex(text, mark, ""), decimal, ".")
        readings.append(np.where(grouped | ~like(mark), _floats(bare), np.nan))
    point, comma = readings
    by_point, by_comma = ~np.isnan(point), ~np.isnan(comma)
    numbers = np.where(by_point, point, comma)
    twofold = by_point & by_comma & (point != comma)  # Such as 1,234 and 1.234.
    with_comma = twofold & like(",")
    if whole:
        numbers = np.where(twofold, np.fmax(point, comma), numbers) if delimiter == ";" else numbers
    elif delimiter == ";":
        numbers = np.where(with_comma, comma, numbers)
        points_only = (by_point & ~by_comma).any() and not (by_comma & ~by_point).any()
        ambiguous = with_comma if points_only else twofold & ~with_comma
    else:
        numbers = np.where(with_comma, np.nan, numbers)
        ambiguous = twofold if (by_comma & ~by_point).any() else with_comma
    return numbers, ~(by_point | by_comma | like(_NO_NUMBER)), ambiguous


def _floats(text: Column) -> Floats:
    return to_floats(pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None))
