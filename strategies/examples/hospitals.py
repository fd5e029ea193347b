"""Made-up hospitals for the deployment guide: python strategies/examples/hospitals.py DIR"""

import argparse
import csv
import string
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

CODES = [f"{letter}{number:02}" for letter in string.ascii_uppercase for number in range(100)]
OF_OLD_AGE = "I10"
# name: the public low and high, the median result, its spread on a log scale, the share tested
LABS = {
    "glucose": (40, 400, 105, 0.30, 0.80),
    "creatinine": (0.2, 5, 0.95, 0.35, 0.75),
    "sodium": (120, 160, 139, 0.02, 0.70),
    "potassium": (2, 7, 4.2, 0.11, 0.70),
    "haemoglobin": (5, 20, 13.2, 0.13, 0.60),
    "cholesterol": (80, 400, 190, 0.22, 0.35),
    "hba1c": (4, 15, 5.9, 0.16, 0.20),
    "ferritin": (5, 1000, 90, 0.80, 0.05),
}


def generate(folder: Path, hospitals: int = 4, patients: int = 50_000, seed: int = 0) -> None:
    """Write the two public domains, and two tables in a folder for each hospital."""
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "codes.txt").write_text("\n".join(CODES) + "\n")
    ranges = [(name, low, high) for name, (low, high, *_) in LABS.items()]
    _write(folder / "labs.csv", ("item", "low", "high"), ranges)
    zipf = 1 / (rng.permutation(len(CODES)) + 3) ** 1.1
    zipf[rng.random(len(CODES)) < 0.3] = 0  # a code list outgrows what any hospital uses
    for number in range(1, hospitals + 1):
        own = folder / f"hospital-{number}"
        own.mkdir(exist_ok=True)
        ids = np.array([f"H{number}-{patient:07}" for patient in range(patients)])

        case_mix = zipf * rng.lognormal(0, 0.3, len(CODES))
        patient = np.arange(patients).repeat(rng.geometric(0.3, patients))
        code = rng.choice(CODES, len(patient), p=case_mix / case_mix.sum())
        age = rng.integers(100, size=patients)[patient]
        code[rng.random(len(code)) < (age / 200) ** 2] = OF_OLD_AGE
        diagnoses = zip(ids[patient], code, age, strict=True)
        _write(own / "diagnoses.csv", ("patient", "code", "age"), diagnoses)

        results: list[Sequence[object]] = []
        for name, (_, _, median, spread, share) in LABS.items():
            tested = ids[rng.random(patients) < share]
            values = (median * rng.lognormal(0, spread, len(tested))).round(2)
            results += [(who, name, value) for who, value in zip(tested, values, strict=True)]
        _write(own / "results.csv", ("patient", "test", "result"), results)


def _write(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--hospitals", type=int, default=4)
    parser.add_argument("--patients", type=int, default=50_000)
    generate(**vars(parser.parse_args()))
