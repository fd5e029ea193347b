"""The text of an item, whatever type it comes as; its hash; and its looser form for matching."""

import re
from collections.abc import Sequence
from datetime import datetime, time, timedelta
from decimal import Decimal
from unicodedata import normalize

import numpy as np
import xxhash

from fedfreq.arrays import Words

_WIDENED = 16  # characters; a float this long that 32 bits hold exactly began as one of those
_MOST_NARROW = 3e38
_SELECTORS = dict.fromkeys((0xFE0E, 0xFE0F))  # they ask for a character as text or as an emoji
_FRACTION = re.compile(r"-?[0-9]+\.[0-9]+")
_IDLE = re.compile(r"(?:([+-]?\d+)\.0+|(\d{4}-\d\d-\d\d)[ t]00:00:00)")


def item_text(cell: object) -> str:
    """As the cell would be typed in a CSV file: 7, 0.1, true, 2024-01-31. Missing is empty."""
    if isinstance(cell, np.datetime64 | np.timedelta64):
        cell = cell.astype(f"{cell.dtype.kind}8[us]").item()
    match cell:
        case str():
            return str(cell)
        case bytes():
            return cell.decode(errors="backslashreplace")
        case bool() | np.bool_():
            return str(cell).lower()
        case _ if cell is None or type(cell).__name__ in ("NAType", "NaTType"):
            return ""
        case float() | np.floating():
            return _float_text(cell)
        case Decimal() if cell.is_finite():
            return _shortest(f"{cell:f}")
        case datetime() if cell.tzinfo is None and cell.time() == time():
            return str(cell.date())
        case timedelta():
            return f"{cell.days} days {(datetime.min + cell % timedelta(1)).time()}"
    return str(cell)


def fingerprints(texts: Sequence[str]) -> Words:
    """(texts,) 64-bit hashes, the same on every machine."""
    return np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, texts)), np.uint64, len(texts))


def folded(text: str) -> str:
    """Without letter case, emoji selectors, a number's `.0` or a date's midnight; accents apart."""
    text = (text if text.isascii() else normalize("NFD", text).translate(_SELECTORS)).casefold()
    if len(text) >= _WIDENED and _FRACTION.fullmatch(text) and repr(float(text)) == text:
        text = _float_text(float(text))
    idle = text.endswith("0") and _IDLE.fullmatch(text)
    return (idle[1] or idle[2]) if idle else text


def unpadded(items: Sequence[str]) -> dict[str, int]:
    """If the fractions in a list are all equally long, as prices are: each one's shortest form.

    Their last zeros are then padding, which they are not in a list of versions with 3.9 and 3.10.
    """
    fractions = {item: at for at, item in enumerate(items) if _FRACTION.fullmatch(item)}
    padded = len({len(item) - item.index(".") for item in fractions}) == 1
    return {_shortest(item): at for item, at in fractions.items() if padded and float(item) % 1}


def _shortest(number: str) -> str:
    return number.rstrip("0").removesuffix(".") if "." in number else number


def _float_text(number: "float | np.floating") -> str:
    if (wide := float(number)) != wide:
        return ""
    if wide.is_integer() and abs(wide) < 2**63:
        return str(int(wide))
    text = str(number)
    narrows = len(text) >= _WIDENED and abs(wide) < _MOST_NARROW and float(np.float32(wide)) == wide
    return str(np.float32(wide)) if narrows else text
