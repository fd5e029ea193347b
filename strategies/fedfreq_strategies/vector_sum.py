"""The secure sum alone, for an app's own integer vectors. It adds no noise."""

from dataclasses import dataclass
from typing import Any

from flwr.serverapp import Grid

from fedfreq.arrays import Ints
from fedfreq.configs import VectorConfig
from fedfreq.errors import InputError, RoundFailedError
from fedfreq.messages import VECTOR_SUM
from fedfreq.options import MAX_CELLS, Options
from fedfreq.summation import Cohort, Layout

from .exchange import Exchange, run_sum, wait_for_nodes
from .strategy import new_query_id


@dataclass(frozen=True, eq=False)
class VectorSum:
    total: Ints
    node_ids: list[int]
    upload_bytes_per_node: int


def secure_sum(grid: Grid, length: int, bound: int, **options: Any) -> VectorSum:
    """Sum what each node's ``vector`` function returns: ``length`` integers within +-``bound``.

    The options that apply are nodes, colluders, max_dropout, neighbours and timeout.
    """
    given = Options.of(options)
    nodes = wait_for_nodes(grid, given.nodes, given.timeout)
    if not (0 < length <= MAX_CELLS and 0 < bound * len(nodes) < 2**63):
        raise InputError(f"a sum needs 1 to {MAX_CELLS:,} entries, and a total that fits 64 bits")
    cohort = Cohort.derive(len(nodes), given.colluders, given.max_dropout, given.neighbours)
    layout = Layout(length + 1, (int(bound) * len(nodes)).bit_length() + 1, wide=1)
    config = VectorConfig(new_query_id(), cohort, layout, secure=True, bound=int(bound))
    summed = run_sum(Exchange(grid, VECTOR_SUM, given.timeout), config, nodes)
    if misfits := summed.total[0]:
        raise RoundFailedError(
            f"{misfits} of the nodes' vectors were not {length} integers within +-{bound}"
        )
    counted = [nodes[place] for place in summed.included]
    return VectorSum(summed.total[1:], counted, summed.upload // len(counted))
