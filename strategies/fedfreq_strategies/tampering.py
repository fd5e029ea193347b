"""What the server can do about false vectors: screen those that it sees, and check the sums."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.configs import RoundConfig
from fedfreq.errors import FedfreqError, MalformedError, RoundFailedError
from fedfreq.protocols.base import OVERFULL, PILOT
from fedfreq.protocols.checks import check_chance, pooled_violations, violations

from .query import Query, Round

OVER_CLAIM = "more users than a node may claim; if they are real, raise --node-users"
_WRONGLY_LEFT_OUT = 1e-9  # the chance that its noise puts an honest node past the bound
_SPOILED = "its sum was not used, because "
_NAMED = 3  # rounds and reasons in a warning


class OverClaimError(MalformedError):
    """A node's vector needs more users than --node-users."""


def screen(config: RoundConfig, node_users: int | None) -> Callable[[Ints], None] | None:
    """A test of the leading cells of one node's vector, if the server sees it and has a bound.

    A user moves any cell by at most 1, so a large cell claims users as much as the count does.
    """
    if not node_users or config.aggregator.hides_vectors:
        return None
    share = 0.0 if config.central else config.inflation(1)
    limits = node_users + config.protocol.noise_limits(share, _WRONGLY_LEFT_OUT)

    def test(cells: Ints) -> None:
        if (np.abs(cells.astype(float)) > limits[: len(cells)]).any():
            raise OverClaimError(OVER_CLAIM)

    return test


def note_left_out(query: Query, coming: Round, nodes: int) -> None:
    """Keep a warning with the query, if the screen turned any nodes away."""
    if nodes:
        said = (
            f"{coming.name.capitalize()} left out {nodes:,} node{'s' * (nodes > 1)} that claimed "
            f"more than the {query.options.node_users:,} users of --node-users."
        )
        query.warnings = [*query.warnings, said]


def vetted(ended: Round) -> Round:
    """A pilot that fails a check counts as failed, so that it does not size the other rounds."""
    if ended.cohort == PILOT and not ended.failure:
        for _, reason in violations([ended.sum]):
            return Round(ended.config, PILOT).failed(_SPOILED + reason, asked=True)
    return ended


def review(query: Query, rounds: Sequence[Round]) -> list[str]:
    """A warning if the sums of these rounds show tampering, or else none."""
    summed = [past for past in rounds if not past.failure]
    sums = [past.sum for past in summed]
    failed = {summed[place]: reason for place, reason in violations(sums)}
    where: dict[str, list[str]] = defaultdict(list)
    for past in rounds:
        if past.failure.startswith(_SPOILED):
            where[past.failure.removeprefix(_SPOILED)].append(past.name)
        elif past in failed:
            where[failed[past]].append(past.name)
        elif _over_bound(past, query.options.node_users, check_chance(len(rounds))):
            where["there are more users than --node-users allows"].append(past.name)
    found = [f"in {_listed(names)}, {reason}" for reason, names in where.items()]
    mend = " Where only some rounds are spoiled, --estimator robust reads the others."
    if not found:
        found = [f"over all rounds, {reason}" for reason in pooled_violations(sums)]
    if not found:
        return []
    said = f"These results were tampered with, or a node is faulty: {'; '.join(found[:_NAMED])}."
    return [said + mend * (0 < len(failed) < len(sums))]


def _over_bound(past: Round, node_users: int | None, chance: float) -> bool:
    if not node_users:
        return False
    if past.failure:
        return past.failure.startswith(OVERFULL)
    noise = past.config.protocol.noise_limits(past.sum.variance_inflation, chance)[0]
    return int(past.total[0]) - int(noise) > node_users * len(past.counted)


@contextmanager
def explaining(tampered: Sequence[str]) -> Iterator[None]:
    """An estimator may fail on sums that no users could give. The error then says so."""
    try:
        with np.errstate(all="ignore") if tampered else nullcontext():
            yield
    except (ArithmeticError, LookupError, ValueError) as error:
        if not tampered or isinstance(error, FedfreqError):
            raise
        raise RoundFailedError(f"the sums cannot be read. {tampered[0]}") from error


def _listed(names: Sequence[str]) -> str:
    rest = len(names) - _NAMED
    return ", ".join(names[:_NAMED]) + f" and {rest:,} more" * (rest > 0)
