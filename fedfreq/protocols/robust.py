"""The estimator `robust`, for any protocol: its default one, without the spoiled cohorts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fedfreq.arrays import Floats
from fedfreq.domain import Domain
from fedfreq.errors import RoundFailedError
from fedfreq.protocols.base import PILOT, Estimate, Estimator, Protocol, RoundSum
from fedfreq.protocols.checks import violations

FEWEST_COHORTS = 5  # with fewer, the median cohort is too poor a yardstick
# One normal error passes this many times its median size in 4 cohorts of 100, and the largest of
# many items' errors hardly ever. Losing an honest cohort costs only its users.
_FAR = 3.0
_ROUNDING = 1e-6  # users


def robust(sums: Sequence[RoundSum[Any]], domain: Domain) -> Estimate:
    """Leave out the cohorts whose sums fail a check, and then those far from the median cohort.

    While under half are spoiled, each item's median lies between two honest cohorts, and the median
    distance from those medians is at most an honest cohort's. So a spoiled cohort that stays in
    pulls no count more than _FAR times as far as an honest one does. A pilot has nothing to be
    compared with, and is never read.
    """
    kind: type[Protocol] = type(sums[-1].protocol)
    cohorts = defaultdict(list)
    for ended in sums:
        cohorts[ended.cohort].append(ended)
    cohorts.pop(PILOT, None)
    failing = {sums[place].cohort for place, _ in violations(sums)}
    kept = {cohort: own for cohort, own in cohorts.items() if cohort not in failing}
    if not kept:
        raise RoundFailedError("every round was tampered with, so no robust reading is left")
    estimators = kind.estimators()
    # One cohort discovers too few items to be compared with another.
    compared = len(kept) >= FEWEST_COHORTS and not kind.discovers
    read = _near_median(kept, estimators[kind.quick_estimator()], domain) if compared else set(kept)
    estimate = estimators[kind.default_estimator()]([s for s in sums if s.cohort in read], domain)
    left_out = sorted(cohort + 1 for cohort in cohorts.keys() - read)
    warnings = []
    if left_out:
        warnings.append(
            f"The robust reading left out {len(left_out)} of {len(cohorts)} rounds, and counts "
            "only the users of the others."
        )
    if not compared:
        warnings.append(
            "The robust reading relied on each round's own checks: to compare rounds it needs a "
            f"list of items, and {FEWEST_COHORTS} rounds that pass."
        )
    facts = {**estimate.facts, "rounds_left_out": left_out}
    return replace(estimate, facts=facts, warnings=(*warnings, *estimate.warnings))


def _near_median(
    cohorts: Mapping[int, Sequence[RoundSum[Any]]], estimator: Estimator, domain: Domain
) -> set[int]:
    """The cohorts that pull no item's count, and no item's sum of values, far from the median's.

    The pull is in users, so a cohort that claims many more of them is held to a closer match.
    """
    readings = {}
    for cohort, sums in cohorts.items():
        with suppress(RoundFailedError):  # the pass that tells who holds the items may have failed
            readings[cohort] = estimator(sums, domain)
    if not readings:
        return set(cohorts)
    shares = np.array([_shares(estimate) for estimate in readings.values()])
    users = np.array([estimate.users for estimate in readings.values()])
    pull = users * np.abs(shares - np.median(shares, axis=0)).max(axis=1)
    near = pull <= _FAR * np.median(pull) + _ROUNDING
    return {cohort for cohort, is_near in zip(readings, near, strict=True) if is_near}


def _shares(estimate: Estimate) -> Floats:
    """Each item's holders and, with values, the sum of their values, as shares of the users."""
    sums = [] if estimate.mean is None else [estimate.frequency * estimate.mean]
    return np.asarray(np.nan_to_num(np.concatenate([estimate.frequency, *sums])))
