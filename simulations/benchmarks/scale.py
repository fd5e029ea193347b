"""The command line at small and large sizes: seconds, and the memory of all its processes."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow
from pyarrow import csv

from fedfreq.data.builtin import first_names
from fedfreq.randomness import generator

_COMMAND = (sys.executable, "-m", "fedfreq_simulations.cli")
MAIN_JOB = "names --users 150000 --nodes 5000 --rounds 10 --dropout 0.05"


def _watched(*arguments: str) -> tuple[float, float]:
    """Seconds, and peak gigabytes over the process tree, with shared pages counted once."""
    began, peak = time.perf_counter(), 0
    with psutil.Popen(
        [*_COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as job:
        while True:
            with suppress(psutil.TimeoutExpired):
                assert job.wait(0.5) == 0, job.stderr.read().decode()
                return time.perf_counter() - began, peak / 1e9
            with suppress(psutil.Error):
                tree = [job, *job.children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in tree))


def _run(arguments: str, *data: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        return _watched("run", *data, *arguments.split(), "--out", folder)


def _from_file(rows: int) -> tuple[float, float]:
    """Five rows a user on average, over the first names, with every option at its default."""
    names, counts = first_names()
    rng = generator(0)
    items = pyarrow.array(names.items).take(rng.choice(len(names), rows, p=counts / counts.sum()))
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "rows.csv"))
        csv.write_csv(
            pyarrow.table({"user": rng.integers(rows // 5, size=rows), "item": items}), path
        )
        return _run("--nodes 5000 --domain names", path)


def measure() -> list[tuple[str, float, float, str]]:
    """Rows of (work, ours, what it is held against, unit)."""
    few, many = (_run(f"names --users {n} --nodes {n} --rounds 10") for n in (10_000, 100_000))
    short, long = _from_file(1_000_000), _from_file(10_000_000)
    job = _run(MAIN_JOB)
    return [
        (
            "100,000 one-user nodes, 10 rounds, beside 10,000",
            many[0] / 100,
            few[0] / 10,
            "ms a node",
        ),
        ("  its memory, beside the limit", many[1], 4, "GB"),
        ("10 million rows in 5,000 nodes, beside 10 x 1 million", long[0], 10 * short[0], "s"),
        ("  its memory, beside the limit", long[1], 4, "GB"),
        ("The README's job, beside a minute", job[0], 60, "s"),
        ("  its memory, beside the limit", job[1], 2, "GB"),
        ("fedfreq --help, beside the limit", _typical(lambda: _watched("--help")), 0.5, "s"),
        ("fedfreq run names, beside the limit", _typical(lambda: _run("names")), 3, "s"),
    ]


def _typical(work: Callable[[], tuple[float, float]]) -> float:
    return float(np.median([work()[0] for _ in range(5)]))
