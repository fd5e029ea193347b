"""One run of discovery on users of one string each, scored against what they hold."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fedfreq.arrays import Bools, Floats, Ints
from fedfreq.data.builtin import first_names
from fedfreq.domain import DISCOVER, Domain
from fedfreq.options import Options
from fedfreq.results.result import Result
from fedfreq.simulation.datasets import Dataset
from fedfreq.simulation.model import Simulation
from fedfreq.users import Users
from fedfreq_simulations import shortcut
from fedfreq_simulations.studies.words import web_words
from fedfreq_strategies import account

USERS, EPSILON, DELTA = 150_000, 1.0, 1e-6


@dataclass(frozen=True, eq=False)
class Strings:
    """Distinct strings, and (strings,) how many users hold each, or their weights."""

    text: Sequence[str]
    count: Floats | Ints

    def drawn(self, users: int, seed: int) -> Self:
        count = np.random.default_rng(seed).multinomial(users, self.count / self.count.sum())
        held = np.flatnonzero(count)
        return type(self)([self.text[index] for index in held.tolist()], count[held])


def natural_sets() -> dict[str, Strings]:
    (names, births), words = first_names(), web_words()
    return {
        "web words": Strings(words["item"], np.asarray(words["count"], float)),
        "first names": Strings(names.items, births),
    }


@dataclass(frozen=True, eq=False)
class Attempt:
    """``found`` is (held strings,) and ``truth`` (listed strings,). Decoding took ``seconds``."""

    held: Strings
    result: Result
    found: Bools
    truth: Floats
    seconds: float

    @classmethod
    def of(cls, held: Strings, **options: Any) -> Self:
        users = Users.one_item_each(np.arange(len(held.text)))
        users = replace(users, count=np.asarray(held.count, np.int64), names=held.text)
        options = {"domain": DISCOVER, "epsilon": EPSILON, "delta": DELTA} | options
        data = Dataset(Domain.unlisted(), users, single_item=True)
        query = shortcut.collect(Simulation(data, Options.of(options)))
        began = time.process_time()
        result = account.read(query)
        seconds, items = time.process_time() - began, result.estimate.items or ()
        listed, count = set(items), dict(zip(held.text, held.count.tolist(), strict=True))
        found = np.array([text in listed for text in held.text], bool)
        return cls(held, result, found, np.array([count.get(i, 0) for i in items], float), seconds)

    @property
    def upload(self) -> float:
        return float(self.result.info["upload_bytes_per_node"])


def share_found(trials: Sequence[Attempt], low: float, high: float) -> float:
    """Of the strings with at least ``low`` users and under ``high``; NaN if there is none."""
    count, found = _pooled(trials)
    inside = found[(count >= low) & (count < high)]
    return float(inside.mean()) if len(inside) else np.nan


def found_at(trials: Sequence[Attempt], share: float = 0.5) -> float:
    """The count from which that share is found, by isotonic regression."""
    count, found = _pooled(trials)
    levels, level = np.unique(count, return_inverse=True)
    last = int(np.bincount(level, found - share).cumsum().argmin())
    return float(levels[last : last + 2].mean())


def _pooled(trials: Sequence[Attempt]) -> tuple[Floats, Bools]:
    return np.concatenate([t.held.count for t in trials]), np.concatenate([t.found for t in trials])
