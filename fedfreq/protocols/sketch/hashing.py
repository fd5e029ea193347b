"""Buckets and signs from 64-bit fingerprints, independent across rows and salts."""

from functools import lru_cache

import numpy as np
import xxhash

from fedfreq.arrays import Ints, Words


def buckets(fingerprints: Words, salt: int, rows: int, width: int) -> Ints:
    """(rows, len(fingerprints)) in range(width)."""
    mixed = _mix(fingerprints, _row_keys("bucket", salt, rows))
    mixed >>= 32
    mixed *= width
    mixed >>= 32
    return mixed.view(np.int64)


def signs(fingerprints: Words, salt: int, rows: int) -> Ints:
    """(rows, len(fingerprints)) of +1 and -1."""
    mixed = _mix(fingerprints, _row_keys("sign", salt, rows)).view(np.int64)
    mixed >>= 63
    mixed |= 1
    return mixed


def derive_salt(*parts: int | str) -> int:
    return xxhash.xxh3_64_intdigest(" ".join(map(str, parts)).encode())


@lru_cache(maxsize=256)  # every batch of users in a round needs the same keys
def _row_keys(purpose: str, salt: int, rows: int) -> Words:
    return np.array([[derive_salt(purpose, salt, row)] for row in range(rows)], np.uint64)


def _mix(fingerprints: Words, keys: Words) -> Words:
    """SplitMix64's finaliser, less the last step, which leaves the high half as it is."""
    mixed = fingerprints ^ keys
    mixed ^= mixed >> 30
    mixed *= 0xBF58476D1CE4E5B9
    mixed ^= mixed >> 27
    mixed *= 0x94D049BB133111EB
    return mixed
