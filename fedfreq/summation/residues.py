"""Vectors of integers modulo powers of two: their arithmetic, their masks and their packing."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from numpy.typing import NDArray

from fedfreq.arrays import Ints
from fedfreq.errors import MalformedError

# Masks are expanded this many bytes at a time, so that they are added from the cache.
_CHUNK = 1 << 17
_ZEROS = memoryview(bytes(_CHUNK))
# AES-GCM encrypts with AES-CTR from counter 2. It starts faster, and runs at half the speed.
_SHORT, _NONCE, _TAG_BYTES = 1 << 16, bytes(12), 16
_COUNTER = modes.CTR(_NONCE + (2).to_bytes(4))
_BIT_VALUES = np.array([[1 << bit] for bit in range(8)], np.uint8)


@dataclass(frozen=True)
class Layout:
    """``length`` signed cells: the first ``wide`` of 64 bits, the others of ``bits``.

    ``one_hot`` promises that cell 0 counts the users, and that each user adds 1 to one other cell.
    ``counted`` promises only that cell 0 counts them, and that no cell is larger in size.

    Two further promises about a counted vector let its reports travel singly (listing.py). Each
    user adds 1 to ``named`` distinct cells. Or the cells form ``blocks``, and each user adds bits
    to one of them; if there are several, the first cell of each counts its users.
    """

    length: int
    bits: int
    wide: int = 0
    one_hot: bool = False
    counted: bool = False
    named: int = 0
    blocks: int = 0

    def __post_init__(self) -> None:
        sizes = self.length, self.bits, self.wide, self.named, self.blocks
        if any(type(number) is not int for number in sizes):
            raise ValueError(f"a layout's sizes are whole numbers, not {self}")
        if not (self.length >= 1 and 2 <= self.bits <= 64 and 0 <= self.wide <= self.length):
            raise ValueError(f"a layout needs a cell, 2 to 64 bits and wide <= length, not {self}")
        if self.listed and not (
            self.counted
            and self.wide == 1
            and min(self.named, self.blocks) == 0
            and max(self.named, self.blocks) < self.length
            and (self.length - 1) % (self.blocks or 1) == 0
        ):
            raise ValueError(f"reports cannot be listed in {self}")

    @property
    def listed(self) -> bool:
        return bool(self.named or self.blocks)

    @property
    def narrow(self) -> int:
        return self.length - self.wide

    @property
    def word_bytes(self) -> int:
        """The size of the smallest machine word that holds a narrow cell."""
        return 1 << ((self.bits - 1) // 8).bit_length()

    @property
    def packed_bytes(self) -> int:
        return 8 * self.wide + (self.narrow * self.bits + 7) // 8

    @property
    def mask_bytes(self) -> int:
        return 8 * self.wide + self.narrow * self.word_bytes


class Residues:
    """A vector in a layout, zero at first.

    Cells wrap at their machine word, a multiple of the modulus, so the spare high bits need
    dropping only on the way out.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._wide: NDArray[Any] = np.zeros(layout.wide, "<u8")
        self._narrow: NDArray[Any] = np.zeros(layout.narrow, f"<u{layout.word_bytes}")

    @classmethod
    def of(cls, layout: Layout, vector: Ints) -> Self:
        """Reduce ``vector``, of shape (length,)."""
        if vector.shape != (layout.length,) or vector.dtype.kind not in "iu":
            raise ValueError(f"the vector must be {layout.length} integers")
        residues = cls(layout)
        residues._wide[:] = vector[: layout.wide]
        residues._narrow[:] = vector[layout.wide :]
        return residues

    def signed(self) -> Ints:
        """The cells read as two's complement, of shape (length,)."""
        spare = 64 - self._layout.bits
        narrow = (self._narrow.astype(np.int64) << spare) >> spare
        return np.concatenate([self._wide.astype(np.int64), narrow])

    def add(self, other: "Residues") -> None:
        self._wide += other._wide
        self._narrow += other._narrow

    def add_at(self, cell: int, amount: int) -> None:
        wide = self._layout.wide
        words, index = (self._wide, cell) if cell < wide else (self._narrow, cell - wide)
        words[index] = (words.item(index) + amount) % (1 << 8 * words.itemsize)

    def add_ones(self, cells: Ints) -> None:
        """Add 1 for each time that a cell is named in ``cells``, which is sorted."""
        wide = self._layout.wide
        split = cells.searchsorted(wide)
        for words, indices in (self._wide, cells[:split]), (self._narrow, cells[split:] - wide):
            if len(indices):
                np.add.at(words, indices, words.dtype.type(1))

    def add_mask(self, seed: bytes, sign: int) -> None:
        """Add (sign 1) or subtract (sign -1) the AES-CTR stream of ``seed``, a word to a cell."""
        combine = np.add if sign > 0 else np.subtract
        if short := self._short:
            zeros, buffer, parts = short
            AESGCM(seed).encrypt_into(_NONCE, zeros, None, buffer)  # nothing reads the tag
            for cells, mask in parts:
                combine(cells, mask, cells)
            return
        stream = Cipher(algorithms.AES(seed), _COUNTER).encryptor()
        for cells, zeros, mask in self._chunks:
            stream.update_into(zeros, self._buffer)
            combine(cells, mask, cells)

    @cached_property
    def _short(self) -> tuple[memoryview, bytearray, list[tuple[Any, Any]]] | None:
        """For a short mask: its zero bytes, a buffer, and the cells beside their part of that."""
        if (size := self._layout.mask_bytes) > _SHORT:
            return None
        buffer = bytearray(size + _TAG_BYTES)
        starts = (self._wide, 0), (self._narrow, self._wide.nbytes)
        parts = [(w, np.frombuffer(buffer, w.dtype, len(w), at)) for w, at in starts if len(w)]
        return _ZEROS[:size], buffer, parts

    @cached_property
    def _buffer(self) -> bytearray:
        return bytearray(min(self._layout.mask_bytes, _CHUNK) + 15)

    @cached_property
    def _chunks(self) -> list[tuple[NDArray[Any], memoryview, NDArray[Any]]]:
        """Runs of cells, each with as many zero bytes and the buffer seen as as many words."""
        runs = [
            words[start : start + _CHUNK // words.itemsize]
            for words in (self._wide, self._narrow)
            for start in range(0, len(words), _CHUNK // words.itemsize)
        ]
        return [
            (run, _ZEROS[: run.nbytes], np.frombuffer(self._buffer, run.dtype, len(run)))
            for run in runs
        ]

    def pack(self) -> bytes:
        """The wide cells; byte 0 of every narrow cell, byte 1, ...; then likewise each last bit.

        Planes pack with a few whole-array operations, where interleaved bits would need many.
        """
        whole, rest = divmod(self._layout.bits, 8)
        planes = self._planes()
        parts = [self._wide.tobytes(), planes[:whole].tobytes()]
        if rest:
            bits = np.ascontiguousarray(planes[whole]) & _BIT_VALUES[:rest]
            parts.append(np.packbits(bits, bitorder="little").tobytes())
        return b"".join(parts)

    @classmethod
    def unpack(cls, layout: Layout, data: bytes) -> Self:
        if len(data) != layout.packed_bytes:
            raise MalformedError(f"a vector takes {layout.packed_bytes} bytes, not {len(data)}")
        whole, rest = divmod(layout.bits, 8)
        residues = cls(layout)
        residues._wide[:] = np.frombuffer(data, "<u8", layout.wide)
        packed = np.frombuffer(data, np.uint8)[8 * layout.wide :]
        planes, cells = residues._planes(), layout.narrow
        for index in range(whole):
            planes[index] = packed[index * cells : (index + 1) * cells]
        if rest:
            bits = np.unpackbits(packed[whole * cells :], bitorder="little")
            if bits[rest * cells :].any():
                raise MalformedError("a vector's padding bits must be zero")
            values = bits[: rest * cells].reshape(rest, cells) * _BIT_VALUES[:rest]
            planes[whole] = np.bitwise_or.reduce(values)
        return residues

    def _planes(self) -> NDArray[np.uint8]:
        """A view of the narrow cells' bytes, of shape (word_bytes, narrow)."""
        return self._narrow.view(np.uint8).reshape(-1, self._layout.word_bytes).T
