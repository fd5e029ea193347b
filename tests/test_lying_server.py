"""A lying server against real nodes gets no more than their ledgers record.

Each attack is also run against nodes that trust the server, where it works.
"""

import copy
from collections import Counter
from dataclasses import replace

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from fleets import CODES, DeployedGrid, entries, in_mode
from flwr.app import Message, RecordDict
from liars import Liar, Story, Terms, isolating

from fedfreq.configs import HandshakeRequest, RoundConfig
from fedfreq.domain import Domain
from fedfreq.errors import RefusedError
from fedfreq.messages import unwrap, wrap
from fedfreq.options import Options
from fedfreq.privacy.ledger import Ledger
from fedfreq.summation import Cohort, Layout, Signer, wire
from fedfreq.summation.residues import Residues
from fedfreq.summation.wire import ADVERTISE, CONFIRM, SHARE
from fedfreq_strategies import FedFreq
from fedfreq_strategies.query import Query

# Nobody holds these items, so whatever is in the table is noise.
DOMAIN = Domain.of([f"unheld{i}" for i in range(20_000)], None)
OPTIONS = Options.of({"max_items": 8, "rows": 1, "width": 10_000, "estimator": "median"})
MILLION = Cohort.derive(1_000_000)


def terms_for(cohort, aggregation, query="query", index=0):
    honest = Query.plan(query, OPTIONS, DOMAIN, dict.fromkeys(range(4), -1), {}).next_round().config
    layout = Layout(honest.layout.length, 32, wide=1)
    config = replace(honest, cohort=cohort, aggregation=aggregation, layout=layout, index=index)
    return Terms(cohort, layout, config.set_up.session, config.as_bytes)


def noise_share(terms, total):
    """The noise's variance in ``total``, over the variance that a ledger is charged for."""
    sketch = RoundConfig.from_bytes(terms.config).protocol
    return sketch.table(total).var() / sketch.table_variance


class Fleet:
    """Real ClientApps with real ledgers. The handshake promises what any node accepts."""

    def __init__(self, mode, folder, count):
        self.folder, self.grid = folder, DeployedGrid(in_mode(mode, folder, count, patients=3))
        self.opened = set()

    def send(self, node, **parts):
        message = Message(wrap(parts), list(self.grid.contexts)[node], "query.fedfreq")
        (reply,) = self.grid.send_and_receive([message])
        if reply.has_error():
            raise RefusedError(reply.error.reason)
        return unwrap(reply)["body"]

    def ask(self, node, terms, request):
        if (node, terms) in self.opened:
            return self.send(node, body=request)
        self.opened.add((node, terms))
        query = RoundConfig.from_bytes(terms.config).query
        handshake = replace(HandshakeRequest.opening(query, OPTIONS, DOMAIN), first_round=None)
        self.send(node, handshake=handshake.as_bytes)
        return self.send(node, body=request, config=terms.config, domain=DOMAIN.as_bytes)

    def colluder(self, node):
        identity = Ledger(self.folder / f"node{node}.sqlite").identity()
        return identity and Signer(identity[1], ())

    def truthful(self, terms, until=5):
        everyone = frozenset(range(terms.cohort.size))
        return Liar(self.ask, dict.fromkeys(everyone, Story(terms, everyone)), {}, True).run(until)


def playing_the_peers(fleet, cohort, aggregation):
    signed = aggregation == "roster"
    peers = range(1, 1 + cohort.neighbours)
    puppets = {n: Signer(Ed25519PrivateKey.generate(), ()) if signed else None for n in peers}
    story = Story(terms_for(cohort, aggregation), frozenset(peers))
    return Liar(fleet.ask, {0: story}, puppets, signed).run()


def test_a_claimed_million_strips_the_noise_of_a_node_that_trusts_the_server(tmp_path):
    server = playing_the_peers(Fleet("trust-server", tmp_path, 1), MILLION, "secure")
    assert noise_share(server.stories[0].terms, server.opened()[frozenset([0])]) < 1e-3
    assert entries(tmp_path)[0].epsilon <= 1


@pytest.mark.parametrize(
    ("mode", "cohort", "aggregation", "message"),
    [
        ("whole-noise", MILLION, "secure", "needs trust-server"),
        ("whole-noise", Cohort.on_roster(4, 4), "roster", "needs roster"),
        ("whole-noise", Cohort.unmasked(1_000_000), "plain", "needs allow-unmasked"),
        ("roster", MILLION, "secure", "needs trust-server"),
        ("roster", MILLION, "roster", "masks all pairs"),
        ("roster", Cohort.on_roster(40, 40), "roster", "larger than this node's roster"),
        ("roster", Cohort.on_roster(4, 4), "roster", "not on this node's roster"),
    ],
)
def test_other_nodes_refuse_invented_peers(tmp_path, mode, cohort, aggregation, message):
    server = playing_the_peers(Fleet(mode, tmp_path, 4), cohort, aggregation)
    assert message in server.refusals[0]
    assert (server.opened(), entries(tmp_path)) == ({}, [])


@pytest.mark.parametrize("mode", ["whole-noise", "roster"])
@pytest.mark.parametrize("cohort", [MILLION, Cohort.unmasked(1_000_000)])
def test_an_unmasked_vector_has_the_whole_noise_whatever_the_cohort(tmp_path, mode, cohort):
    terms = terms_for(cohort, "whole-noise")
    vector = Residues.unpack(terms.layout, Fleet(mode, tmp_path, 1).ask(0, terms, b"")).signed()
    assert noise_share(terms, vector) == pytest.approx(1, rel=0.12)
    assert len(entries(tmp_path)) == 1


@pytest.mark.parametrize("size", [5, 10])
@pytest.mark.parametrize(
    ("mode", "aggregation", "derive"),
    [
        ("trust-server", "secure", Cohort.derive),
        ("roster", "roster", Cohort.derive),
        ("roster", "roster", lambda size: Cohort.on_roster(size, size)),
        ("roster", "secure", Cohort.derive),
        ("whole-noise", "secure", Cohort.derive),
    ],
)
def test_stories_about_dropouts_isolate_only_a_trusting_node(
    tmp_path, size, mode, aggregation, derive
):
    fleet, terms = Fleet(mode, tmp_path, size), terms_for(derive(size), aggregation)
    signed = aggregation == "roster"
    puppets = {size - 1: fleet.colluder(size - 1) if signed else None}
    opened = Liar(fleet.ask, isolating(terms, puppets), puppets, signed).run().opened()
    shares = [noise_share(terms, total) for total in opened.values()]
    assert (min(shares, default=1) < 0.85) == (mode == "trust-server")


def test_the_truth_opens_a_sum_with_the_whole_noise_even_for_a_colluder(tmp_path):
    fleet, terms = Fleet("roster", tmp_path, 4), terms_for(Cohort.on_roster(4, 4), "roster")
    story = Story(terms, frozenset(range(4)), dropped=frozenset([2]))
    opened = (
        Liar(fleet.ask, dict.fromkeys(range(3), story), {3: fleet.colluder(3)}, True).run().opened()
    )
    assert noise_share(terms, opened[frozenset([0, 1])]) == pytest.approx(1, rel=0.12)


@pytest.mark.parametrize(
    ("mode", "aggregation"), [("roster", "roster"), ("trust-server", "secure")]
)
def test_swapped_keys_unmask_only_a_trusting_node(tmp_path, mode, aggregation):
    fleet, terms = Fleet(mode, tmp_path, 4), terms_for(Cohort.derive(4), aggregation)
    genuine = fleet.truthful(terms, until=SHARE).replies[ADVERTISE]
    server = Liar(fleet.ask, {0: Story(terms, frozenset(range(4)))}, {}, mode == "roster")
    for peer in (1, 2, 3):
        server.replies[ADVERTISE][peer] = terms.advertise(None) + genuine[peer][32:]
    server.run().puppets = dict.fromkeys((1, 2, 3))  # it holds those keys
    if mode == "roster":
        assert "forged" in server.refusals[0]
        assert entries(tmp_path) == []
    else:
        assert noise_share(terms, server.opened()[frozenset([0])]) < 0.6


def test_split_member_lists_open_nothing(tmp_path):
    """Nodes 0 and 1 hear of one cohort, and 2 and 3 of another. Both have the colluder."""
    fleet, terms = Fleet("roster", tmp_path, 5), terms_for(Cohort.on_roster(4, 5), "roster")
    lists = [frozenset({0, 1, 2, 4})] * 2 + [frozenset({0, 2, 3, 4})] * 2
    stories = {node: Story(terms, members) for node, members in enumerate(lists)}
    stories[2] = stories[3] = replace(stories[3], dropped=frozenset([0]))
    server = Liar(fleet.ask, stories, {4: fleet.colluder(4)}, True).run()
    assert len(server.replies[4]) == 4  # each list has its quorum
    assert server.opened() == {}


@pytest.mark.parametrize("other", [{"index": 1}, {"query": "another"}])
@pytest.mark.parametrize("stage", [SHARE, CONFIRM + 1])
def test_keys_and_signatures_of_another_round_or_query_are_refused(tmp_path, other, stage):
    fleet, cohort = Fleet("roster", tmp_path, 3), Cohort.on_roster(3, 3)
    earlier = fleet.truthful(terms_for(cohort, "roster"))
    server = fleet.truthful(terms_for(cohort, "roster", **other), until=stage)
    with pytest.raises(RefusedError, match="another round"):
        server.send(0, stage, earlier.body(0, stage))
    server.send(0, stage, server.body(0, stage))


def test_a_second_list_gets_no_signature_even_from_a_node_that_lost_its_state(tmp_path):
    fleet, terms = Fleet("roster", tmp_path, 4), terms_for(Cohort.on_roster(4, 4), "roster")
    server = fleet.truthful(terms, until=CONFIRM)
    record = next(iter(fleet.grid.contexts.values())).state["fedfreq"]
    before = dict(record)
    server.send(0, CONFIRM, server.body(0, CONFIRM))
    record.update(before)
    with pytest.raises(RefusedError, match="answered before"):
        server.send(0, CONFIRM, bytes([wire.RECOVERY_KEY, wire.SELF_SEED, wire.SELF_SEED]))


class Replayer:
    """Runs two queries with pilots, and sends node 0 its old requests again at every step.

    Each goes to the state that it first met, to the present state, and to none. ``sent`` counts
    what went into the replies that left the node: vectors, AES keys and signed lists.
    """

    def __init__(self, mode, folder, monkeypatch):
        self.grid = DeployedGrid(in_mode(mode, folder, 3, patients=3), tamper=self.tamper)
        self.context = next(iter(self.grid.contexts.values()))
        self.past, self.used, self.sent = [], [], Counter()
        for owner, name, what in [
            (RoundConfig, "encode", lambda config, *_: ("vector", config.query, config.index)),
            (Residues, "add_mask", lambda _, seed, sign: ("mask", seed)),
            (wire, "seal", lambda key, _: ("seal", key)),
            (wire, "list_statement", lambda digest, *_: ("list", digest)),
        ]:
            monkeypatch.setattr(owner, name, self.spy(getattr(owner, name), what))

    def spy(self, function, what):
        return lambda *given: self.used.append(what(*given)) or function(*given)

    def call(self, request, context):
        self.used.clear()
        reply = self.grid._call(request, context)
        self.sent.update(() if reply.has_error() else self.used)
        return reply

    def tamper(self, node, request, answer):
        if node:
            return [answer()]
        self.past.append((request, copy.deepcopy(self.context.state)))
        reply = self.call(request, self.context)
        for old, met in self.past:
            if "handshake" not in unwrap(old):  # that would void the keys, and end the query
                for state in (met, self.context.state, RecordDict()):
                    self.call(old, replace(self.context, state=copy.deepcopy(state)))
        return [reply]

    def run(self):
        """At the end each handshake comes again too, and after it the requests of both queries."""
        for _ in range(2):
            FedFreq(CODES, nodes=3).collect(self.grid)
        for handshake, _ in self.past:
            if "handshake" in unwrap(handshake):
                context = replace(self.context, state=RecordDict())
                self.call(handshake, context)
                for old, _ in self.past:
                    if "handshake" not in unwrap(old):
                        self.call(old, context)
        return self.sent


@pytest.mark.parametrize("mode", ["whole-noise", "roster"])
def test_replays_get_one_vector_for_each_entry_and_no_key_used_twice(tmp_path, mode, monkeypatch):
    sent = Replayer(mode, tmp_path, monkeypatch).run()
    paid = [("vector", entry.query, entry.round) for entry in entries(tmp_path)]
    assert len(paid) == 4
    assert [used for used in sent if used[0] == "vector"] == paid
    assert set(sent.values()) == {1}
    masked = {"mask": 4 * 3, "seal": 4 * 3, "list": 4} if mode == "roster" else {}
    assert Counter(kind for kind, *_ in sent) == {"vector": 4} | masked


def test_replays_would_get_more_from_a_node_whose_ledger_noted_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(Ledger, "record", lambda *_: 0)
    monkeypatch.setattr(Ledger, "charge", lambda *_: None)
    replayer = Replayer("roster", tmp_path, monkeypatch)
    FedFreq(CODES, nodes=3, max_items=2).collect(replayer.grid)
    repeated = {kind for (kind, *_), times in replayer.sent.items() if times > 1}
    assert repeated == {"vector", "mask", "seal", "list"}
