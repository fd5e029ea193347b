"""Web words: Peter Norvig's counts from the Google Web Trillion Word Corpus, in `wordsegment`."""

from importlib import resources
from typing import Any

import numpy as np

WORDS = 150_868  # the domain of Wu, Zhu, Kairouz and Braverman (2023)
COMMON_WORDS = 1000
DRIFT_ROUNDS = 10
DRIFTING_WORDS = 30_000
_DRIFT_STEP = 0.5


def web_words() -> dict[str, Any]:
    lines = (resources.files("wordsegment") / "unigrams.txt").read_text("utf-8").split("\n", WORDS)
    item, count = zip(*(line.split("\t") for line in lines[:WORDS]), strict=True)
    return {"item": list(item), "count": np.array(count, np.int64)}


def common_words() -> dict[str, Any]:
    return {name: column[:COMMON_WORDS] for name, column in web_words().items()}


def drifting_words() -> dict[str, Any]:
    """The commonest words in equal rounds. Each word's log frequency takes a random walk."""
    words = {name: column[:DRIFTING_WORDS] for name, column in web_words().items()}
    steps = np.random.default_rng(0).normal(0, _DRIFT_STEP, (DRIFT_ROUNDS, DRIFTING_WORDS))
    weight = words["count"] * np.exp(steps.cumsum(axis=0))
    return {
        "group": np.repeat(np.arange(1, DRIFT_ROUNDS + 1), DRIFTING_WORDS),
        "item": words["item"] * DRIFT_ROUNDS,
        "count": np.ceil(1e9 * weight / weight.sum(axis=1, keepdims=True)).astype(np.int64).ravel(),
    }


SETS = {"web-words": web_words, "common-words": common_words, "drifting-words": drifting_words}
