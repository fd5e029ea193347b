"""Sketching a million users' items, beside the count-min sketch of Apache DataSketches."""

import time
from collections.abc import Callable

import numpy as np
from datasketches import count_min_sketch

from fedfreq.data.builtin import first_names
from fedfreq.data.cleaning import positions
from fedfreq.domain import Domain
from fedfreq.protocols.sketch.protocol import Sketch
from fedfreq.randomness import generator
from fedfreq.users import Users

USERS, ROWS, WIDTH = 1_000_000, 5, 2000


def _best_rate(work: Callable[[], object]) -> float:
    def seconds() -> float:
        began = time.process_time()
        work()
        return time.process_time() - began

    return USERS / min(seconds() for _ in range(5))


def measure() -> list[tuple[str, float, float, str]]:
    """Rows of (work, ours, peer, unit). Both sides start from the same form of the items."""
    listed, counts = first_names()
    names = listed.items
    codes = generator(0).choice(len(names), USERS, p=counts / counts.sum())
    texts = [names[code] for code in codes.tolist()]
    sketch = Sketch(len(names), ROWS, WIDTH)

    def ours(items: np.ndarray) -> None:
        domain, rng = Domain(names), generator()  # a new domain, so its hashing is timed
        for batch in Users.one_item_each(items).batches():
            sketch.encode(batch, domain, rng)

    def ours_from_text() -> None:
        ours(positions(tuple(texts), Domain(names)))

    def peer(items: list[str] | list[int]) -> None:
        update = count_min_sketch(ROWS, WIDTH).update
        for item in items:
            update(item)

    numbers = codes.tolist()
    work = f"Sketching {USERS:,} users' items, beside DataSketches, from"
    return [
        (
            f"{work} codes",
            _best_rate(lambda: ours(codes)),
            _best_rate(lambda: peer(numbers)),
            "users/s",
        ),
        (f"{work} text", _best_rate(ours_from_text), _best_rate(lambda: peer(texts)), "users/s"),
    ]
