"""The files behind a study's names for data and domains."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from fedfreq.data import builtin
from fedfreq.data.columns import Columns
from fedfreq.errors import InputError
from fedfreq.randomness import generator
from fedfreq.simulation.datasets import load_dataset
from fedfreq.simulation.poisoning import Poisoning
from fedfreq_simulations.studies import words
from fedfreq_simulations.studies.points import Point, describe
from fedfreq_simulations.studies.study import Study
from fedfreq_simulations.studies.trial import file_names, files_in, located


def lacking(study: Study, inputs: Mapping[str, Any]) -> dict[str, str]:
    """The names that the study uses and this call cannot supply, each with what to do."""
    used = set().union(*map(_names, study.points)) - inputs.keys()
    mends = {name: f"give --input {name}=FILE ({about})" for name, about in study.inputs.items()}
    return {name: mend for name, mend in mends.items() if name in used}


def runnable(study: Study, inputs: Mapping[str, Any]) -> Study:
    """The study without the points whose declared input was not given."""
    for name in inputs.keys() - set().union(*map(_names, study.points)):
        raise InputError(f"the study has no input called {name!r}")
    missing = lacking(study, inputs)
    kept = [point for point in study.points if not _names(point) & missing.keys()]
    if not kept or missing.keys() - study.inputs.keys():
        raise InputError("the study needs data: " + "; ".join(dict.fromkeys(missing.values())))
    return replace(study, points=kept)


def files(study: Study, inputs: Mapping[str, Any], scratch: Path) -> dict[str, Path]:
    """A file for each name that is not built in. Data that has none is written to ``scratch``."""
    found = {}
    for number, name in enumerate(sorted(set().union(*map(_names, study.points)))):
        source = inputs.get(name)
        if isinstance(source, str | os.PathLike):
            found[name] = Path(source).expanduser().absolute()
        elif source is not None or name in words.SETS:
            found[name] = scratch / f"{number}.parquet"
            try:
                table = pyarrow.table(words.SETS[name]() if source is None else source)
            except (TypeError, ValueError, pyarrow.ArrowException) as error:
                raise InputError(f"the input {name} is no path or table: {error}") from error
            parquet.write_table(table, found[name])
        elif name not in builtin.NAMES:
            found[name] = study.home / Path(name).expanduser()
    for path in found.values():
        if not (path.is_file() or path.is_dir()):
            sets = ", ".join([*builtin.NAMES, *words.SETS])
            raise InputError(f"there is no file {str(path)!r}; the built-in data sets are {sets}")
    return found


def digests(paths: Mapping[str, Path]) -> dict[str, str]:
    """What identifies the data, wherever it is kept."""

    def digest(path: Path) -> str:
        if path.is_dir():
            listing = {name: digest(part) for name, part in files_in(path).items()}
            return hashlib.sha256(json.dumps(listing).encode()).hexdigest()
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return {name: digest(path) for name, path in paths.items()}


def check(study: Study, paths: Mapping[str, Path]) -> None:
    """Read the data in each way that the study does, so that a wrong column stops it at once."""
    largest: dict[object, Point] = {}
    for point in sorted(study.points, key=lambda point: point.settings["users"] or 0):
        data, options = located(point.settings, paths)
        reading = Columns.of(options), options.domain, options.value_range, options.keys
        attack = options.attack, options.attackers is None, options.targets
        question = options.statistic, options.by, options.groups, options.edges
        largest[data, reading, question, attack] = point
    for point in largest.values():
        data, options = located(point.settings, paths)
        try:
            few = replace(options, users=1) if data in builtin.SYNTHETIC else options
            Poisoning.of(options, load_dataset(data, few, generator(0)).domain)
        except InputError as error:
            where = describe(point.labels) or point.settings["data"]
            raise InputError(f"at {where}: {error}") from None


def _names(point: Point) -> set[str]:
    return set(file_names(point.settings).values())
