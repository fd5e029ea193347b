"""Pads the time that a deployed node spends on its data, up to a deadline that no item moves.

The deadline follows from the round's public parameters, and from the table's size rounded up to a
power of two. Work that the server can make as long as it likes must be done before the clock
starts: otherwise it could bring the deadline within reach of one item.
"""

from dataclasses import dataclass, field
from time import monotonic, sleep
from typing import Self

from fedfreq.users import BATCH

# Seconds allowed: several times what one core needs, so that a busy machine still meets them.
_BASE = 0.25
_PER_ROW = 4e-6  # to read, code and clean a row
_PER_GROUPING = 8e-6  # to spell and match a row's cell in a column that the server has chosen
_PER_ENTRY = 2e-7  # to hash, sort and clip a row's entry in one row of a sketch
_PER_CELL = 1e-6  # to draw a cell's noise
_PER_BATCH_CELL = 1.5e-7  # to make one batch's cell, and add it to the vector
_LEAST_ROWS = 1 << 16  # all smaller tables take the same time

BATCH_ENTRIES = 1 << 20
"""Entries that are encoded at once, which bounds the encoder's memory at about 60 MB."""


@dataclass
class Deadline:
    """A block that ends at its deadline, even if it raises; if late, at 2, 4, 8... times it.

    cells:   the vector's length
    copies:  the entries that one row of the table can make
    rows:    the table's size, to be set once it is read
    grouped: each row is also put in a group
    """

    cells: int = 0
    copies: int = 0
    rows: int = 0
    grouped: bool = False
    _start: float = field(default=0.0, init=False)

    def __enter__(self) -> Self:
        self._start = monotonic()
        return self

    def __exit__(self, *raised: object) -> None:
        rows = 1 << (max(self.rows, _LEAST_ROWS) - 1).bit_length()
        batches = rows / BATCH + rows * self.copies / BATCH_ENTRIES  # either limit ends a batch
        allowed = _BASE + rows * (
            _PER_ROW + self.grouped * _PER_GROUPING + self.copies * _PER_ENTRY
        )
        allowed += self.cells * (_PER_CELL + batches * _PER_BATCH_CELL)
        taken = monotonic() - self._start
        while allowed < taken:
            allowed *= 2
        sleep(allowed - taken)
