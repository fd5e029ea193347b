"""Statistics: from a user's rows to the items that a protocol counts, and back to an answer."""

from fedfreq.domain import FREQUENCY, Domain
from fedfreq.errors import InputError
from fedfreq.statistic.answer import Answer
from fedfreq.statistic.base import Statistic
from fedfreq.statistic.distribution import Distribution
from fedfreq.statistic.total import Total

__all__ = ["Answer", "Statistic", "statistic_of"]

_STATISTICS = {FREQUENCY: Statistic(), "total": Total(), "distribution": Distribution()}


def statistic_of(domain: Domain) -> Statistic:
    if domain.statistic not in _STATISTICS:
        raise InputError(f"there is no statistic {domain.statistic!r}")
    return _STATISTICS[domain.statistic]
