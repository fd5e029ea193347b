"""Shipped studies that are not sweeps. Each module here is one, and defines `STUDY`, a Script."""

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedfreq.errors import InputError
from fedfreq_strategies.collection import Progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = dict[str, Any]


@dataclass(frozen=True)
class Script:
    """An experiment that gives one table, and a figure drawn from that table alone.

    rows:   of (quick, the given inputs' files, progress); rows have the same columns
    draw:   fills an empty figure, which has the reports' style and a constrained layout
    inputs: what each optional `--input NAME=FILE` is
    """

    title: str
    about: str
    rows: Callable[[bool, Mapping[str, Path], Progress], Iterable[Row]]
    draw: Callable[["Figure", list[Row]], None]
    inputs: Mapping[str, str] = field(default_factory=dict)


def script_names() -> list[str]:
    return sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__))


def script_named(name: str) -> Script:
    if name not in script_names():
        raise InputError(f"this version of fedfreq has no study {name!r}")
    script: Script = pkgutil.resolve_name(f"{__name__}.{name.replace('-', '_')}:STUDY")
    return script
