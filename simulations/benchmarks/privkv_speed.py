"""PrivKV beside other libraries' randomised response.

Each side randomises, sums and estimates for the same million users, who hold one of 100 keys. The
peers need an older xxhash, so uv gives them an environment of their own, which it caches.
"""

import time

import numpy as np

from benchmarks.peers import run_peer
from fedfreq.domain import Domain
from fedfreq.options import Options
from fedfreq.protocols.base import RoundSum, Setting
from fedfreq.protocols.local.privkv import PrivKV
from fedfreq.randomness import generator
from fedfreq.users import Users

USERS, KEYS, EPSILON, REPEATS = 1_000_000, 100, 1.0, 3
# pure-ldp imports the last two without declaring them.
PEERS = ("multi-freq-ldpy==0.2.5", "pure-ldp==1.2.0", "xxhash<4", "scikit-learn", "statsmodels")
PEER_PROGRAM = """
from multi_freq_ldpy.pure_frequency_oracles.GRR import GRR_Aggregator_MI, GRR_Client
from pure_ldp.frequency_oracles.direct_encoding import DEClient, DEServer

items, (keys, epsilon, repeats) = array.tolist(), settings

def multi_freq_ldpy():
    return GRR_Aggregator_MI([GRR_Client(item, keys, epsilon) for item in items], keys, epsilon)

def pure_ldp():
    client, server = DEClient(epsilon, keys, int), DEServer(epsilon, keys, int)
    server.aggregate_all([client.privatise(item) for item in items])
    return server.estimate_all(range(keys), suppress_warnings=True)

def seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began

answer = min(seconds(work) for work in (multi_freq_ldpy, pure_ldp) for _ in range(repeats))
"""


def our_seconds(users: Users, estimator: str) -> float:
    domain = Domain.of(range(KEYS), (-1, 1))
    began = time.process_time()
    ask = PrivKV.next_round(
        Setting(Options(protocol="privkv", epsilon=EPSILON).for_protocol(), domain), []
    )
    assert ask is not None
    rng = generator()
    total = np.sum([ask.protocol.encode(batch, domain, rng) for batch in users.batches()], axis=0)
    PrivKV.estimators()[estimator]([RoundSum(ask.protocol, 0, total)], domain)
    return time.process_time() - began


def peer_seconds(users: Users) -> float:
    """The best time of the faster peer, so that compiling does not count against it."""
    return float(run_peer(PEERS, PEER_PROGRAM, users.item, [KEYS, EPSILON, REPEATS]))


def measure() -> list[tuple[str, float, float, str]]:
    """Rows of (work, ours, peer, unit)."""
    rng = np.random.default_rng(0)
    users = Users.one_item_each(rng.integers(KEYS, size=USERS), rng.uniform(-1, 1, USERS))
    peer = USERS / peer_seconds(users)
    return [
        (
            f"PrivKV with {estimator}, {USERS:,} users",
            USERS / min(our_seconds(users, estimator) for _ in range(REPEATS)),
            peer,
            "users/s",
        )
        for estimator in ("bayes", "mle")
    ]
