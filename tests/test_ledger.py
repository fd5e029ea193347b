"""The ledger's file, a node's identity, and rosters."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from fleets import CODES, DeployedGrid, hospitals

from fedfreq.errors import InputError, RefusedError
from fedfreq.privacy import ledger as module
from fedfreq.privacy.ledger import Ledger, ledger_path
from fedfreq.privacy.policy import Policy
from fedfreq.privacy.roster import read_roster
from fedfreq_simulations.cli import node
from fedfreq_strategies import FedFreq

A, B = "ab" * 32, "cd" * 32


def rows(path, statement):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(statement).fetchall()


def test_format_1_is_migrated_whole_or_not_at_all(tmp_path, monkeypatch):
    path = tmp_path / "ledger"
    shutil.copyfile(Path(__file__).parent / "stored/format-1/ledger.sqlite", path)
    content = path.read_bytes()
    entries, secret = rows(path, "SELECT * FROM entry"), rows(path, "SELECT * FROM secret")
    with monkeypatch.context() as patch:
        patch.setattr(module, "_MIGRATIONS", ((), (*module._MIGRATIONS[1], "FAIL")))
        with pytest.raises(InputError):
            Ledger(path).entries()
    assert path.read_bytes() == content
    assert [tuple(vars(e).values())[:-2] for e in Ledger(path).entries()] == entries
    assert rows(path, "SELECT * FROM secret") == secret
    assert rows(path, "PRAGMA user_version") == [(2,)]
    assert Ledger(path).identity() is None


def test_init_makes_one_key_for_one_name(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "home"))
    ledger = Ledger(ledger_path({}))
    assert ledger.identity() is None
    node.init("st-mary")
    node.init("st-mary", ledger.path)
    first, second = capsys.readouterr().out.splitlines()
    (tmp_path / "roster").write_text(first)
    name, key = ledger.identity()
    assert first == second
    assert read_roster(tmp_path / "roster") == {name: key.public_key().public_bytes_raw()}
    assert key.private_bytes_raw().hex() not in first + repr((ledger, key))
    assert not ledger.path.stat().st_mode & 0o077
    with pytest.raises(InputError, match="belongs to the node st-mary"):
        node.init("other")
    for bad in ("", "two words", "#a", "a\n", "-a", "é", "a" * 65):
        with pytest.raises(InputError, match="name is"):
            node.init(bad)


def test_an_empty_home_is_unset(monkeypatch):
    monkeypatch.setenv("FLWR_HOME", "")
    assert ledger_path({}).parent == Path.home() / ".flwr"


def test_a_roster_as_people_save_it(tmp_path):
    text = f"\ufeff# fleet\r\n\r\n a\t{A.upper()} # ours\r\n\ufeffb {B}"
    (tmp_path / "roster").write_bytes(text.encode())
    assert read_roster(tmp_path / "roster") == {"a": bytes.fromhex(A), "b": bytes.fromhex(B)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"a {A}\n\nA {B}", "line 3: the name A is listed twice"),
        (f"a {A}\nb {A}", "line 2: b has the same key as a"),
        (f"a {A[1:]}", "line 1: expected"),
        (f"a b {A}", "line 1: expected"),
        (f"a/b {A}", "line 1: a node's name"),
        ("# nobody", "lists no node"),
        pytest.param("".join(f"n{i} {i:064x}\n" for i in range(201)), "line 201.*200", id="long"),
    ],
)
def test_a_faulty_roster_names_the_line(tmp_path, text, message):
    (tmp_path / "roster").write_text(text)
    with pytest.raises(InputError, match=message):
        read_roster(tmp_path / "roster")


def test_the_record_of_stages_is_bounded_and_old_secrets_stay_void(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "KEPT_SESSIONS", 3)
    ledger = Ledger(tmp_path / "ledger")
    abandoned, old = (ledger.record(b"a", 0, 0, False) for _ in range(2))
    ledger.record(b"a", 1, old, True)
    for stage, ticket in ((0, 0), (1, old), (3, old), (2, abandoned)):
        with pytest.raises(RefusedError):
            ledger.record(b"a", stage, ticket, True)
    for other in range(5):
        ledger.record(bytes([other]), 0, 0, False)
    assert rows(ledger.path, "SELECT count(*) FROM session") == [(3,)]
    ledger.record(b"a", 1, ledger.record(b"a", 0, 0, False), True)
    with pytest.raises(RefusedError):
        ledger.record(b"a", 2, old, True)


def test_the_command_shows_what_is_left_of_the_nodes_own_budget(tmp_path, capsys):
    grid = DeployedGrid(hospitals(tmp_path, 3, total_epsilon=3, budget_days=90))
    FedFreq(CODES, nodes=3, max_items=1).collect(grid)
    node.ledger(tmp_path / "node0.sqlite")
    shown = capsys.readouterr().out
    assert "Budget: epsilon 3, delta 0.0001, in any 90 days" in shown
    assert "Left: epsilon 2.000, enough for 2 more" in shown
    with pytest.raises(InputError, match="budget-days"):
        Policy.of({"budget-days": -1})
