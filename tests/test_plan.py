"""`fedfreq plan`, held against runs."""

import shlex

import numpy as np
import pyarrow as pa
import pytest
from typer.testing import CliRunner

from fedfreq.errors import InputError
from fedfreq_simulations import plan, run, shortcut
from fedfreq_simulations.cli import app

LAW = {"users": 20_000, "domain_size": 3000, "nodes": 60}


def zipf_table(items=3000):
    rank = np.arange(1, items + 1)
    return pa.table({"item": rank, "count": 10**7 // rank})


def check(choices, data, users):
    for choice in choices:
        options = choice.options | {"users": users}
        infos = [shortcut.run(data, **options, seed=seed).info for seed in range(5)]
        error = np.median([info["simulation"]["error"]["max_error"] for info in infos])
        assert 1 / 1.5 < error / choice.max_error < 1.5, choice
        assert infos[0]["upload_bytes_per_node"] == pytest.approx(choice.upload_bytes, rel=0.02)
        assert (infos[0]["trust"], infos[0]["pilot"]) == (choice.trust, False)


def test_predictions_for_an_assumed_law():
    choices = plan(**LAW, epsilon=2, cohort_size=30, max_upload=4000).choices
    assert [each.trust for each in choices] == ["distributed", "central", *["local"] * 9]
    assert "cms" not in [each.protocol for each in choices]  # its 333 reports a node are too long
    check(choices, zipf_table(), LAW["users"])


def test_predictions_for_a_sample_with_values_and_several_items_a_user():
    choices = plan("linear", keys=30, users=10_000, nodes=4, epsilon=2).choices
    assert choices[0].shape == "one cell an item"
    check(choices, "linear", 10_000)


def test_limits_are_kept_and_cost_accuracy():
    free = plan(**LAW)
    tight = plan(**LAW, cohort_size=10, max_upload=1500)
    assert free.best.options["rounds"] == 1
    assert tight.best.max_error > free.best.max_error
    for choice in tight.choices:
        assert choice.upload_bytes <= 1500
        assert choice.options["rounds"] >= 6


def test_short_bytes_are_made_up_for_by_rounds():
    given = {"users": 10**6, "domain_size": 10**5, "nodes": 600, "epsilon": 4, "max_upload": 4500}
    best, single = plan(**given).best, plan(**given, rounds=1).best
    assert best.options["rounds"] > 1
    assert best.max_error < single.max_error / 1.5


def test_a_local_protocol_is_recommended_where_no_secure_sum_fits():
    assert plan(**LAW | {"nodes": 2}).best.trust == "local"
    assert plan(users=50_000, domain_size=20, max_upload=50).best.trust == "local"


@pytest.mark.parametrize(("items", "epsilon", "best"), [(3, 3, {"grr"}), (1000, 4, {"pgr", "olh"})])
def test_the_oracle_with_the_least_error_and_few_bytes_is_chosen(items, epsilon, best):
    found = plan(users=50_000, domain_size=items, epsilon=epsilon, local=True)
    assert {each.trust for each in found.choices} == {"local"}
    assert found.best.protocol in best
    assert found.best.upload_bytes <= 13


def test_oracles_are_left_out_where_means_are_wanted():
    found = plan(**LAW, values=True, local=True)
    assert {each.protocol for each in found.choices} == {"privkv", "pckv"}


def test_predictions_for_oracles_with_several_items_a_user():
    given = {"users": 30_000, "epsilon": 4, "nodes": 3, "keys": 10, "protocol": "oue"}
    check(plan("power-law", **given).choices, "power-law", 30_000)


def test_without_a_list_the_plan_is_for_discovery(tmp_path):
    (path := tmp_path / "words.csv").write_text("item\n" + "rose\ntulip\n" * 500)
    found = plan(path, nodes=3)
    for each in (found, plan(users=5000, nodes=3), plan(**LAW, domain="discover")):
        assert {choice.protocol for choice in each.choices} == {"discovery"}
        assert "finds words from" in str(each)
        assert "LIST" not in each.command()
    result = run(path, **found.best.options)
    assert result.info["upload_bytes_per_node"] == pytest.approx(found.best.upload_bytes, rel=0.02)
    assert sorted(result.estimate.items) == ["rose", "tulip"]
    assert "--domain LIST" in plan(path, nodes=3, domain_size=50).command()


def test_without_noise_only_masked_sums_are_offered():
    assert [each.protocol for each in plan(**LAW, epsilon="inf").choices] == ["sketch"]


def test_a_target_saves_bytes_or_is_said_to_be_missed():
    loose = plan(**LAW, target_error=0.01).best
    assert loose.max_error < 0.01
    assert loose.upload_bytes < plan(**LAW).best.upload_bytes
    assert "may miss --target-error" in str(plan(**LAW, target_error=1e-5))


def test_the_printed_command_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my labs.csv").write_text("item,value\n" + "a,1\nb,2\n" * 500)
    words = ["plan", "my labs.csv", "--value-range", "0", "5", "--nodes", "3", "--domain", "data"]
    printed = CliRunner().invoke(app, words, catch_exceptions=False).output
    command = shlex.split(printed.split("Recommended: 1. ")[1].splitlines()[0])
    assert CliRunner().invoke(app, command[1:], catch_exceptions=False).exit_code == 0
    assert (tmp_path / "DIR" / "estimates.csv").exists()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"users": 100, "protocol": "pckv"}, "give --users and --domain-size"),
        ({"domain_size": 100}, "give --users"),
        (LAW | {"local": True, "protocol": "sketch"}, "--local is for"),
        ({"users": 100, "local": True, "domain": "discover"}, "need a list"),
        (LAW | {"zipf": float("nan")}, "--zipf must be a number"),
        (LAW | {"domain_size": 10**9}, "--domain-size must be"),
        (LAW | {"items_per_user": 0.5}, "--items-per-user must be"),
        (LAW | {"max_upload": 3}, "raise --max-upload"),
        (LAW | {"node_users": 2}, "cannot hold"),
        (LAW | {"rounds": 2, "cohort_size": 5}, "cannot ask 60 nodes"),
        (LAW | {"dropout": 0.1}, "--dropout is not an input"),
        (LAW | {"protocol": "pckv", "width": 100}, "--width is for --protocol sketch"),
        (LAW | {"item": "code"}, "--item needs a sample"),
        (LAW | {"domain": "codes.txt"}, "--domain needs a sample"),
        ({"users": 10**8, "domain_size": 10}, "give --nodes or --node-users"),
        ({"sample": "names", "zipf": 1}, "takes the place of"),
        ({"sample": "names", "domain_size": 10}, "under the sample's"),
    ],
)
def test_bad_input(given, message):
    with pytest.raises(InputError, match=message):
        plan(**given)


def test_planned_cells_leave_room_for_central_noise():
    found = plan("names", users=900, nodes=3, epsilon=0.05)
    (central,) = [choice for choice in found.choices if choice.trust == "central"]
    assert run("names", **central.options).info["upload_bytes_per_node"] == central.upload_bytes
