"""A query on disk: `rounds/query.json`, `rounds/domain.json` and one `.npz` file a round.

The files hold only what the server has seen, so they are as private as the result.
"""

import json
import zipfile
from collections.abc import Mapping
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


def load_query(out: Path) -> Query:
    path = out / SAVED_QUERY
    if not path.is_file():
        raise InputError(f"{out} holds no saved rounds")
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] not in (1, FORMAT):
            raise ValueError(f"format {saved['format']} needs a newer fedfreq")
        saved = saved if saved["format"] == FORMAT else migration.query(saved)
        domain = Domain.from_bytes(path.with_name("domain.json").read_bytes())
        if domain.digest != saved["domain"]:
            raise ValueError("domain.json has been changed")
        cohorts = {
            int(c): np.array(pseudonyms, np.int64) for c, pseudonyms in saved["cohorts"].items()
        }
        options = Options.of(saved["options"])
        query = Query(saved["id"], options, domain, saved["about"], cohorts, saved["pilot"])
        query.roster, query.warnings = saved.get("roster", 0), saved.get("warnings", ())
        for index in range(len(list(path.parent.glob("round-*.npz")))):
            query.rounds.append(_load_round(_round_path(out, index), query.id, index))
    except (OSError, EOFError, KeyError, ValueError, MalformedError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read the rounds saved in {out}: {error}") from error
    return query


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


def _load_round(path: Path, query: str, index: int) -> Round:
    with path.open("rb") as file, np.load(file) as arrays:
        if "terms" in arrays:
            config = build(RoundConfig, migration.round_config(json.loads(str(arrays["terms"]))))
        else:
            config = RoundConfig.from_bytes(str(arrays["config"]).encode())
        if (config.query, config.index) != (query, index):
            raise ValueError(f"{path.name} belongs to another run or round")
        notes = json.loads(str(arrays["notes"]))
        return Round(config, total=arrays["total"], counted=arrays["counted"], **notes)
