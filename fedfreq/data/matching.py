"""Which item of a list a cell's text names. It depends on that cell and the list alone."""

from collections.abc import Sequence
from functools import cached_property
from unicodedata import normalize

import numpy as np

from fedfreq.arrays import Bools, Ints, Words
from fedfreq.spelling import fingerprints, folded, unpadded


class Matcher:
    """Tries the text as typed, then with its accents joined, and then in its folded form."""

    def __init__(self, items: Sequence[str], prints: Words | None = None) -> None:
        """Texts are compared by their fingerprints. ``prints`` saves hashing the items again."""
        prints = fingerprints(items) if prints is None else prints
        self._items, order = items, prints.argsort()
        # One entry more, for a name that sorts after them all.
        self._order, self._prints = np.append(order, -1), np.append(prints[order], np.uint64(0))
        # A search finds the first of equal fingerprints, so such items are left to their text.
        self._order[np.flatnonzero(np.diff(self._prints[:-1]) == 0)] = -1

    def prepared(self) -> "Matcher":
        """After this, no work is in proportion to the list, whatever the names are."""
        _ = self._loose
        return self

    def match(self, names: Sequence[str]) -> tuple[Ints, Bools]:
        """(names,) each distinct name's position in the list or -1, and if it matched loosely."""
        prints, at = fingerprints(names), np.empty(len(names), np.int64)
        order = prints.argsort()  # a search is much faster in order
        at[order] = self._prints[:-1].searchsorted(prints[order])
        found = np.where(self._prints[at] == prints, self._order[at], -1)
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
        composed = {normalize("NFC", item): at for at, item in listed if not item.isascii()}
        return composed, unpadded(self._items) | forms


def distinct(names: tuple[str, ...]) -> tuple[Ints, tuple[str, ...]]:
    """Without a list: (names,) each one's position among the strings with joined accents."""
    composed = tuple(name if name.isascii() else normalize("NFC", name) for name in names)
    if composed == names:
        return np.arange(len(names)), names
    ordered = tuple(sorted(set(composed)))
    # Not by fingerprint: one user's string could then be made to collide with another's.
    place = dict(zip(ordered, range(len(ordered)), strict=True))
    return np.fromiter(map(place.get, composed), np.int64, len(composed)), ordered
