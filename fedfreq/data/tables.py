"""Read a file or a data frame into rows of integer codes."""

import re
from dataclasses import dataclass
from itertools import chain
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from fedfreq.arrays import Bools, Floats, Ints, Words
from fedfreq.data.columns import Columns
from fedfreq.data.files import read_bytes
from fedfreq.errors import InputError
from fedfreq.users import BATCH, MAX_USERS

if TYPE_CHECKING:
    from fedfreq.data.cells import Cells

__all__ = ["Columns", "Groups", "Table", "read_table"]

MAX_COUNT = 10**12
MAX_TOTAL = 10**15


@dataclass(frozen=True, eq=False)
class Groups:
    """``of`` (users,) gives each user's position in ``names``, which has 2 before 10."""

    names: tuple[str, ...]
    of: Ints


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Rows as codes. Items are in sorted order, and users in the order of their keys.

    names:       the distinct items
    key:         (users,) a hash of the user's id, or the row's number when rows are users
    user, item:  (rows,) positions in ``key`` and in ``names``
    value:       (rows,) NaN where missing, or None without a value column
    count:       (users,) how many users each stands for, or None without a count column
    single_item: whether each row is a user, by the layout and not by the content
    account:     how the table was read
    faults:      what a strict reading would have rejected
    dropped:     the rows that a lenient reading left out
    """

    names: tuple[str, ...]
    key: Words
    user: Ints
    item: Ints
    value: Floats | None = None
    count: Ints | None = None
    node_groups: Groups | None = None
    round_groups: Groups | None = None
    single_item: bool = False
    account: str = ""
    faults: tuple[str, ...] = ()
    dropped: int = 0

    @property
    def has_values(self) -> bool:
        return self.value is not None

    def __len__(self) -> int:
        return len(self.item)


def read_table(source: object, columns: Columns | None = None, *, lenient: bool = False) -> Table:
    """Read a local file (delimited text or Parquet, gzip too), a data frame or a dict of columns.

    A strict reading stops at a faulty row. A ``lenient`` one, for deployed nodes, drops and
    counts it, and accepts a table with no rows: only the header and ``columns`` can stop it.
    """
    import pyarrow as pa

    try:
        table = _table(_read_cells(source, columns or Columns(), lenient), lenient)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read the table: {' '.join(str(error).split())[:200]}") from None
    finally:
        pa.default_memory_pool().release_unused()
    if table.faults and not lenient:
        raise InputError(table.faults[0])
    return table


def _read_cells(source: object, columns: Columns, lenient: bool) -> "Cells":
    from fedfreq.data.delimited import read_delimited
    from fedfreq.data.frames import read_frame, read_parquet

    if not isinstance(source, str | PathLike):
        return read_frame(source, columns)
    data = read_bytes(source)
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        return read_parquet(data, columns)
    return read_delimited(data, columns, columns.locate, lenient=lenient)


def _table(cells: "Cells", lenient: bool) -> Table:
    from fedfreq.data.cells import encoded

    keep = np.ones(len(cells.row), bool)
    ids = {}
    for part in [part for part in cells.columns if part not in ("value", "count")]:
        codes, distinct = ids[part] = encoded(cells.text(part))
        blank = codes == distinct.index("").as_py()
        cells.fault(part, blank, "is blank: fill it in or remove the row")
        keep &= ~blank
    value = cells.numbers("value") if "value" in cells.columns else None
    count = None
    if "count" in cells.columns:
        count, usable = _counts(cells, MAX_USERS if lenient else MAX_COUNT)
        keep &= usable
    dropped = cells.dropped + int((~keep).sum())

    item, used = _compact(ids["item"][0][keep], len(ids["item"][1]))
    names = ids["item"][1].filter(used).to_pylist()
    order = np.array(sorted(range(len(names)), key=names.__getitem__), np.int64)
    item = _inverse(order)[item]
    if count is not None:  # An item that nobody holds keeps its name, but needs no row.
        item, keep = item[count[keep] > 0], keep & (count > 0)
    if not keep.any():
        cells.faults.append("the table has no rows of data")

    if "user" in ids:
        user, used = _compact(ids["user"][0][keep], len(ids["user"][1]))
        texts = ids.pop("user")[1].filter(used).cast("large_binary")
        batches = (texts[at : at + BATCH].to_pylist() for at in range(0, len(texts), BATCH))
        key = np.fromiter(map(xxhash.xxh3_64_intdigest, chain.from_iterable(batches)), np.uint64)
        by_key = key.argsort()
        key, user = key[by_key], _inverse(by_key)[user]
    else:
        key, user = cells.row[keep].astype(np.uint64), np.arange(len(item))

    def groups(part: str) -> Groups | None:
        if part not in ids:
            return None
        codes, used = _compact(ids[part][0][keep], len(ids[part][1]))
        labels = ids[part][1].filter(used).to_pylist()
        ranked = sorted(range(len(labels)), key=lambda at: _natural(labels[at]))
        codes = _inverse(np.array(ranked, np.int64))[codes]
        of = np.zeros(len(key), np.int64)
        of[user] = codes
        torn = np.zeros(len(keep), bool)
        torn[keep] = of[user] != codes
        cells.fault(part, torn, "differs from that in the user's other rows: a user has only one")
        return Groups(tuple(labels[at] for at in ranked), of)

    parts = [f"{part.replace('_', ' ')} {name!r}" for part, name in cells.header.items()]
    single_item = "user" not in cells.columns
    parts += ["each row a user"] if single_item and count is None else []
    return Table(
        names=tuple(names[at] for at in order.tolist()),
        key=key,
        user=user,
        item=item,
        value=None if value is None else value[keep],
        count=None if count is None else count[keep],
        node_groups=groups("node_column"),
        round_groups=groups("round_column"),
        single_item=single_item,
        account=f"{cells.account}; {', '.join(parts)}; {len(item):,} rows",
        faults=tuple(cells.faults),
        dropped=dropped,
    )


def _counts(cells: "Cells", most: int) -> tuple[Ints, Bools]:
    """(rows,) the counts, and which of them can be used."""
    count = cells.numbers("count")
    usable = (count >= 0) & (count <= most) & (count == np.floor(count))
    cells.fault("count", ~usable, f"is not a whole number from 0 to {most:,}")
    count = np.where(usable, count, 0)
    if count.sum() > MAX_TOTAL:
        cells.faults.append(f"the counts add up to more than {MAX_TOTAL:,}")
    return count.astype(np.int64), usable


def _compact(codes: Ints, size: int) -> tuple[Ints, Bools]:
    """Renumber codes below ``size`` without gaps, and say which (size,) of them occur."""
    used = np.zeros(size, bool)
    used[codes] = True
    return codes if used.all() else (np.cumsum(used) - 1)[codes], used


def _inverse(order: Ints) -> Ints:
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order))
    return rank


def _natural(label: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(30), label), label
