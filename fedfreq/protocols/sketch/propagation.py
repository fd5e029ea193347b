"""Belief propagation between the slots and the cells of any number of tables.

A cell tells each of its slots what is left when the other slots are subtracted, and how surely.
A slot weighs these readings under a prior that is learned on the way, and answers each cell with
the belief that leaves that cell out. Most slots are faint: they matter to no single cell, so a
first-order correction in each cell stands in for their answers (approximate message passing,
Rangan 2011), and they cost a few sparse products. Only clear slots keep a message on every edge.
"""

from collections.abc import Sequence

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.protocols.sketch.graph import Graph, Table, gross, net, signed, unsigned
from fedfreq.protocols.sketch.pooling import Drift, Parts
from fedfreq.protocols.sketch.prior import Evidence, Prior

_STEP = 0.7
_MOST_PASSES = 60
_SETTLED = 0.02
_FAINT = 0.05
_OUTLIER = 9.0
_EM = 5
_BUDGET = 4
DEBUG = False


def propagate(tables: Sequence[Table], prior: Prior, first: bool = False) -> Evidence:
    """The evidence on each slot's count over all the tables, or in the ``first`` alone."""
    graph = Graph(tables)
    if len(tables) == 1 and graph.collision_free:
        cells = signed(graph.cells)[tables[0].ports[:, 0]]
        evidence = Evidence(cells, np.full(len(cells), graph.noise[0]), prior)
        evidence.learn(50)
        return evidence
    beliefs = _Beliefs(graph, prior)
    levels = []
    for i in range(_MOST_PASSES):
        evidence = beliefs.step()
        levels.append(np.log(beliefs.cell_variance).mean())
        if DEBUG:
            b = beliefs
            print(
                i,
                len(b.clear),
                np.exp(levels[-1]).round(3),
                (b.residual**2 / b.cell_variance).mean().round(2),
                round(b.drift.common, 4),
                len(evidence._size),
                round(b.prior.mean / prior.mean, 2),
                b.prior.weight[:4].round(3),
            )
        if len(levels) > 6 and np.ptp(levels[-3:]) < _SETTLED:
            break
    evidence.passes = i
    return beliefs.in_first_table(evidence) if first and len(tables) > 1 else evidence


class _Beliefs:
    """The state between passes.

    mean, variance:           (slots,) of each count over all tables
    clear:                    (clear,) the slots that keep messages
    edge_mean, edge_variance: (all rows, clear) what they tell each of their cells
    echo:                     (cells,) the part of the faint slots' means that the cell caused
    """

    def __init__(self, graph: Graph, prior: Prior) -> None:
        self.graph, self.prior = graph, prior
        self.drift = Drift(graph.slots)
        self.mean = np.full(graph.slots, prior.mean)
        self.echo = np.zeros(len(graph.cells))
        self.clear: Ints = np.zeros(0, np.int64)
        self.ports = graph.ports(self.clear)
        self.edge_mean, self.edge_variance = np.zeros((2, *self.ports.shape))
        self.variance = np.zeros(graph.slots)
        self._update_cells()
        # At first every slot is as uncertain as the typical cell allows.
        load = graph.cell_share**2 * gross(graph.spread(np.ones(graph.slots), self.clear))
        unexplained = np.median(self.residual[load > 0] ** 2 / load[load > 0])
        self.variance += 4 * unexplained + prior.mean
        self._update_cells()

    def step(self) -> Evidence:
        graph = self.graph
        pull = self.residual / self.cell_variance
        precision = graph.collect(unsigned(graph.cell_share**2 / self.cell_variance))
        variance = 1 / precision
        measured = self.mean + variance * graph.collect(signed(graph.cell_share * pull))
        mean, spread = Evidence(measured, variance, self.prior).moments()
        self._choose_clear(precision, np.maximum(spread, self.variance), mean)
        clear = self.clear

        edges, tables = self._readings()
        scatter = self.drift.scatter(self.mean[clear], self.variance[clear], clear)
        parts = Parts.of(graph.share, scatter, *tables)
        measured[clear], variance[clear] = parts.whole().measurement()
        evidence = Evidence(measured, variance, self.prior)
        self.prior = evidence.learn(_EM)
        if len(clear):
            self._answer_cells(edges, tables, parts, scatter)
            if len(graph.share) > 1:
                self.drift.learn(clear, graph.share, scatter, *tables)

        mean, spread = evidence.moments()
        self.mean += _STEP * (mean - self.mean)
        self.variance += _STEP * (spread - self.variance)
        echo = pull * graph.cell_share**2 * gross(graph.spread(spread, clear))
        self.echo += _STEP * (echo - self.echo)
        self._update_cells()
        return evidence

    def in_first_table(self, evidence: Evidence) -> Evidence:
        """Evidence on the counts in the first table, whose posterior is that of the whole."""
        raise NotImplementedError

    def _update_cells(self) -> None:
        graph, clear, share = self.graph, self.clear, self.graph.cell_share
        expected = share * net(graph.spread(self.mean, clear))
        expected += net(graph.add_up(self.ports, self.edge_mean))
        variance = graph.noise + share**2 * gross(graph.spread(self.variance, clear))
        variance += gross(graph.add_up(self.ports, self.edge_variance))
        if len(graph.share) > 1:
            scatter = self.drift.scatter(self.mean, self.variance, slice(None))
            variance += share * (1 - share) * gross(graph.spread(scatter, clear))
        self.residual = graph.cells - expected + self.echo
        self.cell_variance = np.maximum(variance, self.residual**2 / _OUTLIER)

    def _readings(self):
        graph = self.graph
        others = unsigned(self.cell_variance)[self.ports] - self.edge_variance
        precision = 1 / np.maximum(others, unsigned(graph.noise)[self.ports])
        weighted = precision * (signed(self.residual)[self.ports] + self.edge_mean)
        return (precision, weighted), (graph.by_table(precision), graph.by_table(weighted))

    def _answer_cells(self, edges, tables, parts, scatter) -> None:
        t = self.graph.table_of_row
        share = self.graph.share[t]
        precision = np.maximum(tables[0][t] - edges[0], 1e-9 * edges[0])
        weighted = tables[1][t] - edges[1]
        if len(self.graph.share) == 1:
            mean, variance = Evidence(weighted / precision, 1 / precision, self.prior).moments()
        else:
            whole = parts.whole()
            without = Parts.of(share, scatter, precision, weighted)
            rest = Parts(
                (whole.held - parts.held)[t] + without.held,
                (whole.precision - parts.precision)[t] + without.precision,
                (whole.weighted - parts.weighted)[t] + without.weighted,
            )
            mean, variance = Evidence(*rest.measurement(), self.prior).moments()
            now = self.drift.scatter(mean, variance, self.clear)
            kept = np.minimum(now, scatter)
            mean, variance = without.given(rest, mean, variance, kept)
            variance += (now - kept) * (1 - share) * without.held
        self.edge_mean += _STEP * (mean - self.edge_mean)
        self.edge_variance += _STEP * (variance - self.edge_variance)

    def _choose_clear(self, precision: Floats, variance: Floats, mean: Floats) -> None:
        graph = self.graph
        weight = (variance + (mean - self.prior.median) ** 2) * precision
        clear = np.flatnonzero(weight > _FAINT)
        most = int(_BUDGET * graph.widest) + 500
        if len(clear) > most:
            clear = np.sort(clear[np.argpartition(weight[clear], -most)[-most:]])
        share = graph.share[graph.table_of_row]
        m, v = self.mean[clear], self.variance[clear]
        mean = share * m
        variance = share**2 * v + share * (1 - share) * self.drift.scatter(m, v, clear)
        _, new, old = np.intersect1d(clear, self.clear, assume_unique=True, return_indices=True)
        mean[:, new], variance[:, new] = self.edge_mean[:, old], self.edge_variance[:, old]
        self.clear, self.edge_mean, self.edge_variance = clear, mean, variance
        self.ports = graph.ports(clear)
