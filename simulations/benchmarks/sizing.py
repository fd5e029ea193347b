"""Automatic sizes, bounds and plans against runs: ``python -m benchmarks.sizing [PART ...]``.

The parts are classic, promise, shapes, defaults and plan. ``--words FILE`` adds a table of words
and counts without a header, and ``--ratings FILE`` one with the columns user and key.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from fedfreq.arrays import Floats, Ints
from fedfreq.errors import InputError
from fedfreq.options import Options
from fedfreq.simulation.evaluation import Truth
from fedfreq_simulations import shortcut
from fedfreq_simulations.planner import recommending, workloads

Source = tuple[str, dict[str, Any]]
USERS, TARGET, WORDS = 15_000, 0.001, 150_868
CLASSIC_ROWS = (3, 5, 7, 11, 15, 21, 31, 41)


def runs(source: Source, count: int, first: int = 0, **options: Any) -> Iterator[dict[str, Any]]:
    for seed in range(first, first + count):
        info = shortcut.run(source[0], **(source[1] | options), seed=seed).info
        cells = info["rows"] and info["rows"] * info["width"]
        yield info | {"error": info["simulation"]["error"]["max_error"], "cells": cells}


def median(infos: list[dict[str, Any]], name: str) -> float:
    return float(np.median([info[name] for info in infos]))


def weighted(path: Path, weights: Floats) -> Source:
    """A table from which a run draws users of one item each."""
    count = np.rint(weights / weights.sum() * 5e8).astype(np.int64)
    parquet.write_table(pa.table({"item": np.arange(len(count)), "count": count}), path)
    return str(path), {}


def patients(path: Path, sizes: Ints, codes: int, zipf: float = 1, values: bool = False) -> Source:
    rng, user = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    weights = np.arange(1.0, codes + 1) ** -zipf
    table = {"user": user, "item": rng.choice(codes, len(user), p=weights / weights.sum())}
    parquet.write_table(
        pa.table(table | ({"value": rng.random(len(user))} if values else {})), path
    )
    return str(path), {"nodes": 3} | ({"value_range": (0, 1)} if values else {})


def classic_holds(frequency: Floats, rows: int, width: int, signed: bool) -> bool:
    """Whether count sketch (``signed``) or count-min meets the target in 9 runs of 10."""
    misses = 0
    for seed in range(10):
        rng = np.random.default_rng(seed)
        count = rng.multinomial(USERS, frequency)
        buckets = rng.integers(width, size=(rows, len(count)))
        signs = rng.choice([-1, 1], buckets.shape) if signed else np.ones(buckets.shape)
        cells = [s * np.bincount(b, s * count)[b] for b, s in zip(buckets, signs, strict=True)]
        estimate = np.median(cells, axis=0).clip(0) if signed else np.min(cells, axis=0)
        misses += np.abs(estimate - count).max() > TARGET * USERS
        if misses > 1:
            return False
    return True


def classic(sources: dict[str, Source]) -> None:
    print("| Data | Runs within the target | Cells | Pilot's cells | Classic cells | Ratio |")
    for name, source in sources.items():
        infos = list(runs(source, 30, users=USERS, epsilon="inf", target_error=TARGET))
        dataset = workloads.sample(source[0], Options.of(source[1]))
        frequency = Truth.of([dataset.users], len(dataset.domain)).frequency
        low, needed = 4000.0, 64_000.0
        while needed > 1.03 * low:
            cells = (low * needed) ** 0.5
            designs = itertools.product((False, True), CLASSIC_ROWS)
            holds = any(classic_holds(frequency, r, int(cells / r), s) for s, r in designs)
            low, needed = (low, cells) if holds else (cells, needed)
        held, ours = sum(info["error"] <= TARGET for info in infos), median(infos, "cells")
        pilot = infos[0]["round_details"][0]
        print(
            f"| {name} | {held} of 30 | {ours:,.0f} | {pilot['rows'] * pilot['width']:,} "
            f"| {needed:,.0f} | {ours / needed:.2f} |"
        )


def promise(shapes: dict[str, Source], hospital: Source) -> None:
    """Each entry: runs within the target of those that went ahead, and their median cells."""
    quiet = {"users": USERS, "epsilon": "inf", "target_error": 0.001}
    noisy = {"users": USERS, "target_error": 0.003}
    rounds = {"users": 150_000, "rounds": 3, "target_error": 0.0005}
    cases: dict[str, tuple[Source, tuple[dict[str, Any], ...]]]
    cases = {name: (source, (quiet, noisy, rounds)) for name, source in shapes.items()}
    several: list[dict[str, Any]]
    several = [{"users": USERS, "epsilon": "inf"}, {}, {"nodes": 30, "rounds": 3}]
    cases["several a user"] = hospital, tuple(s | {"target_error": 0.003} for s in several)
    print("| Data | No noise | Epsilon 1 | Epsilon 1, 3 rounds |")
    for name, (source, settings) in cases.items():
        entries = []
        for setting in settings:
            infos: list[dict[str, Any]] = []
            for seed in range(20):
                with suppress(InputError):
                    infos += runs(source, 1, seed, **setting)
            held = sum(info["error"] <= setting["target_error"] for info in infos)
            of = f" of {len(infos)}" if len(infos) < 20 else ""
            entries.append(
                f"{held}{of}, {median(infos, 'cells'):,.0f} cells" if infos else "refused"
            )
        print(f"| {name} | {' | '.join(entries)} |", flush=True)


def other_shapes(folder: Path) -> None:
    """The promise without noise, on shapes, sizes and targets that no constant was chosen on."""
    rank, rng = np.arange(1.0, 20_001), np.random.default_rng(0)
    cases: dict[str, tuple[Floats, int, float]] = {
        "log-normal": (rng.lognormal(0, 2, len(rank)), 15_000, 0.001),
        "geometric": (np.exp(-rank / 400) + 1e-6, 40_000, 0.0005),
        "Zipf 0.8": (rank**-0.8, 5000, 0.002),
        "Zipf 1.1": (rank**-1.1, 200_000, 0.001),
        "Zipf 0.9, a strict target": (rank**-0.9, 100_000, 0.0003),
        "three steps": (1.0 + 30 * (rank <= 500) + 300 * (rank <= 40), 60_000, 0.001),
        "40 just past the target": (1 + 28.0 * (rank <= 40), 30_000, 0.001),
        "5 just past the target": (1 + 65.0 * (rank <= 5), 10_000, 0.003),
    }
    print("| Data | Users | Target | Runs within it | Cells | Largest error over the target |")
    for name, (weights, users, target) in cases.items():
        source = weighted(folder / f"{name}.parquet", weights)
        infos = list(runs(source, 20, users=users, epsilon="inf", target_error=target))
        held = sum(info["error"] <= target for info in infos)
        print(
            f"| {name} | {users:,} | {target} | {held} of 20 | {median(infos, 'cells'):,.0f} "
            f"| {median(infos, 'error') / target:.2f} |",
            flush=True,
        )


def defaults(sources: dict[str, Source]) -> None:
    print("| Data | Bound | Cells | Largest error | Best bound given | Its cells | Its error |")
    for name, source in sources.items():
        auto = list(runs(source, 9))
        bounds = (1,) if median(auto, "max_items") == 1 else (2, 4, 8, 16, 32, 64)
        given = [list(runs(source, 9, max_items=bound, width=10**6)) for bound in bounds]
        line = [name]
        for infos in (auto, min(given, key=lambda infos: median(infos, "error"))):
            line += [f"{median(infos, key):,.0f}" for key in ("max_items", "cells")]
            line.append(f"{median(infos, 'error'):.2g}")
        print(f"| {' | '.join(line)} |", flush=True)


def plans(cases: dict[str, tuple[Source, dict[str, Any]]]) -> None:
    """Each entry is the median error of 7 runs over the predicted one."""
    print("| Setting | Predicted | Sketch | Central | PCKV | PrivKV | Bytes | Seconds |")
    for name, (source, inputs) in cases.items():
        began = time.process_time()
        sample = {} if "zipf" in inputs else {"sample": source[0], **source[1]}
        plan = recommending.plan(**(sample | inputs))
        seconds, ratios, sent = time.process_time() - began, {}, []
        for choice in (c for c in plan.choices if c.protocol in ("sketch", "pckv", "privkv")):
            infos = list(runs(source, 7, **(choice.options | {"users": plan.users})))
            key = choice.options.get("noise", choice.protocol)
            ratios[key] = f"{median(infos, 'error') / choice.max_error:.2f}"
            sent.append(median(infos, "upload_bytes_per_node") / choice.upload_bytes)
        line = [ratios.get(key, "") for key in ("sketch", "central", "pckv", "privkv")]
        worst = max(sent, key=lambda ratio: abs(np.log(ratio)))
        print(
            f"| {name} | {plan.best.max_error:.2g} | {' | '.join(line)} | {worst:.2f} "
            f"| {seconds:.1f} |",
            flush=True,
        )


def measure(parts: list[str], folder: Path, words: Path | None, ratings: Path | None) -> None:
    real: dict[str, Source] = {"first names": ("names", {})}
    if words:
        counts = np.loadtxt(words, usecols=1, delimiter="\t", comments=None, max_rows=WORDS)
        real["web words"] = weighted(folder / "words.parquet", counts)
    rank, rng = np.arange(1.0, 50_001), np.random.default_rng(0)
    distributions = {
        "Zipf 0.5": rank**-0.5,
        "Zipf 1.5": rank**-1.5,
        "even on 300": (rank <= 300) + 1e-6,
        "even on 2,000": (rank <= 2000) + 1e-5,
        "one item": (rank == 1) + 2e-9,
        "head and plateau": np.where(rank <= 10, 70 / rank, rank <= 1200) + 1e-5,
    }
    shapes = {
        name: weighted(folder / f"{name}.parquet", distribution)
        for name, distribution in distributions.items()
    }
    few, many = 1 + rng.poisson(3, 150_000), rng.geometric(0.2, 150_000)
    several = {
        "300 codes": patients(folder / "few.parquet", few, 300),
        "15,000 codes": patients(folder / "many.parquet", many, 15_000),
        "20 lab tests": patients(folder / "labs.parquet", few + 4, 20, 0.5, values=True),
    }
    if ratings:
        several["ratings"] = str(ratings), {"value": "none"}

    if "classic" in parts:
        classic(real)
    if "promise" in parts:
        promise(real | shapes, several["15,000 codes"])
    if "shapes" in parts:
        other_shapes(folder)
    if "defaults" in parts:
        defaults({"first names": real["first names"], **several})
    if "plan" in parts:
        names, distribution = real["first names"], {"domain_size": 50_000, "nodes": 200}
        cases: dict[str, tuple[Source, dict[str, Any]]] = {
            "first names, 15,000 users": (names, {"nodes": 100}),
            "first names, 150,000, epsilon 4, 8 kB": (
                names,
                {"users": 150_000, "epsilon": 4, "nodes": 1000, "max_upload": 8000},
            ),
            "Zipf 1.5, 30,000, cohorts of 20": (
                shapes["Zipf 1.5"],
                distribution | {"zipf": 1.5, "users": 30_000, "cohort_size": 20},
            ),
            "Zipf 0.5, 300,000, epsilon 0.3": (
                shapes["Zipf 0.5"],
                distribution | {"zipf": 0.5, "users": 300_000, "epsilon": 0.3},
            ),
            "15,000 codes, assumed": (
                several["15,000 codes"],
                {"zipf": 1, "users": 150_000, "domain_size": 15_000, "nodes": 3}
                | {"items_per_user": 5},
            ),
            "linear, 20,000, epsilon 2": (("linear", {}), {"users": 20_000, "epsilon": 2}),
        }
        listed = {"nodes": 6, "domain": "data"}
        plans(cases | {name: (source, listed) for name, source in several.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=["classic", "promise", "shapes", "defaults", "plan"]
    )
    parser.add_argument("--words", type=Path)
    parser.add_argument("--ratings", type=Path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(given.parts, Path(folder), given.words, given.ratings)


if __name__ == "__main__":
    main()
