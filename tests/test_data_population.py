import pickle

import numpy as np
import pytest
from scipy import stats

from fedfreq.data import builtin
from fedfreq.data.domains import read_domain
from fedfreq.errors import InputError
from fedfreq.options import Options
from fedfreq.randomness import generator
from fedfreq.simulation.datasets import load_dataset
from fedfreq.simulation.evaluation import Truth
from fedfreq.simulation.population import Population
from fedfreq.simulation.sampling import draw

RATINGS = {"user": [1, 1, 1, 2, 3], "item": list("cbaab"), "value": [0, 10, 5, 10, None]}


def load(data, **options):
    return load_dataset(data, Options(**options), generator(0))


def split(data, seed=0, **options):
    return Population.split(load(data, **options), options.get("nodes"), generator(seed))


def truth_at(population, nodes, bound=None):
    return Truth.of([population.users_of(nodes)], len(population.domain), bound)


def everyone(population):
    return truth_at(population, np.arange(population.nodes))


def test_names():
    dataset = load("names")
    assert (dataset.users.total, len(dataset.domain)) == (15_000, 97_310)
    assert dataset.public_domain
    assert dataset.single_item
    assert dataset.domain.items == read_domain("names").items == tuple(sorted(dataset.domain.items))
    frequency = everyone(split("names", users=200_000)).frequency
    james = frequency[dataset.domain.items.index("James")]
    assert james == pytest.approx(5_173_828 / 348_120_517, rel=0.06)


def test_the_synthetic_shapes():
    assert builtin.shape("gaussian", 10)[0][[4, 6]] == pytest.approx([1, np.exp(-0.5)])
    assert builtin.shape("power-law", 10)[0][[0, 2]] == pytest.approx([1, 2**-1.1])
    assert builtin.shape("linear", 4)[1].tolist() == [-0.5, 0, 0.5, 1]


@pytest.mark.parametrize("name", builtin.SYNTHETIC)
def test_synthetic_users_follow_their_shape(name):
    population = split(name, users=60_000, keys=10)
    truth, users = everyone(population), population.users
    frequency, mean = builtin.shape(name, 10)
    np.testing.assert_allclose(truth.frequency, frequency, atol=0.008)
    np.testing.assert_allclose(truth.mean, mean, atol=0.012)
    assert users.sizes.var() == pytest.approx(np.sum(frequency * (1 - frequency)), rel=0.03)
    assert (np.diff(users.owner * 10 + users.item) > 0).all()
    assert np.abs(users.value).max() <= 1
    assert users.value[users.item == 2].std() > 0.1


def test_built_in_data_through_another_domain(tmp_path):
    (tmp_path / "d.txt").write_text("4\nabsent\n")
    truth = everyone(split("linear", users=50, keys=4, domain=tmp_path / "d.txt"))
    assert (truth.frequency.tolist(), truth.mean[0]) == ([1, 0], 1)
    assert not load("linear", users=5, value="none").domain.has_values


@pytest.mark.parametrize("scale", [1, 10**10])
def test_draws_are_without_replacement(scale):
    count, rng = np.array([3, 0, 5, 4]) * scale, generator(1)
    draws = np.array([draw(count, 6, rng) for _ in range(2000)])
    assert (draws.sum(axis=1) == 6).all()
    assert (draws <= count).all()
    distribution = stats.hypergeom(12, 3, 6) if scale == 1 else stats.binom(6, 0.25)
    expected = np.append(distribution.pmf([0, 1, 2]), distribution.sf(2)) * 2000
    assert stats.chisquare(np.bincount(draws[:, 0].clip(max=3)), expected).pvalue > 0.001


def test_truth_and_the_cap():
    dataset = load(RATINGS, value_range=(0, 10))
    assert (dataset.domain.items, dataset.public_domain) == (("a", "b", "c"), False)
    population = Population.split(dataset, 5, generator(0))
    truth = everyone(population)
    assert (truth.users, truth.mean.tolist()) == (3, [0.5, 1, -1])
    assert truth.frequency == pytest.approx([2 / 3, 2 / 3, 1 / 3])  # one b has no value
    assert truth_at(population, np.arange(5), 1).pairs_left_out == 0.4
    empty = np.flatnonzero(population.node_sizes == 0)
    assert (len(empty), truth_at(population, empty, 1).pairs_left_out) == (2, 0)
    assert np.isnan(truth_at(population, empty).mean).all()
    assert truth_at(population, empty[:0]).users == 0


@pytest.mark.parametrize("scale", [1, 1_000_000])
def test_counted_users_are_dealt_at_random_and_none_is_lost(scale):
    count = np.array([600, 300, 101]) * scale // (1 if scale == 1 else 2)
    population = split({"item": list("abc"), "count": count}, nodes=7)
    assert np.ptp(population.node_sizes) <= 1
    assert population.largest_node == -(-count.sum() // 7)
    held = np.array([truth_at(population, [node]).frequency for node in range(7)])
    held = np.rint(held * population.node_sizes[:, None])
    assert held.sum(axis=0).tolist() == count.tolist()
    assert 0.001 < stats.chi2_contingency(held).pvalue < 0.999
    assert len(set(population.users.key)) == len(population.users) <= 1001


def test_the_split_follows_the_generator():
    data = {"item": np.arange(300)}
    first, again, other = (split(data, seed, nodes=300) for seed in (1, 1, 2))
    assert (first.node_sizes == 1).all()
    assert sorted(first.users.item) == list(range(300))
    assert first.users.item.tolist() == again.users.item.tolist() != other.users.item.tolist()
    assert (split(data).nodes, split(data, users=40).nodes) == (100, 40)
    assert len(set(load(data, users=290).users.item)) == 290


@pytest.mark.parametrize("nodes", [range(10, 15), slice(10, 15), range(3, 100, 20)])
def test_a_part_ships_only_its_nodes(nodes):
    population = split("linear", users=2000, keys=10)
    shipped = pickle.dumps(population.part(nodes))
    assert len(shipped) < len(pickle.dumps(population)) / 10
    part = pickle.loads(shipped)
    assert len(part.span) == 5
    for node in part.span:
        assert part.users_at(node).value.tolist() == population.users_at(node).value.tolist()
    with pytest.raises(ValueError, match="not in range"):
        part.users_at(0)


def test_nodes_and_rounds_from_columns():
    data = {
        "item": list("aabbb"),
        "site": ["s10", "s2", "s2", "s2", "s2"],
        "day": [9, 9, 9, 10, 10],
    }
    by_node = split(data, user="none", node_column="site")
    assert (by_node.node_sizes.tolist(), by_node.round_of) == ([4, 1], None)
    both = split(data, node_column="site", round_column="day")
    assert both.round_of.tolist() == [0, 0, 1]  # day 9 comes before day 10
    assert both.node_sizes.tolist() == [2, 1, 2]
    assert split(data, user="none", node_column="site", users=1).nodes == 1


@pytest.mark.parametrize("scale", [1, 1_000_000])
def test_each_round_has_its_own_nodes(scale):
    data = {"item": list("abc"), "count": np.array([1, 40, 160]) * scale, "day": [3, 1, 2]}
    population = split(data, round_column="day", nodes=53)
    assert np.bincount(population.round_of).tolist() == [10, 40, 3]
    for round_, item in enumerate([1, 2, 0]):
        truth = truth_at(population, np.flatnonzero(population.round_of == round_))
        assert (truth.users, truth.frequency[item]) == (data["count"][item], 1)


def test_a_file_is_read_again_only_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "names").write_text("item\na\n")
    assert load("./names") is load("./names")
    assert len(load("names").domain) > 1
    (tmp_path / "names").write_text("item\nb\nc\n")
    assert load("./names").domain.items == ("b", "c")


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (RATINGS, {}, "--value-range.*--value none"),
        (RATINGS, {"value": "none", "users": 4}, "has 3"),
        ({"item": ["a"]}, {"value_range": (0, 1)}, "--value"),
        ({"item": ["a"], "count": [2 * 10**9]}, {}, "--users"),
        ({"item": ["a", "b"], "day": [1, 2]}, {"round_column": "day", "nodes": 1}, "2 rounds"),
        ({"item": ["a"], "value": [1, 2]}, {}, "length"),
        ([1, 2], {}, "not list"),
        ("nmaes", {}, "no file.*names"),
        ("names", {"keys": 3}, "--keys"),
        ("names", {"node_column": "x"}, "--node-column"),
        ("linear", {"users": 10**9}, "lower --users"),
    ],
)
def test_errors_name_the_option(data, options, message):
    with pytest.raises(InputError, match=message):
        split(data, **options)
