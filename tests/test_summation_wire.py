import hashlib
import itertools

import numpy as np
import pytest

from fedfreq.errors import MalformedError, RefusedError
from fedfreq.summation import Cohort, Layout, PlainSum, plain_reply, shamir, traffic, wire
from fedfreq.summation.residues import Residues

ONE_HOT = Layout(1000, 12, wide=1, one_hot=True)


def plain(layout, vector, state=b"", request=b""):
    return plain_reply(state, request, Cohort.unmasked(1), layout, b"", lambda: vector)


def one_hot(layout, cells):
    vector = np.bincount(np.array(cells, int), minlength=layout.length)
    vector[0] = len(cells)
    return vector


@pytest.mark.parametrize(
    ("layout", "vector", "packed"),
    [
        (Layout(3, 2), [1, -2, -1], "35"),
        (Layout(2, 16), [0x0102, -2], "02fe01ff"),
        (Layout(3, 11, wide=1), [-2, 0x123, -1], "feffffffffffffff23ff2b"),
        (Layout(1, 64), [-(2**63)], "0000000000000080"),
    ],
)
def test_frozen_packing(layout, vector, packed):
    assert Residues.of(layout, np.array(vector)).pack().hex() == packed
    assert Residues.unpack(layout, bytes.fromhex(packed)).signed().tolist() == vector


@pytest.mark.parametrize("bits", range(2, 65))
def test_packing_takes_exactly_the_bits_and_reduces(bits):
    layout = Layout(39, bits, wide=2)
    vector = np.random.default_rng(bits).integers(-(2**63), 2**63, 39)
    packed = Residues.of(layout, vector).pack()
    assert len(packed) == 16 + -(-37 * bits // 8)
    half, cells = 2 ** (bits - 1), vector.tolist()
    expected = cells[:2] + [(cell + half) % (2 * half) - half for cell in cells[2:]]
    assert Residues.unpack(layout, packed).signed().tolist() == expected


@pytest.mark.parametrize("data", [b"", b"\x35\x00", b"\x75"])
def test_unpacking_is_strict(data):
    with pytest.raises(MalformedError):
        Residues.unpack(Layout(3, 2), data)


@pytest.mark.parametrize("sizes", [(0, 8, 0), (4, 1, 0), (4, 65, 0), (4, 8, 5), (4.0, 8, 0)])
def test_bad_layouts(sizes):
    with pytest.raises(ValueError, match="layout"):
        Layout(*sizes)


@pytest.mark.parametrize("vector", [np.ones(1, int), np.ones(4, int), np.ones(3)])
def test_a_vector_of_another_shape_or_type_is_not_coerced(vector):
    with pytest.raises(ValueError, match="3 integers"):
        Residues.of(Layout(3, 8), vector)


def test_a_mask_is_one_unbroken_aes_counter_stream_however_long():
    short, long = Residues(Layout(500, 64, wide=1)), Residues(Layout(50_000, 64, wide=1))
    for mask in (short, long):
        mask.add_mask(bytes(16), 1)
    # AES-128 of block 2 under the zero key.
    assert long.signed()[:2].tobytes().hex() == "0388dace60b6a392f328c2b971b2fe78"
    assert (short.signed() == long.signed()[:500]).all()
    assert len(np.unique(long.signed())) == 50_000


def test_both_nodes_of_a_pair_derive_the_keys_that_the_standard_gives():
    agreed, digest, low, high = (bytes([byte]) * 32 for byte in range(4))
    counter = (1).to_bytes(4)
    keys = hashlib.sha384(counter + agreed + digest + low + high).digest()
    assert wire.pair_keys(agreed, digest, low, high) == keys
    assert wire.pair_keys(agreed, digest, high, low) == keys
    mask = hashlib.sha256(counter + keys[:16] + digest).digest()[:16]
    assert wire.mask_seed(keys[:16], digest) == mask


def test_frozen_frame():
    digest = wire.digests(Cohort(3, 1, 0, 2, 3), Layout(4, 8), b"session")[2]
    assert wire.frame(digest, 2, b"\xab").hex() == "02ab05fd5200d647edef"


def test_any_threshold_of_shares_rebuilds_and_fewer_do_not():
    secret, shares = shamir.deal(6, 4)
    assert secret not in shares
    for size, rebuilds in (4, True), (3, False):
        for chosen in itertools.combinations(enumerate(shares), size):
            assert (shamir.rebuild(dict(chosen)) == secret) == rebuilds


def test_frozen_one_hot_form():
    assert plain(ONE_HOT, one_hot(ONE_HOT, [999, 1, 1]))[1].hex() == "030001000100e703"


@pytest.mark.parametrize("layout", [ONE_HOT, Layout(256, 32, 0, True), Layout(2, 12, 2, True)])
def test_one_hot_replies_sum_exactly_and_their_length_tells_only_the_users(layout):
    random, sizes = np.random.default_rng(0), [0, 1, 1, 2, 300, 752, 753, 1000]
    server, vectors = PlainSum(Cohort.unmasked(len(sizes)), layout, b""), []
    for position, users in enumerate(sizes):
        vectors.append(one_hot(layout, random.integers(1, layout.length, users)))
        _, reply = plain(layout, vectors[-1])
        assert len(reply) == traffic(server.cohort, layout, False, users).upload
        assert len(reply) <= min(layout.packed_bytes, 2 + 2 * users)
        server.receive(position, reply)
    server.advance()
    np.testing.assert_array_equal(server.total, sum(vectors))


@pytest.mark.parametrize(
    "reply", ["", "01", "0100", "02000100", "01000000", "0100e803", "020002000100", "00" * 2000]
)
def test_a_bad_one_hot_reply_changes_nothing(reply):
    server = PlainSum(Cohort.unmasked(1), ONE_HOT, b"")
    with pytest.raises(MalformedError):
        server.receive(0, bytes.fromhex(reply))
    server.receive(0, plain(ONE_HOT, one_hot(ONE_HOT, [7]))[1])
    server.advance()
    np.testing.assert_array_equal(server.total, one_hot(ONE_HOT, [7]))


def test_a_vector_that_is_not_one_hot_is_not_sent_as_one():
    with pytest.raises(ValueError, match="one-hot"):
        plain(ONE_HOT, np.ones(1000, int))


def test_a_plain_node_answers_once_and_only_a_plain_request():
    state, _ = plain(Layout(1, 8), np.ones(1, int))
    with pytest.raises(RefusedError, match="already answered"):
        plain(Layout(1, 8), None, state)
    with pytest.raises(MalformedError):
        plain(Layout(1, 8), None, request=b"\0")
