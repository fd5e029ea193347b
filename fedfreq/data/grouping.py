"""Puts each user in one group of a breakdown, by their own rows alone."""

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.breakdown import MAX_GROUPS, Breakdown
from fedfreq.data.arrow import encoded
from fedfreq.data.cells import Cells


def groups_of_rows(cells: Cells, by: Breakdown) -> Ints:
    """(rows,) each row's group, or -1."""
    if by.listed:
        codes, distinct = encoded(cells.text("by"))
        return by.matcher.match(distinct.to_pylist())[0][codes]
    numbers = cells.numbers("by")
    band = np.searchsorted(by.edges, numbers, "right") - 1
    return np.where(np.isfinite(numbers) & (band < len(by)), band, -1)


def groups_of_users(group: Ints, user: Ints, users: int) -> Ints:
    """(users,) the group that has most of a user's rows; in a tie, the one that is listed first."""
    pairs, rows = np.unique((user * MAX_GROUPS + group)[group >= 0], return_counts=True)
    best = np.full(users, -1)
    np.maximum.at(best, pairs // MAX_GROUPS, rows * MAX_GROUPS + ~pairs % MAX_GROUPS)
    return np.where(best < 0, -1, ~best % MAX_GROUPS)
