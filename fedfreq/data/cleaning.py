"""Turn a table's rows into users who hold distinct items of the domain, with scaled values."""

from dataclasses import dataclass

import numpy as np

from fedfreq.arrays import Bools, Ints
from fedfreq.data.columns import SHOWN_CHARS
from fedfreq.data.matching import distinct
from fedfreq.data.tables import Table
from fedfreq.domain import FREQUENCY, Domain
from fedfreq.errors import InputError
from fedfreq.users import Users

_EXAMPLES, _SEARCHED = 5, 4  # the latter allows for so many spellings of each listed item
_ROUNDING = 1e-12  # Of the range: a mean of values at its limit can round past it.


@dataclass(frozen=True)
class Cleaning:
    """What became of a table's rows. These are exact counts, so they never leave a node.

    rows:       all rows of data; each is kept, or is unreadable, outside, repeated or in no group
    unreadable: rows that a lenient reading dropped
    outside:    rows whose item is not in the domain
    folded:     rows whose item is in it only when case, accents and the like are ignored
    missing:    rows in the domain whose value is missing, unreadable or infinite
    repeated:   rows merged into an earlier one of the same user and item
    clipped:    kept pairs whose value was outside its range
    """

    rows: int = 0
    unreadable: int = 0
    outside: int = 0
    missing: int = 0
    repeated: int = 0
    clipped: int = 0
    folded: int = 0

    def notes(self) -> list[str]:
        """One line for each kind of change that was made."""
        counts = {
            "rows dropped as unreadable": self.unreadable,
            "rows dropped as outside the domain": self.outside,
            "rows matched although spelled otherwise": self.folded,
            "rows counted without a value": self.missing,
            "rows merged as repeats of a user and item": self.repeated,
            "values clipped to their range": self.clipped,
        }
        return [f"{change}: {count:,}" for change, count in counts.items() if count]


def to_users(table: Table, domain: Domain) -> tuple[Users, Cleaning]:
    """Every user of the table remains, even with no pairs. What a row holds is never an error.

    A user's rows of one item are merged, unless the domain's statistic reads the rows.
    """
    if domain.has_values and table.value is None:
        raise InputError(
            "the items have a range but the table has no values: name their column with --value"
        )
    users = len(table.key)
    names, place = None, np.zeros(len(table.names), np.int64)
    loose = np.zeros(len(place), bool)
    if not domain.listed:
        place, names = distinct(table.names)
    elif not domain.pooled:
        place, loose = domain.matcher.match(table.names)
    item, group = place.take(table.item, mode="clip"), table.group if domain.breakdown else None
    user, values = table.user, table.value if domain.has_values else None
    outside, strays, folded = np.zeros(users, np.int64), np.zeros(0, np.int64), 0
    if group is not None or loose.any() or (place < 0).any():
        asked = True if group is None else group[user] >= 0
        inside, stray = asked & (item >= 0), asked & (item < 0)
        strays = np.sort(user[stray] << 32 | table.item[stray])
        outside = np.bincount(strays[_firsts(strays)] >> 32, minlength=users)
        folded = int(np.count_nonzero(loose[table.item] & inside))
        user, item, values = user[inside], item[inside], None if values is None else values[inside]

    kept = len(item)
    if not table.single_item:  # or else the rows are in their users' order
        pair = user << 32 | item
        if values is None:
            pair.sort()
        else:
            order = pair.argsort()
            pair, values = pair[order], values[order]
            del order
        user, item = pair >> 32, pair & 0xFFFFFFFF
    missing = None if values is None or np.isfinite(values).all() else ~np.isfinite(values)
    valueless = 0 if missing is None else int(missing.sum())
    if values is not None and missing is not None:
        values = np.where(missing, 0, values)
    merging = domain.statistic == FREQUENCY and not table.single_item
    if merging and not (first := _firsts(pair)).all():
        user, item = user[first], item[first]
        if values is not None:
            merged = np.cumsum(first) - 1
            usable = np.bincount(merged, None if missing is None else ~missing)
            # Dividing first keeps the sum of huge values finite.
            values = np.bincount(merged, values / np.maximum(usable, 1)[merged]).astype(float)
            missing = None if missing is None else usable == 0
    start = np.arange(users + 1)
    if not table.single_item or len(user) < users:
        start[1:] = np.cumsum(np.bincount(user, minlength=users))

    clipped = None
    if values is not None:
        low, high = domain.range_of(item)
        slack = (high - low) * _ROUNDING
        clipped = (values < low - slack) | (values > high + slack)
        values = domain.scale(values, item)
        if missing is not None:
            values[missing], clipped[missing] = 0, False
    cleaning = Cleaning(
        rows=len(table) + table.dropped,
        unreadable=table.dropped,
        outside=len(strays),
        folded=folded,
        missing=valueless,
        repeated=kept - len(item),
        clipped=0 if clipped is None else int(clipped.sum()),
    )
    held = start, item, outside, values, clipped, table.count, missing
    return Users(table.key, *held, names, group), cleaning


def commonest_outside(table: Table, domain: Domain) -> dict[str, int]:
    """A few items that are not in the domain, with their rows: enough to spot another spelling."""
    rows = np.bincount(table.item, minlength=len(table.names))
    top = np.argsort(-rows, kind="stable")[: _SEARCHED * (len(domain) + _EXAMPLES)]
    found = domain.matcher.match([table.names[at] for at in top.tolist()])[0]
    commonest = top[found < 0][:_EXAMPLES]
    return {table.names[at][:SHOWN_CHARS]: int(rows[at]) for at in commonest}


def _firsts(ordered: Ints) -> Bools:
    """Which entries of a sorted array differ from the one before."""
    first = np.ones(len(ordered), bool)
    first[1:] = ordered[1:] != ordered[:-1]
    return first
