"""A simulation's whole data: the domain and every user."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fedfreq.breakdown import SITE
from fedfreq.data import builtin
from fedfreq.data.cleaning import Cleaning, commonest_outside, to_users
from fedfreq.data.domains import asked, breakdown_of, read_domain
from fedfreq.data.matching import distinct
from fedfreq.data.tables import Columns, Groups, Table, read_table
from fedfreq.domain import ALL, DISCOVER, FROM_DATA, Domain
from fedfreq.errors import InputError, NoGroupColumnError, quoted
from fedfreq.option import flag
from fedfreq.options import Options
from fedfreq.simulation.sampling import draw
from fedfreq.users import MAX_USERS, Users


@dataclass(frozen=True, eq=False)
class Dataset:
    """``public_domain`` is False when the domain was taken from the data, which is a leak.

    ``single_item`` says that the layout gives each user one item. ``cleaning`` describes
    the whole table, before any draw of users. Users ``in_random_order`` were generated
    independently, and need no shuffling. ``account`` says how the table was read, and
    ``strays`` are examples of items outside the domain.
    """

    domain: Domain
    users: Users
    public_domain: bool = True
    single_item: bool = False
    cleaning: Cleaning = field(default_factory=Cleaning)
    node_groups: Groups | None = None
    round_groups: Groups | None = None
    in_random_order: bool = False
    account: str = ""
    strays: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Listed:
    """Data with a list of items that was given as a sequence, and so is in no file."""

    data: object
    items: Iterable[object]


def is_built_in(data: object) -> bool:
    return isinstance(data, str) and data in builtin.NAMES


def load_dataset(data: object, options: Options, rng: np.random.Generator) -> Dataset:
    """Load a built-in name, a path or a data frame. A file called names is ``./names``."""
    if isinstance(data, Dataset):
        return data
    data, items = (data.data, data.items) if isinstance(data, Listed) else (data, None)
    listing = options.domain if items is None else Domain.of(items)
    name = str(data) if is_built_in(data) else None
    if options.keys and name not in builtin.SYNTHETIC:
        raise InputError(f"--keys is for the synthetic sets: {', '.join(builtin.SYNTHETIC)}")
    if name:
        dataset = _builtin(name, listing, options, rng)
    else:
        settings = (
            Columns.of(options, breakdown_of(options)),
            listing,
            options.value_range,
            options.statistic,
        )
        if isinstance(data, str | PathLike):
            if not os.path.exists(data):  # noqa: PTH110 (Path raises for a long name)
                raise InputError(
                    f"there is no file {quoted(str(data))}; the built-in data sets are "
                    + ", ".join(builtin.NAMES)
                )
            stamps = _stamp(Path(data)), options.domain and _stamp(Path(options.domain))
            dataset = _from_file(Path(data), *settings, stamps=stamps)
        else:
            dataset = _from_table(data, *settings)
    size = options.users or (builtin.NAME_USERS if name == "names" else None)
    total = dataset.users.total
    if size is None and total > MAX_USERS:
        raise InputError(f"the data has {total:,} users: draw at most {MAX_USERS:,} with --users")
    if size is not None and size > total:
        raise InputError(f"--users asks for {size:,} users, but the data has {total:,}")
    return dataset if size in (None, total) else _drawn(dataset, size or total, rng)


def _builtin(
    name: str, listing: str | Domain | None, options: Options, rng: np.random.Generator
) -> Dataset:
    columns = Columns.of(options)
    unused = [*columns.given, *(part for part in ("delimiter", "by") if getattr(options, part))]
    if unused:
        raise InputError(f"{flag(unused[0])} is for files, not for the built-in {name}")
    domain = builtin.domain(name, options.keys)
    if options.value_range and not (domain.has_values and options.value_range == (-1, 1)):
        raise InputError(f"--value-range is for files, not for the built-in {name}")
    own_list = listing in (None, name, FROM_DATA)
    as_drawn = own_list and not (options.statistic or options.pooled)
    if name == "names":
        users = Users.one_item_each(np.arange(len(domain)))
        users = replace(users, count=builtin.first_names()[1])
    else:
        frequency, mean = builtin.shape(name, len(domain))
        domain = domain if columns.value is None else Domain(domain.items)
        size = options.users or builtin.SYNTHETIC_USERS
        if not as_drawn and size * len(domain) > builtin.MAX_REREAD_CELLS:
            raise InputError(
                f"with --domain, --statistic or --item none, users times keys is at most "
                f"{builtin.MAX_REREAD_CELLS:,}: lower --users or --keys"
            )
        users = builtin.synthetic_users(frequency, mean if domain.has_values else None, size, rng)
    dataset = Dataset(
        domain,
        users,
        single_item=name == "names",
        cleaning=Cleaning(rows=len(users.item)),
        in_random_order=name != "names",
    )
    if as_drawn:
        return dataset
    listed = domain if own_list else _listed(listing, None, options.encoding)
    return _within(dataset, Domain((ALL,)) if options.pooled else listed, options)


def _listed(
    listing: str | Domain | None, value_range: tuple[float, float] | None, encoding: str | None
) -> Domain:
    if isinstance(listing, Domain):
        return Domain.of(listing.items, value_range)
    return read_domain(str(listing), value_range, encoding=encoding)


def _within(dataset: Dataset, listed: Domain, options: Options) -> Dataset:
    """Built-in data as seen through another domain."""
    users, own = dataset.users, dataset.domain
    if listed.has_values != own.has_values:
        listed = listed.with_range((-1, 1) if own.has_values else None)
    listed = asked(listed, options)
    table = Table(own.items, users.key, users.owner, users.item, users.value, users.count)
    users, cleaning = to_users(table, listed)
    return replace(dataset, domain=listed, users=users, cleaning=cleaning)


def _stamp(path: Path) -> object:
    """Something that changes when the file does."""
    if not os.path.isfile(path):  # noqa: PTH113
        return str(path) if str(path) in (*builtin.NAMES, DISCOVER, FROM_DATA) else object()
    status = path.stat()
    return path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _from_table(
    source: object,
    columns: Columns,
    listing: str | Domain | None,
    value_range: tuple[float, float] | None,
    statistic: str | None,
) -> Dataset:
    ignore_values = columns.value is not None and "value" not in columns.given
    value_range = None if ignore_values else value_range
    public = listing not in (None, FROM_DATA)
    domain = _listed(listing, value_range, columns.encoding) if public else None
    table = _read(source, columns)
    if domain is None:
        domain = Domain.of(distinct(table.names)[1], value_range)
    elif ignore_values:
        domain = domain.with_range(None)
    if table.has_values and not domain.has_values:
        raise InputError(
            "the data has values, whose range must be public: give --value-range LOW HIGH or a "
            "--domain with low and high columns, or ignore them with --value none"
        )
    question = Options(item=columns.item, statistic=statistic)
    domain = asked(replace(domain, breakdown=columns.by), question)
    users, cleaning = to_users(table, domain)
    return Dataset(
        domain,
        users,
        public or columns.pooled,
        table.single_item,
        cleaning,
        table.node_groups,
        table.round_groups,
        account=table.account,
        strays=commonest_outside(table, domain) if cleaning.outside else {},
    )


def _read(source: object, columns: Columns) -> Table:
    """As at a deployed node, SITE stands for the node's name where no column is called so."""
    try:
        return read_table(source, columns)
    except NoGroupColumnError:
        if not (columns.by and columns.by.column == SITE and columns.node_column):
            raise
    return read_table(source, replace(columns, by=replace(columns.by, column=columns.node_column)))


@lru_cache(maxsize=1)
def _from_file(path: Path, *settings: Any, stamps: object) -> Dataset:
    """A sweep loads one file many times. ``stamps`` only keys the cache."""
    return _from_table(path, *settings)


def _drawn(dataset: Dataset, size: int, rng: np.random.Generator) -> Dataset:
    users = dataset.users
    if users.count is None:
        index = np.sort(rng.choice(len(users), size, replace=False, shuffle=False))
        users = users.take(index)
    else:
        count = draw(users.count, size, rng)
        index = np.flatnonzero(count)
        users = replace(users.take(index), count=count[index])

    def narrowed(groups: Groups | None) -> Groups | None:
        if groups is None:
            return None
        present, of = np.unique(groups.of[index], return_inverse=True)
        return Groups(tuple(groups.names[at] for at in present), of)

    return replace(
        dataset,
        users=users,
        node_groups=narrowed(dataset.node_groups),
        round_groups=narrowed(dataset.round_groups),
    )
