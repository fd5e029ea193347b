"""The README's job beside another checkout of fedfreq, such as the last release."""

from pathlib import Path

import numpy as np

from benchmarks.scale import MAIN_JOB, Usage, usage

_TURNS = 3


def measure(checkout: str) -> list[tuple[str, float, float, str]]:
    """Rows of (work, ours, the checkout's, unit). The two take turns, and the medians count."""
    sides = None, Path(checkout).resolve()
    for side in sides:  # fills the caches of bytecode and fonts
        usage("names", checkout=side)
    turns = [[usage(MAIN_JOB, checkout=side) for side in sides] for _ in range(_TURNS)]
    ours, theirs = (Usage(*side) for side in np.median(turns, axis=0))
    return [
        ("The README's job, beside the last release", ours.seconds, theirs.seconds, "s"),
        ("  its CPU time", ours.cpu_seconds, theirs.cpu_seconds, "CPU s"),
    ]
