"""The frequency oracles: their privacy, their variance, their estimators and their bytes."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import ClassVar

import numpy as np
import pytest
from scipy import stats

from fedfreq import Domain, Option, Oracle, RoundSum, Users, check_protocol
from fedfreq.errors import InputError, MalformedError
from fedfreq.protocols.base import MAX_CELLS
from fedfreq.protocols.oracles import modular, subsets
from fedfreq.protocols.oracles.direct import GRR, OUE, SUE, Subset
from fedfreq.protocols.oracles.geometric import PGR, Hadamard
from fedfreq.protocols.oracles.hashed import CMS, OLH
from fedfreq.simulation.datasets import Listed
from fedfreq.summation import Cohort, PlainSum, plain_reply, traffic
from fedfreq_simulations import plan, run, shortcut

NAMES = ["grr", "sue", "oue", "olh", "subset", "hadamard", "pgr", "cms"]
RARE = 1e-4


def plain_kinds(items, epsilon):
    return [kind(items, epsilon) for kind in (GRR, SUE, OUE, OLH, Subset, Hadamard, PGR)]


def every(items, epsilon):
    return [*plain_kinds(items, epsilon), OLH(items, epsilon, True), CMS(items, epsilon, 7, 64, 16)]


def named(oracle):
    return type(oracle).__name__ + "-compact" * getattr(oracle, "compact", False)


def channel(oracle):
    """Every report as a tally, and (inputs, reports) their chances by the oracle's definition."""
    odds, size, (p, q) = math.exp(oracle.epsilon), oracle.size, oracle.chances()
    if isinstance(oracle, CMS):
        p, q = math.sqrt(odds) / (math.sqrt(odds) + 1), 1 / (math.sqrt(odds) + 1)
        rows = list(product(range(oracle.hashes), *[(0, 1)] * oracle.buckets))
        reports = np.array([oracle.counted(np.array([row])) for row in rows])
        ones = np.array([sum(row[1:]) for row in rows])
        noise = q**ones * (1 - q) ** (oracle.buckets - ones) / oracle.hashes
    elif oracle.named:
        cells = np.array(list(combinations(range(oracle.width), oracle.named)))
        reports = np.zeros((len(cells), oracle.width), int)
        np.put_along_axis(reports, cells, 1, axis=1)
    else:
        reports = np.array(list(product((0, 1), repeat=size)))
        noise = np.where(reports, q, 1 - q).prod(axis=1)
    support = np.array([oracle.support(report) for report in reports]).T
    if oracle.named:
        chance = 1 + (odds - 1) * support
        return reports, support, chance / chance.sum(axis=1, keepdims=True)
    return reports, support, noise * np.where(support, p / q, (1 - p) / (1 - q))


def fits(seen, chances):
    return stats.chisquare(seen, chances * np.sum(seen)).pvalue > RARE


SMALL = [*every(5, 0.9)[:-1], CMS(5, 0.9, 7, 3, 4), PGR(11, 0.7), Subset(3, 3.0)]


@pytest.mark.parametrize("oracle", SMALL, ids=named)
def test_epsilon_and_chances_by_enumeration(oracle):
    reports, support, chance = channel(oracle)
    np.testing.assert_allclose(chance.sum(axis=1), 1)
    worst = np.log(chance.max(axis=0) / chance.min(axis=0)).max()
    assert worst == pytest.approx(oracle.cost(0, "replace").epsilon, abs=1e-9)
    if not oracle.crosstalk:
        p, q = oracle.chances()
        np.testing.assert_allclose(chance @ support.T, q + (p - q) * np.eye(oracle.size))

    rng, draws = np.random.default_rng(0), 40_000
    index = {report.tobytes(): at for at, report in enumerate(reports.astype(int))}
    for item in (0, 2, oracle.size - 1):
        drawn = oracle.randomise(np.full(draws, item), rng).reshape(draws, -1)
        code = drawn @ (int(drawn.max()) + 1) ** np.arange(drawn.shape[1])
        _, first, counts = np.unique(code, return_index=True, return_counts=True)
        seen = np.zeros(len(reports))
        for kind, count in zip(drawn[first], counts, strict=True):
            seen[index[oracle.counted(kind[None]).astype(int).tobytes()]] += count
        assert fits(seen, chance[item])


@pytest.mark.parametrize(
    "oracle", [OUE(2, 1.0), SUE(2, 1.0), Subset(4, 0.5), CMS(2, 1.0, 7, 2, 2)], ids=named
)
def test_a_sum_that_is_drawn_at_once_has_the_distribution_of_single_reports(oracle, monkeypatch):
    monkeypatch.setattr(subsets, "_SWEEP_COST", 0)
    items, (reports, _, chance) = np.array([0, 0, 2][isinstance(oracle, CMS) :]), channel(oracle)
    exact = Counter()
    for each in product(range(len(reports)), repeat=len(items)):
        exact[tuple(reports[list(each)].sum(axis=0))] += chance[items, each].prod()
    rng = np.random.default_rng(0)
    seen = Counter(tuple(oracle.tally(items, rng)) for _ in range(2000))
    assert seen.keys() <= exact.keys()
    common = [total for total in exact if exact[total] > 0.004]
    counts, chances = [seen[total] for total in common], [exact[total] for total in common]
    assert fits([*counts, 2000 - sum(counts)], np.array([*chances, 1 - sum(chances)]))


def published_chances(oracle):
    odds, size = math.exp(oracle.epsilon), oracle.size
    if isinstance(oracle, PGR):
        prime, dimension = oracle.space
        every, plane, shared = ((prime ** (dimension - j) - 1) / (prime - 1) for j in range(3))
        total = (odds - 1) * plane + every
        return odds * plane / total, ((odds - 1) * shared + plane) / total
    buckets, weight, root = round(odds) + 1, round(size / (odds + 1)), math.sqrt(odds)
    chosen = weight * odds / (weight * odds + size - weight)
    return {
        GRR: (odds / (odds + size - 1), 1 / (odds + size - 1)),
        SUE: (root / (root + 1), 1 / (root + 1)),
        OUE: (0.5, 1 / (odds + 1)),
        OLH: (odds / (odds + buckets - 1), 1 / buckets),
        Subset: (chosen, (weight - chosen) / (size - 1)),
        Hadamard: (odds / (odds + 1), 0.5),
        CMS: (root / (root + 1), (1 + (root - 1) / 16) / (root + 1)),
    }[type(oracle)]


def unbiased_counts(oracle, items, rng):
    total = np.append(len(items), oracle.tally(items, rng))
    return oracle.inputs(total).frequency() * len(items)


@pytest.mark.parametrize("oracle", [*every(200, 1.0), *every(200, 3.0)], ids=named)
def test_variance_matches_the_formula(oracle):
    rng, (p, q) = np.random.default_rng(0), published_chances(oracle)
    items = np.minimum(rng.zipf(1.3, 1000), 200) - 1
    held = np.bincount(items, minlength=oracle.size)
    variance = (len(items) * q * (1 - q) + held * (p - q) * (1 - p - q)) / (p - q) ** 2
    variance += oracle.crosstalk * (held @ held - held**2)
    runs = [replace(oracle, salt=salt) if oracle.crosstalk else oracle for salt in range(60)]
    scores = np.array([unbiased_counts(each, items, rng) - held for each in runs]) / variance**0.5
    assert np.mean(scores**2) == pytest.approx(1, abs=0.045)
    assert np.abs(scores.mean(axis=0)).max() < 4.5 / math.sqrt(len(runs))


@pytest.mark.parametrize(("kind", "reference"), [(Subset, 26.2), (PGR, 27.8), (OUE, 28.4)])
def test_reference_errors(kind, reference):
    """From minilek/private_frequency_oracles: 1,000 users with the same one of 1,024 items."""
    oracle, rng = kind(1023, 5.0), np.random.default_rng(0)
    held = np.append(1000, np.zeros(1023))
    errors = [unbiased_counts(oracle, np.zeros(1000, int), rng) - held for _ in range(200)]
    assert np.mean(np.square(errors)) == pytest.approx(reference, rel=0.025)


@pytest.mark.parametrize(("prime", "dimension"), [(2, 2), (7, 2), (2, 9), (3, 5), (13, 3)])
def test_any_two_hyperplanes_meet_alike(prime, dimension):
    every, plane, shared = ((prime ** (dimension - j) - 1) // (prime - 1) for j in range(3))
    points = modular.hyperplane(prime, dimension)
    differences = np.bincount((points[:, None] - points).ravel() % every, minlength=every)
    assert differences.tolist() == [plane] + [shared] * (every - 1)


@pytest.mark.parametrize(("size", "weight"), [(50, 5), (50, 40), (2000, 600)])
def test_subsets_are_uniform(size, weight):
    drawn = subsets.subsets(400, size, weight, np.random.default_rng(0))
    assert (np.diff(np.sort(drawn)) > 0).all()
    share, seen = weight / size, np.bincount(drawn.ravel(), minlength=size)
    assert np.mean((seen - 400 * share) ** 2) == pytest.approx(400 * share * (1 - share), rel=0.5)


def test_nodes_and_saved_rounds_keep_the_same_tables():
    assert modular.hyperplane(3, 3).tolist() == [1, 2, 4, 10]
    assert CMS(3, 1.0, 7, 2, 256)._every(np.arange(3)).tolist() == [[36, 176, 201], [1, 200, 169]]


@pytest.mark.parametrize("name", NAMES)
def test_the_contract_holds(name):
    check_protocol(name)


@pytest.mark.parametrize(
    "oracle", [*every(1, 1e-3), *plain_kinds(2, 50.0), CMS(2, 50.0)], ids=named
)
def test_extreme_settings_are_answered(oracle):
    users, domain = Users.one_item_each(np.zeros(300, int)), Domain.of(range(oracle.domain_size))
    total = oracle.encode(users, domain, np.random.default_rng(0))
    for estimator in oracle.estimators().values():
        found = estimator([RoundSum(oracle, 0, total)], domain)
        assert 0 <= found.low[0] <= found.frequency[0].clip(0, 1) <= found.high[0] <= 1
        assert found.high[0] > 0.9
        assert estimator([RoundSum(oracle, 0, 0 * total)], domain).users == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: GRR(10, 0.0),
        lambda: OUE(10, math.nan),
        lambda: OUE(10, 1.0, bound=2),
        lambda: OUE(10, 1.0, bound=11, single=False),
        lambda: OUE(10, 1.0, side_share=0.5),
        lambda: OLH(10, 20.0, True),
        lambda: OLH(5_000_000, 1.0, True),
        lambda: CMS(10, 1.0, 0, 10**6, 10**6),
        lambda: CMS(10, 1.0, 0, 4, 1),
    ],
)
def test_fields_that_a_lying_server_might_send_are_refused(make):
    with pytest.raises(ValueError, match=r"oracle|bound|hash"):
        make()


@pytest.mark.parametrize("epsilon", [0.001, 4, 9, math.inf])
def test_the_largest_domain_fits(epsilon):
    assert all(kind(5_000_000, epsilon).length <= MAX_CELLS for kind in (PGR, Hadamard))


def listed(table, items, **options):
    options = {"nodes": 1, "aggregation": "plain", "seed": 0} | options
    return shortcut.run(Listed(table, range(items)), **options)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("epsilon", [1, 6])
def test_intervals_cover_and_detections_are_true(name, epsilon):
    item = np.random.default_rng(0).zipf(1.2, 50_000) % 600
    truth = np.bincount(item, minlength=1000) / len(item)
    errors = {}
    for estimator in ("unbiased", "norm-sub", "bayes"):
        options = {"protocol": name, "epsilon": epsilon, "estimator": estimator}
        found = listed({"item": item}, 1000, **options).estimate
        covered = (found.low <= truth) & (truth <= found.high)
        assert covered.mean() > 0.95
        assert covered[np.argsort(-found.frequency)[:50]].mean() >= 0.9
        assert np.sum(truth[found.detected] == 0) <= 0.05 * found.detected.sum() + 1
        assert found.detected[1] or (name, epsilon) == ("grr", 1)
        errors[estimator] = np.mean((found.frequency - truth) ** 2)
    assert errors["bayes"] < errors["norm-sub"] < errors["unbiased"]


def test_norm_sub_shifts_the_positive_counts_to_the_known_sum():
    oracle = GRR(3, math.log(5))  # p is 5/8 and q is 1/8
    sums = [RoundSum(oracle, 0, np.array([80, 45, 25, 5, 5]))]
    estimators, domain = oracle.estimators(), Domain.of("abc")
    np.testing.assert_allclose(80 * estimators["unbiased"](sums, domain).frequency, [70, 30, -10])
    np.testing.assert_allclose(80 * estimators["norm-sub"](sums, domain).frequency, [60, 20, 0])


@pytest.mark.parametrize("bound", [None, 1, 4, 40])
@pytest.mark.parametrize("name", ["oue", "pgr"])
def test_heavy_users_and_users_without_items_keep_intervals_honest(name, bound):
    """A tenth hold the same 30 items, half hold item 0, and the rest hold nothing on the list."""
    users = 40_000
    user = np.append(np.repeat(np.arange(4000), 30), np.arange(4000, users))
    item = np.concatenate([np.tile(np.arange(1, 31), 4000), [0] * 20_000, [99] * 16_000])
    truth = np.bincount(item)[:40] / users
    result = listed({"user": user, "item": item}, 40, protocol=name, epsilon=4, max_items=bound)
    found = result.estimate
    assert result.info["pilot"] == (bound is None)
    assert np.mean((found.low <= truth) & (truth <= found.high)) >= 0.9
    assert (found.high - found.low).max() < 0.35  # a bound of 40 alone gives a deviation of 0.07
    assert any("outside the domain" in warning for warning in result.info["warnings"])


def test_a_wrong_list_is_blamed_and_not_the_noise():
    (warning,) = listed({"item": ["x"] * 3000 + ["0"]}, 50, protocol="oue").estimate.warnings
    assert "outside the domain" in warning


@pytest.mark.parametrize("oracle", [*every(499, 1.0), *every(499, 4.0), GRR(2, 1.0)], ids=named)
def test_plain_replies_sum_exactly_and_have_the_size_that_is_accounted(oracle):
    sizes, rng = [0, 1, 1, 2, 3, 5, 9, 40, 700], np.random.default_rng(0)
    cohort, layout = Cohort.unmasked(len(sizes)), oracle.layout(1000, 1.0)
    server, expected = PlainSum(cohort, layout, b""), 0
    for node, size in enumerate(sizes):
        items = rng.integers(oracle.size, size=size)
        expected += (vector := np.append(size, oracle.tally(items, rng)))
        reply = plain_reply(b"", b"", cohort, layout, b"", vector.copy)[1]
        assert len(reply) == traffic(cohort, layout, False, size).upload
        assert size != 1 or len(reply) == math.ceil(oracle.report_bits / 8)
        server.receive(node, reply)
    server.advance()
    np.testing.assert_array_equal(oracle.unwrapped(server.total, layout, 1.0), expected)


def test_reports_have_their_true_sizes():
    bits = [oracle.report_bits for oracle in every(499, 4.0)]
    assert bits == [9, 500, 500, 500, 69, 9, 12, 16, 22]
    assert math.log2(math.comb(500, 9)) == pytest.approx(62, abs=1)


@pytest.mark.parametrize(
    "oracle", [GRR(499, 1.0), Subset(499, 4.0), CMS(9, 1.0, 0, 5, 9)], ids=named
)
def test_any_bytes_are_refused_or_are_well_formed_reports(oracle):
    layout, rng, refused = oracle.layout(1000, 1.0), np.random.default_rng(0), 0
    for length in rng.integers(1, 20, 300):
        server = PlainSum(Cohort.unmasked(1), layout, b"")
        try:
            server.receive(0, rng.bytes(length))
        except MalformedError:
            refused += 1
            continue
        server.advance()
        assert not any("add up" in each for each in oracle.violations(server.total, 1.0, 1e-9))
    assert refused > 100


def test_a_vector_that_no_reports_make_is_sent_whole():
    layout, cohort = GRR(499, 1.0).layout(1000, 1.0), Cohort.unmasked(1)
    server, vector = PlainSum(cohort, layout, b""), np.append(1, np.ones(500, int))
    server.receive(0, plain_reply(b"", b"", cohort, layout, b"", vector.copy)[1])
    server.advance()
    np.testing.assert_array_equal(server.total, vector)


@pytest.mark.parametrize(("aggregation", "bits"), [("plain", 14), ("secure", 21)])
def test_local_hashing_is_compact_only_without_masks(aggregation, bits):
    table = {"item": np.arange(4000) % 20}
    info = run(table, protocol="olh", epsilon=3, nodes=4, aggregation=aggregation).info
    assert info["report_bits"] == bits
    assert info["simulation"]["error"]["max_error"] < 0.05


@dataclass(frozen=True)
class Shifted(Oracle):
    """Randomised response whose cells are not the inputs, as a user might write it."""

    options: ClassVar = Oracle.options | {"shift": Option(int, 1, "Added to each input.", low=0)}

    shift: int = 1

    def chances(self):
        return self.odds / (self.odds + self.size - 1), 1 / (self.odds + self.size - 1)

    def randomise(self, items, rng):
        other = rng.integers(1, self.size, len(items)) * (
            rng.random(len(items)) > self.chances()[0]
        )
        return (items + other + self.shift) % self.size

    def support(self, tally):
        return np.roll(tally, -self.shift).astype(float)


class Counting(OUE):
    tally = Oracle.tally
    named = Oracle.named

    def randomise(self, items, rng):
        return super().randomise(items, rng).astype(int)


class Unfinished(Oracle):
    def chances(self):
        return 0.7, 0.3


@pytest.mark.parametrize(("name", "words"), [("Counting", "booleans"), ("Unfinished", "randomise")])
def test_a_mistake_in_an_oracle_is_named(name, words):
    with pytest.raises(InputError, match=words):
        run({"item": list("abc") * 10}, domain=list("abc"), nodes=3, protocol=f"{__name__}:{name}")


def test_an_oracle_from_outside_gets_all_the_rest():
    name, table = f"{__name__}:Shifted", {"item": np.arange(3000) % 3}
    check_protocol(name, shift=2)
    result = listed(table, 499, protocol=name, shift=2, epsilon=5, nodes=3000)
    assert (result.info["report_bits"], result.info["upload_bytes_per_node"]) == (9, 13)
    assert np.flatnonzero(result.estimate.detected).tolist()[:3] == [0, 1, 2]
    assert np.abs(result.estimate.frequency[:3] - 1 / 3).max() < 0.06
    oracle, rng = Shifted(9, 2.0, 3), np.random.default_rng(0)
    forged = oracle.maximal_reports(50, np.array([4]), Domain.of(range(9)), rng)
    assert oracle.counts(forged).present[4] == 50
    assert plan(users=9000, domain_size=20, protocol=name).best.shape == "5 bits a user"
