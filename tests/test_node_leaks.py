"""A lying server learns nothing from counts, time, failures or a node's lost state."""

import copy
import json
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from fleets import CODES, DeployedGrid, entries, hospitals, in_mode, stage
from flwr.clientapp import ClientApp
from test_node import ask, rewriting

from fedfreq.client_app import attach
from fedfreq.data import matching
from fedfreq.domain import Domain
from fedfreq.errors import RoundFailedError
from fedfreq.messages import unwrap, wrap
from fedfreq.node import encoding, responder, timing
from fedfreq.node.deployed import DeployedSite
from fedfreq.node.sources import Source
from fedfreq.privacy.budget import Entry, repeats
from fedfreq.privacy.ledger import Ledger
from fedfreq.privacy.policy import Policy
from fedfreq.protocols.sketch.protocol import Sketch
from fedfreq.users import Users
from fedfreq_strategies import FedFreq, secure_sum

UNHELD = [f"unheld{i}" for i in range(50_000)]  # so many that a pilot has to size the sketch


def lying(change, **promise):
    """A server that edits its handshake as well as its rounds."""

    def tamper(node, request, answer):
        if handshake := unwrap(request).get("handshake"):
            request.content = wrap(
                {"handshake": json.dumps(json.loads(handshake) | promise).encode()}
            )
        return rewriting(change)(node, request, answer)

    return tamper


def uncounted(terms):
    terms["parameters"]["users_variance"] = 1e-8


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"protocol": "privkv", "epsilon": 0.001}, dict, "allow-local"),
        ({"protocol": "pckv", "aggregation": "plain"}, dict, "allow-local"),
        ({"adjacency": "replace"}, uncounted, "allow-replace"),
        ({}, uncounted, "over budget|noiseless"),
    ],
)
def test_no_lie_gets_the_number_of_users(tmp_path, options, change, message):
    grid = DeployedGrid(hospitals(tmp_path), tamper=lying(change, adjacency="add-remove"))
    with pytest.raises(RoundFailedError, match=message):
        ask(grid, **options)
    assert entries(tmp_path) == []


@pytest.mark.parametrize("options", [{"protocol": "privkv"}, {"adjacency": "replace"}])
def test_an_honest_server_hears_so_at_the_handshake(tmp_path, options):
    with pytest.raises(RoundFailedError, match=r"only 0 of 4 nodes accepted.*allow-"):
        ask(DeployedGrid(hospitals(tmp_path)), **options)


def test_an_unlisted_code_moves_neither_the_work_nor_the_reply_time(tmp_path, monkeypatch):
    """The clock advances with each name that is normalised."""
    work, normalize, seen = [], matching.normalize, []
    monkeypatch.setattr(matching, "normalize", lambda *given: work.append(1) or normalize(*given))
    monkeypatch.setattr(timing, "monotonic", lambda: len(work) * 1e-3)
    for row in ("", "p0,secret,1\n"):
        work.clear()
        responder._domain.cache_clear()  # as in a new process
        configs = hospitals(tmp_path, 3)
        with (tmp_path / "node0.csv").open("a") as file:
            file.write(row)
        listed = [*CODES, *(f"é{i}" for i in range(2000))]
        FedFreq(listed, nodes=3, max_items=2, rows=3, width=64).collect(
            grid := DeployedGrid(configs)
        )
        seen.append((len(work), len(work) * 1e-3 + sum(grid.waits)))
    assert seen[1][0] == seen[0][0] + 1
    assert seen[1][1] == pytest.approx(seen[0][1], abs=1e-9)


def test_a_deadline_holds_through_errors_and_doubles_when_missed(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing, "monotonic", lambda: now[0])
    monkeypatch.setattr(timing, "sleep", lambda wait: now.__setitem__(0, now[0] + wait))

    def ends(work, rows):
        now[0] = 0.0
        with pytest.raises(KeyError), timing.Deadline(1000, 3, rows):  # noqa: PT012
            now[0] = work
            raise KeyError
        return pytest.approx(now[0])

    due = ends(0, 0).expected
    assert ends(0.3, 60_000) == due
    assert ends(1.1 * due, 0) == 2 * due
    assert ends(0, 70_000) == ends(0.5, 130_000).expected > due


@pytest.mark.parametrize(
    ("last", "change"),
    [
        ("a", lambda terms: terms["parameters"].update(values=True, extended=False, sizes=False)),
        ("a", lambda terms: terms["layout"].update(one_hot=True)),
        ("\ud800", dict),
    ],
    ids=["values", "layout", "text"],
)
def test_a_round_that_fails_for_some_data_is_refused_for_all(tmp_path, last, change):
    def rewrite(terms):
        change(terms)
        terms["layout"]["length"] = Sketch(**terms["parameters"]).length

    configs = hospitals(tmp_path, 3, allow_unmasked=True)  # masks would notice the edit first
    (tmp_path / "node0.csv").write_text("user,item\n")
    grid = DeployedGrid(configs, tamper=rewriting(rewrite))
    domain = Domain.of([*CODES, *UNHELD[:99], last])
    with pytest.raises(RoundFailedError, match=r"only 0 of 3.*3 nodes: the (round's|layout)"):
        FedFreq(domain, nodes=3, max_items=2, rows=3, width=8, aggregation="plain").start(grid)
    assert entries(tmp_path) == []


def test_no_sketch_multiplies_a_table_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "BATCH_ENTRIES", 6400)
    encode, sizes = Sketch.encode, []

    def counting(self, users, *others):
        if users.key.max() > 2:  # not the made-up users
            sizes.append(len(users.item))
        return encode(self, users, *others)

    monkeypatch.setattr(Sketch, "encode", counting)
    grid = DeployedGrid(hospitals(tmp_path, 3, allow_noiseless=True))
    query = FedFreq(
        CODES + UNHELD[:999], nodes=3, max_items=2, rows=64, width=8, epsilon="inf"
    ).collect(grid)
    assert query.rounds[0].total[0] == 1500
    assert max(sizes) <= 102
    assert list(encoding.in_batches(Users.one_item_each(np.arange(0)), 1)) == []


@pytest.mark.parametrize("vectors", [False, True])
def test_a_node_whose_state_is_rolled_back_answers_no_stage_twice(tmp_path, vectors):
    saved, again = [], []

    def tamper(node, request, answer):
        if node or stage(request) < 0:
            return [answer()]
        context = grid.contexts[request.metadata.dst_node_id]
        saved.append((request, copy.deepcopy(context.state)))
        reply = answer()
        for old, state in saved:
            again.append(grid._call(old, replace(context, state=copy.deepcopy(state))))
        return [reply]

    app = attach(ClientApp(), vector=lambda context: [1])
    grid = DeployedGrid(in_mode("roster", tmp_path, 3), app, tamper)
    secure_sum(grid, 1, bound=1, nodes=3) if vectors else ask(grid)
    assert len(again) == 10
    assert all("answered before" in reply.error.reason for reply in again)


@pytest.mark.parametrize(
    ("listed", "options"),
    [(CODES, {}), (CODES, {"value_range": (0, 9)}), (CODES + UNHELD, {})],
    ids=["plain", "values", "pilot"],
)
def test_thirty_queries_fit_and_the_last_is_not_refused_early(tmp_path, listed, options):
    configs, limits = hospitals(tmp_path, 3, patients=3000), Policy().limits
    strategy = FedFreq(listed, nodes=3, max_items=16, **options)
    strategy.collect(DeployedGrid(configs))
    first = entries(tmp_path)
    assert len(first) == 1 + (len(listed) > len(CODES))
    more = repeats(first, limits)
    assert more >= 29
    for config in configs:
        ledger = Ledger(tmp_path / config["ledger"])
        for entry in (replace(e, query=str(n)) for n in range(more - 1) for e in first):
            ledger.charge(entry, limits)
    assert not any(past.failure for past in strategy.collect(DeployedGrid(configs)).rounds)


def test_a_pilot_is_not_paid_for_if_the_rest_cannot_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "fedfreq.node.deployed.DeployedSite.greet", lambda s, h: s._pseudonym(h.query)
    )
    with pytest.raises(RoundFailedError, match="total-epsilon"):
        FedFreq(CODES, nodes=3).start(DeployedGrid(hospitals(tmp_path, 3, total_epsilon=0.4)))
    assert entries(tmp_path) == []


@pytest.mark.parametrize(
    ("options", "replaced", "totals"),
    [
        ({}, False, (1.5, 1.9, 2.0)),
        ({}, True, (3.0, 3.6, 4.4)),
        ({"sizing_rule": "two-phase"}, False, (1.5, 1.9, 2.0)),
        ({"protocol": "pckv"}, False, (1.9, 2.0)),
    ],
    ids=["all", "replaced", "users", "pckv"],
)
def test_a_pilot_is_paid_for_only_if_the_rest_is_answered(tmp_path, options, replaced, totals):
    """Two queries under each total. The last total is enough for both."""
    for total in totals:
        (folder := tmp_path / str(total)).mkdir()
        configs = hospitals(folder, 3, total_epsilon=total, allow_local=True)
        if replaced:
            ask(DeployedGrid(configs), protocol="privkv", epsilon=0.001)
        answered = 0
        for _ in range(2):
            before, failed = entries(folder), [True, True]
            with suppress(RoundFailedError):
                query = FedFreq(CODES, nodes=3, **options).collect(DeployedGrid(configs))
                failed = [bool(past.failure) for past in query.rounds]
            assert failed != [False, True]
            assert len(entries(folder)) == len(before) + failed.count(False)
            answered += not any(failed)
        assert answered >= 1 + (total == totals[-1])


@pytest.mark.parametrize("mode", ["whole-noise", "trust-server"])
def test_a_second_default_query_past_the_total_costs_nothing(tmp_path, mode):
    configs = in_mode(mode, tmp_path, total_epsilon=1.5)
    FedFreq(CODES, nodes=4).start(DeployedGrid(configs))
    paid = entries(tmp_path)
    with pytest.raises(RoundFailedError, match="4 nodes: over budget"):
        FedFreq(CODES, nodes=4).start(DeployedGrid(configs))
    assert entries(tmp_path) == paid


def test_an_old_local_query_does_not_make_the_number_of_users_free(tmp_path):
    """The count costs nothing under replacement, so these rounds would never use up the total."""

    def only_the_count(terms):
        wide = {f"{cells}_variance": 1e9 for cells in ("table", "flags", "sizes")}
        terms["parameters"].update(wide, users_variance=0.5, dispersion=1.0)

    configs = hospitals(tmp_path, 3, allow_unmasked=True)  # masks would notice the edit first
    for config in configs:
        local = Entry("old", 0, 0, "all", "replace", 0.1, 0.1, 0.0)
        Ledger(tmp_path / config["ledger"]).charge(local, Policy().limits)
    for _ in range(6):
        with suppress(RoundFailedError):
            grid = DeployedGrid(configs, tamper=lying(only_the_count, epsilon=0.01))
            FedFreq(CODES, nodes=3, max_items=2, aggregation="plain").collect(grid)
    assert 6 < sum(entry.epsilon for entry in entries(tmp_path)[1:]) <= 8


def test_a_server_cannot_fill_a_ledger_with_its_own_text(tmp_path):
    text = "x" * 1_000_000
    tamper = lying(lambda terms: terms.update(query=text), query=text)
    grid = DeployedGrid(hospitals(tmp_path, 3, allow_unmasked=True), tamper=tamper)
    with pytest.raises(RoundFailedError, match="id has at most"):
        ask(grid, aggregation="plain")
    site = DeployedSite(next(iter(grid.contexts.values())), Source(None, {}))
    site.record(text.encode(), 0, 0, False)  # as for a secure sum, which needs no handshake
    assert site.ledger.path.stat().st_size < 100_000


@pytest.mark.parametrize(("copies", "per_cell"), [(64, 3e-8), (1, 6e-8)], ids=["sketch", "unary"])
def test_the_longest_vector_leaves_a_deadline_well_out_of_reach(monkeypatch, copies, per_cell):
    """Every batch of users makes a whole vector, at about ``per_cell`` seconds a cell."""
    monkeypatch.setattr(timing, "monotonic", lambda: 0.0)
    monkeypatch.setattr(timing, "sleep", (waits := []).append)
    rows, cells = 1 << 22, 10_000_000
    for length in (0, cells):
        with timing.Deadline(length, copies, rows):
            pass
    batches = sum(1 for _ in encoding.in_batches(Users.one_item_each(np.zeros(rows, int)), copies))
    assert waits[1] - waits[0] > 3 * batches * cells * per_cell
