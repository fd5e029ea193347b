"""One trial: collect one query's sums, and read them with each estimator."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow

from fedfreq.domain import DISCOVER, FROM_DATA
from fedfreq.errors import FedfreqError
from fedfreq.options import Options
from fedfreq.protocols.base import PILOT
from fedfreq.results.result import Result, versions
from fedfreq.simulation.evaluation import Truth, error_profile
from fedfreq.simulation.model import Simulation, nodes_asked
from fedfreq_simulations import shortcut
from fedfreq_simulations.grids.host import APP
from fedfreq_simulations.grids.local import LocalGrid
from fedfreq_simulations.studies.columns import COLUMNS, EXTRAS, RESOLVED
from fedfreq_simulations.studies.metrics import Metric
from fedfreq_simulations.studies.points import Point
from fedfreq_simulations.studies.study import Study
from fedfreq_strategies import simulated
from fedfreq_strategies.query import Query, nodes_in

Row = dict[str, Any]
_FROM_RUN = ("status", "trust", "adjacency", "pilot", "tampered", "threshold", "amplified_epsilon")
_ATTACK = ("gain_frequency", "gain_mean", "fake_users")


@dataclass(frozen=True)
class Outcome:
    """A row for each estimator, and their estimates if the study keeps them."""

    rows: list[Row]
    estimates: list[pyarrow.Table] = field(default_factory=list)


@dataclass(frozen=True)
class Trial:
    """``points``, by their number in the study, differ on the axis `estimator` alone.

    The first of them sets the query, where a size depends on who will read the sums.
    """

    number: int
    repeat: int
    seed: int
    points: dict[int, Point]
    keep_estimates: bool
    metrics: list[Metric] = field(default_factory=list)

    @property
    def settings(self) -> dict[str, Any]:
        return next(iter(self.points.values())).settings

    @property
    def imports(self) -> list[str]:
        """The settings and metrics that may be a `module:name`, which a worker then imports."""
        kinds = ("protocol", "estimator", "attack")
        named = [point.settings[kind] for point in self.points.values() for kind in kinds]
        return [name for name in (*named, *(m.source for m in self.metrics)) if type(name) is str]

    def run(self, paths: Mapping[str, Path]) -> Outcome:
        """Whatever a protocol or an estimator raises becomes a failed row."""
        try:
            simulation = self._simulation(paths)
            began = time.process_time()
            query = _masked(simulation) if self.settings["masks"] else shortcut.collect(simulation)
            shared = {
                "collect_cpu_seconds": time.process_time() - began,
                **_costs(simulation, query),
            }
        except Exception as error:
            return self.failed(error)
        outcome = Outcome([])
        for number, point in self.points.items():
            row = self._row(number) | shared
            try:
                began = time.process_time()
                result = shortcut.read(simulation, query, point.settings["estimator"])
                row["decode_cpu_seconds"] = time.process_time() - began
                row |= _scores(result, query, point.settings["threshold"])
                row |= {metric.column: metric.of(result) for metric in self.metrics}
                if self.keep_estimates:
                    outcome.estimates.append(self._estimates(result, number))
            except Exception as error:
                row |= _failure(error)
            outcome.rows.append(row)
        return outcome

    def failed(self, error: Exception) -> Outcome:
        return Outcome([self._row(number) | _failure(error) for number in self.points])

    def _simulation(self, paths: Mapping[str, Path]) -> Simulation:
        data, options = located(self.settings, paths)
        simulation = Simulation(data, replace(options, seed=self.seed))
        if (each := self.settings["users_per_node"]) and not nodes_asked(options):
            nodes = math.ceil((options.users or simulation.dataset.users.total) / each)
            simulation = replace(simulation, given=simulation.given.changed(nodes=nodes))
        if not self.settings["sizing"]:
            return simulation
        width = _oracle_width(simulation, self.settings["sizing"], self.settings["target_error"])
        return replace(simulation, given=simulation.given.changed(width=width, target_error=None))

    def _row(self, number: int) -> Row:
        point = self.points[number]
        return {
            "trial": self.number,
            "point": number,
            "repeat": self.repeat,
            "seed": self.seed,
            **{
                k: at
                for k, at in point.labels.items()
                if k not in COLUMNS.keys() | point.given.keys()
            },
            **{f"asked_{k}" if k in RESOLVED else k: v for k, v in point.settings.items()},
            "sized_for": self.settings["estimator"],
            "versions": ", ".join(f"{name} {at}" for name, at in versions().items()),
        }

    def _estimates(self, result: Result, point: int) -> pyarrow.Table:
        table = result.table(with_truth=True)
        for name, number in (("point", point), ("trial", self.number)):
            table = table.add_column(0, name, pyarrow.repeat(number, len(table)))
        return table


def trials(study: Study) -> list[Trial]:
    """Repeat r has the seed ``study.seed + r`` at every point, so points meet the same users."""
    groups: dict[str, dict[int, Point]] = {}
    for number, point in enumerate(study.points):
        groups.setdefault(repr(point.labels | {"estimator": None}), {})[number] = point
    plan = [(repeat, group) for repeat in range(study.repeats) for group in groups.values()]
    return [
        Trial(number, repeat, study.seed + repeat, group, study.keep_estimates, study.metrics)
        for number, (repeat, group) in enumerate(plan)
    ]


def file_names(settings: Mapping[str, Any]) -> dict[str, str]:
    """The settings that name a file, an input or a built-in set."""
    groups = settings["groups"] or ""
    named = {
        "data": True,
        "domain": settings["domain"] not in (None, DISCOVER, FROM_DATA),
        "groups": "," not in groups and groups.lower().endswith((".txt", ".csv")),
    }
    return {setting: settings[setting] for setting, is_file in named.items() if is_file}


def files_in(path: Path) -> dict[str, Path]:
    """A folder's files by their paths within it, or the one file under the name ""."""
    if not path.is_dir():
        return {"": path}
    return {p.relative_to(path).as_posix(): p for p in sorted(path.rglob("*")) if p.is_file()}


def located(settings: Mapping[str, Any], paths: Mapping[str, Path]) -> tuple[str, Options]:
    """A point's data and options, with this machine's paths in place of the study's names."""
    files = file_names(settings).items()
    found = {**settings} | {setting: str(paths[name]) for setting, name in files if name in paths}
    return found["data"], Options.of({k: v for k, v in found.items() if k not in EXTRAS})


def _oracle_width(simulation: Simulation, sizing: str, target_error: float) -> int:
    """The published rules, given what no server knows: the users and their true frequencies."""
    from fedfreq.protocols.sketch.published import instance_width, worst_case_width

    truth = Truth.of([simulation.dataset.users], len(simulation.dataset.domain))
    if sizing == "instance":
        return instance_width(truth.frequency, target_error)
    return worst_case_width(target_error, truth.users)


def _masked(simulation: Simulation) -> Query:
    grid = LocalGrid(APP, simulation.population.nodes, simulation)
    return simulated.collect(simulation, grid, None)


def _costs(simulation: Simulation, query: Query) -> Row:
    """The sizes as the query resolved them, and a counted node's cryptographic work."""
    config = [past.config for past in query.rounds if past.cohort != PILOT]
    largest = max(config or [query.rounds[0].config], key=lambda one: one.cohort.size)
    exchanges = mask_bytes = 0
    for past in query.rounds:
        each = past.config.aggregator.traffic(past.config.cohort, past.config.layout)
        exchanges += each.key_exchanges * len(past.counted)
        mask_bytes += each.mask_bytes * len(past.counted)
    nodes = max(len(nodes_in(query.rounds)), 1)
    return {
        "users": simulation.dataset.users.total,
        "nodes": simulation.population.nodes,
        "node_users": simulation.options.node_users,
        "rounds": query.setting.cohorts,
        "cohort_size": largest.cohort.size,
        "neighbours": largest.cohort.neighbours or None,
        "cells": largest.layout.length,
        "bits": largest.layout.bits,
        "rounds_failed": sum(bool(past.failure) for past in query.rounds),
        "key_exchanges_per_node": exchanges / nodes,
        "mask_bytes_per_node": mask_bytes / nodes,
    }


def _scores(result: Result, query: Query, threshold: float) -> Row:
    info, truth = result.info, result.truth
    assert truth is not None
    facts = query.rounds[-1].config.protocol.facts()
    scores = {
        # A fact must not replace a setting of the sweep that has its name.
        **{f"protocol_{k}" if k in EXTRAS else k: info.get(k) for k in (*_FROM_RUN, *facts)},
        **{name: info["simulation"].get(name) for name in _ATTACK},
        **{name: info[name] for name in info if name.endswith("_bytes_per_node")},
        "epsilon_spent": info["epsilon"],
        "delta_spent": info["delta"],
        "users_counted": truth.users,
        "pairs_left_out": truth.pairs_left_out,
        **info["simulation"]["error"],
        **error_profile(result.estimate, truth, threshold),
    }
    return {k: COLUMNS.get(k, type(v))(v) for k, v in scores.items() if v is not None}


def _failure(error: Exception) -> Row:
    kind = "" if isinstance(error, FedfreqError) else f"{type(error).__name__}: "
    return {"status": "failed", "error": kind + " ".join(str(error).split())}
