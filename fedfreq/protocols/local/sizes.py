"""PCKV's pilot: how many pairs users hold, by randomised response, and the cap that follows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.protocols.base import PILOT, PILOT_SHARE, RoundSum
from fedfreq.protocols.histogram import Histogram
from fedfreq.protocols.local.counts import flip_odds
from fedfreq.users import Users

# Past the last bin that stands out, each is expected to hold this share of the one before: a tail
# like size^-3.
_TAIL = 0.25
_CLEAR = 3.5  # standard errors


def tops(keys: int) -> Ints:
    """(bins,) the most pairs in each bin: 0, 1, 2, 4, 8 and so on, up to ``keys``."""
    return np.minimum([0, *(1 << power for power in range((keys - 1).bit_length() + 1))], keys)


def encode(users: Users, keys: int, epsilon: float, rng: np.random.Generator) -> Ints:
    """Each user names their bin, e^epsilon times as likely as any other."""
    top = tops(keys)
    named = np.searchsorted(top, users.sizes)
    noisy = rng.random(len(users)) < _noise_chance(len(top), epsilon)
    named[noisy] = rng.integers(len(top), size=np.count_nonzero(noisy))
    return np.concatenate(([len(users)], np.bincount(named, minlength=len(top))))


def _noise_chance(bins: int, epsilon: float) -> float:
    odds = flip_odds(epsilon)
    return bins * odds / (1 + (bins - 1) * odds)


@dataclass(frozen=True, eq=False)
class Sizes:
    """The (bins,) ``shares`` of users in the bins that end at ``top``, from a pilot's ``users``."""

    top: Ints
    shares: Floats
    users: int

    @classmethod
    def of(cls, sums: Sequence[RoundSum[Any]]) -> Self | None:
        """Read the pilot. None if there was none, or if its noise hides every user's pairs."""
        pilot = next((s for s in sums if s.cohort == PILOT and not s.failed), None)
        if pilot is None or not (users := int(pilot.total[0])):
            return None
        top = tops(pilot.protocol.domain_size)
        noise = _noise_chance(len(top), pilot.protocol.epsilon)
        shares = (pilot.total[1:] / users - noise / len(top)) / (1 - noise)
        spread = math.sqrt(noise / len(top) / users) / (1 - noise)
        # On the scale of square roots a count's noise is 1/2, however small the count.
        excess = np.sqrt(pilot.total[1:]) - math.sqrt(users * noise / len(top))
        if not len(clear := np.flatnonzero(excess > _CLEAR / 2 * (noise > 0))):
            return None
        # Noise in a far bin would pass for a great many pairs, and a real tail may hide in it.
        for index in range(clear[-1] + 1, len(top)):
            guess = _TAIL * max(shares[index - 1], 0)
            trust = guess**2 / (guess**2 + spread**2) if spread else 1
            shares[index] = guess + trust * (shares[index] - guess)
        shares = shares.clip(0)
        return cls(top, shares / shares.sum(), users) if shares[1:].any() else None

    @property
    def histogram(self) -> Histogram:
        return Histogram(self.top[1:], self.shares[1:])

    def uncapped(self, frequency: Floats, bound: int) -> Floats:
        """A best guess at the (keys,) frequencies before the cap.

        A user's chance of holding a key may be the same at any size, or in proportion to it. The
        sums cannot tell which, so this takes the middle: it grows with the square root.
        """
        return self._undo(frequency, bound, self.histogram.typical, 0.5)

    def uncapped_at_most(self, frequency: Floats, bound: int) -> Floats:
        """The same for a key that large users favour, with all users at the top of their bin."""
        return self._undo(frequency, bound, self.top[1:].astype(float), 1.5)

    def _undo(self, frequency: Floats, bound: int, size: Floats, power: float) -> Floats:
        # A user has size^power tries at a key. The chance of a try fixes both the key's frequency
        # and the part of it that the cap keeps.
        chance = np.geomspace(1e-15, 0.999, 200)[:, None]
        holders = self.shares[1:] * -np.expm1(np.log1p(-chance) * size**power)
        kept = holders @ np.minimum(bound / size, 1)
        factor: Floats = np.interp(frequency, kept, holders.sum(axis=1) / kept)
        return (frequency * factor).clip(0, 1)

    def left_out(self, bound: int) -> float:
        """The share of all pairs that the cap drops."""
        return 1 - self.histogram.pairs(bound) / self.histogram.pairs()

    def best_bound(self, variance: Callable[[int, float], float]) -> int:
        """The cap of least squared error, given a key's ``variance(bound, users)``.

        The cap's bias is in proportion to a key's frequency. Those are not known yet, so they are
        taken to follow Zipf's law, or to be all alike where that makes them larger.
        """
        keys, pairs = int(self.top[-1]), self.histogram.pairs()
        zipf = 1 / np.arange(1, keys + 1)
        square = max(np.mean(np.minimum(zipf * pairs / zipf.sum(), 1) ** 2), (pairs / keys) ** 2)
        users = self.users * (1 - PILOT_SHARE) / PILOT_SHARE
        bounds: list[int] = self.top[1:].tolist()
        return min(
            bounds, key=lambda bound: variance(bound, users) + square * self.left_out(bound) ** 2
        )
