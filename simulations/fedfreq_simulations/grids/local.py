"""The Grid whose nodes run in this process."""

from collections.abc import Iterator

from flwr.app import UserConfig
from flwr.clientapp import ClientApp

from fedfreq.flower_internals import FlatMessage
from fedfreq.simulation.model import Simulation
from fedfreq_simulations.grids.base import SimulatedGrid
from fedfreq_simulations.grids.host import NodeHost


class LocalGrid(SimulatedGrid):
    def __init__(
        self,
        app: ClientApp | str,
        nodes: int,
        simulation: Simulation | None = None,
        *,
        run_config: UserConfig | None = None,
    ) -> None:
        super().__init__(nodes, run_config, own=simulation is not None)
        shard = simulation.shard() if simulation else None
        self._host = NodeHost(app, nodes, shard, self.run.override_config)

    def _answer(self, due: list[tuple[int, FlatMessage]]) -> Iterator[FlatMessage]:
        due.reverse()
        while due:  # freeing each message as it is answered spares the garbage collector
            yield self._host.answer(due.pop()[1])
