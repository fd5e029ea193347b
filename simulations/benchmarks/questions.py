"""Breakdowns, totals and quantiles: ``python -m benchmarks.questions PART [--runs N]``.

The truth comes from pandas, and epsilon is 1. The parts are:

groups:    the error in a group's counts, beside that of asking the group alone
curator:   errors and times beside PipelineDP's, at the bounds and the noise that suit it best
intervals: how often the intervals hold, on populations made to break them
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas
from pandas import DataFrame as Frame

from benchmarks.curator import DELTA, EPSILON, gaussian_sigma, rms
from benchmarks.peers import run_peer
from benchmarks.populations import Rng, zipf
from fedfreq.arrays import Ints
from fedfreq.options import Options
from fedfreq.results.result import Result
from fedfreq.simulation.datasets import Listed, load_dataset
from fedfreq_simulations import shortcut

TOP, PEER_RUNS, LEVELS = 50, 5, (0.5, 0.95)
GROUPS = [str(group) for group in range(8)]
BY, TOTAL = {"by": "group", "groups": GROUPS}, {"statistic": "total"}
LATENCY = {"statistic": "distribution", "value_range": (0, 60_000), "quantiles": LEVELS}
_MILLI = 1000  # values travel to the peer as whole numbers
PIPELINE_DP = """
import pipeline_dp as dp

rows = array.tolist()
metric, partitions, items, per_item, laplace, epsilon, delta, high, runs = settings
extractors = dp.DataExtractors(
    privacy_id_extractor=lambda row: row[0],
    partition_extractor=lambda row: row[1],
    value_extractor=lambda row: row[2] / 1000,
)
metrics = {
    "count": [dp.Metrics.PRIVACY_ID_COUNT],
    "total": [dp.Metrics.COUNT],
    "quantiles": [dp.Metrics.PERCENTILE(50), dp.Metrics.PERCENTILE(95)],
}[metric]
parameters = dp.AggregateParams(
    metrics=metrics,
    noise_kind=dp.NoiseKind.LAPLACE if laplace else dp.NoiseKind.GAUSSIAN,
    max_partitions_contributed=items,
    max_contributions_per_partition=per_item,
    **({"min_value": 0, "max_value": high} if high else {}),
)
answers, began = [], time.process_time()
for _ in range(runs):
    budget = dp.NaiveBudgetAccountant(total_epsilon=epsilon, total_delta=0 if laplace else delta)
    engine = dp.DPEngine(budget, dp.LocalBackend())
    found = engine.aggregate(rows, parameters, extractors, list(range(partitions)))
    budget.compute_budgets()
    answers.append([list(values) for _, values in sorted(found)])
answer = answers, (time.process_time() - began) / runs
"""


def population(
    rng: Rng, rows: Ints, items: int, shares: Any = None, spread: float = 1.0, repeat: Any = 1
) -> Frame:
    """Users with so many ``rows``, each ``repeat``ed. Values are log-normal, from 107 up."""
    group = rng.choice(len(GROUPS), len(rows), p=shares)
    user = np.arange(len(rows)).repeat(rows)
    item = rng.choice(items, len(user), p=zipf(items) / zipf(items).sum())
    copies = np.broadcast_to(repeat, len(rows))[user]
    user, item = user.repeat(copies), item.repeat(copies)
    value = rng.lognormal(np.log(107 + 11 * (item % 20)), spread).round(3).clip(max=60_000)
    return Frame({"user": user, "item": item, "group": group[user], "value": value})


def runs_of(frame: Frame, options: dict[str, Any], runs: int) -> Iterator[Result]:
    """The frame is read once for all runs."""
    options = {"value": None if "value_range" in options else "none", "nodes": 100} | options
    items = range(frame["item"].max() + 1)
    data = load_dataset(Listed(frame, items), Options.of(options), np.random.default_rng(0))
    return (shortcut.run(data, seed=seed, **options) for seed in range(runs))


def truth(frame: Frame, options: dict[str, Any]) -> Frame:
    """By (group,) item as text, with a column for each of the answer's."""
    keys = ["group", "item"] if "by" in options else ["item"]
    groups = frame.groupby(keys)
    table = Frame({"count": groups["user"].nunique(), "total": groups.size()})
    users = frame.groupby("group")["user"].nunique() if "by" in options else frame["user"].nunique()
    table["frequency"], table["sum"] = table["count"] / users, groups["value"].sum()
    if options.get("statistic") == "distribution":
        weighed = frame.assign(weight=1 / frame.groupby([*keys, "user"])["user"].transform("size"))
        for key, rows in weighed.groupby(keys):
            value, weights, at = rows["value"], rows["weight"], key if keys[1:] else key[0]
            table.loc[at, "mean"] = mean = np.average(value, weights=weights)
            table.loc[at, "sd"] = np.average((value - mean) ** 2, weights=weights) ** 0.5
            for level in LEVELS:
                table.loc[at, level] = np.quantile(
                    value, level, weights=weights, method="inverted_cdf"
                )
    return table.reset_index().astype(dict.fromkeys(keys, str)).set_index(keys)


def answers(result: Result, true: Frame) -> dict[Any, Frame]:
    """For each column that has a truth: `value`, `low`, `high` and `true`, the top rows first."""
    keys, table, found = list(true.index.names), result.to_pandas(), {}
    table = table.sort_values("count", ascending=False).set_index(keys)
    for name in true.columns.intersection(table.columns):
        ends = (
            ("low", "high") if name in ("frequency", "count") else (f"{name}_low", f"{name}_high")
        )
        found[name] = table[[name, *ends]].set_axis(["value", "low", "high"], axis=1)
    if "sd" in table:
        for level, rows in result.quantiles().to_pandas().groupby("quantile"):
            found[level] = rows.set_index(keys).loc[table.index, ["value", "low", "high"]]
    return {
        name: rows.assign(
            true=true[name].reindex(
                rows.index,
                fill_value=0 if name in ("count", "frequency", "total", "sum") else np.nan,
            )
        )
        for name, rows in found.items()
    }


def error(frame: Frame, options: dict[str, Any], name: Any, runs: int) -> tuple[float, float]:
    """The RMS error over the truly largest TOP rows, and over all."""
    true = truth(frame, options)
    each = [answers(result, true)[name] for result in runs_of(frame, options, runs)]
    errors, top = (
        pandas.concat([rows["value"] - rows["true"] for rows in each], axis=1),
        true.nlargest(TOP, "count").index,
    )
    return rms(errors.loc[top]), rms(errors)


def groups(runs: int) -> None:
    print("| 200,000 users in 8 groups | Rows | By group | Alone | Ratio |")
    rng = np.random.default_rng(0)
    sizes: dict[str, tuple[Ints, int]] = {
        "One of 100 items": (np.ones(200_000, np.int64), 100),
        "A geometric number with mean 3, of 500": (rng.geometric(1 / 3, 200_000), 500),
        "One of 10,000": (np.ones(200_000, np.int64), 10_000),
    }
    for name, (rows, items) in sizes.items():
        frame = population(rng, rows, items)
        true, group = truth(frame, BY), frame[frame["group"] == 0]
        each = [answers(result, true)["count"].loc["0"] for result in runs_of(frame, BY, runs)]
        errors = pandas.concat([rows["value"] - rows["true"] for rows in each], axis=1)
        top = true.loc["0"].nlargest(TOP, "count").index
        figures = zip(
            (rms(errors.loc[top]), rms(errors)), error(group, {}, "count", runs), strict=True
        )
        for scope, (ours, alone) in zip((f"top {TOP}", "all"), figures, strict=True):
            print(
                f"| {name} | {scope} | {ours:.2f} | {alone:.2f} | {ours / alone:.2f} |", flush=True
            )


def best_bounds(frame: Frame, partition: Ints, total: bool) -> tuple[int, int, bool]:
    """The curator's bounds on items and on rows of each, and if its noise is Laplace."""
    pairs = frame.assign(partition=partition).groupby(["user", "partition"]).size().reset_index()
    held, item = pairs.groupby("user")["user"].transform("size").to_numpy(), pairs["partition"]
    rows = pairs[0].to_numpy() if total else np.ones(len(pairs))
    true = np.bincount(item, rows)
    top, found, sigma = np.argsort(-true)[:TOP], [], gaussian_sigma()
    tried = (np.unique(np.geomspace(1, most, 25).round()) for most in (held.max(), rows.max()))
    for items, each in itertools.product(*tried):
        keeps, kept = np.minimum(items / held, 1), np.minimum(rows, each)
        bias = true - np.bincount(item, keeps * kept)
        scatter = np.bincount(item, keeps * (1 - keeps) * kept**2)
        laplace, gaussian = 2 * (items * each / EPSILON) ** 2, items * (each * sigma) ** 2
        variance = np.mean((bias**2 + scatter)[top]) + min(laplace, gaussian)
        found.append((variance, int(items), int(each), bool(laplace < gaussian)))
    return min(found)[1:]


def curator_cases() -> Iterator[tuple[str, Frame, dict[str, Any], Any]]:
    rng, one = np.random.default_rng(1), np.ones(200_000, np.int64)
    yield "Counts by group, one of 100 items", population(rng, one, 100), BY, "count"
    yield (
        "The same, about 3 of 500",
        population(rng, rng.geometric(1 / 3, len(one)), 500),
        BY,
        "count",
    )
    searches = population(rng, rng.geometric(1 / 6, 50_000), 1000)
    yield "Totals, about 6 rows of 1,000 items", searches, TOTAL, "total"
    skewed = np.ceil(rng.lognormal(1, 1, 50_000)).astype(np.int64)
    yield "Totals, a log-normal number of rows", population(rng, skewed, 1000), TOTAL, "total"
    repeated = population(rng, one[:50_000], 100, repeat=rng.geometric(1 / 5, 50_000))
    yield "Totals, about 5 rows of one item", repeated, TOTAL, "total"
    for spread in (1.0, 0.4):
        name = f"Quantiles of 50,000 values, sigma {spread:g}"
        yield name, population(rng, one[:50_000], 1, spread=spread), LATENCY, LEVELS
    yield "Quantiles of 10 items", population(rng, one[:50_000], 10), LATENCY, LEVELS


def curator(runs: int) -> None:
    print("| Case | fedfreq | PipelineDP | Ratio | Seconds | Theirs |")
    for name, frame, options, column in curator_cases():
        began = time.process_time()
        next(runs_of(frame, options, 1))
        seconds, true = time.process_time() - began, truth(frame, options)
        partition = frame.groupby(list(true.index.names)).ngroup().to_numpy()
        bounds = best_bounds(frame, partition, column == "total")
        metric, high = ("quantiles", 60_000) if column == LEVELS else (column, 0)
        rows = (
            np.stack([frame["user"], partition, frame["value"] * _MILLI], 1)
            .round()
            .astype(np.int64)
        )
        peer_runs = 4 * PEER_RUNS if high else PEER_RUNS
        settings = [metric, len(true), *bounds, EPSILON, DELTA, high, peer_runs]
        theirs, their_seconds = run_peer(["pipeline-dp==0.3.1"], PIPELINE_DP, rows, settings)
        top = np.argsort(-true["count"].to_numpy(), kind="stable")[:TOP]
        for at, each in enumerate(LEVELS if high else [column]):
            ours = error(frame, options, each, runs)[0]
            their = rms((np.array(theirs)[..., at] - true[each].to_numpy())[:, top])
            label = f"{name}: {each:.0%}, of about {true[each].iloc[0]:.0f}" if high else name
            figures = f"{ours:.3g} | {their:.3g} | {ours / their:.2f}"
            print(f"| {label} | {figures} | {seconds:.2f} | {their_seconds:.2f} |", flush=True)


def _heavy(users: int, heavy: int, rows: int) -> Ints:
    return np.where(np.arange(users) < heavy, rows, 1)


_TINY = np.array([0.6, 0.3, 0.08, 0.012, 0.005, 0.002, 0.0007, 0.0003])
HARD: dict[str, Callable[[Rng], Frame]] = {
    "Tiny groups, of 6 to 12,000 users": lambda rng: population(
        rng, rng.geometric(0.5, 20_000), 20, _TINY
    ),
    "150 of 15,000 have 100 rows": lambda rng: population(rng, _heavy(15_000, 150, 100), 50),
    "150 of 15,000 repeat one item 200 times": lambda rng: population(
        rng, np.ones(15_000, np.int64), 50, repeat=_heavy(15_000, 150, 200)
    ),
    "A log-normal number of rows, sigma 1.5": lambda rng: population(
        rng, np.ceil(rng.lognormal(1, 1.5, 10_000)).astype(np.int64), 50
    ),
    "The heavy ones form a group, with 20 times the values": lambda rng: _apart(
        population(rng, _heavy(15_000, 150, 100), 50), 150
    ),
    "800 users": lambda rng: population(rng, rng.geometric(0.5, 800), 20),
}
QUESTIONS: dict[str, dict[str, Any]] = {
    "by group": BY,
    "total": TOTAL | {"value_range": (0, 60_000)},
    "total by group": TOTAL | BY,
    "distribution": LATENCY,
    "distribution by group": LATENCY | BY,
}


def _apart(frame: Frame, heavy: int) -> Frame:
    apart = frame["user"] < heavy
    value = frame["value"].mask(apart, (20 * frame["value"]).clip(upper=60_000))
    return frame.assign(group=frame["group"].clip(1).mask(apart, 0), value=value)


def intervals(runs: int) -> None:
    """The least share that held among a question's columns: of the top 20 rows, and of all."""
    print(f"| Population | {' | '.join(QUESTIONS)} |")
    for name, make in HARD.items():
        frame, cells = make(np.random.default_rng(2)), []
        for options in QUESTIONS.values():
            true = truth(frame, options)
            each = [answers(result, true) for result in runs_of(frame, options, runs)]
            least = []
            for top in (20, None):
                held = {
                    column: pandas.concat(run[column][:top] for run in each)
                    .dropna(subset="true")
                    .eval("low - 1e-9 <= true <= high + 1e-9")
                    .mean()
                    for column in each[0].keys() - {"count"}
                }
                least.append(f"{min(held.values()):.0%}")
            cells.append(", ".join(least))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (groups, curator, intervals)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--runs", type=int, default=20)
    given = parser.parse_args()
    parts[given.part](given.runs)


if __name__ == "__main__":
    main()
