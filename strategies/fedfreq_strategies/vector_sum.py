"""The secure sum alone, for an app's own integer vectors. It adds no noise."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from flwr.serverapp import Grid

from fedfreq.arrays import Ints
from fedfreq.configs import Opening, VectorConfig
from fedfreq.errors import InputError, RoundFailedError
from fedfreq.messages import VECTOR_SUM
from fedfreq.options import Options, normalised
from fedfreq.protocols.base import MAX_CELLS
from fedfreq.summation import AGGREGATORS, Layout

from . import cohorts
from .exchange import Exchange
from .handshake import Handshake
from .summing import Summing

_APPLY = ("nodes", "colluders", "max_dropout", "neighbours", "trust_mode", "timeout")


@dataclass(frozen=True, eq=False)
class VectorSum:
    total: Ints
    node_ids: list[int]
    upload_bytes_per_node: int


def secure_sum(grid: Grid, length: int, bound: int, **options: Any) -> VectorSum:
    """Sum each node's ``vector``: ``length`` integers within +-``bound``."""
    given = Options.of(options)
    for name in normalised(options).keys() - _APPLY:
        raise InputError(f"secure_sum takes {', '.join(_APPLY)}, and not {name}")
    masked = tuple(name for name in given.aggregator_choices if AGGREGATORS[name].hides_vectors)
    if not masked:
        raise InputError(f"secure_sum adds no noise, so it has no trust mode {given.trust_mode}")
    if not (0 < length <= MAX_CELLS and bound > 0):
        raise InputError(f"a sum needs 1 to {MAX_CELLS:,} entries, and a bound above 0")
    query = secrets.token_hex(16)
    handshake = Handshake(grid, VECTOR_SUM, Opening(query, aggregations=masked), given)
    _carry_out(handshake.open(given.nodes), grid)
    settled, _ = handshake.settle()
    while handshake.turn_away(
        [cohort := cohorts.threat_model(len(handshake.responses), settled, handshake.roster)]
    ):
        pass
    if bound * cohort.size >= 2**63:
        raise InputError("a sum needs a total that fits 64 bits")
    layout = Layout(length + 1, (int(bound) * cohort.size).bit_length() + 1, wide=1)
    config = VectorConfig(query, cohort, settled.aggregator_name, layout, bound=int(bound))
    members = sorted(handshake.responses, key=handshake.node_ids.__getitem__)
    summing = Summing(config.set_up, members, handshake)
    _carry_out(summing.exchanges(config), grid)
    total, included = summing.sum.total, summing.sum.included
    if misfits := total[0]:
        raise RoundFailedError(
            f"{misfits} of the nodes' vectors were not {length} integers within +-{bound}"
        )
    upload = int(summing.upload[included].sum()) // len(included)
    return VectorSum(total[1:], [handshake.node_ids[members[place]] for place in included], upload)


def _carry_out(exchanges: Iterable[Exchange], grid: Grid) -> None:
    for exchange in exchanges:
        exchange.take(exchange.stream(grid, exchange.messages()))
