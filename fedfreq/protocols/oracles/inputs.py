"""From what a user holds to the one input that they randomise: padding and sampling.

A user pads their items to the bound and draws one (Wang, Li and Jha, 2018). The inputs after the
domain's items stand for an item outside it, for padding, and for the overflow counter of
bounding.py. Where each user has one row, there is only the first of them.
"""

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.protocols.bounding import bounded
from fedfreq.users import Users

OUTSIDE, PADDING, OVERFLOW = range(3)


def one_each(users: Users, items: int, rng: np.random.Generator) -> Ints:
    """(users,) inputs, where users have one row. One who has more all the same draws one."""
    if (users.sizes == 1).all():
        return users.item
    place = rng.integers(np.maximum(users.sizes, 1))
    return _drawn(users, place, np.full(len(users), items + OUTSIDE))


def sampled(users: Users, items: int, bound: int, rng: np.random.Generator) -> Ints:
    """(users,) inputs. Each item that a user keeps is drawn with the chance 1 / bound."""
    users, overflow = bounded(users, bound, rng)
    place = rng.integers(bound, size=len(users))
    spare = np.where(place < users.sizes + users.outside, OUTSIDE, PADDING)
    return _drawn(users, place, items + np.where(overflow, OVERFLOW, spare))


def _drawn(users: Users, place: Ints, inputs: Ints) -> Ints:
    """The (users,) ``inputs``, but for those users who have an item at their ``place``."""
    held = place < users.sizes
    inputs[held] = users.item[(users.start[:-1] + place)[held]]
    return inputs
