"""What a statistic makes of a query's sums."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from fedfreq.arrays import Floats
from fedfreq.protocols.base import Estimate


@dataclass(frozen=True, eq=False)
class Answer:
    """``columns`` follow the estimate's arrays, and are in the user's units.

    Each of the further ``tables`` has a column `row`, with positions in those arrays.
    """

    estimate: Estimate
    columns: Mapping[str, Floats] = field(default_factory=dict)
    tables: Mapping[str, Mapping[str, NDArray[Any]]] = field(default_factory=dict)
