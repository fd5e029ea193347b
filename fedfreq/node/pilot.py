"""The coin that gives each user to the pilot or to the rest.

Whatever way the coins fall, a user is in exactly one of the two, so a query costs the larger of
the two costs and not their sum. What matters is that a user's coin is the same in both rounds, and
does not depend on who else is at the node: it is a keyed function of the user's id.
"""

from dataclasses import replace

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedfreq.protocols.base import PILOT_SHARE
from fedfreq.randomness import generator
from fedfreq.users import Users


def users_in(part: str, users: Users, key: bytes) -> Users:
    """The users in ``part`` (all, pilot or rest) under a 32-byte key."""
    if part == "all":
        return users
    if users.count is not None:  # counted users have no ids, so draw how many
        order, drawn = users.key.argsort(), np.empty_like(users.count)
        drawn[order] = generator(key.hex()).binomial(users.count[order], PILOT_SHARE)
        return replace(users, count=drawn if part == "pilot" else users.count - drawn)
    blocks = np.repeat(users.key.astype("<u8"), 2).tobytes()
    # One block a user: AES serves as a pseudorandom function here, not as a cipher.
    words = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(blocks)
    in_pilot = np.frombuffer(words, "<u8")[::2] < int(PILOT_SHARE * 2**64)
    return users.take(np.flatnonzero(in_pilot == (part == "pilot")))
