"""The Strategy under Flower's own loop, other releases, and other aggregators."""

import pytest
from fleets import CODES, DeployedGrid, entries, hospitals, true_frequencies
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, RecordDict
from flwr.serverapp.strategy import Strategy

from fedfreq.errors import InputError, RoundFailedError
from fedfreq.messages import QUERY, WIRE_VERSION, unwrap
from fedfreq.options import COMMON
from fedfreq.privacy.guarantee import Guarantee
from fedfreq.summation import AGGREGATORS, Aggregator, PlainSum, aggregators, plain_reply
from fedfreq_simulations import plan, run, write_report
from fedfreq_strategies import FedFreq, secure_sum

EXACT = {"nodes": 4, "max_items": 2, "epsilon": "inf"}


@pytest.fixture
def grid(tmp_path):
    return DeployedGrid(hospitals(tmp_path, patients=40, allow_noiseless=True))


def test_flowers_own_loop_drives_a_query_to_its_end(grid, tmp_path):
    strategy = FedFreq(CODES, **EXACT)
    history = Strategy.start(strategy, grid, ArrayRecord(), num_rounds=7)
    finished = [metrics["finished"] for metrics in history.train_metrics_clientapp.values()]
    assert finished == [0, 0, 0, 1, 1, 1, 1]
    assert strategy.result().estimate.frequency == pytest.approx(true_frequencies())
    assert len(entries(tmp_path)) == 1


def test_a_loop_that_is_too_short_can_be_continued_and_pays_once(grid, tmp_path):
    strategy = FedFreq(CODES, **EXACT)
    strategy.start(grid=grid, initial_arrays=ArrayRecord(), num_rounds=3)
    with pytest.raises(InputError, match="more rounds"):
        strategy.result()
    strategy.start(grid, ArrayRecord(), 1)
    assert strategy.result().info["users"] == 160
    assert len(entries(tmp_path)) == 1


def test_a_subclass_sees_and_changes_each_exchange(grid):
    class Choosy(FedFreq):
        def configure_train(self, server_round, arrays, config, grid):
            messages = super().configure_train(server_round, arrays, config, grid)
            return messages[server_round == 2 :]

        def aggregate_train(self, server_round, replies):
            seen.append(len(replies := list(replies)))
            return super().aggregate_train(server_round, replies)

    seen = []
    assert Choosy(CODES, **EXACT).start(grid).info["users"] == 120
    assert seen == [4, 3, 3, 3]


@pytest.mark.parametrize(("server", "older"), [(None, "server"), (WIRE_VERSION + 1, "node")])
def test_a_node_tells_another_release_which_side_to_upgrade(tmp_path, server, older):
    def tamper(node, request, answer):
        parts = {name: part for name, part in unwrap(request).items() if name != "version"}
        parts |= {"version": b"%d" % server} if server else {}
        request.content = RecordDict({QUERY: ConfigRecord(parts)})
        return [answer()]

    with pytest.raises(RoundFailedError, match=f"4 nodes: upgrade fedfreq on the {older}"):
        FedFreq(CODES, nodes=4).start(DeployedGrid(hospitals(tmp_path), tamper=tamper))
    assert entries(tmp_path) == []


@pytest.mark.parametrize(("code", "older"), [(1000, "node"), (1000 + WIRE_VERSION, "server")])
def test_a_server_knows_another_release_by_its_refusal(tmp_path, code, older):
    """Release 0.1.0 refuses today's requests with code 1000, in words that do not help."""

    def tamper(node, request, answer):
        return [Message(Error(code, "no query is open"), reply_to=request)]

    grid = DeployedGrid(hospitals(tmp_path), tamper=tamper)
    with pytest.raises(RoundFailedError, match=f"upgrade fedfreq on the {older}"):
        FedFreq(CODES, nodes=4).start(grid)
    with pytest.raises(RoundFailedError, match=f"upgrade fedfreq on the {older}"):
        secure_sum(grid, 3, 5, nodes=4)


def test_a_new_aggregator_is_not_private_until_it_says_what_it_hides(tmp_path, monkeypatch):
    class Third(Aggregator):
        server, reply = PlainSum, staticmethod(plain_reply)
        traffic = aggregators.Plain.traffic

    monkeypatch.setitem(AGGREGATORS, "third", Third())
    monkeypatch.setitem(vars(COMMON["aggregation"]), "choices", tuple(AGGREGATORS))
    info = run("linear", users=100, keys=5, nodes=4, aggregation="third").info
    assert (info["private"], info["trust"]) == (False, "central")
    with pytest.raises(RoundFailedError, match="allow-unmasked"):
        FedFreq(CODES, nodes=4, aggregation="third").start(DeployedGrid(hospitals(tmp_path)))


def test_the_guarantee_has_one_wording_everywhere(tmp_path):
    result = run("linear", tmp_path, protocol="privkv", users=300, keys=5, nodes=4)
    words, page = Guarantee.from_json(result.info).terms(), write_report(tmp_path).read_text()
    assert list(result.info["guarantee"].values()) == list(words.values())
    assert all(sentence in str(result) for sentence in words.values())
    assert all(sentence.replace("'", "&#x27;") in page for sentence in words.values())
    assert words["Trusted"] in str(plan(users=300, domain_size=5, protocol="privkv"))
