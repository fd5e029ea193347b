"""A study's own metrics: functions of a trial's result, each of which becomes a column."""

import pkgutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from fedfreq.errors import InputError
from fedfreq.protocols.base import Estimate
from fedfreq.results.result import Result
from fedfreq.simulation.evaluation import padded


class _Scored(Result):
    """Its estimate lines up with its truth, which also has the strings that were not found."""

    @property
    def estimate(self) -> Estimate:
        return padded(self.answer.estimate, self.truth) if self.truth else self.answer.estimate


@dataclass(frozen=True)
class Metric:
    """``source`` is `module:name` or, in a study given in Python, the function itself."""

    column: str
    source: str | Callable[[Result], Any]

    @property
    def name(self) -> str:
        """What identifies it in a sweep's digest."""
        if isinstance(self.source, str):
            return self.source
        named = self.source if hasattr(self.source, "__qualname__") else type(self.source)
        return f"{named.__module__}:{named.__qualname__}"

    def function(self) -> Callable[[Result], Any]:
        found: Any = self.source
        try:
            found = pkgutil.resolve_name(found) if isinstance(found, str) else found
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"cannot load the metric {self.source}: {error}") from error
        if not callable(found):
            raise InputError(f"the metric {self.column} must be a function, or its module:name")
        function: Callable[[Result], Any] = found
        return function

    def of(self, result: Result) -> float | None:
        function = self.function()
        try:
            value = function(_Scored(result.domain, result.answer, result.info, result.truth))
        except Exception as error:
            raise InputError(f"the metric {self.column} raised {error!r}") from error
        try:
            return None if value is None else float(value)
        except (TypeError, ValueError):
            raise InputError(f"the metric {self.column} must return one number") from None


def read_metrics(table: Mapping[str, Any], taken: Collection[str]) -> list[Metric]:
    """From a study's `[metrics]`, whose names must differ from the ``taken`` ones."""
    metrics = [Metric(column, source) for column, source in table.items()]
    for metric in metrics:
        if metric.column in taken:
            raise InputError(f"the metric {metric.column} needs a name that is no column or axis")
        metric.function()
    return metrics
