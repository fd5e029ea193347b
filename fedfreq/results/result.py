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

import numpy as np

import fedfreq
from fedfreq.arrays import Floats
from fedfreq.domain import Domain
from fedfreq.errors import TargetMissedError
from fedfreq.protocols.base import Estimate
from fedfreq.results import text

if TYPE_CHECKING:
    import pandas
    import pyarrow

    from fedfreq.simulation.evaluation import Truth


@dataclass(eq=False, repr=False)
class Result:
    """``info`` is the content of run.json. ``truth`` is known to simulations only."""

    domain: Domain
    estimate: Estimate
    info: dict[str, Any]
    truth: Truth | None = None

    def table(self, top: int | None = None, with_truth: bool = False) -> pyarrow.Table:
        """One row an item, most frequent first, with means in the user's units."""
        import pyarrow

        estimate, truth = self.estimate, self.truth
        columns: dict[str, Floats | None] = {
            "frequency": estimate.frequency,
            "low": estimate.low,
            "high": estimate.high,
            "count": estimate.frequency * estimate.users,
        }
        means = {name: getattr(estimate, name) for name in ("mean", "mean_low", "mean_high")}
        if with_truth and truth:
            columns["true_frequency"], means["true_mean"] = truth.frequency, truth.mean
        if self.domain.has_values:
            columns |= {k: v if v is None else self.domain.unscale(v) for k, v in means.items()}
        order = np.argsort(-estimate.frequency, kind="stable")[:top]
        table = {"item": pyarrow.array([self.domain.items[i] for i in order.tolist()], "string")}
        for name, column in columns.items():
            values = np.full(len(order), np.nan) if column is None else column[order]
            table[name] = pyarrow.array(values, "float64", mask=np.isnan(values))
        detected = [None] * len(order) if estimate.detected is None else estimate.detected[order]
        return pyarrow.table(table | {"detected": pyarrow.array(detected, "bool")})

    def to_pandas(self) -> pandas.DataFrame:
        return self.table().to_pandas()

    def finish(self, engine: str, began: float, folder: Path | None) -> None:
        """Note where it ran and how long it took, and write it to ``folder`` if there is one."""
        self.info |= {"engine": engine, "seconds": round(time.perf_counter() - began, 3)}
        if folder:
            from fedfreq.results.files import write_result

            write_result(self.table(with_truth=True), self.info, folder)

    def checked(self) -> Result:
        """The result, unless it shows that a promised accuracy was missed."""
        if missed := self.info["target_missed"]:
            error = TargetMissedError(f"{missed} `fedfreq decode` still gives the estimates.")
            error.result = self
            raise error
        return self

    def __repr__(self) -> str:
        return "\n".join([*self._above(), *text.aligned(self._top()), "", *self._below()])

    def _repr_html_(self) -> str:
        def tags(tag: str, texts: list[str]) -> str:
            return "".join(f"<{tag}>{html.escape(entry)}</{tag}>" for entry in texts if entry)

        header, *rows = self._top()
        body = "".join(f"<tr>{tags('td', [cell or ' ' for cell in row])}</tr>" for row in rows)
        table = f"<table><tr>{tags('th', header)}</tr>{body}</table>"
        return tags("p", self._above()) + table + tags("p", self._below())

    def _above(self) -> list[str]:
        warnings = text.warnings(self.info)
        return [*warnings, ""] if warnings else []

    def _below(self) -> list[str]:
        return [f"{term + ':':<9} {said}" for term, said in text.account(self.info).items()]

    def _top(self) -> list[list[str]]:
        return text.cells(self.table(10, with_truth=True).to_pylist())


@cache
def versions() -> dict[str, str]:
    installed = {name: version(name) for name in ("flwr", "numpy")}
    return {"fedfreq": fedfreq.__version__, "python": platform.python_version(), **installed}
