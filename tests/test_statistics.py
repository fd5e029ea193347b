"""Breakdowns, totals and distributions, against pandas."""

import json
from dataclasses import replace

import numpy as np
import pandas
import pytest
from fleets import CODES, DeployedGrid, enrolled, entries, hospitals
from flwr.clientapp import ClientApp
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from benchmarks.questions import BY, HARD, LATENCY, TOTAL, answers, population, runs_of, truth
from fedfreq import attach
from fedfreq.breakdown import Breakdown
from fedfreq.configs import HandshakeRequest, field_values
from fedfreq.data.cleaning import to_users
from fedfreq.data.tables import Columns, read_table
from fedfreq.domain import Domain
from fedfreq.errors import InputError, MalformedError, RoundFailedError
from fedfreq.node.encoding import rehearse
from fedfreq.options import Options
from fedfreq.randomness import generator
from fedfreq.simulation.datasets import Listed
from fedfreq.simulation.model import Simulation
from fedfreq.statistic.bins import RESOLUTIONS
from fedfreq_simulations import run
from fedfreq_simulations.grids.local import LocalGrid
from fedfreq_strategies import FedFreq, decode, simulated

EXACT = {"epsilon": "inf", "aggregation": "plain", "nodes": 4}


def people(users=4000, items=5, seed=0, **more):
    rng = np.random.default_rng(seed)
    return population(rng, rng.geometric(0.5, users), items, **more)


def first_round(frame, **options):
    """The main round's configuration, and the simulation's users and domain."""
    options = Options.of({"nodes": 4, "max_items": 3, "seed": 1} | options)
    simulation = Simulation(Listed(frame, range(5)), options)
    query = simulated.plan(simulation)
    return query.next_round().config, simulation.dataset.users, query.domain


def test_without_noise_a_breakdown_is_what_pandas_gives():
    frame = people()
    options = {"by": "group", "groups": range(6), "value": "none", "domain": range(5)}
    result = run(frame, **options, **EXACT)
    table = result.to_pandas().set_index(["group", "item"]).sort_index()
    true = truth(frame[frame["group"] < 6], options)
    assert table["count"].round().to_dict() == true["count"].to_dict()
    assert np.allclose(table["frequency"], true["frequency"])
    users = frame.groupby("group")["user"].nunique()
    assert table["group_users"].round().groupby("group").first().tolist() == users[:6].tolist()
    assert result.info["users_in_no_group"] == users[6:].sum()
    assert result.info["simulation"]["error"]["max_error"] < 1e-9
    assert any("none of the groups" in warning for warning in result.info["warnings"])


def test_a_user_is_in_the_band_of_most_of_their_rows_whatever_the_order():
    rows = [
        ("a", 17.9),
        ("b", 18),
        ("b", 3),
        ("b", 64),
        ("c", 65),
        ("d", None),
        ("e", 20),
        ("e", 1),
    ]
    rows += [("f", -1), ("f", -1), ("f", 30)]
    by = Breakdown("Age", edges=(0, 18, 65))
    for order in (rows, rows[::-1]):
        user, age = zip(*order, strict=True)
        frame = {"user": user, "item": user, "age": np.array(age, float)}
        table = read_table(frame, Columns(by=by))
        found = dict(zip(np.array(table.names)[table.item], table.group[table.user], strict=True))
        assert found == {"a": 0, "b": 1, "c": -1, "d": -1, "e": 0, "f": 1}
    assert by.names == ("[0, 18)", "[18, 65)")


def test_a_user_with_no_item_counts_in_their_group(tmp_path):
    (tmp_path / "a.csv").write_text("user,item,sex\n1,flu,f\n2,,f\n3,,f\n4,flu,m\n")
    table = run(tmp_path / "a.csv", by="sex", groups="f,m", domain=["flu"], **EXACT).to_pandas()
    assert table["frequency"].tolist() == pytest.approx([1 / 3, 1])


@pytest.mark.parametrize("bound", [1, 3, 40])
def test_a_breakdown_adds_no_noise_to_a_cell(bound):
    frame = people(200)
    plain, grouped = (
        first_round(frame, value="none", max_items=bound, **by)[0].protocol for by in ({}, BY)
    )
    assert grouped.table_variance <= 1.01 * plain.table_variance


@pytest.mark.parametrize("table", [{}, {"rows": 3, "width": 4}])
@pytest.mark.parametrize("adjacency", ["add-remove", "replace"])
@pytest.mark.parametrize(
    "question", [{"value_range": (0, 900)}, TOTAL | {"value_range": (0, 900)}, LATENCY]
)
def test_no_user_moves_more_cells_than_are_paid_for(question, adjacency, table):
    frame = people(60, repeat=np.random.default_rng(0).geometric(0.2, 60))
    frame.loc[::7, "value"] = np.nan
    by = {"by": "group", "groups": range(6), "adjacency": adjacency}
    config, users, domain = first_round(frame, **question, **by, **table)
    noise, moves = config.protocol.noise(), config.protocol.moves(adjacency)
    each = [config.unnoised(users.between(u, u + 1), domain, generator(u)) for u in range(60)]
    assert max(np.abs(vector).max() for vector in each) == 1
    pairs = zip(each, [0] * 60 if adjacency == "add-remove" else each[::-1], strict=True)
    moved = np.abs([first - second for first, second in pairs])
    assert not moved[:, ~np.isin(noise, [part.variance for part in moves])].any()
    for variance in {part.variance for part in moves}:
        paid = sum(part.count for part in moves if part.variance == variance)
        assert moved[:, noise == variance].sum(axis=1).max() <= paid
    assert config.cost(adjacency).epsilon <= 1


@pytest.mark.parametrize("lie", [{"groups": 2}, {"tiers": 3}, {"groups_variance": 0.0}])
def test_a_round_that_some_users_would_not_fit_is_refused_or_costs_everything(lie):
    options = TOTAL | BY | {"value": "none", "rows": 3, "width": 8}
    config, _, domain = first_round(people(50), **options)
    config = replace(config, parameters=field_values(config.protocol) | lie)
    handshake = HandshakeRequest.opening("q", Options.of(options), domain)
    if "groups_variance" in lie:
        assert config.cost("add-remove").epsilon == np.inf
    else:
        with pytest.raises(MalformedError):
            rehearse(handshake, config, domain)


def test_totals_count_rows_and_add_their_values():
    frame = people(20_000, repeat=np.random.default_rng(1).geometric(0.3, 20_000))
    frame["value"] = np.where(frame["item"] == 1, -3.0, np.where(frame.index % 4, 8, np.nan))
    options = TOTAL | {"value_range": (-5, 10)}
    result = run(frame, domain=range(5), nodes=4, seed=1, **options)
    for name, rows in answers(result, truth(frame, options)).items():
        if name in ("total", "sum"):
            assert np.allclose(rows["value"], rows["true"], rtol=0.12)
            assert ((rows["low"] < rows["true"]) & (rows["true"] < rows["high"])).mean() >= 0.8
            assert result.table(with_truth=True)[f"true_{name}"].to_pylist() == pytest.approx(
                rows["true"].loc[result.table()["item"].to_pylist()].tolist()
            )
    assert 8 <= result.info["max_rows"] <= 64
    assert result.info["epsilon"] <= 1


def test_noise_at_a_high_level_is_not_taken_for_rows():
    rng = np.random.default_rng(1)
    frame = population(rng, np.ceil(rng.lognormal(1, 1, 6000)).astype(int), 30)
    true = truth(frame, TOTAL)
    for result in runs_of(frame, TOTAL, 25):
        rows = answers(result, true)["total"]
        assert result.info["max_rows"] <= 32
        assert (rows["value"] - rows["true"]).abs().max() < 0.25 * rows["true"].max()


def test_the_rare_items_of_a_long_list_are_not_inflated():
    rng = np.random.default_rng(0)
    frame = population(rng, rng.geometric(0.3, 10_000), 3000)
    totals = [result.answer.columns["total"].sum() for result in runs_of(frame, TOTAL, 4)]
    assert np.mean(totals) == pytest.approx(len(frame), rel=0.35)


def test_a_few_heavy_users_do_not_put_a_rare_item_at_the_top():
    """They bring in high levels, whose cells are nearly all noise."""
    rng, heavy = np.random.default_rng(0), np.arange(15_000) < 150
    rows = np.where(heavy, 1, rng.geometric(0.25, len(heavy)))
    frame = population(rng, rows, 200, repeat=np.where(heavy, 200, 1))
    true = truth(frame, TOTAL)
    for result in runs_of(frame, TOTAL, 8):
        rows = answers(result, true)["total"]
        assert rows["value"].idxmax() == rows["true"].idxmax()
        assert (rows["value"] - rows["true"]).abs().max() < rows["true"].max()


@pytest.mark.parametrize(("light", "heavy"), [(10, 90), (90, 10)])
def test_a_sum_follows_heavy_users_whose_values_differ(light, heavy):
    rng = np.random.default_rng(0)
    frame = population(rng, np.r_[[80] * 300, rng.geometric(0.5, 14_700)], 30)
    frame["value"] = np.where(frame["user"] < 300, heavy, light)
    options = TOTAL | {"value": "value", "domain": range(30), "value_range": (0, 100), "nodes": 4}
    tables = [run(frame, seed=seed, **options).to_pandas() for seed in range(4)]
    mean = sum(table["sum"].sum() for table in tables) / sum(t["total"].sum() for t in tables)
    assert mean == pytest.approx(frame["value"].mean(), rel=0.2)


def test_noise_does_not_inflate_sums_near_the_low_end_of_a_generous_range():
    frame = people(15_000, 30)
    options = TOTAL | {"value": "value", "domain": range(30), "value_range": (0, 300_000)}
    sums = [run(frame, seed=s, nodes=4, **options).to_pandas()["sum"].sum() for s in range(12)]
    assert np.median(sums) < 2 * frame["value"].sum()  # the noise is some 3 times the signal


def test_a_group_that_is_lost_in_the_noise_has_frequencies_that_are_possible():
    frame = pandas.DataFrame({"user": range(6000), "item": np.arange(6000) % 30, "group": "a"})
    options = {"by": "group", "groups": ["a", "empty"], "domain": range(30), "nodes": 4}
    for seed in range(5):
        table = run(frame, seed=seed, **options).to_pandas()
        assert table.groupby("group")["frequency"].sum().max() < 1.5


def test_an_item_that_a_few_users_repeat_has_their_rows_in_its_interval():
    heavy = np.arange(15_000) < 26
    rng, one = np.random.default_rng(0), np.ones(len(heavy), int)
    frame = population(rng, one, 200, repeat=np.where(heavy, 256, 1))
    frame.loc[frame["user"] < heavy.sum(), "item"] = 150
    true = truth(frame, TOTAL)
    for result in runs_of(frame, TOTAL, 8):
        assert answers(result, true)["total"].loc["150"].pipe(lambda r: r.high >= 0.9 * r.true)
        assert 26 < result.info["hidden_heavy_users"] < 100
        assert "could hide in the noise" in str(result)


def test_a_level_that_barely_stands_out_raises_only_the_upper_end(monkeypatch):
    frame = people(6000, 30)
    usual = next(runs_of(frame, TOTAL, 1)).answer.columns
    monkeypatch.setattr("fedfreq.statistic.totalling._LENIENT", 0.01)
    doubted = next(runs_of(frame, TOTAL, 1)).answer.columns
    assert np.allclose(doubted["total"], usual["total"], rtol=0.2, atol=60)
    assert np.allclose(doubted["total_low"], usual["total_low"], atol=60)
    assert np.median(doubted["total_high"] / usual["total_high"]) > 10


def test_few_rows_of_an_item_are_counted_exactly_without_noise():
    frame = people(500, 40).groupby(["user", "item"]).head(4)
    table = run(frame, domain=range(40), value="none", **TOTAL, **EXACT).to_pandas()
    assert table.set_index("item")["total"].to_dict() == truth(frame, {})["total"].to_dict()


def test_quantiles_are_sharp_on_skewed_values_in_a_generous_range():
    values = np.random.default_rng(0).lognormal(np.log(93), 0.8, 50_000)
    options = LATENCY | {"item": "none", "user": "none", "nodes": 4, "seed": 2}
    result = run({"value": values}, **options)
    rows, true = result.quantiles().to_pandas(), np.quantile(values, (0.5, 0.95))
    assert np.allclose(rows["value"], true, rtol=0.01)
    assert ((rows["low"] <= true) & (true <= rows["high"]) & (rows["high"] < 1.1 * true)).all()
    (row,) = result.table().to_pylist()
    assert (row["mean"], row["sd"]) == pytest.approx((values.mean(), values.std()), rel=0.05)
    assert not result.info["pilot"]
    assert result.info["max_items"] == 1
    bars = result.histogram().to_pandas()
    shares = np.histogram(values, [*bars["from"], 60_000])[0] / len(values)
    assert bars["to"].tolist() == [*bars["from"][1:], 60_000]
    assert np.abs(bars["share"] - shares).max() < 0.002
    assert ((bars["low"] <= shares) & (shares <= bars["high"])).mean() > 0.85


@pytest.mark.parametrize("value_range", [(1, 5), (0, 100), (-1000, 1000)])
def test_quantiles_of_ratings_are_exact(value_range):
    rng = np.random.default_rng(0)
    value = rng.choice([1, 2, 3.5, 4, 5], 9000, p=[0.1, 0.1, 0.2, 0.3, 0.3])
    frame = {"item": np.arange(9000) % 3, "value": value}
    question = {"statistic": "distribution", "value_range": value_range}
    result = run(frame, domain=range(3), nodes=4, seed=0, **question)
    assert result.quantiles()["value"].to_pylist() == [1, 3.5, 4, 5, 5] * 3
    bars = result.histogram().to_pandas().query("share > 0")
    assert bars["from"].tolist() == [1, 2, 3.5, 4, 5] * 3


def test_each_user_weighs_the_same_in_a_distribution():
    user = np.append(np.arange(3000), np.zeros(30_000, int))
    frame = {"user": user, "value": np.where(user == 0, 50.0, np.where(user % 3, 7, np.nan))}
    result = run(frame, item="none", statistic="distribution", value_range=(0, 60), **EXACT)
    assert set(result.quantiles()["value"].to_pylist()) == {7}
    (row,) = result.table(with_truth=True).to_pylist()
    assert (row["mean"], row["sd"]) == pytest.approx((row["true_mean"], row["true_sd"]))
    assert row["mean"] == pytest.approx((2000 * 7 + 50) / 2001)
    assert result.info["missing_share"] == pytest.approx(999 / 3000)


def test_each_item_has_the_bins_of_its_own_range(tmp_path):
    (tmp_path / "labs.csv").write_text("item,low,high\ncreatinine,0,15\nsodium,100,180\n")
    frame = {"item": ["creatinine", "sodium"] * 50, "value": [0.9, 141, 20, 90] * 25}
    result = run(frame, domain=tmp_path / "labs.csv", statistic="distribution", **EXACT)
    found = result.quantiles().to_pandas().groupby("item")["value"].agg(["min", "max"])
    assert found.to_numpy().tolist() == [[0.9, 15], [100, 141]]
    assert result.info["clipped_share"] == 0.5


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.floats(-1e90, 1e90), st.floats(-90, 90), st.sampled_from(RESOLUTIONS))
def test_any_range_has_a_bounded_number_of_rising_edges(low, power, resolution):
    if (high := low + 10**power) > low:
        edges = resolution.edges(low, high)
        assert (edges[0], edges[-1]) == (low, high)
        assert (np.diff(edges) > 0).all()
        assert len(edges) < 4000


@pytest.mark.parametrize(
    ("name", "question"),
    [
        ("Tiny groups, of 6 to 12,000 users", BY),
        ("Tiny groups, of 6 to 12,000 users", LATENCY | BY),
        ("150 of 15,000 repeat one item 200 times", TOTAL | BY),
        ("150 of 15,000 have 100 rows", TOTAL | {"value_range": (0, 60_000)}),
    ],
)
def test_intervals_hold_with_heavy_users_and_tiny_groups(name, question):
    frame = HARD[name](np.random.default_rng(7))
    true = truth(frame, question)
    runs = [answers(result, true) for result in runs_of(frame, question, 3)]
    for column in runs[0].keys() - {"count"}:
        rows = pandas.concat(each[column] for each in runs).dropna(subset="true")
        assert rows.eval("low - 1e-9 <= true <= high + 1e-9").mean() >= 0.9, column


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--by age --groups a,b", "one column called 'age'"),
        ("--by group", "--groups a,b,c or --edges"),
        ("--groups a,b", "--by COLUMN"),
        ("--by group --edges 0,65,18", "rising order"),
        ("--by group --edges 0,x", "numbers between commas"),
        ("--by group --groups a,a", "'a' twice"),
        ("--by group --groups none.txt", "cannot read"),
        ("--by group --groups 1,2 --edges 0,1", "not both"),
        ("--by group --groups 1,2 --protocol privkv", "cannot serve --by"),
        ("--statistic total --protocol pckv", "cannot serve --statistic total"),
        ("--statistic total --estimator median", "its own estimator"),
        ("--statistic distribution --value none", "needs values"),
        ("--statistic distribution --quantiles 50", "above 0 and below 1"),
        ("--statistic total --target-error 0.1", "for plain frequencies"),
        ("--quantiles 0.5", "is for --statistic distribution"),
        ("--item none", "leave --domain unset"),
        ("--by group --groups many.txt", "groups x items is at most 5,000,000"),
        ("--statistic distribution --by group --edges 0,1,2,3,4,5,6,7,8,9", "groups x items"),
        ("--like nowhere", "no saved rounds"),
    ],
)
def test_a_question_that_cannot_be_asked_gets_one_line(fedfreq, tmp_path, line, words):
    people(20).to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / "items.txt").write_text("\n".join(map(str, range(10_000))))
    (tmp_path / "many.txt").write_text("\n".join(map(str, range(600))))
    status, _, err = fedfreq(f"run a.csv --domain items.txt --value-range 0 900 --out out {line}")
    assert (status, err.count("\n")) == (2, 1)
    assert words in err
    assert not (tmp_path / "out/rounds").exists()


def test_files_report_decode_and_resume(fedfreq, tmp_path):
    frame = people().assign(group=lambda rows: np.where(rows["group"] < 3, "=old", "<b>young"))
    frame.to_csv(tmp_path / "a.csv", index=False)
    line = "run a.csv --item none --by group --groups =old,<b>young --statistic distribution"
    status, out, _ = fedfreq(f"{line} --value-range 0 60000 --nodes 5 --out out")
    assert status == 0
    assert "Quantiles" in out
    for name, columns in {
        "quantiles": ["quantile", "value", "low", "high"],
        "histogram": ["from", "to", "share", "low", "high"],
    }.items():
        table = parquet.read_table(tmp_path / f"out/{name}.parquet")
        assert table.column_names == ["group", "item", *columns]
        assert table.equals(getattr(decode(tmp_path / "out"), name)())
        assert '"\'=old"' in (tmp_path / f"out/{name}.csv").read_text()
    names = parquet.read_table(tmp_path / "out/estimates.parquet").column_names
    assert {"group", "group_users", "sd"} <= set(names)
    assert not [name for name in names if name.startswith("true")]
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;b&gt;young" in page
    assert "<b>" not in page
    assert (tmp_path / "out/figures/histograms.png").exists()
    assert json.loads((tmp_path / "out/run.json").read_text())["private"]
    assert fedfreq(f"{line} --value-range 0 60000 --nodes 5 --out out --resume")[0] == 0
    assert fedfreq("decode out --estimator median")[0] == 2


@pytest.mark.parametrize(("ranges", "apart"), [("0,15", False), ("100,180", True)])
def test_items_with_different_ranges_do_not_share_an_axis(fedfreq, tmp_path, ranges, apart):
    (tmp_path / "labs.csv").write_text(f"item,low,high\na,0,15\nb,{ranges}\nnone,0,15\n")
    (tmp_path / "a.csv").write_text("item,value\n" + "a,1\nb,140\n" * 500)
    _, out, _ = fedfreq("run a.csv --domain labs.csv --nodes 5 --seed 1 --out out")
    assert (tmp_path / "out/figures/mean-by-item.png").exists() == apart
    above, below = out.split("Not detected")
    assert ("\nnone " in above, "\nnone " in below, "\na " in above) == (False, True, True)


def test_deployed_nodes_break_down_by_any_column_or_by_their_names(tmp_path):
    configs = enrolled(hospitals(tmp_path, 3, 2000))
    configs[2]["site"] = "south"
    by_site = FedFreq(CODES, by="site", groups=["n0", "south", "n2"], max_items=2, nodes=3)
    table = by_site.start(DeployedGrid(configs)).to_pandas()
    assert table.groupby("group", sort=False)["group_users"].first().tolist() == pytest.approx(
        [2000, 2000, 0], abs=150
    )
    question = {"statistic": "distribution", "value_range": (0, 9), "quantiles": [0.5]}
    bands = FedFreq(item="none", by="value", edges=[0, 3, 10], nodes=3, **question)
    assert bands.start(DeployedGrid(configs)).quantiles()["value"].to_pylist() == [1, 6]
    assert [round(entry.epsilon, 2) for entry in entries(tmp_path)] == [1, 1]


def test_nodes_without_the_column_decline_before_they_pay(tmp_path):
    with pytest.raises(RoundFailedError, match="no column for --by"):
        FedFreq(CODES, by="age", edges=[0, 9], nodes=3).start(DeployedGrid(hospitals(tmp_path, 3)))
    assert entries(tmp_path) == []


def test_the_servers_column_cannot_change_how_a_node_reads_its_table(tmp_path):
    (tmp_path / "a.csv").write_text("note\nuser,item,note\n1,a,x\n2,b,x\n")
    plain = to_users(read_table(tmp_path / "a.csv", lenient=True), Domain.of("ab"))[0]
    for column in ("user", "item", "note"):
        by = Breakdown(column, tuple("12abx"))
        table = read_table(tmp_path / "a.csv", Columns(by=by), lenient=True)
        users = to_users(table, replace(Domain.of("ab"), breakdown=by))[0]
        assert (users.key.tolist(), users.item.tolist()) == (
            plain.key.tolist(),
            plain.item.tolist(),
        )


def test_rows_without_ids_keep_their_pilot_coins_when_reordered():
    by, keys = Columns(user="none", by=Breakdown("sex", ("f", "m"))), []
    for sex in (["f", "m"], ["m", "f"]):
        table = read_table({"item": ["a", "a"], "sex": sex}, by, lenient=True)
        keys.append(dict(zip(table.group.tolist(), table.key.tolist(), strict=True)))
    assert keys[0] == keys[1]


def test_a_simulations_nodes_are_its_sites():
    result = run(
        people(), node_column="group", by="site", groups="0,1", value="none", epsilon="inf"
    )
    assert result.table()["group"].unique().to_pylist() == ["0", "1"]


def test_an_apps_simulated_nodes_are_its_sites():
    def rows(context):
        users = 100 * (context.node_config["partition-id"] + 1)
        return {"user": range(users), "item": ["a"] * users}

    strategy = FedFreq(["a"], by="site", groups=[0, 2], epsilon="inf")
    result = strategy.start(LocalGrid(attach(ClientApp(), rows), 3))
    assert result.table()["count"].to_pylist() == [100, 300]


def test_a_domain_keeps_its_question_on_the_way_to_a_node():
    by = Breakdown("age", edges=(0, 1.5))
    sent = replace(Domain.of("ab", (0, 1)), statistic="total", breakdown=by)
    assert Domain.from_bytes(sent.as_bytes).breakdown == by
    assert sent.digest != Domain.of("ab", (0, 1)).digest
    with pytest.raises(InputError, match="only --statistic distribution"):
        run({"item": ["a"]}, **EXACT).quantiles()
