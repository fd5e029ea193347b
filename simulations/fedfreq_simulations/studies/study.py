"""A study file, read strictly."""

import os
import sys
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from fedfreq.errors import InputError
from fedfreq_simulations.studies import points
from fedfreq_simulations.studies.columns import COLUMNS, ITEM_COLUMNS
from fedfreq_simulations.studies.metrics import Metric, read_metrics
from fedfreq_simulations.studies.points import Point, key

FORMAT = 1
MAX_ROWS = 100_000
_KINDS: dict[str, Any] = {
    **dict.fromkeys(("format", "repeats", "seed"), int),
    **dict.fromkeys(("title", "about"), str),
    **dict.fromkeys(("inputs", "fixed", "axes", "metrics", "quick"), Mapping),
    **dict.fromkeys(("cases", "figures"), list),
    "keep_estimates": bool,
}
_KIND_WORDS = {int: "a whole number", str: "text", bool: "true or false", list: "a list"}


@dataclass(frozen=True)
class Plot:
    """A row of panels for each of ``y``, or one row of them all if there is no ``panels`` axis.

    A line follows the axis ``along`` (by default ``x``); every other axis tells lines apart.
    """

    x: str
    y: list[str]
    title: str = ""
    along: str = ""
    panels: str = ""
    reference: str = ""
    where: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def per_item(self) -> bool:
        return self.x in ITEM_COLUMNS

    def shows(self, labels: Mapping[str, Any]) -> bool:
        return all(axis not in labels or labels[axis] in kept for axis, kept in self.where.items())


@dataclass(frozen=True)
class Study:
    """``inputs`` describes the files that the user must give. Paths start from ``home``."""

    title: str
    about: str
    repeats: int
    seed: int
    keep_estimates: bool
    inputs: dict[str, str]
    points: list[Point]
    plots: list[Plot]
    home: Path
    metrics: list[Metric]

    @classmethod
    def read(cls, source: str | os.PathLike[str] | Mapping[str, Any], quick: bool = False) -> Self:
        """Read a TOML file, or the same content as a dict."""
        if isinstance(source, Mapping):
            return cls._of(source, quick, "Sweep", Path.cwd())
        path = Path(source).expanduser()
        if (home := str(path.absolute().parent)) not in sys.path:
            sys.path.append(home)  # for the user's own modules beside the study
        try:
            content = tomllib.loads(path.read_text("utf-8-sig"))
            return cls._of(content, quick, path.stem, path.absolute().parent)
        except OSError as error:
            raise InputError(f"cannot read the study {path}: {error.strerror}") from error
        except ValueError as error:
            raise InputError(f"{path}: {error}") from error

    @classmethod
    def _of(cls, content: Mapping[str, Any], quick: bool, name: str, home: Path) -> Self:
        if (written_in := content.get("format", FORMAT)) != FORMAT:
            raise InputError(f"this fedfreq reads studies of format {FORMAT}, not {written_in!r}")
        top = _typed(content, _KINDS, "a study")
        lighter = _typed(top.get("quick", {}), _KINDS, "[quick]")
        if quick and not lighter:
            raise InputError("--quick needs a [quick] table in the study")
        for part, value in lighter.items() if quick else ():
            merges = isinstance(value, Mapping)
            top[part] = _keyed(top.get(part, {})) | _keyed(value) if merges else value
        repeats, seed = top.get("repeats", 1), top.get("seed", 0)
        if repeats < 1 or not 0 <= seed < 2**62:
            raise InputError("repeats starts at 1, and seed runs from 0 to 2^62")
        table = _table(top)
        if (rows := points.count(table) * repeats) > MAX_ROWS:
            raise InputError(f"a study has at most {MAX_ROWS:,} rows of results, not {rows:,}")
        spanned, keep = list(points.points(table)), top.get("keep_estimates", False)
        taken = {name for point in spanned for name in (*point.labels, *point.settings)}
        metrics = read_metrics(_keyed(top.get("metrics", {})), taken | COLUMNS.keys())
        return cls(
            title=top.get("title", name) + (" (quick form)" if quick else ""),
            about=" ".join(top.get("about", "").split()),
            repeats=repeats,
            seed=seed,
            keep_estimates=keep,
            inputs={name: str(words) for name, words in top.get("inputs", {}).items()},
            points=spanned,
            plots=[_plot(figure, spanned, keep, metrics) for figure in top.get("figures", [])],
            home=home,
            metrics=metrics,
        )


def _table(top: Mapping[str, Any]) -> dict[str, Any]:
    """The fixed settings, then the cases, then the axes. A case may override what is fixed."""
    fixed, axes = _keyed(top.get("fixed", {})), _keyed(top.get("axes", {}))
    for name, values in [*fixed.items(), *axes.items()]:
        if name == "case" or (name in fixed and name in axes):
            raise InputError(f"give {name} in one place: [fixed], [axes] or [[cases]]")
        if points.is_axis(name, values) != (name in axes):
            many, one = ("list of lists", "list") if points.takes_list(name) else ("list", "value")
            raise InputError(f"{name}: a {many} goes in [axes], and a single {one} in [fixed]")
    cases = top.get("cases", [])
    if not all(isinstance(case, Mapping) for case in cases):
        raise InputError("each of the cases is a table")
    if not cases:
        return fixed | axes
    named = [{"name": f"case {number}", **case} for number, case in enumerate(cases, 1)]
    return fixed | {"case": named} | axes


def _plot(figure: Any, spanned: list[Point], keep_estimates: bool, metrics: list[Metric]) -> Plot:
    if not isinstance(figure, Mapping) or not {"x", "y"} <= figure.keys():
        raise InputError("each figure is a table with x and y")
    kinds = {part.name: str for part in fields(Plot)} | {"y": list, "where": Mapping}
    given = _typed({**figure, "y": _listed(figure["y"])}, kinds, "a figure")
    where = {
        axis: ["inf" if at == float("inf") else at for at in _listed(kept)]
        for axis, kept in _keyed(given.pop("where", {})).items()
    }
    title, y = given.pop("title", ""), [key(name) for name in given.pop("y")]
    plot = Plot(y=y, title=title, where=where, **{part: key(name) for part, name in given.items()})
    axes = {axis for point in spanned for axis in point.labels}
    numbers = {name for name, kind in COLUMNS.items() if kind in (int, float)}
    numbers |= {metric.column for metric in metrics}
    if plot.per_item and not keep_estimates:
        raise InputError(f"a figure against {plot.x} needs keep-estimates = true")
    for names, known, kind in (
        ([plot.x], numbers | axes | set(ITEM_COLUMNS), "column"),
        ([*y, plot.reference], set(ITEM_COLUMNS[1:]) if plot.per_item else numbers, "column"),
        ([plot.along, plot.panels, *where], axes, "axis"),
    ):
        for name in set(names) - known - {""}:
            raise InputError(f"a figure names {name!r}, which is no {kind} that it can use")
    if not (y and all(y) and plot.x and any(plot.shows(point.labels) for point in spanned)):
        raise InputError(f"the figure against {plot.x!r} would show nothing")
    return plot


def _typed(table: Mapping[str, Any], kinds: Mapping[str, Any], what: str) -> dict[str, Any]:
    given = _keyed(table)
    for name, value in given.items():
        if name not in kinds:
            known = ", ".join(kinds).replace("_", "-")
            raise InputError(f"{what} has no key {name.replace('_', '-')!r}: it takes {known}")
        if not isinstance(value, kinds[name]) or isinstance(value, bool) != (kinds[name] is bool):
            raise InputError(f"{name} must be {_KIND_WORDS.get(kinds[name], 'a table')}")
    return given


def _keyed(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key(name): value for name, value in table.items()}


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
