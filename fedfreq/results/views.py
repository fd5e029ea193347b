"""The tables that people are shown: the top rows of a result, as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fedfreq.results.text import printable

if TYPE_CHECKING:
    import pyarrow

Row = Mapping[str, Any]
View = tuple[str, list[list[str]]]
"""A title, and cells whose first row is the header."""

UNDETECTED = "Not detected, so these may be noise:"
_STYLES = {"frequency": ".5f", "count": ",.0f", "total": ",.0f", "sum": ",.6g"}
_WHOLE = 10  # with an error of so much, decimals say nothing
_BESIDE = 6  # groups in one table


def of_run(tables: Mapping[str, pyarrow.Table], items: int, longest: int = 40) -> list[View]:
    """The ``items`` highest items, in at most ``longest`` characters each."""
    estimates = tables["estimates"]
    if not len(estimates):
        return []
    names = top_items(estimates, items)
    rows = rows_of(estimates, names)
    if "group" in estimates.column_names:
        views = _side_by_side(rows, names, longest)
    else:
        apart = [
            [row for row in rows if (row.get("detected") is False) == f] for f in (False, True)
        ]
        views = [
            (title, cells(some, longest))
            for title, some in zip(("", UNDETECTED), apart, strict=True)
            if some
        ]
    if "quantiles" in tables:
        seen = {_key(row) for row in rows if row["detected"]}
        found = [row for row in rows_of(tables["quantiles"], names) if _key(row) in seen]
        views += [("Quantiles, with 95% intervals:", _quantiles(found, names, longest))] * bool(
            found
        )
    return views


def top_items(estimates: pyarrow.Table, items: int) -> list[str]:
    """Those of the highest counts, over all groups."""
    if "group" not in estimates.column_names:
        return list(estimates["item"][:items].to_pylist())
    score = "total" if "total" in estimates.column_names else "count"
    summed: Counter[str] = Counter()
    for item, count in zip(*(estimates[name].to_pylist() for name in ("item", score)), strict=True):
        summed[item] += count
    return [item for item, _ in summed.most_common(items)]


def rows_of(table: pyarrow.Table, items: Sequence[str]) -> list[Row]:
    wanted = set(items)
    at = [at for at, item in enumerate(table["item"].to_pylist()) if item in wanted]
    return [table.slice(row, 1).to_pylist()[0] for row in at]


def cells(rows: Sequence[Row], longest: int = 40) -> list[list[str]]:
    """A header, then the given rows of the estimates."""
    columns = [("item", [printable(row["item"], longest) for row in rows])]
    for name in sides(rows[0]):
        values = [number(row[name], name) for row in rows]
        columns += [
            (name, values),
            ("95% interval", [between(row, name) for row in rows] * any(values)),
            (
                "truth" if name == "frequency" else f"true {name}",
                [number(row.get(f"true_{name}"), name) for row in rows],
            ),
        ]
        if name == "frequency":
            columns.append(("count", [number(row["count"], "count") for row in rows]))
    shown = [[title, *entries] for title, entries in columns if any(entries)]
    return [list(row) for row in zip(*shown, strict=True)]


def sides(columns: Container[str]) -> list[str]:
    """The columns that a table's statistic is about."""
    names = ("total", "sum") if "total" in columns else ("frequency", "mean", "sd")
    return [name for name in names if name in columns]


def ends(name: str) -> tuple[str, str]:
    """The columns of a column's interval."""
    plain = name in ("frequency", "value", "share", "change")
    return ("low", "high") if plain else (f"{name}_low", f"{name}_high")


def number(value: float | None, name: str) -> str:
    if value is None:
        return ""
    return format(value, _STYLES.get(name, ",.0f" if 1e3 <= abs(value) < 1e12 else ".4g"))


def percent(level: float) -> str:
    return f"{100 * level:g}%"


def between(row: Row, name: str, style: str = "") -> str:
    low, high = (number(row.get(end), style or name) for end in ends(name))
    return low and f"{low} to {high}"


def _key(row: Row) -> tuple[str, str]:
    return row.get("group", ""), row["item"]


def _with_interval(row: Row, name: str) -> str:
    interval = between(row, name)
    return number(row[name], name) + (interval and f" ({interval})") * (row[name] is not None)


def _side_by_side(rows: Sequence[Row], items: Sequence[str], longest: int) -> list[View]:
    """One table for each column, with a column for each group. Half-widths keep it narrow."""
    by_key = {_key(row): row for row in rows}
    users = {row["group"]: row["group_users"] for row in rows}
    groups, views = list(users), []
    for name in sides(rows[0]):
        notes = ", give or take at most (95%); - is not detected" * (rows[0]["low"] is not None)
        title = f"{name.capitalize()} by group{notes}:"
        for first in range(0, len(groups), _BESIDE):
            some = groups[first : first + _BESIDE]
            table = [["item", *(printable(group, longest) for group in some)]]
            table += [["(users)", *(f"{users[group]:,.0f}" for group in some)]] * (
                name in ("frequency", "total")
            )
            table += [
                [printable(item, longest), *(_within(by_key[group, item], name) for group in some)]
                for item in items
            ]
            views.append((title * (not first), table))
    return views


def _within(row: Row, name: str) -> str:
    value, (low, high) = row[name], (row[end] for end in ends(name))
    if row["detected"] is False or value is None:
        return "-"
    shown = f"{value:.4f}" if name == "frequency" else number(value, name)
    if low is None:
        return shown
    reach = max(value - low, high - value)
    if name == "frequency":
        return f"{shown} ±{reach:.4f}"
    shown = f"{value:,.0f}" if reach >= _WHOLE else shown
    return f"{shown} ±{float(f'{reach:.2g}'):,.12g}"


def _quantiles(rows: Sequence[Row], items: Sequence[str], longest: int) -> list[list[str]]:
    lines: dict[tuple[str, str], dict[float, str]] = {}
    for row in sorted(rows, key=lambda row: items.index(row["item"])):
        lines.setdefault(_key(row), {})[row["quantile"]] = _with_interval(row, "value")
    if not rows:
        return []
    keys = ["item", "group"][: 1 + ("group" in rows[0])]
    header = [*keys, *(map(percent, next(iter(lines.values()))))]
    return [header] + [
        [*(printable(part, longest) for part in key[::-1][: len(keys)]), *values.values()]
        for key, values in lines.items()
    ]
