"""Whole rounds. Keys come from the operating system, so no assertion may rest on luck."""

import tracemalloc

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedfreq.errors import MalformedError, RefusedError, RoundFailedError
from fedfreq.summation import (
    Cohort,
    Layout,
    PlainSum,
    SecureSum,
    plain_reply,
    secure_reply,
    shamir,
    traffic,
    wire,
)
from fedfreq.summation.residues import Residues
from fedfreq.summation.wire import ADVERTISE, INPUT, SHARE, UNMASK

LAYOUT = Layout(20, 13, wide=1)
TEN = Cohort(10, 2, 2, 9, 7)


class Round:
    """A server and its nodes, with a record of everything that passed between them."""

    def __init__(self, cohort=TEN, layout=LAYOUT, secure=True, high=100):
        self.cohort, self.layout = cohort, layout
        self.server = (SecureSum if secure else PlainSum)(cohort, layout, b"round")
        self.node = secure_reply if secure else plain_reply
        self.digests = wire.digests(cohort, layout, b"round")
        self.vectors = np.random.default_rng(0).integers(-high, high, (cohort.size, layout.length))
        self.states = [b""] * cohort.size
        self.reads, self.requests, self.replies, self.history = [], {}, {}, {}

    def ask(self, position, request):
        def vector():
            self.reads.append((self.server.stage, position))
            return self.vectors[position]

        self.states[position], reply = self.node(
            self.states[position], request, self.cohort, self.layout, b"round", vector
        )
        key = self.server.stage, position
        self.requests[key], self.replies[key] = request, reply
        self.history[key] = self.states[position]
        return reply

    def run(self, until=4, drops=None, tamper=None):
        """``drops`` maps a node to its first silent stage, ``tamper`` (stage, node) to an edit."""
        while not self.server.done and (stage := self.server.stage) < until:
            for position, request in self.server.requests():
                reply = self.ask(position, request)
                if edit := (tamper or {}).get((stage, position)):
                    reply = self.frame(stage, edit(self.body(reply)))
                if (drops or {}).get(position) != stage:
                    self.server.receive(position, reply)
            self.server.advance()
        return self

    def frame(self, stage, body):
        return wire.frame(self.digests[min(stage, UNMASK)], stage, body)

    def body(self, message):
        return wire.unframe(self.digests[message[0]], message)[1]

    def request(self, position=0):
        return dict(self.server.requests())[position]

    def assert_sum_without(self, *absent):
        included = [node for node in range(self.cohort.size) if node not in absent]
        assert self.server.included == included
        np.testing.assert_array_equal(self.server.total, self.vectors[included].sum(axis=0))


def flip(start, stop=None):
    def edit(body):
        end = len(body) if stop is None else stop
        return body[:start] + bytes(byte ^ 1 for byte in body[start:end]) + body[end:]

    return edit


@given(st.data(), st.integers(3, 70), st.integers(1, 70), st.integers(2, 64), st.integers(0, 3))
def test_secure_sum_equals_the_plain_sum_of_the_survivors(data, size, length, bits, wide):
    cohort, layout = Cohort.derive(size), Layout(length, bits, min(wide, length))
    drops = data.draw(
        st.dictionaries(st.integers(0, size - 1), st.integers(0, 3), max_size=cohort.dropouts)
    )
    secure = Round(cohort, layout, high=2**63).run(drops=drops)
    absent = {node: 0 for node, stage in drops.items() if stage <= INPUT}
    plain = Round(cohort, layout, secure=False, high=2**63).run(drops=absent)
    survivors = [node for node in range(size) if node not in absent]
    assert secure.server.included == plain.server.included == survivors
    exact = secure.vectors[survivors].astype(object).sum(axis=0)
    halves = [2**63] * layout.wide + [2 ** (bits - 1)] * layout.narrow
    expected = [(cell + half) % (2 * half) - half for cell, half in zip(exact, halves, strict=True)]
    assert secure.server.total.tolist() == plain.server.total.tolist() == expected
    assert secure.server.total.dtype == np.int64


def test_a_ring_survives_its_full_allowance_of_dropouts_spread_over_all_stages():
    cohort = Cohort.derive(200)
    drops = {node: node % 4 for node in range(cohort.dropouts)}
    round_ = Round(cohort).run(drops=drops)
    round_.assert_sum_without(*(node for node in drops if drops[node] != UNMASK))
    assert round_.reads == [(INPUT, node) for node in range(200) if drops.get(node, 3) >= INPUT]


@pytest.mark.parametrize("stage", [ADVERTISE, SHARE, INPUT])
def test_one_dropout_too_many_fails_before_any_unmasking(stage):
    round_ = Round()
    with pytest.raises(
        RoundFailedError, match=f"7 of 10 .* {wire.STAGES[stage]} .* needs 8.*--max"
    ):
        round_.run(drops={0: ADVERTISE, 1: stage, 2: stage})
    assert round_.server.stage == stage
    with pytest.raises(RoundFailedError, match="no sum"):
        _ = round_.server.total


def test_unmasking_needs_a_threshold_of_nodes():
    Round().run(drops=dict.fromkeys(range(3), UNMASK)).assert_sum_without()
    round_ = Round()
    with pytest.raises(RoundFailedError, match=r"only 6 shares .* 7 are needed"):
        round_.run(drops=dict.fromkeys(range(4), UNMASK))
    assert not round_.server.done


def test_plain_sums_of_one_node_and_of_too_few():
    Round(Cohort.unmasked(1, 1), secure=False).run().assert_sum_without()
    with pytest.raises(RoundFailedError, match="3 of 5"):
        Round(Cohort.unmasked(5, 1), secure=False).run(drops={0: 0, 1: 0})


@pytest.mark.parametrize("secure", [True, False])
@pytest.mark.parametrize("size", [3, 60])
def test_traffic_equals_what_is_counted(size, secure, monkeypatch):
    round_ = Round(Cohort.derive(size), secure=secure).run()
    costs = traffic(round_.cohort, LAYOUT, secure)
    assert sum(map(len, round_.replies.values())) == size * costs.upload
    assert sum(map(len, round_.requests.values())) == size * costs.download

    exchanges, masks, exchange = [], [], wire.exchange
    monkeypatch.setattr(wire, "exchange", lambda *keys: exchanges.append(1) or exchange(*keys))
    monkeypatch.setattr(Residues, "add_mask", lambda *_: masks.append(8 + 19 * 2))
    round_.states[0] = round_.history[0, 0] if secure else b""
    for stage in (SHARE, INPUT) if secure else (0,):
        round_.ask(0, round_.requests[stage, 0])
    assert (len(exchanges), sum(masks)) == (costs.key_exchanges, costs.mask_bytes)


def test_server_memory_does_not_grow_with_nodes_times_cells():
    cohort, layout = Cohort.derive(30), Layout(100_000, 32)
    round_ = Round(cohort, layout).run(until=INPUT)
    tracemalloc.start()
    for position, request in round_.server.requests():
        round_.server.receive(position, round_.ask(position, request))
        round_.replies.clear()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * layout.packed_bytes


# What the server can see


@pytest.mark.parametrize("bits", [5, 16, 27, 64])
def test_a_masked_vector_is_uniform(bits):
    layout = Layout(20_000, bits, wide=5000)
    round_ = Round(Cohort.derive(3), layout, high=1).run()
    cells = Residues.unpack(layout, round_.body(round_.replies[INPUT, 0])).signed()
    for part, width in (cells[:5000], 64), (cells[5000:], bits):
        for shift in 0, width // 2 - 2, width - 4:
            assert stats.chisquare(np.bincount(part >> shift & 15, minlength=16)).pvalue > 1e-9


def test_rounds_with_equal_inputs_share_no_message():
    assert set(Round().run().replies.values()).isdisjoint(Round().run().replies.values())


def links(round_, node):
    """From a node's state, for each peer: its sign, the pair seed and the key to their shares."""
    kept = round_.history[SHARE, node][33 + 32 :]
    peers = [peer for peer in range(round_.cohort.size) if peer != node]
    return {
        peer: (1 if link[0] else -1, link[1:17], link[17:])
        for peer, link in zip(peers, wire.pieces(kept, 33), strict=True)
    }


def stripped(round_, colluders, targets):
    """The targets' sum, less every mask that the server and the colluders can work out."""
    size, threshold = round_.cohort.size, round_.cohort.threshold
    pool = {node: ({}, {}) for node in range(size)}  # Shares of the self seed and recovery key.
    for holder in range(size):
        peers = [peer for peer in range(size) if peer != holder]
        if holder in colluders:
            held = wire.pieces(round_.history[INPUT, holder][33 + 16 :], 33)
            for peer, entry in zip(peers, held, strict=True):
                index = holder + (holder < peer)
                pool[peer][0][index], pool[peer][1][index] = entry[1:17], entry[17:]
        elif (UNMASK, holder) in round_.replies:
            pool[holder][0][0], *shares = wire.pieces(
                round_.body(round_.replies[UNMASK, holder]), 16
            )
            kinds = round_.body(round_.requests[UNMASK, holder])
            for peer, kind, share in zip(peers, kinds, shares, strict=True):
                pool[peer][kind - 1][holder + (holder < peer)] = share
    # Tried even with too few shares, in case the threshold is weaker than it says.
    known = {
        node: [shamir.rebuild(dict(list(shares.items())[:threshold])) for shares in kinds]
        for node, kinds in pool.items()
    }
    exposed = set(colluders)
    for node in range(size):
        escrow = round_.body(round_.replies[SHARE, node])[32 + 48 * (size - 1) :]
        if wire.unseal(known[node][1], escrow):
            exposed.add(node)
    view = Residues(round_.layout)
    for target in targets:
        view.add(Residues.unpack(round_.layout, round_.body(round_.replies[INPUT, target])))
        view.add_mask(wire.mask_seed(known[target][0], round_.digests[INPUT]), -1)
        for peer, (sign, seed, _) in links(round_, target).items():
            if exposed & {peer, target}:
                view.add_mask(wire.mask_seed(seed, round_.digests[INPUT]), -sign)
    return view.signed()


def test_the_server_and_colluders_learn_the_honest_sum_and_no_part_of_it():
    round_ = Round(Cohort(7, 2, 2, 6, 5), Layout(20, 64)).run(drops={5: INPUT, 6: INPUT})
    vectors = round_.vectors
    np.testing.assert_array_equal(stripped(round_, [0, 1], [2, 3, 4]), vectors[2:5].sum(axis=0))
    # Node 5's vector came too late: its pair masks are known, and its self mask is not.
    for part in [2], [3], [4], [2, 3], [5]:
        assert (stripped(round_, [0, 1], part) != vectors[part].sum(axis=0)).all()
    # The same steps do unmask a node when all the others collude.
    np.testing.assert_array_equal(stripped(round_, [0, 1, 3, 4], [2]), vectors[2])


def test_recovering_a_dropout_opens_no_shares_sealed_to_it_or_by_it():
    round_ = Round().run(until=UNMASK, drops={0: INPUT})
    dealt = round_.body(round_.replies[SHARE, 0])
    round_.run()
    recovery_key = shamir.rebuild(
        {holder: round_.body(round_.replies[UNMASK, holder])[16:32] for holder in range(1, 8)}
    )
    seeds = wire.pieces(wire.unseal(recovery_key, dealt[32 + 48 * 9 :]), 16)
    assert seeds == [seed for _, seed, _ in links(round_, 0).values()]
    by_it, to_it = dealt[32:80], round_.body(round_.replies[SHARE, 1])[32:80]
    opens_by_it, opens_to_it = links(round_, 1)[0][2], links(round_, 0)[1][2]
    assert wire.unseal(opens_by_it, by_it)
    assert wire.unseal(opens_to_it, to_it)
    assert opens_by_it != opens_to_it
    assert not any(
        wire.unseal(key, box) for key in [recovery_key, *seeds] for box in (by_it, to_it)
    )


def test_a_node_forgets_each_secret_once_it_is_used():
    round_ = Round().run()
    private_key, self_seed = round_.history[ADVERTISE, 0][33:], round_.history[SHARE, 0][49:65]
    assert private_key not in round_.history[SHARE, 0]
    for secret in self_seed, *links(round_, 0)[1][1:]:
        assert secret not in round_.history[INPUT, 0]
    assert round_.states[0] == round_.digests[UNMASK] + b"\4"


# What a node refuses


@pytest.mark.parametrize("stage", range(4))
def test_a_node_answers_each_stage_once_and_in_order(stage):
    round_ = Round().run(until=stage)
    request = round_.request()
    for later in range(stage + 1, 4):
        with pytest.raises(RefusedError, match="out of order"):
            round_.ask(0, round_.frame(later, b""))
    round_.ask(0, request)
    with pytest.raises(RefusedError, match="already answered"):
        round_.ask(0, request)


@pytest.mark.parametrize(
    ("stage", "edit", "error", "message"),
    [
        (SHARE, lambda body: body[: 6 * 32], RefusedError, "too few peers"),
        (SHARE, lambda body: body[:-32] + body[:32], MalformedError, "distinct keys"),
        (SHARE, lambda body: body + b"\x09" * 32, MalformedError, "at most 9 peers"),
        (SHARE, lambda body: bytes(32) + body[32:], MalformedError, "low order"),
        (INPUT, lambda body: bytes(3) + body[3 : -3 * 48], RefusedError, "too few peers"),
        (INPUT, lambda body: b"\2\0" + body[2:], MalformedError, "present"),
        (INPUT, lambda body: b"", MalformedError, "must hold"),
        (UNMASK, lambda body: b"\3" + body[1:], RefusedError, "both kinds of share"),
        (UNMASK, lambda body: b"\2\2\2" + body[3:], RefusedError, "too few peers"),
        (UNMASK, lambda body: b"\4" + body[1:], MalformedError, "one kind of share"),
        *((stage, lambda body: body + b"\1", MalformedError, "bytes") for stage in range(4)),
    ],
)
def test_a_node_refuses_a_bad_request_without_reading_its_data(stage, edit, error, message):
    round_ = Round().run(until=stage)
    reads = len(round_.reads)
    with pytest.raises(error, match=message):
        round_.ask(0, round_.frame(stage, edit(round_.body(round_.request()))))
    assert len(round_.reads) == reads


@given(st.integers(0, 3), st.binary(max_size=600), st.booleans())
def test_arbitrary_bytes_are_malformed(stage, junk, framed):
    round_ = Round(Cohort.derive(3)).run(until=stage)
    with pytest.raises(MalformedError):
        round_.ask(0, round_.frame(4 + stage, junk) if framed else junk)
    with pytest.raises(MalformedError):
        round_.server.receive(0, round_.frame(4 + stage, junk) if framed else junk)


@pytest.mark.parametrize(
    ("stage", "terms"),
    [
        (SHARE, (TEN, LAYOUT, b"")),
        (INPUT, (Cohort(10, 2, 2, 9, 6), LAYOUT, b"round")),
        (INPUT, (TEN, LAYOUT, b"")),
        (UNMASK, (TEN, Layout(20, 14), b"round")),
    ],
)
def test_a_node_refuses_terms_that_change_once_they_are_bound(stage, terms):
    round_ = Round().run(until=stage)
    request = wire.frame(wire.digests(*terms)[stage], stage, round_.body(round_.request()))
    with pytest.raises(RefusedError, match="differ"):
        secure_reply(round_.states[0], request, *terms, None)


def test_an_unmasked_cohort_cannot_pass_for_a_secure_one():
    terms = Cohort.unmasked(5), LAYOUT, b"round"
    request = wire.frame(wire.digests(*terms)[SHARE], SHARE, b"")
    with pytest.raises(RefusedError, match="with neighbours"):
        secure_reply(Round().run(until=SHARE).states[0], request, *terms, None)
    with pytest.raises(ValueError, match="with neighbours"):
        SecureSum(Cohort.unmasked(5), LAYOUT, b"")


# What the server does with bad replies


@pytest.mark.parametrize("stage", range(4))
def test_a_bad_reply_costs_only_its_node(stage):
    round_ = Round().run(until=stage)
    server, body = round_.server, round_.body
    replies = {position: round_.ask(position, request) for position, request in server.requests()}
    good = replies.pop(0)
    for position, reply in replies.items():
        server.receive(position, reply)
    for position, reply in [
        (0, flip(5, 6)(good)),
        (0, round_.frame(stage, body(good)[:-1])),
        (0, round_.frame((stage + 1) % 4, body(good))),
        (0, wire.frame(bytes(32), stage, body(good))),
        (1, replies[1]),
        (10, good),
        (-1, good),
    ]:
        with pytest.raises(MalformedError):
            server.receive(position, reply)
    server.advance()
    with pytest.raises(MalformedError, match="no reply is due"):
        server.receive(0, good)
    round_.run().assert_sum_without(*([] if stage == UNMASK else [0]))


def test_low_order_and_copied_keys_are_stopped_at_the_server():
    round_ = Round()
    reply = round_.ask(0, round_.request())
    round_.server.receive(0, reply)
    field = 2**255 - 19
    order_8 = bytes.fromhex("e0eb7a7c3b41b8ae1656e3faf19fc46ada098deb9c32b1fd866205165f49b800")
    u = int.from_bytes(order_8, "little")
    points = 0, 1, field - 1, field, field + 1, u, pow(u, -1, field)
    weak = [(point + top).to_bytes(32, "little") for point in points for top in (0, 2**255)]
    for key in weak:
        with pytest.raises(MalformedError, match="low order"):
            wire.exchange(X25519PrivateKey.generate(), key)
    for key in *weak, b"\2" * 31, round_.body(reply):
        with pytest.raises(MalformedError, match="public key"):
            round_.server.receive(1, round_.frame(ADVERTISE, key))


def test_a_few_shares_that_do_not_open_cost_nothing():
    Round().run(tamper={(SHARE, 0): flip(32, 32 + 3 * 48)}).assert_sum_without()


@pytest.mark.parametrize("liar", [0, 4, 9])
def test_one_node_with_wrong_shares_at_unmasking_costs_nothing(liar):
    Round().run(drops={1: INPUT}, tamper={(UNMASK, liar): flip(0)}).assert_sum_without(1)


@pytest.mark.parametrize(
    ("drops", "tamper"),
    [
        ({}, {(SHARE, 0): flip(32)}),
        ({}, {(SHARE, 0): flip(0, 16)}),
        ({0: INPUT}, {(SHARE, 0): flip(32 + 9 * 48)}),
        ({}, {(UNMASK, node): lambda body: bytes(len(body)) for node in range(4)}),
    ],
)
def test_secrets_that_cannot_be_rebuilt_fail_the_round_and_never_corrupt_it(drops, tamper):
    round_ = Round()
    with pytest.raises(RoundFailedError, match="nothing was released"):
        round_.run(drops=drops, tamper=tamper)
    assert not round_.server.done
