"""The rows that the search reads, less the strings that it has found."""

import math
from collections.abc import Mapping

import numpy as np

from fedfreq.arrays import Bools, Floats, Ints
from fedfreq.protocols.discovery.code import TreeCode, lane_signs
from fedfreq.protocols.discovery.evidence import deviations

_STEPS, _CLIP = 4, 2.5  # of Huber's estimate of a count, and the deviations at which it clips
STANDS_OUT = 4.0  # deviations of a port, which noise reaches in few rows


class Residual:
    """Rounds of one phase have the same hashes, and are added up to one table.

    cells:  (phases, rows, width) what the strings do not explain
    ports:  (rows, strings)
    counts: (phases, strings)
    """

    def __init__(self, code: TreeCode, tables: Mapping[int, Floats], noise: float) -> None:
        self.code, self.noise, self.phases = code, noise, list(tables)
        self.cells = np.array([table[: code.rows] for table in tables.values()])
        self.strings: list[bytes] = []
        self.ports, self.counts = np.zeros((code.rows, 0), np.int64), np.zeros((len(tables), 0))
        self._signs = np.array([lane_signs(code.patterns, phase) for phase in tables], np.float32)
        self._measure()

    @property
    def count_sd(self) -> float:
        """Of a count, if every row that the search reads measured it."""
        return float(self.check_sd / math.sqrt(self.code.rows))

    @property
    def check_sd(self) -> float:
        return float(self.sd[self.code.prefix_rows :].mean())

    @property
    def highest(self) -> float:
        """The largest port of a typical check row, which no string that is left is far above."""
        return float(np.median(self.ring[self.code.prefix_rows :].max(axis=1)))

    def standing(self, low: float, high: float = math.inf) -> int:
        """About how many strings that are left have such counts, as far as those stand out."""
        check = self.ring[self.code.prefix_rows :]
        inside = (check > max(low, STANDS_OUT * self.check_sd)) & (check < high)
        return int(np.median(inside.sum(axis=1)))

    def add(self, strings: list[bytes]) -> None:
        """Fit these strings' counts and refit the others', on the check rows."""
        self.strings += strings
        self.ports = np.hstack((self.ports, self.code.ports(strings)[0]))
        self.counts = np.pad(self.counts, ((0, 0), (0, len(strings))))
        prefix, check = slice(self.code.prefix_rows), slice(self.code.prefix_rows, None)
        for cells, counts, phase in zip(self.cells, self.counts, self.phases, strict=True):
            buckets, signs = self.code.places(self.ports, phase)
            change = np.zeros(len(counts))
            for _ in range(_STEPS):
                readings = signs[check] * np.take_along_axis(cells[check], buckets[check], axis=1)
                step = np.median(readings, axis=0)
                limit = _CLIP * deviations(cells[check], 0).mean()
                step += (readings - step).clip(-limit, limit).mean(axis=0)
                cells[check] -= self._spread(buckets[check], signs[check] * step)
                change += step
            cells[prefix] -= self._spread(buckets[prefix], signs[prefix] * change)
            counts += change
        self._measure()

    def keep(self, kept: Bools) -> None:
        """Put back the other strings."""
        if kept.all():
            return
        for cells, counts, phase in zip(self.cells, self.counts, self.phases, strict=True):
            buckets, signs = self.code.places(self.ports[:, ~kept], phase)
            cells += self._spread(buckets, signs * counts[~kept])
        self.strings = [string for string, stays in zip(self.strings, kept, strict=True) if stays]
        self.ports, self.counts = self.ports[:, kept], self.counts[:, kept]
        self._measure()

    def _spread(self, buckets: Ints, values: Floats) -> Floats:
        """(rows, width) the sums of (rows, strings) values in their buckets."""
        width, size = self.code.width, len(buckets) * self.code.width
        cells = buckets + np.arange(0, size, width)[:, None]
        return np.asarray(np.bincount(cells.ravel(), values.ravel(), size), float).reshape(
            -1, width
        )

    def _measure(self) -> None:
        """``ring`` is (rows, ports), over all rounds, and ``sd`` is (rows,)."""
        cells = self.cells.transpose(1, 0, 2).astype(np.float32)
        lanes = np.einsum("tl,rtw->rlw", self._signs, cells)
        self.ring = lanes.reshape(self.code.rows, -1)
        self.sd = deviations(lanes[:, ::2].reshape(self.code.rows, -1), self.noise)
