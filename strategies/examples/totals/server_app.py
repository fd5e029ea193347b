"""Learns the exact total of the nodes' vectors, and no single one."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedfreq_strategies import secure_sum

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    summed = secure_sum(grid, length=3, bound=10_000)
    print(f"Total of {len(summed.node_ids)} nodes: {summed.total.tolist()}")
