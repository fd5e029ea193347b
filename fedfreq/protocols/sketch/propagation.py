"""Belief propagation between the slots and the cells of any number of tables.

A cell sends each of its slots its value less the other slots' means, with a variance. A slot
combines these under a prior learned by EM, and sends each cell its posterior without that cell.
Most slots are weak: they matter to no single cell, so an Onsager term in each cell stands in for
their messages (approximate message passing), and they cost a few sparse products. Only the strong
slots keep a message on every edge.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.protocols.sketch.graph import Graph, SummedTable, gross, net, signed, unsigned
from fedfreq.protocols.sketch.memory import most_strong
from fedfreq.protocols.sketch.pooling import Drift, Measurements, Parts
from fedfreq.protocols.sketch.prior import EM_STEPS, Observations, Prior
from fedfreq.protocols.tails import NORMAL, Tails

_DAMPING = 0.7  # the weight of each update; undamped messages oscillate
_MIN_PASSES, _MAX_PASSES = 7, 60  # a slow start can pass for convergence, which may never come
_WINDOW, _TOLERANCE = 3, 0.02  # converged: the cells' mean log variance is flat over these passes
_EM_STEPS_PER_PASS = 5  # a pass resumes from the last prior
_START_MARGIN = 4  # on the first variance, since the median cell misses the frequent slots
_MASS_SLACK = 1.25  # posterior means may add up to this times the most pairs expected
_WEAK = 0.05  # a weak slot's largest signal-to-noise ratio in one table; lower is slower
_HETEROGENEOUS = 0.25  # a frequency's squared relative spread at which rounds may be read apart
_EDGES_AT_ONCE = 1 << 17  # keeps the temporary arrays small
_TINY = 1e-12  # guards against division by zero
# The other slots' errors have heavy tails. Past a squared z-score of _OUTLIER, a residual's loss
# grows only as _TAIL x its logarithm, and none counts for over _WINSOR in the overdispersion.
_OUTLIER, _TAIL, _WINSOR = 8.0, 3.0, 25
_STUCK, _RESTARTS = 4.6e-4, 2  # residuals this unlikely in most of a slot's cells prompt a restart


def propagate(
    tables: Sequence[SummedTable], prior: Prior, first: bool = False, tails: Tails = NORMAL
) -> Observations:
    """Observations of each slot's count over all the tables, or in the ``first`` alone.

    ``prior`` is the first guess at the counts over all the tables. ``tails`` are of a cell's noise.
    """
    graph = Graph(tables)
    if graph.tables == 1 and not graph.collided.any():
        counts = signed(graph.cells)[tables[0].ports].mean(axis=1)
        variance = graph.noise[0] / len(graph.table_of_row)
        return Observations(counts, np.full(len(counts), variance), prior).learned(EM_STEPS)
    beliefs = _Beliefs(graph, prior)
    joint = beliefs.settle(float(tails.score(_STUCK)) ** 2)
    if graph.tables == 1:
        return joint

    guesses = [prior.of_share(share) for share in graph.share[:, 0]]
    to_beat = 0.0
    if beliefs.drift.common * graph.tables > _HETEROGENEOUS:
        # Rounds this different may mislead each other more than they help. The joint variance
        # is then too small by about the largest overdispersion.
        to_beat = beliefs.overdispersion.max() * np.median(joint.variance)
    if first:
        joint = Observations(*beliefs.in_first_table(), guesses[0]).learned(EM_STEPS)
    if not to_beat:
        return joint
    del beliefs, graph
    measured, variance = np.zeros((2, len(joint.measured)))
    for table, guess in zip(tables[::-1], guesses[::-1], strict=True):  # ends with the first
        apart = propagate([table], guess, tails=tails)
        measured += apart.measured
        variance += apart.variance
    if np.median(variance) >= to_beat:
        return joint
    return apart if first else Observations(measured, variance, prior).learned(EM_STEPS)


class _Beliefs:
    """The state between passes.

    mean, variance:           (slots,) of each count over all tables
    strong:                   (strong,) the slots that keep messages
    ports:                    (all rows, strong) their edges
    edge_mean, edge_variance: (all rows, strong) their messages to their cells
    by_table:                 (tables, strong) each table's messages to them, combined
    onsager:                  (cells,) the part of the weak slots' means that the cell caused
    residual, cell_variance:  (cells,) what no slot explains, and its predicted variance
    overdispersion:           (cells,) the factor on the variances that makes the residuals fit
    """

    def __init__(self, graph: Graph, prior: Prior) -> None:
        self.graph, self.prior = graph, prior
        self.drift = Drift(graph.slots)
        self.mean, self.variance = np.full(graph.slots, prior.mean), np.zeros(graph.slots)
        self.onsager = np.zeros(len(graph.cells))
        self.strong: Ints = np.zeros(0, np.int64)
        self.ports = graph.ports(self.strong)
        self.edge_mean, self.edge_variance = np.zeros((2, *self.ports.shape))
        self._update_cells()
        # The prior's variance is all in its tail, so start from what a typical cell allows.
        square = (self.residual**2 - graph.noise).clip(0) / graph.cell_share**2
        typical = np.median((square / graph.load.clip(1))[graph.load > 0])
        self.variance += _START_MARGIN * typical + prior.mean
        self._update_cells()

    def settle(self, unlikely: float) -> Observations:
        observed = self._converge()
        for _ in range(_RESTARTS):
            if not self._widen_stuck(unlikely):
                break
            observed = self._converge()
        return observed

    def _converge(self) -> Observations:
        """Return the last pass whose counts do not exceed the number of pairs, or else the closest.

        In a table that is far too small, messages oscillate and count the same users twice.
        """
        levels, best, least = [], None, math.inf
        for passes in range(1, _MAX_PASSES + 1):
            observed = self._update_slots()
            mean, variance = observed.moments()
            top = mean.argmax()
            still = (mean[top] - self.mean[top]) ** 2 < observed.variance[top]
            self._update_beliefs(observed.prior, mean, variance)
            self._update_cells()
            if (mass := max(mean.mean() / self.prior.mean_range[1], _MASS_SLACK)) <= least:
                best, least = observed, mass
            levels.append(np.log(self.cell_variance).mean())
            if passes >= _MIN_PASSES and still and np.ptp(levels[-_WINDOW:]) < _TOLERANCE:
                break
        return best or observed

    def _widen_stuck(self, unlikely: float) -> bool:
        """Widen the beliefs that most of their cells in a table put too low; say if there are any.

        Other cells can hold such a count down: those of other rounds, or one where counts cancel.
        """
        graph, found = self.graph, False
        for table, rows in enumerate(np.bincount(graph.table_of_row)):
            cells = graph.cells_of(table)
            residual = signed(self.residual[cells])
            stuck = residual > np.sqrt(unlikely * unsigned(self.cell_variance[cells]))
            if rows > 1 and stuck.any():
                low = graph.collect({table: stuck.astype(float)}) > rows / 2
                square = (graph.collect({table: residual * stuck})[low] / rows) ** 2
                self.variance[low] += square
                self.drift.own[low] += square / graph.share[table] * (graph.tables > 1)
                found |= bool(low.any())
        if found:
            self._update_cells()
        return found

    def in_first_table(self) -> tuple[Floats, Floats]:
        """(slots,) measurements of the first table's own counts, and their variances."""
        scatter = self.drift.scatter(self.mean, self.variance)
        whole = reduce(Parts.__add__, (self._part(t, scatter) for t in range(self.graph.tables)))
        return self._part(0, scatter).given(whole, *whole.measurement(), scatter)

    def _part(self, table: int, scatter: Floats) -> Parts:
        """One table's terms in the pooled estimate of every slot."""
        graph, share, cells = self.graph, self.graph.share[table], self.graph.cells_of(table)
        precision = graph.collect({table: unsigned(1 / self.cell_variance[cells])})
        gradient = graph.collect({table: signed(self.residual[cells] / self.cell_variance[cells])})
        weighted = gradient + precision * share * self.mean
        precision[self.strong] = self.by_table.precision[table]
        weighted[self.strong] = self.by_table.weighted[table]
        return Parts.of(share, scatter, Measurements(precision, weighted))

    def _update_cells(self) -> None:
        graph, strong, share = self.graph, self.strong, self.graph.cell_share
        expected = share * graph.spread_signed(self.mean, strong)
        expected += net(graph.add_up(self.ports, self.edge_mean))
        self.residual = graph.cells - expected + self.onsager
        variance = graph.noise + share**2 * graph.spread_unsigned(self.variance, strong)
        variance += gross(graph.add_up(self.ports, self.edge_variance))
        if graph.tables > 1:
            scatter = self.drift.scatter(self.mean, self.variance)
            variance += share * (1 - share) * graph.spread_unsigned(scatter, strong)
        # Variances are raised to fit the residuals, which absorbs model error. They are never
        # lowered: small residuals may be overfitting. A cell with one slot has known noise.
        square = self.residual**2
        chi_square = graph.table_mean(np.minimum(square / variance, _WINSOR))
        self.overdispersion = np.where(graph.collided, chi_square.clip(1), 1)
        variance = np.maximum(variance * self.overdispersion, graph.noise)
        excess = np.maximum(graph.collided * share * square / (_OUTLIER * variance), 1)
        self.cell_variance = variance * excess / (1 + _TAIL / _OUTLIER * np.log(excess))

    def _update_slots(self) -> Observations:
        """Measure every slot as if it were weak, then the strong ones edge by edge."""
        graph, share = self.graph, self.graph.cell_share
        variance = 1 / graph.collect_unsigned(share**2 / self.cell_variance)
        gradient = graph.collect_signed(share * self.residual / self.cell_variance)
        measured = self.mean + variance * gradient
        self._choose_strong(Observations(measured, variance, self.prior))

        strong = self.strong
        scatter = self.drift.scatter(self.mean[strong], self.variance[strong], strong)
        self.by_table = Measurements(*np.empty((2, graph.tables, len(strong))))
        cells = np.stack((self.cell_variance, self.overdispersion, graph.noise, self.residual), 1)
        size = max(_EDGES_AT_ONCE // len(self.ports), 1)
        for some in (slice(first, first + size) for first in range(0, len(strong), size)):
            ports = self.ports[:, some]
            cell_variance, factor, noise, residual = np.moveaxis(cells.take(ports >> 1, 0), -1, 0)
            residual = residual * (1 - 2 * (ports & 1))
            precision = 1 / np.maximum(cell_variance - factor * self.edge_variance[:, some], noise)
            edges = Measurements(precision, precision * (residual + self.edge_mean[:, some]))
            self._send_to_cells(some, edges, scatter[some])
        whole = Parts.of(graph.share, scatter, self.by_table).whole()
        measured[strong], variance[strong] = whole.measurement()
        if graph.tables > 1:
            self.drift.learn(strong, graph.share, scatter, self.by_table, _DAMPING)
        return Observations(measured, variance, self.prior).learned(_EM_STEPS_PER_PASS)

    def _send_to_cells(self, some: slice, edges: Measurements, scatter: Floats) -> None:
        graph, table = self.graph, self.graph.table_of_row
        tables = Measurements(graph.by_table(edges.precision), graph.by_table(edges.weighted))
        self.by_table.precision[:, some] = tables.precision
        self.by_table.weighted[:, some] = tables.weighted
        cavity = Measurements(
            np.maximum(tables.precision[table] - edges.precision, _TINY * edges.precision),
            tables.weighted[table] - edges.weighted,
        )
        if graph.tables == 1:
            spread = 1 / cavity.precision
            mean, variance = Observations(cavity.weighted * spread, spread, self.prior).moments()
        else:
            share = graph.share[table]
            part = Parts.of(share, scatter, cavity)
            whole = part + Parts.of(graph.share, scatter, tables).others(table)
            mean, variance = Observations(*whole.measurement(), self.prior).moments()
            # A count that now seems to be 0 does not scatter; one that has grown scatters more.
            now = self.drift.scatter(mean, variance, self.strong[some])
            mean, variance = part.given(whole, mean, variance, np.minimum(now, scatter))
            variance += np.maximum(now - scatter, 0) * (1 - share) * part.held
        self.edge_mean[:, some] += _DAMPING * (mean - self.edge_mean[:, some])
        self.edge_variance[:, some] += _DAMPING * (variance - self.edge_variance[:, some])

    def _update_beliefs(self, prior: Prior, mean: Floats, variance: Floats) -> None:
        graph, self.prior = self.graph, prior
        self.mean += _DAMPING * (mean - self.mean)
        self.variance += _DAMPING * (variance - self.variance)
        weak = graph.cell_share**2 * graph.spread_unsigned(variance, self.strong)
        onsager = self.residual * np.minimum(weak / self.cell_variance, 1)
        self.onsager += _DAMPING * (onsager - self.onsager)

    def _choose_strong(self, observed: Observations) -> None:
        graph = self.graph
        mean, variance = observed.moments()
        square = np.maximum(variance, self.variance) + (mean - self.prior.median) ** 2
        weight = square / observed.variance
        strong = np.flatnonzero(weight * graph.share.max() > _WEAK)
        if len(strong) > (most := most_strong(graph.largest, len(graph.table_of_row))):
            strong = np.sort(strong[np.argpartition(weight[strong], -most)[-most:]])
        # Slots that stay strong keep their messages. New ones start from their marginals.
        place = np.full(graph.slots, -1)
        place[self.strong] = np.arange(len(self.strong))
        new = np.flatnonzero(place[strong] < 0)
        shape = (len(self.ports), len(strong))
        self.edge_mean, self.edge_variance = (
            old.take(place[strong], axis=1) if old.size else np.empty(shape)
            for old in (self.edge_mean, self.edge_variance)
        )
        share = graph.share[graph.table_of_row]
        mean, variance = self.mean[strong[new]], self.variance[strong[new]]
        scatter = self.drift.scatter(mean, variance, strong[new])
        self.edge_mean[:, new] = share * mean
        self.edge_variance[:, new] = share**2 * variance + share * (1 - share) * scatter
        self.strong, self.ports = strong, graph.ports(strong)
