"""What is public about a query's data: the possible items, their ranges, and the groups."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fedfreq.arrays import Floats, Ints, Words
from fedfreq.breakdown import Breakdown
from fedfreq.data.matching import Matcher
from fedfreq.errors import InputError, quoted
from fedfreq.spelling import fingerprints, item_text

MAX_ITEMS = 5_000_000
DISCOVER, FROM_DATA = "discover", "data"  # what --domain takes in place of a list
FREQUENCY = "frequency"
ALL = "all"  # the one item of a query that ignores the items


@dataclass(frozen=True, eq=False, repr=False)
class Domain:
    """Items as text. ``ranges`` is (items, 2), low and high, or None when there are no values.

    ``statistic`` names what is asked about the items, and ``breakdown`` within which groups. With
    ``pooled``, every row counts as the one item ALL.
    """

    items: tuple[str, ...]
    ranges: Floats | None = None
    statistic: str = FREQUENCY
    breakdown: Breakdown | None = None
    pooled: bool = False

    @classmethod
    def of(cls, items: Iterable[object], value_range: ArrayLike | None = None) -> Self:
        """Check and build a domain. ``value_range`` is one (low, high), or one for each item."""
        if len(shape := getattr(items, "shape", ())) > 1:
            if shape[1:] != (1,):
                raise InputError("give the items as one column, or the table of them as a file")
            items = np.asarray(items).ravel()
        # Iterating over a data frame's column would change its cells' type.
        names: tuple[Any, ...] = tuple(np.asarray(items) if hasattr(items, "__array__") else items)
        kinds = set(map(type, names))
        if kinds == {Decimal} and all(name.same_quantum(names[0]) for name in names):
            names = tuple(f"{name:f}" if name.is_finite() else "" for name in names)  # as exported
        elif kinds != {str}:
            names = tuple(map(item_text, names))
        if not 0 < len(names) <= MAX_ITEMS:
            raise InputError(f"a domain holds 1 to {MAX_ITEMS:,} items, not {len(names):,}")
        if len(distinct := set(names)) < len(names):
            raise InputError(
                f"the domain lists {quoted(Counter(names).most_common(1)[0][0])} twice"
            )
        if "" in distinct:
            raise InputError("the domain has a blank or missing entry")
        if value_range is None:
            return cls(names)
        ranges = np.broadcast_to(np.asarray(value_range, float), (len(names), 2))
        with np.errstate(over="ignore", invalid="ignore"):
            span = ranges[:, 1] - ranges[:, 0]
        if len(bad := np.flatnonzero(~(np.isfinite(span) & (span > 0)))):
            raise InputError(
                f"the range of {quoted(names[bad[0]])} needs a finite low below its high"
            )
        return cls(names, ranges)

    @classmethod
    def unlisted(cls, value_range: ArrayLike | None = None) -> Self:
        """Any string may be an item. It counts as the longest of lists, and has one range."""
        return cls(()).with_range(value_range)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        items, ranges, *asked = json.loads(data)
        domain = cls.of(items, ranges) if items else cls.unlisted(ranges)
        if not asked:
            return domain
        statistic, by, pooled = asked
        breakdown = by and Breakdown(str(by[0]), tuple(map(str, by[1])), tuple(map(float, by[2])))
        return replace(
            domain, statistic=str(statistic), breakdown=breakdown or None, pooled=bool(pooled)
        )

    @cached_property
    def as_bytes(self) -> bytes:
        ranges = self.ranges
        if ranges is not None and (ranges == ranges[0]).all():
            ranges = ranges[0]
        fields = [self.items, None if ranges is None else ranges.tolist()]
        if self.breakdown or self.pooled or self.statistic != FREQUENCY:
            fields += [self.statistic, self.breakdown and astuple(self.breakdown), self.pooled]
        return json.dumps(fields, separators=(",", ":")).encode()

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.as_bytes).hexdigest()

    @cached_property
    def fingerprints(self) -> Words:
        return fingerprints(self.items)

    @cached_property
    def matcher(self) -> Matcher:
        return Matcher(self.items, self.fingerprints)

    @property
    def has_values(self) -> bool:
        return self.ranges is not None

    @property
    def listed(self) -> bool:
        return bool(self.items)

    @property
    def groups(self) -> int:
        """How many groups there are; 0 without a breakdown."""
        return len(self.breakdown or ())

    def with_range(self, value_range: ArrayLike | None) -> Self:
        ranges = self.of(self.items or [DISCOVER], value_range).ranges
        return replace(self, ranges=ranges)

    def range_of(self, item: Ints) -> tuple[Floats, Floats]:
        """The lowest and the highest value of the items at these positions."""
        assert self.ranges is not None
        item = item if self.listed else np.zeros_like(item)
        return self.ranges[:, 0][item], self.ranges[:, 1][item]

    def scale(self, values: Floats, item: Ints) -> Floats:
        """Clip values of these items to their ranges, and turn those into [-1, 1]."""
        low, high = self.range_of(item)
        return np.asarray((values.clip(low, high) - low) / (high - low) * 2 - 1)

    def unscale(self, scaled: Floats, item: Ints | None = None) -> Floats:
        """Turn values in [-1, 1] into the user's units: one for each item, or those of ``item``."""
        low, high = self.range_of(np.arange(len(scaled)) if item is None else item)
        return np.asarray(low + (scaled + 1) / 2 * (high - low))

    def __len__(self) -> int:
        return len(self.items) or MAX_ITEMS

    def __repr__(self) -> str:
        items = f"{len(self):,} items" if self.listed else "any strings"
        return f"Domain({items}{', with values' if self.has_values else ''})"
