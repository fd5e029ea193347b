"""The Python call behind `fedfreq sweep`."""

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from fedfreq.errors import InputError
from fedfreq.options import Options
from fedfreq.results.folder import RUN, locked, write_json
from fedfreq_simulations.report import write_report
from fedfreq_simulations.studies import engines, sources, store
from fedfreq_simulations.studies.store import Sweep
from fedfreq_simulations.studies.study import Study
from fedfreq_simulations.studies.trial import trials
from fedfreq_strategies.collection import Progress


def sweep(
    study: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str],
    *,
    quick: bool = False,
    inputs: Mapping[str, Any] | None = None,
    resume: bool = False,
    engine: str = "auto",
    workers: int | None = None,
    ray_address: str | None = None,
    progress: Progress = lambda doing, done: None,
) -> Sweep:
    """Run a study, given as a TOML file or as a dict, and write its table and report to ``out``.

    ``inputs`` gives a path or a data frame for names that the study uses as `data` or `domain`.
    A trial that fails is a row with its error, and runs again on ``resume``.
    """
    where = Options(engine=engine, workers=workers, ray_address=ray_address, resume=resume)
    with prepared(Study.read(study, quick), inputs or {}, Path(out).expanduser(), where) as job:
        return job.run(progress)


@dataclass(frozen=True)
class CheckedStudy:
    """A study that has been checked, with its files and its folder."""

    study: Study
    paths: dict[str, Path]
    manifest: dict[str, Any]
    folder: Path
    where: Options

    def check_folder(self) -> None:
        folder = self.folder
        if not (folder / store.MANIFEST).exists():
            ours = (RUN, store.RESULTS, "report.html", "trials", "estimates", "figures")
            for name in filter(lambda name: (folder / name).exists(), ours):
                raise InputError(f"{folder} already holds {name}: give another --out")
        elif store.read_manifest(folder).get("digest") != self.manifest["digest"]:
            raise InputError(f"{folder} holds another study, or other data: give another --out")
        elif not self.where.resume:
            raise InputError(f"{folder} holds this study: give --resume to go on, or another --out")

    def run(self, progress: Progress) -> Sweep:
        with locked(self.folder):
            self.check_folder()
            write_json(self.folder / store.MANIFEST, self.manifest)
            planned = trials(self.study)
            waiting = [trial for trial in planned if not self._done(trial.number)]
            began, told = time.perf_counter(), 0.0
            with closing(engines.outcomes(waiting, self.paths, self.where)) as ended:
                for count, (trial, outcome) in enumerate(ended, 1):
                    store.save_trial(self.folder, trial.number, outcome.rows, outcome.estimates)
                    spent, left = time.perf_counter() - began, len(waiting) - count
                    if spent - told > max(2, spent / count * len(waiting) / 100) or not left:
                        told, done = spent, len(planned) - left
                        to_go = timedelta(seconds=round(spent / count * left))
                        doing = f"{done:,} of {len(planned):,} trials, {to_go} left"
                        progress(doing, done / len(planned))
            store.write_results(self.folder, len(planned))
            write_report(self.folder)
            return Sweep.read(self.folder)

    def _done(self, number: int) -> bool:
        rows = store.saved_rows(self.folder, number)
        return bool(rows) and all(row["status"] != "failed" for row in rows)


@contextmanager
def prepared(
    whole: Study, inputs: Mapping[str, Any], out: Path, where: Options
) -> Iterator[CheckedStudy]:
    """Check all that can be checked, and write nothing to ``out``."""
    study = sources.runnable(whole, inputs)
    with tempfile.TemporaryDirectory(prefix="fedfreq-") as scratch:
        paths = sources.files(study, inputs, Path(scratch))
        files = sources.digests(paths)
        # Titles and figures are left out, so that they can change without another run.
        identity = [study.seed, study.repeats, study.keep_estimates, files]
        identity += [[point.labels, point.identity()] for point in study.points]
        identity += [[metric.column, metric.name] for metric in study.metrics]
        manifest = {
            "format": store.FORMAT,
            "digest": hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest(),
            "title": study.title,
            "about": study.about,
            "repeats": study.repeats,
            "files": files,
            "left_out": sources.lacking(whole, inputs),
            "points": [point.labels for point in study.points],
            "metrics": [metric.column for metric in study.metrics],
            "figures": [asdict(plot) for plot in study.plots],
        }
        job = CheckedStudy(study, paths, manifest, out, where)
        job.check_folder()
        sources.check(study, paths)
        yield job
