"""The Python call behind `fedfreq compare`."""

import os
from pathlib import Path

from fedfreq.errors import InputError
from fedfreq.results.changes import Comparison, Run
from fedfreq.results.files import read_further, read_result, write_table
from fedfreq.results.folder import CHANGES, COMPARISON, FORMAT, QUANTILE_CHANGES, locked, write_json
from fedfreq.results.result import Result

Folder = str | os.PathLike[str]


def compare(old: Folder | Result, new: Folder | Result, out: Folder | None = None) -> Comparison:
    """Each item's change from one run to another. No node is asked, so no privacy is spent."""
    try:
        comparison = Comparison.of(_read(old), _read(new))
    except (KeyError, TypeError) as error:
        raise InputError(f"a run's files are damaged: {error!r}") from error
    if out is None:
        return comparison
    with locked(folder := Path(out).expanduser()):
        for held in (path for path in folder.iterdir() if not path.name.startswith(".")):
            raise InputError(f"{folder} already holds {held.name}: give another --out")
        write_table(comparison.table, folder / CHANGES)
        if comparison.quantiles is not None:
            write_table(comparison.quantiles, folder / QUANTILE_CHANGES)
        write_json(folder / COMPARISON, {"format": FORMAT, **comparison.info})
    return comparison


def _read(run: Folder | Result) -> Run:
    if isinstance(run, Result):
        return run.tables(), run.info
    table, info = read_result(folder := Path(run).expanduser())
    return {"estimates": table, **read_further(folder)}, info
