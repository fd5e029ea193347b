"""Rounds, noise, faults and resuming."""

import json
import tracemalloc

import numpy as np
import pytest
from fleets import CODES, DeployedGrid, entries, hospitals, in_mode, stage, true_frequencies
from flwr.app import Error, Message, RecordDict

from fedfreq import client_app
from fedfreq.errors import InputError, RoundFailedError
from fedfreq.messages import unwrap, wrap
from fedfreq.options import Options
from fedfreq.privacy.ledger import spent
from fedfreq.protocols.base import PILOT
from fedfreq.randomness import generator
from fedfreq.simulation.model import Simulation
from fedfreq_simulations import run, shortcut
from fedfreq_simulations.grids.local import LocalGrid
from fedfreq_strategies import FedFreq, decode, simulated
from fedfreq_strategies.saved import load_query

SMALL = {"users": 3000, "rows": 3, "width": 200, "estimator": "median"}


def collected(data="names", **options):
    simulation = Simulation(data, Options.of(options), "id")
    grid = LocalGrid(client_app.app, simulation.population.nodes, simulation)
    return simulation, simulated.collect(simulation, grid, None)


def noise_in(simulation, past):
    users = simulation.population.users_of(past.counted)
    clean = sum(
        past.config.protocol.encode(b, simulation.dataset.domain, generator())
        for b in users.batches()
    )
    return past.total - clean


@pytest.mark.parametrize("options", [{}, {"dropout": 0.1}, {"noise": "central"}, {"nodes": 3}])
def test_the_sum_holds_the_accounted_noise(options):
    simulation, query = collected(**SMALL | {"width": 8000, "nodes": 30, "seed": 2} | options)
    (past,) = query.rounds
    cohort, sketch = past.config.cohort, past.config.protocol
    variance = sketch.table(noise_in(simulation, past)).var() / sketch.table_variance
    if options.get("noise"):
        assert variance == pytest.approx(1, rel=0.04)
    else:
        assert variance == pytest.approx(len(past.counted) / cohort.honest, rel=0.04)
        assert cohort.honest == cohort.size - cohort.colluders - cohort.dropouts
        assert len(past.counted) - cohort.colluders >= cohort.honest
    assert past.sum.variance_inflation == pytest.approx(variance, rel=0.04)
    assert query.spent() == sketch.cost(1e-6, "add-remove")


def test_the_tallies_are_noised_too():
    simulation, query = collected(**SMALL, nodes=600, rounds=200, max_dropout=0, seed=1)
    scaled = [
        noise_in(simulation, p) / np.sqrt(p.config.protocol.noise() * 1.5) for p in query.rounds
    ]
    assert np.var(scaled, axis=0)[:3] == pytest.approx(1, abs=0.3)


def test_unseeded_runs_differ():
    rows = {"item": ["a", "b"] * 50}
    first, second = (collected(rows, nodes=3)[1].rounds[0].total for _ in range(2))
    assert (first != second).any()


def test_without_noise_the_sum_is_that_of_the_nodes_counted():
    simulation, query = collected(**SMALL, nodes=120, rounds=2, dropout=0.08, epsilon="inf", seed=3)
    assert all(not noise_in(simulation, past).any() for past in query.rounds)
    counted = np.concatenate([past.counted for past in query.rounds])
    assert 100 < len(set(counted)) == len(counted) < 120


def test_too_many_dropouts_release_nothing(tmp_path):
    with pytest.raises(RoundFailedError, match="nothing was released"):
        run("names", tmp_path, **SMALL, nodes=20, dropout=0.8, seed=1)
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "failed"
    assert not (tmp_path / "estimates.parquet").exists()
    assert not len(load_query(tmp_path).rounds[0].total)


@pytest.mark.parametrize("protocol", ["sketch", "privkv"])
def test_a_sum_never_wraps_silently(protocol):
    rows = {"item": ["a"] * 3000}
    options = {"protocol": protocol, "nodes": 3, "epsilon": "inf"}
    with pytest.raises(RoundFailedError, match="raise --node-users"):
        run(rows, node_users=100, **options)
    result = run(rows, node_users=1000, **options)
    assert result.info["round_details"][0]["bits"] == 12 + (protocol == "sketch")
    assert result.estimate.frequency[0] == pytest.approx(1, abs=1e-2)


FAULTS = {
    "silent": lambda request, answer: [],
    "lost reply": lambda request, answer: [answer()][:0],
    "failed": lambda request, answer: [Message(Error(5, "gone"), reply_to=request)],
    "garbage": lambda request, answer: [Message(wrap({"body": b"junk"}), reply_to=request)],
    "empty": lambda request, answer: [Message(RecordDict(), reply_to=request)],
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("mode", "when"),
    [*(("trust-server", when) for when in (1, 2, 3)), ("roster", 3), ("roster", 4)],
)
def test_a_faulty_node_is_a_dropout(tmp_path, fault, mode, when):
    def tamper(node, request, answer):
        if stage(request) == when and node == 1:
            return FAULTS[fault](request, answer)
        return [answer()] * 2  # and every other reply arrives twice

    grid = DeployedGrid(in_mode(mode, tmp_path, patients=40, allow_noiseless=True), tamper=tamper)
    result = FedFreq(CODES, nodes=4, max_items=2, epsilon="inf", timeout=0.02).start(grid)
    assert result.info["nodes_counted"] == (4 if when >= 3 else 3)
    assert result.info["users"] == 40 * result.info["nodes_counted"]
    assert result.estimate.frequency == pytest.approx(true_frequencies())


@pytest.mark.parametrize("options", [{}, {"sizing_rule": "two-phase"}, {"protocol": "pckv"}])
def test_a_node_that_answers_only_the_pilot_is_named_and_its_users_are_not_counted(
    tmp_path, options
):
    def tamper(node, request, answer):
        later = b'"index":1' in unwrap(request).get("config", b"")
        return [] if node == 2 and later else [answer()]

    configs = hospitals(tmp_path, patients=5000, allow_local=True, trust_server=True)
    (tmp_path / "node2.csv").write_text(
        "user,item\n" + "".join(f"{p},code1\n" for p in range(35_000))
    )
    grid = DeployedGrid(configs, tamper=tamper)
    FedFreq(CODES, nodes=4, timeout=0.02, **options).start(grid, tmp_path / "out")
    info = decode(tmp_path / "out").info
    assert (info["nodes"], info["nodes_counted"]) == (4, 3)
    assert info["missing_node_ids"] == {"round 1": [list(grid.contexts)[2]]}
    # A pilot that takes users of its own takes a tenth of the others' too.
    assert info["users"] == pytest.approx(13_500 if options else 15_000, abs=300)


def test_a_failed_round_costs_only_itself(tmp_path):
    opened = []

    def tamper(node, request, answer):
        opened.extend([node] * (stage(request) == 1))
        return [] if len(opened) == 1 else [answer()]

    grid = DeployedGrid(hospitals(tmp_path, 6, trust_server=True), tamper=tamper)
    result = FedFreq(CODES, nodes=6, rounds=2, max_items=2, timeout=0.02).start(grid)
    assert (result.info["status"], result.info["nodes_counted"]) == ("partial", 3)
    assert "Round 1 failed and counted nobody: only 2 of 3" in str(result)
    assert sorted(len(entries(tmp_path, node)) for node in range(6)) == [0, 0, 0, 1, 1, 1]


def test_a_round_that_fails_after_nodes_answered_is_still_counted_as_spent(tmp_path):
    seen = []

    def lose_the_second_unmasking(node, request, answer):
        seen.append(stage(request))
        return [] if seen[-1] == 3 and 4 < seen.count(3) <= 8 else [answer()]

    grid = DeployedGrid(hospitals(tmp_path, allow_local=True), tamper=lose_the_second_unmasking)
    result = FedFreq(CODES, nodes=4, protocol="privkvm", value_range=(0, 9), timeout=0.02).start(
        grid
    )
    assert result.info["warnings"][0].startswith("Round 1 (pass 2) failed")
    assert result.info["status"] == "partial"
    assert result.info["epsilon"] == pytest.approx(spent(entries(tmp_path)).epsilon)


def test_central_noise_also_hides_the_count_from_the_check_against_wrapping():
    past = simulated.plan(
        Simulation({"item": ["a"] * 9}, Options(nodes=3, noise="central"))
    ).next_round()
    total = np.zeros(past.config.layout.length, np.int64)
    outcomes = []
    for total[0] in range(2 ** (past.config.layout.bits - 1)):
        outcomes.append(bool(past.summed(total, np.arange(3), 0, 0).failure))
    assert np.count_nonzero(np.diff(outcomes)) > 3


def test_what_a_simulation_releases_does_not_say_who_was_dealt_where(tmp_path):
    rows = {"item": ["a", "b"] * 50}
    run(rows, tmp_path, **(options := {"nodes": 6, "rounds": 2, "domain": "data"}))
    hidden = json.loads((tmp_path / "simulation.json").read_text())
    released = (tmp_path / "run.json").read_text() + (tmp_path / "rounds/query.json").read_text()
    assert hidden["key"] not in released
    assert hidden["data"] not in released
    assert (
        simulated.simulation_for(rows, Options(**options), tmp_path).dropouts.key == hidden["key"]
    )
    with pytest.raises(InputError, match="the data is not that of the saved run"):
        run({"item": ["b", "a"] * 50}, tmp_path, resume=True, **options)


def test_waiting_for_nodes_ends_with_a_clear_error(tmp_path):
    with pytest.raises(RoundFailedError, match="4 of 5 nodes connected"):
        FedFreq(CODES, nodes=5, timeout=0.05).start(DeployedGrid(hospitals(tmp_path)))


@pytest.mark.parametrize(
    ("mode", "killed_at", "counted"),
    [
        *(("trust-server", *case) for case in [(0, 9), (1, 9), (2, 6), (3, 6)]),
        *(("roster", 1, 9), ("roster", 4, 6), ("whole-noise", 2, 6)),
    ],
)
def test_resuming_asks_nobody_twice(tmp_path, mode, killed_at, counted):
    configs, seen = in_mode(mode, tmp_path, 9), []

    def kill_in_round_two(node, request, answer):
        reply = answer()
        seen.append(stage(request))
        if seen.count(killed_at) == (4 if killed_at else 1):  # the handshake has round 1's keys
            raise KeyboardInterrupt
        return [reply]

    options, out = {"nodes": 9, "rounds": 3, "max_items": 2}, tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        FedFreq(CODES, **options).start(DeployedGrid(configs, tamper=kill_in_round_two), out)
    assert json.loads((out / "run.json").read_text())["status"] == "interrupted"
    assert decode(out).info["status"] == "partial"
    with pytest.raises(InputError, match="give --resume"):
        FedFreq(CODES, **options).start(DeployedGrid(configs), out)
    with pytest.raises(InputError, match=r"--epsilon was 1\.0, not 2\.0"):
        FedFreq(CODES, **options, epsilon=2, resume=True).start(DeployedGrid(configs), out)

    grid = DeployedGrid(configs[::-1])  # node ids change with a new SuperLink
    result = FedFreq(CODES, **options, resume=True).start(grid, out)
    assert result.info["nodes_counted"] == counted
    assert not any(reply.has_error() for _, reply in grid.log)
    assert max(len(entries(tmp_path, node)) for node in range(9)) == 1


def test_a_resumed_simulation_equals_an_unbroken_one(tmp_path):
    def interrupt(doing, done):
        if doing == "round 3":
            raise KeyboardInterrupt

    options = {"users": 3000, "nodes": 12, "rounds": 3, "seed": 1}
    with pytest.raises(KeyboardInterrupt):
        run("names", tmp_path, progress=interrupt, **options)
    assert run("names", tmp_path, resume=True, **options).table() == run("names", **options).table()


def test_a_target_may_change_only_right_after_the_pilot(tmp_path):
    options = {"nodes": 3, "seed": 1}
    with pytest.raises(InputError, match="out of reach"):
        run("names", tmp_path, target_error=1e-5, **options)
    pilot = (tmp_path / "rounds/round-00000.npz").read_bytes()
    for _ in range(2):
        result = run("names", tmp_path, target_error=0.01, resume=True, **options)
        assert result.info["simulation"]["error"]["max_error"] < 0.01
    assert (tmp_path / "rounds/round-00000.npz").read_bytes() == pilot
    with pytest.raises(InputError, match=r"--target-error was 0\.01"):
        run("names", tmp_path, target_error=0.02, resume=True, **options)


def test_a_failed_pilot_is_owned_up_to(tmp_path):
    opened = []

    def tamper(node, request, answer):
        opened.extend([node] * (stage(request) == 1))
        return [] if len(opened) == 1 else [answer()]

    grid = DeployedGrid(hospitals(tmp_path, 3, trust_server=True), tamper=tamper)
    assert "bound were guessed" in str(FedFreq(CODES, nodes=3, timeout=0.02).start(grid))


def test_a_small_pilot_does_not_spoil_an_exact_round():
    info = shortcut.run("names", users=10_000_000, seed=1).info
    assert (info["pilot"], info["one_cell_an_item"]) == (True, True)
    error = info["simulation"]["error"]
    # The noise alone, and the pilot's users, whom only its narrow sketch has seen.
    assert (error["mse_frequency"] ** 0.5) * 10_000_000 < 1.2 * info["noise_sigma"]
    assert error["coverage_frequency"] > 0.9


def test_decode_reads_saved_sums_again(tmp_path):
    rows = {"item": ["a"] * 30 + ["b"] * 90, "year": [1990] * 30 + [2000] * 90}
    first = run(rows, tmp_path / "run", round_column="year", epsilon="inf")
    assert decode(tmp_path / "run").table() == first.table()
    assert decode(tmp_path / "run", estimator="median").estimate.frequency.tolist() == [0.25, 0.75]
    assert decode(tmp_path / "run", round=2).estimate.frequency == pytest.approx([0, 1])
    with pytest.raises(InputError, match="no round 3"):
        decode(tmp_path / "run", round=3)
    with pytest.raises(InputError, match="no round 0: it has 1 to 2"):
        decode(tmp_path / "run", round=0)


def test_sums_of_another_run_cannot_be_mixed_in(tmp_path):
    for name in "ab":
        run("names", tmp_path / name, **SMALL, nodes=6, rounds=2)
    (tmp_path / "b/rounds/round-00001.npz").replace(tmp_path / "a/rounds/round-00001.npz")
    with pytest.raises(InputError, match="belongs to another run"):
        decode(tmp_path / "a")


def test_a_node_on_other_parameters_is_left_out(tmp_path):
    def tamper(node, request, answer):
        parts = unwrap(request)
        if node == 0 and "config" in parts:
            terms = json.loads(parts["config"])
            terms["parameters"]["sign_salt"] += 1
            request.content = wrap(parts | {"config": json.dumps(terms).encode()})
        return [answer()]

    grid = DeployedGrid(hospitals(tmp_path, trust_server=True), tamper=tamper)
    assert FedFreq(CODES, nodes=4, max_items=2).start(grid).info["nodes_counted"] == 3


@pytest.mark.parametrize(
    ("options", "in_pilot", "in_rounds"),
    [
        ({"nodes": 3}, 20_000, 20_000),
        ({"nodes": 400}, 20_000, 20_000),
        ({"nodes": 12, "rounds": 2}, 20_000, 20_000),
        ({"nodes": 400, "rounds": 2}, 2000, 18_000),
        ({"nodes": 3, "sizing_rule": "two-phase"}, 2000, 18_000),
    ],
)
def test_a_pilot_shares_the_budget_or_takes_its_own_users(options, in_pilot, in_rounds):
    given = Options.of({"users": 20_000, "epsilon": "inf", **options})
    first, *others = shortcut.collect(Simulation("names", given, "id")).rounds
    assert (first.cohort, first.total[0]) == (PILOT, pytest.approx(in_pilot, abs=250))
    assert sum(past.total[0] for past in others) == in_rounds + in_pilot - first.total[0]
    noised = shortcut.collect(Simulation("names", given.changed(epsilon=1), "id"))
    pilot, main = (past.config.cost("add-remove") for past in noised.rounds[:2])
    each = np.add if in_pilot == in_rounds else np.maximum
    assert 0.999 < each(pilot.epsilon, main.epsilon) == noised.spent().epsilon <= 1
    assert each(pilot.delta, main.delta) == pytest.approx(1e-6, rel=1e-12)


@pytest.mark.parametrize(
    ("options", "parts"), [({}, ["all", "all"]), ({"sizing_rule": "two-phase"}, ["pilot", "rest"])]
)
def test_a_node_pays_epsilon_for_a_pilot_and_the_rest_together(tmp_path, options, parts):
    grid = DeployedGrid(hospitals(tmp_path, 3, patients=5000))
    result = FedFreq(CODES, nodes=3, **options).start(grid)
    assert [entry.part for entry in entries(tmp_path)] == parts
    assert 0.999 < spent(entries(tmp_path)).epsilon == result.info["epsilon"] <= 1
    assert result.info["users"] == pytest.approx(15_000, abs=250)


def test_the_domain_is_sent_once(tmp_path):
    grid = DeployedGrid(hospitals(tmp_path, allow_local=True))
    FedFreq(CODES, nodes=4, protocol="privkvm").start(grid)
    assert sum("domain" in unwrap(request) for request, _ in grid.log) == 4


def test_memory_does_not_grow_with_nodes_times_cells():
    def peak(nodes):
        simulation = Simulation(
            "names", Options(users=1000, nodes=nodes, own={"rows": 3, "width": 30_000}), "id"
        )
        grid = LocalGrid(client_app.app, simulation.population.nodes, simulation)
        tracemalloc.start()
        simulated.collect(simulation, grid, None)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few, many = min(peak(5), peak(5)), peak(60)
    assert many - few < 0.25 * 55 * 90_000  # a quarter of a byte for each further cell received


@pytest.mark.parametrize(
    "options",
    [
        SMALL,
        SMALL | {"aggregation": "plain"},
        SMALL | {"trust_mode": "roster", "max_dropout": 0.3},
        {"protocol": "privkv", "aggregation": "plain"},
        SMALL | {"trust_mode": "whole-noise"},
    ],
)
def test_the_shortcut_reports_the_bytes_and_cohorts_of_a_real_run(options):
    options = options | {"users": 600, "nodes": 60, "rounds": 2, "seed": 1}
    real, short = run("names", **options).info, shortcut.run("names", **options).info
    for name in ("upload_bytes_per_node", "round_details", "epsilon"):
        assert real[name] == short[name]
    real, short = (go("names", **options, dropout=0.2).info for go in (run, shortcut.run))
    assert real["nodes_counted"] == short["nodes_counted"] < 60


def test_a_phone_packs_a_unary_report_at_its_own_width():
    options = {"protocol": "pckv", "variant": "unary", "max_items": 1, "users": 60, "seed": 1}
    plain = run("linear", aggregation="plain", nodes=60, keys=400, **options)
    assert plain.info["upload_bytes_per_node"] < 400 * 4 / 8 + 30
    assert plain.table() == run("linear", nodes=60, keys=400, **options).table()


def test_a_phone_sends_a_few_bytes_of_privkv():
    result = run("linear", protocol="privkv", aggregation="plain", users=200, nodes=200, keys=5000)
    assert result.info["upload_bytes_per_node"] < 20
