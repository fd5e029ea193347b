"""What a node has spent and answered, and its secrets, in an SQLite file that outlives crashes."""

import hmac
import json
import os
import secrets
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedfreq.errors import InputError, RefusedError
from fedfreq.privacy.budget import Entry, Limits, check, spent
from fedfreq.privacy.roster import check_name
from fedfreq.protocols.base import Cost

__all__ = ["Entry", "Ledger", "Limits", "ledger_path", "spent"]

KEPT_SESSIONS = 1000  # far more than are ever under way; an older one can no longer go on
# What takes a file from each format to the next, starting from an empty one.
_MIGRATIONS = (
    (
        "CREATE TABLE secret (key BLOB NOT NULL)",
        "INSERT INTO secret VALUES (:secret)",
        """CREATE TABLE entry (
        query TEXT NOT NULL, label INTEGER NOT NULL, round INTEGER NOT NULL, part TEXT NOT NULL,
        adjacency TEXT NOT NULL, epsilon REAL NOT NULL, replace_epsilon REAL NOT NULL,
        delta REAL NOT NULL, source TEXT NOT NULL, what TEXT NOT NULL, time TEXT NOT NULL,
        PRIMARY KEY (query, label, round))""",
    ),
    (
        "ALTER TABLE entry ADD divergences TEXT NOT NULL DEFAULT '[[], []]'",
        "CREATE TABLE identity (name TEXT NOT NULL, key BLOB NOT NULL)",
        "CREATE TABLE limits (json TEXT NOT NULL)",
        """CREATE TABLE session (
        ticket INTEGER PRIMARY KEY AUTOINCREMENT, id BLOB NOT NULL UNIQUE,
        stage INTEGER NOT NULL, binding INTEGER NOT NULL, kept BLOB NOT NULL)""",
    ),
)
FORMAT = len(_MIGRATIONS)


def ledger_path(node_config: Mapping[str, Any]) -> Path:
    if "ledger" not in node_config:
        return Path(os.environ.get("FLWR_HOME") or "~/.flwr", "fedfreq-ledger.sqlite").expanduser()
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

    def identity(self) -> tuple[str, Ed25519PrivateKey] | None:
        """The node's name and signing key, if `initialise` has made them."""
        if not self.path.exists():
            return None
        with self._locked() as db:
            row = db.execute("SELECT name, key FROM identity").fetchone()
        return (row[0], Ed25519PrivateKey.from_private_bytes(row[1])) if row else None

    def initialise(self, name: str) -> Ed25519PrivateKey:
        """The signing key of the node ``name``, which is made the first time."""
        check_name(name)
        with self._locked() as db:
            if not (row := db.execute("SELECT name, key FROM identity").fetchone()):
                row = name, secrets.token_bytes(32)
                db.execute("INSERT INTO identity VALUES (?, ?)", row)
        if row[0] != name:
            raise InputError(
                f"{self.path} belongs to the node {row[0]}: use that name, or give {name} a "
                "FLWR_HOME or a --ledger of its own"
            )
        return Ed25519PrivateKey.from_private_bytes(row[1])

    def charge(self, entry: Entry, limits: Limits) -> None:
        """Record the entry on disk, or refuse. The check and the write are one transaction."""
        *plain, own, replacing = astuple(entry)
        with self._locked() as db:
            check(_read(db), entry, limits)
            row = (*plain, json.dumps([own, replacing]))
            db.execute("INSERT INTO entry VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)

    def limits(self) -> Limits | None:
        """What `note_limits` was last given. It is for display: the node's config decides."""
        with self._locked() as db:
            if not (row := db.execute("SELECT json FROM limits").fetchone()):
                return None
        query, total, *others = json.loads(row[0])
        return Limits(Cost(*query), Cost(*total), *others)

    def note_limits(self, limits: Limits) -> None:
        if limits != self.limits():
            text = json.dumps(astuple(limits))
            with self._locked() as db:
                db.execute("REPLACE INTO limits (rowid, json) VALUES (1, ?)", [text])

    def record(
        self, session: bytes, stage: int, ticket: int, binding: bool, kept: bytes = b""
    ) -> int:
        """Record an answered stage on disk, or refuse. See `Site.record`.

        A stage after the first must find its ticket at the stage before. Tickets are never used
        twice, so secrets from a session that was forgotten or begun again answer nothing more.
        """
        with self._locked() as db:
            if stage:
                done = db.execute(
                    "UPDATE session SET stage = ?, binding = binding OR ?, kept = ? "
                    "WHERE id = ? AND ticket = ? AND stage = ?",
                    (stage, binding, kept, session, ticket, stage - 1),
                )
            else:
                db.execute("DELETE FROM session WHERE id = ? AND NOT binding", (session,))
                done = db.execute(
                    "INSERT OR IGNORE INTO session VALUES (NULL, ?, 0, ?, ?)",
                    (session, binding, kept),
                )
                ticket = done.lastrowid or 0
            if not done.rowcount:
                raise RefusedError("this stage was answered before, or its round is too old")
            db.execute("DELETE FROM session WHERE ticket <= ?", (ticket - KEPT_SESSIONS,))
        return ticket

    def recall(self, session: bytes) -> tuple[int, bytes]:
        """A session's ticket, and what its last stage kept."""
        with self._locked() as db:
            row = db.execute("SELECT ticket, kept FROM session WHERE id = ?", (session,)).fetchone()
        return (row[0], row[1]) if row else (0, b"")

    @contextmanager
    def _locked(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch(0o600)
        try:
            with closing(sqlite3.connect(self.path, timeout=60, isolation_level=None)) as db:
                db.execute("PRAGMA synchronous = EXTRA")
                db.execute("PRAGMA secure_delete = ON")  # of a session's secrets
                db.execute("BEGIN IMMEDIATE")
                self._migrate(db)
                yield db
                db.execute("COMMIT")
        except sqlite3.DatabaseError as error:
            raise InputError(f"cannot use the ledger {self.path}: {error}") from error

    def _migrate(self, db: sqlite3.Connection) -> None:
        """Within the caller's transaction, so a crash leaves the old format whole."""
        (found,) = db.execute("PRAGMA user_version").fetchone()
        (tables,) = db.execute("SELECT count(*) FROM sqlite_master").fetchone()
        if not 0 <= found <= FORMAT or bool(found) != bool(tables):
            raise InputError(f"{self.path} is not a ledger that this version can read")
        for version in range(found, FORMAT):
            for statement in _MIGRATIONS[version]:
                db.execute(statement, {"secret": secrets.token_bytes(32)})
            db.execute(f"PRAGMA user_version = {version + 1}")


def _read(db: sqlite3.Connection) -> list[Entry]:
    rows = db.execute("SELECT * FROM entry ORDER BY rowid")
    fields: list[Any] = [(*row[:-1], *map(tuple, json.loads(row[-1]))) for row in rows]
    return [Entry(*each) for each in fields]
