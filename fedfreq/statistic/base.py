"""What a statistic is, and the plainest one: who holds each item, and its mean value.

A statistic turns each user's rows into distinct items, from those rows and fresh coins alone. The
protocol then bounds and noises whatever it is given, so no statistic touches the privacy argument.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import ClassVar

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.domain import FREQUENCY, MAX_ITEMS, Domain
from fedfreq.errors import InputError
from fedfreq.protocols.base import Estimate
from fedfreq.protocols.bounding import MAX_BOUND
from fedfreq.protocols.measurements import Measured
from fedfreq.statistic.answer import Answer
from fedfreq.users import Users

_ADAPTED = {"max_items", "rows", "width"}
_DENSE_SLOTS = 100_000  # some 200 kB


class Statistic:
    """Frequencies and means. The protocol counts the listed items themselves."""

    tiers: ClassVar[int] = 1
    """How many values ``Users.tier`` takes."""

    copies: ClassVar[int] = 1
    """The contributions that one of a user's items makes."""

    def counted(self, domain: Domain) -> Domain:
        """The items that the protocol counts."""
        return domain

    def cells(self, domain: Domain) -> int:
        """How many of those there are for each listed item."""
        return 1

    def check(self, domain: Domain) -> None:
        """Raise InputError if the question cannot be asked of this domain."""
        if not domain.listed and domain.statistic != FREQUENCY:
            raise InputError(f"--statistic {domain.statistic} needs a list of items")
        size = (domain.groups or 1) * len(domain.items)
        if size > (most := MAX_ITEMS // self.cells(domain)):
            raise InputError(
                f"groups x items is at most {most:,} for this statistic, not {size:,}: list fewer"
            )

    def adapt(self, own: SimpleNamespace, domain: Domain, one_item: bool) -> None:
        """Fill in a protocol's ``own`` options, given whether each user holds ``one_item``.

        Sums of many cells feel collisions most, so they get one cell each while that is small.
        """
        if (counted := self.counted(domain)) is domain or not vars(own).keys() >= _ADAPTED:
            return
        items = 1 if one_item or len(domain) == 1 else own.max_items
        own.max_items = items and min(self.copies * items, MAX_BOUND)
        slots = (domain.groups or 1) * len(counted) * (3 if counted.has_values else 1)
        if slots <= _DENSE_SLOTS and not (own.rows or own.width):
            own.rows, own.width = 1, slots

    def contributions(self, users: Users, domain: Domain, rng: np.random.Generator) -> Users:
        """The users as the protocol sees them."""
        return users

    def answer(
        self,
        estimate: Callable[[], Estimate],
        measure: Callable[[], Measured],
        domain: Domain,
        one_row_each: bool,
        levels: Sequence[float],
    ) -> Answer:
        """From the chosen estimator's ``estimate``, or else from the protocol's measurements.

        ``one_row_each`` follows from the table's layout, and ``levels`` are the quantiles wanted.
        """
        return Answer(estimate())

    def truth(
        self, rows: Users, size: int, domain: Domain, levels: Sequence[float]
    ) -> dict[str, Floats]:
        """For a simulation: the true values of the answer's further columns, each (size,).

        The users' items run through the domain once for each group.
        """
        return {}


def numbered(domain: Domain, cells: int) -> Domain:
    """So many cells for each item, without ranges."""
    tails = [f"\0{cell}" for cell in range(cells)]
    return Domain(tuple([item + tail for item in domain.items for tail in tails]))


def pairs_in(rows: Users) -> tuple[Ints, Ints]:
    """(pairs,) where each run of one user's rows of one item begins, and how long it is."""
    first = np.flatnonzero(np.diff(rows.owner << 32 | rows.item, prepend=-1))
    return first, np.diff(first, append=len(rows.item))
