"""Shamir's secret sharing of 128-bit keys."""

import math
import secrets
from collections.abc import Mapping
from functools import lru_cache

PRIME = 2**128 - 159  # The largest under 2**128, so a share is no longer than its secret.
SHARE_BYTES = 16
NO_SHARE = b"\xff" * SHARE_BYTES  # Outside the field.


def deal(holders: int, threshold: int) -> tuple[bytes, list[bytes]]:
    """Draw a secret and a share for each holder. Under ``threshold`` shares say nothing of it."""
    coefficients = [secrets.randbelow(PRIME) for _ in range(threshold)]
    values = []
    for point in range(holders + 1):
        value = 0
        for coefficient in coefficients:
            value = value * point + coefficient
        values.append((value % PRIME).to_bytes(SHARE_BYTES))
    return values[0], values[1:]


def rebuild(shares: Mapping[int, bytes]) -> bytes:
    """The secret behind a threshold of shares, each under its holder's index in the deal."""
    weights = _lagrange_weights(tuple(holder + 1 for holder in shares))
    terms = zip(weights, map(int.from_bytes, shares.values()), strict=True)
    return (sum(weight * value for weight, value in terms) % PRIME).to_bytes(SHARE_BYTES)


@lru_cache(maxsize=1024)
def _lagrange_weights(points: tuple[int, ...]) -> tuple[int, ...]:
    """The weights that give a polynomial's value at 0 from its values at ``points``."""
    product = math.prod(points)
    spans = (math.prod([other - point for other in points if other != point]) for point in points)
    return tuple(
        product * pow(point * span, -1, PRIME) % PRIME
        for point, span in zip(points, spans, strict=True)
    )
