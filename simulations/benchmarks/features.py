"""Each kind of question through the command line, on 20,000 users and on 2 million."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow
from pyarrow import csv

from benchmarks.scale import usage
from fedfreq.randomness import generator

FEW, MANY, ROWS_EACH, ITEMS = 20_000, 2_000_000, 3, 1000
_LISTED = "--domain {list} --value none"
QUESTIONS = {
    "Frequencies": _LISTED,
    "Discovery": "--value none",
    "By eight bands": _LISTED + " --by age --edges 0,10,20,30,40,50,60,70,100",
    "Totals and sums": "--domain {list} --value-range 0 60000 --statistic total",
    "A distribution": "--item none --value-range 0 60000 --statistic distribution",
    "One for each item": "--domain {list} --value-range 0 60000 --statistic distribution",
    "The oracle `pgr`": _LISTED + " --protocol pgr",
}


def write(folder: Path, users: int) -> tuple[Path, Path]:
    """A table whose items have a long tail, and a list of its commonest ones."""
    rng = generator(0)
    user = rng.integers(users, size=ROWS_EACH * users)
    item = np.char.add("query ", rng.zipf(1.3, len(user)).astype(str))
    value = rng.lognormal(5, 1, len(user)).round(1)
    table, listed = folder / f"{users}.csv", folder / "list.txt"
    csv.write_csv(
        pyarrow.table({"user": user, "item": item, "value": value, "age": user % 90}), table
    )
    listed.write_text("\n".join(f"query {rank + 1}" for rank in range(ITEMS)))
    return table, listed


def measure() -> Iterator[tuple[str, float, float, str]]:
    """Rows of (work, on many users, on few, unit)."""
    with tempfile.TemporaryDirectory() as folder:
        files = [write(Path(folder), users) for users in (MANY, FEW)]
        for name, options in QUESTIONS.items():
            many, few = (usage(options.format(list=listed), str(table)) for table, listed in files)
            work = f"{name}, {MANY:,} users in {many.gigabytes:.1f} GB, beside {FEW:,}"
            yield work, many.cpu_seconds, few.cpu_seconds, "CPU s"
