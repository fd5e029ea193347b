"""Damaged saved rounds name their file, and leave the other rounds readable."""

import json
import shutil

import numpy as np
import pytest

from fedfreq.errors import InputError
from fedfreq_simulations import run
from fedfreq_strategies import decode

OPTIONS = {"nodes": 9, "rounds": 3, "keys": 20, "users": 3000}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run("linear", folder := tmp_path_factory.mktemp("run"), **OPTIONS)
    return folder


def with_arrays(**changes):
    def change(path):
        with np.load(path) as arrays:
            kept = dict(arrays) | changes
        np.savez(path, **{name: array for name, array in kept.items() if array is not None})

    return change


def flipped(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:900]),
    "text": lambda path: path.write_text("hello"),
    "flipped": flipped,
    "another round": lambda path: shutil.copy(path.with_name("round-00001.npz"), path),
    "short sum": with_arrays(total=np.zeros(3, np.int64)),
    "no sum": with_arrays(total=None),
    "odd notes": with_arrays(notes="[1]"),
    "odd config": with_arrays(config="{}"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_round_is_named_and_the_others_still_read(whole, tmp_path, kind):
    folder = shutil.copytree(whole, tmp_path / "run")
    DAMAGE[kind](folder / "rounds/round-00002.npz")
    for call in (
        lambda: decode(folder),
        lambda: decode(folder, round=2),
        lambda: run("linear", folder, resume=True, **OPTIONS),
    ):
        with pytest.raises(InputError, match=r"^cannot read \S+round-00002.npz: [^\n]+$"):
            call()
    third = decode(folder, round=3)
    assert "round-00002.npz" in third.info["warnings"][-1]
    assert np.allclose(
        third.estimate.frequency, decode(whole, round=3).estimate.frequency, atol=0.1
    )


def test_the_budget_of_a_damaged_pilot_is_not_forgotten(whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    flipped(folder / "rounds/round-00000.npz")
    assert decode(folder, round=1).info["epsilon"] == 1


@pytest.mark.parametrize("name", ["query.json", "domain.json"])
@pytest.mark.parametrize("text", ["", "[]", "null", '{"format": 2}', '[["a"], null]'])
def test_a_damaged_description_is_named(whole, tmp_path, name, text):
    folder = shutil.copytree(whole, tmp_path / "run")
    (folder / "rounds" / name).write_text(text)
    with pytest.raises(InputError, match=rf"^cannot read \S+{name}: [^\n]+$"):
        decode(folder)


@pytest.mark.parametrize("key", ["cohorts", "options", "about", "roster"])
def test_a_description_with_a_wrong_entry_is_named(whole, tmp_path, key):
    path = shutil.copytree(whole, tmp_path / "run") / "rounds/query.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: "x"}))
    with pytest.raises(InputError, match=r"query\.json"):
        decode(tmp_path / "run")


def test_running_out_of_memory_gets_one_line(fedfreq, monkeypatch):
    monkeypatch.setattr("fedfreq_strategies.account.read", lambda query: np.zeros(1 << 55))
    status, _, err = fedfreq("run linear --users 100 --nodes 3 --out out")
    assert status == 1
    assert err.splitlines()[-1].startswith("Error: out of memory")
