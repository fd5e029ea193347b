"""Time and memory from a file to a population of 5,000 nodes: ``python -m benchmarks.reading``."""

import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from fedfreq.options import Options
from fedfreq.randomness import generator
from fedfreq.simulation.datasets import load_dataset
from fedfreq.simulation.population import Population

ROWS = (1_000_000, 10_000_000)
# Each case gives the rows that a user has on average, and whether there are values.
CASES = {"one row a user": (1, False), "ten rated items a user": (10, True)}


def write(path: Path, rows: int, rows_a_user: int, values: bool) -> None:
    import pyarrow as pa
    from pyarrow import csv

    rng = np.random.default_rng(0)
    table = {"user": rng.permutation(rows) // rows_a_user, "item": rng.zipf(1.2, rows) % 150_000}
    ratings = {"value": rng.integers(1, 11, rows) / 2} if values else {}
    csv.write_csv(pa.table({**table, **ratings}), path, csv.WriteOptions(quoting_header="none"))


def load(path: Path, values: bool) -> tuple[float, float]:
    """CPU seconds, and the process's peak memory in gigabytes."""
    began, rng = time.process_time(), generator()
    options = Options(value_range=(0.5, 5) if values else None)
    Population.split(load_dataset(path, options, rng), 5000, rng)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - began, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def alone(function: Callable[..., Any], *arguments: object) -> Any:
    """Call in a new process, so that peak memory is the call's own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.csv")
        for name, (rows_a_user, values) in CASES.items():
            for rows in ROWS:
                alone(write, path, rows, rows_a_user, values)
                seconds, memory = alone(load, path, values)
                print(f"{name:24}{rows:>12,} rows{seconds:7.2f} s{memory:7.2f} GB")


if __name__ == "__main__":
    main()
