"""The server chooses a breakdown's column and groups. Neither lets one user's rows show."""

import json
from dataclasses import replace

import numpy as np
import pytest
from fleets import CODES, DeployedGrid, entries, hospitals

from fedfreq.breakdown import Breakdown
from fedfreq.configs import HandshakeRequest
from fedfreq.data import matching
from fedfreq.data.tables import Columns, read_table
from fedfreq.domain import Domain
from fedfreq.errors import InputError, NoGroupColumnError
from fedfreq.node import timing
from fedfreq.options import Options
from fedfreq.privacy.budget import Entry, spent
from fedfreq_strategies import FedFreq


def test_a_row_in_no_group_moves_neither_the_work_nor_the_reply_time(tmp_path, monkeypatch):
    """The clock advances with each name that is normalised."""
    work, normalize, seen = [], matching.normalize, []
    monkeypatch.setattr(matching, "normalize", lambda *given: work.append(1) or normalize(*given))
    monkeypatch.setattr(timing, "monotonic", lambda: len(work) * 1e-2)
    groups = [*map(str, range(10)), *(f"é{n}" for n in range(900))]
    for number, row in enumerate(("", "p0,code0,secret\n")):
        work.clear()
        configs = hospitals(tmp_path, 3)
        with (tmp_path / "node0.csv").open("a") as file:
            file.write(row)
        listed = [f"code{n}" for n in range(20 + number)]  # so that no node has it cached
        strategy = FedFreq(
            listed, by="value", groups=groups, nodes=3, max_items=2, rows=3, width=64
        )
        strategy.collect(grid := DeployedGrid(configs))
        seen.append(len(work) * 1e-2 + sum(grid.waits))
    assert seen[1] == pytest.approx(seen[0], abs=0.05)


def test_a_name_cannot_be_long_enough_to_use_up_a_deadline():
    for column, listed in ((" " * 300 + "age", ("a",)), ("age", ("a" + "\u0301" * 300,))):
        with pytest.raises(InputError, match="at most 256 characters"):
            Breakdown(column, listed)


@pytest.mark.parametrize("extra", ["key", "count", "User", "hiv", "site"])
def test_one_json_row_cannot_change_a_nodes_header(tmp_path, extra):
    rows = [{"user": n, "item": "a"} for n in range(5)]
    path, read = tmp_path / "a.jsonl", []
    for last in ({}, {extra: 9}):
        path.write_text("\n".join(map(json.dumps, [*rows, {"user": 9, "item": "a"} | last])))
        table = read_table(path, Columns(by=Breakdown("hiv", ("yes",))), lenient=True)
        read.append((table.key.tolist(), table.group.tolist()))
        with pytest.raises(NoGroupColumnError):
            read_table(path, Columns(by=Breakdown("site", ("9",))), lenient=True)
    assert read[0] == read[1]


def test_a_pilot_and_its_rest_under_other_groups_are_both_paid_for():
    """Rows without ids get their coins from their content, so other groups draw new coins."""
    options, paid = Options(by="age", edges="0,9"), []
    for part, edge in (("pilot", 9), ("rest", 9), ("rest", 8)):
        domain = replace(Domain.of("ab"), breakdown=Breakdown("age", edges=(0, edge)))
        source = HandshakeRequest.opening("q", options, domain).source
        paid.append(Entry("q", 1, len(paid), part, "add-remove", 1, 1, 0, source))
    assert (spent(paid[:2]).epsilon, spent(paid[::2]).epsilon) == (1, 2)


def test_a_node_ledgers_a_breakdown_under_its_groups(tmp_path):
    configs = hospitals(tmp_path, 3)
    for edges in ([0, 5], [0, 6]):
        FedFreq(CODES, by="value", edges=edges, nodes=3, max_items=2).collect(DeployedGrid(configs))
    assert len({entry.source for entry in entries(tmp_path)}) == 2
    assert {entry.what for entry in entries(tmp_path)} == {"sketch"}


def test_the_servers_column_drops_no_row_of_a_file_without_a_header(tmp_path):
    (path := tmp_path / "a.txt").write_text("1,a\n2,a,x\n")
    columns = Columns(user="1", item="2", delimiter=",")
    assert len(read_table(path, replace(columns, by=Breakdown("2", ("a",))), lenient=True)) == 2
    with pytest.raises(NoGroupColumnError):
        read_table(path, replace(columns, by=Breakdown("3", ("x",))), lenient=True)


def test_one_cell_cannot_move_other_users_between_bands():
    by = Columns(user="none", by=Breakdown("x", edges=(-np.inf, 0, 1)))
    tables = ({"item": ["a"] * 2, "x": ["-inf", other]} for other in ("0.5", "n/a"))
    assert [read_table(rows, by, lenient=True).group[0] for rows in tables] == [-1, -1]
