"""Populations made to break intervals. Items follow Zipf's law unless stated."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.data.cleaning import to_users
from fedfreq.data.rows import Table
from fedfreq.domain import Domain
from fedfreq.simulation.datasets import Dataset

ITEMS = 2000
Rng = np.random.Generator


@dataclass(frozen=True)
class Group:
    """``users`` who each draw ``draws`` items by ``weights``, and give them ``rating``, if set.

    The items of a group that is ``outside`` are not in the domain.
    """

    users: int
    draws: int | Callable[[Rng, int], Ints]
    weights: Floats = field(default_factory=lambda: zipf())
    rating: float | None = None
    outside: bool = False


def zipf(items: int = ITEMS, first: int = 0, stop: int | None = None) -> Floats:
    """Over the items ``first:stop`` of a domain."""
    weights = np.zeros(items)
    weights[first:stop] = 1 / np.arange(1, items + 1)[first:stop]
    return weights


def even(items: int = ITEMS, first: int = 0, stop: int | None = None) -> Floats:
    """The same weight for the items ``first:stop`` of a domain."""
    return np.sign(zipf(items, first, stop))


def dataset(groups: list[Group], rng: Rng, values: bool = False) -> Dataset:
    """Repeats are merged. Ratings are from 1 to 5, around a mean of each item's own."""
    items, first, columns = len(groups[0].weights), 0, []
    means = rng.uniform(1.5, 4.5, items)
    for group in groups:
        draws = group.draws(rng, group.users) if callable(group.draws) else group.draws
        user = np.repeat(first + np.arange(group.users), draws)
        item = rng.choice(items, len(user), p=group.weights / group.weights.sum())
        usual = np.rint(rng.normal(means[item], 1)).clip(1, 5)
        rating = usual if group.rating is None else np.full(len(user), group.rating, float)
        columns.append((user, item + items * group.outside, rating))
        first += group.users
    domain = Domain.of(range(items), (1, 5) if values else None)
    user, item, rating = map(np.concatenate, zip(*columns, strict=True))
    strays = any(group.outside for group in groups)
    names = domain.items + (tuple(f"not {name}" for name in domain.items) if strays else ())
    table = Table(names, np.arange(first, dtype=np.uint64), user, item, rating)
    return Dataset(domain, to_users(table, domain)[0])


def _log_normal(rng: Rng, users: int) -> Ints:
    return np.ceil(rng.lognormal(1, 1.5, users)).astype(np.int64)


POPULATIONS: dict[str, list[Group]] = {
    "100 of 5,000 draw 300": [Group(4900, 1), Group(100, 300)],
    "150 of 15,000 draw 100": [Group(14_850, 1), Group(150, 100)],
    "The same, and they rate 5, others 1": [Group(14_850, 1, rating=1), Group(150, 100, rating=5)],
    "2,500 of 50,000 draw 60, and rate so": [Group(47_500, 1, rating=1), Group(2500, 60, rating=5)],
    "250 of 5,000 draw 50 rare items": [Group(4750, 1), Group(250, 50, zipf(first=500))],
    "10,000 draw a log-normal number": [Group(10_000, _log_normal)],
    "5% of 100,000 draw 50 of 100 keys": [Group(95_000, 1, zipf(100)), Group(5000, 50, zipf(100))],
    "1,000 with one item": [Group(1000, 1)],
    "4,000 hold the first of two items": [Group(4000, 1, zipf(2, stop=1))],
    "20,000 draw five": [Group(20_000, 5)],
    "A quarter have no value": [Group(3000, 1, zipf(5)), Group(1000, 1, zipf(5), rating=np.nan)],
    "60 of 8,000 hold the same 150, and rate 5": [
        Group(7940, 1, zipf(stop=1000), rating=1),
        Group(60, 600, even(stop=150), rating=5),
    ],
    "6,000 of 8,000 draw 30 rare items": [
        Group(2000, 1, zipf(stop=20), rating=1),
        Group(6000, 30, even(first=200, stop=1800), rating=5),
    ],
    "150 draw three of 100": [Group(150, 3, zipf(100, stop=50))],
    "Most are outside, and top items lack values": [
        Group(6000, 2, outside=True),
        Group(3000, 3, zipf(stop=10), rating=np.nan),
        Group(1000, 3, zipf(first=10, stop=1000), rating=1),
        Group(20, 40, even(stop=10), rating=5),
    ],
    "2,000 of 10,000 share 12 of 20,000 items": [
        Group(8000, 3, zipf(20_000, first=12, stop=5000)),
        Group(2000, 40, even(20_000, stop=12), rating=5),
    ],
}
