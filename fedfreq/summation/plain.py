"""The plain sum: one stage, in which the server sees every node's vector.

A one-hot vector travels as its number of users and their sorted cells whenever that is shorter
than the packed vector, so a reply's length tells the two forms apart. Another counted vector is
packed only as wide as the node's own users need. Under a ``listed`` layout, a few users' reports
travel singly, and any packed vector is longer than any such list.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.errors import MalformedError, RefusedError
from fedfreq.summation import listing
from fedfreq.summation.base import Sum
from fedfreq.summation.cohort import Cohort
from fedfreq.summation.residues import Layout, Residues

_ANSWERED = b"answered"


class PlainSum(Sum):
    """Adds unmasked vectors as they arrive."""

    stages = ("input",)
    input_stage = 0

    def _request(self, position: int) -> bytes:
        return b""

    def _accept(self, position: int, data: bytes) -> None:
        layout = self.layout
        if layout.listed and len(data) < _own_layout(layout, 0).packed_bytes:
            users, cells = listing.decode(layout, data)
            self._add_reports(users, np.sort(cells))
        elif layout.one_hot and not layout.listed and len(data) < layout.packed_bytes:
            cells = _decode_cells(layout, data)
            self._add_reports(len(cells), cells)
        else:
            own = _own_layout(layout, int.from_bytes(data[:8], "little"))
            self.screen(vector := Residues.unpack(own, data).signed())
            self._sum.add(Residues.of(layout, vector))

    def _add_reports(self, users: int, cells: Ints) -> None:
        self.screen(np.array([users]))
        self._sum.add_at(0, users)
        self._sum.add_ones(cells)


def plain_reply(
    state: bytes,
    request: bytes,
    cohort: Cohort,
    layout: Layout,
    session: bytes,
    vector: Callable[[], Ints],
    config: bytes = b"",
) -> tuple[bytes, bytes]:
    """Answer a PlainSum: the node's new state and its reply. Arguments as for ``secure_reply``."""
    if state:
        raise RefusedError("this node has already answered in this round")
    if request:
        raise MalformedError("the request for a plain sum must be empty")
    counts = vector()
    users = int(counts[0])
    few = layout.listed and 0 <= users < _fewest_packed(layout)
    if few and (reports := listing.encode(layout, counts)) is not None:
        return _ANSWERED, reports
    if layout.listed or not layout.one_hot or reply_bytes(layout, users) == layout.packed_bytes:
        return _ANSWERED, Residues.of(_own_layout(layout, users), counts).pack()
    return _ANSWERED, _encode_cells(layout, counts)


def reply_bytes(layout: Layout, users: int) -> int:
    if layout.listed and users < _fewest_packed(layout):
        return listing.listed_bytes(layout, users)
    count_bytes, cell_bytes = _widths(layout)
    listed = count_bytes + users * cell_bytes
    packed = _own_layout(layout, users).packed_bytes
    return min(listed, packed) if layout.one_hot and not layout.listed else packed


def _own_layout(layout: Layout, users: int) -> Layout:
    if layout.listed:
        return _narrowed(layout, max(users, _fewest_packed(layout)))
    return (
        _narrowed(layout, users)
        if layout.counted and layout.wide and not layout.one_hot
        else layout
    )


def _narrowed(layout: Layout, users: int) -> Layout:
    return replace(layout, bits=min(layout.bits, max(users, 1).bit_length() + 1))


@lru_cache(maxsize=16)
def _fewest_packed(layout: Layout) -> int:
    """The fewest users whose packed vector is no longer than the list of their reports."""
    users = 1
    while listing.listed_bytes(layout, users) < (packed := _narrowed(layout, users).packed_bytes):
        users = max(users + 1, 8 * (packed - 1) // listing.listed_bytes(layout, 8))
    return users


def _widths(layout: Layout) -> tuple[int, int]:
    """Bytes for the number of users, and for one user's cell."""
    cell_bytes = (layout.length.bit_length() + 7) // 8
    most_users = layout.packed_bytes // cell_bytes
    return (most_users.bit_length() + 7) // 8, cell_bytes


def _encode_cells(layout: Layout, counts: Ints) -> bytes:
    users = int(counts[0])
    held = (counts[1:] != 0).nonzero()[0] + 1
    repeats = counts[held]
    if counts.shape != (layout.length,) or (repeats < 0).any() or repeats.sum() != users:
        raise ValueError(f"the vector must be {layout.length} integers, one-hot for each user")
    count_bytes, cell_bytes = _widths(layout)
    digits = held.repeat(repeats).astype("<i8").view(np.uint8).reshape(users, 8)
    cells: bytes = digits[:, :cell_bytes].tobytes()
    return users.to_bytes(count_bytes, "little") + cells


def _decode_cells(layout: Layout, data: bytes) -> Ints:
    count_bytes, cell_bytes = _widths(layout)
    users = int.from_bytes(data[:count_bytes], "little")
    if len(data) != count_bytes + users * cell_bytes:
        raise MalformedError("a list of cells must hold one for each user")
    digits = np.zeros((users, 8), np.uint8)
    digits[:, :cell_bytes] = np.frombuffer(data[count_bytes:], np.uint8).reshape(-1, cell_bytes)
    cells: Ints = digits.view("<i8").ravel()
    if users and (cells[0] < 1 or cells[-1] >= layout.length or (cells[1:] < cells[:-1]).any()):
        raise MalformedError(f"cells must be sorted, and from 1 to {layout.length - 1}")
    return cells
