"""The command line at small and large sizes: seconds, and the memory of all its processes."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow
from pyarrow import csv

from fedfreq.data.builtin import first_names
from fedfreq.randomness import generator

_COMMAND = (sys.executable, "-m", "fedfreq_simulations.cli")
_LOOKS = 200  # a look walks every page of memory, so a long job gets ever fewer of them
MAIN_JOB = "names --users 150000 --nodes 5000 --rounds 10 --dropout 0.05"


class Usage(NamedTuple):
    """Seconds, and peak gigabytes with shared pages counted once, over all of a job's processes."""

    seconds: float
    gigabytes: float
    cpu_seconds: float


def _watched(*arguments: str, checkout: Path | None = None) -> Usage:
    """Processes are looked at now and then, so the CPU time of their last moments is missed."""
    env = dict(os.environ)
    if checkout:
        folders = (checkout / top for top in ("", "strategies", "simulations"))
        env["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    began, peak = time.perf_counter(), 0
    cpu: dict[int, float] = {}
    with (
        tempfile.TemporaryFile() as errors,
        psutil.Popen(
            [*_COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=errors, cwd=checkout, env=env
        ) as job,
    ):
        while True:
            pause = max(0.5, (time.perf_counter() - began) / _LOOKS)
            with suppress(psutil.TimeoutExpired):
                status = job.wait(pause)
                errors.seek(0)
                assert status == 0, errors.read().decode()
                return Usage(time.perf_counter() - began, peak / 1e9, sum(cpu.values()))
            with suppress(psutil.Error):
                tree = [job, *job.children(recursive=True)]
                cpu |= {process.pid: sum(process.cpu_times()[:2]) for process in tree}
                peak = max(peak, sum(process.memory_full_info().pss for process in tree))


def usage(arguments: str, *data: str, checkout: Path | None = None) -> Usage:
    """Of `fedfreq run`, from this code or from another ``checkout`` of it."""
    with tempfile.TemporaryDirectory() as folder:
        return _watched("run", *data, *arguments.split(), "--out", folder, checkout=checkout)


def _from_file(rows: int) -> Usage:
    """Five rows a user on average, over the first names, with every option at its default."""
    names, counts = first_names()
    rng = generator(0)
    items = pyarrow.array(names.items).take(rng.choice(len(names), rows, p=counts / counts.sum()))
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "rows.csv"))
        csv.write_csv(
            pyarrow.table({"user": rng.integers(rows // 5, size=rows), "item": items}), path
        )
        return usage("--nodes 5000 --domain names", path)


def measure() -> list[tuple[str, float, float, str]]:
    """Rows of (work, ours, what it is held against, unit)."""
    few, many = (usage(f"names --users {n} --nodes {n} --rounds 10") for n in (10_000, 100_000))
    short, long = _from_file(1_000_000), _from_file(10_000_000)
    job = usage(MAIN_JOB)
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
        ("fedfreq run names, beside the limit", _typical(lambda: usage("names")), 3, "s"),
    ]


def _typical(work: Callable[[], Usage]) -> float:
    return float(np.median([work()[0] for _ in range(5)]))
