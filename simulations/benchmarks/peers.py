"""Runs another library in an environment of its own, which uv builds and caches."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from fedfreq.arrays import Ints

# pure-ldp needs an older xxhash and NumPy, and imports the last two without declaring them.
LDP_PEERS: tuple[str, ...] = ("multi-freq-ldpy==0.2.5", "pure-ldp==1.2.0", "xxhash<4", "numpy<2")
LDP_PEERS += ("scikit-learn", "statsmodels")
_BEFORE = """
import json, sys, time, numpy
array, settings = numpy.load(sys.argv[1]), json.loads(sys.argv[2])
"""


def run_peer(packages: Iterable[str], program: str, array: Ints, settings: Any) -> Any:
    """The ``answer`` that the program sets, given ``array`` and ``settings``."""
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "array.npy"), array)
        command = [sys.executable, "-m", "uv", "run", "--quiet", "--isolated", "--no-project"]
        command += ["--python", sys.executable, *(f"--with={name}" for name in packages)]
        command += ["python", "-c", f"{_BEFORE}{program}\nprint(json.dumps(answer))"]
        command += [str(path), json.dumps(settings)]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
