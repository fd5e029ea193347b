"""How a node knows that it is simulated. Nothing that the server sends may decide this."""

from dataclasses import dataclass

from flwr.app import Context

from fedfreq.flower_internals import simulation_actor_loaded
from fedfreq.node.site import Site


@dataclass
class HostedContext(Context):
    """The context of a node on fedfreq's own grids, which hand it its site."""

    site: Site | None = None


def in_flower_simulation(context: Context) -> bool:
    """Whether this is one of the Ray actors of Flower's simulation runtime.

    A partition id proves nothing, since SuperNodes are often given one too.
    """
    if not simulation_actor_loaded():
        return False
    import ray

    return (
        "partition-id" in context.node_config
        and ray.is_initialized()
        and ray.get_runtime_context().worker.mode == ray.WORKER_MODE
    )
