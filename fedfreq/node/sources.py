"""A node's own tables: files named in its config, or whatever its app supplies."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import Context

from fedfreq.breakdown import SITE, Breakdown
from fedfreq.domain import Domain
from fedfreq.errors import InputError, NoGroupColumnError, RefusedError
from fedfreq.users import Users

if TYPE_CHECKING:
    from fedfreq.data.tables import Table

Rows = Callable[[Context], Any] | Mapping[str, Callable[[Context], Any]]
_COLUMN_KEYS = ("user", "item", "value", "count", "delimiter", "encoding")


@dataclass(frozen=True)
class Source:
    """The server picks a table by name; only the node says what the name stands for."""

    rows: Rows | None
    columns: Mapping[str, str]

    def __post_init__(self) -> None:
        for name in self.columns.keys() - _COLUMN_KEYS:
            raise InputError(f"{name!r} is not one of {', '.join(_COLUMN_KEYS)}")

    def read(
        self, context: Context, name: str, by: Breakdown | None = None, site: str = ""
    ) -> Table:
        """``site`` is the node's own name, unless its config gives one."""
        from fedfreq.data.tables import Columns, read_table

        prefix = f"{name}-" if name else ""
        if self.rows is None:
            config = context.node_config
            columns = {k: str(config[prefix + k]) for k in _COLUMN_KEYS if prefix + k in config}
            data = config.get(f"{prefix}data")
        else:
            supply = (self.rows if isinstance(self.rows, Mapping) else {"": self.rows}).get(name)
            columns, data = dict(self.columns), supply(context) if supply else None
        if data is None:
            raise RefusedError(f"this node has no {prefix}data")
        try:
            table = read_table(data, Columns(**columns, by=by), lenient=True, ordered=False)
        except NoGroupColumnError:
            site = str(context.node_config.get(SITE, site))
            if not (by and by.column == SITE):
                raise RefusedError("this node's table has no column for --by") from None
            if not site:
                raise RefusedError("this node has no name: give site in its config") from None
            table = read_table(data, Columns(**columns, by=None), lenient=True, ordered=False)
            group = by.matcher.match([site])[0][0]
            table = replace(table, group=np.full(len(table.key), group))
        if table.single_item and columns.get("user") != "none":
            raise RefusedError(
                f"this node's table has no user column: its operator must set {prefix}user, "
                "to 'none' if every row is another person"
            )
        return table

    def users(self, context: Context, name: str, domain: Domain) -> Users:
        """For a node of Flower's simulation, whose name is its number."""
        from fedfreq.data.cleaning import to_users

        site = str(context.node_config["partition-id"])
        return to_users(self.read(context, name, domain.breakdown, site), domain)[0]
