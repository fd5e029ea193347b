"""The three trust modes: which one a fleet gets, what it costs, and how nodes come back."""

import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from fleets import CODES, DeployedGrid, enrolled, entries, hospitals, in_mode, stage
from flwr.app import ArrayRecord, RecordDict
from flwr.clientapp import ClientApp

from fedfreq.client_app import attach
from fedfreq.configs import Offer
from fedfreq.errors import InputError, RoundFailedError
from fedfreq.messages import unwrap
from fedfreq.privacy.ledger import Ledger
from fedfreq.privacy.policy import Policy
from fedfreq.summation import MODES, wire
from fedfreq.summation.residues import Residues
from fedfreq_simulations import plan, run, shortcut
from fedfreq_strategies import FedFreq, decode, secure_sum

ONE_ROUND = {"max_items": 2}


def asked(grid, out=None, **options):
    return FedFreq(CODES, **{"nodes": len(grid.contexts), "timeout": 0.02} | options).start(
        grid, out
    )


def counted(result):
    return [details["nodes_counted"] for details in result.info["round_details"]]


def in_round(request, index):
    return b'"index":%d' % index in unwrap(request).get("config", b"")


@pytest.mark.parametrize(
    ("mode", "most"), [("whole-noise", (2, 3)), ("trust-server", (4, 6)), ("roster", (5, 8))]
)
@pytest.mark.parametrize("pilot", [False, True])
def test_the_best_mode_runs_in_few_exchanges(tmp_path, mode, most, pilot):
    grid = DeployedGrid(in_mode(mode, tmp_path))
    strategy = FedFreq(CODES, nodes=4, **({} if pilot else ONE_ROUND))
    strategy.start(grid, ArrayRecord(), most[pilot])
    info = strategy.result().info
    assert len(grid.log) == 4 * most[pilot]
    assert (info["private"], info["trust"], info["trust_mode"]) == (True, "distributed", mode)
    assert (info["pilot"], info["nodes_counted"], info["warnings"]) == (pilot, 4, [])
    assert ("1.4 times smaller" in str(strategy.result())) == (mode == "whole-noise")


@pytest.mark.parametrize("mode", ["roster", "trust-server"])
def test_a_pilot_and_its_round_share_no_key_and_no_mask(tmp_path, mode, monkeypatch):
    keys, seeds, exchange, mask_seed = set(), set(), wire.exchange, wire.mask_seed
    monkeypatch.setattr(wire, "exchange", lambda own, key: keys.add(key) or exchange(own, key))
    monkeypatch.setattr(wire, "mask_seed", lambda seed, to: seeds.add(seed) or mask_seed(seed, to))
    asked(DeployedGrid(in_mode(mode, tmp_path)))
    assert (len(keys), len(seeds)) == (2 * 4, 2 * (4 + 6))
    kept = Path(tmp_path / "node0.sqlite").read_bytes()
    assert not any(seed in kept for seed in seeds)


@pytest.mark.parametrize(("mode", "inflation"), [("whole-noise", 5), ("roster", 5 / 3)])
def test_estimates_know_the_noise_that_was_added(tmp_path, mode, inflation):
    unheld = [f"unheld{i}" for i in range(20_000)]
    strategy = FedFreq(unheld, nodes=5, max_items=8, rows=1, width=10_000, estimator="median")
    query = strategy.collect(DeployedGrid(in_mode(mode, tmp_path, 5, patients=1)))
    (past,) = query.rounds
    sketch = past.config.protocol
    assert past.sum.variance_inflation == query.setting.variance_inflation == inflation
    measured = sketch.table(past.total).var() / sketch.table_variance
    assert measured == pytest.approx(inflation, rel=0.1)


def test_whole_noise_survives_any_dropouts_and_needs_no_peers(tmp_path):
    def tamper(node, request, answer):
        return [] if node and stage(request) >= 0 else [answer()]

    configs = hospitals(tmp_path)
    assert counted(asked(DeployedGrid(configs, tamper=tamper), **ONE_ROUND)) == [1]
    assert asked(DeployedGrid(configs[:1]), **ONE_ROUND).info["private"] is True


def test_a_default_node_refuses_the_secure_sum_and_shared_noise(tmp_path):
    grid = DeployedGrid(hospitals(tmp_path), attach(ClientApp(), vector=lambda context: [1]))
    with pytest.raises(RoundFailedError, match="needs roster or trust-server"):
        secure_sum(grid, 1, 1, nodes=4)
    for mode in ("roster", "trust-server"):
        with pytest.raises(RoundFailedError, match=f"needs {mode} in"):
            asked(grid, trust_mode=mode)
    assert entries(tmp_path) == []


@pytest.mark.parametrize("announced", [False, True])
@pytest.mark.parametrize("protocol", ["sketch", "privkv"])
@pytest.mark.parametrize(
    ("mode", "options", "config", "message"),
    [
        ("whole-noise", {"aggregation": "plain"}, {}, "needs allow-unmasked"),
        ("roster", {"trust_mode": "trust-server"}, {}, "needs trust-server"),
        ("trust-server", {"trust_mode": "trust-server"}, {"min_cohort": 5}, "min-cohort is 5"),
    ],
)
def test_allowing_no_noise_waives_neither_masks_nor_floors(
    tmp_path, monkeypatch, announced, protocol, mode, options, config, message
):
    if not announced:  # as for a server whose handshake hid what was to come
        monkeypatch.setattr(Policy, "offer", lambda _, opening, roster: Offer(opening.aggregations))
    configs = in_mode(mode, tmp_path, patients=5, allow_local=True, allow_noiseless=True, **config)
    with pytest.raises(RoundFailedError, match=message):
        asked(grid := DeployedGrid(configs), protocol=protocol, epsilon="inf", **options)
    assert ({stage(request) for request, _ in grid.log} == {-1}) == announced
    assert entries(tmp_path) == []


def test_a_noiseless_local_protocol_runs_under_a_roster(tmp_path):
    configs = in_mode("roster", tmp_path, patients=5, allow_local=True, allow_noiseless=True)
    options = {"protocol": "privkv", "epsilon": "inf", "trust_mode": "roster"}
    assert counted(asked(DeployedGrid(configs), **options)) == [4]


def test_two_exact_sums_with_different_bounds_reveal_a_vector_even_under_a_roster(tmp_path):
    """The threat model says so. Both sums are over the whole roster, and no node drops out."""
    totals, vectors = [], [[1, 2], [3, 1], [2, 2], [9, 4]]
    app = attach(ClientApp(), vector=lambda context: vectors[nodes.index(context.node_id)])
    grid = DeployedGrid(in_mode("roster", tmp_path), app)
    nodes, signed = list(grid.contexts), Residues.signed
    with patch.object(Residues, "signed", lambda own: totals.append(signed(own)) or totals[-1]):
        secure_sum(grid, 2, bound=9, nodes=4)
        with pytest.raises(RoundFailedError, match="1 of the nodes' vectors"):
            secure_sum(grid, 2, bound=8, nodes=4)
    assert (totals[0] - totals[-1])[1:].tolist() == vectors[3]


def test_a_mixed_fleet_falls_back_and_says_so_or_leaves_nodes_out(tmp_path):
    configs = in_mode("roster", tmp_path, 5)
    del configs[4]["roster"]
    for result in asked(DeployedGrid(configs), tmp_path / "out"), decode(tmp_path / "out"):
        assert (result.info["trust_mode"], result.info["nodes_counted"]) == ("whole-noise", 5)
        assert "Only 4 of 5 nodes have the same roster" in str(result)
    info = asked(DeployedGrid(configs), trust_mode="roster", max_dropout=0.2).info
    assert (info["trust_mode"], info["nodes_counted"]) == ("roster", 4)
    trusting = [config | {"trust-server": True} for config in configs]
    assert asked(DeployedGrid(trusting), **ONE_ROUND).info["trust_mode"] == "trust-server"


def test_a_fleet_with_no_mode_in_common_pays_nothing(tmp_path):
    configs = hospitals(tmp_path, 6, allow_central=True)
    grid = DeployedGrid(enrolled(configs[:3]) + configs[3:])
    with pytest.raises(RoundFailedError, match="no mode in common, as only 3 of 6 nodes have the"):
        asked(grid, noise="central")
    assert {stage(request) for request, _ in grid.log} == {-1}


def test_nodes_with_different_rosters_do_not_mask_together(tmp_path):
    configs = in_mode("roster", tmp_path, 5)[:4]
    shorter = tmp_path / "shorter.txt"
    shorter.write_text("\n".join((tmp_path / "roster.txt").read_text().splitlines()[:4]))
    configs[0]["roster"] = str(shorter)
    with pytest.raises(RoundFailedError, match="only 3 of 4 nodes have the same roster"):
        asked(DeployedGrid(configs), trust_mode="roster")
    assert entries(tmp_path, 1) == []


@pytest.mark.parametrize(
    ("again", "message"), [(False, "no signing key"), (True, "not on its ros")]
)
def test_a_node_that_lost_its_ledger_says_so_in_any_mode(tmp_path, again, message):
    configs = in_mode("roster", tmp_path)
    (tmp_path / "node0.sqlite").unlink()
    if again:
        Ledger(tmp_path / "node0.sqlite").initialise("n0")
    for mode in (None, "whole-noise"):
        with pytest.raises(RoundFailedError, match=f"only 3 of 4.*{message}"):
            asked(DeployedGrid(configs), trust_mode=mode)


@pytest.mark.parametrize("mode", ["roster", "trust-server"])
def test_a_floor_that_only_a_later_round_breaks_stops_the_pilot(tmp_path, mode):
    grid = DeployedGrid(in_mode(mode, tmp_path, 8, patients=5, min_cohort=5))
    with pytest.raises(RoundFailedError, match=r"a cohort has 4 nodes.*min-cohort is 5"):
        asked(grid, rounds=2)
    assert {stage(request) for request, _ in grid.log} == {-1}


def test_one_strict_node_is_left_out_and_colluders_follow_the_roster(tmp_path):
    configs = in_mode("roster", tmp_path, 21, patients=5)[:6]
    configs[0]["min-cohort"] = 7
    info = asked(DeployedGrid(configs), max_dropout=0.2, **ONE_ROUND).info
    (cohort,) = (details["cohort"] for details in info["round_details"])
    assert (cohort["size"], cohort["colluders"], cohort["threshold"]) == (5, 2, 4)
    with pytest.raises(InputError, match="--trust-mode whole-noise"):
        asked(DeployedGrid(configs[1:4]))
    assert counted(asked(DeployedGrid(configs[1:4]), trust_mode="whole-noise", **ONE_ROUND)) == [3]


@pytest.mark.parametrize("new_id", [False, True])
@pytest.mark.parametrize(
    ("mode", "before"),
    [
        *(("whole-noise", request) for request in (1, 2)),
        *(("trust-server", request) for request in (2, 3, 4)),
        *(("roster", request) for request in (1, 3, 4, 5, 6)),
    ],
)
def test_a_restarted_node_rejoins(tmp_path, mode, before, new_id):
    """Node 0 loses its state before one of its requests. With a new id it comes back as node 4."""
    seen = []

    def tamper(node, request, answer):
        seen.extend([node] * (node == 0))
        if node == 0 and len(seen) == before + 1:
            grid.contexts[old].state = RecordDict()
            connected[0] = new if new_id else old
        return [] if node == 0 and old not in connected else [answer()]

    configs = in_mode(mode, tmp_path, patients=50)
    grid = DeployedGrid([*configs, configs[0]], tamper=tamper)
    old, *others, new = grid.contexts
    connected = [old, *others]
    grid.get_node_ids = lambda: connected
    assert counted(asked(grid, nodes=4)) == [4, 4]
    assert [entry.round for entry in entries(tmp_path)] == [0, 1]


@pytest.mark.parametrize("mode", MODES)
def test_a_node_that_dropped_out_of_the_pilot_is_in_the_round(tmp_path, mode):
    def tamper(node, request, answer):
        return [] if node == 0 and in_round(request, 0) else [answer()]

    assert counted(asked(DeployedGrid(in_mode(mode, tmp_path), tamper=tamper))) == [3, 4]


@pytest.mark.parametrize("mode", MODES)
def test_a_server_that_stops_after_the_pilot_resumes_in_the_same_mode(tmp_path, mode):
    def stop(node, request, answer):
        if in_round(request, 1):
            raise KeyboardInterrupt
        return [answer()]

    configs, out = in_mode(mode, tmp_path), tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        asked(DeployedGrid(configs, tamper=stop), out)
    result = asked(DeployedGrid(configs), out, resume=True)
    assert (counted(result), result.info["trust_mode"]) == ([4, 4], mode)
    assert json.loads((out / "run.json").read_text())["status"] == "finished"


def test_a_pilot_that_reached_nobody_runs_again_and_may_lose_a_node(tmp_path):
    def stop(node, request, answer):
        if stage(request) == wire.INPUT:
            raise KeyboardInterrupt
        return [answer()]

    def lose(node, request, answer):
        return [] if (node, stage(request), len(entries(tmp_path))) == (0, 3, 1) else [answer()]

    configs, out = in_mode("roster", tmp_path), tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        asked(DeployedGrid(configs, tamper=stop), out)
    assert counted(asked(DeployedGrid(configs, tamper=lose), out, resume=True)) == [4, 4]


def test_simulations_and_plans_model_each_mode():
    options = {"users": 20_000, "keys": 50, "nodes": 10, "max_items": 4}
    estimates, errors = {}, {}
    for mode in (None, *MODES):
        real, short = (
            go("linear", **options, trust_mode=mode, seed=1) for go in (run, shortcut.run)
        )
        assert real.info["trust_mode"] == short.info["trust_mode"] == (mode or "trust-server")
        assert real.info["upload_bytes_per_node"] == short.info["upload_bytes_per_node"]
        planned = plan(users=20_000, domain_size=50, nodes=10, protocol="sketch", trust_mode=mode)
        assert real.info["guarantee"]["trusted"].partition(" Up to")[0] in str(planned)
        estimates[mode], errors[mode] = real.estimate.frequency, planned.best.max_error
    np.testing.assert_array_equal(estimates[None], estimates["trust-server"])
    assert errors["whole-noise"] > 1.8 * errors["roster"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trust_mode": "roster", "nodes": 201}, "at most 200"),
        ({"trust_mode": "roster", "neighbours": 4}, "--neighbours"),
        ({"trust_mode": "roster", "aggregation": "plain"}, "not both"),
        ({"trust_mode": "whole-noise", "noise": "central"}, "no noise for the server"),
    ],
)
def test_options_that_contradict_a_mode_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        run("linear", users=1000, **options)
