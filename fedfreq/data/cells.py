"""A table's cells before they are given a meaning, and their reading as text or as numbers.

A cell is read by rules that look at no other cell, so one user's rows cannot change how another's
are read. The rest of a column can only cause a cell to be reported as a fault. Libraries read
numbers under one locale for a whole file, so the marks are worked out here, cell by cell.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedfreq.arrays import Bools, Floats, Ints
from fedfreq.data.arrow import Column, blank, encoded, like, select, to_floats, whole
from fedfreq.data.columns import SHOWN_CHARS
from fedfreq.spelling import item_text

_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_NO_NUMBER = r"(?i)^(|na|#?n/a|null|none|\\n|[-.?]|[+-]?(nan|inf|infinity))$"
_NO_ID = r"^(?:([+-]?\d+)\.0+|#?N/A|n/a|NA|<NA>|NULL|null|NaN|nan|None|\\N)$"
_RESPELLED = rf"{_NO_ID}|[^\x00-\x7f]"
_DURATION = r"^(?:(?P<d>-?\d+) days?,? \+?)?(?P<h>\d+):(?P<m>[0-5]\d):(?P<s>[0-5]\d(?:\.\d+)?)$"
_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_MOST_IN_ONE_ARRAY = 2**31 - 1  # bytes of text with 32-bit offsets
_AS_PYTHON = methodcaller("as_py")
_SPACERS = r" '\x{a0}\x{202f}\x{2019}"


@dataclass
class Cells:
    """``columns`` and ``header`` give each part's cells and name; ``row`` (rows,) numbers them.

    ``faults`` says what a strict reading rejects, and ``dropped`` counts the rows lost to it.
    """

    columns: dict[str, Column]
    row: Ints
    account: str
    header: dict[str, str]
    delimiter: str | None = None
    faults: list[str] = field(default_factory=list)
    dropped: int = 0

    def text(self, part: str) -> Column:
        """The column as text, with "" for a missing cell."""
        cells = self.columns[part]
        if not (pa.types.is_integer(cells.type) or "string" in str(cells.type)):
            cells = _spelled(cells)
        if cells.type != pa.string() or cells.nbytes >= _MOST_IN_ONE_ARRAY:
            cells = cells.cast(pa.large_string())
        return cells.fill_null("") if cells.null_count else cells

    def users(self) -> Column:
        """The ids as text, each in one spelling, with "" for the usual marks of a missing one."""
        text = self.text("user")
        if pa.types.is_integer(self.columns["user"].type) or not like(text, _RESPELLED).any():
            return text
        return pc.utf8_normalize(pc.replace_substring_regex(text, _NO_ID, r"\1"), "NFC")

    def numbers(self, part: str) -> Floats:
        """(rows,) the column as numbers, with NaN for a cell that is missing or at fault.

        A duration is in seconds.
        """
        kind = self.columns[part].type
        if pa.types.is_duration(kind):
            return to_floats(self.columns[part].cast(pa.int64())) / _PER_SECOND[kind.unit]
        if pa.types.is_float32(kind):  # 0.1 must not fall below an edge or a range's end at 0.1
            return to_floats(self.columns[part].cast(pa.string()))
        if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
            return to_floats(self.columns[part])
        text = self.text(part)
        if self.delimiter != ";":
            with suppress(pa.ArrowInvalid):  # Plain numbers read the same either way, but faster.
                return _floats(text, ~blank(text))
        codes, spellings = encoded(text)
        numbers, unreadable, ambiguous = _parse(spellings, self.delimiter, part)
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
            cell = guarded_text(self.columns[part][rows[0]])
            shown = cell and f" {cell[:SHOWN_CHARS]!r}"
            more = f" and {len(rows) - 1:,} more" if len(rows) > 1 else ""
            name = "--by cell" if part == "by" else part.removesuffix("_column")
            self.faults.append(f"row {self.row[rows[0]]:,}{more}: the {name}{shown} {complaint}")


def _spelled(cells: Column) -> Column:
    """Each distinct cell goes through `item_text`, but for whole numbers, which are many as ids."""
    if pa.types.is_null(cells.type):
        return cells
    if not pa.types.is_floating(cells.type):
        return _each_distinct(cells, _AS_PYTHON)
    width, cells = np.dtype(f"f{cells.type.byte_width}").type, cells.cast(pa.float64())
    round_ = pc.and_(pc.equal(pc.floor(cells), cells), pc.less(pc.abs(cells), 2.0**63))
    rest = _each_distinct(pc.if_else(round_, None, cells), lambda cell: width(cell.as_py()))
    return pc.if_else(round_, cells.cast(pa.int64(), safe=False).cast(rest.type), rest)


def _each_distinct(cells: Column, read: Callable[[Any], object]) -> Column:
    codes = whole(cells).dictionary_encode()
    texts = [guarded_text(cell, read) for cell in codes.dictionary]
    return pa.array(texts, pa.large_string()).take(codes.indices)


def guarded_text(cell: Any, read: Callable[[Any], object] = _AS_PYTHON) -> str:
    """A cell that Python cannot hold, such as a date in the year 10,000, is missing."""
    try:
        return item_text(read(cell))
    except (OverflowError, ValueError):
        return ""


def _parse(text: Column, delimiter: str | None, part: str) -> tuple[Floats, Bools, Bools]:
    """The numbers, which cells are unreadable, and which could be read in two ways."""
    text = pc.utf8_trim_whitespace(text)
    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    # One gap turns a frame's booleans into objects, which must read as the booleans did.
    for word, digit in ("true", "1"), ("false", "0"):
        text = pc.replace_substring_regex(text, f"(?i)^{word}$", digit)
    point, comma = _marked(text, ".", ","), _marked(text, ",", ".")
    by_point, by_comma = ~np.isnan(point), ~np.isnan(comma)
    numbers = np.where(by_point, point, comma)
    two_readings = by_point & by_comma & (point != comma)  # Such as 1,234 and 1.234.
    with_comma = two_readings & like(text, ",")
    points, commas = (by_point & ~by_comma).any(), (by_comma & ~by_point).any()
    if part == "count":  # Counts are whole, so the mark is for thousands.
        numbers = np.where(two_readings & (delimiter == ";"), np.fmax(point, comma), numbers)
        ambiguous = np.zeros(len(text), bool)
    elif delimiter == ";":
        numbers = np.where(with_comma, comma, numbers)
        ambiguous = with_comma if points and not commas else two_readings & ~with_comma
    else:
        numbers = np.where(with_comma, np.nan, numbers)
        ambiguous = two_readings if commas else with_comma
    if (timed := like(text, _DURATION)).any():
        fields = pc.extract_regex(select(text, timed), _DURATION)
        each = {
            unit: _floats(field := pc.struct_field(fields, unit), ~blank(field))
            for unit in _SECONDS
        }
        numbers[timed] = np.nansum([each[unit] * _SECONDS[unit] for unit in each], axis=0)
    return numbers, ~(by_point | by_comma | timed | like(text, _NO_NUMBER)), ambiguous


def _marked(text: Column, decimal: str, thousands: str) -> Floats:
    """The numbers under one convention for the marks, and NaN for cells that break it."""
    mark = f"[{thousands}{_SPACERS}]"
    grouped = like(text, rf"^[+-]?[1-9]\d?\d?({mark}\d\d\d)+([{decimal}]\d*)?$")
    bare = pc.replace_substring(pc.replace_substring_regex(text, mark, ""), decimal, ".")
    return np.where(grouped | ~like(text, mark), _floats(bare, like(bare, _NUMBER)), np.nan)


def _floats(text: Column, plain: Bools) -> Floats:
    numbers = np.full(len(text), np.nan)
    numbers[plain] = to_floats(select(text, plain))
    return numbers
