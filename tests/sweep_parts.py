"""A researcher's own protocol and estimators, for the sweep tests to name as `module:Name`."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedfreq.protocols.base import Ask, Cost, Estimate, Protocol


@dataclass(frozen=True)
class Histogram(Protocol):
    @classmethod
    def next_round(cls, setting, past):
        return Ask(cls(len(setting.domain)), len(past)) if len(past) < setting.cohorts else None

    @classmethod
    def estimators(cls):
        return {"bayes": exact}

    @property
    def length(self):
        return 1 + self.domain_size

    def encode(self, users, domain, rng):
        return np.append(len(users), np.bincount(users.item, minlength=self.domain_size))

    def cost(self, delta, adjacency):
        return Cost(float("inf"))


def exact(sums, domain):
    total = sum(past.total for past in sums)
    return Estimate(total[0], total[1:] / total[0])


def checksum(sums, domain):
    """Its first frequency changes with any cell of any sum."""
    frequency = np.zeros(len(domain))
    frequency[0] = 2 + sum(np.sin(np.arange(len(s.total))) @ s.total for s in sums) % 1
    return Estimate(1, frequency)


checksum_again = checksum


def broken(sums, domain):
    raise ZeroDivisionError("on purpose")


def fatal(sums, domain):
    os._exit(1)


def fatal_on_third_call(sums, domain):
    calls = Path(os.environ["CALLS"])
    calls.write_text(calls.read_text() + ".")
    if calls.read_text() == "...":
        os._exit(9)
    return exact(sums, domain)


def l1_error(result):
    return np.abs(result.estimate.frequency - result.truth.frequency).sum()


@dataclass(frozen=True)
class Thresholded(Histogram):
    def facts(self):
        return {"threshold": 42.0}
