"""Delimited text: where its header is, what separates its columns, and its cells."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedfreq.data.cells import Cells, to_bools
from fedfreq.data.columns import Columns, fold
from fedfreq.data.files import plain_text
from fedfreq.errors import InputError

_DELIMITERS = (",", ";", "\t", "::", "|")
_STAND_IN = "\x1f"  # The parsers take one-byte delimiters only.
_HEAD_LINES = 100
_BLOCK_BYTES = 1 << 28

Locate = Callable[[Sequence[str]], dict[str, int]]


@dataclass(frozen=True)
class _Layout:
    """The table starts after ``skip`` lines. With no header, its columns are named by number."""

    delimiter: str
    skip: int
    names: list[str]
    headed: bool


def read_delimited(data: bytes, columns: Columns, locate: Locate, *, lenient: bool) -> Cells:
    """The cells of the columns that ``locate`` picks from the header, without outer spaces."""
    faults: list[str] = []
    data = plain_text(data, faults)
    if faults and not lenient:
        raise InputError(faults[0])
    lines = [line.decode() for line in islice(io.BytesIO(data), _HEAD_LINES)]
    given = "\t" if columns.delimiter in ("tab", r"\t") else columns.delimiter
    if given and re.search('["\r\n]', given):
        raise InputError("--delimiter cannot hold a quote or a line break")
    if columns.numbers and lenient:
        layout = _fixed_layout(lines, columns, given)
    elif data.isspace():
        raise InputError("the file is empty")
    elif columns.numbers:
        layout = _numbered_layout(lines, columns, [given] if given else _DELIMITERS)
    else:
        layout = _named_layout(lines, columns, [given] if given else _DELIMITERS)
    found = locate(layout.names)
    body = data[len("".join(lines[: layout.skip]).encode()) :] if layout.skip else data
    del data
    cells = _cells(body, layout, found, any_width=lenient and not layout.headed)
    cells.faults[:0] = faults
    return cells


def _named_layout(lines: list[str], columns: Columns, delimiters: Sequence[str]) -> _Layout:
    """Find the header by its names. No line after it has a say."""
    wanted = columns.names
    splits = [[_split(line, mark) for mark in delimiters] for line in lines]
    filled = [at for at, line in enumerate(lines) if line.strip(" \t\n,;")] or [0]
    for at in filled:
        for which, names in enumerate(splits[at]):
            known = wanted & set(map(fold, names))
            # Data can hold a word such as "key", so one name alone proves less than two.
            widest = max((len(split[which]) for split in splits[:at]), default=0)
            if len(known) > 1 or (known and len(names) > max(widest, 1)):
                return _Layout(delimiters[which], at, names, headed=True)
    names = max(splits[filled[0]], key=len)
    return _Layout(delimiters[splits[filled[0]].index(names)], filled[0], names, headed=True)


def _numbered_layout(lines: list[str], columns: Columns, delimiters: Sequence[str]) -> _Layout:
    filled = [line for line in lines if line.strip()] or lines
    widths = {mark: [len(_split(line, mark, trim=False)) for line in filled] for mark in delimiters}
    fitting = [mark for mark in delimiters if widths[mark][0] >= max(2, *columns.numbers)]
    steady = [mark for mark in fitting if len(set(widths[mark])) == 1]
    if len(steady) > 1:
        raise InputError(
            f"{steady[0]!r} and {steady[1]!r} could each separate the columns: give --delimiter"
        )
    delimiter = (steady or fitting or [max(delimiters, key=lambda mark: widths[mark][0])])[0]
    first = [fold(cell) for cell in _split(filled[0], delimiter)]
    if len({"user", "item", "key", "value", "count"}.intersection(first)) > 1:
        raise InputError("the file has a header, so give its columns by name, not by number")
    names = [str(number + 1) for number in range(widths[delimiter][0])]
    return _Layout(delimiter, 0, names, headed=False)


def _fixed_layout(lines: list[str], columns: Columns, delimiter: str | None) -> _Layout:
    """With no header, the first line is some user's data, which must not decide anything."""
    if not delimiter or columns.user is None:
        raise InputError("for a file with no header, a node needs both --delimiter and --user")
    # This width only says which rows take the fast path.
    width = max(len(_split(lines[0], delimiter, trim=False)), *columns.numbers)
    return _Layout(delimiter, 0, [str(number + 1) for number in range(min(width, 10_000))], False)


def _split(line: str, delimiter: str, *, trim: bool = True) -> list[str]:
    """One row's cells; with ``trim``, less the blank ones at its end."""
    mark = _one_byte(delimiter)
    text = _requoted(line.rstrip("\n").replace(delimiter, mark).encode() + b"\n", mark.encode())
    try:
        cells = next(csv.reader([text.decode()], delimiter=mark))
    except csv.Error:  # A cell past the csv module's size limit.
        cells = line.split(delimiter)
    cells = [cell.replace(mark, delimiter).strip() for cell in cells]
    while trim and cells and not cells[-1]:
        cells.pop()
    return cells


def _one_byte(delimiter: str) -> str:
    return delimiter if len(delimiter.encode()) == 1 else _STAND_IN


def _requoted(text: bytes, mark: bytes) -> bytes:
    """Make each stray quote an ordinary character, lest it swallow the rows after it."""
    if b'"' not in text:
        return text
    inner, quoted = rb"[^\n%s]" % re.escape(mark), rb'"[^"]*+(?:""[^"]*+)*+"'
    pad = b"" if mark == b" " else b" *+"
    regular = re.compile(rb'[^"]*+(?:(?<!%s)%s(?!%s)[^"]*+)*+' % (inner, quoted, inner))
    irregular = re.compile(rb"%s(%s)%s(?!%s)|%s*" % (pad, quoted, pad, inner, inner))
    pieces, at = [], 0
    while (run := regular.match(text, at)) and run.end() < len(text):
        start = max(text.rfind(b"\n", at, run.end()), text.rfind(mark, at, run.end())) + 1
        cell = irregular.match(text, start)
        assert cell
        pieces += text[at:start], cell[1] or b'"%s"' % cell[0].replace(b'"', b'""')
        at = cell.end()
    return b"".join([*pieces, text[at:]])


def _cells(body: bytes, layout: _Layout, found: dict[str, int], *, any_width: bool) -> Cells:
    delimiter, mark, width = layout.delimiter, _one_byte(layout.delimiter), len(layout.names)
    if mark != delimiter:
        body = body.replace(delimiter.encode(), mark.encode())
    ragged: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        ragged[row.number] = row.text
        return "skip"

    names = list(map(str, range(width)))
    body = _requoted(body, mark.encode())
    table = pa.csv.read_csv(
        pa.BufferReader(body),
        pa.csv.ReadOptions(
            use_threads=False, block_size=min(len(body) + 1, _BLOCK_BYTES), column_names=names
        ),
        pa.csv.ParseOptions(
            delimiter=mark,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    )
    row = np.delete(np.arange(1, len(table) + len(ragged) + 1), [at - 1 for at in ragged])

    mended, wrong = {}, {}
    for at, text in ragged.items():
        texts = _split(text, mark, trim=False)
        fits = len(texts) > width and not any(texts[width:])
        if fits or not any(texts) or (any_width and len(texts) > max(found.values())):
            mended[at] = dict(zip(names, texts + [""] * width, strict=False))
        else:
            wrong[at] = len(texts)
    if mended:
        row = np.concatenate([row, list(mended)])
        rows = pa.Table.from_pylist(list(mended.values()), table.schema)
        table, row = pa.concat_tables([table, rows]).take(row.argsort()), np.sort(row)

    # Blank rows and the header, which joined files repeat, hold no data.
    blank, header = np.ones(len(row), bool), np.full(len(row), layout.headed and width > 1)
    for name, column in zip(layout.names, table.columns, strict=True):
        if blank.any() or header.any():
            column = pc.utf8_trim_whitespace(column)
            blank &= ~to_bools(pc.binary_length(column).cast(pa.bool_()))
            header &= to_bools(pc.equal(column, name))
    keep = ~(blank | header) & (row > layout.headed)
    chosen = {part: pc.utf8_trim_whitespace(table[at].filter(keep)) for part, at in found.items()}
    if mark != delimiter:
        chosen = {part: pc.replace_substring(chosen[part], mark, delimiter) for part in chosen}

    account = f"text separated by {delimiter!r}, "
    account += f"header on line {layout.skip + 1}" if layout.headed else "no header"
    cells = Cells(chosen, row[keep] + layout.skip, account, delimiter, dropped=len(wrong))
    cells.header = {part: layout.names[at] for part, at in found.items()}
    for at, size in islice(wrong.items(), 1):
        more = f" (and {len(wrong) - 1:,} more)" if len(wrong) > 1 else ""
        cells.faults.append(
            f"row {at + layout.skip:,}{more}: {size} cells instead of {width}: mend the row, "
            f"put quotes round cells that hold {delimiter!r}, or give the right --delimiter"
        )
    if b'"' in body:
        rows_within = f"(?s){re.escape(delimiter)}.*\n|\n.*{re.escape(delimiter)}"
        for part, column in chosen.items():
            swallowed = to_bools(pc.match_substring_regex(column, rows_within))
            cells.fault(part, swallowed, "runs over several rows: remove its stray quotes")
    return cells
