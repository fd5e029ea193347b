"""What all figures share: the style, safe labels, and saving as PNG and PDF."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from fedfreq.results.folder import replacing
from fedfreq.results.text import printable

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_STYLE: dict[Any, Any] = {
    "font.family": "DejaVu Sans",
    "font.size": 9,
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.grid": True,
    "grid.color": "#e6e8ec",
    "legend.frameon": False,
    "savefig.dpi": 110,
}


@contextmanager
def styled() -> Iterator[None]:
    """Draw and save inside this block. The caller's own matplotlib settings are put back."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        yield


def save(figure: Figure, folder: Path, name: str) -> bytes:
    """Write figures/NAME.png and .pdf, and return the PNG."""
    home = folder / "figures"
    home.mkdir(exist_ok=True)
    for kind in ("png", "pdf"):
        with replacing(home / f"{name}.{kind}") as draft:
            figure.savefig(draft, format=kind)
        figure.set_layout_engine("none")  # the first pass has placed everything
    return (home / f"{name}.png").read_bytes()


def drawable(text: str, longest: int = 90, otherwise: str = "") -> str:
    """The text; if the figures' font lacks a character, ``otherwise`` or that character's code."""
    shown = printable(text, longest)
    spelled = "".join(c if _font().get_char_index(ord(c)) else ascii(c)[1:-1] for c in shown)
    return shown if spelled == shown else otherwise or printable(spelled, longest)


def number(value: float, _position: object = None) -> str:
    if 1 <= abs(value) < 1e7 and value == round(value):
        return f"{value:,.0f}"
    return f"{value:.4g}".replace("e-0", "e-").replace("e+0", "e")


def log_ticks(axis: Axis, values: Sequence[float]) -> None:
    """Plain numbers at round places: typeset powers cost more time than the rest of a figure."""
    decades = math.log10(max(values) / min(values))
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 2.3 else (1,), numticks=9))
    axis.set_major_formatter(FuncFormatter(number))
    axis.set_minor_locator(NullLocator())


@cache
def _font() -> FT2Font:
    return FT2Font(str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")))
