"""A simulation's whole data: the domain and every user."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from os import PathLike
from pathlib import Path

import numpy as np

from fedfreq.data import builtin
from fedfreq.data.cleaning import Cleaning, to_users
from fedfreq.data.domains import read_domain
from fedfreq.data.tables import Columns, Groups, Table, read_table
from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.option import flag
from fedfreq.options import Options
from fedfreq.simulation.sampling import draw
from fedfreq.users import MAX_USERS, Users


@dataclass(frozen=True, eq=False)
class Dataset:
    """``public_domain`` is False when the domain was taken from the data, which is a leak.

    ``single_item`` says that the layout gives each user one item. ``cleaning`` describes
    the whole table, before any draw of users. Users ``in_random_order`` were generated
    independently, and need no shuffling.
    """

    domain: Domain
    users: Users
    public_domain: bool = True
    single_item: bool = False
    cleaning: Cleaning = field(default_factory=Cleaning)
    node_groups: Groups | None = None
    round_groups: Groups | None = None
    in_random_order: bool = False


def load_dataset(data: object, options: Options, rng: np.random.Generator) -> Dataset:
    """Load a built-in name, a path or a data frame. A file called names is ``./names``."""
    if isinstance(data, Dataset):
        return data
    name = data if isinstance(data, str) and data in builtin.NAMES else None
    if options.keys and name not in builtin.SYNTHETIC:
        raise InputError(f"--keys is for the synthetic sets: {', '.join(builtin.SYNTHETIC)}")
    if name:
        dataset = _builtin(name, options, rng)
    else:
        settings = Columns.of(options), options.domain, options.value_range
        if isinstance(data, str | PathLike):
            if not Path(data).exists():
                raise InputError(
                    f"there is no file {str(data)!r}; the built-in data sets are "
                    + ", ".join(builtin.NAMES)
                )
            stamps = _stamp(Path(data)), options.domain and _stamp(Path(options.domain))
            dataset = _from_file(Path(data), *settings, stamps)
        else:
            dataset = _from_table(data, *settings)
    size = options.users or (builtin.NAME_USERS if name == "names" else None)
    total = dataset.users.total
    if size is None and total > MAX_USERS:
        raise InputError(f"the data has {total:,} users: draw at most {MAX_USERS:,} with --users")
    if size is not None and size > total:
        raise InputError(f"--users asks for {size:,} users, but the data has {total:,}")
    return dataset if size in (None, total) else _drawn(dataset, size or total, rng)


def _builtin(name: str, options: Options, rng: np.random.Generator) -> Dataset:
    columns = Columns.of(options)
    if unused := [*columns.given, *(["delimiter"] if columns.delimiter else [])]:
        raise InputError(f"{flag(unused[0])} is for files, not for the built-in {name}")
    domain = builtin.domain(name, options.keys)
    if options.value_range and not (domain.has_values and options.value_range == (-1, 1)):
        raise InputError(f"--value-range is for files, not for the built-in {name}")
    if name == "names":
        users = Users.one_item_each(np.arange(len(domain)))
        users = replace(users, count=builtin.first_names()[1])
    else:
        frequency, mean = builtin.shape(name, len(domain))
        domain = domain if columns.value is None else Domain(domain.items)
        size = options.users or builtin.SYNTHETIC_USERS
        users = builtin.synthetic_users(frequency, mean if domain.has_values else None, size, rng)
    dataset = Dataset(
        domain,
        users,
        single_item=name == "names",
        cleaning=Cleaning(rows=len(users.item)),
        in_random_order=name != "names",
    )
    if options.domain in (None, name):
        return dataset
    return _within(dataset, read_domain(str(options.domain)))


def _within(dataset: Dataset, listed: Domain) -> Dataset:
    """Built-in data as seen through another domain."""
    users, own = dataset.users, dataset.domain
    if listed.has_values != own.has_values:
        listed = Domain.of(listed.items, (-1, 1) if own.has_values else None)
    table = Table(own.items, users.key, users.owner, users.item, users.value, users.count)
    users, cleaning = to_users(table, listed)
    return replace(dataset, domain=listed, users=users, cleaning=cleaning)


def _stamp(path: Path) -> object:
    """Something that changes when the file does."""
    if not path.is_file():
        return str(path) if str(path) in builtin.NAMES else object()
    status = path.stat()
    return path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _from_table(
    source: object, columns: Columns, listing: str | None, value_range: tuple[float, float] | None
) -> Dataset:
    ignore_values = columns.value is not None and "value" not in columns.given
    value_range = None if ignore_values else value_range
    domain = None if listing is None else read_domain(listing, value_range)
    table = read_table(source, columns)
    if domain is None:
        domain = Domain.of(table.names, value_range)
    elif ignore_values:
        domain = Domain(domain.items)
    if table.has_values and not domain.has_values:
        raise InputError(
            "the data has values, whose range must be public: give --value-range LOW HIGH or a "
            "--domain with low and high columns, or ignore them with --value none"
        )
    users, cleaning = to_users(table, domain)
    return Dataset(
        domain,
        users,
        listing is not None,
        table.single_item,
        cleaning,
        table.node_groups,
        table.round_groups,
    )


@lru_cache(maxsize=1)
def _from_file(
    path: Path,
    columns: Columns,
    listing: str | None,
    value_range: tuple[float, float] | None,
    stamps: object,
) -> Dataset:
    """A sweep loads one file many times. ``stamps`` only keys the cache."""
    return _from_table(path, columns, listing, value_range)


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
