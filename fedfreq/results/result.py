"""The result of a query: a table of estimates, and an account of how they were made."""

from __future__ import annotations

import html
import platform
import time
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fedfreq
from fedfreq.arrays import Floats
from fedfreq.domain import Domain
from fedfreq.errors import InputError, TargetMissedError
from fedfreq.protocols.base import Estimate
from fedfreq.results import text, views
from fedfreq.statistic import Answer

if TYPE_CHECKING:
    import pandas
    import pyarrow

    from fedfreq.simulation.evaluation import Truth


_SHOWN = 10  # items


@dataclass(eq=False, repr=False)
class Result:
    """``info`` is the content of run.json. ``truth`` is known to simulations only."""

    domain: Domain
    answer: Answer
    info: dict[str, Any]
    truth: Truth | None = None

    @property
    def estimate(self) -> Estimate:
        return self.answer.estimate

    def table(self, top: int | None = None, with_truth: bool = False) -> pyarrow.Table:
        """One row an item, most frequent first, with means in the user's units.

        A breakdown has those rows for each group in turn.
        """
        from fedfreq.results.tables import estimates

        return estimates(self.domain, self.answer, top, self._true_columns() if with_truth else {})

    def quantiles(self) -> pyarrow.Table:
        return self._further("quantiles")

    def histogram(self) -> pyarrow.Table:
        return self._further("histogram")

    def tables(self, top: int | None = None) -> dict[str, pyarrow.Table]:
        """Each table by the name of its file, with any truth."""
        further = {name: self._further(name) for name in self.answer.tables}
        return {"estimates": self.table(top, with_truth=True), **further}

    def to_pandas(self) -> pandas.DataFrame:
        return self.table().to_pandas()

    def finish(self, engine: str, began: float, folder: Path | None) -> None:
        """Note where it ran and how long it took, and write it to ``folder`` if there is one."""
        self.info |= {"engine": engine, "seconds": round(time.perf_counter() - began, 3)}
        if folder:
            from fedfreq.results.files import write_result

            write_result(self.tables(), self.info, folder)

    def checked(self) -> Result:
        """The result, unless it shows that a promised accuracy was missed."""
        if missed := self.info["target_missed"]:
            error = TargetMissedError(f"{missed} `fedfreq decode` still gives the estimates.")
            error.result = self
            raise error
        return self

    def __repr__(self) -> str:
        return "\n".join([*self._above(), *text.lines(self._top()), *self._below()])

    def _repr_html_(self) -> str:
        def tags(tag: str, texts: list[str]) -> str:
            return "".join(f"<{tag}>{html.escape(entry)}</{tag}>" for entry in texts if entry)

        shown = ""
        for title, (header, *rows) in self._top():
            body = "".join(f"<tr>{tags('td', [cell or ' ' for cell in row])}</tr>" for row in rows)
            shown += f"{tags('p', [title])}<table><tr>{tags('th', header)}</tr>{body}</table>"
        return tags("p", self._above()) + shown + tags("p", self._below())

    def _further(self, name: str) -> pyarrow.Table:
        from fedfreq.results.tables import further

        if name not in self.answer.tables:
            raise InputError(f"only --statistic distribution gives {name}")
        return further(self.domain, self.answer, name)

    def _true_columns(self) -> dict[str, Floats | None]:
        if not self.truth:
            return {}
        means = {"mean": self.truth.mean} if self.domain.has_values else {}
        plain = {name: true for name, true in self.truth.columns.items() if true.ndim == 1}
        return {"frequency": self.truth.frequency, **means, **plain}

    def _above(self) -> list[str]:
        warnings = text.warnings(self.info)
        return [*warnings, ""] if warnings else []

    def _below(self) -> list[str]:
        return [f"{term + ':':<9} {said}" for term, said in text.account(self.info).items()]

    def _top(self) -> list[views.View]:
        return views.of_run(self.tables(None if self.domain.groups else _SHOWN), _SHOWN)


@cache
def versions() -> dict[str, str]:
    installed = {name: version(name) for name in ("flwr", "numpy")}
    return {"fedfreq": fedfreq.__version__, "python": platform.python_version(), **installed}
