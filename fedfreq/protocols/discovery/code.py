"""Where a string goes in each row of the table: a tree code, which can be read byte by byte.

A string of l bytes gives each byte about 1 / l of the *prefix rows*. Those rows hash the length and
the bytes up to that one. The *check rows* hash the whole string.

A place in a row is a *port* on a ring. The ring passes over the row's cells once for each *lane*,
and a lane has a sign in each round. The low six bits of a prefix's last byte are not hashed but
added to the port, so the server reads the 64 bytes of a *block* as one slice of the ring.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fedfreq.arrays import Ints, Words
from fedfreq.protocols.sketch import hashing

BLOCK, BLOCKS, BYTES = 64, 4, 256
_WORDS = BYTES + BLOCKS + 1
_SHORT = 20  # bytes
_GOLDEN = 40503  # 2^16 over the golden ratio, whose multiples spread evenly
_ROW_KEY, _SLOT_KEY = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD1B54A32D192ED03)


def spelled(text: str) -> bytes:
    """The bytes that are hashed. What is no text, or is empty, gets some that are never listed."""
    return text.encode(errors="surrogatepass") or b"\xff"


def lane_signs(patterns: int, phase: int) -> Ints:
    """(2 x patterns,) the sign of each lane in a round of that phase.

    The patterns are Walsh functions of the phase, so strings in lanes of different patterns cancel
    over the rounds, as if the row were so many times wider.
    """
    lane = np.arange(2 * patterns)
    return np.where(np.bitwise_count(lane & (2 * phase + 1)) & 1, -1, 1)


@dataclass(frozen=True)
class TreeCode:
    """A prefix's *key* is the sum of a random word for the length and one for each byte."""

    salt: int
    max_length: int
    prefix_rows: int
    check_rows: int
    width: int
    patterns: int

    @property
    def rows(self) -> int:
        return self.prefix_rows + self.check_rows

    @property
    def ring(self) -> int:
        return 2 * self.patterns * self.width

    def root(self, length: Ints) -> Words:
        """The key of the empty prefix, for strings of each length."""
        return self.byte_word(length - 1, BYTES + BLOCKS)

    def byte_word(self, depth: Ints | int, byte: Ints | int) -> Words:
        return _words(self.salt, self.max_length).take(depth * _WORDS + byte)

    def block_word(self, depth: Ints | int, block: Ints) -> Words:
        return self.byte_word(depth, BYTES + block)

    def first_turn(self, length: Ints, depth: Ints | int) -> Ints:
        """A string takes the prefix rows in turn. This is the first for the byte at ``depth``."""
        return -(-depth * self.prefix_rows // length)

    def row(self, length: Ints, turn: Ints) -> Ints:
        """The row that strings of each length take at each turn, or ``prefix_rows`` after all."""
        return _orders(self.prefix_rows).take(turn + (length > _SHORT) * (self.prefix_rows + 1))

    def port(self, key: Words, row: Ints) -> Ints:
        """Hashes keys, in the rows that they broadcast with, onto the ring."""
        return hashing.buckets(key + row.view(np.uint64) * _ROW_KEY, self.salt, 1, self.ring)

    def whole_ports(self, keys: Words, rows: slice, number: Ints | int = 0) -> Ints:
        """(rows, strings) in rows that hash the keys of whole strings, each with a number."""
        keys = keys + np.atleast_1d(number).astype(np.uint64) * _SLOT_KEY
        return self.port(keys, np.arange(rows.start, rows.stop)[:, None])

    def check_ports(self, keys: Words) -> Ints:
        return self.whole_ports(keys, slice(self.prefix_rows, self.rows))

    def ports(self, strings: Sequence[bytes]) -> tuple[Ints, Words]:
        """The (rows, strings) ports and the (strings,) keys of 1 to max_length bytes each."""
        length = np.fromiter(map(len, strings), np.int64, len(strings))
        first = length.cumsum() - length
        byte = np.frombuffer(b"".join(strings), np.uint8).astype(np.int64)
        depth = np.arange(len(byte)) - first.repeat(length)
        word = self.byte_word(depth, byte)
        before = word.cumsum() - word
        before += (self.root(length) - before[first]).repeat(length)
        whole = (before + word)[first + length - 1]

        row = np.arange(self.prefix_rows)[:, None]
        turns = np.argsort(_orders(self.prefix_rows)[:, :-1]).T
        at = first + turns.take(length > _SHORT, axis=1) * length // self.prefix_rows
        ports = self.port((before + self.block_word(depth, byte // BLOCK)).take(at), row)
        ports += (byte % BLOCK).take(at)
        ports[ports >= self.ring] -= self.ring
        return np.vstack((ports, self.check_ports(whole))), whole

    def places(self, ports: Ints, phase: int) -> tuple[Ints, Ints]:
        """The buckets and the signs of ports, in a round of that phase."""
        lane = ports // self.width
        return ports - lane * self.width, lane_signs(self.patterns, phase).take(lane)


@lru_cache(maxsize=4)
def _words(salt: int, max_length: int) -> Words:
    """(max_length, 261) for each depth: a word for each byte, each block, and that length."""
    drawn = hashlib.shake_128(f"discovery {salt}".encode()).digest(8 * max_length * _WORDS)
    return np.frombuffer(drawn, "<u8").astype(np.uint64).reshape(max_length, _WORDS)


@lru_cache(maxsize=4)
def _orders(rows: int) -> Ints:
    """(2, rows + 1) the order of the prefix rows, for short strings and for long ones.

    Many short strings share their first bytes, which crowds the first rows. A long string has few
    rows a byte and could not pass that stretch, so it takes the rows in scattered order.
    """
    turn = np.arange(rows + 1)
    return np.array([turn, np.append(np.argsort(turn[1:] * _GOLDEN % 2**16), rows)])
