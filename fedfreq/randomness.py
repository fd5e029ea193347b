"""Random draws: AES in counter mode, keyed by the operating system or by a seed."""

import hashlib
import secrets

import numpy as np
from randomgen import AESCounter


def generator(seed: int | str | None = None, *labels: int | str) -> np.random.Generator:
    """Return a fresh generator, or with a seed the one stream that belongs to ``labels``.

    Nothing is kept between calls, so forked or copied workers cannot share a stream.
    """
    if seed is None:
        key = secrets.token_bytes(16)
    else:
        key = hashlib.sha256("\0".join(map(str, (seed, *labels))).encode()).digest()[:16]
    return np.random.Generator(AESCounter(key=int.from_bytes(key, "little")))
