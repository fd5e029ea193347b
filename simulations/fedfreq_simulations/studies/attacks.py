"""An attack that a shipped study names as `module:name`, as you would name your own."""

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.domain import Domain
from fedfreq.protocols.local.privkv import PrivKV
from fedfreq.users import Users


def enforced_sampling(
    protocol: PrivKV, users: Users, domain: Domain, rng: np.random.Generator, targets: Ints
) -> Ints:
    """The most that fake users could do if they had to answer about a key drawn at random.

    Those who draw a target answer "+1", and the others answer honestly.
    """
    vector = protocol.encode(users, domain, rng)
    answers = vector[1 : 1 + protocol.cells].reshape(-1, len(domain))
    drawn = answers[:, targets].sum(axis=0)
    answers[:, targets] = 0
    answers[1, targets] = drawn
    return vector
