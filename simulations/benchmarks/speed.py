"""Every speed benchmark, each beside its peer in the same run.

python -m benchmarks.speed [PART ...]

Two parts run only when named: `million` or `million=OPTIONS`, and `release=PATH` with a checkout
of the last release.
"""

import importlib
import os
import sys
from pathlib import Path

PARTS = ("secure_sum", "runtimes", "privkv_speed", "sketching", "scale", "features")
NAMED_ONLY = ("million", "release")


def main() -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # it slows every import in every worker
    asked = [word.split("=", 1) for word in sys.argv[1:] or PARTS]
    for part, *path in asked:
        if part not in PARTS + NAMED_ONLY or (path and part in PARTS):
            sys.exit(f"no benchmark {part}: choose from {', '.join(PARTS + NAMED_ONLY)}")
        if part == "release" and not (path and Path(*path, "simulations").is_dir()):
            sys.exit("release=PATH takes a checkout of fedfreq")
    print("| Work | Ours | Beside | Unit | Times better |\n|---|--:|--:|---|--:|")
    for part, *path in asked:
        for work, ours, peer, unit in importlib.import_module(f"benchmarks.{part}").measure(*path):
            ratio = ours / peer if unit.endswith("/s") else peer / ours
            figures = [f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in (ours, peer, ratio)]
            print(
                "| {} | {} | {} | {} | {} |".format(work, *figures[:2], unit, figures[2]),
                flush=True,
            )


if __name__ == "__main__":
    main()
