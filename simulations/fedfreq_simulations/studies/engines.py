"""Runs trials in this process, or as Ray tasks."""

import os
import sys
import tempfile
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

from fedfreq.errors import FedfreqError, InputError
from fedfreq.options import Options
from fedfreq_simulations.grids.session import ray_installed, ray_session
from fedfreq_simulations.studies.trial import Outcome, Trial, file_names, files_in

_RAY_REPAYS = 20.0  # seconds of work left; Ray and its workers take about 5 to start
_GAUGE = 2.0  # seconds of trials before their pace is trusted, since the first pays for imports


def outcomes(
    trials: list[Trial], paths: Mapping[str, Path], where: Options
) -> Generator[tuple[Trial, Outcome], None, None]:
    """Yield each trial as it ends. `auto` begins here, and moves to Ray if much is left."""
    waiting = deque(trials)
    asked = where.engine == "ray" or (
        where.engine == "auto" and (where.ray_address or (where.workers and ray_installed()))
    )
    in_main = any(name.startswith("__main__:") for trial in trials for name in trial.imports)
    if asked and in_main:
        raise InputError("Ray's workers cannot import __main__: move that code to a module")
    possible = not in_main and (os.cpu_count() or 1) > 1 and ray_installed()
    may_move = where.engine == "auto" and possible
    began = time.perf_counter()
    while waiting and not asked:
        trial = waiting.popleft()
        yield trial, trial.run(paths)
        spent = time.perf_counter() - began
        left = spent / (len(trials) - len(waiting)) * len(waiting)
        asked = may_move and len(waiting) > 1 and spent > _GAUGE and left > _RAY_REPAYS
    if waiting:
        yield from _on_ray(waiting, paths, where)


def _on_ray(
    waiting: deque[Trial], paths: Mapping[str, Path], where: Options
) -> Iterator[tuple[Trial, Outcome]]:
    with ray_session(where.ray_address) as ray:
        # One retry tells a lost machine from a trial that kills its worker.
        remote = ray.remote(num_cpus=1, max_retries=1)
        here, elsewhere = remote(_run_here), remote(_run_elsewhere)
        shipped = where.ray_address or len(ray.nodes()) > 1
        stored = {name: ray.put(_contents(path)) for name, path in paths.items() if shipped}

        def start(trial: Trial) -> Any:
            if not shipped:
                return here.remote(trial, dict(paths), sys.path)
            names = paths.keys() & file_names(trial.settings).values()
            return elsewhere.remote(
                trial, {name: (paths[name].name, stored[name]) for name in names}
            )

        running: dict[Any, Trial] = {}
        try:
            while waiting or running:
                room = where.workers or 2 * int(ray.cluster_resources().get("CPU", 1))
                while waiting and len(running) < room:
                    trial = waiting.popleft()
                    running[start(trial)] = trial
                (ended,), _ = ray.wait(list(running))
                trial = running.pop(ended)
                try:
                    outcome = ray.get(ended)
                except ray.exceptions.RayError as error:
                    cause = str(error).strip().splitlines()[-1]
                    outcome = trial.failed(FedfreqError(f"a Ray worker failed: {cause}"))
                yield trial, outcome
        finally:
            for task in running:
                ray.cancel(task)


def _contents(path: Path) -> dict[str, bytes]:
    return {within: file.read_bytes() for within, file in files_in(path).items()}


def _run_here(trial: Trial, paths: Mapping[str, Path], import_path: list[str]) -> Outcome:
    """On the caller's machine, where its files and its modules can be read in place."""
    sys.path += [folder for folder in import_path if folder not in sys.path]
    return trial.run(paths)


def _run_elsewhere(trial: Trial, files: Mapping[str, tuple[str, Any]]) -> Outcome:
    """``files`` gives each name's file name and stored content. The copies go with the trial."""
    import ray

    with tempfile.TemporaryDirectory(prefix="fedfreq-") as scratch:
        paths = {}
        for number, (name, (file_name, content)) in enumerate(files.items()):
            paths[name] = Path(scratch, f"{number}-{file_name}")
            for within, data in ray.get(content).items():
                (paths[name] / within).parent.mkdir(parents=True, exist_ok=True)
                (paths[name] / within).write_bytes(data)
        return trial.run(paths)
