"""Checks a query's sums for what honest nodes cannot produce."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from fedfreq.protocols.base import MOST_CHECKS, RoundSum

# The most often that the checks of one query fail on honest sums. Each check bounds its own chance
# for any data, given the rounds before it, and the union bound adds those up.
FALSE_ALARM = 1e-4


def check_chance(rounds: int) -> float:
    """What one check may take, where a protocol's and one more are made on each of ``rounds``.

    A third of FALSE_ALARM goes to the pilot when it ends, to the rounds, and to their pools.
    """
    return FALSE_ALARM / 3 / (MOST_CHECKS + 1) / rounds


def violations(sums: Sequence[RoundSum[Any]]) -> Iterator[tuple[int, str]]:
    """The position of each of the ``sums`` that fails a check, with the first reason."""
    for place, ended in enumerate(sums):
        chance = check_chance(len(sums))
        found = ended.protocol.violations(ended.total, ended.variance_inflation, chance)
        if reason := next(iter(found), None):
            yield place, reason


def pooled_violations(sums: Sequence[RoundSum[Any]]) -> Iterator[str]:
    """Cohorts that were asked the same add up to one larger sum, where a thin attack shows."""
    pools: dict[Any, dict[int, RoundSum[Any]]] = defaultdict(dict)
    for ended in sums:
        pools[ended.protocol][ended.cohort] = ended  # the same users twice would not be independent
    for protocol, pool in pools.items():
        if len(pool) > 1:
            total = sum(ended.total for ended in pool.values())
            inflation = sum(ended.variance_inflation for ended in pool.values())
            yield from protocol.violations(total, inflation, check_chance(len(sums)))
