"""Shamir's secret sharing of 128-bit keys."""

import math
import secrets
from collections.abc import Mapping
from functools import lru_cache
from itertools import accumulate

PRIME = 2**128 - 159  # The largest under 2**128, so a share is no longer than its secret.
SHARE_BYTES = 16
NO_SHARE = b"\xff" * SHARE_BYTES  # Outside the field.


def deal(holders: int, threshold: int) -> tuple[bytes, list[bytes]]:
    """Draw a secret and a share for each holder. Under ``threshold`` shares say nothing of it.

    The polynomial is drawn as its forward differences at 0, which are its coefficients in the basis
    binomial(x, j). So it is uniform among those of its degree, and its values take only additions.
    """
    highest, *lower = _field_elements(threshold)
    values = [highest] * max(holders + 2 - threshold, 1)
    for difference in lower:
        values = list(accumulate(values, initial=difference))
    secret, *shares = [(value % PRIME).to_bytes(SHARE_BYTES) for value in values[: holders + 1]]
    return secret, shares


def _field_elements(count: int) -> list[int]:
    """Uniform and independent, by rejection, and nearly always from one call to the system."""
    while True:
        drawn = secrets.token_bytes(count * SHARE_BYTES)
        starts = range(0, len(drawn), SHARE_BYTES)
        elements = [int.from_bytes(drawn[start : start + SHARE_BYTES]) for start in starts]
        if max(elements) < PRIME:
            return elements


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
