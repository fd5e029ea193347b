"""Every speed benchmark, each beside its peer in the same run.

python -m benchmarks.speed [PART ...]
"""

import importlib
import os
import sys

PARTS = ("secure_sum", "runtimes", "privkv_speed", "sketching", "scale")


def main() -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # it slows every import in every worker
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"no benchmark {min(unknown)}: choose from {', '.join(PARTS)}")
    print("| Work | Ours | Beside | Unit | Times better |\n|---|--:|--:|---|--:|")
    for part in sys.argv[1:] or PARTS:
        for work, ours, peer, unit in importlib.import_module(f"benchmarks.{part}").measure():
            ratio = ours / peer if unit.endswith("/s") else peer / ours
            figures = [f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in (ours, peer, ratio)]
            print(
                "| {} | {} | {} | {} | {} |".format(work, *figures[:2], unit, figures[2]),
                flush=True,
            )


if __name__ == "__main__":
    main()
