"""The joint decoder against the median: ``python -m benchmarks.sketch_accuracy [PART ...]``.

Errors are the largest over all items, in users, as geometric means over the runs. The estimators
read the same sums. ``ratings`` and ``decades`` need ``--data``, the folder of their files.
"""

import argparse
import time
import tracemalloc
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedfreq.arrays import Floats
from fedfreq.domain import Domain
from fedfreq.options import Options
from fedfreq.protocols.base import Estimator, RoundSum
from fedfreq.protocols.sketch.bayes import bayes
from fedfreq.protocols.sketch.design import Design
from fedfreq.protocols.sketch.median import median
from fedfreq.protocols.sketch.protocol import Sketch
from fedfreq.randomness import generator
from fedfreq.results.result import Result
from fedfreq.simulation.model import Simulation
from fedfreq.users import Users
from fedfreq_simulations import shortcut
from fedfreq_simulations.studies.words import WORDS, web_words

DEFAULT_ROWS = Design.default_rows
CLASSIC_ROWS = (3, 4, 5, 7, 9, 11, 15, 21, 31, 41)
RATINGS: dict[str, dict[str, Any]] = {
    "clothing.csv.gz": {"value_range": (2, 10)},
    "movietweetings/ratings.dat.gz": {
        "delimiter": "::",
        "user": 1,
        "item": 2,
        "value": 3,
        "value_range": (0, 10),
    },
    "ml-latest-small/ratings.csv.gz": {
        "user": "userId",
        "item": "movieId",
        "value": "rating",
        "value_range": (0.5, 5),
    },
    "shakespeare_by_role.csv.gz": {},
}


def geometric(values: ArrayLike) -> Any:
    """Down the first axis. An error under one user counts as one, so that exact runs are finite."""
    return np.exp(np.log(np.maximum(values, 1)).mean(axis=0))


def readings(data: Any, runs: int, **options: Any) -> Iterator[tuple[Result, Result]]:
    """Each run's result under `bayes`, and under `median`."""
    for seed in range(runs):
        simulation = Simulation(
            data, Options.of({"nodes": 1000, "seed": seed} | options), "benchmark"
        )
        query = shortcut.collect(simulation)
        yield shortcut.read(simulation, query, "bayes"), shortcut.read(simulation, query, "median")


def score(result: Result, name: str) -> float:
    return float(result.info["simulation"]["error"].get(name, np.nan))


def largest(result: Result) -> float:
    return score(result, "max_error") * int(result.info["simulation"]["users"])


def classic_errors(result: Result, cells: int, seed: int) -> list[float]:
    """Of count sketch (clipped at 0) and count-min with each number of rows, on the same users."""
    assert result.truth is not None
    counts, errors = result.truth.frequency * result.truth.users, []
    for rows in CLASSIC_ROWS:
        sketch = Sketch(len(counts), rows, cells // rows, bucket_salt=seed, sign_salt=seed)
        buckets, signs = sketch.places(result.domain)
        signed = [s * np.bincount(b, s * counts)[b] for b, s in zip(buckets, signs, strict=True)]
        plain = [np.bincount(b, counts)[b] for b in buckets]
        guesses = (np.median(signed, axis=0).clip(0), np.min(plain, axis=0))
        errors += [float(np.abs(guess - counts).max()) for guess in guesses]
    return errors


def sets() -> dict[str, Any]:
    return {"web words": web_words(), "first names": "names"}


def one_round(args: argparse.Namespace) -> None:
    print(f"15,000 users, no noise: median, best classic, bayes, bayes with {DEFAULT_ROWS} rows")
    table = []
    for (name, data), cells in product(sets().items(), (2500, 10_000)):
        size = {"users": 15_000, "epsilon": "inf"}
        five = list(readings(data, args.runs, rows=5, width=cells // 5, **size))
        usual = list(readings(data, args.runs, width=cells // DEFAULT_ROWS, **size))
        classic = geometric([classic_errors(r, cells, i) for i, (r, _) in enumerate(five)]).min()
        ours, published = geometric([[largest(r) for r in pair] for pair in five])
        table.append([published, classic, ours, geometric([largest(r) for r, _ in usual])])
        held = np.mean([score(r, "coverage_frequency") for r, _ in five + usual])
        print(f"  {name}, {cells:,} cells: {np.round(table[-1], 1)}, intervals {held:.1%}")
    means = geometric(table)
    print(f"  gain over the median {(means[0] / means[2:]).round(1)}")
    print(f"  gain over the best classic {(means[1] / means[2:]).round(1)}")


def ten_rounds(args: argparse.Namespace) -> None:
    print("150,000 users, 10 hybrid rounds of 5 x 1,000: bayes, median")
    for epsilon in ("inf", 1):
        table = []
        for name, data in sets().items():
            size = {"users": 150_000, "rounds": 10, "rows": 5, "width": 1000, "nodes": 5000}
            pairs = list(readings(data, args.runs, epsilon=epsilon, **size))
            table.append(geometric([[largest(r) for r in pair] for pair in pairs]))
            held = np.mean([score(r, "coverage_frequency") for r, _ in pairs])
            print(f"  {name}, epsilon {epsilon}: {table[-1].round(1)}, intervals {held:.1%}")
        ours, published = geometric(table)
        print(f"  gain {published / ours:.1f}")


def by_rows(args: argparse.Namespace) -> None:
    choices = (3, 5, 7, 9, 13)
    print(f"15,000 users, 2,500 and 10,000 cells, both sets: bayes with {choices} rows")
    for epsilon in ("inf", 1):
        errors: dict[int, list[float]] = {rows: [] for rows in choices}
        for data, cells, rows in product(sets().values(), (2500, 10_000), choices):
            size = {"users": 15_000, "rows": rows, "width": cells // rows, "epsilon": epsilon}
            errors[rows] += [largest(r) for r, _ in readings(data, args.runs, **size)]
        print(f"  epsilon {epsilon}: {[f'{geometric(each):.1f}' for each in errors.values()]}")


def ratings(args: argparse.Namespace) -> None:
    print("Bound 4, one cell a slot, top-50 MSE against the unbounded truth: bayes / median")
    for (file, columns), epsilon in product(RATINGS.items(), (1, "inf")):
        size = {"max_items": 4, "width": 100_000, "epsilon": epsilon, "nodes": 250}
        pairs = list(readings(str(args.data / file), 4 * args.runs, **size, **columns))

        def both(name: str, pairs: list[tuple[Result, Result]] = pairs) -> Floats:
            return np.asarray(np.mean([[score(r, name) for r in pair] for pair in pairs], axis=0))

        def held(name: str, pairs: list[tuple[Result, Result]] = pairs) -> float:
            return float(np.mean([score(r, f"coverage_{name}") for r, _ in pairs]))

        print(
            "  {}, epsilon {}: frequency {:.1e} / {:.1e}, mean {:.1e} / {:.1e}".format(
                file, epsilon, *both("top_mse_frequency"), *both("top_mse_mean")
            ),
            f"(constant {both('constant_top_mse_mean')[0]:.1e}),",
            f"intervals {held('frequency'):.1%} and {held('mean'):.1%}",
        )


def decades(args: argparse.Namespace) -> None:
    print("300,000 users, one round of 5 x 1,000 for each of 14 decades: bayes, median")
    file = str(args.data / "us_baby_names_by_decade.csv.gz")
    size = {"user": "none", "round_column": "group", "users": 300_000, "rows": 5, "width": 1000}
    for epsilon in ("inf", 1):
        pairs = list(readings(file, args.runs, epsilon=epsilon, **size))
        errors = geometric([[largest(r) for r in pair] for pair in pairs])
        held = np.mean([score(r, "coverage_frequency") for r, _ in pairs])
        print(f"  epsilon {epsilon}: {errors.round(1)}, intervals {held:.1%}")


def speed(args: argparse.Namespace) -> None:
    print("CPU seconds of bayes and median, and bayes's peak memory; 15,000 users a round")
    counts = web_words()["count"]
    cases = (WORDS, 1, 2000), (10 * WORDS, 1, 2000), (WORDS, 10, 1000), (WORDS, 100, 1000)
    for items, rounds, width in cases:
        domain, rng = Domain.of(range(items)), generator(0)
        sums = []
        for cohort in range(rounds):
            sketch = Sketch(items, 5, width, sign_salt=cohort)
            users = Users.one_item_each(rng.choice(WORDS, 15_000, p=counts / counts.sum()))
            sums.append(RoundSum(sketch, cohort, sketch.encode(users, domain, rng)))
        ours, published = (_seconds(estimator, sums, domain) for estimator in (bayes, median))
        tracemalloc.start()
        bayes(sums, domain)
        megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        print(
            f"  {items:,} items, {rounds} rounds of 5 x {width:,}: {ours:.2f}, {published:.3f},",
            f"ratio {ours / published:.0f}, {megabytes:.0f} MB",
        )


def _seconds(estimator: Estimator, sums: list[RoundSum[Sketch]], domain: Domain) -> float:
    began = time.process_time()
    estimator(sums, domain)
    return time.process_time() - began


PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    "one-round": one_round,
    "ten-rounds": ten_rounds,
    "rows": by_rows,
    "speed": speed,
    "ratings": ratings,
    "decades": decades,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--data", type=Path)
    args = parser.parse_args()
    possible = [name for name in PARTS if args.data or name not in ("ratings", "decades")]
    if unknown := set(args.parts) - set(possible):
        parser.error(f"cannot run {min(unknown)}: choose from {', '.join(possible)}, or add --data")
    for name in args.parts or possible:
        PARTS[name](args)


if __name__ == "__main__":
    main()
