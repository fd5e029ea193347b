"""Reads the auxiliary counters: how many users there are, and what the table leaves out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.protocols.base import PILOT, RoundSum
from fedfreq.protocols.bounding import TOPS, overflow_weight
from fedfreq.protocols.flags import CLEAR, NOTABLE, WARNINGS
from fedfreq.protocols.histogram import Histogram
from fedfreq.protocols.losses import Losses
from fedfreq.protocols.measurements import Stratum
from fedfreq.protocols.sketch.mechanism import CountSketch

_FEW_USERS = 4.0  # deviations of their own count
_MOST = 2.5  # deviations above the count, for a limit on the number of users

Sums = Sequence[RoundSum[CountSketch]]


@dataclass(frozen=True, eq=False)
class Counters:
    """The counters of some rounds, added up. Each ``*_sd`` is the noise in one such number.

    The users and their loss are those of one ``group``, if it is given. The flags and the
    contribution histogram are always everyone's.
    """

    sums: Sums
    group: int | None = None

    def by_group(self) -> list["Counters"]:
        """One for each group, or these counters without a breakdown."""
        return [Counters(self.sums, group) for group in range(self.sketch.groups)] or [self]

    @property
    def sketch(self) -> CountSketch:
        return self.sums[-1].protocol

    @property
    def users(self) -> float:
        return max(self._users[0], 1.0)

    @property
    def users_sd(self) -> float:
        return math.sqrt(self._users[1])

    @property
    def noise(self) -> float:
        """The variance of the noise in a slot's count, as the mean of its rows."""
        return sum(
            s.protocol.table_variance * s.variance_inflation / s.protocol.rows for s in self.sums
        )

    @cached_property
    def histogram(self) -> Histogram:
        """Where the layout gives each user one item, it has the users inside the domain."""
        if self.sketch.sizes:
            counted = sum(s.total[s.protocol.parts["sizes"]].astype(float) for s in self.sums)
            users, sd = np.asarray(counted), self._sd("sizes_variance")
            return Histogram.within(self.sketch.domain_size, TOPS, users, sd)
        outside, sd = self._total("outside"), self._sd("flags_variance")
        inside = self.users - outside * (outside > CLEAR * sd)
        if self.group is None:
            inside -= self.ungrouped * (self.ungrouped > CLEAR * self._sd("groups_variance"))
        else:  # any part of those outside the domain may be in this group
            inside, sd = self.users, math.hypot(sd, outside * (outside > CLEAR * sd))
        return Histogram(TOPS[:1], np.array([inside]), math.hypot(sd, self.users_sd))

    @cached_property
    def losses(self) -> Losses | None:
        """Of rounds with one bound; None if nobody can be past it."""
        sketch, users = self.sketch, self.users + _MOST * self.users_sd
        if not sketch.sizes or sketch.bound >= sketch.domain_size:
            return None
        if not sketch.extended:
            return Losses.of_histogram(sketch.bound, users, self.histogram)
        overflows = self._overflows
        sd = math.sqrt(self.noise * overflows.size)
        return Losses.of_overflows(sketch.bound, users, self.histogram, overflows.sum(), sd)

    @property
    def ungrouped(self) -> float:
        """The users who are in none of the groups."""
        cells = (s.total[s.protocol.parts["groups"]][-1] for s in self.sums if s.protocol.groups)
        return float(sum(cells))

    def stratum(self) -> Stratum:
        weight, tiers = overflow_weight(self.sketch.bound), np.arange(self.sketch.tiers)
        losses = weight * self._overflows.ravel() if self.losses else np.zeros(len(tiers))
        return Stratum(self.losses, Histogram(tiers, losses, weight * math.sqrt(self.noise)))

    def tiers(self) -> Histogram:
        part = "tiers" if self.sketch.tiers > 1 else "users"
        users = np.sum([s.total[s.protocol.parts[part]] for s in self.sums], axis=0, dtype=float)
        return Histogram(np.arange(len(users)), users, self._sd(f"{part}_variance"))

    def users_by_round(self) -> Floats:
        """(rounds,) with the cohorts drawn toward their mean, as far as they differ by noise alone.

        Rounds are weighed by their users, and noise in those weights would bias every count down.
        """
        users, variance = np.array([_users(s, self.group) for s in self.sums]).T
        main = np.array([s.cohort != PILOT for s in self.sums])
        if main.sum() > 1 and (seen := users[main].var(ddof=1)):
            mean, real = users[main].mean(), max(1 - variance[main].mean() / seen, 0)
            users[main] = mean + real * (users[main] - mean)
        return np.asarray(np.maximum(users, 1))

    def bound_facts(self) -> dict[str, Any]:
        if not self.losses:
            return {"pairs_left_out": 0.0, "loss_share": 0.0}
        clear = self.losses.loss > CLEAR * self.losses.loss_sd
        loss = min(self.losses.loss / self.users, 1.0) if clear else 0.0
        return {"pairs_left_out": self.losses.left_out(), "loss_share": loss}

    def facts(self) -> dict[str, Any]:
        facts = {f"{flag}_share": self._share(flag) for flag in self._flags}
        if self.sketch.groups:
            facts["users_in_no_group"] = max(round(self.ungrouped), 0)
            facts["users_in_no_group_sd"] = self._sd("groups_variance")
        return facts

    def warnings(self) -> tuple[str, ...]:
        least = max(NOTABLE * self.users, CLEAR * self._sd("flags_variance"))
        raised = (flag for flag in self._flags if self._total(flag) > least)
        found = [f"About {self._share(flag):.0%} {WARNINGS[flag]}" for flag in raised]
        if self.ungrouped > max(NOTABLE * self.users, CLEAR * self._sd("groups_variance")):
            share = min(self.ungrouped / self.users, 1)
            found.append(f"About {share:.0%} of the users are in none of the groups.")
        if self.users < _FEW_USERS * self.users_sd:
            found.insert(0, "There are too few users to stand out from the noise at this epsilon.")
        return tuple(found)

    @property
    def _flags(self) -> list[str]:
        return list(WARNINGS)[: self.sketch.slots_per_item]

    @cached_property
    def _users(self) -> list[float]:
        """The count and its variance."""
        return list(map(float, np.sum([_users(s, self.group) for s in self.sums], axis=0)))

    @cached_property
    def _overflows(self) -> Floats:
        """(groups, tiers). Each row has a copy of each counter."""
        shape, asked = (self.sketch.blocks, self.sketch.tiers, -1), self.group
        each = (s.total[s.protocol.parts["overflow"]].reshape(shape) for s in self.sums)
        which = slice(None) if asked is None else slice(asked, asked + 1)
        return np.asarray(sum(cells[which].mean(axis=-1) for cells in each))

    def _total(self, part: str) -> float:
        return float(sum(s.total[s.protocol.parts[part]].sum() for s in self.sums))

    def _sd(self, variance: str) -> float:
        return math.sqrt(
            sum(getattr(s.protocol, variance) * s.variance_inflation for s in self.sums)
        )

    def _share(self, flag: str) -> float:
        return min(max(self._total(flag) / self.users, 0.0), 1.0)


def _users(ended: RoundSum[CountSketch], group: int | None) -> tuple[float, float]:
    """A round's users and the variance of that. With padding, the table counts them again."""
    sketch, total = ended.protocol, ended.total
    which = slice(None) if group is None else slice(group, group + 1)
    counts = total[sketch.parts["groups"]][:-1] if sketch.groups else total[:1]
    users, variance = counts[which].astype(float), sketch.count_variance
    if weight := variance / sketch.recount_variance:
        parts = (total[sketch.parts[part]] for part in ("table", "overflow", "padding"))
        again = sum(cells.reshape(sketch.blocks, -1)[which].sum(axis=1) for cells in parts)
        users += weight * (again / sketch.contributions - users)
    counted, variance = float(users.sum()), variance * len(users)
    if group is None and sketch.groups:
        counted += float(total[sketch.parts["groups"]][-1])
        variance += sketch.groups_variance
        weight = variance and variance / (variance + sketch.users_variance)
        counted, variance = counted + weight * (total[0] - counted), variance * (1 - weight)
    return counted, variance * ended.variance_inflation
