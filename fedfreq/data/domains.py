"""Read what is public about a query: the list of possible items, and the groups."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedfreq.breakdown import Breakdown
from fedfreq.data import builtin
from fedfreq.data.columns import Columns, fold
from fedfreq.data.files import (
    JSON_LINES,
    WORKBOOKS,
    FilePath,
    in_lines,
    is_utf8,
    likely_encoding,
    plain_text,
    read_file,
)
from fedfreq.data.tables import read_cells, reading
from fedfreq.domain import DISCOVER, FREQUENCY, FROM_DATA, Domain
from fedfreq.errors import InputError, quoted
from fedfreq.option import entries, number_entries
from fedfreq.options import Options
from fedfreq.statistic import statistic_of

_BINARY = (".parquet", *WORKBOOKS)
_TEXT_TABLES = (".csv", ".tsv", *JSON_LINES)
_HEADER = re.compile(r'(?i)\s*"?(item|key)"?\s*[\t,;]')  # Excel saves a table as .txt too


def breakdown_of(options: Options) -> Breakdown | None:
    """Groups with no comma name a file, if there is one or the text looks like a path."""
    if not options.by:
        return None
    if options.edges:
        return Breakdown(options.by, edges=number_entries("edges", options.edges))
    text = options.groups or ""
    if "," not in text and (os.path.isfile(text) or text.lower().endswith((".txt", ".csv"))):  # noqa: PTH113
        return Breakdown(options.by, _read_list(text, None, options.encoding, "--groups").items)
    return Breakdown(options.by, entries(text))


def asked(domain: Domain, options: Options) -> Domain:
    """The domain, with what the options ask about it. A question that is too large fails here."""
    statistic, breakdown = options.statistic or FREQUENCY, domain.breakdown or breakdown_of(options)
    if (statistic, breakdown, options.pooled) != (
        domain.statistic,
        domain.breakdown,
        domain.pooled,
    ):
        domain = replace(domain, statistic=statistic, breakdown=breakdown, pooled=options.pooled)
    statistic_of(domain).check(domain)
    return domain


def read_domain(
    source: FilePath,
    value_range: tuple[float, float] | None = None,
    *,
    keys: int | None = None,
    encoding: str | None = None,
) -> Domain:
    """Read a built-in data set's domain, a file of one item a line, or a table with a header.

    A table has a column ``item``, and may have ``low`` and ``high``; an item with no range of its
    own takes ``value_range``. ``keys`` sizes the domain of a synthetic set. ``encoding`` is the
    data's, so it applies only to a list that is not UTF-8.
    """
    if source == DISCOVER:
        return Domain.unlisted(value_range)
    if source == FROM_DATA:
        raise InputError("--domain data is for simulations: give a file, or discover")
    if isinstance(source, str) and source in builtin.NAMES:
        domain = builtin.domain(source, keys)
        return domain if value_range is None else Domain.of(domain.items, value_range)
    return _read_list(source, value_range, encoding, "--domain")


def _read_list(
    source: FilePath, value_range: tuple[float, float] | None, encoding: str | None, option: str
) -> Domain:
    data, suffix = (b"", ".parquet") if os.path.isdir(source) else read_file(source)  # noqa: PTH112
    try:
        if suffix in _BINARY or data.startswith(b"PAR1"):
            return _from_table(source, None, value_range)
        faults: list[str] = []
        encoding = None if is_utf8(data) else encoding or likely_encoding(data)
        lines = in_lines(plain_text(data, faults, encoding)).decode().split("\n")
        if faults:
            raise InputError(faults[0])
        if suffix in _TEXT_TABLES or _HEADER.match(lines[0]):
            return _from_table(source, encoding, value_range)
        return Domain.of(filter(None, map(str.strip, lines)), value_range)
    except InputError as error:
        raise InputError(f"{option} {quoted(str(source))}: {error}") from None


def _from_table(
    source: FilePath, encoding: str | None, value_range: tuple[float, float] | None
) -> Domain:
    with reading():
        # These names only serve to find the header.
        cells = read_cells(
            source, Columns(value="low", count="high", encoding=encoding), _locate, False
        )
    items = cells.text("item").to_pylist()
    cells.fault("item", np.array([not item for item in items], bool), "is blank")
    if "low" not in cells.columns:
        ranges = np.full((len(items), 2), np.nan)
    else:
        ranges = np.stack([cells.numbers("low"), cells.numbers("high")], axis=1)
    unset = np.isnan(ranges).all(axis=1)
    if value_range is not None:
        ranges[unset] = value_range
    elif not unset.all():
        cells.fault("item", unset, "has no range: fill in low and high, or give --value-range")
    if cells.faults:
        raise InputError(cells.faults[0])
    return Domain.of(items, None if value_range is None and unset.all() else ranges)


def _locate(header: Sequence[str]) -> dict[str, int]:
    names = [fold(name) for name in header]
    if "item" not in names:
        names = ["item" if name == "key" else name for name in names]
    if names.count("item") != 1 or not names.count("low") == names.count("high") <= 1:
        raise InputError(
            "a table needs a header with item, and with both low and high or neither; "
            "a plain list, with no header, goes in a .txt file"
        )
    return {part: names.index(part) for part in ("item", "low", "high") if part in names}
