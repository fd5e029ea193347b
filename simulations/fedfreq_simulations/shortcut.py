"""A whole query without messages or masks, for studies.

Masks cancel exactly, and the nodes' noises add up to one draw of the same law, so each round's sum
has the distribution of a real one. Cohorts, dropouts, cell widths and bytes are those of a real
run with the same seed; the draws of the noise and of the users' coins are not.
"""

import time
from typing import Any

import numpy as np

from fedfreq.node.simulated import World
from fedfreq.options import Options
from fedfreq.randomness import generator
from fedfreq.results.result import Result
from fedfreq.summation import PlainSum, SecureSum, traffic
from fedfreq_strategies import account, simulated
from fedfreq_strategies.query import Query, Round


def run(data: Any, **options: Any) -> Result:
    """Like `fedfreq_simulations.run`, without files."""
    world = World(data, Options.of(options))
    return read(world, collect(world))


def collect(world: World) -> Query:
    query = simulated.plan(world)
    while (coming := query.next_round()) is not None:
        query.rounds.append(_summed(world, query, coming))
    return query


def read(world: World, query: Query, estimator: str | None = None) -> Result:
    """One estimator's result on the query's sums, with its error. `seconds` is its own time."""
    began = time.perf_counter()
    result = account.read(query, estimator)
    result.finish("shortcut", began, None)
    simulated.add_truth(result, world, query.rounds)
    return result


def _summed(world: World, query: Query, coming: Round) -> Round:
    terms, labels = coming.terms, query.cohorts[coming.cohort]
    input_stage = (SecureSum if terms.secure else PlainSum).input_stage
    stages = [world.fate.leaves_at(node, terms.index, terms.secure) for node in labels.tolist()]
    leaves = np.array([np.inf if stage is None else stage for stage in stages])
    counted = labels[leaves > input_stage]
    if len(counted) < (needed := terms.cohort.size - terms.cohort.dropouts):
        asked = int(np.count_nonzero(leaves >= input_stage)) >= needed
        return coming.failed(f"{len(counted)} nodes were left, of {needed} needed", asked)
    rng = generator(terms.seed, "shortcut", terms.index)
    total = terms.encode(world.asked(terms.part, counted), query.domain, rng, len(counted))
    users = max(round(int(total[0]) / len(counted)), 0)
    each = traffic(terms.cohort, terms.layout, terms.secure, users)
    download = each.download + len(terms.as_bytes)
    return coming.summed(total, counted, each.upload * len(counted), download * len(counted))
