"""A whole query without messages or masks, for studies.

Masks cancel exactly, and the nodes' noises add up to one draw of the whole, so each round's sum
has the distribution of a real one. Cohorts, dropouts, cell widths and bytes are those of a real
run with the same seed; the draws of the noise and of the users' coins are not.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from fedfreq.arrays import Bools, Ints
from fedfreq.configs import NO_COHORT, RoundConfig
from fedfreq.errors import MalformedError
from fedfreq.options import Options
from fedfreq.randomness import generator
from fedfreq.results.result import Result
from fedfreq.simulation.model import Simulation
from fedfreq.summation.residues import Residues
from fedfreq_strategies import account, simulated, tampering
from fedfreq_strategies.query import Query, Round


def run(data: Any, **options: Any) -> Result:
    """Like `fedfreq_simulations.run`, without files. With no `domain`, the data gives the list."""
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
    rng = generator(config.seed, "shortcut", config.index)
    screen, total = tampering.screen(config, query.options.node_users), Residues(config.layout)
    alone = _unlike_the_rest(simulation, counted, screen is not None)
    lost, over_claimed = [], 0
    for node in counted[alone].tolist():
        vector = simulation.vector(config, np.array([node]), rng)
        try:
            total.add(Residues.of(config.layout, _as_received(config, vector, screen)))
        except (ValueError, MalformedError) as error:
            lost.append(node)
            over_claimed += isinstance(error, tampering.OverClaimError)
    rest, counted = counted[~alone], counted[~np.isin(counted, lost)]
    if len(counted) < (needed := config.cohort.size - config.cohort.dropouts):
        asked = int(np.count_nonzero(leaves >= input_stage)) >= needed
        why = f" (some had {tampering.OVER_CLAIM})" * bool(over_claimed)
        return coming.failed(f"{len(counted)} nodes were left, of {needed} needed{why}", asked)
    tampering.note_left_out(query, coming, over_claimed)
    if len(rest):
        total.add(Residues.of(config.layout, simulation.vector(config, rest, rng)))
    summed = total.signed()
    users = max(round(int(summed[0]) / len(counted)), 0)
    each = config.aggregator.traffic(config.cohort, config.layout, users)
    download = each.download + len(config.as_bytes)
    traffic = each.upload * len(counted), download * len(counted)
    return tampering.vetted(coming.summed(summed, counted, *traffic))


def _unlike_the_rest(simulation: Simulation, nodes: Ints, screened: bool) -> Bools:
    """(nodes,) those whose vectors must be drawn one by one, since they may be anything."""
    alone = simulation.population.node_sizes[nodes] > (simulation.options.node_users or 0)
    alone &= screened
    if simulation.fakes and simulation.poisoning and not simulation.poisoning.by_user:
        alone |= simulation.fakes.node_sizes[nodes] > 0
    return alone


def _as_received(config: RoundConfig, vector: Ints, screen: Callable[[Ints], None] | None) -> Ints:
    """An unmasked vector goes through the real encoding and screen, either of which may refuse."""
    if screen is None:
        return vector
    one = config.aggregator.server(NO_COHORT, config.layout, b"")
    one.screen = screen
    reply = type(config.aggregator).reply(b"", b"", NO_COHORT, config.layout, b"", lambda: vector)
    one.receive(0, reply[1])
    one.advance()
    return one.total
