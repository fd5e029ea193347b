"""Whether one more round fits a node's budget: plain addition, and Renyi filters beside it.

A round is admitted while any one total holds, and the totals split the delta. The argument, for a
server that picks each round after seeing the last, with L the privacy loss of the transcript:

1. Addition. A round's loss passes its epsilon only in an event of chance delta, so transcripts
   that end within this total add at most its share of delta to E[(1 - e^(epsilon - L))+].
2. A filter of order a (Feldman and Zrnic, 2021). With D the sum of the rounds' divergences,
   e^((a - 1)(L - D)) is a supermartingale. So transcripts that end within this total add at most
   the filter's share, by `renyi.to_epsilon`.
3. Totals only grow, and which ones held is a function of the transcript, so the shares add. One
   more share pays for what divergences leave out: a breach of the secure sum, and `renyi.CUT`.
4. The rounds before the first with known noise are only added up, against the whole delta. All
   later ones are then one mechanism, whose budget is what those left, by addition again.
5. A period of `Limits.days` is checked, at its last round, together with some earlier rounds.
   Leaving those out only lowers each total, since the rounds of step 4 are the ledger's first and
   not the period's. So a period's split of delta does not depend on when the server asks.

Within one query of one table, the pilot and the rest hold different users. Given the coins, which
do not depend on the data, a user pays for only one, so every total counts the dearer. Each round
is priced under both adjacencies; once one protects against replacement only, all count that way.
That price ignores the noise on the number of users, so the rounds that promise to hide it must
also fit by themselves, priced for adding or removing a user.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import chain, takewhile

import numpy as np

from fedfreq.errors import RefusedError
from fedfreq.privacy import renyi
from fedfreq.protocols.base import Cost
from fedfreq.summation import BREACH

# Shares of delta. A filter's epsilon grows only as the log of its share, so addition keeps nearly
# all: enough for nine queries at the default max-delta and one at the default delta.
_ADDITION, _FILTERS, _FAILURES = 0.91, (0.07, 0.01, 0.009), 0.001
_USUAL_DELTA = 1e-6  # that of a default query, whose epsilon is 1
_SLACK = 1 + 1e-9  # rounding in sums of floats
_USED_UP = 0.99  # calibration leaves a little of a query's epsilon unspent
_DAY = 86_400
MOST_REPEATS = 1000  # where `repeats` stops counting


@dataclass(frozen=True)
class Entry:
    """One answered round. ``epsilon`` is under its own ``adjacency``; ``source`` is the table.

    The divergences are at `renyi.ORDERS`, and empty if the round's noise is not known.
    """

    query: str
    pseudonym: int
    round: int
    part: str
    adjacency: str
    epsilon: float
    replace_epsilon: float
    delta: float
    source: str = ""
    what: str = ""
    time: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    divergences: renyi.Divergences = ()
    replace_divergences: renyi.Divergences = ()

    @property
    def owner(self) -> tuple[str, int]:
        """The same for all of one node's rounds in a query."""
        return self.query, self.pseudonym


@dataclass(frozen=True)
class Limits:
    """With ``days``, the total holds for the rounds within any period of that length."""

    query: Cost
    total: Cost
    allow_noiseless: bool = False
    days: float = 0.0

    @property
    def filters(self) -> bool:
        """Whether delta can spare the filters' share. If not, addition has all of it.

        It cannot where usual queries would run out of delta before they run out of epsilon.
        """
        return _ADDITION * self.total.delta >= _USUAL_DELTA * self.total.epsilon


def adjacency_of(entries: Iterable[Entry]) -> str:
    return "replace" if any(entry.adjacency == "replace" for entry in entries) else "add-remove"


def counting(entries: Iterable[Entry], days: float = 0.0, now: str = "") -> list[Entry]:
    """The entries in the budget. Noiseless ones, which an operator has to allow, are outside it."""
    end = datetime.fromisoformat(now) if now else datetime.now(UTC)
    return [
        entry
        for entry in entries
        if math.isfinite(entry.epsilon)
        and (not days or (end - datetime.fromisoformat(entry.time)).total_seconds() <= days * _DAY)
    ]


def spent(entries: Sequence[Entry], adjacency: str = "") -> Cost:
    """The most that any one user has spent by addition, by default under ``adjacency_of``."""
    entries = counting(entries)
    replacing = (adjacency or adjacency_of(entries)) == "replace"
    prices = _total(entries, lambda e: (e.replace_epsilon if replacing else e.epsilon, e.delta), 2)
    return Cost(*prices)


def composed(entries: Sequence[Entry], limits: Limits, now: str = "") -> float:
    """The least total epsilon under which a whole ledger is admitted, at the limits' delta."""
    delta, days, filters = limits.total.delta, limits.days, limits.filters
    entries = counting(entries)
    opening = list(takewhile(lambda entry: not entry.divergences, entries))
    parts = [counting(part, days, now) for part in (opening, entries[len(opening) :])]
    hiding = ([entry for entry in part if entry.adjacency != "replace"] for part in parts)
    epsilon = _composed(*hiding, adjacency="add-remove", delta=delta, filters=filters)
    if adjacency_of(chain(*parts)) == "replace":
        return max(epsilon, _composed(*parts, adjacency="replace", delta=delta, filters=filters))
    return epsilon


def _composed(
    opening: list[Entry], later: list[Entry], *, adjacency: str, delta: float, filters: bool
) -> float:
    first, added = spent(opening, adjacency), spent(later, adjacency)
    left = delta * _SLACK - first.delta
    totals = [added.epsilon if added.delta <= (_ADDITION if filters else 1) * left else math.inf]
    if filters and len(later) * (BREACH + renyi.CUT) <= _FAILURES * left:
        sums = _total(later, lambda entry: _divergences(entry, adjacency), len(renyi.ORDERS))
        totals += map(renyi.to_epsilon, sums, renyi.ORDERS, (share * left for share in _FILTERS))
    return first.epsilon + max(min(totals), 0)


def check(past: Sequence[Entry], entry: Entry, limits: Limits) -> None:
    """Refuse an entry that repeats a round, or passes a limit."""
    costs = (entry.epsilon, entry.replace_epsilon, entry.delta)
    if not all(cost >= 0 for cost in costs) or (math.inf in costs and not limits.allow_noiseless):
        raise RefusedError("a noiseless query needs allow-noiseless in the node's config")
    same_query = [e for e in past if e.owner == entry.owner]
    if any(e.round == entry.round for e in same_query):
        raise RefusedError("this round was answered before")
    query = spent([*same_query, entry])
    _require("max", "epsilon", query.epsilon, limits.query.epsilon)
    _require("max", "delta", query.delta, limits.query.delta)
    epsilon = composed([*past, entry], limits, entry.time)
    if math.isinf(epsilon):
        raise RefusedError(
            f"over budget: too little is left of this node's total-delta of {limits.total.delta:g}"
        )
    _require("total", "epsilon", epsilon, limits.total.epsilon)


def check_promise(past: Sequence[Entry], promise: Entry, limits: Limits) -> None:
    """Refuse rounds to come that fit neither with the divergences hoped for, nor with none."""
    try:
        check(past, replace(promise, divergences=(), replace_divergences=()), limits)
    except RefusedError:
        check(past, promise, limits)


def dearest_rest(first: Entry, query: Cost) -> Entry | None:
    """The most that a query's later rounds can cost, whatever its ``first`` leads to, if any come.

    Every total grows with every price, so any rest fits if this one does. Pure rounds are together
    one pure round. If the first states only a cost, the rest is taken to do the same.
    """
    paid = spent([first] if first.part == "all" else [])
    if first.part == "rest" or paid.epsilon >= _USED_UP * query.epsilon:
        return None
    epsilon, delta = query.epsilon - paid.epsilon, max(query.delta - paid.delta, 0)
    replacing = epsilon if first.adjacency == "replace" else renyi.most_if_replaced(epsilon, delta)
    known = first.divergences and delta
    return replace(
        first,
        round=first.round + 1,
        part="all" if first.part == "all" else "rest",
        epsilon=epsilon,
        replace_epsilon=replacing,
        delta=delta,
        divergences=renyi.most(epsilon, delta) if known else (),
        replace_divergences=renyi.most(replacing, delta) if known else (),
    )


def repeats(entries: Sequence[Entry], limits: Limits) -> int:
    """How many more queries like the last that counts fit, up to MOST_REPEATS."""
    counted, total = counting(entries, limits.days), limits.total
    last = [entry for entry in counted if entry.owner == counted[-1].owner]
    rest = dearest_rest(last[0], spent(last)) if last[1:] and last[0].divergences else None

    def too_many(count: int) -> bool:
        """A pilot is admitted only with room for its dearest rest."""
        queries = [last] * (count - 1) + [[last[0], rest] if rest else last]
        more = [replace(e, pseudonym=-1 - n) for n, query in enumerate(queries) for e in query]
        return composed([*entries, *more], limits) > total.epsilon * _SLACK

    return bisect_left(range(1, MOST_REPEATS + 1), True, key=too_many)


def _require(scope: str, name: str, cost: float, limit: float) -> None:
    if not cost <= limit * _SLACK:
        raise RefusedError(
            f"over budget: {name} would reach {cost:.3g}, and this node's {scope}-{name} is "
            f"{limit:g}"
        )


def _divergences(entry: Entry, adjacency: str) -> renyi.Divergences:
    replacing = adjacency == "replace"
    if known := entry.replace_divergences if replacing else entry.divergences:
        return known
    if entry.delta:  # with that chance, the round may reveal everything
        return (math.inf,) * len(renyi.ORDERS)
    return renyi.of_pure(entry.replace_epsilon if replacing else entry.epsilon)


def _total(
    entries: Iterable[Entry], prices: Callable[[Entry], Sequence[float]], size: int
) -> list[float]:
    """Add up each of ``size`` prices, counting only the dearer of a pilot and its rest."""
    queries: dict[object, dict[str, np.ndarray]] = defaultdict(
        lambda: defaultdict(lambda: np.zeros(size))
    )
    for entry in entries:
        queries[entry.owner, entry.source][entry.part] += prices(entry)
    each = (parts["all"] + np.maximum(parts["pilot"], parts["rest"]) for parts in queries.values())
    return list(map(float, sum(each, np.zeros(size))))
