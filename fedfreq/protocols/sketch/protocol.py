"""The sketch as a protocol: its options, and who designs and reads its rounds.

The encoder and the privacy argument are in mechanism.py, which is all that a node loads.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fedfreq.arrays import Ints
from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.option import Option
from fedfreq.protocols.base import (
    MAX_CELLS,
    Ask,
    Estimate,
    Estimator,
    Proposal,
    Protocol,
    RoundSum,
    Setting,
)
from fedfreq.protocols.bounding import MAX_ITEMS
from fedfreq.protocols.sketch import tampering
from fedfreq.protocols.sketch.mechanism import MAX_ROWS, CountSketch
from fedfreq.protocols.workload import Workload

_MOST_LOSS = 0.55  # of a target; the rest is for the top items' other errors


@dataclass(frozen=True)
class Sketch(CountSketch):
    options: ClassVar = {
        "max_items": MAX_ITEMS,
        "rows": Option(int, None, "Rows of the sketch.", low=1, high=MAX_ROWS),
        "width": Option(int, None, "Cells in a row.", low=2, high=MAX_CELLS),
        "hashes": Option(
            str,
            None,
            "What rounds share.",
            choices=("hybrid", "shared", "fresh"),
            may_change="always",
        ),
        "target_error": Option(
            float,
            None,
            "Largest error in any frequency.",
            low=1e-9,
            high=1,
            may_change="after the pilot",
        ),
        "sizing_rule": Option(
            str, None, "How to size the table.", choices=("forecast", "two-phase")
        ),
    }

    @classmethod
    def settle(cls, options: dict[str, Any], estimator: str | None) -> dict[str, Any]:
        if (options["rows"] or 1) * (options["width"] or 1) > MAX_CELLS:
            raise InputError(f"a sketch holds at most {MAX_CELLS:,} cells: lower --rows or --width")
        if options["width"] and options["target_error"]:
            raise InputError("give --width or --target-error, not both")
        # The forecast is of the joint decoder, and the published median has a rule of its own.
        suited = "two-phase" if estimator == "median" else "forecast"
        return options | {"sizing_rule": options["sizing_rule"] or suited}

    @classmethod
    def wants_pilot(cls, setting: Setting) -> bool:
        return bool(cls._design(setting).wants_pilot)

    @classmethod
    def splits_budget(cls, setting: Setting) -> bool:
        return bool(cls._design(setting).splits_budget)

    @classmethod
    def broken_promise(cls, setting: Setting, estimate: Estimate) -> str | None:
        """A pilot can miss a few users with many items, whom the rounds then show."""
        target, loss = setting.options.target_error, estimate.facts.get("loss_share", 0)
        if not target or loss <= _MOST_LOSS * target:
            return None
        return (
            f"--target-error {target:g} is not assured: users with many items, whom the pilot did "
            f"not see, may hide {loss:.2g} of a frequency. A larger --max-items would keep more."
        )

    @classmethod
    def next_round(cls, setting: Setting, past: Sequence[RoundSum[Any]]) -> Ask[Any] | None:
        ask: Ask[Any] | None = cls._design(setting).next_round(past)
        return ask

    @classmethod
    def propose(
        cls, setting: Setting, workload: Workload, fits: Callable[[Protocol], bool]
    ) -> Proposal | None:
        from fedfreq.protocols.sketch.proposal import propose

        return propose(cls._design(setting), workload, fits)

    @classmethod
    def estimators(cls) -> Mapping[str, Estimator]:
        from fedfreq.protocols.sketch.bayes import bayes
        from fedfreq.protocols.sketch.median import median

        return {"bayes": bayes, "median": median}

    @classmethod
    def measure(cls, sums: Sequence[RoundSum[Any]], domain: Domain, only: int | None = None) -> Any:
        from fedfreq.protocols.sketch.bayes import measure

        return measure(sums, domain, only)

    def random_reports(self, fakes: int, domain: Domain, rng: np.random.Generator) -> Ints:
        return tampering.random_reports(self, fakes, domain, rng)

    def maximal_reports(
        self, fakes: int, targets: Ints, domain: Domain, rng: np.random.Generator
    ) -> Ints:
        return tampering.maximal_reports(self, fakes, targets, domain, rng)

    def violations(self, total: Ints, inflation: float, chance: float) -> Iterator[str]:
        yield from super().violations(total, inflation, chance)
        yield from tampering.violations(self, total, inflation, chance)

    @classmethod
    def _design(cls, setting: Setting) -> Any:
        from fedfreq.protocols.sketch.design import DESIGNS

        return DESIGNS[setting.options.sizing_rule](cls, setting)
