"""The Grid whose nodes live on Ray actors. State stays there, and messages travel in batches."""

import faulthandler
import logging
import math
import os
import pickle
import signal
import socket
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from flwr.app import Message, UserConfig
from flwr.clientapp import ClientApp

from fedfreq.errors import FedfreqError, InputError
from fedfreq.simulation.model import Simulation
from fedfreq_simulations.grids.base import FIRST_ID, SimulatedGrid
from fedfreq_simulations.grids.host import NodeHost, pack
from fedfreq_simulations.offline import SWITCHES

_BATCH = 128


def _restore(handlers: dict[int, Any]) -> None:
    """Python's own handlers are set again even if they look unchanged: Ray replaces some in C."""
    if threading.current_thread() is threading.main_thread():
        for number, handler in handlers.items():
            if callable(handler) or handler not in (None, signal.getsignal(number)):
                signal.signal(number, handler)


@contextmanager
def ray_session(address: str | None = None) -> Iterator[Any]:
    """Yield the `ray` module, connected. What this starts, it stops; a running Ray is reused."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield sys.modules["ray"]
        return
    with ExitStack() as stack:
        handlers: dict[int, Any] = {n: signal.getsignal(n) for n in signal.valid_signals()}
        stack.callback(_restore, handlers)
        stack.callback(setattr, sys, "excepthook", sys.excepthook)
        if not faulthandler.is_enabled():
            stack.callback(faulthandler.disable)
        # Each worker has one core: BLAS threads would only fight, and low priority only starves.
        tuning = {"RAY_worker_niceness": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
        stack.enter_context(patch.dict(os.environ, tuning | ({} if address else SWITCHES)))
        import ray

        stack.callback(ray.shutdown)
        own: dict[str, Any] = {"include_dashboard": False, "object_store_memory": 256 << 20}
        try:
            if address and (server := urlsplit(f"//{address.split('//')[-1]}")).port:
                # Ray itself would retry for many minutes.
                socket.create_connection((server.hostname, server.port), timeout=10).close()
            # With the dashboard off, Ray's API server only gathers usage statistics. Even with
            # those off, it asks the cloud metadata addresses who hosts it. No option stops it.
            with patch("ray._private.node.Node.start_api_server"):
                ray.init(
                    address or "local", logging_level=logging.ERROR, **({} if address else own)
                )
        except (OSError, ValueError) as error:
            raise InputError(f"cannot reach Ray at {address}: {error}") from error
        _restore({number: handler for number, handler in handlers.items() if callable(handler)})
        yield ray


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
        self._share = math.ceil(nodes / (workers or len(cores) or 1))
        # Actors reserve no core, so that a busy cluster or a high --workers cannot block them.
        # Ray would then place them at random, so each is pinned to a core's machine.
        host: Any = ray.remote(num_cpus=0)(NodeHost)
        self._actors = []
        for first, core in zip(
            range(0, nodes, self._share), cycle(cores or [machines[0]["NodeID"]])
        ):
            place = NodeAffinitySchedulingStrategy(core, soft=False)
            shard = simulation and simulation.shard(range(nodes)[first : first + self._share])
            placed = host.options(scheduling_strategy=place)
            self._actors.append(placed.remote(app, nodes, shard, self.run.override_config))

    def __enter__(self) -> "RayGrid":
        return self

    def __exit__(self, *exception: object) -> None:
        import ray

        for actor in self._actors:
            ray.kill(actor)

    def _answer(self, messages: list[Message]) -> Iterator[Message]:
        import ray

        queues: list[list[Message]] = [[] for _ in self._actors]
        for message in messages:
            queues[(message.metadata.dst_node_id - FIRST_ID) // self._share].append(message)
        # A few batches an actor, so that the server adds up one while the next is being made.
        size = min(_BATCH, max(len(messages) // (4 * len(queues)), 8))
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
