"""Attacks and defences: ``python -m benchmarks.poisoning gains|alarms|noticed|robust [--runs N]``.

gains:   each attack's measured gain, beside its formula
alarms:  how often honest runs are marked as tampered with, on populations made to provoke it
noticed: how often the attacks are
robust:  the error of the default and the robust reading, where some nodes spoil their rounds
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from benchmarks.populations import Group, dataset, even, zipf
from fedfreq.arrays import Floats, Ints
from fedfreq.data.tables import Groups
from fedfreq.domain import Domain
from fedfreq.options import Options
from fedfreq.protocols.base import Protocol
from fedfreq.protocols.local.pckv import PCKV
from fedfreq.protocols.local.privkv import PrivKV
from fedfreq.protocols.registry import BUILT_IN, protocol_named
from fedfreq.simulation.datasets import Dataset
from fedfreq.simulation.model import Simulation
from fedfreq.users import Users
from fedfreq_simulations import shortcut
from fedfreq_strategies import tampering
from fedfreq_strategies.query import Query

ATTACKS = ("random", "input", "maximal")
KEYS, TARGETS, MEAN = 10, (1, 2), -0.4
KEY_VALUE: dict[str, dict[str, Any]] = {
    "privkv": {"protocol": "privkv"},
    "privkvm": {"protocol": "privkvm"},
    "pckv, response": {"protocol": "pckv", "variant": "response"},
    "pckv, unary": {"protocol": "pckv", "variant": "unary"},
}
FREQUENCY = zipf(KEYS) / zipf(KEYS).sum()


def one_pair_each(users: int, values: bool, frequency: Floats = FREQUENCY) -> Dataset:
    keys = len(frequency)
    held = Users.one_item_each(np.arange(keys), np.full(keys, MEAN) if values else None)
    counted = replace(held, count=np.rint(users * frequency).astype(np.int64))
    return Dataset(Domain.of(range(keys), (-1, 1) if values else None), counted, single_item=True)


def collected(data: Any, **options: Any) -> tuple[Simulation, Query]:
    simulation = Simulation(data, Options.of(options))
    return simulation, shortcut.collect(simulation)


def reference_gain(protocol: str, attack: str, share: float, epsilon: float) -> float | None:
    """In frequency, without values: those of Cao, Jia and Gong (2021), and the sketch's."""
    r, f, growth = len(TARGETS), FREQUENCY[list(TARGETS)].sum(), math.expm1(epsilon)
    inputs = KEYS + 1  # an oracle has one more, for an item outside the domain
    # What a fake user's report adds to the targets' unbiased counts.
    added = {
        ("grr", "random"): r / inputs,
        ("oue", "random"): r,
        ("sketch", "random"): r / KEYS,
        ("grr", "maximal"): 1 + (inputs - r) / growth,
        ("oue", "maximal"): 2 * r + 2 * r / growth,
        ("sketch", "maximal"): r,
    }.get((protocol, attack), 1 if attack == "input" else None)
    return None if added is None else share * (added - f)


def key_value_gains(passes: list[PrivKV | PCKV], attack: str, share: float) -> tuple[float, float]:
    """What `mle` gains in frequency and in mean with many users, as docs/poisoning.md derives."""
    f, mean, r = FREQUENCY[list(TARGETS)], np.zeros(len(TARGETS)), len(TARGETS)
    for index, protocol in enumerate(passes):
        counts = protocol.counts(np.zeros(protocol.length, np.int64))
        asked = (1 - protocol.side_share) / (KEYS if isinstance(protocol, PrivKV) else 1)
        kept = math.tanh(protocol.value_epsilon / 2) if isinstance(protocol, PrivKV) else 0
        # Shares of all users: the reports that could show a target, those that do, and their signs.
        held = np.array([f, np.full(r, 1 / r)])  # by the honest users, and by those of `input`
        signs = counts.sign_gain * held * [[MEAN], [1]] + counts.base * kept * mean * (1 - held)
        honest = asked * np.stack([held**0, counts.base + counts.gain * held, signs], axis=1)
        fake = honest[1] if attack == "input" else np.array(_crafted(protocol, attack))[:, None]
        trials, shown, signed = (1 - share) * honest[0] + share * fake
        if not index:
            frequency = ((shown / trials - counts.base) / counts.gain).clip(0, 1)
        scale = kept * shown if kept else counts.sign_gain * trials * frequency
        mean = (signed / scale).clip(-1, 1)
    return float((frequency - f).sum()), float((mean - MEAN).sum())


def _crafted(protocol: PrivKV | PCKV, attack: str) -> tuple[float, float, float]:
    """A fake report's chances of being about a target and of showing it, and its mean sign."""
    each, random = 1 / len(TARGETS), attack == "random"
    if isinstance(protocol, PrivKV):
        return (1 / KEYS, 2 / 3 / KEYS, 0) if random else (each, each, each)
    if protocol.variant == "unary":
        return (1, 2 / 3, 0) if random else (1, 1, 1)
    return (1, 1 / (protocol.keys + protocol.bound), 0) if random else (1, each, each)


def measured_gains(users: int, runs: int, values: bool, **options: Any) -> tuple[Floats, list[Any]]:
    """(runs, 2) the plain estimator's gains in frequency and mean, and the protocol's passes."""
    gains, targets = [], ",".join(map(str, TARGETS))
    for seed in range(runs):
        data = one_pair_each(users, values)
        simulation, query = collected(data, targets=targets, seed=seed, **options)
        plain = query.options.protocol_class.quick_estimator()
        found = shortcut.read(simulation, query, plain).info["simulation"]
        gains.append((found["gain_frequency"], found["gain_mean"] or 0))
    return np.array(gains), [past.config.protocol for past in query.rounds]


def gains(runs: int) -> None:
    users, share, epsilon = 200_000, 0.02, 2.0
    print("| Protocol | Attack | Frequency: formula | Measured | Mean: formula | Measured |")
    rows = [(name, {"protocol": name}) for name in ("grr", "oue", "sketch")]
    for (name, options), attack in product([*rows, *KEY_VALUE.items()], ATTACKS):
        given = options | {"attack": attack, "attackers": share, "epsilon": epsilon}
        found, passes = measured_gains(users, runs, name in KEY_VALUE, **given)
        expected: Any = (
            key_value_gains(passes, attack, share)
            if name in KEY_VALUE
            else [reference_gain(name, attack, share, epsilon)]
        )
        cells = [
            f"{formula:.4f} | {side.mean():.4f} ± {side.std() / math.sqrt(runs):.4f}"
            for formula, side in zip(expected, found.T, strict=False)
        ]
        print(f"| {name} | {attack} | {' | '.join(cells)} |")


# The checks are tightest where the data is as extreme as it can be.
PROVOKING: dict[str, tuple[list[Group], dict[str, Any]]] = {
    "All hold one key, and rate 5": ([Group(3000, 1, zipf(8, stop=1), rating=5)], {}),
    "All hold every key": ([Group(600, 60, even(8), rating=1)], {}),
    "Nobody holds a listed key": ([Group(2000, 1, zipf(8), outside=True)], {}),
    "A few heavy users": ([Group(2000, 1, zipf(300)), Group(30, 300, even(300))], {}),
    "Five users": ([Group(5, 2, zipf(8))], {"nodes": 3}),
    "Dropouts": ([Group(2000, 3, zipf(30))], {"nodes": 60, "rounds": 3, "dropout": 0.05}),
    "A pilot of its own nodes": ([Group(2000, 3, zipf(30))], {"nodes": 300, "rounds": 2}),
    "Rounds with nothing in common": (
        [Group(50 * 3**round_, 2, even(8, 2 * round_, 2 * round_ + 1)) for round_ in range(4)],
        {"round_column": "round"},
    ),
}
_SKETCHES: tuple[dict[str, Any], ...] = (
    {"rows": 3, "width": 4, "max_items": 2},
    {"noise": "central", "max_items": 8},
)

_QUESTIONS = [{"statistic": name} for name in ("frequency", "total", "distribution")]
_QUESTIONS += [{"domain": "discover", "max_length": "4"}]
_EPSILONS = (0.2, 1, 8, math.inf)


def honest_runs(seed: int) -> Iterator[tuple[str, Query]]:
    """Each provoking population under each protocol. Epsilon and the values turn with the seed."""
    variants: list[dict[str, Any]]
    variants = [{"protocol": name} for name in BUILT_IN if not protocol_named(name).discovers]
    variants += [{"protocol": "pckv", "variant": "unary", "max_items": 2}, *_SKETCHES]
    for turn, (name, (groups, options)) in enumerate(PROVOKING.items(), seed):
        data = dataset(groups, np.random.default_rng(seed), values=turn % 2 == 0)
        if "round_column" in options:
            of = np.repeat(np.arange(len(groups)), [group.users for group in groups])
            data = replace(data, round_groups=Groups(tuple(map(str, range(len(groups)))), of))
        for place, variant in enumerate(variants, turn // 2):
            given = {"nodes": None if "round_column" in options else 10} | options | variant
            epsilon = _EPSILONS[place % 4]
            yield name, collected(data, **given, epsilon=epsilon, seed=seed)[1]


def honest_questions(seed: int) -> Iterator[tuple[str, Query]]:
    """The same for other questions, on a table with repeated rows and users in no group."""
    rng = np.random.default_rng(seed)
    user = np.repeat(np.arange(600), rng.zipf(2, 600).clip(max=50))
    columns = {"item": rng.zipf(2, len(user)) % 6, "value": np.full(len(user), 5)}
    table = {"user": user, "region": user % 3, **columns}
    for turn, question in enumerate(_QUESTIONS, seed):
        by = {"by": "region", "groups": "0,1"} if turn % 3 else {}
        given = {"nodes": 10, "value_range": (1, 5), "epsilon": _EPSILONS[turn % 4], "seed": seed}
        yield "Other questions", collected(table, **given, **question, **by)[1]


def alarms(runs: int) -> None:
    marked: dict[str, list[bool]] = defaultdict(list)
    kinds = product(range(runs), (honest_runs, honest_questions))
    for name, query in (run for seed, kind in kinds for run in kind(seed)):
        marked[name].append(bool(tampering.review(query, query.rounds)))
    for name, found in marked.items():
        print(f"{name}: {sum(found)} of {len(found):,}")


def noticed(runs: int) -> None:
    shares, population = (0.002, 0.01, 0.05), zipf(100) / zipf(100).sum()
    print("| Protocol |", " | ".join(f"{a} {s:.1%}" for a in ATTACKS for s in shares), "|")
    rows = [(name, {"protocol": name}) for name in ("grr", "oue", "sketch")]
    for name, options in [*rows, *KEY_VALUE.items()]:
        data, cells = one_pair_each(100_000, name in KEY_VALUE, population), []
        for attack, share in product(ATTACKS, shares):
            given = options | {"attack": attack, "attackers": share, "targets": "50,60,70"}
            queries = (collected(data, **given, seed=seed)[1] for seed in range(runs))
            cells.append(np.mean([bool(tampering.review(q, q.rounds)) for q in queries]))
        print(f"| {name} |", " | ".join(f"{cell:.0%}" for cell in cells), "|")


def stuffing(
    protocol: Protocol, users: Users, domain: Domain, rng: np.random.Generator, targets: Ints
) -> Ints:
    """A node sends 30 times the crafted reports that it has users for, and owns up to none."""
    vector = protocol.maximal_reports(30 * len(users), targets, domain, rng)
    vector[0] = len(users)
    return vector


def robust(runs: int) -> None:
    data = one_pair_each(200_000, True, zipf(20) / zipf(20).sum())
    print("| Protocol | Three nodes send | Default | Robust | Rounds left out |")
    sends = {
        "nothing false": None,
        "maximal": "maximal",
        "too much": "benchmarks.poisoning:stuffing",
    }
    for protocol, (said, attack) in product(("sketch", "privkv", "pckv"), sends.items()):
        given = {"protocol": protocol, "epsilon": 2, "nodes": 100, "rounds": 20}
        given |= {"attack": attack, "attackers": 0.03, "targets": "15"} if attack else {}
        found = []
        for seed in range(runs):
            simulation, query = collected(data, **given, seed=seed)
            usual, ours = (shortcut.read(simulation, query, e).info for e in (None, "robust"))
            errors = [info["simulation"]["error"]["max_error"] for info in (usual, ours)]
            found.append([*errors, len(ours["rounds_left_out"])])
        print(f"| {protocol} | {said} |", " | ".join(f"{x:.2g}" for x in np.mean(found, 0)), "|")


def main() -> None:
    parts = {"gains": gains, "alarms": alarms, "noticed": noticed, "robust": robust}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--runs", type=int, default=20)
    arguments = parser.parse_args()
    parts[arguments.part](arguments.runs)


if __name__ == "__main__":
    main()
