"""The public groups that an answer is broken down by."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from fedfreq.data.matching import Matcher
from fedfreq.errors import InputError, quoted

MAX_GROUPS, _LONGEST = 1000, 256  # the latter in characters of a column's or a group's name
SITE = "site"  # in a table without such a column, it stands for the node's own name


@dataclass(frozen=True)
class Breakdown:
    """By a ``column`` of the node's table: its ``listed`` values, or the bands between ``edges``.

    A band includes its lower edge, and not its upper one.
    """

    column: str
    listed: tuple[str, ...] = ()
    edges: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if bool(self.listed) == bool(self.edges):
            raise InputError("--by needs public groups: give either --groups or --edges")
        if self.edges and not (self.edges[1:] and all(a < b for a, b in pairwise(self.edges))):
            raise InputError("--edges takes two or more numbers in rising order")
        if len(self) > MAX_GROUPS:
            raise InputError(f"a breakdown has at most {MAX_GROUPS:,} groups, not {len(self):,}")
        if max(map(len, (self.column, *self.listed))) > _LONGEST:
            raise InputError(f"the name of a column or a group has at most {_LONGEST} characters")
        if len(set(self.listed)) < len(self.listed):
            raise InputError(
                f"--groups lists {quoted(Counter(self.listed).most_common(1)[0][0])} twice"
            )

    @property
    def names(self) -> tuple[str, ...]:
        return self.listed or tuple(f"[{a:.15g}, {b:.15g})" for a, b in pairwise(self.edges))

    @cached_property
    def matcher(self) -> Matcher:
        return Matcher(self.listed).prepared()

    def __len__(self) -> int:
        return len(self.listed) or len(self.edges) - 1
