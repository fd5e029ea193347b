"""What the search found in a query's sums, and what the result says about the rest."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.protocols.base import Estimate, RoundSum
from fedfreq.protocols.bounding import keep_chance
from fedfreq.protocols.discovery.mechanism import MAX_LENGTH, TreeSketch
from fedfreq.protocols.discovery.residual import Residual
from fedfreq.protocols.discovery.search import Search
from fedfreq.protocols.discovery.threshold import threshold
from fedfreq.protocols.flags import WARNINGS
from fedfreq.protocols.sketch.counters import Counters

_MOST_SLOTS = 100_000  # that are counted, which bounds the joint decoder's time and memory
_UNREAD = 5.0  # times the threshold: a string that is left with so many users is warned of
_CROWDED = 1.5  # the variance of collisions over that of the noise, from which cells are short
# A list takes a row or three where discovery takes many, and has no spelling to pay for. A listed
# item then stands out from about this many times the deviation of the noise in a count here.
_WITH_A_LIST = 1.5


class Findings:
    """Searches ``sums``, for an answer about the rounds ``asked``, which have tables.

    sums:       those with tables
    items:      the strings, the most frequent first
    ports:      (counting rows, slots)
    collisions: the variance that the other strings add to a cell, over all rounds
    """

    def __init__(
        self, sums: Sequence[RoundSum[TreeSketch]], asked: Sequence[RoundSum[TreeSketch]]
    ) -> None:
        self.sums, self._asked = [s for s in sums if s.protocol.rows], Counters(asked)
        sketch, tables = asked[-1].protocol, dict[int, Floats]()
        for s in self.sums:
            table = s.protocol.table(s.total).astype(float)
            tables[s.protocol.phase] = tables.get(s.protocol.phase, 0) + table
        noise = Counters(self.sums).noise * sketch.rows
        self._left = left = Residual(sketch.code, tables, noise)
        Search(left, several=sketch.bound > 1).run()
        self._threshold = threshold(left, several=sketch.bound > 1)

        order = np.argsort(-left.counts.sum(axis=0), kind="stable")
        order = order[: _MOST_SLOTS // (sketch.blocks * sketch.slots_per_item)]
        self._uncounted = len(left.strings) - len(order)
        strings = [left.strings[index] for index in order]
        left.keep(np.isin(np.arange(len(left.strings)), order))
        self.items = tuple(string.decode() for string in strings)
        self.sketch = sketch
        self.ports = sketch.counting_ports(sketch.code.ports(strings)[1])
        # Each fitted count has taken up one cell's worth of what is left.
        check = left.cells[:, sketch.prefix_rows :]
        self.collisions = max(float(np.sum(check**2)) / (check[0].size - len(order)) - noise, 0)

    def described(self, counted: Estimate, counts: Floats) -> Estimate:
        """The estimate with its items, facts and warnings. ``counts`` are those after the bound."""
        facts = {k: v for k, v in counted.facts.items() if k != "outside_share"}
        long = facts["too_long_share"] = counted.facts["outside_share"]
        pairs = _pairs(self._asked)
        share = min(max(float(counts.sum()) / pairs, 0), 1)
        facts |= {"not_found_share": 1 - share * (1 - long), "threshold": self._users(counted)}
        limit = self.sketch.max_length
        advice = "raise --max-length" if limit < MAX_LENGTH else "shorten them, or list them"
        too_long = f"of the strings are over {limit} bytes, and cannot be found: {advice}."
        warnings = [w.replace(WARNINGS["outside"], too_long) for w in counted.warnings]
        warnings += self._warnings(facts["threshold"])
        return replace(counted, items=self.items, facts=facts, warnings=tuple(warnings))

    def nothing(self, asked: Sequence[RoundSum[TreeSketch]]) -> Estimate:
        """The estimate without items, of the rounds ``asked``, a pilot among them."""
        counters, read, none = Counters(asked), self._asked, np.zeros(0)
        users, mean = max(counters.users, read.users), none if self.sketch.values else None
        groups = np.array([group.users for group in read.by_group()]) * users / read.users
        empty = Estimate(
            *(users, none, none, none, mean, mean, mean),
            facts=read.bound_facts() | counters.facts(),
            warnings=counters.warnings(),
            detected=np.zeros(0, bool),
            group_users=groups if self.sketch.groups else None,
        )
        return self.described(empty, none)

    def _users(self, counted: Estimate) -> float:
        """The threshold in users of all rounds, before the pilot and the bound took their parts."""
        scale = max(counted.users / self._asked.users, 1)
        searched = Counters(self.sums)
        if searched.losses and (held := searched.histogram.denoised().pairs()):
            scale *= max(held / _pairs(searched), 1)
        return round(self._threshold * scale, 1)

    def _warnings(self, threshold: float) -> Iterator[str]:
        noise = self._left.noise
        crowded = self.collisions > _CROWDED * max(noise, 1)
        if self._uncounted:
            yield (
                f"The {self._uncounted:,} rarest strings that were found are left out, since the "
                "table cannot count so many in every group."
            )
        elif crowded:
            yield (
                "The table is crowded by strings that were not found, and some of them may be "
                "frequent. A larger --cells would find more."
            )
        elif unread := self._left.standing(_UNREAD * self._threshold):
            yield (
                f"The table shows about {unread:,} more frequent strings, which could not be "
                "spelled out. Long strings need more room than short ones: raise --cells."
            )
        if not self.items:
            sd = math.sqrt(noise / self.sketch.rows) * threshold / self._threshold
            cause, mend = (
                ("the crowding", "--cells")
                if crowded
                else ("the noise", "--epsilon, or more users")
            )
            yield (
                f"No string was found. Under {cause}, a short word needs about {threshold:,.0f} "
                "users to be spelled out, and a long or random string several times as many: try a "
                f"larger {mend}. With a list in --domain, an item would show from about "
                f"{max(_WITH_A_LIST * sd, 1):,.0f} users."
            )


def _pairs(counters: Counters) -> float:
    """About how many strings the users put in the tables."""
    histogram, bound = counters.histogram.denoised(), counters.sketch.bound
    kept = histogram.users @ (histogram.typical * keep_chance(histogram.typical, bound))
    return max(float(kept) or counters.users, 1)
