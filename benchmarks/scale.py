"""Time and peak memory of `prepare`, `train` and `predict`, each from the OMOP export, as the number of people grows.

A million people take 9 GB of disk for the export, and about as much more while a command runs.
"""

import argparse
import tempfile
from pathlib import Path

from common import EHRBERT, WORK, measure, print_table, simulated

STEPS = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[10_000, 100_000, 1_000_000], metavar="PEOPLE")
    parser.add_argument("--paper", action="store_true", help="train that preset too; it is slow without a GPU")
    given = parser.parse_args()
    for people in given.sizes:
        export, rows = simulated(people), []
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            out, training = Path(folder), ("train", export, "--max-steps", STEPS)
            commands = {
                "prepare": ("prepare", export, "--out", out / "prepared"),
                f"train, {STEPS} steps": (*training, "--out", out / "run"),
                "predict": ("predict", out / "run", export, "--out", out / "forecasts.csv"),
            }
            if given.paper:
                commands[f"train, paper, {STEPS} steps"] = (*training, "--preset", "paper", "--out", out / "paper")
            for name, command in commands.items():
                cost = measure(*EHRBERT, *command)
                rate = {"Seconds per 1,000 people": 1000 * cost.seconds / people}
                rows.append({"Command": name, "Seconds": cost.seconds} | rate | {"Peak GB": cost.gigabytes})
        print_table(f"{people:,} simulated people", rows)


if __name__ == "__main__":
    main()
