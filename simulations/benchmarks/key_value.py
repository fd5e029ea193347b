"""Accuracy of the local key-value protocols: ``python -m benchmarks.key_value [CLOTHING_CSV]``."""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from scipy.optimize import brentq

from benchmarks.intervals import measure
from benchmarks.populations import ITEMS, POPULATIONS, Group, zipf
from fedfreq.arrays import Bools, Floats, Ints
from fedfreq.data import builtin
from fedfreq.domain import Domain
from fedfreq.options import Options
from fedfreq.protocols.base import Estimate
from fedfreq.protocols.local.privkv import PrivKV, split
from fedfreq.randomness import generator
from fedfreq.simulation.datasets import Dataset, load_dataset
from fedfreq.simulation.evaluation import Truth
from fedfreq.simulation.model import Simulation
from fedfreq_simulations import shortcut
from fedfreq_strategies import account

USERS = 100_000
Shape = Callable[[np.random.Generator], tuple[Floats, Floats]]

# None of these had any part in choosing the estimator's constants.
HELD_OUT: dict[str, Shape] = {
    "two clusters": lambda rng: (np.repeat([0.1, 0.6], 30), np.repeat([0.9, -0.5], 30)),
    "three common keys in 200": lambda rng: (
        np.where(np.arange(200) < 3, 0.5, 0.004),
        rng.uniform(-1, 1, 200),
    ),
    "half unheld, values at the ends": lambda rng: (
        rng.random(80) * (np.arange(80) % 2),
        rng.choice([-1.0, 1.0], 80),
    ),
    "log-normal, mean a wave of it": lambda rng: (
        f := rng.lognormal(-3.5, 1.2, 400).clip(0, 1),
        0.8 * np.sin(2 * np.log(f)),
    ),
    "eight keys, nearly all held": lambda rng: (rng.beta(8, 1, 8), rng.beta(5, 1, 8) * 2 - 1),
}


class Sample:
    """One set of users, to be asked in several ways."""

    def __init__(self, dataset: Dataset, seed: int) -> None:
        self.dataset, self.seed = dataset, seed
        truth = Truth.of([dataset.users], len(dataset.domain))
        assert truth.mean is not None
        self.frequency, self.mean = truth.frequency, truth.mean
        self.held = np.flatnonzero(truth.frequency)

    @classmethod
    def synthetic(cls, frequency: Floats, mean: Floats, seed: int) -> "Sample":
        users = builtin.synthetic_users(frequency, mean, USERS, generator(seed, "users"))
        return cls(Dataset(Domain.of(range(len(mean)), (-1, 1)), users), seed)

    def ask(self, *estimators: str, **options: Any) -> list[Estimate]:
        """Each estimator's reading of the same sums."""
        query = shortcut.collect(
            Simulation(self.dataset, Options.of({"seed": self.seed, "nodes": 3} | options))
        )
        return [account.read(query, name).estimate for name in estimators]

    def errors(self, estimate: Estimate, keys: Ints) -> list[float]:
        """The mean squared errors of frequency and mean."""
        assert estimate.mean is not None
        pairs = (estimate.frequency, self.frequency), (estimate.mean, self.mean)
        return [float(np.mean((guess - truth)[keys] ** 2)) for guess, truth in pairs]

    def constant_errors(self, keys: Ints) -> list[float]:
        return [float(self.frequency[keys].var()), float(self.mean[keys].var())]

    def coverage(self, estimate: Estimate) -> list[float]:
        """The shares of frequencies, and of held keys' means, that lie in their intervals."""
        frequency = _inside(self.frequency, estimate.low, estimate.high)
        mean = _inside(self.mean, estimate.mean_low, estimate.mean_high)
        return [float(frequency.mean()), float(mean[self.held].mean())]


def _inside(truth: Floats, low: Floats | None, high: Floats | None) -> Bools:
    assert low is not None
    assert high is not None
    return (low <= truth) & (truth <= high)


def nominal_epsilon(spent: float) -> float:
    """The epsilon at which the paper's split truly spends ``spent``."""

    def excess(nominal: float) -> float:
        return PrivKV(1, *split(nominal, "paper", True)).cost(0, "replace").epsilon - spent

    return float(brentq(excess, spent, 2 * spent))


def synthetic(runs: int, related: bool) -> None:
    errors: dict[str, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for place, name in enumerate(builtin.SYNTHETIC):
        frequency, mean = builtin.shape(name)
        for seed in range(place * runs, (place + 1) * runs):
            means = mean if related else generator(seed, "means").uniform(-1, 1, len(mean))
            trial = Sample.synthetic(frequency, means, seed)
            for epsilon in (1, 2):
                case = f"{name}, epsilon {epsilon}"
                for label, budget, nominal in (
                    ("tight", "tight", epsilon),
                    ("paper", "paper", epsilon),
                    ("paper at equal spent epsilon", "paper", nominal_epsilon(epsilon)),
                ):
                    read = trial.ask(
                        "bayes", "em", "mle", protocol="privkv", budget=budget, epsilon=nominal
                    )
                    for estimator, estimate in zip(("bayes", "em", "mle"), read, strict=True):
                        errors[f"{estimator}, {label}"][case] += [
                            trial.errors(estimate, trial.held)
                        ]
                errors["best constant"][case].append(trial.constant_errors(trial.held))
    table = {method: np.mean(list(cases.values()), axis=1) for method, cases in errors.items()}
    default = table["bayes, tight"]
    print(f"\nPrivKV, means {'2f - 1' if related else 'unrelated'}: geometric means of six cases")
    _row("", ["MSE of f", "MSE of m", "f / default", "m / default"])
    for method, cases in table.items():
        _row(method, np.exp(np.log(np.hstack((cases, cases / default))).mean(axis=0)))
    for case, gain in zip(errors["em, paper"], table["em, paper"] / default, strict=True):
        _row(f"  em, paper: {case}", ["", "", *gain])


def coverage(runs: int) -> None:
    protocols = ("privkv", "privkvm", "pckv")
    print("\nShare of truths inside the 95% intervals, at the worse of epsilon 1 and 4")
    _row("", [f"{protocol} {what}" for protocol in protocols for what in "fm"])
    for name, shape in HELD_OUT.items():
        shares = []
        for seed in range(runs):
            trial = Sample.synthetic(*shape(generator(seed, name)), seed)
            asked = (trial.ask("bayes", protocol=p, epsilon=e) for e in (1, 4) for p in protocols)
            shares.append([trial.coverage(estimate) for (estimate,) in asked])
        _row(name, np.mean(shares, axis=0).reshape(2, -1).min(axis=0))


def over_100_keys(groups: list[Group]) -> list[Group]:
    """The same users in a small domain, where a local protocol sees more than the top few keys."""
    if len(groups[0].weights) != ITEMS:
        return groups
    return [replace(g, weights=zipf(100, int(g.weights.argmax()) * 100 // ITEMS)) for g in groups]


def hard(runs: int) -> None:
    print("\nPCKV, at the worst of 100 and 2,000 keys, epsilon 1 and 4, and four bounds")
    lowest, highest = ("held", "mean_held", "unheld", "range_held"), ("false", "error")
    _row("", [*lowest, *highest])
    for name, groups in POPULATIONS.items():
        found = [
            measure(users, runs, True, protocol="pckv", epsilon=epsilon, max_items=bound, nodes=3)
            for users in (groups, over_100_keys(groups))
            for epsilon, bound in product((1, 4), (None, 1, 2, 4))
        ]
        worst = [min(each[key] for each in found) for key in lowest]
        _row(name, worst + [max(each[key] for each in found) for key in highest])


def clothing(path: str, runs: int) -> None:
    dataset = load_dataset(path, Options(value_range=(2, 10)), generator(0))
    cases: dict[str, dict[str, Any]] = {
        "pckv": {"protocol": "pckv"},
        "pckv, 1 item": {"protocol": "pckv", "max_items": 1},
        "privkv": {"protocol": "privkv"},
    }
    rows = defaultdict(list)
    for seed in range(runs):
        trial = Sample(dataset, seed)
        top = np.argsort(-trial.frequency, kind="stable")[:50]
        for name, options in cases.items():
            read = trial.ask("bayes", "mle", epsilon=4, **options)
            for estimator, estimate in zip(("bayes", "mle"), read, strict=True):
                shown = np.argsort(-estimate.frequency, kind="stable")[:50]
                errors = [trial.errors(estimate, keys) for keys in (top, shown, trial.held)]
                rows[f"{name}, {estimator}"].append(np.ravel(errors))
    print("\nClothing at epsilon 4: MSE on the true top 50, the reported top 50, and all keys")
    _row("", [f"{keys} {what}" for keys in ("true", "reported", "all") for what in "fm"])
    for name, found in rows.items():
        _row(name, np.mean(found, axis=0))
    _row("best constant", [*trial.constant_errors(top), "", "", *trial.constant_errors(trial.held)])


def _row(name: str, cells: Iterable[object]) -> None:
    texts = (cell if isinstance(cell, str) else f"{cell:.3g}" for cell in cells)
    print(f"{name:38}" + "".join(f"{text:>12}" for text in texts), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clothing", nargs="?", help="the Clothing ratings: user, key, value")
    parser.add_argument("--runs", type=int, default=20)
    given = parser.parse_args()
    synthetic(given.runs, related=True)
    synthetic(given.runs, related=False)
    coverage(given.runs)
    hard(given.runs)
    if given.clothing:
        clothing(given.clothing, given.runs)


if __name__ == "__main__":
    main()
