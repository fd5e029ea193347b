"""The search: down a ladder of counts, taking each string that it finds out of the table.

Its limits are counts of work, so the same sums always give the same strings, and no sums can make
it take more than a fixed time and memory for each cell.
"""

import math

import numpy as np
from scipy.special import expit, logit

from fedfreq.arrays import TINY, Floats, Ints
from fedfreq.protocols.discovery.beam import Beam
from fedfreq.protocols.discovery.evidence import FAR, NEAR, UNIT, Evidence
from fedfreq.protocols.discovery.residual import STANDS_OUT, Residual
from fedfreq.protocols.discovery.spelling import ByteSample, Spelling

_STEP = 1.5  # between the ladder's levels
_LOWEST = 7.0  # deviations of a count: no string can be spelled out of much less
_LOW = 1.6  # times the lowest level, above which the beam narrows
_NARROW, _WIDE = 0.08, 0.3  # prefixes at each depth, for each cell
_AGAIN, _AGAIN_AT_LAST = 0.5, 0.05  # a level is read again if it added this share of the strings
# The work for each cell that may have been spent after each stage, and in one pass of the beam.
_DESCENT, _RESCUE, WORK, _PASS = 800, 1100, 1400, 150
_PER_PASS = 4  # the work for each cell of preparing a pass
_CELLS_A_STRING = 4  # of the check rows: more strings than this allows could not be counted
_UNFOUND = 3  # a level is taken to hide so many strings, and one for so many that were found
ODDS = 2.5  # the log odds from which a string is listed
_FIRST_ODDS = 7.0  # for the best string of all, so that noise alone seldom starts a list
_MOST_TRUST, _TRUST_STEPS = 0.9, 20
_LEAST_COUNT = 2.0  # deviations, once a string's count is fitted together with the others'


def lowest_level(residual: Residual) -> float:
    return max(_LOWEST * residual.count_sd, 1)


class Search:
    """Leaves the strings that it finds in the ``residual``.

    If users have ``several`` strings, the clip counts a prefix that they share only once, so its
    rows say little once a string has been taken out of them.
    """

    def __init__(self, residual: Residual, several: bool) -> None:
        self.residual, self.several, self.code = residual, several, residual.code
        self.cells, self.work = self.code.rows * self.code.width, 0
        self._sure = ByteSample.of()

    def run(self) -> None:
        self._descend(_DESCENT)
        if self._rescue(_RESCUE):
            self._descend(WORK)

    def _descend(self, limit: int) -> None:
        residual, level = self.residual, self.residual.highest
        while self._may_go_on(limit):
            lowest, known = lowest_level(residual), len(residual.strings)
            level = max(level, lowest)
            width = max(_WIDE * min(_LOW * lowest / level, 1) ** 2, _NARROW)
            new = self._pass(level, width, self._learned())
            if level == lowest and new <= _AGAIN_AT_LAST * known:
                return
            if new <= _AGAIN * known:
                level /= _STEP

    def _rescue(self, limit: int) -> bool:
        """Go after the strings that still stand out in the check rows, and say if any was found.

        They may be unlike the others, so the beam is wide, and first knows nothing of spelling.
        """
        residual, level, before = self.residual, self.residual.highest, len(self.residual.strings)
        while level > STANDS_OUT * residual.check_sd and self._may_go_on(limit):
            found = residual.standing(level / FAR, level * FAR) and (
                self._pass(level, _WIDE, ByteSample.of())
                or self._pass(level, _WIDE, self._learned(before))
            )
            if not found:
                level /= _STEP
        return len(residual.strings) > before

    def _learned(self, first: int = 0) -> ByteSample:
        return ByteSample.of(self.residual.strings[first:]) + self._sure

    def _may_go_on(self, limit: int) -> bool:
        return self.work < limit * self.cells and self._room > 0

    @property
    def _room(self) -> int:
        most = self.code.check_rows * self.code.width // _CELLS_A_STRING
        return most - len(self.residual.strings)

    def _pass(self, level: float, width: float, sample: ByteSample) -> int:
        """Read the strings of about ``level`` users, and return how many that added."""
        residual, code, known = self.residual, self.code, set(self.residual.strings)
        ratios = Evidence(residual.ring, residual.check_sd, level).ratios
        spelling = Spelling(sample, code.max_length)
        beam = Beam(code, ratios[: code.prefix_rows], spelling, int(width * self.cells))
        expected = _UNFOUND + len(known) / _UNFOUND + residual.standing(NEAR * level)
        seen = beam.read(expected, _PASS * self.cells, residual.strings if self.several else ())
        self.work += beam.work + _PER_PASS * self.cells
        self._sure = seen.sure

        checks = np.take_along_axis(ratios[code.prefix_rows :], code.check_ports(seen.key), axis=1)
        chosen = _borne_out(seen.odds, checks.sum(axis=0) / UNIT, not known)[: self._room]
        if strings := [s for s in seen.strings(chosen) if s not in known and _is_text(s)]:
            residual.add(strings)
            sd = residual.check_sd / math.sqrt(code.check_rows)
            residual.keep(residual.counts.sum(axis=0) > max(_LEAST_COUNT * sd, 0.5))
        return max(len(residual.strings) - len(known), 0)


def _borne_out(odds: Floats, checks: Floats, first: bool) -> Ints:
    """The candidates to list, best first, from their log odds and the check rows' log ratios.

    The check rows had no part in choosing the candidates. So they also show how far the beam's odds
    can be trusted, which is little where many rare strings share long prefixes.
    """
    hopeful, prior, trust = np.flatnonzero(checks > 0), expit(odds), _MOST_TRUST
    for _ in range(_TRUST_STEPS):  # of EM, on the share of the prior that holds
        final = logit(np.maximum(trust * prior[hopeful], TINY)) + checks[hopeful]
        trust = min((expit(final).sum() + 1 - _MOST_TRUST) / (prior.sum() + 1), _MOST_TRUST)
    if first and final.max(initial=0) < _FIRST_ODDS:
        return hopeful[:0]
    return hopeful[np.argsort(-final, kind="stable")[: np.count_nonzero(final > ODDS)]]


def _is_text(string: bytes) -> bool:
    return string.decode(errors="ignore").encode() == string
