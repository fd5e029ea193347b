"""The built-in data: US first names, and three synthetic key-value sets."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.users import Users

# The frequency of key k = 1..d, after Horigome, Kikuchi and Yu (2023).
_SHAPES: dict[str, Callable[[Floats, int], Floats]] = {
    "gaussian": lambda k, d: np.exp(-((k - d / 2) ** 2) / (2 * (d / 5) ** 2)),
    "power-law": lambda k, d: (1 + 5 * (k - 1) / d) ** -1.1,
    "linear": lambda k, d: k / d,
}
SYNTHETIC = tuple(_SHAPES)
NAMES = ("names", *SYNTHETIC)
NAME_USERS = 15_000
SYNTHETIC_USERS = 100_000
SYNTHETIC_KEYS = 100
MAX_CELLS = 500_000_000  # Users times keys, which bounds the time and memory of a draw.
MAX_SYNTHETIC_USERS = 50_000_000  # Each takes about 30 bytes, beside 17 for each pair.
MAX_REREAD_CELLS = 40_000_000  # Users times keys, where the pairs are read again as a table's rows.
_BLOCK = 1 << 18  # Random numbers drawn at once, to keep the temporary arrays small.


def domain(name: str, keys: int | None = None) -> Domain:
    if name == "names":
        return first_names()[0]
    return Domain.of(range(1, (keys or SYNTHETIC_KEYS) + 1), (-1, 1))


@cache
def first_names() -> tuple[Domain, Ints]:
    """The names in sorted order, and (names,) how many babies were given each."""
    content = json.loads(Path(__file__).with_name("names.json").read_bytes())
    counts = np.array(content["counts"], np.int64)
    counts.flags.writeable = False
    return Domain(tuple(content["names"])), counts


def shape(name: str, keys: int = SYNTHETIC_KEYS) -> tuple[Floats, Floats]:
    """(keys,) the frequencies and the means of a synthetic set."""
    frequency = _SHAPES[name](np.arange(1.0, keys + 1), keys)
    return frequency, 2 * frequency - 1


def synthetic_users(
    frequency: Floats, mean: Floats | None, users: int, rng: np.random.Generator
) -> Users:
    """Users who each hold key k with probability ``frequency[k]``, independently.

    A value is uniform on the widest interval round ``mean[k]`` that fits in [-1, 1].
    """
    keys = len(frequency)
    if users * keys > MAX_CELLS:
        raise InputError(f"users times keys is at most {MAX_CELLS:,}: lower --users or --keys")
    if users > MAX_SYNTHETIC_USERS:
        raise InputError(
            f"a synthetic set has at most {MAX_SYNTHETIC_USERS:,} users: lower --users"
        )
    # Synthetic data is no secret, so a faster generator than the cryptographic one will do.
    rng = np.random.Generator(np.random.SFC64(rng.integers(1 << 63, size=4)))
    expected = users * float(frequency.sum())
    room = int(expected + 10 * expected**0.5) + 100  # Overrun with probability under e^-50.
    item, start = np.empty(room, np.int64), np.zeros(users + 1, np.int64)
    value = np.empty(0 if mean is None else room)
    step = max(1, _BLOCK // keys)
    columns = np.tile(np.arange(keys), step)
    for first in range(0, users, step):
        held = rng.random((min(step, users - first), keys)) < frequency
        stop = first + len(held)
        start[first + 1 : stop + 1] = start[first] + np.cumsum(np.count_nonzero(held, axis=1))
        pairs = slice(start[first], start[stop])
        item[pairs] = columns[np.flatnonzero(held)]
        if mean is not None:
            centre = mean[item[pairs]]
            value[pairs] = centre + (1 - np.abs(centre)) * rng.uniform(-1, 1, len(centre))
    size = int(start[-1])
    key, outside = np.arange(users, dtype=np.uint64), np.zeros(users, np.int64)
    if mean is None:
        return Users(key, start, item[:size], outside)
    return Users(key, start, item[:size], outside, value[:size], np.zeros(size, bool))
