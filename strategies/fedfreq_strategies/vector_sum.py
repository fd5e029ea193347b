"""The secure sum alone, for an app's own integer vectors. It adds no noise."""

import secrets
from dataclasses import dataclass
from typing import Any

from flwr.serverapp import Grid

from fedfreq.arrays import Ints
from fedfreq.configs import VectorConfig
from fedfreq.errors import InputError, RoundFailedError
from fedfreq.messages import VECTOR_SUM
from fedfreq.options import Options, normalised
from fedfreq.protocols.base import MAX_CELLS
from fedfreq.summation import Cohort, Layout

from .exchange import wait_for_nodes
from .summing import Summing

_APPLY = ("nodes", "colluders", "max_dropout", "neighbours", "timeout")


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
    nodes = wait_for_nodes(grid, given.nodes, given.timeout)
    if not (0 < length <= MAX_CELLS and 0 < bound * len(nodes) < 2**63):
        raise InputError(f"a sum needs 1 to {MAX_CELLS:,} entries, and a total that fits 64 bits")
    cohort = Cohort.derive(len(nodes), given.colluders, given.max_dropout, given.neighbours)
    layout = Layout(length + 1, (int(bound) * len(nodes)).bit_length() + 1, wide=1)
    config = VectorConfig(secrets.token_hex(16), cohort, layout, "secure", bound=int(bound))
    summing = Summing(config, nodes)
    for exchange in summing.exchanges(VECTOR_SUM, given.timeout):
        exchange.take(exchange.stream(grid, exchange.messages()))
    total, included = summing.sum.total, summing.sum.included
    if misfits := total[0]:
        raise RoundFailedError(
            f"{misfits} of the nodes' vectors were not {length} integers within +-{bound}"
        )
    upload = int(summing.upload[included].sum()) // len(included)
    return VectorSum(total[1:], [nodes[place] for place in included], upload)
