"""The threshold: how many users a typical string needs to be found half of the time.

Strings like the found ones are planted in what the search left, and scored as the
beam would score them. So it allows for the noise, the crowding and the strings' own spelling.
"""

import math

import numpy as np

from fedfreq.protocols.discovery.beam import CERTAIN
from fedfreq.protocols.discovery.evidence import UNIT, Evidence
from fedfreq.protocols.discovery.residual import Residual
from fedfreq.protocols.discovery.search import ODDS, lowest_level
from fedfreq.protocols.discovery.spelling import ByteSample, Spelling

_PLANTED, _HALVINGS = 400, 7
_MANY = 20  # strings, whose own ports then have enough different noise
_RANGE = 0.5, 64  # times the ladder's lowest level
_DROPPED = -8.0  # the log odds at which a full beam drops a prefix
_WORD = b"typical"  # stands in where nothing was found: any seven letters, with nothing learned


def threshold(residual: Residual, several: bool) -> float:
    """Where users have ``several`` strings, the clip has spoilt the found ones' own ports."""
    code, rng = residual.code, np.random.default_rng(0)
    order = np.argsort(-residual.counts.sum(axis=0), kind="stable")
    strings = [residual.strings[index] for index in order] or [_WORD[: code.max_length]]
    sample = ByteSample.of(strings)
    spelling = Spelling(sample, code.max_length)
    # The rarer half were found for being easy to spell, so they are not typical.
    which = rng.integers((len(strings) + 1) // 2, size=_PLANTED)
    length, first = sample.length[which], (sample.length.cumsum() - sample.length)[which]
    row = code.row(length, np.arange(code.prefix_rows)[:, None])
    at = rng.integers(code.ring, size=(code.rows, _PLANTED))
    if len(strings) >= _MANY and not several:
        # At its own ports a string is helped by the rare ones that share its prefixes. A frequent
        # string has more of that help than a typical one, so only every other string gets it.
        at[: code.prefix_rows, ::2] = residual.ports[: code.prefix_rows, order[which[::2]]]
    ports = np.take_along_axis(residual.ring, at, axis=1)
    lowest, each = lowest_level(residual), np.arange(_PLANTED)

    def share_found(count: float) -> float:
        said = (
            Evidence(residual.ring, residual.check_sd, max(count, lowest)).of(ports + count) / UNIT
        )
        running = np.pad(np.take_along_axis(said, row, axis=0).cumsum(axis=0), ((1, 0), (0, 0)))
        score = np.log(spelling.length_chance[length - 1] * len(strings))
        kept = np.ones(_PLANTED, bool)
        for depth in range(length.max()):
            byte = np.minimum(depth, length - 1)
            start, stop = (running[code.first_turn(length, d), each] for d in (byte, byte + 1))
            gain = stop - start + np.log(spelling.foretold[first + byte])
            score = np.where(depth < length, np.minimum(score, CERTAIN / UNIT) + gain, score)
            kept &= score > _DROPPED
        checks = said[code.prefix_rows :].sum(axis=0)
        return float(np.mean(kept & (np.minimum(score, 0) + checks > ODDS)))

    low, high = (lowest * end for end in _RANGE)
    for _ in range(_HALVINGS):
        count = math.sqrt(low * high)
        low, high = (low, count) if share_found(count) >= 0.5 else (count, high)
    return max(math.sqrt(low * high), 1)
