"""Tell a node's operator how their file will be read. The text is exact, so it stays local."""

from dataclasses import replace

import numpy as np

from fedfreq.data.cleaning import commonest_outside, to_users
from fedfreq.data.columns import Columns
from fedfreq.data.files import NOT_TEXT, FilePath
from fedfreq.data.matching import distinct
from fedfreq.data.tables import Table, read_table
from fedfreq.domain import Domain
from fedfreq.errors import InputError


def describe(path: FilePath, columns: Columns, domain: Domain | None = None) -> str:
    """The text of ``fedfreq check``."""
    try:
        table, refusal = read_table(path, columns, lenient=True), None
    except InputError as error:
        table, refusal = read_table(path, columns), error
    lines = [f"Read as: {table.account}"]
    undecoded = next((fault for fault in table.faults if NOT_TEXT in fault), None)
    if refusal:
        lines.append(f"A node would refuse it: {refusal}")
    elif undecoded:
        lines.append(f"A node would garble some cells: {undecoded}")
    lines += [f"A simulation would stop: {fault}" for fault in table.faults if fault != undecoded]
    if not len(table):
        return "\n".join([*lines, "Users: 0"])

    seen = domain or Domain.unlisted()
    if seen.has_values and not table.has_values:
        lines.append("A node would refuse to give means: there is no value column (--value)")
        seen = replace(seen, ranges=None)
    users, cleaning = to_users(table, seen)
    lines += [f"Users: {users.total:,}", f"Distinct items: {len(distinct(table.names)[1]):,}"]
    median, most = np.quantile(users.sizes, [0.5, 0.95], weights=users.count, method="inverted_cdf")
    lines.append(
        f"Items a user{' in the domain' if seen.listed else ''}: median {median:,}, "
        f"95% have at most {most:,}, largest {users.sizes.max():,}"
    )
    if table.value is not None:
        finite = table.value[np.isfinite(table.value)]
        span = f"from {finite.min():g} to {finite.max():g}, " if len(finite) else ""
        lines.append(f"Values: {span}{len(table) - len(finite):,} missing")
    if seen.listed:
        lines += _coverage(table, seen)
    lines += [note.capitalize() for note in cleaning.notes()] or ["No row was dropped or changed"]
    return "\n".join(lines)


def _coverage(table: Table, domain: Domain) -> list[str]:
    inside = domain.matcher.match(table.names)[0] >= 0
    rows = np.bincount(table.item, minlength=len(table.names))
    lines = [
        f"In the domain: {rows[inside].sum():,} of {len(table):,} rows "
        f"({rows[inside].sum() / len(table):.1%}), {inside.sum():,} of {len(inside):,} items"
    ]
    if examples := commonest_outside(table, domain):
        shown = ", ".join(f"{name!r} ({count:,})" for name, count in examples.items())
        lines.append(f"Most rows outside it: {shown}")
    return lines
