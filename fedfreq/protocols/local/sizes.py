"""PCKV's pilot: a contribution histogram by randomised response, and the bound that follows."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.protocols.base import PILOT, PILOT_SHARE, RoundSum
from fedfreq.protocols.binomial import implausible
from fedfreq.protocols.bounding import best_bound
from fedfreq.protocols.histogram import Histogram
from fedfreq.protocols.local.response import Responses, respond
from fedfreq.protocols.workload import Workload
from fedfreq.users import Users

_GUESS = 4  # the bound after a failed pilot; what it leaves out is measured all the same
# The most frequent keys whose error chooses the bound. With all of them, keys that noise hides
# anyway keep it too low. With few, it is too high, as real data has a flatter head than Zipf's law.
_LEADING = 300
_UNSEEN = 2  # added to a bin's variance, since a sample can miss a bin that has a few users


def tops(keys: int) -> Ints:
    """(bins,) the most pairs in each bin: 0, 1, 2, 4, 8 and so on, up to ``keys``.

    Bins are coarse because each one adds to the noise in all the others.
    """
    return np.minimum([0, *(1 << power for power in range((keys - 1).bit_length() + 1))], keys)


def encode(users: Users, keys: int, epsilon: float, rng: np.random.Generator) -> Ints:
    top = tops(keys)
    return respond(np.searchsorted(top, users.sizes), len(top), epsilon, rng)


def crafted(fakes: int, keys: int) -> Ints:
    """(bins,) fake users all claim the most pairs: a higher bound scales up their later reports."""
    return np.append(np.zeros(len(tops(keys)) - 1, np.int64), fakes)


def violations(seen: Ints, epsilon: float, chance: float) -> Iterator[str]:
    """The tampering check of the (bins,) answers."""
    pilot = Responses(seen, epsilon)
    if implausible(seen, seen.sum(), pilot.base, pilot.base + pilot.gain, chance):
        yield "the users' answers agree more than their noise allows"


def histogram(sums: Sequence[RoundSum[Any]], keys: int, users: float) -> Histogram:
    """Of all the ``users``, of whom the pilot is a sample. Without one, no bin is known."""
    top = tops(keys)[1:]
    if not (pilot := _pilot(sums)):
        return Histogram(top, np.zeros(len(top)), users)
    # The fullest bin has the most sampling error.
    variance = float((pilot.seen * (1 - pilot.seen / pilot.users)).max())
    return _scaled(pilot, keys, users, variance)


def chosen_bound(
    sums: Sequence[RoundSum[Any]], keys: int, variance: Callable[[int, float], float]
) -> int:
    """The bound of least mean squared error, given a frequency's ``variance(bound, users)``.

    Local noise is too large to guard against the worst case, a key that every user holds. So the
    keys are taken to follow Zipf's law, with none rarer than if all were alike. Users are taken to
    be at the top of their bin, since a tail may hide in the noise.
    """
    if not (pilot := _pilot(sums)):
        return min(_GUESS, keys)
    found = _scaled(pilot, keys, 1, pilot.users * pilot.base).denoised()
    zipf = 1 / np.arange(1, keys + 1)
    share = np.maximum(zipf[:_LEADING] / zipf.sum(), 1 / keys)
    model = Workload(1, share, np.ones(len(share)), found.tops.astype(float), found.users)
    users = pilot.users * (1 - PILOT_SHARE) / PILOT_SHARE
    return best_bound(
        keys,
        lambda bound: variance(bound, users),
        lambda bound: math.sqrt(np.mean((model.holders() - model.holders(bound)) ** 2)),
    )


def _pilot(sums: Sequence[RoundSum[Any]]) -> Responses | None:
    pilots = (s for s in sums if s.cohort == PILOT and not s.failed and s.total[0])
    return next((Responses(s.total[1:], s.protocol.epsilon) for s in pilots), None)


def _scaled(pilot: Responses, keys: int, users: float, variance: float) -> Histogram:
    """``variance`` is that of a bin's reports."""
    sd = math.sqrt(variance + _UNSEEN) / (pilot.users * pilot.gain)
    return Histogram(tops(keys)[1:], users * pilot.shares[1:], users * sd)
