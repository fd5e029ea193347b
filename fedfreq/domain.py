"""The public list of possible items, with the range of each item's values."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from fedfreq.arrays import Floats, Words
from fedfreq.errors import InputError

MAX_ITEMS = 5_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Domain:
    """Items as text. ``ranges`` is (items, 2), low and high, or None when there are no values."""

    items: tuple[str, ...]
    ranges: Floats | None = None

    @classmethod
    def of(cls, items: Iterable[object], value_range: ArrayLike | None = None) -> Self:
        """Check and build a domain. ``value_range`` is one (low, high), or one for each item."""
        names = tuple(map(str, items))
        if not 0 < len(names) <= MAX_ITEMS:
            raise InputError(f"a domain holds 1 to {MAX_ITEMS:,} items, not {len(names):,}")
        if len(set(names)) < len(names):
            raise InputError(f"the domain lists {Counter(names).most_common(1)[0][0]!r} twice")
        if value_range is None:
            return cls(names)
        ranges = np.broadcast_to(np.asarray(value_range, float), (len(names), 2))
        with np.errstate(over="ignore", invalid="ignore"):
            span = ranges[:, 1] - ranges[:, 0]
        if len(bad := np.flatnonzero(~(np.isfinite(span) & (span > 0)))):
            raise InputError(f"the range of {names[bad[0]]!r} needs a finite low below its high")
        return cls(names, ranges)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls.of(*json.loads(data))

    @cached_property
    def as_bytes(self) -> bytes:
        ranges = self.ranges
        if ranges is not None and (ranges == ranges[0]).all():
            ranges = ranges[0]
        fields = [self.items, None if ranges is None else ranges.tolist()]
        return json.dumps(fields, separators=(",", ":")).encode()

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.as_bytes).hexdigest()

    @cached_property
    def fingerprints(self) -> Words:
        """(items,) hashes of the items' text, the same on every machine."""
        hashes = map(xxhash.xxh3_64_intdigest, map(str.encode, self.items))
        return np.fromiter(hashes, np.uint64, len(self))

    @property
    def has_values(self) -> bool:
        return self.ranges is not None

    def unscale(self, scaled: Floats) -> Floats:
        """Turn (items,) values in [-1, 1] into the user's units."""
        assert self.ranges is not None
        low, high = self.ranges.T
        return np.asarray(low + (scaled + 1) / 2 * (high - low))

    def __len__(self) -> int:
        return len(self.items)

    def __repr__(self) -> str:
        return f"Domain({len(self):,} items{', with values' if self.has_values else ''})"
