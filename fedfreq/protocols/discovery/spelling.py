"""The search's prior over strings, learned from what it has read so far and from no language.

A byte's *context* is the three bytes before it, and how many bytes its character still lacks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.protocols.discovery.code import BYTES

_ORDER = 3
_HISTORY = (1 << 8 * _ORDER) - 1
START = _HISTORY  # the context of a first byte, which no UTF-8 can give
_CONCENTRATIONS = np.geomspace(0.5, 2048, 13)  # the weights that a shorter context may be given
_MOST_CONTEXTS = 2048  # of each order, which bounds the time and memory of learning
_NOVEL = 0.01  # the weight left for bytes that nothing foretold
_NOVEL_LENGTHS = 3.0  # in strings, the weight of the first guess at a length
_NEIGHBOURS = (0.04, 0.13, 0.66, 0.13, 0.04)  # a length speaks for those beside it too

_LACKING = np.searchsorted([0xC0, 0xE0, 0xF0], np.arange(BYTES), side="right")


def _any_text() -> Floats:
    """(4, 256) the chance of each byte in UTF-8, by how many its character lacks."""
    chance = np.zeros((4, BYTES))
    chance[0, :0x80], chance[0, 0x20:0x7F], chance[0, 0xC2:0xF5] = 0.05, 1, 0.5
    chance[1:, 0x80:0xC0] = 1
    return np.asarray(chance / chance.sum(axis=1, keepdims=True))


_ANY_TEXT = _any_text()


def lacking(context: Ints) -> Ints:
    return context >> 8 * _ORDER


def after(context: Ints, byte: Ints) -> Ints:
    """The context of the next byte."""
    left = np.maximum(lacking(context) - 1, _LACKING.take(byte))
    return np.asarray((context << 8 | byte) & _HISTORY | left << 8 * _ORDER)


@dataclass(frozen=True, eq=False)
class ByteSample:
    """(bytes,) bytes in their contexts, and the (strings,) lengths that they were seen in."""

    context: Ints
    byte: Ints
    length: Ints

    @classmethod
    def of(cls, strings: Sequence[bytes] = ()) -> Self:
        """Of valid UTF-8, in which the bytes before any byte say what its character lacks."""
        pad = START.to_bytes(_ORDER)
        padded = np.frombuffer(pad + pad.join(strings), np.uint8).astype(np.int64)
        at = np.flatnonzero(padded != pad[0])
        context = np.full(len(at), START)
        for back in range(_ORDER, 0, -1):
            context = np.where(
                padded[at - back] == pad[0], START, after(context, padded[at - back])
            )
        return cls(context, padded[at], np.array([len(s) for s in strings], np.int64))

    def __add__(self, other: Self) -> Self:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*map(np.concatenate, pairs))


class Spelling:
    """Each order of context is a Dirichlet posterior around the order below.

    Its concentration is the one that best foretells each byte of the sample from the others, so an
    order that does not help, as in random strings, drops out.

    chance:        (states, 256) of each byte
    length_chance: (max_length,) of the lengths from 1
    foretold:      (bytes,) the chance of each byte of the sample, given the others
    """

    def __init__(self, sample: ByteSample, max_length: int) -> None:
        pairs, copies = np.unique(sample.context * BYTES + sample.byte, return_counts=True)
        context, byte = np.divmod(pairs, BYTES)
        table, state = _ANY_TEXT, lacking(context)
        chance = np.maximum(table[state, byte], _NOVEL / BYTES)
        self._orders: list[tuple[int, Ints, int]] = []
        kinds = np.arange(len(table))
        for order in range(_ORDER + 1):
            # Shorter contexts are for what the longest has not seen, so they ignore its repeats.
            times = copies if order == _ORDER else np.ones(len(pairs))
            mask = ~_HISTORY | (1 << 8 * order) - 1
            keys, first, which = np.unique(context & mask, return_index=True, return_inverse=True)
            pair = np.unique(which * BYTES + byte, return_inverse=True)[1]
            seen, repeats = np.bincount(which, times), np.bincount(pair, times)
            weight = _CONCENTRATIONS[:, None]
            tried = (repeats[pair] - 1 + weight * chance) / (seen[which] - 1 + weight)
            best = int((np.log(tried) @ times).argmax())
            kept = np.sort(np.argsort(-seen, kind="stable")[:_MOST_CONTEXTS])
            kept = kept[seen[kept] > 1]
            if best == len(_CONCENTRATIONS) - 1 or not len(kept):
                continue
            place = np.full(len(keys), -1)
            place[kept] = np.arange(len(kept))
            used = place[which] >= 0
            cells = (place[which] * BYTES + byte)[used]
            counts = np.bincount(cells, times[used], len(kept) * BYTES).reshape(-1, BYTES)
            own = counts + weight[best] * table[state[first[kept]]]
            self._orders.append((mask, keys[kept], len(table)))
            state = np.where(used, len(table) + place[which], state)
            table = np.vstack((table, own / own.sum(axis=1, keepdims=True)))
            kinds, chance = np.append(kinds, lacking(keys[kept])), tried[best]
        self.chance = (1 - _NOVEL) * table + _NOVEL * _ANY_TEXT[kinds]
        self.foretold = chance[np.searchsorted(pairs, sample.context * BYTES + sample.byte)]

        lengths = np.bincount(sample.length - 1, minlength=max_length)
        edge = len(_NEIGHBOURS) // 2
        guess = 1 / np.sqrt(np.arange(1, max_length + 1))
        weights = np.convolve(lengths, _NEIGHBOURS)[edge:-edge]
        weights += _NOVEL_LENGTHS * guess / guess.sum()
        self.length_chance = weights / weights.sum()

    def state(self, context: Ints) -> Ints:
        """The row of ``chance`` for each context: that of its longest part that was seen."""
        state = lacking(context)
        for mask, keys, first in self._orders:
            wanted = context & mask
            place = np.searchsorted(keys[:-1], wanted)
            state = np.where(keys.take(place) == wanted, first + place, state)
        return state
