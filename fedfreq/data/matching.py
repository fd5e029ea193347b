"""Which item of a list a cell's text names."""

from itertools import repeat
from unicodedata import normalize

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.domain import Domain


def item_index(domain: Domain) -> dict[str, int]:
    """Each item's position, also under its composed form: some systems save accents apart."""
    items = domain.items
    index = {normalize("NFC", item): at for at, item in enumerate(items) if not item.isascii()}
    index.update(zip(items, range(len(items)), strict=True))
    return index


def positions(names: tuple[str, ...], domain: Domain, index: dict[str, int] | None = None) -> Ints:
    """(names,) each name's position in the domain, or -1.

    Given the domain's ``index``, no work is in proportion to the domain, whatever the names are.
    """
    if index is None and names == domain.items:
        return np.arange(len(names))
    index = index or item_index(domain)
    found = np.fromiter(map(index.get, names, repeat(-1)), np.int64, len(names))
    missed = np.flatnonzero(found < 0)
    found[missed] = [index.get(normalize("NFC", names[at]), -1) for at in missed.tolist()]
    return found


def distinct(names: tuple[str, ...]) -> tuple[Ints, tuple[str, ...]]:
    """Without a list: the strings in composed form, in order, and (names,) each name's position."""
    composed = tuple(name if name.isascii() else normalize("NFC", name) for name in names)
    if composed == names:
        return np.arange(len(names)), names
    index = {name: at for at, name in enumerate(sorted(set(composed)))}
    return np.fromiter(map(index.__getitem__, composed), np.int64, len(names)), tuple(index)
