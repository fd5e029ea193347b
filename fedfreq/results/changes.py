"""What changed between two results."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow

from fedfreq.arrays import Bools, Floats, Ints
from fedfreq.domain import ALL, DISCOVER, FREQUENCY
from fedfreq.errors import InputError
from fedfreq.results import text, views
from fedfreq.results.change_views import Changes
from fedfreq.results.files import keys_of

Run = tuple[Mapping[str, pyarrow.Table], Mapping[str, Any]]
"""A result's tables, and its run.json."""

_SHARED = 0.8  # of each list; the bound applies over the list, so unlike lists measure unlike
_UNFOUND = 4.0  # times the threshold: the most users that a string which was not found may have
_SHOWN = 10
_COLUMNS = ("change", "low", "high", "old", "new", "changed")


@dataclass(frozen=True, eq=False)
class Comparison:
    """``table`` has the changes, the surest first, and ``quantiles`` those of a distribution.

    ``info`` is the content of comparison.json.
    """

    table: pyarrow.Table
    quantiles: pyarrow.Table | None
    info: Mapping[str, Any]

    @classmethod
    def of(cls, old: Run, new: Run) -> "Comparison":
        _check(old, new)
        before, after = old[0]["estimates"], new[0]["estimates"]
        keys, places, warnings = _matched(old, new)
        main, *others = [
            name for name in views.sides(after.column_names) if name in before.column_names
        ]
        if others and not _same_ranges(old[1], new[1]):
            if "quantiles" in new[0]:
                raise InputError(
                    "the runs cannot be compared, as they differ in their value ranges"
                )
            warnings.append(f"The {others.pop()} is left out, as the runs' value ranges differ.")
        for age, (_, run) in ("old", old), ("new", new):
            warnings += [f"In the {age} run: {warning}" for warning in run["warnings"]]
        table = dict(keys)
        for side in (main, *others):
            ends = [_column(run, side, at) for run, at in zip((old, new), places, strict=True)]
            names = [name if side == main else f"{side}_{name}" for name in _COLUMNS]
            table |= zip(names, _change(*ends), strict=True)
        sure = np.maximum(table["low"], -table["high"])
        order = np.lexsort((-np.abs(table["change"]), -sure.clip(0)))
        private = [*old[1]["not_private_because"], *new[1]["not_private_because"]]
        info = {
            "of": main,
            "others": others,
            "queries": [old[1]["query"], new[1]["query"]],
            "users": [old[1]["users"], new[1]["users"]],
            "not_private_because": list(dict.fromkeys(private)),
            "tampered": any(run.get("tampered") for _, run in (old, new)),
            "warnings": warnings,
        }
        return cls(_arrow(table).take(order), _quantile_changes(old[0], new[0]), info)

    def parts(self) -> list[Changes]:
        """What people look at, the main thing first. Everyone holds the one item of all rows."""
        parts = [Changes(side, self.table, f"{side}_") for side in self.info["others"]]
        main = [Changes(self.info["of"], self.table)]
        if self.quantiles is None:
            return main + parts
        pooled = self.table["item"].unique().to_pylist() == [ALL]
        return [Changes("quantiles", self.quantiles), *parts, *main * (not pooled)]

    def shown(self, rows: int, longest: int = 40) -> list[views.View]:
        return [
            view
            for at, part in enumerate(self.parts())
            for view in part.shown(rows // 2 if at else rows, longest)
        ]

    def summary(self) -> str:
        old, new = self.info["users"]
        return (
            f"About {old:,} users were counted in the old run, and {new:,} in the new. Changes "
            f"whose 95% interval leaves out 0: {', '.join(part.tally() for part in self.parts())}. "
            "Noise alone does that to up to 1 in 20."
        )

    def __repr__(self) -> str:
        above = text.warnings(self.info)
        return "\n".join(
            [*above, *[""] * bool(above), *text.lines(self.shown(_SHOWN)), self.summary()]
        )


def _check(old: Run, new: Run) -> None:
    def question(run: Run) -> dict[str, Any]:
        table, settings = run[0]["estimates"], run[1]["settings"]
        grouped = "group" in table.column_names and len(table)
        return {
            "--statistic": run[1].get("statistic", FREQUENCY),
            "--by": (settings.get("by") or "").casefold(),
            "groups": set(table["group"].unique().to_pylist()) if grouped else None,
        }

    for (name, before), after in zip(question(old).items(), question(new).values(), strict=True):
        if before != after and None not in (before, after):
            raise InputError(f"the runs cannot be compared, as they differ in their {name}")
    for tables, info in (old, new):
        if tables["estimates"]["low"].null_count:
            raise InputError(
                f"a change needs intervals, which {info['estimator']} does not give: read the run "
                "again with `fedfreq decode --estimator bayes`"
            )
    rounds = [{details["name"] for details in info["round_details"]} for _, info in (old, new)]
    if old[1]["query"] == new[1]["query"] and rounds[0] & rounds[1]:
        raise InputError("the runs cannot be compared, as they were read from the same sums")


def _same_ranges(*infos: Mapping[str, Any]) -> bool:
    """Values are clipped to their range, so another range changes them. A list may gain ranges."""
    each = (info.get("ranges") or [info["settings"].get("value_range") or ()] for info in infos)
    old, new = ({tuple(ends) for ends in ranges if ends} for ranges in each)
    return old <= new or new <= old


def _matched(old: Run, new: Run) -> tuple[dict[str, Any], list[Ints], list[str]]:
    """The rows to compare, each one's place in both runs or -1, and a warning of any left out."""
    names = keys_of(new[0]["estimates"])
    indexes = [_index(tables["estimates"], names) for tables, _ in (old, new)]
    # A run with a public list says nothing of other items. Any other run speaks of all.
    closed = [
        index for index, (_, info) in zip(indexes, (old, new), strict=True) if _is_listed(info)
    ]
    everything = indexes[1] | indexes[0]
    keys = [key for key in everything if all(key in index for index in closed)]
    if len(closed) == len(indexes) and len(keys) < _SHARED * max(map(len, indexes)):
        raise InputError("the runs cannot be compared, as they have different lists of items")
    # Discovery says nothing of strings over its --max-length.
    limit = min(info.get("max_length") or math.inf for _, info in (old, new))
    keys = [key for key in keys if len(key[-1].encode()) <= limit]
    left = len(everything) - len(keys)
    reason = "list lacks them" if limit == math.inf else "list or --max-length excludes them"
    warnings = [f"{left:,} rows are left out, as one run's {reason}."] * bool(left)
    places = [np.array([index.get(key, -1) for key in keys], np.int64) for index in indexes]
    return {name: [key[at] for key in keys] for at, name in enumerate(names)}, places, warnings


def _is_listed(info: Mapping[str, Any]) -> bool:
    from_data = any("taken from the data" in reason for reason in info["not_private_because"])
    return not from_data and info["settings"]["domain"] != DISCOVER


def _index(table: pyarrow.Table, names: Sequence[str]) -> dict[tuple[Any, ...], int]:
    keys = zip(*(table[name].to_pylist() for name in names), strict=True)
    return {key: at for at, key in enumerate(keys)}


def _column(run: Run, side: str, places: Ints) -> Floats:
    """(3, rows) a column and its ends. An absent row is 0, or any count below discovery's reach."""
    table, info = run[0]["estimates"], run[1]
    absent = [0.0, 0.0, 0.0] if side in ("frequency", "total", "sum") else [np.nan] * 3
    if side == "frequency" and "threshold" in info:
        grouped = "group_users" in table.column_names
        users = min(table["group_users"].to_pylist(), default=1) if grouped else info["users"]
        lost = info.get("loss_share", 0) * info["users"]
        absent[2] = min((_UNFOUND * info["threshold"] + lost) / max(users, 1), 1)
    return np.column_stack([_ends(table, side), absent])[:, places]


def _ends(table: pyarrow.Table, side: str) -> Floats:
    return np.array([table[name].to_numpy() for name in (side, *views.ends(side))], float)


def _change(old: Floats, new: Floats, *, both: np.ufunc = np.hypot) -> tuple[Floats | Bools, ...]:
    """The change, its ends, both values and the verdict. The runs' errors are independent."""
    change = new[0] - old[0]
    low = change - both(new[0] - new[1], old[2] - old[0])
    high = change + both(new[2] - new[0], old[0] - old[1])
    return change, low, high, old[0], new[0], (low > 0) | (high < 0)


def _quantile_changes(
    old: Mapping[str, pyarrow.Table], new: Mapping[str, pyarrow.Table]
) -> pyarrow.Table | None:
    if "quantiles" not in old.keys() & new.keys():
        return None
    names = [*keys_of(new["quantiles"]), "quantile"]
    before, after = (_index(tables["quantiles"], names) for tables in (old, new))
    keys = [key for key in after if key in before]
    ends = (
        _ends(tables["quantiles"], "value")[:, [index[key] for key in keys]]
        for tables, index in ((old, before), (new, after))
    )
    table: dict[str, Any] = {name: [key[at] for key in keys] for at, name in enumerate(names)}
    # A quantile can leap a gap between values. Its errors are far from normal, so they add in full.
    return _arrow(table | dict(zip(_COLUMNS, _change(*ends, both=np.add), strict=True)))


def _arrow(columns: Mapping[str, Any]) -> pyarrow.Table:
    kinds = {"group": "string", "item": "string"} | {k: "bool" for k in columns if "changed" in k}
    return pyarrow.table(
        {k: pyarrow.array(v, kinds.get(k, "float64"), from_pandas=True) for k, v in columns.items()}
    )
