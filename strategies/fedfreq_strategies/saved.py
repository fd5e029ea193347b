"""A query on disk: `rounds/query.json`, `rounds/domain.json` and one `.npz` file a round.

The files hold only what the server has seen, so they are as private as the result.
"""

import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedfreq.configs import RoundConfig, build
from fedfreq.domain import Domain
from fedfreq.errors import InputError, MalformedError
from fedfreq.option import flag
from fedfreq.options import Options
from fedfreq.protocols.base import PILOT
from fedfreq.results.folder import SAVED_QUERY, replacing

from . import migration
from .query import Query, Round

FORMAT = 2
_NOTES = ("cohort", "asked", "failure", "upload", "download", "asked_before", "missing")
# These change how a run goes on, and not what its sums mean.
_FREE = ("resume", "engine", "workers", "ray_address", "timeout", "estimator")
_DAMAGE = (
    *(OSError, EOFError, LookupError, ValueError, TypeError, AttributeError, ArithmeticError),
    *(RuntimeError, MalformedError, zipfile.BadZipFile, zlib.error),
)
_SHOWN = 200  # characters of a cause


def save_query(query: Query, out: Path) -> None:
    path = out / SAVED_QUERY
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path.with_name("domain.json")) as draft:
        draft.write_bytes(query.domain.as_bytes)
    description = {
        "format": FORMAT,
        "id": query.id,
        "options": query.options.as_json(),
        "domain": query.domain.digest,
        "about": dict(query.about),
        "cohorts": {cohort: pseudonyms.tolist() for cohort, pseudonyms in query.cohorts.items()},
        "pilot": query.pilot,
        "roster": query.roster,
        "warnings": query.warnings,
    }
    with replacing(path) as draft:
        draft.write_text(json.dumps(description), "utf-8")


def save_round(past: Round, out: Path) -> None:
    notes = json.dumps({name: getattr(past, name) for name in _NOTES})
    config = past.config.as_bytes.decode()
    with replacing(_round_path(out, past.config.index)) as draft, draft.open("wb") as file:
        np.savez(file, config=config, notes=notes, total=past.total, counted=past.counted)


def load_query(out: Path, damaged: list[InputError] | None = None) -> Query:
    """A round that cannot be read is an error, unless there is a list ``damaged`` to put it in."""
    path = out / SAVED_QUERY
    if not path.is_file():
        raise InputError(f"{out} holds no saved rounds")
    with _reading(path):
        saved = json.loads(path.read_bytes())
        if saved["format"] not in (1, FORMAT):
            raise ValueError(f"format {saved['format']} needs a newer fedfreq")
        saved = saved if saved["format"] == FORMAT else migration.query(saved)
        digest, cohorts = saved["domain"], saved["cohorts"].items()
    with _reading(listed := path.with_name("domain.json")):
        domain = Domain.from_bytes(listed.read_bytes())
        if domain.digest != digest:
            raise ValueError("it has been changed")
    with _reading(path):
        members = {int(cohort): np.array(pseudonyms, np.int64) for cohort, pseudonyms in cohorts}
        options = Options.of(saved["options"])
        query = Query(saved["id"], options, domain, dict(saved["about"]), members, saved["pilot"])
        query.roster, query.warnings = int(saved.get("roster", 0)), list(saved.get("warnings", ()))
        query.threat_models()
    numbers = (int(file.stem[-5:]) for file in path.parent.glob(f"round-{'[0-9]' * 5}.npz"))
    for index in range(max(numbers, default=-1) + 1):
        try:
            with _reading(file := _round_path(out, index)):
                query.rounds.append(_load_round(file, query, index))
        except InputError as error:
            if damaged is None:
                raise
            damaged.append(error)
    return query


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())[:_SHOWN]
        reason = f"it lacks {reason}" if isinstance(error, KeyError) else reason
        raise InputError(f"cannot read {path}: {reason}") from error


def resumed(out: Path, options: Options, domain: Domain, about: Mapping[str, Any]) -> Query:
    """The saved query, ready to go on. Failed rounds at its end that cost nothing run again."""
    query = load_query(out)
    options = replace(options, trust_mode=options.trust_mode or query.options.trust_mode)
    check_same_options(query, options)
    if domain.digest != query.domain.digest or dict(about) != query.about:
        raise InputError("cannot resume: the data or the domain is not that of the saved run")
    while query.rounds and not query.rounds[-1].asked:
        _round_path(out, query.rounds.pop().config.index).unlink()
    query = replace(query, options=options)
    save_query(query, out)
    return query


def check_same_options(query: Query, options: Options) -> None:
    before, now = query.options.as_json(), options.as_json()
    only_a_pilot = [past.cohort for past in query.rounds if past.asked] == [PILOT]
    own = options.protocol_class.options.items()
    allowed = ("always", "after the pilot") if only_a_pilot else ("always",)
    free = [*_FREE, *(name for name, option in own if option.may_change in allowed)]
    for name in (name for name in now if name not in free):
        if before.get(name) != now[name]:
            raise InputError(f"cannot resume: {flag(name)} was {before.get(name)}, not {now[name]}")


def _round_path(out: Path, index: int) -> Path:
    return (out / SAVED_QUERY).with_name(f"round-{index:05}.npz")


def _load_round(path: Path, query: Query, index: int) -> Round:
    """The archive's checksums find changed bytes."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
        if arrays.zip and arrays.zip.testzip():
            raise ValueError("its checksum is wrong")
        if "terms" in arrays:
            config = build(RoundConfig, migration.round_config(json.loads(str(arrays["terms"]))))
        else:
            config = RoundConfig.from_bytes(str(arrays["config"]).encode())
        notes = json.loads(str(arrays["notes"]))
        past = Round(config, total=arrays["total"], counted=arrays["counted"], **notes)
    if (config.query, config.index) != (query.id, index) or past.cohort not in query.cohorts:
        raise ValueError("it belongs to another run or round")
    whole = past.total.shape == (config.protocol.length,) and past.total.dtype == np.int64
    if not (past.failure or (whole and past.counted.ndim == 1 and len(past.counted))):
        raise ValueError("its sum does not fit its round")
    return past
