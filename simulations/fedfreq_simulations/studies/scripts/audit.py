"""Every built-in protocol's claimed epsilon, against the lower bound of its audit."""

from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from fedfreq.protocols.registry import BUILT_IN
from fedfreq_simulations.studies.scripts import Row, Script
from fedfreq_strategies.collection import Progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The effort at each epsilon. A smaller epsilon needs more trials for the same relative error.
_FULL, _QUICK = {1.0: 1.0, 2.0: 0.25, 4.0: 0.1}, {2.0: 0.005}


def rows(quick: bool, inputs: Mapping[str, Path], progress: Progress) -> Iterator[Row]:
    from fedfreq_simulations.auditing.running import audit

    efforts = _QUICK if quick else _FULL
    points = list(product(BUILT_IN, efforts))
    for number, (name, epsilon) in enumerate(points):
        progress(f"{name} at epsilon {epsilon:g}", number / len(points))
        result = audit(name, epsilon=epsilon, effort=efforts[epsilon], seed=number)
        main = (case for case in result.cases if not case.pilot_only)
        weakest, *_, best = sorted(main, key=lambda case: case.lower_bound)
        yield {
            "protocol": name,
            "local": result.options.local,
            "epsilon": epsilon,
            "claimed_epsilon": best.claimed_epsilon,
            "lower_bound": best.lower_bound,
            "refuted": result.refuted,
            "lowest_bound": weakest.lower_bound,
            "lowest_case": f"{weakest.name} ({weakest.adjacency})",
        }


def draw(figure: "Figure", rows: list[Row]) -> None:
    from fedfreq_simulations.report.drawing import COLOURS

    def column(name: str, **where: object) -> list[float]:
        return [row[name] for row in rows if where.items() <= row.items()]

    whole, shares = figure.subplots(1, 2, width_ratios=(2, 3))
    names, epsilons = (list(dict.fromkeys(column(name))) for name in ("protocol", "epsilon"))
    whole.plot([0, epsilons[-1]], [0, epsilons[-1]], "k--", linewidth=1, label="the claim")
    for local, marker, label in ((True, "o", "local reports"), (False, "x", "noise in the sum")):
        claimed, audited = (
            column(name, local=local) for name in ("claimed_epsilon", "lower_bound")
        )
        whole.plot(claimed, audited, marker, color=COLOURS[-1], fillstyle="none", label=label)
    whole.set(xlabel="claimed epsilon", ylabel="audited lower bound, at 99% confidence")
    whole.legend()

    for number, (epsilon, colour) in enumerate(zip(epsilons, COLOURS, strict=False)):
        places = [place + 0.18 * (number - (len(epsilons) - 1) / 2) for place in range(len(names))]
        best, lowest = (
            [bound / epsilon for bound in column(name, epsilon=epsilon)]
            for name in ("lower_bound", "lowest_bound")
        )
        shares.hlines(places, lowest, best, colour, linewidth=0.8)
        shares.plot(best, places, "o", color=colour, markersize=3, label=f"epsilon {epsilon:g}")
    shares.axvline(1, color="k", linestyle="--", linewidth=1)
    shares.set_yticks(range(len(names)), list(map(str, names)))
    shares.set(xlabel="bound over claim (the line runs to the weakest case)", xlim=(0, None))
    shares.invert_yaxis()
    figure.legend(*shares.get_legend_handles_labels(), loc="outside upper right", ncols=4)


STUDY = Script(
    "Claimed against audited epsilon",
    "Each built-in protocol's real encoder and noise are run on extreme neighbouring users. The "
    "rates at which a test tells them apart give a lower bound on epsilon, at 99% confidence. A "
    "bound above the claim would refute it. One just below shows that the claim is nearly exact. "
    "The bounds shown leave out pilots that have users of their own.",
    rows,
    draw,
)
