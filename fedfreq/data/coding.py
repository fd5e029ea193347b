"""Turn a table's cells into integer codes, in an order that does not depend on the rows' order."""

import re
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from fedfreq.arrays import Bools, Floats, Ints, Words
from fedfreq.breakdown import Breakdown
from fedfreq.data.arrow import Column, blank, encoded, select, taken
from fedfreq.data.cells import Cells, guarded_text
from fedfreq.data.grouping import groups_of_rows, groups_of_users
from fedfreq.data.rows import Groups, Table
from fedfreq.domain import ALL
from fedfreq.users import BATCH, MAX_USERS

MAX_COUNT, MAX_TOTAL = 10**12, 10**15  # Below 2^53, so that counts and sums are exact as floats.
_SORT_DIGITS = 30  # Numbers in names are padded to this length, so that 2 sorts before 10.
_TOTAL_TOLERANCE = 1e-9  # Relative: a spreadsheet's total differs from ours only by rounding.


def to_table(cells: Cells, lenient: bool, by: Breakdown | None, ordered: bool) -> Table:
    """Faulty rows are left out, and the table's ``faults`` say why."""
    # A row with a user and no item still shows that the user is there.
    present = np.ones(len(cells.row), bool)
    keep = present.copy()
    if "item" not in cells.columns:
        cells.columns["item"] = pa.nulls(len(present), pa.large_string()).fill_null(ALL)
    named = (part for part in cells.columns if part not in ("value", "count", "by"))
    ids = {part: cells.users() if part == "user" else cells.text(part) for part in named}
    for part, text in ids.items():
        missing = blank(text)
        if not (by and part == "item"):  # a group's size counts its users who hold nothing
            cells.fault(part, missing, "is blank: fill it in or remove the row")
        keep &= ~missing
        present &= ~missing | (part == "item")
    value = cells.numbers("value") if "value" in cells.columns else None
    count = None
    if "count" in cells.columns:
        count, usable = _counts(cells, MAX_USERS if lenient else MAX_COUNT)
        keep &= usable
        present &= count > 0
    dropped = cells.dropped + int((~keep).sum())

    single_item = "user" not in ids
    item, names = (_ranked if ordered else _coded)(select(ids["item"], keep))
    if count is not None:  # An item that nobody holds keeps its name, but needs no row.
        item, keep = item[count[keep] > 0], keep & (count > 0)
    if single_item and len(item) > 2:
        _check_total(cells, value if count is None else count)
    if not len(item):
        cells.faults.append("the table has no rows of data")
    row_group = groups_of_rows(cells, by) if by else None
    if single_item:
        keys = (
            _content_keys(ids["item"], value, count, row_group)
            if lenient
            else cells.row.view(np.uint64)
        )
        key = _kept(keys, present)
        user = np.arange(len(key))
    else:
        key, user = _numbered(select(ids["user"], present))
    group = None if row_group is None else groups_of_users(row_group[present], user, len(key))
    user = _kept(user, _kept(keep, present))

    def groups(part: str) -> Groups | None:
        if part not in ids:
            return None
        codes, group_names = _ranked(select(ids[part], keep), _natural)
        of = np.zeros(len(key), np.int64)
        of[user] = codes
        clash = np.zeros(len(keep), bool)
        clash[keep] = of[user] != codes
        cells.fault(part, clash, "differs from that in the user's other rows: a user has only one")
        return Groups(group_names, of)

    parts = [f"{part.replace('_', ' ')} {name!r}" for part, name in cells.header.items()]
    parts += ["each row a user"] if single_item and count is None else []
    return Table(
        names=names,
        key=key,
        user=user,
        item=item,
        value=None if value is None else _kept(value, keep),
        count=None if count is None else count[present],
        node_groups=groups("node_column"),
        round_groups=groups("round_column"),
        single_item=single_item,
        account=f"{cells.account}; {', '.join(parts)}; {len(item):,} rows",
        faults=tuple(cells.faults),
        dropped=dropped,
        group=group,
    )


def _kept(column: NDArray[Any], keep: Bools) -> NDArray[Any]:
    return column if keep.all() else column[keep]


def _numbered(ids: Column) -> tuple[Words, Ints]:
    """The (users,) keys in order, and the (rows,) users.

    Hashes are the leanest way to number users, but someone can choose an id with another's hash.
    Adding that person would change more than their own contribution, so the text has the last word.
    """
    keys, user = np.unique(_hashes(ids), return_inverse=True)
    last_row = np.empty(len(keys), np.int64)
    last_row[user] = np.arange(len(user))
    if len(keys) == len(user) or ids.equals(taken(ids, last_row[user])):
        return keys, user
    codes, distinct = encoded(ids)
    order = (keys := _hashes(distinct)).argsort()
    return keys[order], _ranks(order).take(codes)


def _ranks(order: Ints) -> Ints:
    rank = np.empty(len(order), np.int64)
    rank[order] = np.arange(len(order))
    return rank


def _hashes(text: Column) -> Words:
    raw = text.cast("large_binary")
    batches = (raw[at : at + BATCH].to_pylist() for at in range(0, len(raw), BATCH))
    hashes = map(xxhash.xxh3_64_intdigest, chain.from_iterable(batches))
    return np.fromiter(hashes, np.uint64, len(raw))


def _content_keys(item: Column, *numbers: Ints | Floats | None) -> Words:
    """Keys for rows with no id. Reordering or adding rows only swaps keys among identical rows."""
    odd = np.uint64(0x9E3779B97F4A7C15)
    keys = _hashes(item)
    for column in numbers:
        if column is not None:
            keys = keys * odd + column.view(np.uint64)
    order = keys.argsort()
    ordered = keys[order]
    repeat = np.arange(len(keys)) - np.searchsorted(ordered, ordered)
    keys[order] = ordered * odd + repeat.astype(np.uint64)
    return keys


def _coded(text: Column) -> tuple[Ints, tuple[str, ...]]:
    codes, distinct = encoded(text)
    return codes.astype(np.int64), tuple(distinct.to_pylist())


def _ranked(
    text: Column, sort_key: Callable[[str], str] | None = None
) -> tuple[Ints, tuple[str, ...]]:
    """Each cell's position among the distinct cells, and those in order."""
    codes, distinct = encoded(text)
    keys = pa.array(list(map(sort_key, distinct.to_pylist())), text.type) if sort_key else distinct
    order = pc.sort_indices(keys)
    rank = _ranks(np.from_dlpack(order).astype(np.int64))
    return rank.take(codes), tuple(distinct.take(order).to_pylist())


def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(_SORT_DIGITS), name) + "\0" + name


def _counts(cells: Cells, most: int) -> tuple[Ints, Bools]:
    """(rows,) the counts, and which of them can be used."""
    count = cells.numbers("count")
    usable = (count >= 0) & (count <= most) & (count == np.floor(count))
    cells.fault("count", ~usable, f"is not a whole number from 0 to {most:,}")
    count = np.where(usable, count, 0)
    if count.sum() > MAX_TOTAL:
        cells.faults.append(f"the counts add up to more than {MAX_TOTAL:,}")
    return count.astype(np.int64), usable


def _check_total(cells: Cells, numbers: Ints | Floats | None) -> None:
    """A spreadsheet's last row often sums the others, and would count everyone twice."""
    name = guarded_text(cells.columns["item"][-1])
    if numbers is not None and re.match(r"(?i)(grand )?(total|sum|all)\b", name):
        with np.errstate(all="ignore"):
            total = np.isclose(np.nansum(numbers[:-1]), numbers[-1], rtol=_TOTAL_TOLERANCE, atol=0)
        last = np.arange(len(cells.row)) == len(cells.row) - 1
        cells.fault("item", last & total, "is the sum of the rows above it: remove the row")
