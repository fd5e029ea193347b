"""Reads saved sums again. No node is asked, so no privacy is spent."""

import time
from os import PathLike
from pathlib import Path

from fedfreq.errors import InputError
from fedfreq.protocols.base import PILOT
from fedfreq.results.folder import claimed
from fedfreq.results.result import Result

from . import account
from .saved import load_query


def decode(
    folder: str | PathLike[str],
    *,
    estimator: str | None = None,
    round: int | None = None,
    out: str | PathLike[str] | None = None,
) -> Result:
    """Estimate from a run's folder: from all its rounds, or from one (from 1) for its own users.

    One round can be read even if the files of others are damaged.
    """
    began = time.perf_counter()
    damaged: list[InputError] = []
    query = load_query(Path(folder), damaged)
    asked = {past.cohort for past in query.rounds}
    cohort = None if round is None else round - 1
    if cohort is not None and (cohort == PILOT or cohort not in query.cohorts):
        raise InputError(f"{folder} holds no round {round}: it has 1 to {query.setting.cohorts}")
    if damaged and (cohort is None or cohort not in asked):
        whole = len(asked - {PILOT})
        raise InputError(
            f"{damaged[0]}{'. Each other round can be read with --round' * bool(whole)}"
        )
    query.unread = len(damaged)
    if not any(cohort in (None, past) for past in asked - {PILOT}):
        raise InputError(f"{folder} holds no round {round or 'yet'}")
    with claimed(out) as new_folder:
        result = account.read(query, estimator, cohort)
        if round is None and (left := len(query.cohorts.keys() - asked)):
            result.info["status"] = "partial"
            result.info["warnings"].append(f"The run stopped with {left} rounds to go.")
        result.info["warnings"] += [f"A file was left out: {error}" for error in damaged]
        result.finish("decode", began, new_folder)
    return result
