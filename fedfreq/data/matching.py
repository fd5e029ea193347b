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

    def prepared(self) -> "Matcher":
        """After this, no work is in proportion to the list, whatever the names are."""
        _ = self._exact, self._loose
        return self

    def match(self, names: Sequence[str]) -> tuple[Ints, Bools]:
        """(names,) each name's position in the list or -1, and whether it matched only loosely."""
        found = np.fromiter(map(self._exact.get, names, repeat(-1)), np.int64, len(names))
        missed = found < 0
        found[missed] = [self._loosely(names[at]) for at in np.flatnonzero(missed).tolist()]
        return found, missed & (found >= 0)

    def _loosely(self, name: str) -> int:
        composed, forms = self._loose
        return composed.get(normalize("NFC", name), forms.get(folded(name), -1))

    @cached_property
    def _exact(self) -> dict[str, int]:
        return dict(zip(self._items, range(len(self._items)), strict=True))

    @cached_property
    def _loose(self) -> tuple[dict[str, int], dict[str, int]]:
        """A folded form that several items have names none of them."""
        listed, forms = list(enumerate(self._items)), dict[str, int]()
        for at, item in listed:
            if forms.setdefault(form := folded(item), at) != at:
                forms[form] = -1
        return {normalize("NFC", item): at for at, item in listed if not item.isascii()}, forms


def distinct(names: tuple[str, ...]) -> tuple[Ints, tuple[str, ...]]:
    """Without a list: (names,) each one's position among the strings with joined accents."""
    composed = tuple(name if name.isascii() else normalize("NFC", name) for name in names)
    if composed == names:
        return np.arange(len(names)), names
    index = {name: at for at, name in enumerate(sorted(set(composed)))}
    return np.fromiter(map(index.__getitem__, composed), np.int64, len(names)), tuple(index)
