"""What a node's users have spent, in an SQLite file that outlives runs and crashes.

Rounds compose by addition. Within one query of one table, the pilot and the rest hold different
users, so only the dearer of the two counts. Each entry is priced under both adjacencies where it
can be; once any entry protects against replacement only, the whole ledger is totalled that way.
"""

import hmac
import math
import os
import secrets
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedfreq.errors import InputError, RefusedError
from fedfreq.protocols.base import Cost

FORMAT = 1
_SLACK = 1 + 1e-9  # rounding in sums of floats
_SCHEMA = (
    "CREATE TABLE secret (key BLOB NOT NULL)",
    """CREATE TABLE entry (
        query TEXT NOT NULL, label INTEGER NOT NULL, round INTEGER NOT NULL, part TEXT NOT NULL,
        adjacency TEXT NOT NULL, epsilon REAL NOT NULL, replace_epsilon REAL NOT NULL,
        delta REAL NOT NULL, source TEXT NOT NULL, what TEXT NOT NULL, time TEXT NOT NULL,
        PRIMARY KEY (query, label, round))""",
    f"PRAGMA user_version = {FORMAT}",
)


@dataclass(frozen=True)
class Entry:
    """One answered round. ``epsilon`` is under its own ``adjacency``; ``source`` is the table."""

    query: str
    pseudonym: int
    round: int
    part: str
    adjacency: str
    epsilon: float
    replace_epsilon: float
    delta: float
    source: str = ""
    what: str = ""
    time: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))


@dataclass(frozen=True)
class Limits:
    query: Cost
    total: Cost
    allow_noiseless: bool = False


def adjacency_of(entries: Iterable[Entry]) -> str:
    return "replace" if any(entry.adjacency == "replace" for entry in entries) else "add-remove"


def spent(entries: Sequence[Entry]) -> Cost:
    """The most that any one user has spent, under ``adjacency_of(entries)``.

    Noiseless rounds, which an operator has to allow, are outside any budget and are left out.
    """
    counted = [entry for entry in entries if math.isfinite(entry.epsilon)]

    def total(name: str) -> float:
        queries: dict[object, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for entry in counted:
            queries[entry.query, entry.pseudonym, entry.source][entry.part] += getattr(entry, name)
        return sum(parts["all"] + max(parts["pilot"], parts["rest"]) for parts in queries.values())

    replacing = adjacency_of(counted) == "replace"
    return Cost(total("replace_epsilon" if replacing else "epsilon"), total("delta"))


def ledger_path(node_config: Mapping[str, Any]) -> Path:
    if "ledger" not in node_config:
        return Path(os.environ.get("FLWR_HOME", "~/.flwr"), "fedfreq-ledger.sqlite").expanduser()
    path = Path(node_config["ledger"]).expanduser()
    if not path.is_absolute():  # each working directory would bring a fresh budget
        raise InputError(f"node config: ledger must be an absolute path, not {path}")
    return path


@dataclass(frozen=True)
class Ledger:
    path: Path

    def entries(self) -> list[Entry]:
        with self._locked() as db:
            return _read(db)

    def key(self, *labels: str) -> bytes:
        """32 secret bytes that belong to ``labels``, the same for as long as the ledger lasts."""
        with self._locked() as db:
            (secret,) = db.execute("SELECT key FROM secret").fetchone()
        return hmac.digest(secret, repr(labels).encode(), "sha256")

    def charge(self, entry: Entry, limits: Limits) -> None:
        """Record the entry on disk, or refuse. The check and the write are one transaction."""
        with self._locked() as db:
            check(_read(db), entry, limits)
            db.execute("INSERT INTO entry VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", astuple(entry))

    @contextmanager
    def _locked(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch(0o600)
        try:
            with closing(sqlite3.connect(self.path, timeout=60, isolation_level=None)) as db:
                db.execute("PRAGMA synchronous = EXTRA")
                db.execute("BEGIN IMMEDIATE")
                if not db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                    for statement in _SCHEMA:
                        db.execute(statement)
                    db.execute("INSERT INTO secret VALUES (?)", (secrets.token_bytes(32),))
                if db.execute("PRAGMA user_version").fetchone()[0] != FORMAT:
                    raise InputError(f"{self.path} is not a ledger that this version can read")
                yield db
                db.execute("COMMIT")
        except sqlite3.DatabaseError as error:
            raise InputError(f"cannot use the ledger {self.path}: {error}") from error


def check(past: Sequence[Entry], entry: Entry, limits: Limits) -> None:
    """Refuse an entry that repeats a round, or passes a limit."""
    costs = (entry.epsilon, entry.replace_epsilon, entry.delta)
    if not all(cost >= 0 for cost in costs) or (math.inf in costs and not limits.allow_noiseless):
        raise RefusedError("a noiseless query needs allow-noiseless in the node's config")
    same_query = [e for e in past if (e.query, e.pseudonym) == (entry.query, entry.pseudonym)]
    if any(e.round == entry.round for e in same_query):
        raise RefusedError("this round was answered before")
    for scope, entries, limit in (("max", same_query, limits.query), ("total", past, limits.total)):
        cost = spent([*entries, entry])
        for name in ("epsilon", "delta"):
            if not getattr(cost, name) <= getattr(limit, name) * _SLACK:
                raise RefusedError(
                    f"over budget: {name} would reach {getattr(cost, name):.3g}, and this node's "
                    f"{scope}-{name} is {getattr(limit, name):g}"
                )


def _read(db: sqlite3.Connection) -> list[Entry]:
    return [Entry(*row) for row in db.execute("SELECT * FROM entry ORDER BY rowid")]
