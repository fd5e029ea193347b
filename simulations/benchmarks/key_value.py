"""Accuracy of the local key-value protocols: ``python -m benchmarks.key_value [CLOTHING_CSV]``."""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

import numpy as np
from scipy.optimize import brentq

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
from fedfreq.users import Users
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

TOP = 20


def population(
    rng: np.random.Generator,
    keys: int,
    users: int,
    heavy: int = 0,
    draws: int = 0,
    habit: str = "alike",
) -> Users:
    """Users who draw one key by Zipf's law, but for the ``heavy`` ones, who make more ``draws``.

    Each key has its own mean value. By ``habit``, the heavy users are "alike" otherwise, are
    "generous" (1 where the rest give -1), draw from the "rare" three quarters of the keys, or make
    a "log-normal" number of draws.
    """
    sizes = np.where(np.arange(users) < heavy, draws, 1)
    if habit == "log-normal":
        sizes[:heavy] = np.ceil(rng.lognormal(1, 1.5, heavy))
    owner, zipf = np.repeat(np.arange(users), sizes), 1 / np.arange(1, keys + 1)
    item = rng.choice(keys, len(owner), p=zipf / zipf.sum())
    if habit == "rare":
        item[owner < heavy] = rng.integers(keys // 4, keys, heavy * draws)
    owner, item = np.divmod(np.unique(owner * keys + item), keys)
    value = (0.8 * np.cos(item) + rng.uniform(-0.2, 0.2, len(item))).clip(-1, 1)
    if habit == "generous":
        value = np.where(owner < heavy, 1.0, -1.0)
    start, none = np.searchsorted(owner, np.arange(users + 1)), np.zeros(users, np.int64)
    ordered = Users(np.arange(users, dtype=np.uint64), start, item, none, value, value > 1)
    return ordered.take(rng.permutation(users))


HARD: dict[str, tuple[Any, ...]] = {
    "100 of 5,000 draw 300": (5000, 100, 300),
    "150 of 15,000 draw 100": (15_000, 150, 100),
    "the same, and they rate high": (15_000, 150, 100, "generous"),
    "2,500 of 50,000 draw 60, rate high": (50_000, 2500, 60, "generous"),
    "250 of 5,000 draw 50 rare keys": (5000, 250, 50, "rare"),
    "10,000 draw a log-normal number": (10_000, 10_000, 0, "log-normal"),
    "5,000 of 100,000 draw 40": (100_000, 5000, 40),
    "1,000 draw one": (1000,),
    "100,000 draw one": (100_000,),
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

    def coverage(self, estimate: Estimate, keys: Ints | None = None) -> list[float]:
        """The shares of frequencies, and of held keys' means, that lie in their intervals."""
        keys = np.arange(len(self.mean)) if keys is None else keys
        frequency = _inside(self.frequency, estimate.low, estimate.high)
        mean = _inside(self.mean, estimate.mean_low, estimate.mean_high)
        return [float(frequency[keys].mean()), float(mean[np.intersect1d(keys, self.held)].mean())]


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


def hard(runs: int) -> None:
    print(f"\nPCKV: share of the top {TOP} inside the intervals, and RMS error over that of mle")
    print("Each is the worst over 100 and 2,000 keys, epsilon 1 and 4, and four bounds")
    _row("", [f"{keys} {what}" for what in ("f", "m", "error") for keys in ("true", "reported")])
    for name, shape in HARD.items():
        held, errors = defaultdict(list), defaultdict(list)
        for keys, seed in product((100, 2000), range(runs)):
            users = population(generator(seed, name), keys, *shape)
            trial = Sample(Dataset(Domain.of(range(keys), (-1, 1)), users), seed)
            for epsilon, bound in product((1, 4), (None, 1, 2, 4)):
                read = trial.ask("bayes", "mle", protocol="pckv", epsilon=epsilon, max_items=bound)
                tops = _top(trial.frequency), _top(read[0].frequency)
                held[keys, epsilon, bound].append([trial.coverage(read[0], top) for top in tops])
                errors[keys, epsilon, bound].append(
                    [
                        [trial.errors(e, top)[0] for top in (tops[0], _top(e.frequency))]
                        for e in read
                    ]
                )
        ours, theirs = np.mean(list(errors.values()), axis=1).swapaxes(0, 1)
        worst = np.mean(list(held.values()), axis=1).min(axis=0)
        _row(name, [*worst.T.ravel(), *np.sqrt(ours / theirs).max(axis=0)])


def _top(frequency: Floats, keys: int = TOP) -> Ints:
    return np.argsort(-frequency, kind="stable")[:keys]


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
        top = _top(trial.frequency, 50)
        for name, options in cases.items():
            read = trial.ask("bayes", "mle", epsilon=4, **options)
            for estimator, estimate in zip(("bayes", "mle"), read, strict=True):
                shown = _top(estimate.frequency, 50)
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
