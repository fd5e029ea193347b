"""The report of a sweep."""

from pathlib import Path
from typing import Any

from fedfreq.privacy.guarantee import HIDDEN, who_is_trusted
from fedfreq_simulations.report import page
from fedfreq_simulations.report.curves import MAX_LINES, MAX_PANELS, curves_figure
from fedfreq_simulations.report.lines import default_plots, panels
from fedfreq_simulations.studies.columns import SETTINGS, words
from fedfreq_simulations.studies.points import shown
from fedfreq_simulations.studies.store import RESULTS, Sweep
from fedfreq_simulations.studies.study import Plot

_LISTED = 2000


def sweep_page(folder: Path) -> str:
    sweep = Sweep.read(folder)
    about, summary = sweep.about, sweep.summary()
    plots = [Plot(**figure) for figure in about["figures"]] or list(default_plots(sweep))
    fixed = [
        [words(name), shown(values[0])]
        for name in sweep.table.column_names
        if name in SETTINGS
        and len(values := sweep.table[name].unique().to_pylist()) == 1
        and values[0] is not None
    ]
    listed = f"Means over the repeats. {RESULTS} has every trial and every measure."
    if len(summary) > _LISTED + 1:
        listed += f" Only the first {_LISTED:,} points are listed."
    return page.page(
        about["title"],
        [
            page.tag("p", about["about"]),
            *page.warnings(sweep.notes()[:50]),
            *(_figure(sweep, plot, number) for number, plot in enumerate(plots, 1)),
            page.tag("h2", "What was simulated"),
            page.terms(_account(sweep)),
            page.tag("h2", "Results"),
            page.tag("p", listed),
            page.table(summary[: _LISTED + 1]),
            page.folded("Settings of every trial", page.table([["setting", "value"], *fixed])),
        ],
    )


def _figure(sweep: Sweep, plot: Plot, number: int) -> page.Html:
    about = plot.title or f"{', '.join(map(words, plot.y))} against {words(plot.x)}"
    drawn = panels(sweep, plot)
    if not drawn:
        return page.tag("p", f"No trial finished for the figure of {about}.")
    if len(drawn) > MAX_PANELS or max(map(len, drawn.values())) > MAX_LINES:
        return page.tag(
            "p",
            f"The figure of {about} would have over {MAX_PANELS} panels or {MAX_LINES} lines: "
            "narrow it with `where` in the study's [[figures]], and give --resume.",
        )
    return page.image(curves_figure(plot, drawn, sweep.folder, f"figure-{number}"), about)


def _account(sweep: Sweep) -> list[tuple[str, str]]:
    rows = [row for group in sweep.by_point.values() for row in group]

    def distinct(column: str, among: list[dict[str, Any]] = rows) -> list[Any]:
        return sorted({row[column] for row in among} - {None})

    def span(column: str, among: list[dict[str, Any]]) -> str:
        values = distinct(column, among)
        return " to ".join(dict.fromkeys(map(shown, (values[0], values[-1]))))

    entries = [
        (
            "Released",
            "Nothing here is private: trials are seeded, and are scored against the truth. "
            "The guarantees below are those that an unseeded run with the same settings gives.",
        ),
        (
            "Trials",
            f"{len(sweep.about['points']):,} points; repeats of each: {sweep.about['repeats']:,}. "
            "A line is the mean of the repeats, and its band runs from the least to the greatest. "
            "The estimators of one axis read the same sums.",
        ),
    ]
    if False in distinct("masks"):
        skipped = "Masks cancel exactly, so trials that did not ask for them skipped them. "
        entries.append(("Masks", skipped + "Bytes and cryptographic work are counted in full."))
    guarantees: dict[tuple[str, str, str, str | None], list[dict[str, Any]]] = {}
    noised = [row for row in rows if row["epsilon_spent"] is not None]
    for row in noised:
        kind = row["protocol"], row["trust"], row["adjacency"], row.get("trust_mode")
        guarantees.setdefault(kind, []).append(row)
    for (protocol, trust, adjacency, mode), among in guarantees.items():
        said = (
            f"Promised epsilon {span('epsilon', among)}; spent {span('epsilon_spent', among)} with "
            f"delta {span('delta_spent', among)}, for {HIDDEN[adjacency]}. "
            f"Trusted: {who_is_trusted(trust, mode)}"
        )
        entries.append((", ".join(filter(None, (protocol, f"{trust} noise", mode))), said))
    if len(noised) < len(rows):
        entries.append(("No noise", "Trials at epsilon inf give no differential privacy."))
    return [*entries, ("Versions", "; ".join(distinct("versions")))]
