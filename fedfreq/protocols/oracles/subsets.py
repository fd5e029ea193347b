"""Uniform random subsets: one for each user, or just how often each element is in them."""

import numpy as np

from fedfreq.arrays import Ints

_AT_ONCE = 1 << 18  # elements that are sorted together, within a processor's cache
_SINGLY = 500  # from this weight, a call for each subset is quicker than sorting
# Sweeping over the elements takes, for each one, about as long as drawing so many into subsets.
_SWEEP_COST = 1000


def subsets(users: int, size: int, weight: int, rng: np.random.Generator) -> Ints:
    """(users, weight) distinct elements of range(size) in each row.

    Repeats are drawn again. That treats all elements alike, so every subset is as likely.
    """
    if weight >= _SINGLY:
        each = [rng.choice(size, weight, replace=False, shuffle=False) for _ in range(users)]
        return np.array(each, np.int64).reshape(users, weight)
    if 2 * weight > size:
        left = np.ones((users, size), bool)
        np.put_along_axis(left, subsets(users, size, size - weight, rng), False, axis=1)
        return left.nonzero()[1].reshape(users, weight)
    drawn = rows = rng.integers(size, size=(users, weight), dtype=np.int32)
    open_rows = np.arange(users)
    while len(open_rows):
        rows.sort(axis=1)
        repeats = rows[:, 1:] == rows[:, :-1]
        again = repeats.any(axis=1)
        rows[:, 1:][repeats] = rng.integers(size, size=np.count_nonzero(repeats), dtype=np.int32)
        drawn[open_rows] = rows
        open_rows, rows = open_rows[again], rows[again]
    return drawn.astype(np.int64)


def subset_sum(users: int, size: int, weight: int, rng: np.random.Generator) -> Ints:
    """(size,) how many of the users' subsets hold each element."""
    if weight in (0, size):
        return np.full(size, users * bool(weight))
    if sweep_is_faster(users, size, weight):
        return swept(np.zeros(size, np.int64), {weight: users}, {}, rng)
    total, step = np.zeros(size, np.int64), max(_AT_ONCE // weight, 1)
    for first in range(0, users, step):
        drawn = subsets(min(step, users - first), size, weight, rng)
        total += np.bincount(drawn.ravel(), minlength=size)
    return total


def sweep_is_faster(users: int, size: int, weight: int) -> bool:
    return users * weight > _SWEEP_COST * size


def swept(
    skipping: Ints, free: dict[int, int], ahead: dict[int, int], rng: np.random.Generator
) -> Ints:
    """(size,) how many subsets hold each element, in a time that does not grow with their number.

    ``free`` and ``ahead`` give the number of subsets of each weight. Those in ``ahead`` each leave
    one element out, whatever their weight: (size,) ``skipping`` of them leave out each.

    This is selection sampling: a subset that lacks k of the m elements still open to it takes the
    next with the chance k / m. Subsets that lack as many are alike, so one binomial draw serves
    them all. Those that skip an element are a uniform sample of the ones still ``ahead``.
    """
    size, most = len(skipping), max([*free, *ahead])
    # Column k + 1 counts the subsets that lack k: the free ones, then those with a skip ahead.
    state, lacks = np.zeros((2, most + 2), np.int64), np.arange(-1.0, most + 1).clip(0)
    for row, weights in enumerate((free, ahead)):
        for weight, number in weights.items():
            state[row, weight + 1] = number
    low, high, total = min([*free, *ahead]) + 1, most + 2, np.zeros(size, np.int64)
    opened = (size - np.arange(size)[:, None, None] - np.array([[0], [1]])).clip(1)
    for element, skips in enumerate(skipping.tolist()):
        live = state[:, low:high]
        passed = rng.multivariate_hypergeometric(live[1], skips) if skips else 0
        live[1] -= passed
        taken = rng.binomial(live, np.minimum(lacks[low:high] / opened[element], 1))
        live -= taken
        live[0] += passed
        state[:, low - 1 : high - 1] += taken
        total[element] = taken.sum()
        low -= bool(state[0, low - 1] or state[1, low - 1])
        high -= high > low + 1 and not (state[0, high - 1] or state[1, high - 1])
    return total
