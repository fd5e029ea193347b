"""Finding strings without a list: ``python -m benchmarks.discovery [PART ...]``.

Unless a line says otherwise, 150,000 users hold one string each, epsilon is 1, and there is one
round with the default options. Made-up strings follow Zipf's law.
"""

import argparse
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from fedfreq.data.builtin import first_names
from fedfreq.domain import Domain
from fedfreq.protocols.discovery.mechanism import TreeShape
from fedfreq.protocols.discovery.protocol import Discovery
from fedfreq.randomness import generator
from fedfreq.users import Users
from fedfreq_simulations.studies.scripts.discovery.baselines import Baselines
from fedfreq_simulations.studies.scripts.discovery.trial import (
    DELTA,
    EPSILON,
    USERS,
    Attempt,
    Strings,
    found_at,
    natural_sets,
    share_found,
)

EDGES = (30, 40, 50, 70, 100, 200, 500, math.inf)
MADE_UP, NOISE_RUNS = 30_000, 100
Rng = np.random.Generator


def made_up(make: Callable[[Rng], str], strings: int = MADE_UP, exponent: float = 1) -> Strings:
    rng, text = np.random.default_rng(0), dict[str, None]()
    while len(text) < strings:
        text[make(rng)] = None
    return Strings(list(text), np.arange(1.0, strings + 1) ** -exponent)


def letters(first: int, alphabet: int, shortest: int, longest: int) -> Callable[[Rng], str]:
    """Uniformly random letters, which are harder to spell out than any language."""

    def make(rng: Rng) -> str:
        codes = first + rng.integers(alphabet, size=rng.integers(shortest, longest + 1))
        return "".join(map(chr, codes))

    return make


def urls(text: Sequence[str]) -> Callable[[Rng], str]:
    words = np.array(text[:20_000])

    def make(rng: Rng) -> str:
        while True:
            path = "/".join(rng.choice(words, rng.integers(1, 4)))
            url = f"https://www.{words[rng.integers(300)]}.com/{path}?id={rng.integers(100_000)}"
            if 30 <= len(url) <= 60:
                return url

    return make


def measured(name: str, strings: Strings, runs: int, **options: Any) -> list[Attempt]:
    trials = [Attempt.of(strings.drawn(USERS, seed), seed=seed, **options) for seed in range(runs)]
    truth = np.concatenate([t.truth for t in trials])
    low, high = (
        np.concatenate([getattr(t.result.estimate, end) for t in trials]) for end in ("low", "high")
    )
    shares = " ".join(f"{share_found(trials, *edges):5.2f}" for edges in pairwise(EDGES))
    missed = max(t.held.count[~t.found].max(initial=0) for t in trials)
    stated = np.mean([t.result.info["threshold"] for t in trials])
    cells = trials[0].result.info["cells"]
    held = (low <= truth / USERS) & (truth / USERS <= high)
    print(
        f"  {name:<28}{shares} | half at {found_at(trials):.0f}, stated {stated:.0f}, "
        f"largest missed {missed}; {len(truth) / runs:.0f} listed, {np.sum(truth == 0) / runs:.1f} "
        f"false, intervals {held.sum() / max(len(held), 1):.1%}; {cells:,} "
        f"cells, {trials[0].upload / 1000:.0f} kB, {np.median([t.seconds for t in trials]):.1f} s",
        flush=True,
    )
    return trials


def heading() -> None:
    print(f"  {'share found from':<28}" + " ".join(f"{edge:5}" for edge in EDGES[:-1]))


def natural(runs: int) -> None:
    heading()
    for name, strings in natural_sets().items():
        measured(f"{name}, no pilot", strings, runs, cells=100_000)
        trials = measured(name, strings, runs)
        for method, each in Baselines(trials[0].held, EPSILON, DELTA).tuned().items():
            print(
                f"    {method}: half at {each.found_at():,.0f}, "
                f"{each.found_at() / found_at(trials):.2f} times ours. {each.setting}"
            )


def others(runs: int) -> None:
    heading()
    words = natural_sets()["web words"]
    addresses = made_up(urls(words.text))
    measured("16 hex digits", made_up(lambda rng: rng.bytes(8).hex()), runs)
    measured("URLs", addresses, runs)
    measured("Cyrillic, 3 to 30 letters", made_up(letters(0x430, 32, 3, 30)), runs)
    measured("Chinese, 2 to 20 characters", made_up(letters(0x4E00, 6000, 2, 20)), runs)
    measured("web words, ten rounds", words, runs, rounds=10)
    measured("URLs, ten rounds", addresses, runs, rounds=10)


def hard(runs: int) -> None:
    heading()
    words = natural_sets()["web words"]
    odd = [
        *made_up(letters(33, 94, 64, 64), 3).text,
        *made_up(letters(0x4E00, 6000, 21, 21), 3).text,
    ]
    weights = np.append(words.count, [0.004 * words.count.sum()] * len(odd))
    measured("words, six long odd strings", Strings([*words.text, *odd], weights), runs)
    measured("64 hex digits", made_up(lambda rng: rng.bytes(32).hex()), runs)
    measured("numbered names", made_up(lambda rng: f"user{rng.integers(10**5):07}"), runs)
    measured("100 equal URLs", made_up(urls(words.text), 100, 0), runs)
    measured("300 equal URLs", made_up(urls(words.text), 300, 0), runs)
    measured("web words, epsilon 4", words, runs, epsilon=4)


def noise(runs: int) -> None:
    """Every string is too long, so the table holds noise alone."""
    nobody = Strings(["x" * 65], np.array([USERS]))
    listed = [len(Attempt.of(nobody, seed=seed, cells=100_000).truth) for seed in range(NOISE_RUNS)]
    print(f"  pure noise: nothing listed in {listed.count(0)} of {NOISE_RUNS} runs")


def speed(runs: int) -> None:
    words = natural_sets()["web words"].drawn(USERS, 0)
    for cells in (25_000, 50_000, 100_000, 200_000, 400_000):
        seconds = min(Attempt.of(words, seed=seed, cells=cells).seconds for seed in range(2))
        print(f"  decoding {cells:,} cells: {seconds:.2f} s")
    (names, births), rng, shape = first_names(), generator(0), TreeShape.of(64, slotted=False)
    table = Discovery(
        len(names), shape.rows, 781, prefix_rows=shape.prefix_rows, check_rows=shape.check_rows
    )
    million = rng.choice(len(names), 10**6, p=births / births.sum())
    distinct = [f"{number:064}" for number in range(10**6)]
    for name, item, text, size in (
        ("a million names", million, names.items, 10**6),
        ("a million distinct strings of 64 bytes", np.arange(10**6), distinct, 10**6),
        ("10,000 names, ten a node", million[:10_000], names.items, 10),
    ):
        users, began = replace(Users.one_item_each(item), names=text), time.process_time()
        for first in range(0, len(users), size):
            for batch in users.between(first, first + size).batches():
                table.encode(batch, Domain.unlisted(), rng)
        print(f"  encoding {name}: {time.process_time() - began:.2f} s")


PARTS = {part.__name__: part for part in (natural, others, hard, noise, speed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    for name in args.parts or PARTS:
        PARTS[name](args.runs)


if __name__ == "__main__":
    main()
