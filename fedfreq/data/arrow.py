"""Between Arrow and NumPy, by their buffers.

Arrow's own conversions import pandas wherever it is installed, which takes longer than reading
most files, and a deployed node would pay for it on every query.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedfreq.arrays import Bools, Floats, Ints

Column = Any  # A pyarrow array, whole or in chunks.


def whole(cells: Column) -> Column:
    if not isinstance(cells, pa.ChunkedArray):
        return cells
    if cells.num_chunks == 1:
        return cells.chunk(0)
    return pa.concat_arrays([pa.nulls(0, cells.type), *cells.chunks])


def to_bools(cells: Column) -> Bools:
    return np.from_dlpack(whole(cells).cast(pa.uint8())).astype(bool)


def to_floats(cells: Column) -> Floats:
    """With NaN for a missing cell."""
    numbers = np.full(len(cells), np.nan)
    present = whole(cells).drop_null().cast(pa.float64(), safe=False)
    numbers[to_bools(cells.is_valid())] = np.from_dlpack(present)
    return numbers


def from_numpy(values: Bools | Floats) -> Column:
    """Of shape (cells,). NaN becomes a missing cell."""
    if values.dtype == bool:
        return pa.Array.from_buffers(pa.bool_(), len(values), [None, _bits(values)])
    numbers = pa.py_buffer(np.ascontiguousarray(values, np.float64))
    return pa.Array.from_buffers(pa.float64(), len(values), [_bits(~np.isnan(values)), numbers])


def from_texts(texts: Sequence[str]) -> Column:
    parts = [text.encode() for text in texts]
    ends = np.cumsum([0, *map(len, parts)], dtype=np.int64)
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(b"".join(parts))]
    return pa.Array.from_buffers(pa.large_string(), len(parts), buffers).cast(pa.string())


def _bits(flags: NDArray[Any]) -> Any:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def select(cells: Column, keep: Bools) -> Column:
    return cells if keep.all() else cells.filter(from_numpy(keep))


def taken(cells: Column, at: Ints) -> Column:
    return cells.take(pa.Array.from_buffers(pa.int64(), len(at), [None, pa.py_buffer(at)]))


def encoded(text: Column) -> tuple[NDArray[np.int32], Column]:
    """Each cell's 32-bit code, and the distinct cells in order of appearance."""
    codes = whole(text).dictionary_encode()
    return np.asarray(np.from_dlpack(codes.indices), np.int32), codes.dictionary


def blank(text: Column) -> Bools:
    return np.asarray(np.from_dlpack(whole(pc.binary_length(text))) == 0)


def plain_ascii(text: Column) -> bool:
    """Whether the bytes under the cells are all ASCII. This reads them far faster than by cell."""
    chunks = text.chunks if isinstance(text, pa.ChunkedArray) else [text]
    return not pa.types.is_string_view(text.type) and all(
        np.frombuffer(chunk.buffers()[2] or b"", np.uint8).max(initial=0) < 128 for chunk in chunks
    )


def like(text: Column, pattern: str) -> Bools:
    return to_bools(pc.match_substring_regex(text, pattern))
