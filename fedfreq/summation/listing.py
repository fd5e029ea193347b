"""A few users' local reports, each in as few bits as its kind needs.

A node holds only the sum of its reports, so it sends some reports that have that sum. Under a
layout with ``named``, a report is that many cells in rising order, in the code of Elias and Fano:
the low bits of each, then a 1 for each after as many 0s as its high bits have risen. With
``blocks``, it is the number of its block, then a bit for each of the block's cells.

A report takes at least a byte, so that a list's length tells how many it holds.
"""

import numpy as np

from fedfreq.arrays import Bools, Ints
from fedfreq.errors import MalformedError
from fedfreq.summation.residues import Layout


def report_bits(layout: Layout) -> int:
    if layout.named:
        low, high = _split(layout)
        return layout.named * low + high
    return (layout.blocks - 1).bit_length() + _block_bits(layout)


def listed_bytes(layout: Layout, users: int) -> int:
    return (users * _stride(layout) + 7) // 8


def encode(layout: Layout, vector: Ints) -> bytes | None:
    """None if no reports of the layout's kind add up to the (length,) vector."""
    users, tally = int(vector[0]), vector[1:]
    if tally.min() < 0 or tally.max() > users:
        return None
    parts = (_named if layout.named else _blocked)(layout, users, tally)
    if parts is None:
        return None
    padding = np.zeros((users, _stride(layout) - report_bits(layout)), bool)
    return np.packbits(np.hstack((*parts, padding))).tobytes()


def decode(layout: Layout, data: bytes) -> tuple[int, Ints]:
    """The number of reports, and every cell after cell 0 that each raises."""
    users, stride = 8 * len(data) // _stride(layout), _stride(layout)
    bits = np.unpackbits(np.frombuffer(data, np.uint8)).view(bool)
    reports, spare = np.split(
        bits[: users * stride].reshape(users, stride), [report_bits(layout)], 1
    )
    if len(data) != listed_bytes(layout, users) or spare.any() or bits[users * stride :].any():
        raise MalformedError("a list must hold whole reports, and nothing else")
    return users, 1 + (_named_cells if layout.named else _blocked_cells)(layout, reports)


def _stride(layout: Layout) -> int:
    return max(report_bits(layout), 8)


def _split(layout: Layout) -> tuple[int, int]:
    """The low bits of each cell, and the bits that all the high parts take together."""
    last = layout.length - 2
    splits = [(low, layout.named + (last >> low)) for low in range(last.bit_length())]
    return min([(last.bit_length(), 0), *splits], key=lambda s: layout.named * s[0] + s[1])


def _block_bits(layout: Layout) -> int:
    return (layout.length - 1) // layout.blocks - (layout.blocks > 1)


def _named(layout: Layout, users: int, tally: Ints) -> list[Bools] | None:
    named, (low, high) = layout.named, _split(layout)
    held = np.flatnonzero(tally != 0)
    if tally[held].sum() != users * named:
        return None
    # Dealing the cells out in turn gives no user one twice, since none occurs more often than they.
    cells = held.repeat(tally[held]).reshape(named, users).T
    marks = np.zeros((users, high), bool)
    if high:
        np.put_along_axis(marks, (cells >> low) + np.arange(named), True, axis=1)
    return [_digits(cells, low).reshape(users, named * low), marks]


def _named_cells(layout: Layout, reports: Bools) -> Ints:
    users, named, (low, high) = len(reports), layout.named, _split(layout)
    lows, marks = np.split(reports, [named * low], axis=1)
    cells = _number(lows.reshape(users, named, low))
    if high:
        if (marks.sum(axis=1) != named).any():
            raise MalformedError(f"a report must name {named} cells")
        cells += (marks.nonzero()[1].reshape(users, named) - np.arange(named)) << low
    if (cells[:, 1:] <= cells[:, :-1]).any() or (cells >= layout.length - 1).any():
        raise MalformedError("a report's cells must rise, and lie in the vector")
    return cells.ravel()


def _blocked(layout: Layout, users: int, tally: Ints) -> list[Bools] | None:
    table = tally.reshape(layout.blocks, -1)
    picked, table = (table[:, 0], table[:, 1:]) if layout.blocks > 1 else (np.array([users]), table)
    if picked.sum() != users or (table > picked[:, None]).any():
        return None
    block = np.arange(layout.blocks).repeat(picked)
    rank = np.arange(users) - (picked.cumsum() - picked)[block]
    return [_digits(block, (layout.blocks - 1).bit_length()), table[block] > rank[:, None]]


def _blocked_cells(layout: Layout, reports: Bools) -> Ints:
    number, bits = np.split(reports, [(layout.blocks - 1).bit_length()], axis=1)
    if ((block := _number(number)) >= layout.blocks).any():
        raise MalformedError(f"there are only {layout.blocks} blocks")
    if layout.blocks > 1:
        bits = np.column_stack((np.ones(len(bits), bool), bits))
    user, place = bits.nonzero()
    return np.asarray(block[user] * bits.shape[1] + place)


def _digits(numbers: Ints, bits: int) -> Bools:
    return np.asarray(numbers[..., None] >> np.arange(bits) & 1, bool)


def _number(digits: Bools) -> Ints:
    return np.asarray(digits @ (1 << np.arange(digits.shape[-1])))
