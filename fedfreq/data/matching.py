"""Which item of a list a cell's text names. It depends on that cell and the list alone."""

from collections.abc import Sequence
from functools import cached_property
from itertools import repeat
from unicodedata import normalize

import numpy as np

from fedfreq.arrays import Bools, Ints
from fedfreq.spelling import folded


class Matcher:
    """Tries the text as typed, then with its accents joined, and then in its folded form."""

    def __init__(self, items: Sequence[str]) -> None:
        self._items = items
        self._exact: dict[str, int] | None = None

    def prepared(self) -> "Matcher":
        """After this, no work is in proportion to the list, whatever the names are."""
        self._exact, _ = _index(self._items), self._loose
        return self

    def match(self, names: Sequence[str]) -> tuple[Ints, Bools]:
        """(names,) each distinct name's position in the list or -1, and if it matched loosely."""
        if self._exact is None and len(names) < len(self._items):  # index the shorter side
            place, found = _places(self._items, _index(names)), np.full(len(names) + 1, -1)
            found[place] = np.arange(len(place))
            found = found[:-1]
        else:
            found = _places(names, self._exact or _index(self._items))
        missed = found < 0
        found[missed] = [self._loosely(names[at]) for at in np.flatnonzero(missed).tolist()]
        return found, missed & (found >= 0)

    def _loosely(self, name: str) -> int:
        composed, forms = self._loose
        return composed.get(normalize("NFC", name), forms.get(folded(name), -1))

    @cached_property
    def _loose(self) -> tuple[dict[str, int], dict[str, int]]:
        """A folded form that several items have names none of them."""
        listed, forms = list(enumerate(self._items)), dict[str, int]()
        for at, item in listed:
            if forms.setdefault(form := folded(item), at) != at:
                forms[form] = -1
        return {normalize("NFC", item): at for at, item in listed if not item.isascii()}, forms


def _index(texts: Sequence[str]) -> dict[str, int]:
    return dict(zip(texts, range(len(texts)), strict=True))


def _places(texts: Sequence[str], index: dict[str, int]) -> Ints:
    return np.fromiter(map(index.get, texts, repeat(-1)), np.int64, len(texts))


def distinct(names: tuple[str, ...]) -> tuple[Ints, tuple[str, ...]]:
    """Without a list: (names,) each one's position among the strings with joined accents."""
    composed = tuple(name if name.isascii() else normalize("NFC", name) for name in names)
    if composed == names:
        return np.arange(len(names)), names
    ordered = tuple(sorted(set(composed)))
    return _places(composed, _index(ordered)), ordered
