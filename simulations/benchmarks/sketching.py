"""Sketching a million users' items, beside the count-min sketch of Apache DataSketches."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import pyarrow
from datasketches import count_min_sketch

from fedfreq.data.builtin import first_names
from fedfreq.data.cleaning import to_users
from fedfreq.data.tables import read_table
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


def measure() -> Iterator[tuple[str, float, float, str]]:
    """Rows of (work, ours, peer, unit).

    A node reads its table into codes, and sketches those. From text, that reading is timed too;
    each side gets the text in the form that suits it.
    """
    names, counts = first_names()
    codes = generator(0).choice(len(names), USERS, p=counts / counts.sum())
    texts = [names.items[code] for code in codes.tolist()]
    table, numbers = pyarrow.table({"item": texts}), codes.tolist()
    sketch = Sketch(len(names), ROWS, WIDTH)

    def ours(from_text: bool) -> None:
        domain, rng = Domain(names.items), generator()  # a new domain, so its hashing is timed
        rows = read_table(table, ordered=False) if from_text else None  # as a node reads them
        users = to_users(rows, domain)[0] if rows else Users.one_item_each(codes)
        for batch in users.batches():
            sketch.encode(batch, domain, rng)

    def peer(from_text: bool) -> None:
        update = count_min_sketch(ROWS, WIDTH).update
        for item in texts if from_text else numbers:
            update(item)

    for form, from_text in (("codes", False), ("text", True)):
        work = f"Sketching {USERS:,} users' items from {form}, beside DataSketches"
        yield (
            work,
            _best_rate(partial(ours, from_text)),
            _best_rate(partial(peer, from_text)),
            "users/s",
        )
