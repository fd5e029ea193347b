"""The study of discovery: how many users a string needs, beside other ways to find it."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedfreq_simulations.report.drawing import COLOURS, log_ticks
from fedfreq_simulations.studies.scripts import Row, Script
from fedfreq_simulations.studies.scripts.discovery.baselines import Baselines
from fedfreq_simulations.studies.scripts.discovery.trial import (
    DELTA,
    EPSILON,
    USERS,
    Attempt,
    found_at,
    natural_sets,
)
from fedfreq_strategies.collection import Progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RUNS, _QUICK_USERS = 10, 15_000
_SHARES = {f"{share:.0%}_found_at": share for share in (0.1, 0.25, 0.5, 0.75, 0.9)}
_TRUST = {
    "discovery": "the secure sum: most nodes add their noise",
    "trusted curator": "the server sees every string",
    "TrieHH, whole strings": "the server samples in secret, and sees the sampled strings",
    "TrieHH": "the server samples in secret, and sees the votes",
    "prefix extension": "nobody",
}


def _rows(quick: bool, inputs: Mapping[str, Path], progress: Progress) -> Iterator[Row]:
    sets, (runs, users) = natural_sets(), (1, _QUICK_USERS) if quick else (_RUNS, USERS)
    for done, (data, strings) in enumerate(sets.items()):
        trials = []
        for seed in range(runs):
            progress(data, (done + seed / runs) / len(sets))
            trials.append(Attempt.of(strings.drawn(users, seed), seed=seed))
        first = trials[0]
        ours = f"{first.result.info['cells']:,} cells", first.upload, partial(found_at, trials)
        methods = {"discovery": ours} | {
            name: (each.setting, each.upload, each.found_at)
            for name, each in Baselines(first.held, EPSILON, DELTA).tuned().items()
        }
        for method, (setting, upload, needs) in methods.items():
            counts = {column: needs(share) for column, share in _SHARES.items()}
            yield {
                "data": data,
                "method": method,
                **{column: round(n) if math.isfinite(n) else None for column, n in counts.items()},
                "upload_bytes": round(upload),
                "setting": setting,
                "trust": _TRUST[method],
            }


def _draw(figure: "Figure", rows: list[Row]) -> None:
    sets = list(dict.fromkeys(row["data"] for row in rows))
    panels = figure.subplots(1, len(sets), sharey=True, squeeze=False)[0]
    for axes, data in zip(panels, sets, strict=True):
        own = [row for row in rows if row["data"] == data]
        counts = np.array([[row[column] for column in _SHARES] for row in own], float)
        for row, users, colour in zip(own, counts, COLOURS, strict=False):
            axes.plot(users, list(_SHARES.values()), "o-", color=colour, label=row["method"], ms=3)
        axes.set(xscale="log", ylim=(0, 1), title=data, xlabel="users who hold a string")
        log_ticks(axes.xaxis, counts[np.isfinite(counts)].tolist())
    panels[0].set_ylabel("share found")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)


STUDY = Script(
    "How many users a string needs to be found without a list",
    f"Users of one string each, at epsilon {EPSILON:g} and delta {DELTA:g}. Discovery runs with "
    "its defaults. The other methods are tuned to each data set, and their chances are computed "
    "from their rules. Discovery's upload is a node's, and the others' a user's.",
    _rows,
    _draw,
)
