"""One pass of the search: a beam over the prefixes of every length at once.

A prefix's score is the log odds that it is there. It is its parent's, capped near even odds, plus
the log chance of its last byte, plus the log likelihood ratios of that byte's rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedfreq.arrays import Floats, Ints, Words
from fedfreq.protocols.discovery.code import BLOCK, BLOCKS, BYTES, TreeCode
from fedfreq.protocols.discovery.evidence import UNIT, Scores
from fedfreq.protocols.discovery.spelling import START, ByteSample, Spelling, after, lacking

CERTAIN = -1 * UNIT  # under even odds, since many rare strings can make up a frequent prefix
_HOPELESS = -16 * UNIT  # low enough to outlast one byte whose only row was spoilt
_SURE = 2 * UNIT  # a prefix with this score teaches the next pass how strings are spelled
_SURE_OF = 16  # at most one in so many does, which bounds the time of learning
_ON_A_PATH = -3 * UNIT  # that a found string's prefix leads to another string too
_NEVER = -1000 * UNIT  # leaves room in 16 bits for the most rows that a byte can have
_SLICES = 8192  # that are read at once, so that they stay in the processor's cache
_PER_BLOCK, _PER_PREFIX = 3, 6  # what these add to the work, which is counted in slices


@dataclass(frozen=True, eq=False)
class Candidates:
    """Whole strings, with their (strings,) keys and log odds in nats. No check row was read.

    steps: for each depth, the (prefixes,) parent and byte of those that were kept
    place: (strings,) of each string among the prefixes at its last depth
    sure:  the bytes that the pass was sure of, whether or not their strings came to an end
    """

    key: Words
    odds: Floats
    length: Ints
    place: Ints
    steps: list[tuple[NDArray[np.int32], NDArray[np.uint8]]]
    sure: ByteSample

    def strings(self, chosen: Ints) -> list[bytes]:
        length, place = self.length[chosen], self.place[chosen]
        text = np.zeros((len(chosen), len(self.steps)), np.uint8)
        for depth in range(int(length.max(initial=0)) - 1, -1, -1):
            long, (parent, byte) = length > depth, self.steps[depth]
            text[long, depth], place[long] = byte[place[long]], parent[place[long]]
        return [row[:size].tobytes() for row, size in zip(text, length.tolist(), strict=True)]


class Beam:
    """Reads (prefix rows, ring) ``ratios``, keeping at most ``width`` prefixes at each depth."""

    def __init__(self, code: TreeCode, ratios: Scores, spelling: Spelling, width: int) -> None:
        self.code, self.spelling, self.width, self.work = code, spelling, width, 0
        # Each row goes on past the ring's end, and a last row of zeros is read in place of none.
        padded = np.pad(np.hstack((ratios, ratios[:, :BLOCK])), ((0, 1), (0, 0)))
        # As overlapping records, slices are copied twice as fast as the rows of a strided array.
        self._slices = np.ndarray(padded.size - BLOCK, f"V{2 * BLOCK}", padded, strides=2)
        self._stride = padded.shape[1]
        chance = spelling.chance.reshape(-1, BLOCK)
        self._chance = _scores(chance)
        self._block_chance = _scores(chance.sum(axis=1)).reshape(-1, BLOCKS)

    def read(self, strings: float, work: int, paths: Sequence[bytes] = ()) -> Candidates:
        """Look for about so many ``strings``. The beam narrows as the ``work`` runs out.

        The prefixes of ``paths`` are followed whatever their rows say.
        """
        code, length = self.code, np.arange(1, self.code.max_length + 1)
        key, context = code.root(length), np.full(len(length), START)
        score = _scores(self.spelling.length_chance * strings).astype(np.int64)
        path_length = np.array([len(path) for path in paths], np.int64)
        path_bytes = np.array(paths, f"S{code.max_length}").view(np.uint8)
        path_bytes, trail = path_bytes.reshape(-1, code.max_length), path_length - 1
        place, steps, ends, sure = length, [], [], []
        for depth in range(code.max_length):
            width = max(int(self.width * min(2 - 2 * self.work / work, 1)), BLOCK)
            child, score = self._extend(depth, key, length, context, score, width)
            if (going := path_length > depth + 1).any():
                wanted = trail[going] * BYTES + path_bytes[going, depth]
                child, score = _including(child, score, wanted)
                trail[going] = np.searchsorted(child, wanted)
            parent, byte = child // BYTES, child % BYTES
            length, context = length[parent], context[parent]
            steps.append((place[parent].astype(np.int32), byte.astype(np.uint8)))
            clear = np.flatnonzero(score > _SURE)[: self.width // _SURE_OF]
            sure.append((context[clear], byte[clear], length[clear]))
            key, context = key[parent] + code.byte_word(depth, byte), after(context, byte)
            left = length - depth - 1
            done = np.flatnonzero((left == 0) & (lacking(context) == 0))
            ends.append((key[done], score[done] / UNIT, length[done], done))
            if not len(place := np.flatnonzero(left >= np.maximum(lacking(context), 1))):
                break
            key, length, context = key[place], length[place], context[place]
            score, trail = np.minimum(score[place], CERTAIN), np.searchsorted(place, trail)
        context, byte, length = map(np.concatenate, zip(*sure, strict=True))
        whole, odds, size, place = map(np.concatenate, zip(*ends, strict=True))
        sample = ByteSample(context, byte, length[context == START])
        return Candidates(whole, odds, size, place, steps, sample)

    def _extend(
        self, depth: int, key: Words, length: Ints, context: Ints, score: Ints, width: int
    ) -> tuple[Ints, Ints]:
        """The best ``width`` children, as 256 x parent + byte in rising order, and their scores."""
        code, state = self.code, self.spelling.state(context)
        promise = (score[:, None] + self._block_chance[state]).ravel()
        blocks = np.flatnonzero(promise > _cut(promise, width + width // 2, _HOPELESS))
        parent, block = blocks // BLOCKS, blocks % BLOCKS
        keys, length = key[parent] + code.block_word(depth, block), length[parent]
        first, stop = code.first_turn(length, depth), code.first_turn(length, depth + 1)
        chance, base = state[parent] * BLOCKS + block, score[parent].astype(np.int16)

        floor, start, kept = _HOPELESS, 0, 0
        found = [(np.zeros(0, np.int64), np.zeros(0, np.int16))]
        while start < len(blocks):
            rows = -(-code.prefix_rows // int(length[start]))  # the shortest strings come first
            some = slice(start, start + _SLICES // (rows + 1))
            turn = first[some] + np.arange(rows)[:, None]
            row = code.row(length[some], np.where(turn < stop[some], turn, code.prefix_rows))
            at = code.port(keys[some], row)
            at += row * self._stride
            total = self._slices[at].view(np.int16).reshape(rows, -1, BLOCK).sum(0, np.int16)
            total += self._chance.take(chance[some], axis=0)
            total += base[some, None]
            good = np.flatnonzero(total > floor)
            found.append((good + start * BLOCK, total.take(good)))
            self.work += (rows + _PER_BLOCK) * len(total)
            start, kept = some.stop, kept + len(good)
            if kept > 2 * width or start >= len(blocks):
                child, scores = map(np.concatenate, zip(*found, strict=True))
                floor = _cut(scores, width, floor)
                good = np.flatnonzero(scores > floor)
                found, kept = [(child[good], scores[good])], len(good)
        child, scores = found[0]
        self.work += _PER_PREFIX * len(child)
        return blocks[child // BLOCK] * BLOCK + child % BLOCK, scores.astype(np.int64)


def _scores(chance: Floats) -> Scores:
    with np.errstate(divide="ignore"):
        return np.asarray(np.rint(np.maximum(UNIT * np.log(chance), _NEVER)), np.int16)


def _cut(scores: Ints | Scores, most: int, floor: int) -> int:
    """The least value from ``floor`` up that at most so many scores are above."""
    if len(scores) <= most:
        return floor
    return max(int(np.partition(scores.astype(np.int32), -most - 1)[-most - 1]), floor)


def _including(child: Ints, score: Ints, wanted: Ints) -> tuple[Ints, Ints]:
    every = np.union1d(child, wanted)
    scores = np.full(len(every), _NEVER)
    scores[np.searchsorted(every, child)] = score
    np.maximum.at(scores, np.searchsorted(every, wanted), _ON_A_PATH)
    return every, scores
