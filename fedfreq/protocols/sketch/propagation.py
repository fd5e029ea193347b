"""Belief propagation between the slots and the cells of any number of tables.

A cell tells each of its slots what is left when the other slots are subtracted, and how surely.
A slot weighs these readings under a prior that is learned on the way, and answers each cell with
the belief that leaves that cell out. Most slots are faint: they matter to no single cell, so a
first-order correction in each cell stands in for their answers (approximate message passing),
and they cost a few sparse products. Only the clear slots keep a message on every edge.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.protocols.sketch.graph import Graph, SummedTable, gross, net, signed, unsigned
from fedfreq.protocols.sketch.pooling import Drift, Measurements, Parts
from fedfreq.protocols.sketch.prior import Observations, Prior

_STEP = 0.7  # how far a pass moves each belief; whole steps oscillate
_LEAST_PASSES, _MOST_PASSES = 7, 60
_SETTLED = 0.02  # three passes leave the typical cell's variance within this share
_FAINT = 0.05  # a faint slot's expected square, over the variance of a table's measurement
_UNLIKE = 0.25  # the squared relative spread of a frequency among rounds
_CLEAR_PER_CELL = 4
_EDGES_AT_ONCE = 1 << 17
# The other slots' errors have heavy tails. Past a squared score of _OUTLIER, a residual's
# surprise grows only as _TAIL x its logarithm.
_OUTLIER, _TAIL = 8.0, 3.0
_STUCK, _RESTARTS = 11.0, 2  # a squared score that settled beliefs should not leave


def propagate(tables: Sequence[SummedTable], prior: Prior, first: bool = False) -> Observations:
    """The evidence on each slot's count over all the tables, or in the ``first`` alone.

    ``prior`` is the first guess at the counts over all the tables.
    """
    graph = Graph(tables)
    if graph.tables == 1 and not graph.crowded.any():
        counts = signed(graph.cells)[tables[0].ports].mean(axis=1)
        variance = graph.noise[0] / len(graph.table_of_row)
        return Observations(counts, np.full(len(counts), variance), prior).learned(50)
    beliefs = _Beliefs(graph, prior)
    joint = beliefs.settle()
    if graph.tables == 1:
        return joint

    guesses = [prior.of_share(share) for share in graph.share[:, 0]]
    if beliefs.drift.common * graph.tables > _UNLIKE:
        # Rounds this unlike may mislead each other more than they help, and the joint reading
        # then overrates itself by about its worst misfit.
        apart = [propagate([table], guess) for table, guess in zip(tables, guesses, strict=True)]
        measured = np.sum([each.measured for each in apart], axis=0)
        variance = np.sum([each.variance for each in apart], axis=0)
        if np.median(variance) < beliefs.misfit.max() * np.median(joint.variance):
            return apart[0] if first else Observations(measured, variance, prior).learned(50)
    return Observations(*beliefs.in_first_table(), guesses[0]).learned(50) if first else joint


class _Beliefs:
    """The state between passes.

    mean, variance:           (slots,) of each count over all tables
    clear:                    (clear,) the slots that keep messages
    ports:                    (all rows, clear) their edges
    edge_mean, edge_variance: (all rows, clear) what they tell each of their cells
    by_table:                 (tables, clear) what each table told them
    echo:                     (cells,) the part of the faint slots' means that the cell caused
    residual, cell_variance:  (cells,) what no slot explains, and how large that should be
    misfit:                   (cells,) the factor on the variances that makes the residuals fit
    """

    def __init__(self, graph: Graph, prior: Prior) -> None:
        self.graph, self.prior = graph, prior
        self.drift = Drift(graph.slots)
        self.mean, self.variance = np.full(graph.slots, prior.mean), np.zeros(graph.slots)
        self.echo = np.zeros(len(graph.cells))
        self.clear: Ints = np.zeros(0, np.int64)
        self.ports = graph.ports(self.clear)
        self.edge_mean, self.edge_variance = np.zeros((2, *self.ports.shape))
        self._update_cells()
        # The prior's variance is all in its tail, so start from what a typical cell allows.
        square = (self.residual**2 - graph.noise).clip(0) / graph.cell_share**2
        self.variance += 4 * np.median((square / graph.load.clip(1))[graph.load > 0]) + prior.mean
        self._update_cells()

    def settle(self) -> Observations:
        observed = self._converge()
        for _ in range(_RESTARTS):
            if not self._free_outvoted():
                break
            observed = self._converge()
        return observed

    def _converge(self) -> Observations:
        """Return the last evidence that claims no more pairs than there are, or the nearest.

        In a table that is far too small, slots take turns to claim the same users.
        """
        levels, best, least = [], None, math.inf
        for passes in range(1, _MOST_PASSES + 1):
            observed = self._update_slots()
            mean, variance = observed.moments()
            top = mean.argmax()
            still = (mean[top] - self.mean[top]) ** 2 < observed.variance[top]
            self._update_beliefs(observed.prior, mean, variance)
            self._update_cells()
            if (claimed := max(mean.mean() / self.prior.mean_range[1], 1.25)) <= least:
                best, least = observed, claimed
            levels.append(np.log(self.cell_variance).mean())
            if passes >= _LEAST_PASSES and still and np.ptp(levels[-3:]) < _SETTLED:
                break
        return best or observed

    def _free_outvoted(self) -> bool:
        """Reopen the counts that most cells of a table still ask for; say if there are any.

        Quiet cells can outvote them: those of other rounds, or one where two counts cancel.
        """
        graph, found = self.graph, False
        for table, rows in enumerate(np.bincount(graph.table_of_row)):
            cells = graph.cells_of(table)
            residual = signed(self.residual[cells])
            stuck = residual > np.sqrt(_STUCK * unsigned(self.cell_variance[cells]))
            if rows > 1 and stuck.any():
                asked = graph.collect_one(table, stuck.astype(float)) > rows / 2
                square = (graph.collect_one(table, residual * stuck)[asked] / rows) ** 2
                self.variance[asked] += square
                self.drift.own[asked] += square / graph.share[table] * (graph.tables > 1)
                found |= bool(asked.any())
        if found:
            self._update_cells()
        return found

    def in_first_table(self) -> tuple[Floats, Floats]:
        """(slots,) measurements of the first table's own counts, and their variances."""
        scatter = self.drift.scatter(self.mean, self.variance)
        whole = reduce(Parts.__add__, (self._part(t, scatter) for t in range(self.graph.tables)))
        return self._part(0, scatter).given(whole, *whole.measurement(), scatter)

    def _part(self, table: int, scatter: Floats) -> Parts:
        """What one table says of all the slots."""
        graph, share = self.graph, self.graph.share[table]
        variance = self.cell_variance[graph.cells_of(table)]
        precision = graph.collect_one(table, unsigned(1 / variance))
        pull = graph.collect_one(table, signed(self.residual[graph.cells_of(table)] / variance))
        weighted = pull + precision * share * self.mean
        precision[self.clear] = self.by_table.precision[table]
        weighted[self.clear] = self.by_table.weighted[table]
        return Parts.of(share, scatter, Measurements(precision, weighted))

    def _update_cells(self) -> None:
        graph, clear, share = self.graph, self.clear, self.graph.cell_share
        expected = share * graph.spread_signed(self.mean, clear)
        expected += net(graph.add_up(self.ports, self.edge_mean))
        self.residual = graph.cells - expected + self.echo
        variance = graph.noise + share**2 * graph.spread_unsigned(self.variance, clear)
        variance += gross(graph.add_up(self.ports, self.edge_variance))
        if graph.tables > 1:
            scatter = self.drift.scatter(self.mean, self.variance)
            variance += share * (1 - share) * graph.spread_unsigned(scatter, clear)
        # Raising the variances to fit the residuals takes in what the model lacks. They are never
        # lowered: small residuals may be a table's own echo. A cell with one slot has known noise.
        square = self.residual**2
        misfit = graph.table_mean(np.minimum(square / variance, 25))
        self.misfit = np.where(graph.crowded, misfit.clip(1), 1)
        variance = np.maximum(variance * self.misfit, graph.noise)
        surprise = np.maximum(graph.crowded * share * square / (_OUTLIER * variance), 1)
        self.cell_variance = variance * surprise / (1 + _TAIL / _OUTLIER * np.log(surprise))

    def _update_slots(self) -> Observations:
        """Measure every slot as if it were faint, then the clear ones edge by edge."""
        graph, share = self.graph, self.graph.cell_share
        variance = 1 / graph.collect_unsigned(share**2 / self.cell_variance)
        pull = graph.collect_signed(share * self.residual / self.cell_variance)
        measured = self.mean + variance * pull
        self._choose_clear(Observations(measured, variance, self.prior))

        clear = self.clear
        scatter = self.drift.scatter(self.mean[clear], self.variance[clear], clear)
        self.by_table = Measurements(*np.empty((2, graph.tables, len(clear))))
        cells = np.stack((self.cell_variance, self.misfit, graph.noise, self.residual), axis=1)
        size = max(_EDGES_AT_ONCE // len(self.ports), 1)
        for some in (slice(first, first + size) for first in range(0, len(clear), size)):
            ports = self.ports[:, some]
            cell_variance, misfit, noise, residual = np.moveaxis(cells.take(ports >> 1, 0), -1, 0)
            residual = residual * (1 - 2 * (ports & 1))
            precision = 1 / np.maximum(cell_variance - misfit * self.edge_variance[:, some], noise)
            edges = Measurements(precision, precision * (residual + self.edge_mean[:, some]))
            self._answer_cells(some, edges, scatter[some])
        whole = Parts.of(graph.share, scatter, self.by_table).whole()
        measured[clear], variance[clear] = whole.measurement()
        if graph.tables > 1:
            self.drift.learn(clear, graph.share, scatter, self.by_table, _STEP)
        return Observations(measured, variance, self.prior).learned(5)

    def _answer_cells(self, some: slice, edges: Measurements, scatter: Floats) -> None:
        graph, table = self.graph, self.graph.table_of_row
        tables = Measurements(graph.by_table(edges.precision), graph.by_table(edges.weighted))
        self.by_table.precision[:, some] = tables.precision
        self.by_table.weighted[:, some] = tables.weighted
        rest = Measurements(
            np.maximum(tables.precision[table] - edges.precision, 1e-12 * edges.precision),
            tables.weighted[table] - edges.weighted,
        )
        if graph.tables == 1:
            spread = 1 / rest.precision
            mean, variance = Observations(rest.weighted * spread, spread, self.prior).moments()
        else:
            share = graph.share[table]
            part = Parts.of(share, scatter, rest)
            whole = part + Parts.of(graph.share, scatter, tables).others(table)
            mean, variance = Observations(*whole.measurement(), self.prior).moments()
            # A count that now seems to be 0 does not scatter; one that has grown scatters more.
            now = self.drift.scatter(mean, variance, self.clear[some])
            mean, variance = part.given(whole, mean, variance, np.minimum(now, scatter))
            variance += np.maximum(now - scatter, 0) * (1 - share) * part.held
        self.edge_mean[:, some] += _STEP * (mean - self.edge_mean[:, some])
        self.edge_variance[:, some] += _STEP * (variance - self.edge_variance[:, some])

    def _update_beliefs(self, prior: Prior, mean: Floats, variance: Floats) -> None:
        graph, self.prior = self.graph, prior
        self.mean += _STEP * (mean - self.mean)
        self.variance += _STEP * (variance - self.variance)
        faint = graph.cell_share**2 * graph.spread_unsigned(variance, self.clear)
        echo = self.residual * np.minimum(faint / self.cell_variance, 1)
        self.echo += _STEP * (echo - self.echo)

    def _choose_clear(self, observed: Observations) -> None:
        graph = self.graph
        mean, variance = observed.moments()
        square = np.maximum(variance, self.variance) + (mean - self.prior.median) ** 2
        weight = square / observed.variance
        clear = np.flatnonzero(weight * graph.share.max() > _FAINT)
        if len(clear) > (most := _CLEAR_PER_CELL * graph.largest + 500):
            clear = np.sort(clear[np.argpartition(weight[clear], -most)[-most:]])
        # Slots that stay clear keep their messages. The others tell every cell the same at first.
        place = np.full(graph.slots, -1)
        place[self.clear] = np.arange(len(self.clear))
        new = np.flatnonzero(place[clear] < 0)
        shape = (len(self.ports), len(clear))
        self.edge_mean, self.edge_variance = (
            old.take(place[clear], axis=1) if old.size else np.empty(shape)
            for old in (self.edge_mean, self.edge_variance)
        )
        share = graph.share[graph.table_of_row]
        mean, variance = self.mean[clear[new]], self.variance[clear[new]]
        scatter = self.drift.scatter(mean, variance, clear[new])
        self.edge_mean[:, new] = share * mean
        self.edge_variance[:, new] = share**2 * variance + share * (1 - share) * scatter
        self.clear, self.ports = clear, graph.ports(clear)
