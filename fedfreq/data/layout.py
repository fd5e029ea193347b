"""Delimited text: where its header is and what separates its columns.

Libraries sniff these from the rows of data, which would let one user decide how a node reads the
others. Here the header alone decides, and it is found by the names of its columns.
"""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedfreq.data.columns import SHOWN_CHARS, Columns, fold
from fedfreq.errors import InputError

_DELIMITERS = (",", ";", "\t", "::", "|")
_STAND_IN = "\x1f"  # The parsers take one-byte delimiters only.
_MAX_COLUMNS = 100_000  # A mistyped column number must not exhaust a node's memory.


@dataclass(frozen=True)
class TextLayout:
    """The table starts after ``skip`` lines. With no header, its columns are named by number."""

    delimiter: str
    skip: int
    names: list[str]
    headed: bool


def find_layout(lines: list[str], columns: Columns, *, lenient: bool) -> TextLayout:
    """The layout of a file that starts with ``lines``."""
    given = "\t" if columns.delimiter in ("tab", r"\t") else columns.delimiter
    if given and re.search('["\r\n]', given):
        raise InputError("--delimiter cannot hold a quote or a line break")
    if columns.numbers and lenient:
        # With no header, the first line is some user's data, which must not decide anything.
        if not given or columns.user is None:
            raise InputError("for a file with no header, a node needs both --delimiter and --user")
        return _numbered(given, min(max(1, *columns.numbers), _MAX_COLUMNS))
    if not any(map(str.strip, lines)):
        raise InputError("the file is empty")
    find = _without_header if columns.numbers else _with_header
    return find(lines, columns, [given] if given else _DELIMITERS)


def _with_header(lines: list[str], columns: Columns, delimiters: Sequence[str]) -> TextLayout:
    """Find the header by its names. No later line affects the result."""
    item_names = {"item", "key"} if columns.item is None else {fold(columns.item)}
    item_names = columns.names if columns.pooled else item_names
    widest = TextLayout(delimiters[0], 0, [], headed=True)
    for at, line in enumerate(lines):
        readings = [TextLayout(mark, at, _unpadded(split(line, mark)), True) for mark in delimiters]
        for layout in readings:
            known = columns.names.intersection(map(fold, layout.names))
            # Data can hold the word "key", so one name alone counts only below narrower titles.
            if known & item_names and (len(known) > 1 or len(layout.names) > len(widest.names)):
                return layout
        widest = max(widest, *readings, key=lambda layout: len(layout.names))
    return widest  # The likeliest header, for the message about what it lacks.


def _without_header(lines: list[str], columns: Columns, delimiters: Sequence[str]) -> TextLayout:
    filled = list(filter(str.strip, lines))
    widths = {mark: [len(split(line, mark)) for line in filled] for mark in delimiters}
    fitting = [mark for mark in delimiters if widths[mark][0] >= max(2, *columns.numbers)]
    steady = [mark for mark in fitting if len(set(widths[mark])) == 1]
    if len(steady) > 1:
        raise InputError(
            f"{steady[0]!r} and {steady[1]!r} could each separate the columns: give --delimiter"
        )
    if not fitting and max(columns.numbers) > 1:
        raise InputError(
            f"the first row, {filled[0].strip()[:SHOWN_CHARS]!r}, has no column "
            f"{max(columns.numbers)}: remove any title, or give the right number or --delimiter"
        )
    delimiter = (steady or fitting or delimiters)[0]
    if len(Columns().names.intersection(map(fold, split(filled[0], delimiter)))) > 1:
        raise InputError("the file has a header, so give its columns by name, not by number")
    return _numbered(delimiter, widths[delimiter][0])


def _numbered(delimiter: str, width: int) -> TextLayout:
    return TextLayout(delimiter, 0, [str(at + 1) for at in range(width)], headed=False)


def _unpadded(cells: list[str]) -> list[str]:
    while cells and not cells[-1]:
        cells.pop()
    return cells


def one_byte(delimiter: str) -> str:
    return delimiter if len(delimiter.encode()) == 1 else _STAND_IN


def split(row: str, delimiter: str) -> list[str]:
    """One row's cells, without their outer spaces."""
    mark = one_byte(delimiter)
    row = row.rstrip("\n").replace(delimiter, mark)
    try:
        cells = next(csv.reader([requoted(row.encode(), mark.encode()).decode()], delimiter=mark))
    except csv.Error:  # A cell past the csv module's size limit.
        cells = row.split(mark)
    return [cell.replace(mark, delimiter).strip() for cell in cells]


def well_quoted(text: bytes, mark: bytes) -> bool:
    """Whether `requoted` would change nothing. This takes a fraction of its time."""
    if b'"' not in text:
        return True
    raw = np.frombuffer(text, np.uint8)
    quotes, border = np.flatnonzero(raw == ord('"')), np.zeros(256, bool)
    border[list(b'"\n' + mark)] = True
    # At either end of the text, a quote is its own neighbour.
    before, after = raw.take(quotes[::2] - 1, mode="clip"), raw.take(quotes[1::2] + 1, mode="clip")
    return len(before) == len(after) and bool(border[before].all() and border[after].all())


def requoted(text: bytes, mark: bytes) -> bytes:
    """Make each stray quote an ordinary character, lest it swallow the rows after it."""
    if b'"' not in text:
        return text
    inner, quoted = rb"[^\n%s]" % re.escape(mark), rb'"[^"]*+(?:""[^"]*+)*"'
    pad = b"" if mark == b" " else b" *+"
    # The bound keeps the matcher's stack small; the loop carries on from where it stops.
    regular = re.compile(rb'[^"]*+(?:(?<!%s)%s(?!%s)[^"]*+){0,4096}' % (inner, quoted, inner))
    irregular = re.compile(rb"%s(%s)%s(?!%s)|%s*" % (pad, quoted, pad, inner, inner))
    pieces: list[bytes] = []
    at = 0
    while (run := regular.match(text, at)) and run.end() < len(text):
        start = max(text.rfind(b"\n", at, run.end()), text.rfind(mark, at, run.end())) + 1
        cell = irregular.match(text, start)
        assert cell
        pieces += text[at:start], cell[1] or b'"%s"' % cell[0].replace(b'"', b'""')
        at = cell.end()
    return b"".join([*pieces, text[at:]])
