"""A table that has been read, as rows of integer codes."""

from dataclasses import dataclass

from fedfreq.arrays import Floats, Ints, Words


@dataclass(frozen=True, eq=False)
class Groups:
    """``of`` (users,) gives each user's position in ``names``, which has 2 before 10."""

    names: tuple[str, ...]
    of: Ints


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Rows as codes. Items are as a rule in sorted order, and users in the order of their keys.

    names:       the distinct items
    key:         (users,) a hash of the user's id; without ids, from the row's content or place
    user, item:  (rows,) positions in ``key`` and in ``names``
    value:       (rows,) NaN where missing, or None without a value column
    count:       (users,) how many users each stands for, or None without a count column
    group:       (users,) each user's group in a breakdown, or -1 for none
    single_item: whether each row is a user, by the layout and not by the content
    account:     how the table was read
    faults:      what a strict reading would have rejected
    dropped:     the rows that a lenient reading left out
    """

    names: tuple[str, ...]
    key: Words
    user: Ints
    item: Ints
    value: Floats | None = None
    count: Ints | None = None
    node_groups: Groups | None = None
    round_groups: Groups | None = None
    single_item: bool = False
    account: str = ""
    faults: tuple[str, ...] = ()
    dropped: int = 0
    group: Ints | None = None

    @property
    def has_values(self) -> bool:
        return self.value is not None

    @property
    def size(self) -> int:
        """The rows that were read, or the users that they stand for if those are more."""
        return max(len(self) + self.dropped, 0 if self.count is None else int(self.count.sum()))

    def __len__(self) -> int:
        return len(self.item)
