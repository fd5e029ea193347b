"""The true answer to a simulation's question, in the order of its estimate."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, replace

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.domain import FREQUENCY, Domain
from fedfreq.protocols.base import Estimate
from fedfreq.simulation.evaluation import Truth
from fedfreq.statistic import statistic_of
from fedfreq.statistic.base import pairs_in
from fedfreq.users import Users


def true_answer(
    counted: Iterable[Users],
    domain: Domain,
    estimate: Estimate,
    bound: int | None,
    levels: Sequence[float],
) -> Truth:
    if domain.listed and domain.statistic == FREQUENCY and not domain.groups:
        return Truth.of(counted, len(domain), bound)
    rows, groups = _joined(list(counted)), domain.groups or 1
    listed = len(domain) if estimate.items is None else len(estimate.items)
    item = rows.item if estimate.items is None else _found_first(rows, estimate.items)
    group = np.zeros(len(rows), np.int64) if rows.group is None else rows.group
    own = group[rows.owner]
    # Only the groups that hold it get a place for a string that was not found.
    others, place = np.unique((item * groups + own)[item >= listed], return_inverse=True)
    item, unfound = item + own * listed, item >= listed
    item[unfound] = groups * listed + place
    rows, size = replace(rows, item=item), groups * listed + len(others)

    truth = Truth.of([_merged(rows)], size, bound)
    users = np.bincount(group + 1, rows.count, groups + 1)[1:].clip(1)
    of_group = users[np.append(np.arange(groups).repeat(listed), others % groups)]
    columns = statistic_of(domain).truth(rows, size, domain, levels)
    return replace(truth, frequency=truth.frequency * truth.users / of_group, columns=columns)


def _found_first(users: Users, found: Sequence[str]) -> Ints:
    """(pairs,) the position of each pair's string among the ``found`` ones, or a later one."""
    index = {name: at for at, name in enumerate(found)}
    places = [index.get(name, len(found) + at) for at, name in enumerate(users.names or ())]
    return np.array(places, np.int64)[users.item]


def _merged(rows: Users) -> Users:
    """One pair for each user and item, with the mean of its values."""
    first, repeats = pairs_in(rows)
    if len(first) == len(rows.item):
        return rows
    keep = np.zeros(len(rows.item), bool)
    keep[first] = True
    pairs = rows.having(keep)
    if rows.value is None:
        return pairs
    valued = repeats if rows.missing is None else np.add.reduceat(~rows.missing * 1, first)
    value = np.add.reduceat(rows.value, first) / valued.clip(1)
    return replace(pairs, value=value, missing=valued == 0)


def _joined(parts: Sequence[Users]) -> Users:
    """Parts of one population, which have the same optional fields."""
    arrays = {
        field.name: np.concatenate([getattr(part, field.name) for part in parts])
        for field in fields(Users)
        if isinstance(getattr(parts[0], field.name), np.ndarray)
    }
    arrays["start"] = np.append(0, np.concatenate([part.sizes for part in parts]).cumsum())
    return replace(parts[0], **arrays)  # type: ignore[arg-type]
