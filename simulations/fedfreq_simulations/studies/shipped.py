"""The Python call behind `fedfreq reproduce`: the sweeps and scripts that come with fedfreq."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from fedfreq.errors import InputError
from fedfreq.options import Options
from fedfreq_simulations.report.script import ScriptResult
from fedfreq_simulations.studies import sources
from fedfreq_simulations.studies.scripted import CheckedScript
from fedfreq_simulations.studies.scripts import Script, script_named, script_names
from fedfreq_simulations.studies.store import Sweep
from fedfreq_simulations.studies.study import Study
from fedfreq_simulations.studies.sweeping import CheckedStudy, prepared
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
) -> dict[str, Sweep | ScriptResult | str]:
    """Run a shipped study into ``out``, or with "all" each into ``out/NAME``.

    The result has each study's table or, where "all" had no data for it, what it needs.
    """
    where = Options(engine=engine, workers=workers, ray_address=ray_address, resume=resume)
    if name != "all" and name not in (names := [*shipped(), *script_names()]):
        raise InputError(f"there is no study {name!r}: choose all, {', '.join(names)}")
    folder, given = Path(out).expanduser(), inputs or {}
    studies = _studies(name, quick)
    for unknown in given.keys() - {n for study in studies.values() for n in study.inputs}:
        raise InputError(f"no study to be run has an input called {unknown!r}")
    results: dict[str, Sweep | ScriptResult | str] = {}
    with ExitStack() as stack:
        jobs: dict[str, CheckedStudy | CheckedScript] = {}
        for each, study in studies.items():
            own = {key: source for key, source in given.items() if key in study.inputs}
            target = folder / each if name == "all" else folder
            if isinstance(study, Script):
                jobs[each] = CheckedScript(each, quick, own, target, resume)
                continue
            if name == "all":
                try:
                    sources.runnable(study, own)
                except InputError as error:
                    results[each] = str(error)
                    continue
            jobs[each] = stack.enter_context(prepared(study, own, target, where))
        for each, job in jobs.items():
            results[each] = job.run(partial(_named, progress, each))
    return {each: results[each] for each in studies}


def listing() -> Iterator[str]:
    for name, study in _studies("all", quick=False).items():
        yield f"{name:<15}{study.title}"
        for needed, about in study.inputs.items():
            yield f"{'':<17}--input {needed}=FILE: {about}"
    yield f"\nThe sweeps' files, to copy and change for `fedfreq sweep`, are in {FILES}"


def _studies(chosen: str, quick: bool) -> dict[str, Study | Script]:
    sweeps = {n: Study.read(path, quick) for n, path in shipped().items() if chosen in (n, "all")}
    return sweeps | {n: script_named(n) for n in script_names() if chosen in (n, "all")}


def _named(progress: Progress, name: str, doing: str, done: float) -> None:
    progress(f"{name}: {doing}", done)
