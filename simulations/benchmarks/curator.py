"""Against a trusted curator: ``python -m benchmarks.curator [--runs N] [--no-peer]``.

The measure is the RMS error of the 50 largest counts at epsilon 1 and delta 1e-6, with 100 nodes.
The curator sees the data, takes the best bound in hindsight, and adds Laplace or Gaussian noise,
whichever is less. PipelineDP gets that bound too. It needs other versions of some libraries, so uv
gives it an environment of its own.
"""

import argparse
import math
import time
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import ndtr

from benchmarks.peers import run_peer
from benchmarks.populations import Group, dataset, zipf
from fedfreq.arrays import Ints
from fedfreq.users import Users
from fedfreq_simulations import shortcut

EPSILON, DELTA, TOP = 1.0, 1e-6, 50
CASES: dict[str, tuple[Group, dict[str, Any]]] = {
    "100,000, one of 200 items each, `--max-items 1`": (
        Group(100_000, 1, zipf(200)),
        {"max_items": 1},
    ),
    "The same, no options": (Group(100_000, 1, zipf(200)), {}),
    "100,000, one to three of 200": (
        Group(100_000, lambda r, n: r.integers(1, 4, n), zipf(200)),
        {},
    ),
    "200,000, a geometric number with mean 6, of 2,000": (
        Group(200_000, lambda r, n: r.geometric(1 / 6, n)),
        {},
    ),
}
PEER_RUNS = 5
PIPELINE_DP = """
import pipeline_dp as dp

rows, (items, bound, laplace, epsilon, delta, runs) = array.tolist(), settings
extractors = dp.DataExtractors(
    privacy_id_extractor=lambda row: row[0],
    partition_extractor=lambda row: row[1],
    value_extractor=lambda row: 0,
)
parameters = dp.AggregateParams(
    metrics=[dp.Metrics.PRIVACY_ID_COUNT],
    noise_kind=dp.NoiseKind.LAPLACE if laplace else dp.NoiseKind.GAUSSIAN,
    max_partitions_contributed=bound,
    max_contributions_per_partition=1,
)
counts, began = [], time.process_time()
for _ in range(runs):
    budget = dp.NaiveBudgetAccountant(total_epsilon=epsilon, total_delta=0 if laplace else delta)
    engine = dp.DPEngine(budget, dp.LocalBackend())
    found = engine.aggregate(rows, parameters, extractors, public_partitions=list(range(items)))
    budget.compute_budgets()
    counts.append([metrics.privacy_id_count for _, metrics in sorted(found)])
answer = counts, (time.process_time() - began) / runs
"""


def gaussian_sigma() -> float:
    """For a sensitivity of 1, by the exact formula of Balle and Wang (2018)."""

    def delta(sigma: float) -> float:
        near, far = ndtr(np.array([1, -1]) / (2 * sigma) - EPSILON * sigma)
        return float(near - math.exp(EPSILON) * far)

    return float(brentq(lambda sigma: delta(sigma) - DELTA, 0.1, 100))


def curator(users: Users, top: Ints) -> tuple[float, int, bool]:
    """The least expected RMS error, its bound, and whether the noise is Laplace."""
    size, found = users.sizes[users.owner], []
    for bound in range(1, int(size.max()) + 1):
        drops = 1 - np.minimum(bound / size, 1)
        bias, scatter = (
            np.bincount(users.item, each)[top] for each in (drops, drops * (1 - drops))
        )
        laplace, gaussian = 2 * (bound / EPSILON) ** 2, bound * gaussian_sigma() ** 2
        error = math.sqrt(np.mean(bias**2 + scatter) + min(laplace, gaussian))
        found.append((error, bound, laplace < gaussian))
    return min(found)


def rms(errors: ArrayLike) -> float:
    return float(np.sqrt(np.mean(np.square(errors))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--no-peer", action="store_true")
    given = parser.parse_args()
    print("| Users | Bound | Curator's error | fedfreq | PipelineDP | Seconds | Theirs |")
    for name, (group, options) in CASES.items():
        data = dataset([group], np.random.default_rng(0))
        truth = np.bincount(data.users.item, minlength=len(data.domain))
        top = np.argsort(-truth)[:TOP]
        best, bound, laplace = curator(data.users, top)
        began = time.process_time()
        runs = [shortcut.run(data, nodes=100, seed=seed, **options) for seed in range(given.runs)]
        seconds = (time.process_time() - began) / given.runs
        ours = np.array([run.estimate.frequency * run.estimate.users for run in runs])
        theirs, their_seconds = [truth * np.nan], math.nan
        if not given.no_peer:
            rows = np.stack((data.users.owner, data.users.item), axis=1)
            settings = [len(truth), bound, bool(laplace), EPSILON, DELTA, PEER_RUNS]
            theirs, their_seconds = run_peer(["pipeline-dp==0.3.1"], PIPELINE_DP, rows, settings)
        ratios = (rms((np.array(counts) - truth)[:, top]) / best for counts in (ours, theirs))
        figures = " | ".join(f"{figure:.2f}" for figure in (best, *ratios, seconds, their_seconds))
        print(f"| {name} | {bound} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
