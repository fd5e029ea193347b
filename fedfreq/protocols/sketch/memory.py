"""What reading a query's sums takes in memory, so that one that cannot fit is refused at once."""

from collections.abc import Iterator

from fedfreq.errors import InputError
from fedfreq.protocols.sketch.mechanism import CountSketch

MAX_BYTES = 8e9
MAX_EDGES = 1_000_000_000  # an edge is one slot's place in one row of one table
MOST_HELPED = 5_000_000  # cells of a dense round that the others help to read, at 400 bytes each
_BLOCK_EDGES = 1 << 22  # handled at once, which keeps the temporary arrays small
# The slots that keep a message on every edge are limited, and so is the cost of a pass.
_STRONG_PER_CELL, _STRONG_EXTRA, _STRONG_EDGES = 4, 500, 20_000_000
# Peak bytes, measured and rounded up: of the process, and for each of these things.
_PROCESS, _ITEM, _SLOT, _EDGE, _STRONG_EDGE, _CELL, _KEPT_CELL = 4e8, 200, 130, 4, 64, 200, 8


def blocks(slots: int, rows: int) -> Iterator[slice]:
    """Runs of slots that cover them all, and have few enough edges to handle at once."""
    step = max(_BLOCK_EDGES // rows, 1)
    return (slice(first, min(first + step, slots)) for first in range(0, slots, step))


def most_strong(cells: int, rows: int) -> int:
    """How many slots may keep messages, given the largest table's cells and all tables' rows."""
    return min(_STRONG_PER_CELL * cells + _STRONG_EXTRA, max(_STRONG_EDGES // rows, 1))


def decoding_bytes(sketch: CountSketch, rounds: int, tables: int) -> float:
    """The joint decoder's peak for so many rounds, which have so many distinct hashes."""
    rows, cells = sketch.rows * tables, sketch.rows * sketch.width
    held = _PROCESS + _ITEM * sketch.domain_size + _KEPT_CELL * rounds * sketch.length
    held += (_SLOT + _EDGE * rows) * sketch.slots
    if sketch.dense:  # nothing collides, so no message is passed
        return held
    strong = min(most_strong(cells, rows), sketch.slots)
    return held + _STRONG_EDGE * strong * rows + _CELL * cells * tables


def check_decodable(sketch: CountSketch, rounds: int, tables: int) -> None:
    """Raise InputError unless the joint decoder fits. The arguments are `decoding_bytes`'s."""
    mend = "or give --hashes shared or --estimator median"
    if sketch.slots * sketch.rows * tables > MAX_EDGES:
        raise InputError(
            f"items x rows x rounds is at most {MAX_EDGES:,} for the joint decoder: lower "
            f"--rounds or --rows, {mend}"
        )
    if (needed := decoding_bytes(sketch, rounds, tables)) > MAX_BYTES:
        raise InputError(
            f"the joint decoder would need about {needed / 1e9:,.1f} GB, and may take "
            f"{MAX_BYTES / 1e9:g}: lower --rounds, --rows or --width, {mend}"
        )
