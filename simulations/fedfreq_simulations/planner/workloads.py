"""The workloads that a plan is made for: an assumed distribution, or a sample of the data."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.data import builtin
from fedfreq.data.cleaning import to_users
from fedfreq.data.tables import Table
from fedfreq.domain import DISCOVER, Domain
from fedfreq.errors import InputError
from fedfreq.options import Options
from fedfreq.protocols.workload import LEVELS, Workload
from fedfreq.randomness import generator
from fedfreq.simulation.datasets import Dataset, load_dataset
from fedfreq.simulation.evaluation import Truth

_MOST_PAIRS = 10_000_000


def assumed(users: int, domain_size: int, zipf: float, items_per_user: float) -> Workload:
    """Item i is drawn in proportion to i^-zipf, and the users' sizes are geometric."""
    share = np.arange(1.0, domain_size + 1) ** -zipf
    size = np.arange(1, min(int(30 * items_per_user), domain_size) + 1)
    part = (1 - 1 / items_per_user) ** (size - 1) / items_per_user
    part[-1] += 1 - part.sum()
    return Workload.of(users, share / share.sum(), np.ones(domain_size), *_binned(size, part))


def sample(data: Any, options: Options) -> Dataset:
    """All of the data, whatever number of users the plan is for."""
    names = isinstance(data, str) and data == "names"
    whole = replace(options, users=int(builtin.first_names()[1].sum()) if names else None)
    if options.domain == DISCOVER:  # the workload is that of the sample's own strings
        whole = replace(whole, protocol=Options().protocol, domain=None, estimator=None, own={})
    return load_dataset(data, whole, generator(0))


def like(dataset: Dataset, users: int) -> Workload:
    """So many users, with the frequencies and the sizes of those in the data set."""
    held = dataset.users
    part = np.bincount(held.sizes, held.count, minlength=2)[1:] / held.total
    size, part = _binned(np.arange(1, len(part) + 1), part)
    frequency = Truth.of([held], len(dataset.domain)).frequency
    # An item's frequency is piecewise linear in its share, with a knot where a bin saturates.
    knots = np.append(0, 1 / size[::-1])
    share = np.interp(frequency, np.minimum(np.outer(knots, size), 1) @ part, knots)
    return Workload.of(users, share, np.ones(len(share)), size, part)


def drawn(workload: Workload, domain: Domain, single_item: bool) -> Dataset:
    """Users like the workload's, with values at the middle of their range."""
    users, rng = round(workload.users), np.random.default_rng(0)
    if workload.pairs() > _MOST_PAIRS:
        raise InputError(
            f"a protocol without a forecast is planned for {_MOST_PAIRS:,} pairs at most"
        )
    share = np.repeat(workload.share, workload.items.astype(int))[: len(domain)]
    sizes = rng.choice(
        np.rint(workload.size).astype(int), users, p=workload.part / workload.part.sum()
    )
    user = np.repeat(np.arange(users), sizes)
    item = rng.choice(len(share), len(user), p=share / share.sum())
    domain = Domain(tuple(map(str, range(len(domain)))), domain.ranges)
    table = Table(domain.items, np.arange(users, dtype=np.uint64), user, item, np.zeros(len(item)))
    return Dataset(domain, to_users(table, domain)[0], single_item=single_item)


def _binned(size: Ints, part: Floats) -> tuple[Floats, Floats]:
    """Merge the sizes that lie close together."""
    level = np.rint(LEVELS * np.log(size)).astype(np.int64)
    merged = np.bincount(level, part).astype(float)
    used = merged > 1e-12
    return np.bincount(level, part * size)[used] / merged[used], merged[used]
