"""How an option is declared and checked."""

import csv
import io
import math
import numbers
import os
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from fedfreq.errors import InputError, quoted


@dataclass(frozen=True)
class Option:
    """``kind`` is int, float, str, bool, tuple for a range of two numbers, or list.

    A list may be given as a sequence, and is kept as text with commas: see ``entries``.

    A run may resume with another value "never", "after the pilot" alone, or "always".
    """

    kind: type
    default: Any = None
    help: str = ""
    _: KW_ONLY
    choices: tuple[str, ...] = ()
    low: float = -math.inf
    high: float = math.inf
    group: str = "Protocol"
    may_change: str = "never"

    def checked(self, name: str, value: Any) -> Any:
        """The value as its kind, also if it came as text; the default for None."""
        if value is None:
            return self.default
        if self.kind is list:
            if isinstance(value, os.PathLike | str) or not isinstance(value, Iterable):
                return str(value)
            from fedfreq.spelling import item_text

            line = io.StringIO()
            csv.writer(line, lineterminator="").writerow([*map(item_text, value), ""])
            return line.getvalue()
        if self.kind is str:
            wanted = " or ".join(self.choices) or "text"
            fits = isinstance(value, str | int | os.PathLike) and value in (self.choices or [value])
        elif self.kind is bool:
            wanted, value = "true or false", {"true": True, "false": False}.get(str(value), value)
            fits = isinstance(value, bool)
        elif self.kind is tuple:
            wanted = "two finite numbers, the lower first"
            ends = value.split() if isinstance(value, str) else value
            pair = [_number(end) for end in ends] if hasattr(ends, "__iter__") else []
            if fits := len(pair) == 2 and 0 < pair[1] - pair[0] < math.inf:
                value = map(float, pair)
        else:
            wanted = f"a {'whole ' if self.kind is int else ''}number"
            wanted += f" from {self.low:g}" if self.low > -math.inf else ""
            wanted += f" to {self.high:,}" if self.high < math.inf else ""
            number = _number(value)
            if fits := self.low <= number <= self.high and (self.kind is float or number % 1 == 0):
                value = number
        if not fits:
            raise InputError(f"{flag(name)} must be {wanted}, not {quoted(value)}")
        return self.kind(value)


def entries(text: str) -> tuple[str, ...]:
    """The entries of a list option. One that holds a comma is in double quotes."""
    try:
        cells = next(csv.reader([text], skipinitialspace=True), ())
    except csv.Error:
        raise InputError(f"{quoted(text)} is no list of entries between commas") from None
    return tuple(filter(None, map(str.strip, cells)))


def number_entries(name: str, text: str) -> tuple[float, ...]:
    found = tuple(float(_number(entry)) for entry in entries(text))
    if not found or any(map(math.isnan, found)):
        raise InputError(f"{flag(name)} takes numbers between commas, not {quoted(text)}")
    return found


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _number(value: Any) -> float:
    """The value as a number, whole ones kept exact; NaN for anything else."""
    if isinstance(value, bool):
        return math.nan
    try:
        whole = isinstance(value, numbers.Integral) or str(value).isdigit()
        return int(value) if whole else float(value)
    except (TypeError, ValueError):
        return math.nan
