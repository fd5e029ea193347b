"""Intervals on hard populations: ``python -m benchmarks.intervals [--protocol pckv --epsilon 4]``.

Each line is the worst of a population's settings: with and without values, at the default bound and
at small ones. "Held" is the worse of the 20 highest estimates and the truly most frequent 20.
"""

import argparse
from collections import defaultdict
from itertools import product
from typing import Any

import numpy as np

from benchmarks.populations import POPULATIONS, Group, dataset
from fedfreq.options import Options
from fedfreq.simulation.model import Simulation
from fedfreq_simulations import shortcut

TOP, BOUNDS = 20, (None, 1, 4)
LITTLE = 0.01  # a bound that leaves out at most this share of the pairs cuts little


def measure(groups: list[Group], runs: int, values: bool, **options: Any) -> dict[str, float]:
    """Over all runs, each on new users.

    held, mean_held: how often the intervals of the top items held the truth
    unheld:          how often 0 was in the interval of an item that nobody holds
    false:           the mean share of the detected items that nobody holds
    error:           the RMS error on the top items, over that of the published estimator
    width:           the mean width of the intervals of the top items, over that RMS error
    """
    seen: dict[str, list[Any]] = defaultdict(list)
    for seed in range(runs):
        given = Options.of({"nodes": 100, "seed": seed, **options})
        simulation = Simulation(dataset(groups, np.random.default_rng(seed), values), given)
        query = shortcut.collect(simulation)
        ours, theirs = (
            shortcut.read(simulation, query, name) for name in given.protocol_class.estimators()
        )
        guess, truth = ours.estimate, ours.truth
        assert truth is not None
        assert guess.low is not None
        assert guess.high is not None
        assert guess.detected is not None
        held = (guess.low - 1e-12 <= truth.frequency) & (truth.frequency <= guess.high + 1e-12)
        for name, ranked in (("claimed", guess.frequency), ("true", truth.frequency)):
            top = np.argsort(-ranked, kind="stable")[:TOP]
            seen[f"held {name}"] += held[top].tolist()
            seen[f"ours {name}"] += (guess.frequency - truth.frequency)[top].tolist()
            seen[f"width {name}"] += (guess.high - guess.low)[top].tolist()
            if truth.mean is not None:
                low, high = np.array([guess.mean_low, guess.mean_high])
                inside = (low - 1e-9 <= truth.mean) & (truth.mean <= high + 1e-9)
                seen[f"mean {name}"] += inside[top[np.isfinite(truth.mean[top])]].tolist()
        seen["theirs"] += (theirs.estimate.frequency - truth.frequency)[top].tolist()
        seen["unheld"] += held[truth.frequency == 0].tolist()
        seen["false"].append(
            np.mean(truth.frequency[guess.detected] == 0) if guess.detected.any() else 0
        )
        seen["left out"].append(truth.pairs_left_out)
        told = np.atleast_1d(ours.info["pairs_left_out"])
        seen["range"].append(told.min() - 1e-9 <= truth.pairs_left_out <= told.max() + 1e-9)
        seen["bound"].append(ours.info["max_items"])

    def mean(name: str) -> float:
        return float(np.mean(seen[name] or [1]))

    def rms(name: str) -> float:
        return max(float(np.sqrt(np.mean(np.square(seen[name])))), 1e-12)

    return {
        "held": min(mean("held claimed"), mean("held true")),
        "mean_held": min(mean("mean claimed"), mean("mean true")),
        "unheld": mean("unheld"),
        "range_held": mean("range"),
        "false": mean("false"),
        "error": rms("ours true") / rms("theirs"),
        "width": mean("width true") / rms("ours true") if mean("left out") <= LITTLE else 0.0,
        "least_bound": min(seen["bound"]),
        "most_bound": max(seen["bound"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--protocol", default="sketch")
    parser.add_argument("--epsilon", default="1")
    options = vars(parser.parse_args())
    print("| Population | Held | Means held | Unheld | Left out held | False | Error | Width |")
    for name, groups in POPULATIONS.items():
        settings = product((False, True), BOUNDS)
        found = [measure(groups, values=v, max_items=k, **options) for v, k in settings]
        lows = (
            min(each[key] for each in found)
            for key in ("held", "mean_held", "unheld", "range_held")
        )
        false, error, width = (
            max(each[key] for each in found) for key in ("false", "error", "width")
        )
        shares = " | ".join(f"{share:.0%}" for share in (*lows, false))
        print(
            f"| {name} | {shares} | {error:.2f} | {f'{width:.1f}' if width else ''} |", flush=True
        )


if __name__ == "__main__":
    main()
