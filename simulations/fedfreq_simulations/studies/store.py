"""A sweep's folder: `study.json`, a file for each finished trial, and the table made of them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pyarrow
from pyarrow import parquet

from fedfreq.errors import InputError
from fedfreq.results.folder import replacing
from fedfreq.results.text import aligned, printable
from fedfreq_simulations.studies.columns import COLUMNS, words
from fedfreq_simulations.studies.points import describe, shown

if TYPE_CHECKING:
    import pandas

MANIFEST = "study.json"
RESULTS = "results.parquet"
FORMAT = 1
_TYPES: dict[type, str] = {int: "int64", float: "float64", bool: "bool", str: "string"}
_SCORES = ("max_error", "mse_frequency", "mse_mean", "upload_bytes_per_node")
_GAINS = ("gain_frequency", "gain_mean")
_PRINTED = 30


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """``table`` has a row for each trial and estimator. ``about`` is the content of study.json."""

    folder: Path
    about: Mapping[str, Any]
    table: pyarrow.Table

    @classmethod
    def read(cls, folder: Path) -> Self:
        about = read_manifest(folder)
        try:
            return cls(folder, about, parquet.ParquetFile(folder / RESULTS).read())
        except (OSError, ValueError) as error:
            raise InputError(f"the sweep in {folder} is unfinished: give it --resume") from error

    def to_pandas(self) -> "pandas.DataFrame":
        return self.table.to_pandas()

    def estimates(self) -> pyarrow.Table:
        """Every item's estimate and truth, by `trial` and `point`, if the study kept them."""
        if not (files := sorted(self.folder.glob("estimates/[0-9]*.parquet"))):
            raise InputError("the sweep kept no estimates: it needs keep-estimates = true")
        tables = [parquet.ParquetFile(path).read() for path in files]
        return pyarrow.concat_tables(tables, promote_options="default")

    @property
    def failures(self) -> list[str]:
        """Each distinct error, with how often and first where it was met."""
        met: dict[str, list[int]] = {}
        for row in self.table.select(["point", "error"]).to_pylist():
            if row["error"] is not None:
                met.setdefault(row["error"], []).append(row["point"])
        return [
            f"{len(at)} failed, first at {self.name_of(at[0])}: {error}"
            for error, at in met.items()
        ]

    def name_of(self, point: int) -> str:
        return describe(self.about["points"][point]) or "the one point"

    @cached_property
    def by_point(self) -> dict[int, list[dict[str, Any]]]:
        """The rows that did not fail, for each point that has any."""
        groups: dict[int, list[dict[str, Any]]] = {}
        for row in self.table.to_pylist():
            if row["error"] is None:
                groups.setdefault(row["point"], []).append(row)
        return dict(sorted(groups.items()))

    @property
    def own_measures(self) -> list[str]:
        """The columns that this study is there for: an attack's gains, and its own metrics."""
        table = self.table
        wanted = *_GAINS, *self.about.get("metrics", ())
        return [n for n in wanted if n in table.column_names and table[n].null_count < len(table)]

    def summary(self) -> list[list[str]]:
        """A header, then each point's means. Sizes that varied without being asked to are shown."""
        groups = self.by_point
        rows = [row for group in groups.values() for row in group]
        sizes = [
            name
            for name in ("rows", "width", "max_items", "rounds", "cohort_size")
            if len({row[name] for row in rows} - {None}) > 1
            and any(row[name] not in (None, row[f"asked_{name}"]) for row in rows)
        ]
        columns = sizes + [name for name in _SCORES if any(row[name] is not None for row in rows)]
        columns += self.own_measures
        return [["point", *map(words, columns)]] + [
            [self.name_of(point), *(shown(mean(group, name)) for name in columns)]
            for point, group in groups.items()
        ]

    def __repr__(self) -> str:
        header, *points = [[printable(cell, 70) for cell in row] for row in self.summary()]
        lines = [printable(self.about["title"], 200), *aligned([header, *points[:_PRINTED]])]
        if len(points) > _PRINTED:
            lines.append(f"... and {len(points) - _PRINTED:,} more points in the report")
        return "\n".join(lines + [printable(line, 400) for line in self.notes()])

    def notes(self) -> list[str]:
        left_out = [f"Left out {name}: {mend}." for name, mend in self.about["left_out"].items()]
        partial = self.table["status"].to_pylist().count("partial")
        lost = [f"{partial} rows lost rounds, and are scored on the users who were counted."]
        marked = sum(bool(row.get("tampered")) for rows in self.by_point.values() for row in rows)
        tampered = [f"{marked:,} rows are marked as tampered with."]
        return self.failures + left_out + lost * bool(partial) + tampered * bool(marked)


def mean(rows: list[dict[str, Any]], column: str) -> float | None:
    values = [row[column] for row in rows if row.get(column) is not None]
    return sum(values) / len(values) if values else None


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        about = json.loads((folder / MANIFEST).read_bytes())
        if about["format"] != FORMAT:
            raise ValueError(f"format {about['format']} needs a newer fedfreq")
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder} holds no sweep that can be read: {error}") from error
    return dict(about)


def save_trial(
    folder: Path, number: int, rows: list[dict[str, Any]], estimates: list[pyarrow.Table]
) -> None:
    """The rows go last, since they mark the trial as done."""
    if estimates:
        (folder / "estimates").mkdir(exist_ok=True)
        with replacing(folder / "estimates" / f"{number:06}.parquet") as draft:
            parquet.write_table(pyarrow.concat_tables(estimates), draft)
    (folder / "trials").mkdir(exist_ok=True)
    with replacing(folder / "trials" / f"{number:06}.json") as draft:
        draft.write_text(json.dumps(rows), "utf-8")


def saved_rows(folder: Path, number: int) -> list[dict[str, Any]]:
    """A trial's rows, or none if it has not ended or its file was damaged."""
    try:
        return list(json.loads((folder / "trials" / f"{number:06}.json").read_bytes()))
    except (FileNotFoundError, ValueError):
        return []


def write_results(folder: Path, trials: int) -> None:
    rows = [row for number in range(trials) for row in saved_rows(folder, number)]
    # Named axes, and the options and facts of a user's protocol, bring their own types.
    names = dict.fromkeys(["trial", "point", *(k for row in rows for k in row if k not in COLUMNS)])
    columns = {
        name: pyarrow.array([row.get(name) for row in rows], _TYPES.get(COLUMNS.get(name, object)))
        for name in names | COLUMNS
    }
    with replacing(folder / RESULTS) as draft:
        parquet.write_table(pyarrow.table(columns), draft)
