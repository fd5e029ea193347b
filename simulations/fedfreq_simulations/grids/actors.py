"""The Grid whose nodes live on Ray actors. State stays there, and messages travel in batches."""

import pickle
from collections import deque
from collections.abc import Iterator
from itertools import cycle
from typing import Any

from flwr.app import UserConfig
from flwr.clientapp import ClientApp

from fedfreq.errors import FedfreqError
from fedfreq.flower_internals import FlatMessage
from fedfreq.simulation.model import Simulation
from fedfreq_simulations.grids.base import FIRST_ID, SimulatedGrid
from fedfreq_simulations.grids.host import NodeHost, pack
from fedfreq_simulations.grids.session import ray_session

__all__ = ["RayGrid", "ray_session"]

_BATCH = 128


class RayGrid(SimulatedGrid):
    """Use it in a `with` block, inside `ray_session`. Each actor is sent its own nodes' data."""

    def __init__(
        self,
        app: ClientApp | str,
        nodes: int,
        simulation: Simulation | None = None,
        workers: int | None = None,
        *,
        run_config: UserConfig | None = None,
    ) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        super().__init__(nodes, run_config, own=simulation is not None)
        machines = [machine for machine in ray.nodes() if machine["Alive"]]  # type: ignore[no-untyped-call]
        cores = [m["NodeID"] for m in machines for _ in range(int(m["Resources"].get("CPU", 0)))]
        count = min(workers or len(cores) or 1, nodes)
        # Actors reserve no core, so that a busy cluster or a high --workers cannot block them.
        # Ray would then place them at random, so each is pinned to a core's machine.
        host: Any = ray.remote(num_cpus=0)(NodeHost)
        self._actors = []
        # Nodes are dealt in turn, so that any run of ids keeps every actor busy.
        for first, core in zip(range(count), cycle(cores or [machines[0]["NodeID"]])):
            place = NodeAffinitySchedulingStrategy(core, soft=False)
            shard = simulation and simulation.shard(range(first, nodes, count))
            placed = host.options(scheduling_strategy=place)
            self._actors.append(placed.remote(app, nodes, shard, self.run.override_config))

    def __enter__(self) -> "RayGrid":
        return self

    def __exit__(self, *exception: object) -> None:
        import ray

        for actor in self._actors:
            ray.kill(actor)

    def _answer(self, due: list[tuple[int, FlatMessage]]) -> Iterator[FlatMessage]:
        import ray

        queues: list[list[FlatMessage]] = [[] for _ in self._actors]
        for node_id, message in due:
            queues[(node_id - FIRST_ID) % len(queues)].append(message)
        # A few batches an actor, so that the server adds up one while the next is being made.
        size = min(_BATCH, max(len(due) // (4 * len(queues)), 8))
        batches = deque(
            actor.answer_all.remote(pack(queue[first : first + size]))
            for first in range(0, max(map(len, queues)), size)
            for actor, queue in zip(self._actors, queues, strict=True)
            if len(queue) > first
        )
        try:
            while batches:
                yield from pickle.loads(ray.get(batches.popleft()))
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise FedfreqError(
                f"a Ray worker died ({cause}); finished rounds are saved for --resume"
            ) from error
