"""Read the public list of possible items."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedfreq.data import builtin
from fedfreq.data.columns import Columns, fold
from fedfreq.data.files import FilePath, plain_text, read_bytes
from fedfreq.domain import Domain
from fedfreq.errors import InputError


def read_domain(
    source: FilePath, value_range: tuple[float, float] | None = None, *, keys: int | None = None
) -> Domain:
    """Read a built-in data set's domain, a file of one item a line, or a .csv with a header.

    The .csv has a column ``item``, and may have ``low`` and ``high``; an item with no range of its
    own takes ``value_range``. ``keys`` sizes the domain of a synthetic set.
    """
    if isinstance(source, str) and source in builtin.NAMES:
        domain = builtin.domain(source, keys)
        return domain if value_range is None else Domain.of(domain.items, value_range)
    data = read_bytes(source)
    try:
        if Path(source).name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
            return _from_table(data, value_range)
        faults: list[str] = []
        lines = plain_text(data, faults).decode().split("\n")
        if faults:
            raise InputError(faults[0])
        return Domain.of(filter(None, map(str.strip, lines)), value_range)
    except InputError as error:
        raise InputError(f"--domain {str(source)!r}: {error}") from None


def _from_table(data: bytes, value_range: tuple[float, float] | None) -> Domain:
    from fedfreq.data.delimited import read_delimited

    # These names only serve to find the header.
    cells = read_delimited(data, Columns(value="low", count="high"), _locate, lenient=False)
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
            "a .csv domain needs a header with item, and with both low and high or neither; "
            "a plain list of items goes in a .txt file"
        )
    return {part: names.index(part) for part in ("item", "low", "high") if part in names}
