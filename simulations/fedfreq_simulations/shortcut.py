"""A whole query without messages or masks, for studies.

Masks cancel exactly, and the nodes' noises add up to one draw of the whole, so each round's sum
has the distribution of a real one. Cohorts, dropouts, cell widths and bytes are those of a real
run with the same seed; the draws of the noise and of the users' coins are not.
"""

import time
from typing import Any

import numpy as np

from fedfreq.options import Options
from fedfreq.randomness import generator
from fedfreq.results.result import Result
from fedfreq.simulation.model import Simulation
from fedfreq_strategies import account, simulated
from fedfreq_strategies.query import Query, Round


def run(data: Any, **options: Any) -> Result:
    """Like `fedfreq_simulations.run`, without files."""
    simulation = Simulation(data, Options.of(options))
    return read(simulation, collect(simulation)).checked()


def collect(simulation: Simulation) -> Query:
    query = simulated.plan(simulation)
    while (coming := query.next_round()) is not None:
        query.rounds.append(_summed(simulation, query, coming))
    return query


def read(simulation: Simulation, query: Query, estimator: str | None = None) -> Result:
    """One estimator's result on the query's sums, with its error. `seconds` is its own time."""
    began = time.perf_counter()
    result = account.read(query, estimator)
    result.finish("shortcut", began, None)
    simulated.add_truth(result, simulation, query)
    return result


def _summed(simulation: Simulation, query: Query, coming: Round) -> Round:
    config, pseudonyms = coming.config, query.cohorts[coming.cohort]
    input_stage = config.aggregator.server.input_stage
    stages = [simulation.dropouts.leaves_at(node, config.set_up) for node in pseudonyms.tolist()]
    leaves = np.array([np.inf if stage is None else stage for stage in stages])
    counted = pseudonyms[leaves > input_stage]
    if len(counted) < (needed := config.cohort.size - config.cohort.dropouts):
        asked = int(np.count_nonzero(leaves >= input_stage)) >= needed
        return coming.failed(f"{len(counted)} nodes were left, of {needed} needed", asked)
    rng = generator(config.seed, "shortcut", config.index)
    total = config.encode(simulation.asked(config.part, counted), query.domain, rng, len(counted))
    users = max(round(int(total[0]) / len(counted)), 0)
    each = config.aggregator.traffic(config.cohort, config.layout, users)
    download = each.download + len(config.as_bytes)
    return coming.summed(total, counted, each.upload * len(counted), download * len(counted))
