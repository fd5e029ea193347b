"""Discovery as a protocol: its options, and who designs and reads its rounds.

The encoder and the privacy argument are in mechanism.py, which is all that a node loads.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from fedfreq.errors import InputError
from fedfreq.option import Option
from fedfreq.protocols.base import Ask, Estimator, Proposal, Protocol, RoundSum, Setting
from fedfreq.protocols.bounding import MAX_ITEMS
from fedfreq.protocols.discovery.mechanism import MAX_LENGTH, MOST_CELLS, TreeSketch
from fedfreq.protocols.workload import Workload

if TYPE_CHECKING:
    from fedfreq.protocols.discovery.design import TreeDesign


@dataclass(frozen=True)
class Discovery(TreeSketch):
    options: ClassVar = {
        "max_length": Option(
            int, 64, "Longest string that discovery finds, in bytes.", low=1, high=MAX_LENGTH
        ),
        "cells": Option(int, None, "Cells of discovery's table.", low=1, high=MOST_CELLS),
        "max_items": MAX_ITEMS,
        "hashes": Option(str, None, "What rounds share.", choices=("hybrid", "shared", "fresh")),
    }

    @classmethod
    def settle(cls, options: dict[str, Any], estimator: str | None) -> dict[str, Any]:
        if options["hashes"] == "fresh":
            raise InputError(
                "discovery adds the rounds up before it searches, so --hashes is hybrid or shared: "
                "fresh needs a list in --domain"
            )
        return options

    @classmethod
    def wants_pilot(cls, setting: Setting) -> bool:
        return _design(cls, setting).wants_pilot

    @classmethod
    def splits_budget(cls, setting: Setting) -> bool:
        return True

    @classmethod
    def next_round(cls, setting: Setting, past: Sequence[RoundSum[Any]]) -> Ask[Any] | None:
        return _design(cls, setting).next_round(past)

    @classmethod
    def propose(
        cls, setting: Setting, workload: Workload, fits: Callable[[Protocol], bool]
    ) -> Proposal | None:
        return _design(cls, setting).propose(workload, fits)

    @classmethod
    def estimators(cls) -> Mapping[str, Estimator]:
        from fedfreq.protocols.discovery.estimators import bayes, median

        return {"bayes": bayes, "median": median}


def _design(kind: type[TreeSketch], setting: Setting) -> "TreeDesign":
    from fedfreq.protocols.discovery.design import TreeDesign

    return TreeDesign(kind, setting)
