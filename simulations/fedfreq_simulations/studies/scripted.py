"""Runs a script into a folder, which then holds study.json, its table, its figure and a report."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from fedfreq.errors import InputError
from fedfreq.results.folder import RUN, locked, replacing, write_json
from fedfreq_simulations.report import REPORT, write_report
from fedfreq_simulations.report.script import ScriptResult
from fedfreq_simulations.studies import sources, store
from fedfreq_simulations.studies.scripts import script_named
from fedfreq_strategies.collection import Progress


class CheckedScript:
    """A script whose inputs and folder have been checked. Nothing is written before `run`."""

    def __init__(
        self, name: str, quick: bool, inputs: Mapping[str, Any], folder: Path, resume: bool
    ) -> None:
        self.name, self.quick, self.folder, self.resume = name, quick, folder, resume
        self.paths = {key: _file(key, source) for key, source in inputs.items()}
        files = sources.digests(self.paths)
        self.manifest = {"format": store.FORMAT, "script": name, "quick": quick, "files": files}
        self._check_folder()

    def run(self, progress: Progress) -> ScriptResult:
        with locked(self.folder):
            self._check_folder()
            if not (self.folder / store.RESULTS).exists():
                rows = list(script_named(self.name).rows(self.quick, self.paths, progress))
                write_json(self.folder / store.MANIFEST, self.manifest)
                with replacing(self.folder / store.RESULTS) as draft:
                    parquet.write_table(pyarrow.Table.from_pylist(rows), draft)
            write_report(self.folder)
            return ScriptResult.read(self.folder)

    def _check_folder(self) -> None:
        ours = (store.MANIFEST, store.RESULTS, RUN, REPORT, "figures")
        held = [name for name in ours if (self.folder / name).exists()]
        same = store.MANIFEST in held and store.read_manifest(self.folder) == self.manifest
        if held and not (same and self.resume):
            mend = "give --resume to keep it, or" if same else "give"
            raise InputError(f"{self.folder} holds an earlier result: {mend} another --out")


def _file(name: str, source: Any) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"the input {name} must be the path of a file")
    if not (path := Path(source).expanduser()).is_file():
        raise InputError(f"there is no file {str(path)!r}")
    return path
