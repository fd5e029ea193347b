"""The signed sum, with a server that follows it and with one that lies."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st
from liars import Liar, Story, Terms, isolating

from fedfreq.errors import InputError, MalformedError, RefusedError, RoundFailedError
from fedfreq.summation import (
    AGGREGATORS,
    Cohort,
    Floors,
    Layout,
    SignedSum,
    Signer,
    secure_reply,
    signed_node,
    signed_reply,
    wire,
)
from fedfreq.summation.wire import ADVERTISE, CONFIRM, INPUT, SHARE

LAYOUT = Layout(6, 32, wide=1)
KEYS = [Ed25519PrivateKey.generate() for _ in range(12)]
ROSTER = {key.public_key().public_bytes_raw() for key in KEYS}
SIGNERS = [Signer(key, ROSTER) for key in KEYS]
STRANGER = Signer(Ed25519PrivateKey.generate(), ROSTER)
VECTORS = np.random.default_rng(0).integers(-100, 100, (12, LAYOUT.length))


def terms_of(size, colluders=0.05):
    return Terms(Cohort.on_roster(size, size, colluders), LAYOUT, b"round")


def nodes(signed=True):
    states = {}

    def ask(node, terms, request):
        reply = partial(signed_reply, signer=SIGNERS[node]) if signed else secure_reply
        arguments = terms.cohort, terms.layout, terms.session, lambda: VECTORS[node], terms.config
        states[node], answer = reply(states.get(node, b""), request, *arguments)
        return answer

    return ask


def liar(stories, puppets=(), signed=True):
    return Liar(
        nodes(signed), stories, {n: SIGNERS[n] if signed else None for n in puppets}, signed
    )


def truthful(terms, puppets=()):
    everyone = frozenset(range(terms.cohort.size))
    return liar({node: Story(terms, everyone) for node in everyone - set(puppets)}, puppets)


def summed(terms, drops=(), edit=lambda stage, node, reply: reply):
    server, ask, sent = SignedSum(terms.cohort, LAYOUT, terms.session), nodes(), np.zeros(2, int)
    while not server.done:
        for node, request in server.requests():
            if (node, server.stage) not in drops:
                reply = edit(server.stage, node, ask(node, terms, request))
                sent += len(reply), len(request)
                try:
                    server.receive(node, reply)
                except MalformedError:
                    continue
        server.advance()
    return server, sent


@given(st.data(), st.integers(3, 12))
def test_the_sum_is_that_of_the_survivors(data, size):
    terms = terms_of(size)
    drops = data.draw(
        st.dictionaries(st.integers(0, size - 1), st.integers(0, 4), max_size=terms.cohort.dropouts)
    )
    server, _ = summed(terms, drops.items())
    assert server.included == [node for node in range(size) if drops.get(node, 4) > INPUT]
    np.testing.assert_array_equal(server.total, VECTORS[server.included].sum(axis=0))


def test_traffic_equals_what_is_counted():
    costs = AGGREGATORS["roster"].traffic((terms := terms_of(7)).cohort, LAYOUT)
    assert summed(terms)[1].tolist() == [7 * costs.upload, 7 * costs.download]


@pytest.mark.parametrize("when", [ADVERTISE, CONFIRM])
def test_a_node_whose_signature_is_bad_is_a_dropout(when):
    terms = terms_of(4)

    def edit(stage, node, reply):
        return terms.frame(stage, reply[1:-72] + bytes(64)) if (stage, node) == (when, 0) else reply

    assert summed(terms, edit=edit)[0].included == [0, 1, 2, 3][when == ADVERTISE :]


@pytest.mark.parametrize(
    ("size", "drops", "helps"),
    [(4, [INPUT] * 2, False), (4, [CONFIRM] * 2, False), (12, [INPUT] * 5, True)],
)
def test_a_failure_advises_only_what_can_help(size, drops, helps):
    with pytest.raises(RoundFailedError, match="nothing was released") as failure:
        summed(terms_of(size), list(enumerate(drops)))
    assert ("--max-dropout" in str(failure.value)) == helps
    assert (Cohort.on_roster(size, size, max_dropout=0.45).dropouts >= len(drops)) == helps


@given(st.integers(3, 200), st.integers(0, 197), st.floats(0, 0.45), st.floats(0, 0.45))
def test_a_cohort_counts_the_colluders_of_the_whole_roster(size, more, colluders, max_dropout):
    roster = min(size + more, 200)
    try:
        cohort = Cohort.on_roster(size, roster, colluders, max_dropout)
    except InputError:
        assert size - colluders * roster < 3
        return
    assert cohort.colluders >= colluders * roster - 1e-9
    assert size + cohort.colluders < 2 * cohort.threshold <= 2 * (size - cohort.dropouts)
    AGGREGATORS["roster"].check(cohort, Floors(min_colluders=colluders, roster=roster))


def test_a_node_refuses_a_cohort_that_counts_only_its_own_colluders():
    with pytest.raises(RefusedError, match="floor of 5"):
        AGGREGATORS["roster"].check(Cohort.on_roster(10, 10), Floors(3, 100, 0.05, 100))


# A server that lies


def assert_only_whole_sums(server):
    """Whatever opens is the sum of enough honest nodes, who all added the same noise."""
    for group, total in server.opened().items():
        (terms,) = {server.stories[node].terms for node in group}
        assert len(group) >= terms.cohort.honest
        np.testing.assert_array_equal(total, VECTORS[sorted(group)].sum(axis=0))


@st.composite
def lies(draw):
    """Puppets, and for each honest node a story that is pieced together from a few."""
    size, corrupt = draw(st.sampled_from([(6, 1), (4, 1), (5, 1), (7, 2), (8, 1)]))
    terms = terms_of(size, (corrupt - 0.5) / size)
    pool = frozenset(range(size + draw(st.sampled_from([0, 0, 2]))))
    puppets = sorted(pool)[-corrupt:]

    def few(most, least=0):
        sets = st.frozensets(st.sampled_from(sorted(pool)), min_size=least, max_size=most)
        return st.sampled_from(draw(st.lists(sets, min_size=1, max_size=3)))

    spare, most = len(pool) - size, terms.cohort.dropouts
    unlisted, absent, dropped = few(spare + draw(st.booleans()), spare), few(most), few(most)
    configs = st.sampled_from(draw(st.sampled_from([[b""], [b""], [b"", b"less noise"]])))
    stories = {
        node: Story(
            replace(terms, config=draw(configs)),
            pool - draw(unlisted),
            draw(absent),
            draw(dropped),
        )
        for node in sorted(pool - set(puppets))
    }
    if not spare and draw(st.booleans()):  # chance alone seldom finds a plot, so vary a known one
        varied = draw(st.sets(st.sampled_from(sorted(stories)), max_size=2))
        stories = isolating(terms, puppets) | {node: stories[node] for node in varied}
    return puppets, stories


@settings(max_examples=200)
@given(lies())
def test_no_lies_open_less_than_a_whole_sum(lie):
    puppets, stories = lie
    assert_only_whole_sums(liar(stories, puppets).run())


def test_the_truth_opens_the_honest_sum():
    server = truthful(terms_of(5), [4]).run()
    assert list(server.opened()) == [{0, 1, 2, 3}]
    assert_only_whole_sums(server)


@pytest.mark.parametrize("size", [6, 10])
def test_stories_about_dropouts_isolate_a_node_unless_a_quorum_signs(size, monkeypatch):
    stories = isolating(terms_of(size), [size - 1])
    assert liar(stories, [size - 1]).run().opened() == {}
    monkeypatch.setattr(signed_node.SignedNode, "_require_quorum", lambda *_: None)
    for signed in (True, False):
        opened = liar(stories, [size - 1], signed).run().opened()
        np.testing.assert_array_equal(opened[frozenset([0])], VECTORS[0])


def test_a_threshold_that_two_lists_could_meet_is_refused(monkeypatch):
    stories = isolating(Terms(Cohort(5, 1, 2, 4, 3), LAYOUT, b"round"), [4])
    assert "threshold above" in liar(stories, [4]).run().refusals[0]
    monkeypatch.setattr(signed_node, "quorum", lambda size, colluders: 0)
    assert frozenset([0]) in liar(stories, [4]).run().opened()


def test_a_peer_that_was_told_to_add_less_noise_spoils_the_sum(monkeypatch):
    """It need not sign: the others' quorum can call it a survivor."""
    terms = terms_of(6)
    stories = truthful(terms, [5]).stories
    stories[4] = replace(stories[4], terms=replace(terms, config=b"less noise"))
    assert liar(stories, [5]).run().opened() == {}
    monkeypatch.setattr(wire, "mask_seed", lambda seed, digest: seed)
    assert list(liar(stories, [5]).run().opened()) == [{0, 1, 2, 3, 4}]


def test_split_member_lists_open_nothing(monkeypatch):
    """Two cohorts of a larger roster overlap, and each calls the shared nodes something else."""
    terms = terms_of(4)
    stories = {
        0: Story(terms, frozenset({0, 1, 2, 9}), absent={2}),
        1: Story(terms, frozenset({0, 1, 3, 4})),
        2: Story(terms, frozenset({0, 2, 5, 9})),
        5: Story(terms, frozenset({0, 2, 5, 9})),
        3: Story(terms, frozenset({1, 3, 4, 9}), dropped={1}),
        4: Story(terms, frozenset({1, 3, 4, 9}), dropped={1}),
    }
    server = liar(stories, [9]).run()
    assert_only_whole_sums(server)
    assert not set(server.pair_seeds[0]) & set(server.pair_seeds[1])
    monkeypatch.setattr(wire, "members_digest", lambda digest, keys: digest)
    server = liar(stories, [9]).run()
    assert set(server.pair_seeds[0]) & set(server.pair_seeds[1])


@pytest.mark.parametrize(
    ("forge", "message"),
    [
        (lambda terms, real: terms.advertise(None) + real[32:], "forged"),
        (lambda terms, real: terms.advertise(STRANGER), "not on this node's roster"),
        (
            lambda terms, real: replace(terms, session=b"other").advertise(SIGNERS[1]),
            "another round",
        ),
        (lambda terms, real: terms.advertise(SIGNERS[2]), "listed twice"),
        (lambda terms, real: terms.advertise(SIGNERS[0]), "listed twice"),
    ],
)
def test_a_swapped_key_is_refused(forge, message):
    server = truthful(terms := terms_of(4)).run(until=SHARE)
    server.replies[ADVERTISE][1] = forge(terms, server.replies[ADVERTISE][1])
    with pytest.raises((MalformedError, RefusedError), match=message):
        server.send(0, SHARE, server.body(0, SHARE))


def test_only_distinct_survivors_signatures_on_this_list_count():
    terms = terms_of(6)
    earlier, server = truthful(terms).run(until=4), truthful(terms)
    server.stories = {n: replace(story, dropped={5}) for n, story in server.stories.items()}
    signed, statement = server.run(until=4).replies[CONFIRM], server.statements[0]
    three = signed[0] + signed[1] + signed[2]
    for fourth in (
        b"",
        signed[1],
        signed[5],
        earlier.replies[CONFIRM][3],
        server.replies[ADVERTISE][3][32:],
        *(signer.sign(statement) for signer in (SIGNERS[5], SIGNERS[11], STRANGER)),
    ):
        with pytest.raises((MalformedError, RefusedError), match="sign"):
            server.send(0, 4, three + fourth)
    server.send(0, 4, three + signed[3])


@pytest.mark.parametrize("stage", range(5))
def test_a_node_answers_each_stage_once(stage):
    server = truthful(terms_of(4)).run(until=stage + 1)
    for earlier in range(stage + 1):
        with pytest.raises(RefusedError, match="already answered"):
            server.send(0, earlier, server.body(0, earlier))


@given(st.integers(0, 4), st.binary(min_size=1, max_size=400))
def test_arbitrary_bytes_are_refused(stage, junk):
    server = truthful(terms_of(3)).run(until=stage)
    with pytest.raises((MalformedError, RefusedError)):
        server.send(0, stage, server.body(0, stage) + junk)
