"""The tables of a comparison that people are shown: one for each thing that may have changed."""

from dataclasses import dataclass

import numpy as np
import pyarrow

from fedfreq.arrays import TINY, Floats
from fedfreq.results import views
from fedfreq.results.files import keys_of
from fedfreq.results.text import printable


@dataclass(frozen=True, eq=False)
class Changes:
    """The changes in ``name``. They are the columns of the ``table`` that start with ``prefix``."""

    name: str
    table: pyarrow.Table
    prefix: str = ""

    def top(self, rows: int) -> list[views.Row]:
        """With plain column names. A ``prefix`` needs an order of its own, free of items' units."""
        low, high = self._ends()
        sure = np.nan_to_num(np.maximum(low, -high) / (high - low + TINY), nan=-np.inf)
        by_sureness = self.prefix or "quantile" in self.table.column_names
        order = np.argsort(-sure, kind="stable") if by_sureness else np.arange(len(sure))
        return [
            (row := self.table.slice(at, 1).to_pylist()[0])
            | {name.removeprefix(self.prefix): row[name] for name in row if self.prefix in name}
            | {"changed": bool(sure[at] > 0)}
            for at in order[:rows].tolist()
            if sure[at] > -np.inf
        ]

    def shown(self, rows: int, longest: int) -> list[views.View]:
        top = self.top(rows)
        items = [row["item"] for row in top]
        if "quantile" in self.table.column_names:
            top.sort(key=lambda r: (items.index(r["item"]), r.get("group"), r["quantile"]))
        titles = {
            True: f"Changed {self.name}:",
            False: f"{self.name.capitalize()} within the noise:",
        }
        apart = ((titles[which], [r for r in top if r["changed"] == which]) for which in titles)
        return [(title, self._cells(some, longest)) for title, some in apart if some]

    def tally(self) -> str:
        low, high = self._ends()
        changed, known = (low > 0) | (high < 0), ~np.isnan(low)
        return f"{changed.sum():,} of {known.sum():,} in {self.name}"

    def _ends(self) -> tuple[Floats, Floats]:
        return self.table[f"{self.prefix}low"].to_numpy(), self.table[
            f"{self.prefix}high"
        ].to_numpy()

    def _cells(self, rows: list[views.Row], longest: int) -> list[list[str]]:
        keys, numbers = keys_of(self.table), ("old", "new", "change")
        quantile = ["quantile"] * ("quantile" in rows[0])
        return [[*keys, *quantile, *numbers, "95% interval"]] + [
            [
                *(printable(row[key], longest) for key in keys),
                *(views.percent(row[key]) for key in quantile),
                *(views.number(row[name], self.name) for name in numbers),
                views.between(row, "change", self.name),
            ]
            for row in rows
        ]
