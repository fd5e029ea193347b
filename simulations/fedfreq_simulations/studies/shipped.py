"""The Python call behind `fedfreq reproduce`: the study files that come with fedfreq."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from fedfreq.errors import InputError
from fedfreq.options import Options
from fedfreq_simulations.studies import sources
from fedfreq_simulations.studies.store import Sweep
from fedfreq_simulations.studies.study import Study
from fedfreq_simulations.studies.sweeping import prepared
from fedfreq_strategies.collection import Progress

FILES = Path(__file__).with_name("files")


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FILES.glob("*.toml"))}


def reproduce(
    name: str,
    out: str | os.PathLike[str],
    *,
    quick: bool = False,
    inputs: Mapping[str, Any] | None = None,
    resume: bool = False,
    engine: str = "auto",
    workers: int | None = None,
    ray_address: str | None = None,
    progress: Progress = lambda doing, done: None,
) -> dict[str, Sweep | str]:
    """Run a shipped study into ``out``, or with "all" each into ``out/NAME``.

    The result has each study's sweep or, where "all" had no data for it, what it needs.
    """
    where = Options(engine=engine, workers=workers, ray_address=ray_address, resume=resume)
    if name != "all" and name not in shipped():
        raise InputError(f"there is no study {name!r}: choose all, {', '.join(shipped())}")
    folder, given = Path(out).expanduser(), inputs or {}
    studies = {n: Study.read(path, quick) for n, path in shipped().items() if name in (n, "all")}
    for unknown in given.keys() - {n for study in studies.values() for n in study.inputs}:
        raise InputError(f"no study to be run has an input called {unknown!r}")
    results: dict[str, Sweep | str] = {}
    with ExitStack() as stack:
        jobs = {}
        for each, study in studies.items():
            own = {key: source for key, source in given.items() if key in study.inputs}
            if name == "all":
                try:
                    sources.runnable(study, own)
                except InputError as error:
                    results[each] = str(error)
                    continue
            target = folder / each if name == "all" else folder
            jobs[each] = stack.enter_context(prepared(study, own, target, where))
        for each, job in jobs.items():
            results[each] = job.run(partial(_named, progress, each))
    return {each: results[each] for each in studies}


def listing() -> Iterator[str]:
    for name, path in shipped().items():
        study = Study.read(path)
        yield f"{name:<15}{study.title}"
        for needed, about in study.inputs.items():
            yield f"{'':<17}--input {needed}=FILE: {about}"
    yield f"\nTheir files, to copy and change for `fedfreq sweep`, are in {FILES}"


def _named(progress: Progress, name: str, doing: str, done: float) -> None:
    progress(f"{name}: {doing}", done)
