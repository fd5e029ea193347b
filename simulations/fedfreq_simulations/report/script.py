"""The saved table of a study that is a script, and its report."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import pyarrow
from pyarrow import parquet

from fedfreq.errors import InputError
from fedfreq.results.text import aligned, printable
from fedfreq_simulations.report import page
from fedfreq_simulations.studies.points import shown
from fedfreq_simulations.studies.scripts import script_named
from fedfreq_simulations.studies.store import RESULTS, read_manifest

if TYPE_CHECKING:
    import pandas

_PRINTED = 60


@dataclass(frozen=True, eq=False, repr=False)
class ScriptResult:
    folder: Path
    name: str
    table: pyarrow.Table

    @classmethod
    def read(cls, folder: Path) -> Self:
        name = read_manifest(folder)["script"]
        try:
            return cls(folder, name, parquet.ParquetFile(folder / RESULTS).read())
        except (OSError, ValueError) as error:
            raise InputError(f"the study in {folder} is unfinished: give it --resume") from error

    def to_pandas(self) -> "pandas.DataFrame":
        return self.table.to_pandas()

    def cells(self) -> list[list[str]]:
        header = [name.replace("_", " ") for name in self.table.column_names]
        return [header, *([*map(shown, row.values())] for row in self.table.to_pylist())]

    def __repr__(self) -> str:
        header, *rows = [[printable(cell, 70) for cell in row] for row in self.cells()]
        lines = [script_named(self.name).title, *aligned([header, *rows[:_PRINTED]])]
        if len(rows) > _PRINTED:
            lines.append(f"... and {len(rows) - _PRINTED:,} more rows in the report")
        return "\n".join(lines)


def script_page(folder: Path) -> str:
    from matplotlib.figure import Figure

    from fedfreq_simulations.report.drawing import save, styled

    result = ScriptResult.read(folder)
    script = script_named(result.name)
    with styled():
        figure = Figure(figsize=(8, 4), layout="constrained")
        script.draw(figure, result.table.to_pylist())
        png = save(figure, folder, result.name)
    parts = [page.tag("p", script.about), page.image(png, script.title)]
    return page.page(script.title, [*parts, page.tag("h2", "Results"), page.table(result.cells())])
