"""What an audit found, as audit.json and in words."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from fedfreq.options import Options
from fedfreq.results.result import versions
from fedfreq.results.text import aligned, printable

FORMAT, CONFIDENCE = 1, 0.99
_ACCOUNTING_ERROR = 1.01  # the accountant rounds up, by well under this


@dataclass(frozen=True)
class Case:
    """One kind of query under one adjacency. See docs/audit.md for the fields."""

    name: str
    adjacency: str
    rounds: int
    pilot_only: bool
    claimed_epsilon: float
    delta: float
    lower_bound: float
    ceiling: float
    accounted_epsilon: float | None
    neighbours: list[str]
    trials: int
    true_positives: int
    false_positives: int

    @property
    def refuted(self) -> bool:
        allowed = self.claimed_epsilon * _ACCOUNTING_ERROR
        return self.lower_bound > self.claimed_epsilon or (self.accounted_epsilon or 0) > allowed

    def as_json(self) -> dict[str, Any]:
        unbounded = {"accounted_epsilon": "inf"} if self.accounted_epsilon == math.inf else {}
        return asdict(self) | unbounded | {"refuted": self.refuted}


@dataclass(frozen=True, repr=False)
class Audit:
    """The bounds of all the ``cases`` hold together. ``skipped`` says why a query could not run."""

    options: Options
    effort: float
    domain_size: int | None
    cases: list[Case]
    skipped: dict[str, str]

    @property
    def worst(self) -> Case:
        """The case whose bound passes its claim by most, or else comes nearest to it.

        A pilot's own users count only if they refute it: they say nothing of the other rounds.
        """
        return max(
            self.cases,
            key=lambda c: (c.refuted, not c.pilot_only, c.lower_bound - c.claimed_epsilon),
        )

    @property
    def claimed_epsilon(self) -> float:
        return self.worst.claimed_epsilon

    @property
    def lower_bound(self) -> float:
        return self.worst.lower_bound

    @property
    def refuted(self) -> bool:
        return self.worst.refuted

    def as_json(self) -> dict[str, Any]:
        options = self.options
        asked = {
            name: getattr(options, name)
            for name in ("epsilon", "delta", "aggregation", "trust_mode", "seed")
        }
        own = {name: options.as_json()[name] for name in options.own}
        return {
            "format": FORMAT,
            "protocol": options.protocol,
            "claimed_epsilon": self.claimed_epsilon,
            "lower_bound": self.lower_bound,
            "confidence": CONFIDENCE,
            "refuted": self.refuted,
            "cases": [case.as_json() for case in self.cases],
            "skipped": self.skipped,
            "settings": asked | {"effort": self.effort, "domain_size": self.domain_size} | own,
            "versions": versions(),
        }

    def conclusion(self) -> str:
        case = self.worst
        claim = f"{self.options.protocol} claims epsilon {case.claimed_epsilon:.3g}"
        bound = f"it is at least {case.lower_bound:.3f} with {CONFIDENCE:.0%} confidence"
        if case.lower_bound > case.claimed_epsilon:
            return f"{claim}, but {bound}"
        if case.refuted:
            return f"{claim}, but the cells that one user moved cost {case.accounted_epsilon:.3g}"
        if case.ceiling <= case.claimed_epsilon:
            bound += f". So few trials could not refute a claim above {case.ceiling:.3g}"
        return f"{claim}, and {bound}"

    def __repr__(self) -> str:
        header = ["case", "adjacency", "rounds", "trials", "claimed", "lower bound", "accounted"]
        rows = [
            [
                case.name,
                case.adjacency,
                str(case.rounds),
                f"{case.trials:,}",
                *(
                    "" if epsilon is None else f"{epsilon:.3f}"
                    for epsilon in (case.claimed_epsilon, case.lower_bound, case.accounted_epsilon)
                ),
            ]
            for case in self.cases
        ]
        shown = len(header) - (not any(row[-1] for row in rows))
        weakest = min(case.lower_bound for case in self.cases)
        return "\n".join(
            [
                *aligned([row[:shown] for row in (header, *rows)]),
                *(printable(f"Skipped {name}: {why}", 300) for name, why in self.skipped.items()),
                f"Nearest: {self.worst.name}. Neighbours: {' | '.join(self.worst.neighbours)}.",
                f"The lowest bound of any case is {weakest:.3f}.",
                f"{'Refuted' if self.refuted else 'Not refuted'}: {self.conclusion()}.",
            ]
        )
