"""The factor graph of slots and cells, and the sums along its edges.

A cell has two ports: 2 x cell for the slots that add to it, and 2 x cell + 1 for those that
subtract. That folds the signs into the indices.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array, csr_array

from fedfreq.arrays import Floats, Ints
from fedfreq.protocols.sketch.memory import blocks

_MIN_NOISE = 0.02  # exact tables get a variance too, far below the step between two counts
_PSEUDO_CELLS = 20  # of ratio 1, added to each table, since a mean over few cells is noisy


@dataclass(frozen=True, eq=False)
class SummedTable:
    """One sum to decode.

    cells: (cells,) row after row
    ports: (slots, rows)
    noise: the variance of the noise in a cell
    users: how many users it holds; only its ratio to other tables' matters
    """

    cells: Floats
    ports: NDArray[np.int32]
    noise: float
    users: float

    @classmethod
    def of(
        cls, table: Floats | Ints, buckets: Ints, signs: Ints, noise: float, users: float
    ) -> Self:
        """From a (rows, width) table and (rows, slots) buckets and signs."""
        ports = np.ascontiguousarray(ports_of(table.shape[1], buckets, signs))
        return cls(table.ravel().astype(float), ports, noise, users)


def ports_of(width: int, buckets: Ints, signs: Ints) -> NDArray[np.int32]:
    """(slots, rows) from (rows, slots) buckets and signs."""
    ports = buckets.astype(np.int32)
    ports += width * np.arange(len(ports), dtype=np.int32)[:, None]
    ports *= 2
    ports += signs < 0
    return ports.T


class _Links:
    """A table's (slots, ports) matrix of ones. It comes in blocks, which share their entries."""

    def __init__(self, table: SummedTable, ones: NDArray[np.float32], starts: NDArray[np.int32]):
        self._blocks = []
        for block in blocks(*table.ports.shape):
            ports, size = table.ports[block], 2 * len(table.cells)
            # SciPy's constructors would copy a small view of a large array.
            pair = csr_array((len(ports), size)), csc_array((size, len(ports)))
            for matrix in pair:
                matrix.data, matrix.indices = ones[: ports.size], ports.ravel()
                matrix.indptr = starts[: len(ports) + 1]
            self._blocks.append((block, *pair))

    def spread(self, values: NDArray[np.float32]) -> Floats:
        """(ports,) the sums of (slots,) values."""
        sums = (transposed @ values[block] for block, _, transposed in self._blocks)
        return np.asarray(reduce(np.add, sums))

    def collect(self, values: NDArray[np.float32], total: NDArray[np.float32]) -> None:
        """Add each slot's sum of (ports,) values to the (slots,) ``total``."""
        for block, matrix, _ in self._blocks:
            total[block] += matrix @ values


class Graph:
    """Tables side by side: their cells in one array, and their rows one below the other.

    share:        (tables, 1) each table's share of the users
    table_of_row: (all rows,)
    cells, cell_share, noise, load: (cells,); the load is the number of slots in a cell
    """

    def __init__(self, tables: Sequence[SummedTable]) -> None:
        sizes = [len(table.cells) for table in tables]
        rows = [table.ports.shape[1] for table in tables]
        users = np.array([[table.users] for table in tables], float)
        self.slots = slots = len(tables[0].ports)
        self.tables, self.largest = len(tables), max(sizes)
        self.share = users / users.sum()
        self.table_of_row = np.repeat(np.arange(len(tables)), rows)
        self.cells = np.concatenate([table.cells for table in tables])
        self.cell_share = np.repeat(self.share, sizes)
        self.noise = np.repeat([max(table.noise, _MIN_NOISE) for table in tables], sizes)
        self._tables = tables
        self._offsets = np.cumsum([0, *sizes])
        self._row_splits = np.cumsum(rows[:-1], dtype=int)
        edges = {n: next(blocks(slots, n)).stop * n for n in set(rows)}
        ones = np.ones(max(edges.values()), np.float32)
        starts = {n: np.arange(0, edges[n] + 1, n, dtype=np.int32) for n in edges}
        self._links = [_Links(t, ones, starts[n]) for t, n in zip(tables, rows, strict=True)]
        # Sums that ignore signs are the same for tables with the same buckets, such as hybrid ones.
        self._twin = [0]
        for t, (before, table) in enumerate(pairwise(tables), 1):
            same = sizes[t - 1] == sizes[t] and all(
                np.array_equal(before.ports[block] >> 1, table.ports[block] >> 1)
                for block in blocks(slots, rows[t])
            )
            self._twin.append(self._twin[-1] if same else t)
        self.load = self.spread_unsigned(np.ones(slots), np.zeros(0, np.int64))
        self.collided = self.load > 1

    def cells_of(self, table: int) -> slice:
        return slice(self._offsets[table], self._offsets[table + 1])

    def spread_signed(self, values: Floats, skipped: Ints) -> Floats:
        """(cells,) the signed sums of (slots,) values, without the ``skipped`` slots."""
        kept = _without(values, skipped)
        return net(np.concatenate([links.spread(kept) for links in self._links], dtype=float))

    def spread_unsigned(self, values: Floats, skipped: Ints) -> Floats:
        """(cells,) the plain sums of (slots,) values, without the ``skipped`` slots."""
        kept = _without(values, skipped)
        sums = {t: self._links[t].spread(kept) for t in set(self._twin)}
        return gross(np.concatenate([sums[t] for t in self._twin], dtype=float))

    def collect_signed(self, values: Floats) -> Floats:
        """(slots,) the signed sums of (cells,) values."""
        return self.collect({t: signed(values[self.cells_of(t)]) for t in range(self.tables)})

    def collect_unsigned(self, values: Floats) -> Floats:
        """(slots,) the plain sums of (cells,) values."""
        sums: dict[int, Floats] = {}
        for t, twin in enumerate(self._twin):
            sums[twin] = sums.get(twin, 0) + values[self.cells_of(t)]
        return self.collect({t: unsigned(cells) for t, cells in sums.items()})

    def collect(self, ports: dict[int, Floats]) -> Floats:
        """(slots,) the sums of the values at the ports of the given tables."""
        total = np.zeros(self.slots, np.float32)
        for table, values in ports.items():
            self._links[table].collect(values.astype(np.float32), total)
        return total.astype(float)

    def ports(self, slots: Ints) -> Ints:
        """(all rows, len(slots))."""
        pairs = zip(self._tables, 2 * self._offsets[:-1], strict=True)
        return np.vstack([np.add(t.ports.take(slots, 0).T, first, order="C") for t, first in pairs])

    def add_up(self, ports: Ints, values: Floats) -> Floats:
        """(ports,) the sums of the values on some edges."""
        return np.bincount(ports.ravel(), values.ravel(), 2 * len(self.cells)).astype(float)

    def table_mean(self, ratios: Floats) -> Floats:
        """(cells,) the mean of (cells,) ratios over each table, shrunk toward 1 in a small one."""
        sizes = np.diff(self._offsets)
        sums = np.add.reduceat(ratios, self._offsets[:-1])
        return np.repeat((sums + _PSEUDO_CELLS) / (sizes + _PSEUDO_CELLS), sizes)

    def by_table(self, values: Floats) -> Floats:
        """(tables, n) the sums of (all rows, n) values."""
        return np.stack([rows.sum(0) for rows in np.split(values, self._row_splits)])


def _without(values: Floats, skipped: Ints) -> NDArray[np.float32]:
    kept = values.astype(np.float32)
    kept[skipped] = 0
    return kept


def signed(cells: Floats) -> Floats:
    """(ports,) each cell's value, with the sign of the port."""
    return np.stack((cells, -cells), axis=1).ravel()


def unsigned(cells: Floats) -> Floats:
    """(ports,) each cell's value at both its ports."""
    return np.repeat(cells, 2)


def net(ports: Floats) -> Floats:
    """(cells,) what is added less what is subtracted."""
    return ports[::2] - ports[1::2]


def gross(ports: Floats) -> Floats:
    """(cells,) both ports together."""
    return ports[::2] + ports[1::2]
